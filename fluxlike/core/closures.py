"""What a Python function carries with it."""

import dis
import functools
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from fluxlike.core.names import name_of

_LIBRARIES = ("fluxlike", "jax", "math", "numpy")
_UNSET = object()


@functools.lru_cache(maxsize=1024)
def global_names(code: CodeType) -> tuple[str, ...]:
    names = [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]
    inner = [global_names(item) for item in code.co_consts if isinstance(item, CodeType)]
    return tuple(sorted(set(names).union(*inner)))


def globals_used(function: FunctionType) -> list[Any]:
    """The values of the global variables that a function reads."""
    scope = function.__globals__
    return [scope[name] for name in global_names(function.__code__) if name in scope]


def contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNSET


def captured(function: FunctionType) -> list[Any]:
    """The values in a function's closure and defaults."""
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return [*defaults, *map(contents, function.__closure__ or ())]


def _is_constant(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _LIBRARIES
    return isinstance(value, int | float | str | None) or name_of(value) is not None


def function_identity(function: FunctionType) -> Any:
    """Equal for two runs of one `lambda` over the same constants, so models built alike can mix."""
    if name_of(function):
        return function
    values = [*captured(function), *globals_used(function)]
    if not all(map(_is_constant, values)):
        return function
    return function.__code__, [(type(value), value) for value in values]
