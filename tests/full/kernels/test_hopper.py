"""Our own kernels still build with this JAX. `tests/gpu` shows that they are right."""

import jax
import jax.numpy as jnp
import pytest

from fluxlike.kernels import dropping, recurrence
from fluxlike.kernels.attention import hopper, plain
from fluxlike.layers import cells
from fluxlike.runtime.backends import builds_our_kernels

pytestmark = pytest.mark.skipif(not builds_our_kernels(), reason="this JAX takes the plain forms")


@pytest.mark.parametrize(
    ("gates", "count", "x64"), [(cells._lstm, 4, False), (cells._gru, 3, True)]
)
def test_recurrence_lowers_for_a_gpu(gates, count, x64):
    def total(weight, x, side, state):
        inputs = x, side, jnp.ones((16, 3, 1), bool)
        return recurrence.hopper.recur(gates, weight, None, inputs, state)[0].sum()

    weight, x, h = (
        jnp.zeros(shape, jnp.bfloat16)
        for shape in [(512, 512 * count), (16, 3, 512 * count), (3, 512)]
    )
    rest = (None, (h, h)) if count == 4 else (x[..., :512], (h,))
    with jax.enable_x64(x64):
        traced = jax.jit(jax.grad(total)).trace(weight, x, *rest)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == 2


@pytest.mark.parametrize(
    ("dtype", "x64"), [("bfloat16", False), ("bfloat16", True), ("float32", False)]
)
def test_attention_lowers_for_a_gpu(dtype, x64):
    def total(q, k, mask, key):
        words = dropping.words(key, (2, 4, 100, 1), (2, 4, 1, 200))
        return hopper.attend(q, k, k, plain.Extras(mask, None, *words), True, 0.1).sum()

    q, k = jnp.zeros((2, 100, 4, 32), dtype), jnp.zeros((2, 200, 2, 32), dtype)
    with jax.enable_x64(x64):
        traced = jax.jit(jax.grad(total)).trace(
            q, k, jnp.ones((2, 1, 1, 200), bool), jax.random.key(0)
        )
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == 2
