"""Four simulated CPU devices, a fixed seed, and the options that all tests share."""

import os
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

import fluxlike as fl

pytest.register_assert_rewrite("tests.derivatives", "tests.helpers", "tests.samples")

# Parallel workers and child processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ["FLUXLIKE_CACHE"] = "0"  # the user's own cache is left alone, by child processes too
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=20,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail where GPU tests would skip")


def pytest_configure(config):
    """Asking for `tests/cpu` or `tests/gpu` also runs `tests/every_device` on that platform."""
    tests, asked = Path(__file__).resolve().parent, {Path(arg).resolve() for arg in config.args}
    config.platforms = [name for name in ("cpu", "gpu") if tests / name in asked]
    if config.platforms and tests / "every_device" not in asked:
        config.args.append(str(tests / "every_device"))


@pytest.fixture(autouse=True)
def _seeded():
    fl.seed(0)


@pytest.fixture
def without_tf32():
    """Full float32 in every product, for a test that is about something other than rounding."""
    jax.config.update("jax_default_matmul_precision", "highest")  # in every thread
    yield
    jax.config.update("jax_default_matmul_precision", None)
