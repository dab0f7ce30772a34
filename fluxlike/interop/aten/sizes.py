"""Formulas in the sizes of a program's inputs.

A formula is a number, a size's name, or a list: a function's name and then its arguments.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

Formula = Any


def _real(size: Any) -> Any:
    """A size for floating-point arithmetic. One that an export leaves free must be an array."""
    return jnp.asarray(size, jnp.float32) if jax.export.is_symbolic_dim(size) else size


def _folding(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *terms: functools.reduce(function, terms)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "+": _folding(operator.add),
    "*": _folding(operator.mul),
    "//": operator.floordiv,
    "%": operator.mod,
    "/": operator.truediv,
    "**": lambda x, power: (x if isinstance(power, int) and power > 0 else _real(x)) ** power,
    "==": operator.eq,
    "!=": lambda x, y: x < y or x > y,  # `!=` holds for any size that an export leaves free
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "and": lambda *terms: all(terms),
    "or": lambda *terms: any(terms),
    "not": operator.not_,
    "max": _folding(jax.core.max_dim),
    "min": _folding(jax.core.min_dim),
    "abs": abs,
    "float": lambda x: _real(x) * 1.0,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
    "sqrt": lambda x: _real(x) ** 0.5,
    "log2": math.log2,
}


def value_of(formula: Formula, sizes: Mapping[str, Any]) -> Any:
    if isinstance(formula, list):
        return FUNCTIONS[formula[0]](*(value_of(term, sizes) for term in formula[1:]))
    return sizes[formula] if isinstance(formula, str) else formula


def names_in(formula: Formula) -> Iterator[str]:
    if isinstance(formula, str):
        yield formula
    for term in formula[1:] if isinstance(formula, list) else ():
        yield from names_in(term)


def text_of(formula: Formula, *, inner: bool = False) -> str:
    """A formula as Python would write it."""
    if not isinstance(formula, list):
        return str(formula)
    function, *terms = formula
    if function.isalnum() and function not in ("and", "or"):
        return f"{function}({', '.join(map(text_of, terms))})"
    text = f" {function} ".join(text_of(term, inner=True) for term in terms)
    return f"({text})" if inner else text
