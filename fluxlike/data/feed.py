"""Bringing a user's data to the devices, one epoch at a time."""

import collections
import contextlib
import functools
import itertools
import math
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import jax
import numpy as np

from fluxlike.convert import host_or_jax, is_foreign, is_numbers, unhidden, with_data_as_arrays
from fluxlike.core.arrays import committed_devices, is_key, narrow
from fluxlike.core.errors import warn
from fluxlike.core.tree import is_array, map_items
from fluxlike.data.loader import DataLoader, Epoch, parts_of
from fluxlike.data.placement import Placement
from fluxlike.data.prefetch import prefetched
from fluxlike.device import move
from fluxlike.onehot import OneHotArray

_UPLOAD_BYTES = 1 << 30
_SAMPLE_ROWS = 16


def _leaf(value: Any, copy: bool) -> Any:
    if isinstance(value, jax.Array | OneHotArray | int | float | None):
        return value
    if isinstance(value, np.ndarray | np.generic) or is_foreign(value):
        array = host_or_jax(unhidden(value, "a part of the batch"), "a part of the batch")
        # JAX reads host memory later, by which time the caller may have reused it.
        return array.copy() if copy and (array is value or not array.flags.owndata) else array
    if is_numbers(value) and isinstance(array := with_data_as_arrays(value), np.ndarray):
        return _leaf(array, False)
    if isinstance(value, Mapping) and type(value) is not dict:
        value = dict(value)
    if not jax.tree_util.is_tree_node(type(value)):
        raise TypeError(
            f"a batch must hold only arrays of numbers, got {value!r:.60}. Turn other items into "
            "numbers in a DataLoader's transform"
        )
    return map_items(lambda _, item: _leaf(item, copy), value)


def arguments(batch: Any, *, copy: bool = True) -> tuple:
    """A batch as the arguments of a loss: a tuple or list is several, and anything else is one."""
    items = batch if isinstance(batch, tuple | list) else (batch,)
    return tuple(item if isinstance(item, jax.Array) else _leaf(item, copy) for item in items)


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
    if isinstance(data, tuple) and all(isinstance(item, tuple | dict) for item in data):
        return False  # a tuple of batches
    return all(
        hasattr(part, "shape") or (is_numbers(part) and part is not data)
        for part in parts_of(data).values()
    )


def _is_plain_loader(data: Any) -> bool:
    """Whether batches can be made without iterating. A subclass may change them on the way."""
    return (
        isinstance(data, DataLoader)
        and type(data).__iter__ is DataLoader.__iter__
        and type(data).__len__ is DataLoader.__len__
    )


class Reader:
    """A place in an iterable, kept from one `fit` to the next: it may not give that order again."""

    def __init__(self) -> None:
        self.source: Any = None
        self._iterator: Iterator[Any] = iter(())
        self._position = 0
        self._unread: collections.deque[Batch] = collections.deque()
        self._recent: collections.deque[Batch] = collections.deque()

    def batches(self, data: Any, start: int) -> Iterator[Batch]:
        one_shot = isinstance(data, Iterator)
        in_step = 0 < start == self._position and not isinstance(data, list | tuple)
        if data is not self.source or not (one_shot or in_step):
            if start and "Random" in type(getattr(data, "sampler", None)).__name__:
                warn(
                    "this loader shuffles anew, so the rest of the epoch repeats some items and "
                    "misses others. A fluxlike.DataLoader resumes exactly"
                )
            self.source = data
            self._iterator = itertools.islice(data, 0 if one_shot else start, None)
            self._unread.clear()
        self._position = start
        self._recent.clear()
        # The user's own iterator runs on the user's thread, ahead of the device all the same.
        fresh = (Batch(arguments(batch)) for batch in self._iterator)
        while (batch := self._unread.popleft() if self._unread else next(fresh, None)) is not None:
            self._recent.append(batch)
            self._position += 1
            yield batch

    def confirm(self, waiting: int) -> None:
        """Forget all batches but the last few, which may yet fail."""
        while len(self._recent) > waiting:
            self._recent.popleft()

    def give_back(self, position: int, *, failed: bool) -> None:
        """Go back to the first batch that was not trained on. An iterator loses one that failed."""
        untrained = list(self._recent)[max(len(self._recent) - (self._position - position), 0) :]
        self._recent.clear()
        self._position = position
        if failed and not isinstance(self.source, Iterator):
            self.source = None  # it is read again, by when the user may have mended it
        self._unread.extendleft(reversed(untrained[failed:]))


class Feed:
    """A series of batches for `fit` or `evaluate`."""

    def __init__(
        self, data: Iterable[Any], placement: Placement, reader: Reader | None = None
    ) -> None:
        if is_arrays(data) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
            raise TypeError(
                f"expected a series of batches, got a {type(data).__name__}. Wrap arrays in "
                "DataLoader(data, batchsize=...), or pass [(x, y)] for one full batch"
            )
        self._data, self._placement, self.reader = data, placement, reader
        self._uploaded: tuple | None = None
        self.one_shot = isinstance(data, Iterator)
        self.is_read = reader is not None and not _is_plain_loader(data)
        self.length: int | None = None
        with contextlib.suppress(TypeError):  # PyTorch's loader over a stream has no length
            self.length = len(data) if isinstance(data, Sized) else None
        # What must stay the same for a place in an epoch to keep its meaning.
        self.signature: list[Any] = [self.length]
        if isinstance(data, DataLoader):
            self.signature += [data._count, data._shuffle, data.batchsize]

    @property
    def items(self) -> int | None:
        """How much data there is, whatever the size of its batches, where that can be known."""
        data: Any = self._data
        if isinstance(data, DataLoader):
            return data._count
        if isinstance(data, list | tuple):
            firsts = [next(iter(jax.tree.leaves(batch)), None) for batch in data]
            return sum((*getattr(x, "shape", ()), 1)[0] for x in firsts)
        with contextlib.suppress(TypeError):
            return len(getattr(data, "dataset", None))  # type: ignore[arg-type]
        return self.length

    @functools.cached_property
    def origins(self) -> list[Any]:
        """The arrays or data sets that the batches come from."""
        data: Any = self._data
        if isinstance(data, DataLoader):
            return list(parts_of(data.data).values())
        if isinstance(data, list | tuple):
            return jax.tree.leaves([*data[:1], *data[-1:]])
        return [data.dataset] if hasattr(data, "dataset") else []

    def digest(self) -> int | None:
        """A checksum of a few rows, to tell other data of the same size. Data sets have none."""
        arrays = [x.indices if isinstance(x, OneHotArray) else x for x in self.origins]
        arrays = [
            x
            for x in arrays
            if is_array(x) and x.ndim and getattr(x, "is_fully_addressable", True) and not is_key(x)
        ]
        rows = [np.asarray(jax.device_get(x[:: len(x) // _SAMPLE_ROWS + 1])) for x in arrays]
        return zlib.crc32(b"".join(narrow(row).tobytes() for row in rows)) if rows else None

    def is_read_by(self, reader: Reader) -> bool:
        """Whether a reader stands in this data, or in none, as after a restore."""
        return reader.source is None or reader.source is self._data

    def refresh(self) -> None:
        """Forget a copy of host data, which the user's code may have changed."""
        self._uploaded = None

    def _on_device(self, loader: DataLoader) -> tuple | None:
        """The whole data as a loss's arguments on the device, if it is there or small enough."""
        parts, device = parts_of(loader.data).values(), self._placement.local
        plain = all(
            isinstance(x, jax.Array | OneHotArray)
            or (type(x) is np.ndarray and x.dtype.kind not in "OUSTMm")
            for x in parts
        )
        if (
            self._uploaded is not None
            or loader._transform
            or not plain
            or len(self._placement.devices) > 1
        ):
            return self._uploaded
        leaves = jax.tree.leaves(list(parts))
        away = [x for x in leaves if not isinstance(x, jax.Array) or x.devices() != {device}]
        stats = device.memory_stats() or {}
        room = min(
            _UPLOAD_BYTES, (stats.get("bytes_limit", 0) - stats.get("bytes_in_use", 0)) // 16
        )
        bound = any(isinstance(x, jax.Array) and x.committed for x in away)
        if sum(x.nbytes for x in away) <= room and not bound and loader._device in (None, device):
            self._uploaded = move(arguments(loader.data, copy=False), device)
        return self._uploaded

    def epoch(
        self,
        number: int,
        entropy: list[int] | None,
        start: int = 0,
        limit: int | None = None,
        span: Callable[[Batch], int] = lambda _: 1,
    ) -> Generator[Batch | Span, None, None]:
        """Up to `limit` batches from `start`. `span(batch)` says how many may go at once."""
        data, placement = self._data, self._placement
        if not _is_plain_loader(data):
            fresh = (
                (Batch(arguments(batch)) for batch in data)
                if self.reader is None
                else self.reader.batches(data, start)
            )
            yield from itertools.islice(fresh, limit)
            return
        assert isinstance(data, DataLoader)
        epoch = Epoch(data, number, entropy)
        stop = len(data) if limit is None else min(len(data), start + limit)
        if (whole := self._on_device(data)) is not None:
            yield from _spans(
                whole,
                epoch,
                jax.device_put(epoch.order, placement.local),
                start,
                stop,
                data.batchsize,
                span,
            )
            return

        def load(index: int) -> Batch:
            rows = epoch.rows(index)
            # A transform may pad to the longest item, so it must see the whole batch.
            share = None if data._transform else placement.share(len(rows))
            batch = arguments(epoch.batch(index, share), copy=data._transform is not None)
            if placement.chosen or (data._device is None and not committed_devices(batch)):
                batch = placement.put_batch(batch, None if share is None else len(rows))
            elif data._device is not None:
                batch = move(batch, data._device)
            return Batch(batch, rows)

        batches = map(load, range(start, stop))
        in_memory = not data._transform and all(
            type(x) is np.ndarray for x in parts_of(data.data).values()
        )
        # On the CPU a thread would only compete with the step, unless loading has to wait or work.
        yield from (
            batches if in_memory and placement.local.platform == "cpu" else prefetched(batches)
        )


def _spans(
    data: tuple,
    epoch: Epoch,
    order: jax.Array,
    start: int,
    stop: int,
    size: int,
    span: Callable[[Batch], int],
) -> Iterator[Batch | Span]:
    def piece(index: int, count: int) -> Span:
        rows = epoch.order[index * size : (index + count) * size]
        return Span(data, order, index * size, count, len(rows) // count, rows)

    full = len(epoch.order) // size
    most = span(piece(start, 1).batch(0)) if min(stop, full) - start > 1 else 1
    # One length for all spans means one compilation; this one leaves the fewest single steps.
    count = full // math.ceil(full / most) if full else 1
    while start < stop:
        if count > 1 and start + count <= min(stop, full):
            yield piece(start, count)
            start += count
        else:
            yield piece(start, 1).batch(0)
            start += 1
