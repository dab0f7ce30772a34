"""A user's batches as the arguments of a step, for one step or for several."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from fluxlike.compiling import conditions, programs
from fluxlike.compiling.identity import Identity
from fluxlike.core.errors import InputTypeError
from fluxlike.core.tree import map_items
from fluxlike.data.loader import parts_of
from fluxlike.device import move
from fluxlike.inputs.convert import host_or_jax, is_foreign, is_numbers, with_data_as_arrays
from fluxlike.onehot import OneHotArray
from fluxlike.runtime import tuning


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


class DeviceData:
    """A copy of all of a loader's data on one device, from which batches are gathered there.

    It is sent when it is first needed, by when the programs for it are being compiled.
    """

    def __init__(self, data: tuple, device: jax.Device) -> None:
        self.treedef: Any
        self._arrays, self.treedef = jax.tree.flatten(data)
        self._device, self._pickers = device, dict[int, programs.Program]()
        self._types: dict[int, tuple] = {}
        place = jax.sharding.make_single_device_sharding(device)
        self.whole = [conditions.type_of(x, place) for x in self._arrays]
        self.order = jax.ShapeDtypeStruct(self.whole[0].shape[:1], np.int32, sharding=place)

    @functools.cached_property
    def leaves(self) -> list[jax.Array]:
        return move(self._arrays, self._device)

    def types(self, size: int) -> tuple:
        """Stand-ins for a batch, as `whole` and `order` are for the data and an epoch's order."""
        if size not in self._types:
            rows = (x.update(shape=(size, *x.shape[1:])) for x in self.whole)
            self._types[size] = self.treedef.unflatten(rows)
        return self._types[size]

    def picker(self, size: int) -> programs.Program:
        """`gather` for batches of one size. Asking for it starts its compilation."""
        if size not in self._pickers:
            self._pickers[size] = programs.program(
                Identity.of("gather", size),
                functools.partial(gather, size=size),
                *(self.whole, self.order, np.int32(0)),
                options=tuning.quick(self._device),
            )
        return self._pickers[size]


class Span(NamedTuple):
    """A series of `count` batches of `size` rows, as a place in `DeviceData` and its `order`."""

    data: DeviceData
    order: jax.Array
    start: int
    count: int  # type: ignore[assignment]
    size: int
    rows: np.ndarray
    is_joined: bool = False  # whether its steps go in one dispatch, as a loop

    def where(self) -> tuple:
        """The data, its order and `[start, count]`, as a loop over the span takes them."""
        return self.data.leaves, self.order, np.array([self.start, self.count], np.int32)

    def batch(self, index: int) -> Batch:
        start, data = index * self.size, self.data
        picked = data.picker(self.size)(data.leaves, self.order, np.int32(self.start + start))
        return Batch(data.treedef.unflatten(picked), self.rows[start : start + self.size])


def gather(data: list, order: jax.Array, start: Any, size: int) -> list:
    rows = jax.lax.dynamic_slice_in_dim(order, start, size, allow_negative_indices=False)
    return [x.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False) for x in data]


def is_arrays(data: Any) -> bool:
    """Whether data is bare arrays, and not a series of batches."""
    if isinstance(data, tuple) and all(isinstance(item, tuple | Mapping) for item in data):
        return False  # a tuple of batches
    return all(
        hasattr(part, "shape") or (is_numbers(part) and part is not data)
        for part in parts_of(data).values()
    )
