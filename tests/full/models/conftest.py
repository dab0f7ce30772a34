import jax
import pytest
from jax._src import compiler

from fluxlike.runtime import tuning


@pytest.fixture
def few_optimisations():
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def quick_compiler(few_optimisations, monkeypatch):
    """Also XLA's older CPU code generator, where it exists, which compiles three times as fast."""
    options = tuning.known_options((("xla_cpu_use_fusion_emitters", False),))
    original = compiler.get_compile_options

    def with_options(*args, env_options_overrides=None, **keywords):
        overrides = options | (env_options_overrides or {})
        return original(*args, env_options_overrides=overrides, **keywords)

    # JAX has no public way to set an option for a while: XLA_FLAGS is read only once.
    monkeypatch.setattr(compiler, "get_compile_options", with_options)
