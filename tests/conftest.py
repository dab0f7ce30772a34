"""Four simulated CPU devices, a fixed seed, and the options that all tests share."""

import os

import jax
import pytest
from hypothesis import HealthCheck, settings

import fluxlike as fl

pytest.register_assert_rewrite("tests.checks", "tests.helpers")

# Parallel workers and child processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")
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


@pytest.fixture(autouse=True)
def _seeded():
    fl.seed(0)
