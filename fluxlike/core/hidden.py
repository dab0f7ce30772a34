"""Finding arrays and layers inside objects that cannot be taken apart and rebuilt."""

import dataclasses
import functools
import gc
import logging
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from fluxlike.core.closures import captured, globals_used
from fluxlike.core.errors import InputTypeError
from fluxlike.core.names import name_of
from fluxlike.core.paths import Form
from fluxlike.core.tree import Skeleton, is_array, is_layer, split, statics

_DEPTH = 8
# These hold no model data of their own, or lead to the whole of the interpreter.
_OPAQUE = (
    *(str, bytes, int, float, complex, type(None), np.generic, np.dtype),
    *(type, ModuleType, CodeType, FrameType, logging.Logger, Form),
)


def _inside_function(function: FunctionType) -> list[Any]:
    scope = function.__globals__
    # Functions of other modules are libraries' code, which knows nothing of the user's layers.
    near = [
        value
        for value in globals_used(function)
        if is_layer(value)
        or isinstance(value, list | tuple | dict | functools.partial | SimpleNamespace)
        or dataclasses.is_dataclass(value)
        or (isinstance(value, FunctionType) and value.__globals__ is scope)
        or is_layer(getattr(value, "__wrapped__", None))
    ]
    return [*captured(function), *near, *vars(function).values()]


def _contents(value: Any, functions: bool, skip: tuple[type, ...]) -> Iterator[Any]:
    """What `value` holds, breadth first, to a fixed depth."""
    seen: dict[int, Any] = {}
    level = [value]
    for _ in range(_DEPTH):
        below: list[Any] = []
        for item in level:
            if isinstance(item, _OPAQUE + skip) or id(item) in seen or name_of(item):
                continue
            seen[id(item)] = item
            yield item
            if isinstance(item, FunctionType):
                below += _inside_function(item) if functions else []
            elif isinstance(item, np.ndarray):
                below += list(item.flat) if item.dtype == object else []
            elif hasattr(item, "__wrapped__"):  # jax.jit's object, whose caches are not content
                below += [item.__wrapped__] if functions else []
            else:
                below += gc.get_referents(item)
        level = below


def _find(
    skeleton: Skeleton,
    wanted: Callable[[Any], bool],
    *,
    functions: bool,
    skip: tuple[type, ...] = (),
) -> tuple[str, Any] | None:
    for path, value in statics(skeleton):
        if any(map(wanted, _contents(value, functions, skip))):
            return path or "the value", value
    return None


def unreachable_array(skeleton: Skeleton, skip: tuple[type, ...] = ()) -> str | None:
    """Say where an array sits inside an unknown object. Functions may hold constants."""
    found = _find(skeleton, _is_data, functions=False, skip=skip)
    return found and (
        f"{found[0]} is a {type(found[1]).__name__} that is or holds an array which fluxlike "
        "cannot reach. Keep JAX or NumPy arrays in subclasses of Layer, mappings, lists, tuples, "
        "dataclasses or registered pytrees"
    )


def _is_data(value: object) -> bool:
    foreign = hasattr(type(value), "__dlpack__") and not isinstance(value, np.ndarray)
    return is_array(value) or foreign


def captured_layer(skeleton: Skeleton) -> str | None:
    """Say where a layer sits inside a closure or an unknown object."""
    found = _find(skeleton, is_layer, functions=True)
    return found and (
        f"{found[0]} is a {type(found[1]).__name__} that captures a layer, which would never be "
        "trained, moved or saved. Store the layer itself, or pass it with functools.partial"
    )


def refuse_captured_layer(path: str, value: Any) -> None:
    """Raise if a value that is about to be put at `path` hides a layer."""
    if problem := captured_layer(split({path: value})[0]):
        raise InputTypeError(problem)
