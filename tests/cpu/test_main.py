import jax

from tests.helpers import python


def test_the_self_check_prints_versions_and_devices():
    printed = python("-m", "fluxlike")
    assert f"jax {jax.__version__}" in printed
    assert "(cpu): ok" in printed
    assert "gpu: unavailable, because it is hidden by JAX_PLATFORMS=cpu" in printed
