"""A cheap check on the outside values that compiled code has read.

It follows what the user's functions name: variables, and the attributes and keys of those. That
cannot be complete, so `fit` and `evaluate` also trace afresh.
"""

import functools
import os
import sysconfig
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

import fluxlike.core
from fluxlike.core.closures import contents, global_names
from fluxlike.core.tree import is_layer, statics
from fluxlike.core.walk import layers_in

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    os.path.dirname(os.path.dirname(fluxlike.core.__file__)) + os.sep,
)
_DEPTH, _FEW_ITEMS, _FEW_VALUES = 8, 16, 1024
_PLAIN = (int, float, complex, str, bytes, np.generic)


def _is_users(function: Any) -> bool:
    return not function.__code__.co_filename.startswith(_LIBRARIES)


def _names(code: CodeType) -> set[str]:
    """The attributes and keys that code may look up."""
    inner = [_names(item) for item in code.co_consts if isinstance(item, CodeType)]
    return {*code.co_names, *(x for x in code.co_consts if isinstance(x, str))}.union(*inner)


def _methods(cls: type) -> list[FunctionType]:
    """The user's methods of a class, but not the constructor, which has already run."""
    found = [x for base in cls.__mro__ for name, x in vars(base).items() if name != "__init__"]
    found = [getattr(x, "__wrapped__", getattr(x, "fget", x)) for x in found]
    return [x for x in found if isinstance(x, FunctionType) and _is_users(x)]


def _item(items: list, index: int) -> Any:
    return items[index] if index < len(items) else None


class OutsideValues:
    """The values that some functions and models read, as they were when this was made."""

    def __init__(self, *roots: Any) -> None:
        self._watched: list[tuple[str, Callable[[], Any], Any]] = []
        self._visited: dict[tuple, Any] = {}
        for root in roots:
            self._visit(root, "the code", frozenset(), 0)
        self._visited.clear()

    def changed(self) -> tuple[str, Any] | None:
        """The name and the old value of one that has changed since."""
        for name, get, old in self._watched:
            new = get()
            if new is not old and not (
                type(new) is type(old) and isinstance(old, _PLAIN) and new == old
            ):
                return name, old
        return None

    def _watch(self, name: str, get: Callable[[], Any], names: frozenset, depth: int) -> None:
        self._watched.append((name, get, value := get()))
        self._visit(value, name, names, depth + 1)

    def _visit(self, value: Any, name: str, names: frozenset, depth: int) -> None:
        key = id(value), None if isinstance(value, FunctionType) else names
        if isinstance(value, (*_PLAIN, type(None))) or depth > _DEPTH or key in self._visited:
            return
        self._visited[key] = value
        if isinstance(value, FunctionType):
            self._function(value, depth)
        elif is_layer(value):
            for path, layer in layers_in(value).items():
                own = self._class(type(layer), depth) | names
                for attribute, item in statics(layer._blueprint.skeleton, path):
                    self._visit(item, attribute, own, depth + 1)
        elif isinstance(value, MethodType | functools.partial | tuple):
            for item in _parts(value):
                self._visit(item, name, names, depth + 1)
        elif isinstance(value, np.ndarray) and value.size <= _FEW_VALUES:
            self._watched.append((name, value.tobytes, value.tobytes()))
        elif isinstance(value, list):
            for index in range(min(len(value), _FEW_ITEMS)):
                self._watch(
                    f"{name}[{index}]", functools.partial(_item, value, index), names, depth
                )
        elif isinstance(value, dict):
            for item in list(value) if len(value) <= _FEW_ITEMS else names & value.keys():
                self._watch(f"{name}[{item!r}]", functools.partial(value.get, item), names, depth)
        elif not _is_library_module(value):
            names |= self._class(value if isinstance(value, type) else type(value), depth)
            attributes = getattr(value, "__dict__", {})
            for item in sorted(names & attributes.keys()):
                self._watch(f"{name}.{item}", functools.partial(attributes.get, item), names, depth)

    def _class(self, cls: type, depth: int) -> frozenset:
        methods = _methods(cls)
        for method in methods:
            self._visit(method, cls.__name__, frozenset(), depth + 1)
        return frozenset().union(*(_names(method.__code__) for method in methods))

    def _function(self, function: FunctionType, depth: int) -> None:
        code, scope = function.__code__, function.__globals__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if not _is_users(function):  # a library's wrapper may hold the user's function
            for cell in cells.values():
                if isinstance(held := contents(cell), FunctionType | functools.partial | tuple):
                    self._visit(held, code.co_name, frozenset(), depth)
            return
        names = frozenset(_names(code))
        for name in global_names(code):
            self._watch(name, functools.partial(scope.get, name), names, depth)
        for name, cell in cells.items():
            self._watch(name, functools.partial(contents, cell), names, depth)
        self._visit(function.__defaults__, "a default", names, depth)


def _parts(value: Any) -> tuple:
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    return value[:_FEW_ITEMS] if isinstance(value, tuple) else (value.func, *value.args)


def _is_library_module(value: Any) -> bool:
    return isinstance(value, type(os)) and (vars(value).get("__file__") or "").startswith(
        _LIBRARIES
    )
