"""Reading a file of BSON.jl's.

Julia's values are documents with a `tag`. A struct has its type's name and its fields by position,
an array its bytes in column-major order, and a value that is used twice is in `_backrefs`. The
file can also hold the code of closures, which is never looked at.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from fluxlike.core.errors import CheckpointError, InputError
from fluxlike.interop.flux.records import Budget, Record
from fluxlike.runtime.environment import optional

_NUMBERS: dict[str, Any] = {
    "Bool": np.bool_,
    "BFloat16": jnp.bfloat16,
    **{f"Float{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"Int{bits}": f"<i{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"UInt{bits}": f"<u{bits // 8}" for bits in (8, 16, 32, 64)},
}


def _is_backref(node: Any) -> bool:
    return isinstance(node, dict) and node.get("tag") == "backref"


class _Reader:
    """The values of one BSON.jl document, as records."""

    def __init__(self, backrefs: list[Any]) -> None:
        self.backrefs = backrefs
        self.budget = Budget()
        self.seen: dict[int, Any] = {}

    def _target(self, node: Any) -> Any:
        """What a node stands for, if it is a back reference."""
        if not _is_backref(node):
            return node
        if not 1 <= node["ref"] <= len(self.backrefs):
            raise InputError(f"there is no shared value {node['ref']}")
        return self.backrefs[node["ref"] - 1]

    def value(self, node: Any, depth: int = 0) -> Any:
        if _is_backref(node):
            target = self._target(node)
            self.budget.enter(depth, 0)
            if node["ref"] not in self.seen:
                self.seen[node["ref"]] = self.value(target, depth + _is_backref(target))
            return self.seen[node["ref"]]
        if isinstance(node, list):
            return Record.of(self._items(node, depth))
        if isinstance(node, bytes):
            return np.frombuffer(node, np.uint8)
        if not isinstance(node, dict):
            return node if isinstance(node, int | float | str) else None
        match node.get("tag"):
            case "symbol":
                return str(node["name"])
            case "tuple" | "svec":
                return Record.of(self._items(node["data"], depth))
            case "array":
                return self._array(node, depth)
            case "struct":
                return self._struct(node, depth)
            case str():
                return Record({}, ("a Julia type or module",))
        return Record(dict(zip(node, self._items([*node.values()], depth), strict=True)))

    def _items(self, nodes: Any, depth: int) -> list[Any]:
        nodes = self._target(nodes)
        self.budget.enter(depth, len(nodes))
        return [self.value(node, depth + 1) for node in nodes]

    def _kind(self, node: dict[str, Any]) -> tuple[str, ...]:
        """The name of an array's or a struct's type, after those of its modules."""
        kind = self._target(node["type"])
        if kind["tag"] != "datatype":
            return ("a closure",)
        return tuple(map(str, self._target(kind["name"])))

    def _array(self, node: dict[str, Any], depth: int) -> Any:
        kind, data = self._kind(node), self._target(node["data"])
        if not isinstance(data, bytes):
            return Record.of(self._items(data, depth))
        if kind[-1] not in _NUMBERS:
            return Record({}, (f"an array of {kind[-1]}",))
        shape, flat = self._target(node["size"]), np.frombuffer(data, _NUMBERS[kind[-1]])
        if not all(isinstance(n, int) for n in shape) or math.prod(shape[:64]) != flat.size:
            raise InputError(f"an array of size {shape!s:.60} has {flat.size} numbers")
        if kind[-1] == "BFloat16":
            flat = flat.astype(np.float32)
        return flat.reshape(shape, order="F") if flat.size else None

    def _struct(self, node: dict[str, Any], depth: int) -> Any:
        kind, data = self._kind(node), self._target(node["data"])
        if isinstance(data, bytes):
            number = _NUMBERS.get(kind[-1])
            return Record({}, kind) if number is None else np.frombuffer(data, number).item()
        if "Random" in kind[:-1]:  # a Dropout's generator, whose arrays are no weights
            return Record({}, kind)
        items = self._items(data, depth)
        if kind[-1] == "NamedTuple":
            parameters = self._target(self._target(node["type"])["params"])
            names = self.value(parameters[0], depth)
            return Record(dict(zip(map(str, names.fields.values()), items, strict=True)))
        if kind[-1] == "Dict" and all(isinstance(item, Record) for item in items):
            keys, values = (item.fields.values() for item in items)
            return Record(dict(zip(map(str, keys), values, strict=True)))
        return Record.of(items, kind)


@contextlib.contextmanager
def variables(path: str) -> Iterator[dict[str, Callable[[], Any]]]:
    """For each variable of a file, a function that reads it."""
    bson = optional("bson", "flux")
    try:
        document = bson.decode(Path(path).read_bytes())
        reader = _Reader(document.pop("_backrefs", []))
        if document.get("tag") == "struct":  # a Dict whose keys are not symbols
            values = reader.value(document).fields
            yield {name: partial(values.get, name) for name in values}
        else:
            yield {name: partial(reader.value, node) for name, node in document.items()}
    except CheckpointError:
        raise
    except (bson.errors.BSONError, RecursionError) as error:
        raise CheckpointError(f"it is damaged, or nested too deeply ({error!s:.200})") from None
    except (AttributeError, LookupError, TypeError, ValueError) as error:  # a node of another form
        raise CheckpointError(
            f"it is damaged, or BSON.jl did not write it ({error!r:.200})"
        ) from None
