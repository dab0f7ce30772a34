"""Any structure as a list of unique arrays, each with a dotted path."""

import dataclasses
import difflib
import fnmatch
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax

from fluxlike.core import hidden
from fluxlike.core.arrays import is_inexact, is_traced
from fluxlike.core.errors import DeviceError, ShapeError, public
from fluxlike.core.tree import Slot, Structure, is_array, split
from fluxlike.core.walk import Use, check_ties, walk

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Form:
    """A structure without its arrays. It is hashable, so it can be static under `jit`."""

    structure: Structure
    treedef: Any

    def build(self, arrays: Iterable[Any]) -> Any:
        """The structure around one value for each unique array."""
        return self.structure.build(self.treedef.unflatten(arrays))

    def slots(self) -> Any:
        """The structure around numbered stand-ins."""
        return self.build(map(Slot, range(self.treedef.num_leaves)))

    @functools.cached_property
    def places(self) -> list[Use]:
        """Every layer, and every use of an array as a `Slot`."""
        places = list(walk(self.slots()))
        check_ties(places)
        return places

    @functools.cached_property
    def uses(self) -> list[Use]:
        """Every use of an array; `use.value.index` says which array."""
        return [use for use in self.places if isinstance(use.value, Slot)]

    @functools.cached_property
    def first_uses(self) -> list[Use]:
        """The first use of each array, in the arrays' order."""
        first = {use.value.index: use for use in reversed(self.uses)}
        return [first[index] for index in sorted(first)]

    @functools.cached_property
    def paths(self) -> list[str]:
        return [use.path for use in self.first_uses]

    def trainable(self, arrays: Sequence[Any]) -> list[int]:
        """The indices of the arrays that training changes."""
        return [
            index
            for index, use in enumerate(self.first_uses)
            if not use.buffer and not use.frozen and is_inexact(arrays[index])
        ]


def flatten(tree: Any, *, tie: bool = True) -> tuple[list[Any], Form]:
    """The unique arrays of `tree`. With `tie=False`, only the ties inside layers count."""
    structure, children = Structure.of(*split(tree), tie=tie)
    arrays, treedef = jax.tree.flatten(children)
    return arrays, Form(structure, treedef)


def concrete(
    tree: Any, action: str, *, error: type[Exception] = DeviceError, skip: tuple[type, ...] = ()
) -> tuple[list[Any], Form]:
    """`flatten`, if every array is within reach and has its values in this process."""
    arrays, form = flatten(tree)
    if problem := hidden.unreachable_array(form.structure.skeleton, skip):
        raise error(f"cannot {action} everything: {problem}")
    if is_traced(*arrays):
        raise error(
            f"cannot {action} arrays under jit or another JAX transform, where they have no "
            "values or device of their own. Do it before or after the transformed call"
        )
    for index, x in enumerate(arrays):
        if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
            raise error(f"cannot {action} {form.paths[index]}: other processes hold parts of it")
    return arrays, form


def substitute(arrays: Sequence[Any], indices: Iterable[int], values: Iterable[Any]) -> list[Any]:
    """A copy of `arrays` with `values` at `indices`."""
    changes = dict(zip(indices, values, strict=True))
    return [changes.get(index, array) for index, array in enumerate(arrays)]


def apart(arrays: Iterable[Any], form: Form) -> list[Any]:
    """The arrays, copied where one object would make a new tie: outside layers, identity is one."""
    seen: dict[int, Any] = {}
    if form.structure.skeleton is None:  # a single layer knows its own ties
        return list(arrays)
    return [
        x.copy() if is_array(x) and seen.setdefault(id(x), (i, x))[0] != i else x
        for i, x in enumerate(arrays)
    ]


def by_path(tree: Any) -> dict[str, Any]:
    """The array at every path, ties at each of their uses."""
    arrays, form = flatten(tree, tie=False)
    return {use.path: arrays[use.value.index] for use in form.uses}


def matches(glob: str, path: str) -> bool:
    """Whether a glob covers a path: whole segments, and everything beneath them."""

    def rest(patterns: list[str], segments: list[str]) -> bool:
        if not patterns:
            return True
        if patterns[0] == "**":
            return any(rest(patterns[1:], segments[i:]) for i in range(len(segments) + 1))
        here = bool(segments) and fnmatch.fnmatchcase(segments[0], patterns[0])
        return here and rest(patterns[1:], segments[1:])

    return rest(glob.split("."), path.split(".") if path else [])


def unknown_path(path: object, known: Iterable[str]) -> ValueError:
    """The error for a path or glob that matches nothing."""
    paths = [item for item in known if item]
    near = difflib.get_close_matches(str(path), paths, 4) or paths[:6]
    return ValueError(
        f"{path!r} matches nothing in the model. It has paths such as {', '.join(near) or 'none'}. "
        "In a glob, * stands for one segment and ** for any number"
    )


@public
def params(model: Any) -> list[jax.Array]:
    """The trainable arrays of a model, ties once.

    Examples:
        >>> [p.shape for p in fl.params(fl.Dense(3, 2))]
        [(3, 2), (2,)]
    """
    arrays, form = flatten(model)
    return [arrays[index] for index in form.trainable(arrays)]


@public
def state(model: Any) -> dict[str, jax.Array]:
    """Every array of a model by its path: buffers and frozen ones too, ties once.

    Examples:
        >>> list(fl.state(fl.Chain(fl.Dense(3, 2), fl.relu)))
        ['layers.0.weight', 'layers.0.bias']
    """
    arrays, form = flatten(model)
    found = dict(zip(form.paths, arrays, strict=True))
    if len(found) < len(arrays):
        twice = next(path for path in found if form.paths.count(path) > 1)
        raise ValueError(f"two arrays have the path {twice!r}; rename one of their dict keys")
    return found


@public
def fmap(f: Callable[..., Any], model: T, *others: Any) -> T:
    """Apply `f` once to each array of any structure, keeping its ties and all that is static.

    `f` also gets the array at the same path in each of `others`.

    Examples:
        >>> a, b = fl.Dense(2, 2, init=fl.ones), fl.Dense(2, 2, init=fl.zeros)
        >>> float(fl.fmap(lambda x, y: (x + y) / 2, a, b).weight[0, 0])
        0.5
    """
    arrays, form = flatten(model)
    columns = []
    for other in map(by_path, others):
        if odd := sorted(other.keys() ^ {use.path for use in form.uses}):
            raise ShapeError(f"fmap needs structures with the same paths; only one has {odd}")
        columns.append([other[path] for path in form.paths])
    return form.build(apart(map(f, arrays, *columns), form))
