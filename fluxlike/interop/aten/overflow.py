"""PyTorch's integers have 64 bits and JAX's 32, so a hash that fits there would wrap here."""

from typing import Any

import jax
import jax.numpy as jnp

from fluxlike.inputs import value_checks
from fluxlike.interop.aten.rules.table import Uniform, apply, as_tensor

_GROWING = {"add", "sub", "mul", "pow", "sum", "cumsum", "prod", "cumprod", "_to_copy"}
_SHIFTS = {"__lshift__", "bitwise_left_shift"}
_ROUNDING = 2.0**16  # far more than float32 loses of an int32, and far less than a wrap


def _as_real(argument: Any) -> Any:
    if isinstance(argument, jax.Array):
        return argument.real.astype(jnp.float32)
    return jnp.dtype(jnp.float32) if isinstance(argument, jnp.dtype) else argument


def _complaint(value: Any, _: Any) -> str:
    return (
        "an integer overflows: JAX's have 32 bits, where PyTorch's have 64. "
        'Call jax.config.update("jax_enable_x64", True) first'
    )


def check_overflow(name: str, arguments: list, result: Any, uniform: Uniform) -> None:
    """Require that an operator's int32 result is what it gives for floats."""
    family = name.partition(".")[0]
    if family not in _GROWING | _SHIFTS or jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        return
    if getattr(result, "array", result).dtype != jnp.int32:
        return
    reals = [_as_real(as_tensor(x)) for x in arguments]
    exact = reals[0] * 2.0 ** reals[1] if family in _SHIFTS else apply(name, reals, uniform)
    error = jnp.where(jnp.isfinite(exact), exact - as_tensor(result), 0)
    value_checks.require(lambda x: abs(x) < _ROUNDING, error, _complaint)
