"""What attention does with positions: rotating features by them, and checking them.

Positions are `(N, T)`, or `(1, T)` if all rows have the same ones.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.core.errors import InputError, InputTypeError, ShapeError
from fluxlike.inputs.convert import as_array, exact


def checked_slowing(value: Any, pairs: int) -> tuple[float, ...]:
    """`rotary_scale`, as one factor for each pair of features."""
    factors = np.asarray(exact(value, "rotary_scale"), np.float64)
    if factors.shape not in ((), (pairs,)) or not (factors > 0).all():
        raise InputError(
            f"rotary_scale must be one positive number, or {pairs}: one for each pair of a head's "
            f"features. Got {value!r:.60}"
        )
    return tuple(np.broadcast_to(factors, pairs).tolist())


def checked_positions(positions: Any, batch: int, length: int) -> jax.Array:
    """The given positions, or else 0 to `length - 1`."""
    if positions is None:
        return jnp.arange(length)[None]
    positions = as_array(positions, "positions")
    if positions.shape not in ((length,), (1, length), (batch, length)):
        raise ShapeError(
            f"expected a position for each key, in shape {(batch, length)}; got {positions.shape}"
        )
    signed = positions.astype(jnp.int32) if positions.dtype.kind in "iu" else positions
    return jnp.atleast_2d(signed)  # they are subtracted


def rotated(x: jax.Array, positions: jax.Array, base: float, slowing: Any) -> jax.Array:
    """Rotate feature `i` with feature `i + D/2`, by an angle that grows with the position."""
    half, wide = x.shape[-1] // 2, jnp.promote_types(x.dtype, jnp.float32)
    speeds = base ** (-np.arange(half) / half) / np.asarray(slowing)
    angles = positions[..., None, None].astype(wide) * jnp.asarray(speeds, wide)[None, None, None]
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def checked_documents(documents: Any, shape: tuple[int, ...]) -> jax.Array:
    """The id of the document that each of `(N, T)` tokens is from."""
    documents = as_array(documents, "documents")
    if documents.dtype.kind not in "iu":
        raise InputTypeError(f"documents must be integer ids, got {documents.dtype}")
    if documents.shape != shape:
        raise ShapeError(
            f"documents must have an id for each token, in shape {shape}; got {documents.shape}. "
            "For one row's lengths, pass np.repeat(np.arange(len(lengths)), lengths)"
        )
    return documents.astype(jnp.int32)  # they are subtracted
