"""`DataLoader`: batches from arrays and data sets."""

import array
import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from fluxlike.core.errors import InputError, InputTypeError, ShapeError, public
from fluxlike.core.tree import branch, join, map_items
from fluxlike.data.prefetch import prefetched
from fluxlike.device import Stream, move
from fluxlike.inputs import checks
from fluxlike.inputs.convert import from_foreign, unhidden
from fluxlike.onehot import OneHotArray
from fluxlike.runtime.seeding import next_raw_key

ARRAYS = (np.ndarray, jax.Array, OneHotArray)


def map_parts(f: Callable[[str, Any], Any], data: Any, path: str = "") -> Any:
    """Apply `f(path, part)` to the parts of data, which tuples and mappings hold side by side.

    Every mapping becomes a dict: its other attributes would not fit a batch's rows.
    """
    if isinstance(data, tuple | Mapping):
        plain = data if isinstance(data, tuple) or type(data) is dict else dict(data)
        return map_items(lambda key, item: map_parts(f, item, join(path, key)), plain)
    return f(path, data)


def parts_of(data: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    map_parts(found.setdefault, data)
    return found


def as_source(path: str, part: Any) -> Any:
    part = unhidden(from_foreign(part), join("data", path))
    if isinstance(part, range) or (
        isinstance(part, list) and part and isinstance(part[0], int | float | list)
    ):
        with contextlib.suppress(ValueError):  # ragged rows stay a list
            whole = np.asarray(part)
            part = whole if whole.dtype.kind in "biuf" else part
    if (
        not (hasattr(part, "__len__") and hasattr(part, "__getitem__"))
        or getattr(part, "ndim", 1) == 0
    ):
        raise InputTypeError(
            f"{join('data', path)} must be an array or have __len__ and __getitem__, got "
            f"{part!r:.60}. A generator of batches can go to fit directly"
        )
    return part


def length_of(data: Any) -> int:
    lengths = {join("data", path): len(part) for path, part in parts_of(data).items()}
    if len(set(lengths.values())) > 1:
        raise ShapeError(f"all parts must have one length on their first axis, got {lengths}")
    if not any(lengths.values()):
        raise InputError("the data set is empty")
    return next(iter(lengths.values()))


def _is_record(item: list[Any]) -> bool:
    """Whether a list is an item's parts, such as `[image, label]`, and not a row of an array."""
    return len({getattr(part, "shape", ()) for part in item}) > 1


def _snapshot(item: Any) -> Any:
    """An item, safe from a data set that fills one buffer or container again and again."""
    if isinstance(item, int | float | str | np.generic | jax.Array):
        return item
    if isinstance(item := from_foreign(item), np.ndarray):
        return item.copy()
    if opened := branch(dict(item) if isinstance(item, Mapping) else item):
        return opened.close([*map(_snapshot, opened.items)])
    is_buffer = isinstance(item, bytearray | array.array) or hasattr(item, "__array_interface__")
    return copy.copy(item) if is_buffer else item


def _collate(items: list[Any]) -> Any:
    """Stack items part by part. What cannot be stacked stays a list, for a transform to pad."""
    first = items[0]
    if isinstance(first, Mapping):
        return {key: _collate([item[key] for item in items]) for key in first}
    if isinstance(first, tuple) or (isinstance(first, list) and _is_record(first)):
        columns = [_collate(list(column)) for column in zip(*items, strict=True)]
        return type(first)(*columns) if hasattr(first, "_fields") else tuple(columns)
    items = [unhidden(from_foreign(item), "an item") for item in items]
    if isinstance(first, str | bytes) or len({np.shape(item) for item in items}) > 1:
        return items
    if isinstance(first, OneHotArray | jax.Array):
        return jax.tree.map(lambda *xs: jax.numpy.stack(xs), *items)
    stacked = np.stack(items)
    return items if stacked.dtype == object else stacked


@jax.jit
def _rows_on_device(part: Any, rows: np.ndarray) -> Any:
    return jax.tree.map(lambda x: x[rows], part)


def take(part: Any, rows: np.ndarray) -> Any:
    if isinstance(part, np.ndarray):
        return np.asarray(part[rows])
    if isinstance(part, ARRAYS):
        return _rows_on_device(part, rows)
    return _collate([_snapshot(part[i]) for i in rows.tolist()])


def entropy_of(seed: int | None) -> list[int]:
    return next_raw_key().tolist() if seed is None else [checks.integer("seed", seed, least=0)]


class DataLoader(Stream):
    """Batches along the first axis of the data, in the data's own structure.

    Data on a device is batched there. `gpu(loader)` moves each batch as it is used.

    Args:
        data: An array `(N, ...)`, a one-hot array, a memory map, anything with `__len__` and
            `__getitem__`, or a tuple or mapping of those with one length. A list is a sequence of
            items. Any mapping, such as a tokenizer's output, gives batches that are dicts.
        batchsize: The number of items in a batch, whose arrays are `(batchsize, ...)`.
        shuffle: Whether each epoch has a new order.
        partial: Whether to keep a last batch that is short.
        seed: Fixes the orders and the transform's random numbers. Without it they follow the
            trainer's key in `fit`, and the stream of `fluxlike.seed` elsewhere.
        transform: `transform(batch, rng)` pads or augments a batch, with a NumPy `Generator`, and
            returns it. Items of unequal shape reach it as a list.

    Examples:
        >>> [x.tolist() for x, y in fl.DataLoader((np.arange(5), np.ones(5)), batchsize=2)]
        [[0, 1], [2, 3], [4]]
    """

    @public
    def __init__(
        self,
        data: Any,
        batchsize: int = 1,
        *,
        shuffle: bool = False,
        partial: bool = True,
        seed: int | None = None,
        transform: Callable[[Any, np.random.Generator], Any] | None = None,
    ) -> None:
        self.data = map_parts(as_source, data)
        # A list of numbers has been copied into an array, so the list is kept too.
        has_lists = any(isinstance(part, list) for part in parts_of(data).values())
        self._given = (data, self.data) if has_lists else (None, None)
        self.batchsize = checks.integer("batchsize", batchsize)
        length_of(self.data)  # refuses parts that are empty or of unequal length
        self._shuffle = checks.flag("shuffle", shuffle)
        self._partial = checks.flag("partial", partial)
        self._transform = None if transform is None else checks.function("transform", transform)
        self._seeded = seed is not None
        self._entropy = entropy_of(seed) if shuffle or transform else []
        self._epochs = itertools.count()
        self._device: jax.Device | None = None
        if not len(self):
            raise InputError(
                f"with {batchsize=} and {self._count} items, partial=False leaves no batch"
            )

    @property
    def _count(self) -> int:
        """The number of items now: a list or a data set may have grown."""
        given, made = self._given
        if made is self.data and length_of(given) != length_of(made):
            self.data = map_parts(as_source, given)
            self._given = given, self.data
        return length_of(self.data)

    def __len__(self) -> int:
        return (
            math.ceil(self._count / self.batchsize)
            if self._partial
            else self._count // self.batchsize
        )

    def __iter__(self) -> Iterator[Any]:
        epoch = Epoch(self, next(self._epochs))
        batches = map(epoch.batch, range(len(self)))
        device = self._device
        return batches if device is None else prefetched(move(batch, device) for batch in batches)

    def _sent_to(self, device: jax.Device) -> "DataLoader":
        moved = copy.copy(self)
        moved._device = device
        return moved

    def __repr__(self) -> str:
        return f"DataLoader({self._count:,} items in {len(self):,} batches of {self.batchsize})"


class Epoch:
    """One pass over a loader. Any batch can be made alone, so a run can resume in the middle."""

    def __init__(
        self, loader: DataLoader, number: int, entropy: Sequence[int] | None = None
    ) -> None:
        self._loader = loader
        self._seed = [number, *(loader._entropy if loader._seeded or entropy is None else entropy)]
        count = loader._count
        self.order = np.arange(count, dtype=np.int32 if count < 2**31 else np.int64)
        if loader._shuffle:
            self.order = self.order[np.random.default_rng([0, *self._seed]).permutation(count)]

    def rows(self, index: int) -> np.ndarray:
        size = self._loader.batchsize
        return self.order[index * size : (index + 1) * size]

    def batch(self, index: int, share: np.ndarray | None = None) -> Any:
        """A batch, or only some of its rows."""
        rows = self.rows(index) if share is None else self.rows(index)[share]
        batch = map_parts(lambda _, part: take(part, rows), self._loader.data)
        if self._loader._transform is None:
            return batch
        changed = self._loader._transform(batch, np.random.default_rng([1 + index, *self._seed]))
        if changed is None:
            raise InputTypeError("the transform returned None; it must return the batch")
        return changed
