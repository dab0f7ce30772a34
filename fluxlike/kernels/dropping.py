"""Dropout's choices, at the cost of one multiplication each.

JAX draws an odd 32-bit word for each row and one for each column, and a value is kept if the
product of its two words, modulo 2**32, is small enough. Multiplying by an odd word permutes the odd
words, so each row's choices are independent, as are each column's, and any three in the array. A
kernel can make them in any order, and again for the gradient, so they are never stored.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np


def words(key: jax.Array, *shapes: Sequence[int]) -> list[jax.Array]:
    """Independent odd words, in arrays of these shapes."""
    sizes = [int(np.prod(shape)) for shape in shapes]
    # Without the barrier, XLA may draw a word again for each value that reads it.
    drawn = jax.lax.optimization_barrier(jax.random.bits(key, (sum(sizes),), jnp.uint32) | 1)
    parts = jnp.split(drawn.view(jnp.int32), np.cumsum(sizes[:-1]))
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def is_kept(rows: jax.Array, columns: jax.Array, rate: float) -> jax.Array:
    """Where two arrays of words keep a value, which is with probability `1 - rate`."""
    return rows * columns > np.int32(min(round(rate * 2**32), 2**32 - 1) - 2**31)


def kept(key: jax.Array, rate: float, shape: Sequence[int]) -> jax.Array:
    """Booleans that are False with probability `rate`."""
    if not shape:
        return kept(key, rate, (1,))[0]
    rows, columns = words(key, (*shape[:-1], 1), (*(1 for _ in shape[:-1]), shape[-1]))
    return is_kept(rows, columns, rate)
