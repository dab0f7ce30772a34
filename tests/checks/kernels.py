"""Each tuned kernel agrees with its plain form in value, gradient and second derivative."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fluxlike.kernels import conv, entropy, norm, pool, recurrence, reduce
from fluxlike.layers import cells
from tests.helpers import assert_close, randn


def derivatives(f, *args):
    """The value, the gradient, a tangent, and the gradient's tangent."""
    direction = jax.tree.map(lambda x: randn(*x.shape, seed=2).astype(x.dtype), args)

    def score(args):
        return sum(
            jnp.sin(y.astype(np.float32) + randn(*y.shape)).sum() for y in jax.tree.leaves(f(*args))
        )

    def everything(args):
        gradient = jax.grad(score)
        return (
            f(*args),
            gradient(args),
            jax.jvp(f, args, direction)[1],
            jax.jvp(gradient, (args,), (direction,))[1],
        )

    return jax.jit(everything)(args)


def assert_agree(tuned, plain, args, tol=2e-4):
    assert_close(derivatives(tuned, *args), derivatives(plain, *args), tol)


@pytest.mark.parametrize(
    ("form", "geometry"),
    [
        (conv.by_patches, conv.Geometry((2, 1), ((1, 1), (1, 0)), (1, 2))),
        (conv.with_own_gradient, conv.Geometry((1, 1), ((1, 1), (3, 0)), (1, 2))),
        (conv.with_own_gradient, conv.Geometry((2, 3), ((0, 2), (0, 0)), (2, 1))),
        (conv.by_folding, conv.Geometry((2, 2), ((1, 1), (0, 2)), (1, 1))),
        (conv.by_folding, conv.Geometry((2, 3), ((0, 0), (0, 0)), (1, 1))),
    ],
)
def test_convolution(form, geometry, move, monkeypatch):
    monkeypatch.setattr(conv, "_CACHED_VALUES", 1)  # one image at a time
    forms = (functools.partial(f, geometry=geometry) for f in (form, conv.plain))
    assert_agree(*forms, move((randn(2, 6, 6, 3), randn(3, 2, 3, 4) / 4)))


@pytest.mark.parametrize(("axes", "activation"), [((0, 1), jax.nn.relu), ((1,), jnp.tanh)])
def test_standardising(axes, activation, move):
    forms = (
        lambda *xs, f=f: f(*xs, axes, 1e-3, activation)[0] for f in (norm.standardise, norm.plain)
    )
    assert_agree(*forms, move((randn(4, 5, 3) + 2, randn(1, 1, 3), randn(1, 1, 3, seed=1))))


@pytest.mark.parametrize(
    "window",
    [pool.Window((2, 3), (2, 3), ((0, 0), (0, 0))), pool.Window((3, 3), (2, 2), ((1, 1), (1, 0)))],
)
@pytest.mark.parametrize(
    "forms", [(pool.max_pool, pool.plain_max), (pool.mean_pool, pool.plain_mean)]
)
def test_pooling(window, forms, move):
    assert_agree(*(functools.partial(f, window=window) for f in forms), move((randn(2, 7, 6, 2),)))


def test_moments(move):
    forms = (functools.partial(f, axes=(0, 1)) for f in (reduce.moments, reduce.plain_moments))
    assert_agree(*forms, move((randn(4, 5, 3) + 2,)))


def test_cross_entropy(move):
    classes = np.array([[0, 4, 2], [1, 1, 3]])
    forms = (functools.partial(f, classes=classes) for f in (entropy.cross_entropy, entropy.plain))
    assert_agree(*forms, move((randn(2, 3, 5) * 3,)))


@pytest.mark.parametrize("gates", [cells._lstm, cells._gru_v3])
def test_recurrence(gates, move):
    lstm, mask = gates is cells._lstm, randn(11, 2, 1) > -1

    def call(form):
        return lambda w, extra, x, side, state: form(w, extra, (x, side, mask), state)

    width = 12 if lstm else 6
    extra, side = (None, None) if lstm else (randn(3, 3), randn(11, 2, 3))
    args = (
        randn(3, width) / 2,
        extra,
        randn(11, 2, width),
        side,
        (randn(2, 3), randn(2, 3, seed=1))[: 1 + lstm],
    )
    forms = (
        functools.partial(recurrence.recur, gates),
        functools.partial(recurrence.plain, gates, 1),
    )
    assert_agree(*map(call, forms), move(args))
