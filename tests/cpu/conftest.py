import gc
import os

import jax
import pytest

import fluxlike as fl

# Tracing makes so many objects that collecting them at Python's usual rate is a twentieth of a run.
gc.set_threshold(100_000)
# JAX 0.10's older code generator compiles these programs in half the time. Later ones lack it.
if jax.__version_info__ < (0, 11):
    flags = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = f"--xla_cpu_use_fusion_emitters=false {flags}"


@pytest.fixture(autouse=True)
def _default_to_the_cpu():
    """These tests mean the same on a machine that has a GPU."""
    # Programs here are tiny and run once, so optimising them would be most of the suite's time.
    settings = {"jax_default_device": fl.cpu.device, "jax_disable_most_optimizations": True}
    before = {name: jax.config.values[name] for name in settings}
    for name, value in settings.items():
        jax.config.update(name, value)
    yield
    for name, value in before.items():
        jax.config.update(name, value)


@pytest.fixture
def move():
    """The mover to a simulated device that is not the default one."""
    return fl.cpu_device(1)
