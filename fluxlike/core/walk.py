"""Visiting every layer and array of a structure, by path."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fluxlike.core.errors import InputError
from fluxlike.core.tree import attribute_of, is_array, is_layer, join, split


def fields(layer: Any) -> dict[str, Any]:
    """A layer's attributes, in the order of assignment."""
    return {name: vars(layer)[name] for name in layer._blueprint.skeleton.keys}


class Use(NamedTuple):
    """One place where an array or a layer sits in a structure."""

    path: str
    value: Any
    owner: Any = None
    buffer: bool = False
    frozen: bool = False


def walk(tree: Any, path: str = "", buffer: bool = False) -> Iterator[Use]:
    """Every layer and every use of an array, parents first."""
    if not is_layer(tree):
        for name, part in split(tree)[1]:
            yield from walk(part, name) if is_layer(part) else [Use(name, part)]
        return
    frozen = tree._blueprint.frozen
    yield Use(path, tree, None, buffer, "" in frozen)
    for name, part in split(fields(tree))[1]:
        untrained = buffer or attribute_of(name) in tree.buffers
        if is_layer(part):
            yield from walk(part, join(path, name), untrained)
        else:
            yield Use(join(path, name), part, tree, untrained, name in frozen)


def layers_in(tree: Any) -> dict[str, Any]:
    """Every layer by its path, parents first."""
    return {use.path: use.value for use in walk(tree) if is_layer(use.value)}


def check_ties(uses: Sequence[Use]) -> None:
    """Refuse an array that is trained at one use and not at another."""
    first: dict[int, Use] = {}
    for use in uses:
        other = first.setdefault(id(use.value), use)
        if is_array(use.value) and (use.buffer, use.frozen) != (other.buffer, other.frozen):
            what = "a buffer" if use.buffer != other.buffer else "frozen"
            raise InputError(
                f"{other.path} and {use.path} are one array, but it is {what} on one side only. "
                "Freeze the model that holds both, or untie them with copy.deepcopy"
            )
