"""A layer as JAX sees it: a static blueprint, and children that are arrays or layers."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from fluxlike.core.pass_state import Cells, Scope
from fluxlike.core.tree import (
    Skeleton,
    Tied,
    attribute_of,
    fill,
    is_array,
    is_layer,
    join,
    map_items,
)
from fluxlike.core.twins import note_reused

Route = tuple[int, ...]  # the index of a child, then of that child's child, and so on
_get, _set = object.__getattribute__, object.__setattr__


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """The static part of a layer, or of any other structure: all of it but its children.

    Ties are found once, here. The children that JAX sees hold each array at its first use and
    `Tied()` at the others, so whatever JAX puts in the first place reaches them all.
    """

    skeleton: Skeleton
    paths: tuple[str, ...]  # of the children
    ties: tuple[tuple[Route, Route], ...] = ()  # each later use of an array, and its first
    frozen: frozenset[str] = frozenset()  # paths of the layer's own arrays; "" is the layer
    testmode: bool = False
    scope: Scope | None = None
    # For printing: the constructor's arguments, as code.
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def of(
        cls, skeleton: Skeleton, parts: list[tuple[str, Any]], *, tie: bool = True, **marks: Any
    ) -> tuple["Blueprint", tuple]:
        """The blueprint and the children, from the result of `split`."""
        paths, children = tuple(path for path, _ in parts), tuple(part for _, part in parts)
        ties = tuple(_ties(children)) if tie and len(children) > 1 else ()
        children = _placed(children, {route: Tied() for route, _ in ties})
        return cls(skeleton, paths, ties, **marks), children

    def parts(self, children: Sequence[Any]) -> Sequence[Any]:
        """The children, with every use of a tied array filled in."""
        return _placed(children, {route: _at(children, first) for route, first in self.ties})

    def build(self, children: Sequence[Any], *, frozen: bool = False) -> Any:
        return fill(self.skeleton, iter(self.parts(children)), frozen=frozen)

    @functools.cached_property
    def holders(self) -> frozenset[str]:
        """The attributes that hold children."""
        return frozenset(map(attribute_of, self.paths))

    def __hash__(self) -> int:
        return hash(self.paths)

    def __deepcopy__(self, _: dict) -> "Blueprint":
        return self


def _routes(child: Any, route: Route) -> Iterator[tuple[Route, Any]]:
    if is_layer(child):
        for index, inner in enumerate(child._children):
            yield from _routes(inner, (*route, index))
    elif is_array(child):
        yield route, child


def _ties(children: tuple) -> Iterator[tuple[Route, Route]]:
    first: dict[tuple[int, int], Route] = {}
    for index, child in enumerate(children):
        # A layer has settled its own ties: arrays that it lists apart stay apart.
        repeats: dict[int, int] = {}
        for route, array in _routes(child, (index,)):
            repeats[id(array)] = repeats.get(id(array), 0) + 1
            if (source := first.setdefault((id(array), repeats[id(array)]), route)) != route:
                yield route, source


def _at(children: Sequence[Any], route: Route) -> Any:
    child = children[route[0]]
    return _at(flatten_layer(child)[0], route[1:]) if route[1:] and is_layer(child) else child


def _placed(children: Sequence[Any], values: dict[Route, Any]) -> tuple:
    """The children with a `Tied()` put in, or filled in, at each route."""
    grouped: dict[int, dict[Route, Any]] = {}
    for route, value in values.items():
        grouped.setdefault(route[0], {})[route[1:]] = value
    new = list(children)
    for index, inner in grouped.items():
        if is_layer(child := new[index]):
            below, blueprint = flatten_layer(child)
            new[index] = unflatten_layer(type(child), blueprint, _placed(below, inner))
            note_reused([new[index]])
        elif () in inner and Tied in (type(child), type(inner[()])):
            new[index] = inner[()]
    return tuple(new)


@dataclasses.dataclass
class Clock:
    """A layer's record of when, in its pass, this copy of it was made.

    The copy sees only the buffer writes that come later, so an edit in mid-pass is not overwritten.
    """

    cells: Cells | None = None  # held here too, for a copy that outlives its pass
    time: float = 0
    seen: tuple = (None, None)  # the moment of the last look at the attributes, and what it gave


def flatten_layer(layer: Any) -> tuple[tuple, Blueprint]:
    """A layer's children, with the latest buffers, and its blueprint, without a closed pass."""
    blueprint, children = _get(layer, "_blueprint"), _get(layer, "_children")
    if (scope := blueprint.scope) is None:
        return children, blueprint
    clock, addresses = layer._clock, dict(scope.addresses)
    if clock.cells.time > clock.time:
        children = tuple(
            clock.cells.read(addresses[path], child, clock.time)
            if path in addresses and isinstance(child, jax.Array | np.ndarray)
            else child
            for path, child in zip(blueprint.paths, children, strict=True)
        )
    if scope.pass_.is_open:
        return children, blueprint
    return children, dataclasses.replace(blueprint, scope=None)


def install(layer: Any, blueprint: Blueprint, children: Sequence[Any]) -> Any:
    """Give a layer object its blueprint and children, and the attributes that those make."""
    clock = Clock()
    if scope := blueprint.scope:
        clock = Clock(scope.pass_.cells, scope.pass_.cells.time if scope.follows else math.inf)
    _set(layer, "_blueprint", blueprint)
    _set(layer, "_children", tuple(children))
    _set(layer, "_clock", clock)
    _get(layer, "__dict__").update(blueprint.build(children, frozen=True))
    return layer


def unflatten_layer(cls: type, blueprint: Blueprint, children: Sequence[Any]) -> Any:
    return install(object.__new__(cls), blueprint, children)


def rescoped(tree: Any, change: Callable[[str, Any], Scope | None], path: str = "") -> Any:
    """New copies of the layers in a structure, each in the scope `change(path, layer)`."""
    if not is_layer(tree):
        return map_items(lambda key, item: rescoped(item, change, join(path, key)), tree)
    pairs = zip(tree._blueprint.paths, tree._children, strict=True)
    children = [rescoped(x, change, join(path, key)) if is_layer(x) else x for key, x in pairs]
    blueprint = dataclasses.replace(tree._blueprint, scope=change(path, tree))
    return unflatten_layer(type(tree), blueprint, children)
