"""Comparing two functions in value, gradient and second derivative."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.helpers import assert_close, host, randn


def derivatives(f, *args):
    """The value, the gradient, a tangent, and the gradient's tangent."""
    direction = jax.tree.map(lambda x: randn(*x.shape, seed=2).astype(x.dtype), args)

    def score(args):
        return sum(
            jnp.sin(y.astype(np.float32) + randn(*y.shape)).sum() for y in jax.tree.leaves(f(*args))
        )

    def everything(args, direction):
        gradient = jax.grad(score)
        return (
            f(*args),
            gradient(args),
            jax.jvp(f, args, direction)[1],
            jax.jvp(gradient, (args,), (direction,))[1],
        )

    return jax.jit(everything)(args, direction)


def assert_agree(tuned, plain, args, tol=2e-4):
    assert_close(derivatives(tuned, *args), derivatives(plain, *args), tol)


def assert_near(actual, expected):
    """Close as a whole, as far as bfloat16 allows."""
    for a, b in zip(host(actual), host(expected), strict=True):
        assert np.linalg.norm(a.astype(np.float32) - b) <= 0.04 * np.linalg.norm(b)


def errors(half, full):
    """The relative error of each array, by its norm."""
    pairs = zip(host(half), host(full), strict=True)
    norm = np.linalg.norm
    return [norm(a.astype(np.float32) - b) / max(norm(b), 1e-30) for a, b in pairs]


def may_use_tf32(code):
    """Whether the layer that some code builds has a convolution or a recurrent cell."""
    return any(word in code for word in ("Conv", "CrossCor", "RNN", "LSTM", "GRU", "Cell"))


def assert_as_on_the_cpu(there, here, move, code):
    """Equal to float32's rounding, or on a GPU to TF32's if the layer in `code` may use it."""
    if move.platform == "cpu" or not may_use_tf32(code):
        assert_close(there, here, 1e-4)
        return
    for a, b in zip(host(there), host(here), strict=True):
        # TF32 rounds each factor by up to 1e-3, and the terms of a small sum may be large.
        assert a.shape == b.shape
        assert abs(a - b).max() <= 1e-2 * max(abs(b).max(), 1)
