"""Any structure as a list of unique arrays, each with a dotted path."""

import dataclasses
import difflib
import fnmatch
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax

from fluxlike.core.arrays import is_inexact
from fluxlike.core.blueprint import Blueprint
from fluxlike.core.errors import InputError, InputTypeError
from fluxlike.core.tree import FrozenDict, Slot, branch, is_array, is_layer, join, split
from fluxlike.core.walk import Use, check_ties, walk

_NEGATIVE = re.compile(r"(^|\.)-\d+($|\.)")


@dataclasses.dataclass(frozen=True)
class Form:
    """A structure without its arrays. It is hashable, so it can be static under `jit`."""

    outside: Blueprint  # of what is around the layers and arrays
    treedef: Any

    def build(self, arrays: Iterable[Any]) -> Any:
        """The structure around one value for each unique array."""
        return self.outside.build(self.treedef.unflatten(arrays))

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

    @functools.cached_property
    def buffers(self) -> list[int]:
        """The indices of the arrays that a training pass may change: buffers, unless frozen."""
        return [use.value.index for use in self.first_uses if use.buffer and not use.frozen]

    def counted(self, globs: Iterable[Any]) -> list[Any]:
        """The globs, with each negative index, as in `layers.-1`, resolved for this structure."""
        return [
            _Counted(x, self) if isinstance(x, str) and _NEGATIVE.search(x) else x for x in globs
        ]

    def covered(self, globs: Iterable[str]) -> set[int]:
        """The indices of the arrays that some globs cover at any of their uses."""
        paths = set(matching(self.counted(globs), [use.path for use in self.uses]))
        return {use.value.index for use in self.uses if use.path in paths}

    def trainable(self, arrays: Sequence[Any], globs: Sequence[str] | None = None) -> list[int]:
        """The indices of the arrays that training changes, or of those that some globs cover."""
        if globs is not None:
            covered = self.covered(globs)
            return [index for index in self.trainable(arrays) if index in covered]
        return [
            index
            for index, use in enumerate(self.first_uses)
            if not use.buffer and not use.frozen and is_inexact(arrays[index])
        ]


class _Counted(str):
    """A glob such as `layers.-1`, with the paths that it reaches in one structure."""

    paths: list[str]

    def __new__(cls, glob: str, form: Form) -> "_Counted":
        made = super().__new__(cls, glob)
        made.paths = list(_reached(form.slots(), made.split("."), ""))
        return made


def _reached(node: Any, patterns: list[str], path: str) -> Iterator[str]:
    if not patterns:
        yield path
        return
    if patterns[0] == "**":
        yield from _reached(node, patterns[1:], path)
    if (opened := branch(vars(node) if is_layer(node) else node)) is None:
        return
    keys = [*map(str, opened.keys)]
    # A layer keeps the order of its dicts, which JAX sorts elsewhere.
    has_order = isinstance(node, tuple | list | FrozenDict) and patterns[0] not in keys
    for index, (key, item) in enumerate(zip(keys, opened.items, strict=True), -len(keys)):
        if fnmatch.fnmatchcase(key, patterns[0]) or (has_order and patterns[0] == str(index)):
            yield from _reached(item, patterns[patterns[0] != "**" :], join(path, key))


def flatten(tree: Any, *, tie: bool = True) -> tuple[list[Any], Form]:
    """The unique arrays of `tree`. With `tie=False`, only the ties inside layers count."""
    outside, children = Blueprint.of(*split(tree), tie=tie)
    arrays, treedef = jax.tree.flatten(children)
    return arrays, Form(outside, treedef)


def substitute(arrays: Sequence[Any], indices: Iterable[int], values: Iterable[Any]) -> list[Any]:
    """A copy of `arrays` with `values` at `indices`."""
    changes = dict(zip(indices, values, strict=True))
    return [changes.get(index, array) for index, array in enumerate(arrays)]


def without_new_ties(arrays: Iterable[Any], form: Form) -> list[Any]:
    """The arrays, copied where one object would make a new tie: outside layers, identity is one."""
    seen: dict[int, Any] = {}
    if form.outside.skeleton is None:  # a single layer knows its own ties
        return list(arrays)
    return [
        x.copy() if is_array(x) and seen.setdefault(id(x), (i, x))[0] != i else x
        for i, x in enumerate(arrays)
    ]


def arrays_by_path(tree: Any) -> dict[str, Any]:
    """The array at every path, ties at each of their uses."""
    arrays, form = flatten(tree, tie=False)
    return {use.path: arrays[use.value.index] for use in form.uses}


def matches(glob: str, path: str, *, beneath: bool = True) -> bool:
    """Whether a glob covers a path: whole segments, and by default everything `beneath` them."""
    if isinstance(glob, _Counted):
        return any(path == x or (beneath and path.startswith(f"{x}.")) for x in glob.paths)

    def rest(patterns: list[str], segments: list[str]) -> bool:
        if not patterns:
            return beneath or not segments
        if patterns[0] == "**":
            return any(rest(patterns[1:], segments[i:]) for i in range(len(segments) + 1))
        here = bool(segments) and fnmatch.fnmatchcase(segments[0], patterns[0])
        return here and rest(patterns[1:], segments[1:])

    return rest(glob.split("."), path.split(".") if path else [])


def matching(globs: Sequence[str], paths: Iterable[str], *, beneath: bool = True) -> list[str]:
    """The paths that any of the globs covers. A glob that covers none is an error."""
    paths, found = list(paths), set[str]()
    for glob in globs:
        if not isinstance(glob, str):
            raise InputTypeError(f"expected paths or globs such as 'layers.0', got {glob!r:.60}")
        if not (hits := {path for path in paths if matches(glob, path, beneath=beneath)}):
            raise unknown_path(glob, paths)
        found |= hits
    return [path for path in paths if path in found]


def exact_path(form: Form, path: Any) -> Any:
    """A path with no negative index, if there is one that it stands for."""
    found = getattr(form.counted([path])[0], "paths", [])
    return found[0] if len(found) == 1 and "*" not in path else path


def unknown_path(path: object, known: Iterable[str]) -> ValueError:
    """The error for a path or glob that matches nothing."""
    paths = [item for item in known if item]
    near = difflib.get_close_matches(str(path), paths, 4) or paths[:6]
    return InputError(
        f"{path!r} matches nothing in the model. It has paths such as {', '.join(near) or 'none'}. "
        "In a glob, * stands for one segment and ** for any number"
    )
