import jax
import pytest

import fluxlike as fl


@pytest.fixture(autouse=True)
def _default_to_the_cpu():
    """These tests mean the same on a machine that has a GPU."""
    before = jax.config.jax_default_device
    jax.config.update("jax_default_device", fl.cpu.device)
    yield
    jax.config.update("jax_default_device", before)


@pytest.fixture
def move():
    """The mover to a simulated device that is not the default one."""
    return fl.cpu_device(1)
