"""The state that a loss hands from batch to batch, with `carry=`.

Programs hold it as a tuple of one item, or of none if there is no carry. It keeps its shapes. Its
types may widen, as when it starts from 0 and the loss gives 0.5.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.core.errors import ShapeError
from fluxlike.core.tree import is_onehot


class WiderCarry(Exception):
    """The signal that the loss gave a carry `like` this, which the run's types cannot hold."""

    def __init__(self, like: tuple) -> None:
        self.like = like


def shapes_of(carry: tuple) -> Any:
    return jax.tree.map(np.shape, carry[0], is_leaf=is_onehot) if carry else None


def _is_wider(new: Any, old: Any) -> bool:
    """Whether a type is of a kind that another cannot hold, as floats are for integers."""
    kinds = jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating
    first, second = ([jnp.issubdtype(x, kind) for kind in kinds] for x in (new, old))
    return any(first) and any(second) and first.index(True) > second.index(True)


def in_types_of(old: tuple, new: tuple) -> tuple:
    """A new carry in the old one's types. It raises `WiderCarry` if those cannot hold it."""
    if (before := shapes_of(old)) != (after := shapes_of(new)):
        raise ShapeError(
            f"the carry must keep its shapes, but {before} became {after}. Start it with the "
            "batch's size, as initialstates(layer, batch) does, and give the loader partial=False"
        )
    new = jax.tree.map(jnp.asarray, new)
    pairs = zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
    if any(_is_wider(b.dtype, a.dtype) for a, b in pairs):
        raise WiderCarry(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), new))
    return jax.tree.map(lambda a, b: b.astype(a.dtype), old, new)


def widened(carry: tuple, like: tuple) -> tuple:
    """A carry with the types of `like` wherever those are wider than its own."""
    return jax.tree.map(
        lambda x, y: x.astype(y.dtype) if _is_wider(y.dtype, x.dtype) else x, carry, like
    )
