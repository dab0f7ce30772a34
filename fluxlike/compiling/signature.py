"""Telling whether a call involves only this package's code, and all that its program depends on."""

import hashlib
import itertools
import operator
import weakref
from typing import Any

import jax
import numpy as np

from fluxlike.compiling.conditions import sharding_of
from fluxlike.compiling.recent import Recent
from fluxlike.core.arrays import narrow
from fluxlike.core.blueprint import Blueprint, flatten_layer
from fluxlike.core.error_paths import located
from fluxlike.core.errors import IntegerOverflow
from fluxlike.core.names import name_of
from fluxlike.core.pass_state import Pass
from fluxlike.core.tree import Skeleton, Tied, branch, fill, is_array, is_layer

# A longer series of layers is left to Python, so that its equal blocks share one program. Its
# matrices count, since their products are what takes long to compile.
_MOST_MATRICES = 24
_MOST_SKELETONS = 8192
_PLAIN_CONTAINERS = ("tuple", "list", "dict", "partial")
# By a skeleton's id: the skeleton, which keeps that id taken, and what `_settings` gives for it.
_SETTINGS: dict[int, tuple[Skeleton, tuple[bytes, str]]] = {}
# For a layer outside any pass, which cannot change: its signature without itself, or None.
_SIGNATURES: weakref.WeakKeyDictionary[Any, "Signature | None"] = weakref.WeakKeyDictionary()
_TOKENS: Recent[object] = Recent(4096)  # each stands for such a structure, and is quick to hash
# Every layer's `__call__` has this code around it, unless someone has patched the class.
_UNPATCHED = located(print).__code__


def _part() -> None:
    """Stands for a layer or an array among settings. It is callable, as a partial's must be."""


_UNNAMED = {id(function) for function in (_part, operator.add, operator.mul)}


def _is_built_in(cls: type) -> bool:
    return bool(name_of(cls)) and getattr(cls.__call__, "__code__", None) is _UNPATCHED


class Signature:
    """A quick key for a call of built-in code, with the arrays that its program takes.

    Each `add_` method gives False if it meets anything that is not built in.

    Attributes:
        structure: Classes, functions, flags, and the shapes and types of arrays.
        numbers: The settings that are numbers, as text.
        arrays: In the order of JAX's leaves for a layer, and of `split` for other values.
        matrices: Those of the layers' arrays that have two axes or more.
        layers: Parents first.
        classes: Those of the layers.
        passes: The open passes that the layers are in, with None for those that are in none.
        homes: For each of the layers' arrays, the blueprint of its owner and its path there.
        given: The ids of the arrays among the arguments.
        long_series: The containers that are too long for a plain call to compile whole.
    """

    def __init__(self) -> None:
        self.structure: list[Any] = []
        self.numbers: list[str] = []
        self.arrays: list[Any] = []
        self.matrices: list[Any] = []
        self.layers: list[Any] = []
        self.classes: set[type] = set()
        self.passes: set[Pass | None] = set()
        self.homes: list[tuple[Blueprint, str]] = []
        self.given: list[int] = []
        self.long_series: list[type] = []

    def _copy(self, layers: list[Any]) -> "Signature":
        """A copy to which arguments can be added. It shares the lists that those leave alone."""
        new = object.__new__(Signature)
        vars(new).update(vars(self), layers=layers, given=[], arrays=self.arrays.copy())
        new.structure, new.numbers = self.structure.copy(), self.numbers.copy()
        return new

    @classmethod
    def of_layer(cls, layer: Any) -> "Signature | None":
        """A new signature that starts with a layer, if all of that is built in."""
        if not (layer._blueprint and _is_built_in(type(layer))):
            return None
        if layer in _SIGNATURES:
            known = _SIGNATURES[layer]
            if known is None or not all(map(_is_built_in, known.classes)):
                return None
            return known._copy([layer, *known.layers])
        found = cls()
        is_good = found.add_layer(layer)
        if found.passes <= {None}:
            found.structure = [_TOKENS.get(tuple(found.structure), object)]
            # The entry must not hold the layer, or that would never be freed.
            _SIGNATURES[layer] = found._copy(found.layers[1:]) if is_good else None
        return found if is_good else None

    def _add_array(self, array: Any) -> None:
        self.structure += jax.typeof(array), sharding_of(array)
        self.arrays.append(array)

    def add_layer(self, layer: Any) -> bool:
        cls = type(layer)
        if not _is_built_in(cls):
            return False
        children, blueprint = flatten_layer(layer)
        if (settings := _settings(blueprint.skeleton)) is None:
            return False
        before = len(self.matrices)
        self.structure += cls, settings[0], blueprint.ties, blueprint.frozen, blueprint.testmode
        self.numbers.append(settings[1])
        self.layers.append(layer)
        self.classes.add(cls)
        self.passes.add(blueprint.scope.pass_ if blueprint.scope else None)
        for path, child in zip(blueprint.paths, children, strict=True):
            if isinstance(child, jax.Array):
                self._add_array(child)
                self.matrices += [child] if child.ndim > 1 else []
                self.homes.append((blueprint, path))
            elif type(child) is Tied:
                self.structure.append(Tied)
            elif not (is_layer(child) and self.add_layer(child)):
                return False
        if hasattr(cls, "_is_series") and len(self.matrices) - before > _MOST_MATRICES:
            self.long_series.append(cls)
        return True

    def add_argument(self, value: Any) -> bool:
        """Lists, tables and masked arrays are refused: converting them needs their values."""
        given = id(value)
        if type(value) is np.ndarray and is_array(value):
            try:
                narrowed = narrow(value)
            except IntegerOverflow:
                return False
            # A program may read its input after the call has returned.
            value = value.copy() if narrowed is value else narrowed
        elif not isinstance(value, jax.Array):
            return not isinstance(value, list) and self._add_other(value, self.add_argument)
        self._add_array(value)
        self.given.append(given)
        return True

    def add_setting(self, value: Any) -> bool:
        return self._add_other(value, self.add_setting)

    def _add_other(self, value: Any, add_item: Any) -> bool:
        kind = type(value)
        if kind is tuple:
            self.structure += tuple, len(value)
            return all(map(add_item, value))
        if kind in (int, float) or isinstance(value, np.number):
            self.numbers.append(repr(value))
            self.structure.append(kind)
        elif value is None or value is ... or kind in (bool, np.bool_, str):
            self.structure.append(value)
        elif name_of(value) or id(value) in _UNNAMED:
            self.structure.append(id(value))
        elif (opened := branch(value)) and (
            opened.kind in _PLAIN_CONTAINERS or kind.__module__.startswith("fluxlike.")
        ):
            self.structure += opened.kind, opened.detail, opened.keys
            return all(map(add_item, opened.items))
        else:
            return False
        return True


def _settings(skeleton: Skeleton) -> tuple[bytes, str] | None:
    """A layer's own structure and numbers, in a form that is quick to compare."""
    if known := _SETTINGS.get(id(skeleton)):
        return known[1]
    found = Signature()
    if not found.add_setting(fill(skeleton, itertools.repeat(_part))):
        return None  # and is not kept, since a user's function may hold arrays
    if len(_SETTINGS) >= _MOST_SKELETONS:
        _SETTINGS.clear()
    settings = hashlib.sha256(repr(found.structure).encode()).digest(), " ".join(found.numbers)
    _SETTINGS[id(skeleton)] = skeleton, settings
    return settings
