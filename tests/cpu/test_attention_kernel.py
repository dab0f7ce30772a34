"""The wrapping around cuDNN's attention, with stand-ins that have the same limits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fluxlike.kernels import attention
from fluxlike.kernels.reverse_only import completed
from tests.checks.kernels import assert_agree
from tests.helpers import assert_close, randn


def plain(inputs, constants):
    return jnp.sin(inputs[0] * inputs[1]) * constants[0]


def reverse_only(marker=1.0):
    """`plain` behind a `custom_vjp`, whose gradient is scaled by `marker`."""
    kernel = jax.custom_vjp(plain)
    kernel.defvjp(
        lambda *args: (plain(*args), args),
        lambda args, ct: (jax.vjp(lambda xs: plain(xs, args[1]), args[0])[1](ct * marker)[0], None),
    )
    return kernel


MASK = [np.array([True, False, True])]


def test_a_reverse_only_kernel_gains_every_derivative():
    forms = completed(reverse_only(), plain), plain
    args = randn(3), randn(3, seed=1)
    tuned, reference = (lambda a, b, f=f: f([a, b], MASK) for f in forms)
    assert_agree(tuned, reference, args)
    for transform in (jax.jacfwd, jax.jacrev, jax.hessian, lambda f: jax.jacrev(jax.jacrev(f))):
        assert_close(jax.jit(transform(tuned))(*args), jax.jit(transform(reference))(*args))


def test_ordinary_gradients_come_from_the_kernel_itself():
    x = randn(3)
    marked, reference = (
        jax.grad(lambda a, f=f: f([a, x], MASK).sum())(x)
        for f in (completed(reverse_only(2.0), plain), plain)
    )
    assert_close(marked, 2 * reference)


@pytest.mark.parametrize(
    ("queries", "keys", "masked", "causal"),
    [(3, 3, False, True), (3, 5, False, False), (3, 4, False, True), (4, 3, True, False)],
)
def test_padding_to_even_lengths_and_empty_rows_change_nothing(queries, keys, masked, causal):
    mask = (np.arange(keys) < np.array([[2], [0]]))[:, None, None] if masked else None
    args = randn(2, queries, 2, 4), randn(2, keys, 1, 4), randn(2, keys, 1, 4, seed=1)
    fused = functools.partial(attention.fused, mask=mask, causal=causal, implementation="xla")
    with jax.numpy_rank_promotion("allow"):
        assert_agree(fused, functools.partial(attention.plain, mask=mask, causal=causal), args)
