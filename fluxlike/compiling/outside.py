"""A cheap check on the outside values that compiled code has read.

It follows what the user's functions name: variables, and the attributes and keys of those. That
cannot be complete, so nothing rests on it: it only says that the code should be traced again now.
"""

import functools
import inspect
import operator
import os
import sysconfig
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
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
_DEPTH, _FEW_ITEMS, _FEW_VALUES = 8, 256, 1 << 14
_PLAIN = (int, float, complex, str, bytes, np.generic)


def _is_users(function: Any) -> bool:
    return not function.__code__.co_filename.startswith(_LIBRARIES)


def _names(code: CodeType) -> set[str]:
    """The attributes and keys that code may look up."""
    inner = [_names(item) for item in code.co_consts if isinstance(item, CodeType)]
    return {*code.co_names, *(x for x in code.co_consts if isinstance(x, str))}.union(*inner)


def _methods(cls: type) -> dict[str, FunctionType]:
    """The user's methods of a class, but not the constructor, which has already run."""
    found = {name: x for base in reversed(cls.__mro__) for name, x in vars(base).items()}
    found = {name: getattr(x, "__wrapped__", getattr(x, "fget", x)) for name, x in found.items()}
    found.pop("__init__")
    return {name: x for name, x in found.items() if isinstance(x, FunctionType) and _is_users(x)}


def _is_same(old: Any, new: Any) -> bool:
    return type(new) is type(old) and isinstance(old, _PLAIN) and new == old


class OutsideValues:
    """A snapshot of the variables that some functions and models read from outside.

    Attributes:
        has_code: Whether any of them is the user's code, and not a library's.
    """

    def __init__(self, *roots: Any) -> None:
        self._watched: list[tuple[Callable[[], Any], Any]] = []
        self._series: list[tuple[Any, list]] = []
        self._visited: dict[tuple, Any] = {}
        self.has_code = False
        for root in roots:
            self._visit(root, frozenset(), 0)
        self._visited.clear()

    def changed(self) -> bool:
        """Whether any has changed since."""
        for get, old in self._watched:
            if (new := get()) is not old and not _is_same(old, new):
                return True
        for items, old in self._series:
            if len(items) != len(old) or not all(map(operator.is_, items, old)):
                return True
        return False

    def _watch(self, get: Callable[[], Any], names: frozenset, depth: int) -> None:
        self._watched.append((get, value := get()))
        self._visit(value, names, depth + 1)

    def _visit(self, value: Any, names: frozenset, depth: int) -> None:
        key = id(value), None if isinstance(value, FunctionType) else names
        if isinstance(value, (*_PLAIN, type(None))) or depth > _DEPTH or key in self._visited:
            return
        self._visited[key] = value
        if isinstance(value, FunctionType):
            self._function(value, depth)
        elif is_layer(value):
            for layer in layers_in(value).values():
                own = self._class(type(layer), names | {"__call__", *_methods(type(layer))}, depth)
                for _, item in statics(layer._blueprint.skeleton):
                    self._visit(item, own, depth + 1)
        elif isinstance(value, MethodType | functools.partial | tuple):
            parts = _parts(value)
            if not isinstance(value, tuple) and isinstance(parts[0], FunctionType):
                names = frozenset(_names(parts[0].__code__))
            for item in parts:
                self._visit(item, names, depth + 1)
        elif isinstance(value, np.ndarray) and value.size <= _FEW_VALUES:
            self._watched.append((value.tobytes, value.tobytes()))
        elif isinstance(value, dict) and names & value.keys() and not names & {"items", "values"}:
            for item in names & value.keys():
                self._watch(functools.partial(value.get, item), names, depth)
        elif isinstance(value, list | dict) and len(value) <= _FEW_ITEMS:
            items = value.values() if isinstance(value, dict) else value
            self._series.append((items, list(items)))
            for item in items:
                self._visit(item, names, depth + 1)
        elif not _is_library_module(value):
            self._object(value, names, depth)

    def _object(self, value: Any, names: frozenset, depth: int) -> None:
        cls = value if isinstance(value, type) else type(value)
        names, own = self._class(cls, names, depth), getattr(value, "__dict__", {})
        for item in sorted(names):
            shared = inspect.getattr_static(cls, item, None)
            is_value = shared is not None and not hasattr(shared, "__get__")
            if is_value or isinstance(shared, MemberDescriptorType):  # a property would run code
                self._watch(functools.partial(getattr, value, item, None), names, depth)
            elif item in own:
                self._watch(functools.partial(own.get, item), names, depth)

    def _class(self, cls: type, names: frozenset, depth: int) -> frozenset:
        """Watch the methods that code with these names may reach, and add their own names."""
        methods, reached = _methods(cls), set[str]()
        while new := {x for x in methods if x in names or x.startswith("__")} - reached:
            reached |= new
            names = names.union(*(_names(methods[x].__code__) for x in new))
        for name in reached | (names & {"__call__"}):
            get = functools.partial(getattr, cls, name, None)
            # A class method is a new object each time.
            if (cls, name) not in self._visited and isinstance(get(), FunctionType):
                self._watched.append((get, get()))
            self._visited[cls, name] = cls
            self._visit(methods.get(name), frozenset(), depth + 1)
        return names

    def _function(self, function: FunctionType, depth: int) -> None:
        code, scope = function.__code__, function.__globals__
        cells = function.__closure__ or ()
        if not _is_users(function):  # a library's wrapper may hold the user's function
            for cell in cells:
                if callable(held := contents(cell)) or isinstance(held, tuple | list | dict):
                    self._visit(held, frozenset(), depth)
            return
        self.has_code, names = True, frozenset(_names(code))
        alive = weakref.ref(function)
        self._watched.append((lambda: getattr(alive(), "__code__", code), code))
        for name in global_names(code):
            self._watch(functools.partial(scope.get, name), names, depth)
        for cell in cells:
            self._watch(functools.partial(contents, cell), names, depth)
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        self._visit(defaults, names, depth)


def _parts(value: Any) -> tuple:
    """What a method, a tuple or a partial is made of, with any function first."""
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, tuple):
        return value[:_FEW_ITEMS]
    return value.func, *value.args, *value.keywords.values()


def _is_library_module(value: Any) -> bool:
    if not isinstance(value, ModuleType):
        return False
    return (vars(value).get("__file__") or "").startswith(_LIBRARIES)
