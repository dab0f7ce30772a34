"""Seeing where a user's code may branch on a free size.

JAX raises for `<` on a symbol when the answer depends on its value. But it holds a symbol unequal
to every number, and true in an `if`, so a trace takes one branch for all sizes without a word.
Python's tracing hook shows these uses of a symbol as they happen, and changes none of them.
"""

import ast
import contextlib
import dis
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import jax
import numpy as np

from fluxlike.core.errors import InputError
from fluxlike.interop.onnx.identities import evaluated, variables_in

# JAX and our layers compare sizes too, to choose between forms that give one answer.
_TRUSTED = ("jax", "jaxlib", "fluxlike")
_HELPERS = {*sys.stdlib_module_names, "numpy"} - {"__main__"}  # which act for their callers
_EQUALITIES = ("__eq__", "__ne__")
_ARITHMETIC = ("__mod__", "__floordiv__", "__sub__", "__rsub__", "__add__", "__radd__")
_MOST_STEPS = 512  # the check in onnxruntime at a size must stay affordable


class Branch(NamedTuple):
    """A use of free sizes, after which the code may go another way where `zero` is zero."""

    zero: Any  # None for a look-up in a set or a dict, whose keys cannot be seen
    is_test: bool  # or else it is a number, which an `if` may have tested
    place: str

    def solution(self) -> tuple[str, int] | None:
        """JAX's variable, and its first value at which the trace may be wrong.

        A test must have just one such value, since a check at some of them would prove nothing.
        """
        text = str(self.zero)
        variables = variables_in(text)
        is_linear = self.zero is not None and "(" not in text and "^" not in text
        if len(variables) == 1 and (is_linear or not self.is_test):
            steps = np.arange(1, _MOST_STEPS + 1)
            with contextlib.suppress(InputError):
                roots = steps[evaluated(ast.parse(text, mode="eval").body, steps) == 0]
                if roots.size:
                    return variables.pop(), int(roots[0])
        if self.is_test:
            raise InputError(
                f"the code at {self.place} tests a free size with ==, != or in, and the file "
                "would take one branch at all sizes. Choose with jnp.where(jnp.asarray(n) == 8, "
                "a, b), check sizes with < and >, or leave that axis fixed"
            )
        return None


def branches_in(trace: Callable[[], Any], symbol: Any) -> list[Branch]:
    """The possible branches that `trace()` meets. `symbol` is any of its free sizes."""
    names = (*_EQUALITIES, *_ARITHMETIC, "__hash__")
    watched = {getattr(type(symbol), name).__code__: name for name in names}
    found: list[Branch] = []

    def on_call(frame: FrameType, event: str, _: Any) -> Any:
        name = watched.get(frame.f_code)
        if name is None or (user := _user_behind(frame)) is None:
            return None
        place = f"{user.f_code.co_filename}:{user.f_lineno}"
        if name == "__hash__":
            if dis.opname[user.f_code.co_code[user.f_lasti]] == "CONTAINS_OP":
                found.append(Branch(None, True, place))
            return None
        if name in _EQUALITIES:
            one, other = (frame.f_locals[x] for x in frame.f_code.co_varnames[:2])
            if _is_comparable(one, other):
                found.append(
                    Branch(one - (other if _is_symbol(other) else int(other)), True, place)
                )
            return None

        def on_return(frame: FrameType, event: str, result: Any) -> Any:
            if event == "return":
                found.append(Branch(result, False, place))
            return on_return

        return on_return

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        trace()
    finally:
        sys.settrace(before)
    return [branch for branch in found if _is_open(branch)]


def _is_symbol(value: Any) -> bool:
    return jax.export.is_symbolic_dim(value)


def _is_comparable(symbol: Any, other: Any) -> bool:
    if _is_symbol(other):
        return other.scope is symbol.scope
    is_number = isinstance(other, int | float | np.integer | np.floating)
    return is_number and float(other).is_integer()


def _user_behind(frame: FrameType) -> FrameType | None:
    """The frame that made a call, unless it is trusted."""
    caller = frame.f_back
    while caller is not None:
        package = str(caller.f_globals.get("__name__")).partition(".")[0]
        if package not in _HELPERS:
            return None if package in _TRUSTED else caller
        caller = caller.f_back
    return None


def _is_open(branch: Branch) -> bool:
    """Whether the answer may depend on the sizes."""
    if branch.zero is None:
        return branch.is_test
    if not (_is_symbol(branch.zero) and branch.is_test):  # JAX can take minutes over a formula
        return _is_symbol(branch.zero)
    for sign in 1, -1:
        with contextlib.suppress(jax.errors.InconclusiveDimensionOperation):
            if sign * branch.zero > 0:
                return False
    return True
