"""Checking a saved structure against the one that it is loaded into."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fluxlike.checkpoint.structure import children, decode
from fluxlike.core.errors import warn
from fluxlike.core.names import code
from fluxlike.core.tree import join


class Entry(NamedTuple):
    """What is at one path.

    Attributes:
        role: An "array"; a "layer"; a "group", such as a list, with arrays or layers in it; a
            "setting", which must be equal on both sides; a plain "value", which is taken from the
            file; or "lost", for data that a file cannot hold.
        text: What is compared, and shown in errors.
        node: What `encode` gave for it.
    """

    role: str
    text: str
    node: Any


def _types(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        yield node["type"]
        for _, item in children(node):
            yield from _types(item)


def outline(root: Any, arrays: Sequence[tuple[str, Sequence[int]]]) -> dict[tuple, Entry]:
    """An entry for each path, as a tuple of keys. `arrays` gives each array's type and shape."""
    entries: dict[tuple, Entry] = {}
    first: dict[int, str] = {}
    stack: list[tuple[tuple, Any, bool]] = [((), root, False)]
    while stack:
        keys, node, in_layer = stack.pop()
        types = set(_types(node))
        kind = node["type"] if types else None
        if kind == "array":
            dtype, shape = arrays[node["index"]]
            owner = first.setdefault(node["index"], join(*keys))
            tie = "" if owner == join(*keys) else f", tied to {owner}"
            entries[keys] = Entry("array", f"{dtype} {tuple(shape)}{tie}", node)
        elif not types & {"array", "layer", "opaque", "object"}:
            # A layer's settings must match; a value beside the layers, such as a count, is data.
            # So is a pretrained model's config, which only describes those settings.
            is_setting = in_layer and keys[-1] != "_config"
            text = code(decode(node)) if is_setting else "a plain value"
            entries[keys] = Entry("setting" if is_setting else "value", text, node)
        elif kind == "opaque":
            text = node["name"] if node["exact"] else "a function or object of your own"
            entries[keys] = Entry(
                "lost" if node["data"] and not in_layer else "setting", text, node
            )
        else:
            entries[keys] = Entry(
                "layer" if kind == "layer" else "group", node.get("name", kind), node
            )
            inside = in_layer or kind in ("layer", "onehot") or "target" in node
            stack += [((*keys, key), item, inside) for key, item in reversed(children(node))]
    return entries


def differences(saved: dict[tuple, Entry], wanted: dict[tuple, Entry]) -> list[str]:
    """A line for each path that differs."""
    lines = []
    for keys in {**wanted, **saved}:
        one, other = saved.get(keys), wanted.get(keys)
        if one and other and one[:2] == other[:2]:
            lines += _inner_differences(keys, one, other, saved.get(keys[:-1]))
            continue
        parents = [side.get(keys[:-1], ("", ""))[:2] for side in (saved, wanted)]
        minor = all(entry.role in ("setting", "group") for entry in (one, other) if entry)
        if not (minor and parents[0] != parents[1] and keys):  # its parent's line covers it
            texts = [entry.text if entry else "nothing" for entry in (one, other)]
            lines.append(
                f"{join(*keys) or 'the root'}: the file has {texts[0]}, expected {texts[1]}"
            )
    return lines


def _settings(node: Any, path: str) -> Iterator[tuple[str, str]]:
    """Each value inside a setting, by its path."""
    if not isinstance(node, dict):
        yield path, code(node)
    elif node["type"] == "opaque":
        yield from ((join(path, name), text) for name, text in node.get("settings", {}).items())
    elif inner := children(node):
        for key, item in inner:
            yield from _settings(item, join(path, key))
    else:
        value = decode(node)
        is_data = isinstance(value, np.ndarray | bytes)
        yield path, repr(np.asarray(value).tolist()) if is_data else code(value)


def _setting_differences(path: str, one: Any, other: Any) -> list[str]:
    nodes = one, other
    if any(isinstance(x, dict) and x["type"] == "opaque" and "settings" not in x for x in nodes):
        return []  # a function, or an older file
    saved, wanted = (dict(_settings(node, path)) for node in nodes)
    return [
        f"{name}: the file has another value"
        if saved.get(name, "").startswith("#") and name in wanted
        else f"{name}: the file has {saved.get(name, 'nothing'):.60}, expected "
        f"{wanted.get(name, 'nothing'):.60}"
        for name in wanted | saved
        if saved.get(name) != wanted.get(name)
    ]


def _inner_differences(keys: tuple, one: Entry, other: Entry, parent: Entry | None) -> list[str]:
    """What two entries of one kind can still differ in: contents, order, a `rebuild`'s model."""
    path = join(*keys) or "the root"
    if one.role == "setting":
        return _setting_differences(path, one.node, other.node)
    if one.role != "group":
        return []
    if "target" in one.node:
        types: Any = collections.defaultdict(lambda: ("", ()))
        inner = differences(*(outline(entry.node["target"], types) for entry in (one, other)))
        same = not inner and one.node["shapes"] == other.node["shapes"]
        return (
            [] if same else [f"{path} builds another model: {(inner or ['its shapes differ'])[0]}"]
        )
    first, second = ([key for key, _ in children(entry.node)] for entry in (one, other))
    if first == second or {*first} != {*second} or parent is None or parent.role != "layer":
        return []
    line = f"{path}: the file has the order {first}, expected {second}"
    if keys[-1] == "layers":
        return [line]
    warn(f"{line}. If the layer runs them in order, it now computes something else")
    return []
