import jax
import pytest

import fluxlike as fl


@pytest.fixture(autouse=True)
def _default_to_the_cpu(request):
    """These tests mean the same on a machine that has a GPU."""
    # Programs here are tiny and run once, so optimising them would be most of the suite's time.
    quick = request.node.get_closest_marker("optimised") is None
    settings = {"jax_default_device": fl.cpu.device, "jax_disable_most_optimizations": quick}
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
