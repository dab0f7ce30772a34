"""Telling which of PyTorch's standard modules a module is, and whether it is unchanged.

Modules are known by the names of their classes, so that PyTorch is never imported.
"""

import functools
import inspect
import re
import sys
from typing import Any

# What a subclass may define without changing what the module computes.
_HARMLESS = (
    "__init__",
    "__repr__",
    "extra_repr",
    "reset_parameters",
    "_get_name",
    "__init_subclass__",
)
_SYNONYMS = {
    "NonDynamicallyQuantizableLinear": "Linear",
    "SyncBatchNorm": "BatchNorm",
    "UpsamplingNearest2d": "Upsample",
    "UpsamplingBilinear2d": "Upsample",
}


class Inexact(Exception):
    """Why a module has no exact counterpart, and what to do about it."""


def is_module(value: Any) -> bool:
    """Whether it is a `torch.nn.Module`. Nothing is, until the user has imported PyTorch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def _standard_class(module: Any) -> type:
    """The nearest class of PyTorch's own among a module's class and its bases."""
    return next(c for c in type(module).__mro__ if c.__module__.startswith("torch.nn.modules."))


def kind_of(module: Any) -> tuple[str, int | None]:
    """The standard class of a module without its `2d`, and its number of spatial axes."""
    base = _standard_class(module)
    name = _SYNONYMS.get(base.__name__, base.__name__)
    match = re.fullmatch(r"(.+)(\d)d", name)
    return (match[1], int(match[2])) if match else (name, None)


def _overridden(module: Any, base: type) -> list[str]:
    """The methods that are not the standard class's, and the attributes that a class hides."""
    methods = [name for name in dir(base) if inspect.isroutine(getattr(base, name))]
    found = functools.partial(inspect.getattr_static, default=None)
    names = [name for name in methods if found(module, name) is not found(base, name)]
    for name in (*vars(module), *module._parameters, *module._buffers, *module._modules):
        value = found(type(module), name)
        if hasattr(value, "__get__") and value is not found(base, name):
            names.append(name)
    return [name for name in names if name not in _HARMLESS]


def check_standard(module: Any) -> None:
    """Refuse a module whose class or instance changes what PyTorch's own code would do."""
    base = _standard_class(module)
    if hasattr(module, "parametrizations"):
        raise Inexact(
            "its weights are parametrised. Fold them first, with "
            "torch.nn.utils.parametrize.remove_parametrizations"
        )
    if changed := _overridden(module, base):
        raise Inexact(
            f"it defines its own {changed[0]}, which cannot be read. Write it as a fluxlike.Layer "
            "and fill that with load_torch"
        )
    if base.__name__.startswith("Lazy"):
        raise Inexact("it has no weights yet. Run it once first")
    shared = sys.modules["torch.nn.modules.module"]  # it holds the hooks of all modules
    for hooks in "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks":
        if getattr(module, hooks) or getattr(shared, f"_global{hooks}"):
            raise Inexact("it has hooks, which may change its result or gradient. Remove them")
