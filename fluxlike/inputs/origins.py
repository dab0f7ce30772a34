"""Remembering what made an array, for as long as it lives, so that its next user can object."""

import weakref
from functools import partial
from typing import Any

import jax
import numpy as np

from fluxlike.core.errors import ShapeError

# The output of an `Ensemble` that got a mask whose second axis is as long as the members'.
MEMBERS = "members"
_NAMES = ("softmax", "sigmoid", MEMBERS)
# By an array's id: its names, and a reference that removes the entry when the array is freed.
_ORIGINS: dict[int, tuple[str, weakref.ref]] = {}


def note_origin(origin: str | None, array: Any) -> None:
    """Remember an array under each of the known names in `origin`."""
    if not origin:
        return
    given = origin.split()
    names = [name for name in _NAMES if name in given or comes_from(name, array)]
    if names and isinstance(array, jax.Array):
        _ORIGINS[id(array)] = " ".join(names), weakref.ref(array, partial(_ORIGINS.pop, id(array)))


def comes_from(name: str, array: Any) -> bool:
    return name in (origin_of(array) or "")


def origin_of(array: Any) -> str | None:
    """The names under which an array is remembered, if any."""
    entry = _ORIGINS.get(id(array))
    return entry[0] if entry else None


class Origins:
    """A record that carries a result's origins out of a JAX transform, which makes new arrays."""

    def __init__(self) -> None:
        self._origins: list[str | None] = []

    def inside(self, result: Any) -> Any:
        self._origins = [*map(origin_of, jax.tree.leaves(result))]
        return result

    def outside(self, result: Any) -> Any:
        for origin, array in zip(self._origins, jax.tree.leaves(result), strict=False):
            note_origin(origin, array)
        return result


def pass_on_members(inputs: tuple, output: Any) -> None:
    """An output that keeps its input's axes still has the members on the second."""
    for x in inputs if isinstance(output, jax.Array) else ():
        if comes_from(MEMBERS, x) and output.ndim >= x.ndim and output.shape[:2] == x.shape[:2]:
            note_origin(MEMBERS, output)


def check_mask(array: jax.Array, mask: Any) -> None:
    """Refuse a mask of positions that fits an `Ensemble`'s members by chance."""
    if comes_from(MEMBERS, array) and np.shape(mask) == array.shape[:2]:
        raise ShapeError(
            f"the mask, of shape {array.shape[:2]}, would fall on the members of the Ensemble "
            f"that gave {array.shape}. Put this layer inside each member, join the members "
            "first, or give the mask their axis: (N, members, T)"
        )
