"""The members of stacked layers in a pass: each one's buffers go back to its own row."""

import collections
import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fluxlike.core.arrays import is_key, is_traced
from fluxlike.core.blueprint import rescoped
from fluxlike.core.errors import InputTypeError, TrainingError
from fluxlike.core.layer import scope_of
from fluxlike.core.pass_state import Address, Pass, Scope, Write
from fluxlike.core.tree import Tied, is_layer
from fluxlike.inputs import value_checks
from fluxlike.passes.crossing import Crossing, Effects

_SAMPLE = 16  # values of each row, enough to tell members apart


def _addresses(layer: Any) -> Iterator[tuple[Pass | None, Address | None]]:
    """Where its pass keeps each leaf of a layer, in JAX's order."""
    scope = scope_of(layer)
    own = dict(scope.addresses) if scope else {}
    for path, child in zip(layer._blueprint.paths, layer._children, strict=True):
        if is_layer(child):
            yield from _addresses(child)
        elif not isinstance(child, Tied | None):
            yield scope.pass_ if scope else None, own.get(path)


def member(stacked: Any, index: Any) -> Any:
    """One row of each array of a layer. In a pass, it updates that row."""
    writes = any(p and a and a.cell in p.cells.writable for p, a in _addresses(stacked))
    if is_traced(index) and writes:
        raise InputTypeError(
            "a member with buffers needs a Python integer as its index in training. "
            "Run all members, or use fluxlike.scan over them"
        )

    def scope(_: str, layer: Any) -> Scope | None:
        old = scope_of(layer)
        if old is None or is_traced(index):
            return old
        moved = old.moved(lambda address: Address(address.cell, (*address.row, index)))
        return dataclasses.replace(moved, row=(*old.row, index))

    return rescoped(jax.tree.map(lambda x: x[index], stacked), scope)


class _Mapped(NamedTuple):
    """One array that a transform takes apart along an axis."""

    pass_: Pass
    address: Address
    axis: int


class MappedLayers:
    """The stacked layers that a `vmap` or a `scan` maps over.

    Inside the transform each row's buffers get cells of their own, and afterwards they are stacked
    and written back.
    """

    def __init__(self, crossing: Crossing, tree: Any) -> None:
        self._crossing = crossing
        self._layers = [x for x in jax.tree.leaves(tree, is_layer) if is_layer(x)]
        self._leaves = [jax.tree.leaves(layer) for layer in self._layers]
        self._cells: dict[_Mapped, Hashable] = {}
        self._given: dict[int, dict[_Mapped, Any]] = collections.defaultdict(dict)

    def enter(self, tree: Any, axes: Any) -> Any:
        """The tree as the transform gave it, with its layers moved to their rows' cells."""
        numbers = iter(range(len(self._layers)))

        def one(node: Any, axes: Any) -> Any:
            return self._enter(next(numbers), node, axes) if is_layer(node) else node

        axes = jax.tree.broadcast(axes, tree, is_leaf=lambda x: x is None)
        return jax.tree.map(one, tree, axes, is_leaf=is_layer)

    def _enter(self, number: int, layer: Any, axes: Any) -> Any:
        treedef: Any
        rows, treedef = jax.tree.flatten(layer)
        moves = {}
        columns = _addresses(layer), rows, self._leaves[number], treedef.flatten_up_to(axes)
        for (pass_, address), row, whole, axis in zip(*columns, strict=True):
            if pass_ not in self._crossing.passes or address is None or axis is None:
                continue
            mapped = _Mapped(pass_, address, axis % whole.ndim)
            self._given[number][mapped] = whole
            cell = self._cells.setdefault(mapped, object())
            pass_.cells.writes.setdefault(cell, (Write(0, row),))
            if address.cell in pass_.cells.writable:
                pass_.cells.writable.add(cell)
            moves[pass_, address] = Address(cell)
        return _moved(layer, moves)

    def leave(self, result: Any) -> Any:
        """A result whose layers hold their latest buffers, and belong to their old cells again."""
        back = {(m.pass_, Address(cell)): m.address for m, cell in self._cells.items()}
        return _moved(jax.tree.map(lambda x: x, result), back)

    def take(self, effects: Effects) -> collections.OrderedDict:
        """Remove the members' writes from the effects, for the transform to stack."""
        keys = {(mapped.pass_, cell): mapped for mapped, cell in self._cells.items()}
        found = [(keys[key], effects.writes.pop(key)) for key in keys if key in effects.writes]
        cells = [(mapped.pass_, mapped.address.cell) for mapped, _ in found]
        if any(cell in effects.writes for cell in cells):
            raise TrainingError(
                "a layer updates its buffers both as a mapped argument and from outside the "
                "function, so one of those would be lost. Run it the second way afterwards"
            )
        return collections.OrderedDict(found)

    def commit(self, stacked: dict[_Mapped, jax.Array]) -> None:
        """Write the members' buffers, which are stacked along their first axis."""
        goods = [
            _in_order(given) for given in self._given.values() if given.keys() & stacked.keys()
        ]
        for (pass_, address, axis), rows in stacked.items():
            value, shape = jnp.moveaxis(rows, 0, axis), pass_.cells.type_of(address).shape
            if value.shape != shape:
                raise TrainingError(_OUT_OF_ORDER)
            for good in goods if jnp.issubdtype(value.dtype, jnp.inexact) else ():
                value = value_checks.nan_unless(value, good)
            pass_.cells.write(address, value)


_OUT_OF_ORDER = (
    "the members of a stacked layer were stacked, reordered or selected inside the pass, so their "
    "buffers would go back to the wrong rows. Make a Stack or an Ensemble before the pass, and "
    "index it or reorder its inputs. Adapt a model to a task and run it in one and the same vmap"
)


def _in_order(given: dict[_Mapped, Any]) -> jax.Array | None:
    """Check that no row of a copy's changed arrays is exactly another row of the model's."""
    same = []
    for (pass_, address, axis), array in given.items():
        own = pass_.cells.read(address)
        if array is not own and array.shape == own.shape and array.size and not is_key(array):
            a, b = (jnp.moveaxis(x, axis, 0).reshape(x.shape[axis], -1) for x in (array, own))
            same.append((a[:, None, :_SAMPLE] == b[None, :, :_SAMPLE].astype(a.dtype)).all(-1))
    if not same:
        return None
    equal = jnp.stack(same).all(0)
    return value_checks.require(
        lambda x: x, equal.diagonal() | ~equal.any(1), lambda *_: _OUT_OF_ORDER
    )


def _moved(tree: Any, moves: dict[tuple[Pass, Address], Address]) -> Any:
    def scope(_: str, layer: Any) -> Scope | None:
        old = scope_of(layer)
        return old and old.moved(lambda address: moves.get((old.pass_, address), address))

    return rescoped(tree, scope)


def renewed(tree: Any) -> Any:
    """A structure whose layers keep what they hold, and take only writes made from now on."""
    return _moved(tree, {})
