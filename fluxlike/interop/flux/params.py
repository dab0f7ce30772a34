"""Filling a model from `Flux.params`: a list of the trainable arrays, with no names or settings."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fluxlike import layers
from fluxlike.core.tree import is_array
from fluxlike.interop.flux import arrays
from fluxlike.interop.flux.items import NOTHING, Item, children, has_arrays
from fluxlike.interop.flux.kinds import Kind, kind_of, not_in_flux
from fluxlike.interop.flux.records import Record
from fluxlike.interop.flux.twins import Twins
from fluxlike.layers.cells import Cell

_STATISTICS = ("running_mean", "running_var")


def listed_arrays(saved: Item) -> list[Item] | None:
    """The arrays of a `Params`, or of a vector of arrays. For any other value, None."""
    record = saved.value
    if not isinstance(record, Record):
        return None
    if record.kind[-1:] == ("Params",) or record.fields.keys() == {"order", "params"}:
        record = record.fields.get("order", record.fields.get("1"))
        if isinstance(record, Record) and (record.kind or not record.numbered):  # a Buffer
            record = record.fields.get("data", record.fields.get("1"))
    if not isinstance(record, Record) or record.kind or not record.numbered:
        return None
    items = [Item(f"{saved.path}.{key}", arrays.unwrapped(x)) for key, x in record.fields.items()]
    return items if all(isinstance(item.value, np.ndarray) for item in items) else None


class _Place(NamedTuple):
    """One of our arrays, or a cell for its initial state, and the layer that holds it."""

    item: Item
    owner: Item


def _in_order(kind: Kind) -> list[str]:
    """Our names for a layer's parts, in the order of Flux's fields."""
    roots = {ours: theirs.partition(".")[0] for ours, theirs in kind.parts.items()}
    layout = next(names for names in kind.layouts if {*roots.values()} <= {*names})
    return sorted(roots, key=lambda name: layout.index(roots[name]))


def _places(twins: Twins, ours: Item, owner: Item, seen: set[int]) -> Iterator[_Place]:
    """What `Flux.params` would list, which is each array at its first use."""
    value = ours.value
    if not has_arrays(value) or id(value) in seen:
        return
    if is_array(value) or isinstance(value, Cell):
        seen.add(id(value))
    if problem := not_in_flux(value):
        twins.complain(ours, problem)
    elif isinstance(value, layers.WeightNorm):
        twins.complain(ours, "a list does not say how its gain is used; save Flux.state(model)")
    elif is_array(value):
        yield _Place(ours, owner)
    elif kind := kind_of(value):
        yield from _places_in_built_in(twins, ours, kind, owner, seen)
    else:
        for item in children(ours).values():
            yield from _places(twins, item, NOTHING, seen)


def _places_in_built_in(
    twins: Twins, ours: Item, kind: Kind, owner: Item, seen: set[int]
) -> Iterator[_Place]:
    inside = children(ours)
    if getattr(ours.value, "running_mean", None) is not None:
        twins.complain(
            ours,
            "Flux.params leaves out its running statistics. Save Flux.state(model), or build it "
            "with track_stats=False to use each batch's own",
        )
    for name in _in_order(kind):
        if name not in _STATISTICS:
            yield from _places(twins, inside[name], ours, seen)
    if isinstance(ours.value, Cell):
        yield _Place(ours, owner)
    for name, item in inside.items():
        if name not in (*kind.parts, "state0") and has_arrays(item.value):
            twins.complain(item, f"Flux's {kind.types[0]} has nothing like it; leave it out")


def _count(place: _Place) -> int:
    """How many arrays of the list a place takes. An LSTM's state is two."""
    return 2 if isinstance(place.item.value, layers.LSTMCell) else 1


def fill_in_order(twins: Twins, model: Any, saved: list[Item]) -> None:
    """Pair each of the model's arrays with the next of a list."""
    places = [*_places(twins, Item("", model), NOTHING, set())]
    # Until Flux 0.15, the list also has each cell's initial state.
    if len(saved) != sum(map(_count, places)):
        places = [place for place in places if is_array(place.item.value)]
    if len(saved) != sum(map(_count, places)):
        twins.problems.append(
            f"the file lists {len(saved)} arrays, but the model has {len(places)}. Check each "
            "layer's bias, and that an array is shared only where it was in Flux"
        )
    waiting = iter(saved)
    for place, theirs in zip(places, waiting, strict=False):
        ours, owner = place
        if isinstance(ours.value, Cell):
            state = theirs.value
            if _count(place) == 2:
                state = Record.of([state, next(waiting).value])
            twins.initial_state(ours, owner, Item(theirs.path, arrays.column(state)))
            continue
        if ours.path.rpartition(".")[2] == "weight_hidden":
            theirs = Item(theirs.path, arrays.hidden_weight(owner.value, theirs.value))
        twins.array(ours, theirs, owner)
