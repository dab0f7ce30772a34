"""Bringing a user's data to the devices, one epoch at a time."""

import contextlib
import functools
import itertools
import math
import zlib
from collections.abc import Generator, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import jax
import numpy as np

from fluxlike.core.arrays import committed_devices, is_key, narrow
from fluxlike.core.errors import InputTypeError
from fluxlike.core.tree import is_array
from fluxlike.data.batches import Batch, DeviceData, Span, arguments, is_arrays
from fluxlike.data.loader import DataLoader, Epoch, parts_of
from fluxlike.data.prefetch import prefetched
from fluxlike.data.reader import Reader
from fluxlike.device import move
from fluxlike.distributed.placement import Placement
from fluxlike.onehot import OneHotArray
from fluxlike.runtime.backends import free_bytes

_UPLOAD_BYTES = 1 << 30
_SAMPLE_ROWS, _SUMMED_ROWS = 16, 1 << 20


def _is_plain_loader(data: Any) -> bool:
    """Whether batches can be made without iterating. A subclass may change them on the way."""
    return (
        isinstance(data, DataLoader)
        and type(data).__iter__ is DataLoader.__iter__
        and type(data).__len__ is DataLoader.__len__
    )


def _leaves(batches: Any) -> Iterator[Any]:
    """JAX's leaves, with those of the mappings that it does not open."""
    for leaf in jax.tree.leaves(batches):
        yield from _leaves(dict(leaf)) if isinstance(leaf, Mapping) else [leaf]


def _readable(parts: Iterable[Any]) -> list[Any]:
    arrays = (x.indices if isinstance(x, OneHotArray) else x for x in parts)
    return [
        x
        for x in arrays
        if is_array(x) and x.ndim and getattr(x, "is_fully_addressable", True) and not is_key(x)
    ]


class Joining(NamedTuple):
    """A plan for running several steps in one dispatch."""

    most: int
    is_exact: bool  # whether each other number would need a program of its own


class Feed:
    """A user's data, as the batches that `fit` or `evaluate` takes on the devices."""

    def __init__(
        self, data: Iterable[Any], placement: Placement, reader: Reader | None = None
    ) -> None:
        if is_arrays(data) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
            raise InputTypeError(
                f"expected a series of batches, got a {type(data).__name__}. Wrap arrays in "
                "DataLoader(data, batchsize=...), or pass [(x, y)] for one full batch"
            )
        self._data, self._placement, self.reader = data, placement, reader
        self._uploaded: DeviceData | None = None
        self.one_shot = isinstance(data, Iterator)
        self.uses_reader = reader is not None and not _is_plain_loader(data)
        # Whether the user's code runs between batches, and so may change what a loss reads.
        self.runs_code = self.uses_reader and not isinstance(data, list | tuple)
        self.length: int | None = None
        with contextlib.suppress(TypeError):  # PyTorch's loader over a stream has no length
            self.length = len(data) if isinstance(data, Sized) else None
        # What must stay the same for a place in an epoch to keep its meaning.
        self.signature: list[Any] = [self.length]
        self.batchsize = data.batchsize if isinstance(data, DataLoader) else 0
        if isinstance(data, DataLoader):
            self.signature += [data._count, data._shuffle, data.batchsize]

    @classmethod
    def for_evaluation(cls, data: Any, placement: Placement) -> "Feed":
        """A feed of data that is only measured on, which may also be the arrays of one batch."""
        return cls([data] if is_arrays(data) else data, placement)

    @property
    def items(self) -> int | None:
        """How much data there is, whatever the size of its batches, where that can be known."""
        data: Any = self._data
        if isinstance(data, DataLoader):
            return data._count
        if isinstance(data, list | tuple):
            firsts = [next(_leaves(batch), None) for batch in data]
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
            return [*_leaves([*data[:1], *data[-1:]])]
        return [data.dataset] if hasattr(data, "dataset") else []

    def checksum(self) -> int | None:
        """A sum over all rows, whatever their order and batches, to notice new validation data.

        It is None for a data set, or for very many rows.
        """
        is_list = isinstance(self._data, list | tuple)
        arrays = _readable(_leaves(self._data) if is_list else self.origins)
        if not arrays or len(arrays[0]) > _SUMMED_ROWS:
            return None
        lines = (x[:, x.shape[1] // 2] if x.ndim > 2 and x.size else x for x in arrays)
        words = (np.ascontiguousarray(narrow(np.asarray(jax.device_get(x)))) for x in lines)
        return sum(int(x.view(f"u{min(x.itemsize, 4)}").sum(dtype=np.uint64)) for x in words)

    def digest(self) -> int | None:
        """A checksum of a few rows, to tell other data of the same size. Data sets have none."""
        arrays = _readable(self.origins)
        rows = [np.asarray(jax.device_get(x[:: len(x) // _SAMPLE_ROWS + 1])) for x in arrays]
        return zlib.crc32(b"".join(narrow(row).tobytes() for row in rows)) if rows else None

    def is_read_by(self, reader: Reader) -> bool:
        """Whether a reader stands in this data, or in none, as after a restore."""
        return reader.source is None or reader.source is self._data

    def refresh(self) -> None:
        """Forget a copy of host data, which the user's code may have changed."""
        self._uploaded = None

    def _on_device(self, loader: DataLoader) -> DeviceData | None:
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
        room = min(_UPLOAD_BYTES, free_bytes(device) // 16)
        bound = any(isinstance(x, jax.Array) and x.committed for x in away)
        if sum(x.nbytes for x in away) <= room and not bound and loader._device in (None, device):
            self._uploaded = DeviceData(arguments(loader.data, copy=False), device)
        return self._uploaded

    def batch_on_device(self) -> tuple | None:
        """Stand-ins for a full batch, if the data is on the device and has more to join with it."""
        data: Any = self._data
        if (
            not _is_plain_loader(data)
            or self.length == 1
            or (whole := self._on_device(data)) is None
        ):
            return None
        return whole.types(data.batchsize)

    @property
    def short_batch(self) -> int | None:
        """The rows of a last batch that is like the others but for those."""
        data: Any = self._data
        if not _is_plain_loader(data) or data._transform or not data._partial or len(data) < 2:
            return None
        return data._count % data.batchsize or None

    def epoch(
        self,
        number: int,
        entropy: list[int] | None,
        start: int = 0,
        limit: int | None = None,
        joining: Joining | None = None,
    ) -> Generator[Batch | Span, None, None]:
        """Up to `limit` batches from `start`. On the device, several may be joined."""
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
            order = jax.device_put(epoch.order, placement.local)
            yield from _spans(whole, epoch, order, range(start, stop), data.batchsize, joining)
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
    data: DeviceData,
    epoch: Epoch,
    order: jax.Array,
    batches: range,
    size: int,
    joining: Joining | None,
) -> Iterator[Span]:
    def piece(index: int, count: int, is_joined: bool) -> Span:
        rows = epoch.order[index * size : (index + count) * size]
        return Span(data, order, index * size, count, len(rows) // count, rows, is_joined)

    start, full = batches.start, len(epoch.order) // size
    if batches and start < full and joining is None:
        data.picker(size)
    if batches and batches.stop > full:
        data.picker(len(epoch.order) % size)
    # One length for all spans leaves the fewest single steps.
    most = full // math.ceil(full / joining.most) if full and joining else 0
    while start < batches.stop:
        count = min(most, min(batches.stop, full) - start)
        is_joined = (
            count > 0 and joining is not None and (count == most > 1 or not joining.is_exact)
        )
        yield piece(start, count if is_joined else 1, is_joined)
        start += count if is_joined else 1
