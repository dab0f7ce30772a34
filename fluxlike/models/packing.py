"""Rows that pack several documents, and that may have padding anywhere. All arrays are `(N, T)`."""

from typing import Any

import jax
import jax.numpy as jnp

from fluxlike.core.errors import ShapeError
from fluxlike.inputs import masks, value_checks


def kept_tokens(mask: Any, shape: tuple[int, ...], name: str = "mask") -> jax.Array:
    """A mask as booleans. None keeps every token."""
    if mask is None:
        return jnp.ones(shape, bool)
    if (mask := masks.boolean(mask, name)).shape != shape:
        raise ShapeError(f"{name} must have the tokens' shape, {shape}; got {mask.shape}")
    return jnp.asarray(mask)


def next_slots(kept: jax.Array) -> jax.Array:
    """For each slot, that of the next kept token, or `T` if there is none."""
    length = kept.shape[1]
    slots = jax.lax.cummin(jnp.where(kept, jnp.arange(length)[None], length), 1, reverse=True)
    return jnp.pad(slots[:, 1:], ((0, 0), (0, 1)), constant_values=length)


def _starts(documents: jax.Array, kept: jax.Array) -> jax.Array:
    """Which tokens have another id than the kept one before them."""
    slots = jax.lax.cummax(jnp.where(kept, jnp.arange(kept.shape[1])[None], -1), 1)
    before = jnp.pad(slots[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
    earlier = jnp.take_along_axis(documents, before.clip(0), 1, mode="clip")
    return kept & ((before < 0) | (earlier != documents))


def _check_unbroken(documents: jax.Array, starts: jax.Array) -> jax.Array | None:
    """An id that comes back may mean a new document or more of the old one, so it is refused."""
    others, ids = jax.lax.sort((~starts, documents), dimension=1, num_keys=2)
    repeats = ~others[:, 1:] & (ids[:, 1:] == ids[:, :-1])
    return value_checks.require(
        lambda count: count == 0,
        repeats.sum(1),
        lambda _, row: (
            f"in row {row} of documents, an id comes back after another. Give each document of a "
            "row its own id, as in [0, 0, 0, 1, 1, 2], and mark any padding with mask="
        ),
    )


def packed_positions(documents: jax.Array, mask: Any, context: int | None) -> tuple[jax.Array, Any]:
    """Each token's position in its document, and whether traced documents passed their checks."""
    kept = kept_tokens(mask, documents.shape)
    starts, counts = _starts(documents, kept), jnp.cumsum(kept, 1)
    positions = jnp.where(kept, counts - jax.lax.cummax(jnp.where(starts, counts, 0), 1), 0)
    good = _check_unbroken(documents, starts)
    if context is None:
        return positions, good
    fits = value_checks.require(
        lambda x: x < context,
        positions,
        lambda _, at: (
            f"a document in row {at[0]} is longer than the context of {context}; split it"
        ),
    )
    return positions, None if good is None or fits is None else good & fits
