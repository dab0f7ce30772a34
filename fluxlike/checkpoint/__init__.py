"""Saving any structure of arrays in one safetensors file, and loading it strictly."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from fluxlike.checkpoint import file
from fluxlike.checkpoint.compare import Entry, differences, outline
from fluxlike.checkpoint.migrations import migrate
from fluxlike.checkpoint.structure import TOO_DEEP, check_depth, children, decode, encode, marks
from fluxlike.checkpoint.tensors import from_tensor, to_tensors, type_name
from fluxlike.core.errors import CheckpointError, InputTypeError, public
from fluxlike.core.layer import Layer, remake
from fluxlike.core.paths import Form, flatten
from fluxlike.core.tree import Slot, branch, join, map_items
from fluxlike.core.walk import fields
from fluxlike.editing.rewrite import marked, with_arrays
from fluxlike.runtime.transfer import concrete

__all__ = ["load", "save"]

Path = str | os.PathLike[str]


def mismatch(lines: list[str]) -> CheckpointError:
    return CheckpointError("it does not fit:\n  " + "\n  ".join(lines))


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file in errors, and report a structure that makes no sense as corruption."""
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"cannot load {os.fspath(path)}: {error}") from None
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise CheckpointError(
            f"cannot load {os.fspath(path)}: it is corrupt, or nested too deeply; its structure is "
            f"not valid ({error!r:.200})"
        ) from None


def _as_kind_of(like: Any, value: Any) -> Any:
    """A value whose dicts are mappings of the classes that `like` has, where their keys agree."""
    old, new = branch(like), branch(value)
    if old is None or new is None or {*old.keys} != {*new.keys}:
        return value
    likes = dict(zip(old.keys, old.items, strict=True))
    items = [_as_kind_of(likes[key], item) for key, item in zip(new.keys, new.items, strict=True)]
    kind = old._replace(keys=new.keys) if (old.kind, new.kind) == ("mapping", "dict") else new
    return kind.close(items)


def _with_values(node: Any, values: dict[tuple, Any], keys: tuple = ()) -> Any:
    """A structure with these values in it, each at a tuple of keys.

    A dotted path would not do, since `1` and `"1"` may both be keys of one dict.
    """
    if keys in values:
        return _as_kind_of(node, values[keys])
    if isinstance(node, Layer):
        return remake(node, _with_values(fields(node), values, keys))
    return map_items(lambda key, item: _with_values(item, values, (*keys, key)), node)


class VerifiedFile:
    """A saved file, from which the whole structure or one entry of a dict can be built."""

    def __init__(self, path: Path) -> None:
        self.path = os.fspath(path)
        with reading(path):
            self._tensors, text, self._version = file.read(path)
            document = file.parsed(text)
            check_depth(document)
            self._root, self._table = document["root"], document["arrays"]
            self.kind = document["kind"]

    def entries(self) -> list[str]:
        return [name for name, _ in children(self._root)]

    def types(self) -> dict[str, str]:
        """The type of each tensor, by its name."""
        with reading(self.path):
            return {row["name"]: row["dtype"] for row in self._table}

    def build(self, like: Any = None, entry: str | None = None, *, on_host: bool = False) -> Any:
        """The saved structure, or one `entry` of it, in the form of `like` if that is given.

        Without `like`, `on_host` gives NumPy's arrays and not JAX's.
        """
        arrays, form = flatten(like)
        wanted = outline(encode(form.slots()), [(type_name(x), x.shape) for x in arrays])
        with reading(self.path):
            root = self._root if entry is None else dict(children(self._root))[entry]
            migrate(root, self._table, self._version, like)
            if like is None:
                return self._rebuilt(root, on_host)
            return self._filled(root, arrays, form, wanted)

    def _rebuilt(self, root: Any, on_host: bool) -> Any:
        """A structure from the file alone, whose classes and functions are found by name."""
        slots: dict[int, Slot] = {}
        slotted, like = decode(root, slots), np.zeros(()) if on_host else None
        found = {i: from_tensor(self._table[i], self._tensors, like) for i in slots}
        flatten(slotted)[1].places  # noqa: B018 (checks the ties)
        return with_arrays(slotted, found)

    def _filled(self, root: Any, arrays: list[Any], form: Form, wanted: dict[tuple, Entry]) -> Any:
        """The user's structure, whose outline is `wanted`, with the file's arrays and values."""
        saved = outline(root, [(row["dtype"], row["shape"]) for row in self._table])
        if lines := differences(saved, wanted):
            raise mismatch(lines)
        rows = {
            wanted[keys].node["index"]: self._table[x.node["index"]]
            for keys, x in saved.items()
            if x.role == "array"
        }
        found = {i: from_tensor(row, self._tensors, arrays[i]) for i, row in rows.items()}
        flags = {join(*keys): marks(x.node) for keys, x in saved.items() if x.role == "layer"}
        values = {keys: decode(x.node) for keys, x in saved.items() if x.role == "value"}
        slotted = _with_values(form.slots(), values)
        return with_arrays(marked(slotted, lambda path, _: flags.get(path, {})), found)


def write(path: Path, x: Any, kind: str) -> None:
    """Save `x`. Its `kind`, "value" or "trainer", tells a reader what the file holds."""
    if not isinstance(path, str | os.PathLike):
        raise InputTypeError(f"the path comes first: save(path, x); got a {type(path).__name__}")
    try:
        arrays, form = concrete(x, "save", error=CheckpointError)
    except RecursionError:
        raise CheckpointError(TOO_DEEP) from None
    root = encode(form.slots())
    for keys, entry in outline(root, [("", ())] * len(arrays)).items():
        if entry.role == "lost":
            raise CheckpointError(
                f"cannot save {join(*keys) or 'the value'}, {entry.node['name']}: a file holds "
                "arrays, layers, numbers and strings, in dicts, lists, tuples and dataclasses"
            )
    tensors, table = to_tensors(arrays, form.paths)
    file.write(path, tensors, {"kind": kind, "root": root, "arrays": table})


@public
def save(path: Path, x: Any) -> None:
    """Write a model, or any structure of arrays, to one safetensors file keyed by path.

    The write is atomic: if it fails or is killed, an earlier file stays whole.

    Args:
        path: The file to write. Missing folders are made.
        x: Layers, arrays, numbers and strings, in any mappings, lists, tuples and dataclasses. For
            a trainer, use `Trainer.save`.

    Examples:
        >>> fl.save("model.safetensors", fl.Dense(2, 3, fl.relu))
        >>> fl.load("model.safetensors")
        Dense(2, 3, relu)  # 9 parameters
    """
    if hasattr(x, "restore") and hasattr(x, "fit"):
        raise InputTypeError("a trainer saves itself: trainer.save(path)")
    write(path, x, "value")


@public
def load(path: Path, like: Any = None) -> Any:
    """Read what `save` wrote. Nothing that a file names is imported or run.

    Args:
        path: A file from `save`. One from `Trainer.save` gives the model in it.
        like: A structure of the same form, such as a newly built model, to take the file's values.
            It is needed for layers, functions and classes of your own. With None, fluxlike's own
            are rebuilt by name, and a mapping of another class comes back as a dict.

    Returns:
        The saved structure. Its arrays land on JAX's default device, or where those of `like` are.

    Raises:
        CheckpointError: The file is damaged, is of another kind, or needs `like`. Or it does not
            fit `like`, and then every difference is listed.

    Examples:
        >>> def build():
        ...     return fl.Chain(fl.Dense(2, 3), lambda x: 2 * x)
        >>> fl.save("model.safetensors", build())
        >>> len(fl.load("model.safetensors", like=build()))
        2
    """
    if isinstance(like, type):
        raise InputTypeError(
            f"like must be a built model, not its class: like={like.__name__}(...)"
        )
    saved = VerifiedFile(path)
    if saved.kind == "trainer":  # what one wants from a trainer's file is its model
        return saved.build(like, "model")
    return saved.build(like)
