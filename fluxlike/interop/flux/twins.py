"""Walking a model beside the value that Flux saved, to pair each array with its twin."""

import itertools
from typing import Any

import numpy as np

from fluxlike import layers
from fluxlike.core.arrays import is_inexact
from fluxlike.core.display import header
from fluxlike.core.tree import is_array, join
from fluxlike.interop.flux import arrays
from fluxlike.interop.flux.chains import lined_up
from fluxlike.interop.flux.items import NOTHING, Item, children, has_arrays
from fluxlike.interop.flux.kinds import Kind, kind_of, not_in_flux
from fluxlike.interop.flux.records import Record, described, holds_arrays
from fluxlike.interop.flux.settings import differences, our_function, their_function
from fluxlike.layers.cells import Cell


def _is_zero(state: Any) -> bool:
    parts = state.fields.values() if isinstance(state, Record) else [state]
    return not any(
        part.any() if isinstance(part, np.ndarray) else holds_arrays(part) for part in parts
    )


def _is_some_layer(value: Any) -> bool:
    """Whether a file shows a layer. One without arrays may leave no entry, or be a closure."""
    if not isinstance(value, Record):
        return False
    return "Flux" in value.kind if value.kind else bool(value.fields)


class Twins:
    """Flux's array for each path of a model, in our layout, and all that does not fit.

    Args:
        images: The paths of the layers whose arrays are known to be shaped as images.
    """

    def __init__(self, images: set[str]) -> None:
        self.images = images
        self.found: dict[str, np.ndarray] = {}
        self.problems: list[str] = []

    def complain(self, ours: Item, problem: str) -> None:
        self.problems.append(f"{ours.path or 'the model'}: {problem}")

    def visit(self, ours: Item, theirs: Item, owner: Item = NOTHING) -> None:
        """Pair a part of the model with a part of the file. `owner` is its built-in layer."""
        value = ours.value
        if isinstance(value, layers.Remat):
            for name, item in children(ours).items():
                self.visit(item, theirs if name == "layer" else NOTHING)
        elif problem := not_in_flux(value):
            self.complain(ours, problem)
        elif is_array(value):
            self.array(ours, theirs, owner)
        elif has_arrays(value) and not holds_arrays(theirs.value):
            self._missing(ours, theirs)
        elif kind := kind_of(value):
            self._built_in(ours, theirs, kind, owner)
        elif has_arrays(value):
            self._struct(ours, theirs)
        elif holds_arrays(theirs.value):
            self.problems.append(f"unused: {theirs.path}, {described(theirs.value)}")
        else:
            mine, other = our_function(value), their_function(theirs.value)
            if mine and other and mine != other:
                self.complain(ours, f"is {mine}, but {theirs.path} is {other}")

    def _missing(self, ours: Item, theirs: Item) -> None:
        hint = f"; {theirs.path} is {described(theirs.value)}" if theirs.path else ""
        if ours.path.rpartition(".")[2] == "bias" and not holds_arrays(theirs.value):
            hint = "; Flux's layer has none, so build ours with bias=False"
        self.problems.append(f"missing: {ours.path or 'the model'}{hint}")

    def array(self, ours: Item, theirs: Item, owner: Item) -> None:
        old, new = ours.value, arrays.unwrapped(theirs.value)
        if not old.ndim and isinstance(new, int | float):
            new = np.asarray(new, float if is_inexact(old) else None)
        if not isinstance(new, np.ndarray):
            self._missing(ours, theirs)
            return
        axes = arrays.axes(owner.value, old.ndim, is_image=owner.path in self.images)
        size = tuple(old.shape[axis] for axis in np.argsort(axes))
        if new.shape != size:
            self.complain(
                ours,
                f"has shape {old.shape}, so it needs {theirs.path} to have size {size} in Julia, "
                f"not {new.shape}",
            )
        elif is_inexact(new) != is_inexact(old):
            self.complain(ours, f"holds {old.dtype}, but {theirs.path} holds {new.dtype}")
        else:
            self.found[ours.path] = new.transpose(axes)

    def _struct(self, ours: Item, theirs: Item) -> None:
        """A user's own layer, or a container: by name if the file has names, or else in order."""
        if not isinstance(theirs.value, Record):
            self._missing(ours, theirs)
            return
        mine, other = children(ours), children(theirs)
        if not theirs.value.numbered:
            self._by_key(mine, other)
            return
        for one, two in itertools.zip_longest(
            (item for item in mine.values() if has_arrays(item.value)),
            (item for item in other.values() if holds_arrays(item.value)),
            fillvalue=NOTHING,
        ):
            self.visit(one, two)

    def _by_key(self, mine: dict[str, Item], other: dict[str, Item]) -> None:
        for key in mine | other:
            self.visit(mine.get(key, NOTHING), other.get(key, NOTHING))

    def _built_in(self, ours: Item, theirs: Item, kind: Kind, owner: Item) -> None:
        layer, record = ours.value, theirs.value
        fields = kind.fields(record)
        if fields is None:
            if holds_arrays(record) or _is_some_layer(record):
                wanted = ", ".join(kind.layouts[0]) or "no fields"
                self.complain(
                    ours,
                    f"is {header(layer)}, but {theirs.path} is {described(record)}, and not "
                    f"Flux's {kind.types[0]}, which has {wanted}",
                )
            return
        fields = arrays.prepared(layer, record, fields)
        for difference in differences(layer, fields):
            self.complain(ours, f"{difference}, to be {theirs.path}")
        mine = children(ours)
        other = {name: Item(join(theirs.path, name), value) for name, value in fields.items()}
        for name, field in kind.parts.items():
            part, partner = mine.pop(name), other.pop(field, NOTHING)
            if name == "layers":
                self._series(layer, part, partner)
            else:
                self.visit(part, partner, ours)
        if isinstance(layer, Cell):
            self.initial_state(ours, owner, other.pop("state0"))
            mine.pop("state0", None)
        elif isinstance(layer, layers.Recurrence) and isinstance(layer.cell, Cell):
            mine.pop("state0", None)  # the visit to its cell has filled it
        elif isinstance(layer, layers.WeightNorm):
            del mine["gain"]  # it follows from the weight
        for item in mine.values():
            if has_arrays(item.value):
                self.complain(item, f"Flux's {kind.types[0]} has nothing like it; leave it out")
        for item in other.values():
            self.visit(NOTHING, item)

    def initial_state(self, cell: Item, around: Item, state: Item) -> None:
        """Until 0.15 Flux's cells learned their first state, which ours take as an argument."""
        kept = [inside["state0"] for inside in map(children, (cell, around)) if "state0" in inside]
        for item in kept:
            self.visit(item, state)
        if not kept and not _is_zero(state.value):
            self.complain(
                cell,
                f"starts from zeros, but {state.path} is a learned initial state. Subclass the "
                "layer: set self.state0 = fl.initialstates(self.cell) in __init__, which is then "
                "filled, and pass it as the state in __call__",
            )

    def _series(self, layer: Any, ours: Item, theirs: Item) -> None:
        """The members of a container."""
        record = theirs.value
        if not isinstance(record, Record):
            self.visit(ours, theirs)
            return
        mine, other = children(ours), children(theirs)
        if isinstance(layer, layers.Chain):
            for step in lined_up([*mine.values()], theirs, named=isinstance(ours.value, dict)):
                if isinstance(step, str):
                    self.problems.append(step)
                else:
                    self.visit(*step)
            return
        # Branches meet at exactly the same places, since a connection may tell them apart.
        if record.numbered:
            mine = {str(place): item for place, item in enumerate(mine.values(), 1)}
        self._by_key(mine, other)
        shown = [key for key in mine if key in other or record.complete]
        if shown != list(other):
            self.complain(ours, f"has the branches {[*mine]}, but {theirs.path} has {[*other]}")
