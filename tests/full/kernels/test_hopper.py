"""Our own attention kernel still builds with this JAX. `tests/gpu` shows that it is right."""

import jax
import jax.numpy as jnp
import pytest

from fluxlike.kernels import dropping
from fluxlike.kernels.attention import hopper, plain
from fluxlike.runtime.backends import builds_our_kernels


@pytest.mark.skipif(not builds_our_kernels(), reason="this JAX takes the plain form")
@pytest.mark.parametrize("x64", [False, True])
def test_it_lowers_for_a_gpu(x64):
    def total(q, k, mask, key):
        words = dropping.words(key, (2, 4, 100, 1), (2, 4, 1, 200))
        return hopper.attend(q, k, k, plain.Extras(mask, None, *words), True, 0.1).sum()

    q, k = jnp.zeros((2, 100, 4, 32), jnp.bfloat16), jnp.zeros((2, 200, 2, 32), jnp.bfloat16)
    with jax.enable_x64(x64):
        traced = jax.jit(jax.grad(total)).trace(
            q, k, jnp.ones((2, 1, 1, 200), bool), jax.random.key(0)
        )
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == 2
