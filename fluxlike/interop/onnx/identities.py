"""Showing JAX that two ways to write a size are equal.

It compares sizes as text, so `(n - 1) // 2 + 1` from a convolution differs from `(n + 1) // 2` from
a slice, and `n // 2 // 2` from `n // 4`. It takes equations, which rewrite each to one form.
"""

import ast
import contextlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from fluxlike.core.errors import InputError

_LONGEST_PERIOD = 2**16


def identities(error: Exception) -> Iterator[tuple[str, str]]:
    """For the quotients in an error's text, the variable and an equation to the standard form.

    The text only says which to try. Each equation holds for all values, whatever the error was.
    """
    text = str(error).partition("Using symbolic scope")[0]
    for term in _quotients(text):
        inner = list(_quotients(term))[1:]
        if any(map(_standard, inner)):
            continue  # it will read differently once they have been rewritten
        if found := _standard(term):
            yield found[0], f"{term} == {found[1]}"


def variables_in(expression: str) -> set[str]:
    """The names of the sizes in one of JAX's expressions."""
    return set(re.findall(r"[A-Za-z]\w*", expression)) - {"floordiv", "mod"}


def _quotients(text: str) -> Iterator[str]:
    for match in re.finditer(r"floordiv\(", text):
        rest = text[match.start() :]
        depths = np.cumsum([(letter == "(") - (letter == ")") for letter in rest])
        closed = np.flatnonzero(depths[len(match[0]) :] == 0)
        if closed.size:
            yield rest[: len(match[0]) + closed[0] + 1]


def _standard(term: str) -> tuple[str, str] | None:
    """A term's variable `n`, and the term as `±((n + a) // d) + b`, if that is a new form of it."""
    variables = variables_in(term)
    with contextlib.suppress(SyntaxError, ValueError):
        (variable,), tree = variables, ast.parse(term, mode="eval").body
        # Both sides rise by a constant in each period, so one period proves them equal.
        period = int(np.prod([float(n) for n in re.findall(r", (\d+)\)", term)]))
        if not 0 < period <= _LONGEST_PERIOD:
            return None
        n = np.arange(period + 1)
        values = evaluated(tree, n)
        rise = values - values[0]
        if rise[-1] == 0 or period % rise[-1]:
            return None
        sign, divisor = np.sign(rise[-1]), period // abs(rise[-1])
        shift = divisor - np.flatnonzero(rise)[0]
        if 0 <= shift < divisor and (rise == sign * ((n + shift) // divisor)).all():
            plain = f"floordiv({variable}{f' + {shift}' if shift else ''}, {divisor})"
            if plain != term:
                return variable, f"{'-' * int(sign < 0)}{plain} + {values[0]}".replace("+ -", "- ")
    return None


def evaluated(term: ast.expr, n: np.ndarray) -> Any:
    """A term's values, if it only adds, and multiplies or divides by numbers."""
    match term:
        case ast.Constant(value=number):
            return number
        case ast.Name():
            return n
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -evaluated(operand, n)
        case ast.BinOp(left=left, op=ast.Add() | ast.Sub() as operator, right=right):
            sign = 1 if isinstance(operator, ast.Add) else -1
            return evaluated(left, n) + sign * evaluated(right, n)
        case ast.BinOp(left=left, op=ast.Mult(), right=right) if np.isscalar(evaluated(left, n)):
            return evaluated(left, n) * evaluated(right, n)
        case ast.Call(func=ast.Name(id=name), args=[top, ast.Constant(value=int(divisor))]):
            return divmod(evaluated(top, n), divisor)[["floordiv", "mod"].index(name)]
    raise InputError(f"{ast.unparse(term)} is not periodic")
