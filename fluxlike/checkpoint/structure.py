"""A structure of slots as JSON, and back. Decoding only looks names up in a fixed table."""

import collections
import enum
import functools
import inspect
import math
from types import BuiltinFunctionType
from typing import Any

import numpy as np

from fluxlike.checkpoint.settings import settings_of
from fluxlike.core.errors import CheckpointError
from fluxlike.core.layer import Layer, assemble
from fluxlike.core.names import KNOWN, code, name_of
from fluxlike.core.tree import Slot, branch, join, split
from fluxlike.core.walk import fields
from fluxlike.editing.destructure import Restructure
from fluxlike.onehot import OneHotArray

MAX_DEPTH = 64
TOO_DEEP = f"the structure is nested more than {MAX_DEPTH} levels deep; flatten it"
_MOST_CHARACTERS = 1 << 25  # NumPy pads every string of an array to the longest
_TOO_WIDE = (
    f"an array of strings takes more than {_MOST_CHARACTERS:,} characters with its padding; "
    "store them as a list"
)
_SCALARS: dict[str, Any] = {"float": float, "complex": complex, "bytes": bytes.fromhex}
_SEQUENCES = {"list": list, "tuple": tuple}
_MAPPINGS = {"dict": dict, "ordered": collections.OrderedDict}


def encode(value: Any, depth: int = 0, in_layer: bool = False) -> Any:
    """A plain JSON value, or an object whose `"type"` says what it stands for."""
    if depth > MAX_DEPTH:
        raise CheckpointError(TOO_DEEP)

    def inner(item: Any) -> Any:
        return encode(item, depth + 1, in_layer or isinstance(value, Layer | Restructure))

    def pairs(keys: Any, items: Any) -> list[list[Any]]:
        return [[inner(key), inner(item)] for key, item in zip(keys, items, strict=True)]

    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if kind in (float, complex):
        return {"type": kind.__name__, "value": repr(value)}
    if kind is bytes:
        return {"type": "bytes", "value": value.hex()}
    if kind is Slot:
        return {"type": "array", "index": value.index}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcUSO":
        if (
            value.dtype.kind in "US"
            and value.size * np.char.str_len(np.asarray(value)).max(initial=0) > _MOST_CHARACTERS
        ):
            raise CheckpointError(_TOO_WIDE)
        plain = inner(np.ravel(value).tolist())
        return {
            "type": "numpy",
            "dtype": value.dtype.kind if value.dtype.kind in "USO" else value.dtype.name,
            "shape": list(value.shape),
            "value": plain,
        }
    if name := name_of(value):
        return {"type": "name", "name": name}
    if isinstance(value, Layer):
        blueprint, attributes = value._blueprint, fields(value)
        return {
            "type": "layer",
            "name": kind.__name__,
            "known": name_of(kind) is not None,
            "items": pairs(attributes, attributes.values()),
            "frozen": sorted(blueprint.frozen),
            "testmode": blueprint.testmode,
            # A user's layer prints from `like`, and its arguments may hold a secret.
            "arguments": blueprint.arguments if name_of(kind) else {},
        }
    if kind is Restructure:
        kept = [value._kept.arrays.get(path) for path in value._form.paths]
        return {
            "type": "object",
            "name": kind.__name__,
            "known": False,
            "items": pairs(["_kept"], [kept]),
            "target": inner(value._target()),
            "shapes": [list(shape) for _, shape, _ in value._pieces],
        }
    if kind is OneHotArray:
        return {
            "type": "onehot",
            "items": pairs(["indices", "count"], [value.indices, value.count]),
        }
    if kind is collections.OrderedDict or name_of(kind) == "History":
        label = "history" if name_of(kind) else "ordered"
        return {"type": label, "items": pairs(value, value.values())}
    opened = branch(value)
    if opened is None:
        return _opaque(value)
    is_own_mapping = opened.kind == "mapping" and kind is not collections.defaultdict
    if in_layer and is_own_mapping and not split(value)[1]:
        return _opaque(value)  # a config, like an object of any other class of the user's
    if opened.kind in _SEQUENCES:
        return {"type": opened.kind, "values": [*map(inner, opened.items)]}
    items = pairs(opened.keys, opened.items)
    if opened.kind in ("dict", "mapping", "partial"):
        return {"type": "partial" if opened.kind == "partial" else "dict", "items": items}
    return {
        "type": "object",
        "name": kind.__name__,
        "known": name_of(kind) is not None,
        "items": items,
    }


def _opaque(value: Any) -> dict[str, Any]:
    """The node for what only `like` can supply."""
    exact = isinstance(value, enum.Enum | type | np.dtype | BuiltinFunctionType)
    name = str(value) if isinstance(value, enum.Enum | np.dtype) else code(value)
    node = {"type": "opaque", "name": name, "exact": exact, "data": not (exact or callable(value))}
    return node if exact or inspect.isroutine(value) else node | {"settings": settings_of(value)}


def children(node: Any) -> list[tuple[Any, Any]]:
    """The keys and nodes directly inside a node."""
    if not isinstance(node, dict):
        return []
    if "values" in node:
        return list(enumerate(node["values"]))
    return [(decode(key), item) for key, item in node.get("items", [])]


def check_depth(root: Any) -> None:
    """Refuse JSON that is nested deeper than `encode` writes, without recursion."""
    level = [root]
    for _ in range(3 * MAX_DEPTH + 8):  # a level of structure takes up to three of JSON
        nested = [
            x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list)
        ]
        level = [item for items in nested for item in items]
    if level:
        raise CheckpointError(f"its structure is nested more than {MAX_DEPTH} levels deep")


def marks(node: dict[str, Any]) -> dict[str, Any]:
    """What a layer's node says is frozen, and whether the layer is in test mode."""
    return {"frozen": frozenset(map(str, node["frozen"])), "testmode": bool(node["testmode"])}


def decode(node: Any, slots: dict[int, Slot] | None = None, path: str = "") -> Any:
    """Undo `encode`. `slots` collects one slot for each array, however often it is used."""
    if not isinstance(node, dict | list):
        return node
    kind = node["type"]  # type: ignore[call-overload]
    assert isinstance(node, dict)
    if kind == "opaque" or (kind in ("layer", "object") and not node["known"]):
        raise CheckpointError(
            f"{path or 'it'} is {node['name']}, which is not part of fluxlike, and loading never "
            "imports or runs what a file names. Build the same structure, and pass it as like="
        )
    inner = [(key, decode(item, slots, join(path, key))) for key, item in children(node)]
    match kind:
        case "array" if slots is not None and node["index"] >= 0:
            return slots.setdefault(node["index"], Slot(node["index"]))
        case "float" | "complex" | "bytes":
            return _SCALARS[kind](node["value"])
        case "numpy":
            return _numpy(node)
        case "name":
            return _known(node["name"])
        case "list" | "tuple":
            return _SEQUENCES[kind](item for _, item in inner)
        case "dict" | "ordered":
            return _MAPPINGS[kind](inner)
        case "partial":
            parts = dict(inner)
            return functools.partial(parts["func"], *parts["args"], **parts["keywords"])
        case "onehot":
            return OneHotArray._unchecked(dict(inner)["indices"], int(dict(inner)["count"]))
        case "history":
            return _known("History")(inner)
        case "object" if issubclass(_known(node["name"]), tuple):
            return _known(node["name"])(**dict(inner))
        case "layer" if issubclass(_known(node["name"]), Layer) and all(
            k and "." not in k for k, _ in inner
        ):
            return assemble(
                _known(node["name"]), dict(inner), arguments=dict(node["arguments"]), **marks(node)
            )
    raise CheckpointError(f"it is corrupt: {path or 'its root'} is not a valid {kind!r:.40}")


def _known(name: str) -> Any:
    if name not in KNOWN:
        raise CheckpointError(f"it names {name!r:.60}, which this fluxlike lacks; upgrade fluxlike")
    return KNOWN[name]


def _numpy(node: dict[str, Any]) -> Any:
    values, name = decode(node["value"]), node["dtype"]
    if name not in ("U", "S", "O") and np.dtype(name).kind not in "biufc":
        raise CheckpointError(f"it is corrupt: {name!r:.40} is not a type of number")
    if name in "US" and len(values) * max(map(len, values), default=0) > _MOST_CHARACTERS:
        raise CheckpointError(_TOO_WIDE)
    array = np.fromiter(values, object, len(values)) if name == "O" else np.array(values, name)
    return array.reshape(node["shape"])[()]
