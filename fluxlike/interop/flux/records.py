"""Julia's values as plain data, whichever kind of file they came from, and limits on reading them.

A value is a `Record`, a NumPy array with Julia's shape, a number, a string or None.
"""

import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fluxlike.core.errors import CheckpointError

MAX_BYTES = 8 << 30
MAX_VALUES = 100_000  # an array of numbers counts as one
MAX_DEPTH = 64


def spelled(name: object) -> str:
    """A field's name as Python's parser would spell it, which for one turns ² into 2."""
    return unicodedata.normalize("NFKC", str(name))


class Record:
    """A struct, a tuple, a vector of such values or a function.

    Args:
        fields: By name, or else by position, from "1".
        kind: The Julia type with its modules, if the file tells it.
        complete: False if fields that hold no data, such as functions, may have been left out.
    """

    def __init__(
        self, fields: Mapping[str, Any], kind: tuple[str, ...] = (), *, complete: bool = True
    ) -> None:
        self.fields = {spelled(name): value for name, value in fields.items()}
        self.kind, self.complete = kind, complete
        self.numbered = all(name.isdecimal() for name in self.fields)
        # Known once and for all, so that nothing has to walk values that are shared many times.
        self.holds_arrays = any(map(holds_arrays, self.fields.values()))

    @classmethod
    def of(cls, items: Iterable[Any], kind: tuple[str, ...] = ()) -> "Record":
        """A record of fields by position."""
        return cls({str(place): item for place, item in enumerate(items, 1)}, kind)


def holds_arrays(value: Any) -> bool:
    return value.holds_arrays if isinstance(value, Record) else isinstance(value, np.ndarray)


def described(value: Any) -> str:
    """A value in a few words, for a message."""
    if isinstance(value, np.ndarray):
        return f"an array of size {value.shape}"
    if not isinstance(value, Record):
        return "nothing" if value is None else f"{value!r:.40}"
    if value.kind:
        return ".".join(value.kind).replace("#", "").removeprefix("Main.")
    if value.numbered:
        return f"a list of {len(value.fields)}" if value.fields else "nothing"
    return f"a struct with the fields {', '.join(value.fields):.200}"


class Budget:
    """A count of what a reader takes from a file, which stops it at the limits."""

    def __init__(self) -> None:
        self.values = self.bytes = 0

    def enter(self, depth: int, count: int) -> None:
        """Before reading the `count` fields of a record."""
        self.values += count
        if depth > MAX_DEPTH:
            raise CheckpointError(
                f"it is nested more than {MAX_DEPTH} levels deep, or contains itself. "
                "Save Flux.state(model) alone"
            )
        if self.values > MAX_VALUES:
            raise CheckpointError(
                f"it holds more than {MAX_VALUES:,} values besides the numbers in its arrays. "
                "Pick the model with name=, or save Flux.state(model) alone"
            )

    def allocate(self, size: int) -> None:
        """Before reading `size` bytes."""
        self.bytes += size
        if self.bytes > MAX_BYTES:
            raise CheckpointError(
                f"it holds more than {MAX_BYTES >> 30} GiB. Save the model in parts"
            )
