"""Checks on the arguments and shapes that users give."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fluxlike.core.arrays import is_fixed
from fluxlike.core.errors import InputError, InputTypeError, ShapeError


def integer(name: str, value: Any, *, least: int = 1) -> int:
    if not is_fixed(value) and value >= least:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InputTypeError(f"{name} must be an integer, got {value!r:.60}")
    if value < least:
        raise InputError(f"{name} must be at least {least}, got {value}")
    return int(value)


def integers(**values: Any) -> tuple[int, ...]:
    """Positive integers, each checked under its keyword."""
    return tuple(integer(name, value) for name, value in values.items())


def real(name: str, value: Any, low: float = 0.0, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InputTypeError(f"{name} must be a number, got {value!r:.60}")
    if not low <= float(value) <= high:
        bounds = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
        raise InputError(f"{name} must be {bounds}, got {value}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputTypeError(f"{name} must be True or False, got {value!r:.60}")
    return bool(value)


def function(name: str, value: Any) -> Callable[..., Any]:
    if isinstance(value, type):
        raise InputTypeError(
            f"{name} is the class {value.__name__}; build it: {value.__name__}(...)"
        )
    if not callable(value):
        raise InputTypeError(
            f"{name} must be a function or a layer, such as relu; got {value!r:.60}"
        )
    return value


def sizes(name: str, value: Any) -> tuple[int, ...]:
    """A tuple with one positive size for each spatial axis."""
    if not isinstance(value, tuple | list) or not value:
        raise InputTypeError(
            f"{name} must be a tuple with one size for each spatial axis, "
            f"such as (3, 3) for images or (3,) for sequences; got {value!r:.60}"
        )
    return tuple(integer(name, size) for size in value)


def per_axis(name: str, value: Any, rank: int, *, least: int = 1) -> tuple[int, ...]:
    """One integer for each of `rank` axes, from one for all or one each."""
    values = value if isinstance(value, tuple | list) else [value] * rank
    if len(values) != rank:
        raise InputError(f"{name} must be one integer or {rank} of them, got {value!r}")
    return tuple(integer(name, item, least=least) for item in values)


def features(x: Any, expected: Sequence[int], name: str = "input") -> None:
    """Check the last axes of an array."""
    shape, expected = tuple(x.shape), tuple(expected)
    if shape[-len(expected) :] == expected:
        return
    if len(expected) > 1 or not shape:
        raise ShapeError(f"expected the {name}'s shape to end in {expected}, got {shape}")
    fix = f"Change this layer's size to {shape[-1]}, or what comes before it"
    if len(shape) > 2 and math.prod(shape[1:]) == expected[0]:
        fix = "Put flatten before this layer"
    elif len(shape) > 1 and expected[0] in shape[:-1]:
        fix += ". If the features are on another axis, move them last with from_layout"
    raise ShapeError(
        f"expected {expected[0]} features on the last axis of the {name}, got {shape[-1]} "
        f"(shape {shape}). {fix}"
    )
