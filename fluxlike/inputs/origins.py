"""Remembering what made an array, for as long as it lives, so that its next user can object."""

import weakref
from typing import Any

import jax
import numpy as np

from fluxlike.core.errors import ShapeError

# The output of an `Ensemble` that got a mask whose second axis is as long as the members'.
MEMBERS = "members"
_NAMES = ("softmax", "sigmoid", MEMBERS)
_ORIGINS: dict[int, str] = {}  # by the id of an array that is alive


def note_origin(origin: str | None, array: Any) -> None:
    """Remember an array under each of the known names in `origin`."""
    if not origin:
        return
    given = origin.split()
    names = [name for name in _NAMES if name in given or comes_from(name, array)]
    if names and isinstance(array, jax.Array):
        if id(array) not in _ORIGINS:
            weakref.finalize(array, _ORIGINS.pop, id(array))
        _ORIGINS[id(array)] = " ".join(names)


def comes_from(name: str, array: Any) -> bool:
    return name in _ORIGINS.get(id(array), "")


def origin_of(array: Any) -> str | None:
    """The names under which an array is remembered, if any."""
    return _ORIGINS.get(id(array))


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
