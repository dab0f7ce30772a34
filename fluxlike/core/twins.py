"""Warning of layers that look like copies but are tied, or look tied but are copies.

*Twins* are two layers that hold the very same arrays, as after `copy.copy`. They train as one.
"""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from fluxlike.core.arrays import is_traced
from fluxlike.core.errors import warn
from fluxlike.core.tree import is_layer

# By their ids: the layers that are another use of one in a built model, and no copy of it.
_REUSED: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# By the id of a stacked array, the arrays that it was copied from.
_SOURCES: dict[int, list[weakref.ref]] = {}


def note_reused(layers: Iterable[Any]) -> None:
    """Remember that these layers share another's arrays on purpose."""
    _REUSED.update((id(layer), layer) for layer in layers)


def note_stacked(array: Any, sources: Sequence[Any]) -> None:
    """Remember, while it lives, which arrays were copied into a stacked one."""
    if not is_traced(array):
        _SOURCES[id(array)] = [*map(weakref.ref, sources)]
        weakref.finalize(array, _SOURCES.pop, id(array), None)


def _ids(layer: Any) -> tuple[int, ...]:
    return tuple(map(id, jax.tree.leaves(layer)))


def _are_twins(layer: Any, other: Any) -> bool:
    """Whether two layers with the same arrays were probably meant to have their own."""
    one, two = layer._blueprint, other._blueprint
    is_alike = len({jax.tree.structure(layer), jax.tree.structure(other)}) == 1
    # Each constructor call has its own record, which every later version of the layer keeps.
    if one.arguments is two.arguments:
        is_reuse = layer is other or id(layer) in _REUSED or id(other) in _REUSED or one.scope
        return is_alike and not is_reuse
    inner = [[x for x in twin._children if is_layer(x) and _ids(x)] for twin in (layer, other)]
    if inner[0] and not is_alike:  # two different models may well be built around one layer
        return any(_ids(a) == _ids(b) and _are_twins(a, b) for a, b in zip(*inner, strict=False))
    return "Array" not in f"{one.arguments.get('init')}{two.arguments.get('init')}"


def warn_of_twins(parts: Sequence[tuple[str, Any]]) -> None:
    """Warn of twins among these parts, and of a tie that stacking has cut."""
    first: dict[tuple, tuple[str, Any]] = {}
    for path, layer in parts:
        ids = _ids(layer) if is_layer(layer) else ()
        other_path, other = first.setdefault((type(layer), ids), (path, layer))
        if ids and _are_twins(layer, other):
            warn(
                f"{other_path} and {path} are two layers with the very same arrays, so they are "
                "tied, and train as one. For a copy of its own, such as a target network, use "
                "copy.deepcopy. To tie them on purpose, use one layer twice"
            )
    if _SOURCES and (cut := _cut_tie(parts)):
        warn(
            f"{cut[0]} and {cut[1]} were built from one array, but a Stack or an Ensemble copies "
            "its members, so they are not tied and will train apart. To tie them, use a Chain or "
            "Parallel there; if a copy is meant, stack copy.deepcopy(layer)"
        )


def _cut_tie(parts: Sequence[tuple[str, Any]]) -> tuple[str, str] | None:
    """Two parts with different arrays that come from the same one."""
    first: dict[int, tuple[str, Any, Any]] = {}
    for path, part in parts:
        for array in jax.tree.leaves(part):
            if not isinstance(array, jax.Array) or is_traced(array):
                continue
            # An object has one plain weak reference, which stands for it even after its death.
            for source in (weakref.ref(array), *_SOURCES.get(id(array), ())):
                other_path, other, _ = first.setdefault(id(source), (path, array, source))
                if other is not array and other_path != path:
                    return other_path, path
    return None
