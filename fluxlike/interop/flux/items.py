"""A part of our model or of Flux's file, with its path, so that both are walked in one way."""

from typing import Any, NamedTuple

from fluxlike.core.layer import Layer
from fluxlike.core.tree import branch, is_array, join
from fluxlike.core.walk import fields as attributes
from fluxlike.core.walk import walk
from fluxlike.interop.flux.records import Record, spelled


class Item(NamedTuple):
    """A value of the model's or of the file's, and its path there."""

    path: str
    value: Any


NOTHING = Item("", None)


def children(item: Item) -> dict[str, Item]:
    """What is directly inside a layer, a container or a record, by name or position."""
    if isinstance(item.value, Record):
        inside = item.value.fields
    elif isinstance(item.value, Layer):
        inside = attributes(item.value)
    else:
        opened = branch(item.value)
        inside = dict(zip(opened.keys, opened.items, strict=True)) if opened else {}
    return {spelled(key): Item(join(item.path, key), value) for key, value in inside.items()}


def has_arrays(value: Any) -> bool:
    """Whether a part of our model holds any array."""
    return any(is_array(use.value) for use in walk(value))
