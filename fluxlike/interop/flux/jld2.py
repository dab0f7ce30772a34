"""Reading a JLD2 file, which is HDF5.

A struct or a tuple is a compound value, and what is mutable in it is a reference to a dataset. A
field that holds no data, such as a function or `nothing`, has no entry. h5py cannot read the names
of Julia's types, so records from here have none.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from fluxlike.core.errors import CheckpointError
from fluxlike.interop.flux.records import Budget, Record
from fluxlike.runtime.environment import optional

_BEST_COMPRESSION = 1100  # deflate cannot pass 1,032 to 1
_UNREADABLE = ("a value that h5py cannot read",)


class _Reader:
    """The values of one open JLD2 file, as records."""

    def __init__(self, h5py: Any, file: Any) -> None:
        self.h5py, self.file = h5py, file
        self.budget = Budget()
        self.seen: dict[Any, Any] = {}

    def members(self, group: Any) -> list[str]:
        """The names in a group. JLD2 makes no other links, and those could lead to other files."""
        self.budget.enter(0, len(group))
        links = {name: group.get(name, getlink=True) for name in group if name != "_types"}
        return [name for name, link in links.items() if isinstance(link, self.h5py.HardLink)]

    def stored(self, item: Any, depth: int = 0) -> Any:
        """The value of a group or a dataset, which is read once however often it is used."""
        self.budget.enter(depth, 0)
        if item.id not in self.seen:
            if isinstance(item, self.h5py.Group):
                names = self.members(item)
                value = Record({name: self.stored(item[name], depth + 1) for name in names})
            else:
                value = self._dataset(item, depth)
            self.seen[item.id] = value
        return self.seen[item.id]

    def _dataset(self, dataset: Any, depth: int) -> Any:
        if not isinstance(dataset, self.h5py.Dataset) or dataset.shape is None:
            return None
        try:
            dtype = dataset.dtype
        except TypeError:
            return Record({}, _UNREADABLE)
        if dtype.kind not in "biuf":
            self.budget.enter(depth, dataset.size)
        self.budget.allocate(dataset.size * dtype.itemsize)
        self._check_storage(dataset)
        try:
            data = dataset[()]
        except TypeError:
            return Record({}, _UNREADABLE)
        # A reference straight to another adds no record, but must not go round for ever.
        return self._value(data, depth + isinstance(data, self.h5py.Reference))

    def _check_storage(self, dataset: Any) -> None:
        """Refuse data that HDF5 would make up, fetch from another file or load a plug-in for."""
        plist, h5z = dataset.id.get_create_plist(), self.h5py.h5z
        filters = {plist.get_filter(index)[0] for index in range(plist.get_nfilters())}
        if filters - {h5z.FILTER_DEFLATE, h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32}:
            raise CheckpointError(
                "it is compressed with something else than zlib. Save it with compress=false"
            )
        if plist.get_external_count() or plist.get_layout() == self.h5py.h5d.VIRTUAL:
            raise CheckpointError("it keeps an array in another file, which JLD2 never does")
        room = dataset.id.get_storage_size() * (_BEST_COMPRESSION if filters else 1)
        if dataset.dtype.kind in "biuf" and room < dataset.nbytes:
            raise CheckpointError(
                f"it is damaged: an array of size {dataset.shape[::-1]} lacks its data"
            )

    def _value(self, data: Any, depth: int) -> Any:
        if isinstance(data, self.h5py.Reference):
            return self.stored(self.file[data], depth) if data else None
        if isinstance(data, np.ndarray):
            return data.T if data.dtype.kind in "biuf" else self._vector(data.ravel(), depth)
        if isinstance(data, np.void) and data.dtype.names:
            self.budget.enter(depth, len(data.dtype.names))
            fields = {name: self._value(data[name], depth + 1) for name in data.dtype.names}
            return Record(fields, complete=False)
        if isinstance(data, bytes):
            return data.decode(errors="replace")
        return data.item() if isinstance(data, np.number | np.bool_) else None

    def _vector(self, data: np.ndarray, depth: int) -> Record:
        items = [self._value(item, depth + 1) for item in data]
        pairs = [item.fields for item in items if isinstance(item, Record)]
        if len(pairs) == len(items) and all(list(pair) == ["first", "second"] for pair in pairs):
            return Record({str(pair["first"]): pair["second"] for pair in pairs})  # a Dict
        return Record.of(items)


@contextlib.contextmanager
def variables(path: str) -> Iterator[dict[str, Callable[[], Any]]]:
    """For each variable of a file, a function that reads it."""
    h5py = optional("h5py", "flux")
    try:
        with h5py.File(path, "r") as file:
            reader = _Reader(h5py, file)
            yield {name: partial(reader.stored, file[name]) for name in reader.members(file)}
    except CheckpointError:
        raise
    except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:  # all from HDF5
        raise CheckpointError(f"it is truncated or damaged ({error})") from None
