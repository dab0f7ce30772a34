"""Layers of one structure, held as one layer whose arrays have a first axis for the members."""

import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.compiling.loops import Loop, is_compiling
from fluxlike.compiling.plain_calls import compiled
from fluxlike.core.arrays import is_fixed, is_inexact, is_traced
from fluxlike.core.display import header
from fluxlike.core.errors import InputError, InputTypeError, ShapeError, TrainingError
from fluxlike.core.layer import Layer, remake, scope_of
from fluxlike.core.paths import flatten
from fluxlike.core.twins import note_stacked
from fluxlike.core.walk import fields
from fluxlike.inputs import checks, value_checks
from fluxlike.inputs.convert import with_data_as_arrays
from fluxlike.inputs.origins import MEMBERS, Origins, note_origin
from fluxlike.layers.routing import Caller
from fluxlike.passes.stacked_rows import member
from fluxlike.passes.transforms import checkpointed, vmap


def _stacked(members: tuple) -> Any:
    """One layer with every member's arrays."""
    if not members:
        raise InputError("expected at least one layer")
    if odd := [layer for layer in members if not isinstance(layer, Layer)]:
        raise InputTypeError(
            f"expected layers, got {odd[0]!r:.60}. Unpack a list with *layers, and put a function "
            "in a Chain"
        )
    if any(map(scope_of, members)):
        raise TrainingError("layers cannot be stacked inside a pass; do it when building the model")
    owners: dict[int, int] = {}
    flats = [flatten(layer) for layer in members]
    for index, (arrays, form) in enumerate(flats):
        if problem := _difference(flats[0], flats[index]):
            raise ShapeError(
                f"the members must have one structure, but 0, {header(members[0])}, and {index}, "
                f"{header(members[index])}, differ in {problem}. Use a Chain or Parallel for these"
            )
        for path, array in zip(form.paths, arrays, strict=True):
            if (owner := owners.setdefault(id(array), index)) != index:
                raise InputError(
                    f"members {owner} and {index} share {path}, and stacking would untie it. Build "
                    "each member anew, or use copy.deepcopy; to repeat one layer, use a Chain"
                )
    stacked = []
    for column in zip(*(arrays for arrays, _ in flats), strict=True):
        stacked.append(jnp.stack(column))
        note_stacked(stacked[-1], column)
    return flats[0][1].build(stacked)


def _difference(*flats: tuple) -> str | None:
    one, other = ({p: _type(x) for p, x in zip(f.paths, xs, strict=True)} for xs, f in flats)
    for path in one | other:
        if one.get(path) != other.get(path):
            return f"{path}: {one.get(path, 'nothing')} and {other.get(path, 'nothing')}"
    return None if flats[0][1] == flats[1][1] else "a class, a setting, a function or a flag"


def _type(x: Any) -> str:
    return f"{x.dtype} {x.shape}" if hasattr(x, "dtype") else type(x).__name__


class _Members(Layer):
    """Layers of one structure, held as one with a first axis for the members."""

    def __init__(self, members: tuple) -> None:
        self.layers, self.count = _stacked(members), len(members)

    def _with_members(self, members: list) -> Layer:
        """For edits, which must treat each member alone."""
        return remake(self, fields(self) | {"layers": _stacked(tuple(members))})

    def _check_count(self) -> None:
        for array in jax.tree.leaves(self.layers):
            if hasattr(array, "shape") and array.shape[:1] != (self.count,):
                raise ShapeError(
                    f"there are {self.count} members, but one of their arrays has shape "
                    f"{array.shape}. To change their number, use fluxlike.fmap on all the arrays, "
                    "or stack them anew"
                )

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(self.count))

    def __getitem__(self, index: Any) -> Any:
        self._check_count()
        if is_traced(index):
            good = value_checks.in_range(
                jnp.where(index < 0, index + self.count, index), self.count, "member"
            )
            picked = member(self.layers, index)
            return jax.tree.map(
                lambda x: value_checks.nan_unless(x, good) if is_inexact(x) else x, picked
            )
        if isinstance(index, slice):
            raise InputTypeError(
                "members cannot be sliced; pick them, as in Chain(*list(stack)[:2])"
            )
        if not -self.count <= operator.index(index) < self.count:
            raise IndexError(f"there is no member {index}: there are {self.count}")
        return member(self.layers, operator.index(index) % self.count)


class _Unsteady(ShapeError):
    """The error for a member of a `Stack` whose output differs in type from its input."""


class Stack(_Members):
    """`Chain(*layers)` for layers of one structure, compiled once however many there are.

    It copies its members into `layers`, one layer whose arrays have a new first axis, and
    `stack[i]` gives one back. So its biases have two axes: choose what weight decay leaves alone
    with `by_path`, not by rank. Dropout draws other masks than in a `Chain`.

    Args:
        *layers: Layers that differ only in their arrays' values, and share no arrays. From the
            second on, each gives the shape that it takes.
        remat: Whether to compute each member again for the gradient, to save memory.

    Examples:
        >>> stack = fl.Stack(*[fl.Dense(4, 4, fl.relu) for _ in range(8)])
        >>> stack(jnp.ones((5, 4))).shape, stack.layers.weight.shape, stack[0].weight.shape
        ((5, 4), (8, 4, 4), (4, 4))
    """

    def __init__(self, /, *layers: Layer, remat: bool = False) -> None:
        super().__init__(layers)
        self.remat = checks.flag("remat", remat)

    @compiled
    def __call__(self, x: Any, *more: Any, mask: Any = None, **keywords: Any) -> Any:
        """Run the members in order.

        Args:
            x: The first member's input.
            *more: Further inputs, for the first member only.
            mask: Booleans over the input's leading axes, such as `(N, T)`, that are True where an
                item counts. It is handed to the layers that take `mask`.
            **keywords: Each is handed to the layers that take it, as in `Chain`.

        Returns:
            The last member's output.
        """
        self._check_count()
        call, origins = Caller(self, mask, keywords), Origins()

        def first(inputs: tuple, now: tuple) -> tuple[tuple, None]:
            def layer() -> Any:
                return origins.inside(call("layers", now[0], *inputs))

            # A loop already keeps XLA from merging the second computation with the first.
            return (checkpointed(layer, prevent_cse=False) if self.remat else layer(),), None

        def steady(inputs: tuple, now: tuple) -> tuple[tuple, None]:
            outputs, _ = first(inputs, now)
            took, gave = (jax.tree.map(_type, arrays) for arrays in (inputs, outputs))
            if took != gave:
                raise _Unsteady(
                    f"each member must give what it takes, but one took {took[0]} and gave "
                    f"{gave[0]}. Put layers that change the shape in a Chain"
                )
            return outputs, None

        loop, inputs = Loop((self.layers, jnp.arange(self.count))), (x, *more)
        if not is_compiling() or self.count == 1:
            for index in range(self.count):  # a scan would be compiled anew at every call
                inputs = loop.step(steady if index else first, inputs)
        else:
            try:
                if more or not isinstance(x, jax.Array):
                    raise _Unsteady
                inputs = loop.scan(steady, inputs)
            except _Unsteady:  # the first member may still convert or broadcast its input
                inputs = loop.scan(steady, loop.step(first, inputs))
        loop.finish()
        return origins.outside(inputs[0])


class Ensemble(_Members):
    """Runs models of one structure at once on the same input, and gives `(N, members, ...)`.

    It copies its members as `Stack` does, and `ensemble[i]` gives one back. In training each has
    its own dropout masks and its own statistics.

    Args:
        *layers: Models that differ only in their arrays' values, and share no arrays.

    Examples:
        >>> ensemble = fl.Ensemble(*[fl.Dense(4, 2) for _ in range(3)])
        >>> ensemble(jnp.ones((5, 4))).shape, ensemble[0](jnp.ones((5, 4))).shape
        ((5, 3, 2), (5, 2))
    """

    def __init__(self, /, *layers: Layer) -> None:
        super().__init__(layers)

    @compiled
    def __call__(self, *inputs: Any, mask: Any = None, **keywords: Any) -> Any:
        """Run all the members at once.

        Args:
            *inputs: The inputs that every member gets. They must be a batch, `(N, ...)`.
            mask: Booleans over the input's leading axes, such as `(N, T)`, that are True where an
                item counts. It is handed to the layers that take `mask`.
            **keywords: Each is handed to the layers that take it, as in `Chain`.

        Returns:
            The members' outputs, stacked along a new second axis: `(N, ...)` becomes
                `(N, members, ...)`. Scalars become `(members,)`.
        """
        self._check_count()
        call, origins = Caller(self, mask, keywords), Origins()
        each = vmap(lambda m: origins.inside(call("layers", m, *inputs)), axis_size=self.count)
        arrays, form = flatten(each(self.layers), tie=False)
        if inputs and any(y.ndim > 1 for y in arrays):
            _check_batched(inputs)
        output = form.build(jnp.moveaxis(y, 0, min(1, y.ndim - 1)) for y in arrays)
        if np.ndim(mask) == 2 and is_fixed(*np.shape(mask)) and np.shape(mask)[1] == self.count:
            for y in jax.tree.leaves(output):
                note_origin(MEMBERS, y)
        return origins.outside(output)


def _check_batched(inputs: tuple) -> None:
    """Only indices make a batch with one axis. Floats on one axis are one item's features."""
    arrays = flatten(with_data_as_arrays(inputs))[0]
    if not any(x.ndim > 1 or (x.ndim == 1 and not is_inexact(x)) for x in arrays):
        shape = arrays[0].shape if arrays else ()
        raise ShapeError(
            f"expected a batch, (N, ...), since the members go after its first axis; got shape "
            f"{shape}. For one item, pass x[None]"
        )
