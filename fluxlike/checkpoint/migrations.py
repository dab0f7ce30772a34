"""Bringing the structure in an older file up to the present format, as it is loaded."""

import collections
import json
from collections.abc import Callable, Iterator
from typing import Any

from fluxlike.checkpoint.structure import children, encode
from fluxlike.core.names import KNOWN
from fluxlike.core.tree import join
from fluxlike.core.walk import layers_in
from fluxlike.editing.destructure import Restructure
from fluxlike.editing.rewrite import rewrite

Items = dict[str, Any]  # the nodes of a layer's attributes, by name


def _found(node: Any, name: str) -> Iterator[Any]:
    """The nodes under a name, at any depth: an adapter or a container may be around them."""
    for key, item in children(node):
        yield from [item] if key == name else _found(item, name)


def _moved_last(items: Items, **defaults: Any) -> Items:
    """The items with these names at the end, in this order, each with its default if absent."""
    last = {name: items.get(name, default) for name, default in defaults.items()}
    return {name: x for name, x in items.items() if name not in last} | last


def _attention(items: Items, node: Any, table: list, like: Any) -> Items:
    if "_head_dim" not in items:
        own = like is not None  # then its shapes are compared with the file's
        items["_head_dim"] = (
            like._head_dim if own else int(node["arguments"]["dim"]) // items["heads"]
        )
    items.pop("_normed", None)
    return _moved_last(
        items, _head_dim=None, _slowing=1, _window=None, q_norm=None, k_norm=None, _scale=None
    )


def _block(items: Items, node: Any, table: list, like: Any) -> Items:
    return _moved_last(items, causal=True, last_norm=None, gain=None)


def _gpt2(items: Items, node: Any, table: list, like: Any) -> Items:
    if "_config" not in items:
        items["_config"] = _gpt2_config(items, table) if like is None else like._config
    return _moved_last(items, output=None, _config=None)


def _gpt2_config(items: Items, table: list) -> str:
    """The fields that the model's own layers show."""

    def first(attribute: str, name: str, default: Any = None) -> Any:
        return next(_found(items[attribute], name), default)

    fields = {
        "model_type": "gpt2",
        "n_layer": first("blocks", "count") or len(list(_found(items["blocks"], "attention"))),
        "n_head": first("blocks", "heads"),
        "layer_norm_epsilon": first("norm", "eps"),
        "embd_pdrop": first("dropout", "p", 0.0),
        "attn_pdrop": next(_found(first("blocks", "attention"), "dropout"), 0.0),
        "resid_pdrop": first("blocks", "p", 0.0),
    }
    for attribute, size in (("tokens", "vocab_size"), ("positions", "n_positions")):
        if table and (weight := first(attribute, "weight")):
            fields[size], fields["n_embd"] = table[weight["index"]]["shape"][-2:]
    return json.dumps(fields, sort_keys=True)


def _lora(items: Items, node: Any, table: list, like: Any) -> Items:
    return _moved_last(items, dropout=None)


# By class: the last format that lacks some of its attributes, and the step that puts them in.
_STEPS: dict[str, tuple[int, Callable[..., Items]]] = {
    "MultiHeadAttention": (1, _attention),
    "TransformerBlock": (1, _block),
    "GPT2": (1, _gpt2),
    "LoRA": (2, _lora),
}


def _parts(like: Any, kind: type) -> dict[str, Any]:
    """The parts of a structure that are of one class, by their paths."""
    found = {}

    def note(path: str, part: Any) -> Any:
        if isinstance(part, kind):
            found[path] = part
        return part

    rewrite(like, note)
    return found


def _as_dict(node: dict[str, Any], like: Any) -> None:
    """Format 1 held a `defaultdict` as JAX sees it: sorted, and with its keys as text."""
    items = dict(children(node))
    own = [[encode(key), items.pop(str(key))] for key in like if str(key) in items]
    node.clear()
    node.update(type="dict", items=[*own, *map(list, items.items())])


def migrate(root: Any, table: list, version: int, like: Any) -> None:
    """Change a structure in place. Only `like` can say which class a user's own layer extends."""
    if not (steps := {name: step for name, (last, step) in _STEPS.items() if version <= last}):
        return
    layers, defaultdicts = layers_in(like), _parts(like, collections.defaultdict)
    rebuilt = {path: part._target() for path, part in _parts(like, Restructure).items()}

    def visit(node: Any, path: str) -> None:
        for key, item in children(node):
            visit(item, join(path, key))
        if not isinstance(node, dict):
            return
        if version == 1 and (node["type"], node.get("name")) == ("object", "defaultdict"):
            _as_dict(node, defaultdicts.get(path, ()))
        if "target" in node:  # a `rebuild` holds the model that it builds
            migrate(node["target"], [], version, rebuilt.get(path))
        own = layers.get(path) if type(layers.get(path)).__name__ == node.get("name") else None
        if node["type"] == "layer" and (own is not None or node["known"]):
            for name, step in steps.items():
                if issubclass(
                    KNOWN.get(node["name"], object) if own is None else type(own), KNOWN[name]
                ):
                    items = step(dict(children(node)), node, table, own)
                    node["items"] = [list(pair) for pair in items.items()]

    visit(root, "")
