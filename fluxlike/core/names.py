"""The functions and classes that a printout, a pickle or a checkpoint may refer to by name.

Checkpoints store these names, so an entry is never renamed or removed.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

_F = TypeVar("_F", bound=Callable[..., Any])

_JNP = """abs add concatenate cos divide exp hstack log log1p logaddexp max maximum mean min minimum
    multiply negative prod ravel sin sqrt square squeeze stack subtract sum tanh""".split()
_NN = """celu elu gelu glu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid log_softmax
    logsumexp mish relu relu6 selu sigmoid silu soft_sign softmax softplus""".split()

KNOWN: dict[str, Any] = {
    **{f"jnp.{name}": getattr(jnp, name) for name in _JNP},
    **{f"jax.nn.{name}": getattr(jax.nn, name) for name in _NN},
}
# Names that `jax.named_scope` gives to parts of a traced program: all that takes a batch's
# statistics, standardises by them or keeps them; and what a failed check turns to NaN.
BATCH_STATISTICS = "fluxlike_batch_statistics"
VALUE_CHECK = "fluxlike_value_check"
_NAMES = {id(value): name for name, value in KNOWN.items()}


def named(value: _F) -> _F:
    """Enter a function or class of this package under its own name."""
    KNOWN[value.__name__] = value
    _NAMES[id(value)] = value.__name__
    return value


def name_of(value: object) -> str | None:
    """The name under which `value` is known, if it is."""
    return _NAMES.get(id(value))


def code(value: Any) -> str:
    """A setting, written as it would be in a program."""
    if name := name_of(value):
        return name
    if value is ...:
        return "..."
    if isinstance(value, functools.partial):
        keywords = [f"{key}={code(item)}" for key, item in value.keywords.items()]
        return f"partial({', '.join([code(value.func), *map(code, value.args), *keywords])})"
    if isinstance(value, tuple | list):
        items = ", ".join(map(code, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, np.generic):
        return repr(value.item())
    if isinstance(value, str | int | float | complex | None):
        return repr(value)
    if hasattr(value, "__name__"):
        return str(value.__name__)
    return f"{type(value).__name__}(...)"
