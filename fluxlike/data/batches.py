"""A user's batches as the arguments of a step, for one step or for several."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from fluxlike.core.errors import InputTypeError
from fluxlike.core.tree import map_items
from fluxlike.data.loader import parts_of
from fluxlike.inputs.convert import host_or_jax, is_foreign, is_numbers, with_data_as_arrays
from fluxlike.onehot import OneHotArray


def _leaf(value: Any, copy: bool, mask: Any = None) -> Any:
    if isinstance(value, jax.Array | OneHotArray | int | float | None):
        return value
    if isinstance(value, np.ndarray | np.generic) or is_foreign(value):
        array = host_or_jax(value, "a part of the batch", mask)
        # JAX reads host memory later, by which time the caller may have reused it.
        return array.copy() if copy and (array is value or not array.flags.owndata) else array
    if is_numbers(value) and isinstance(array := with_data_as_arrays(value), np.ndarray):
        return _leaf(array, False)
    if isinstance(value, Mapping) and type(value) is not dict:
        value = dict(value)
    if not jax.tree_util.is_tree_node(type(value)):
        raise InputTypeError(
            f"a batch must hold only arrays of numbers, got {value!r:.60}. Turn other items into "
            "numbers in a DataLoader's transform"
        )
    return map_items(lambda _, item: _leaf(item, copy, mask), value)


def arguments(batch: Any, *, copy: bool = True, mask: Any = None) -> tuple:
    """A batch as the arguments of a loss: a tuple or list is several, and anything else is one.

    A NumPy masked array in it may hide only what `mask` leaves out.
    """
    items = batch if isinstance(batch, tuple | list) else (batch,)
    return tuple(item if isinstance(item, jax.Array) else _leaf(item, copy, mask) for item in items)


class Batch(NamedTuple):
    """One step's arguments."""

    arguments: tuple
    rows: np.ndarray | None = None  # which items of the data they are


class Span(NamedTuple):
    """Several steps' batches, still inside data that is on the device."""

    data: tuple
    order: jax.Array
    start: int
    count: int  # type: ignore[assignment]
    size: int
    rows: np.ndarray

    def batch(self, index: int) -> Batch:
        start = index * self.size
        picked = _gather(self.data, self.order, np.int32(self.start + start), self.size)
        return Batch(picked, self.rows[start : start + self.size])


def gather(data: tuple, order: jax.Array, start: Any, size: int) -> tuple:
    rows = jax.lax.dynamic_slice_in_dim(order, start, size, allow_negative_indices=False)
    return jax.tree.map(
        lambda x: x.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False), data
    )


_gather = jax.jit(gather, static_argnums=3)


def is_arrays(data: Any) -> bool:
    """Whether data is bare arrays, and not a series of batches."""
    if isinstance(data, tuple) and all(isinstance(item, tuple | Mapping) for item in data):
        return False  # a tuple of batches
    return all(
        hasattr(part, "shape") or (is_numbers(part) and part is not data)
        for part in parts_of(data).values()
    )
