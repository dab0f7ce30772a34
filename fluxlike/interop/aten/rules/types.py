"""PyTorch's conventions for types and axes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.core.arrays import is_half, is_inexact
from fluxlike.core.errors import BadValue
from fluxlike.inputs import value_checks

HUGE = 2**62  # PyTorch writes "no limit" as an integer of at least this size
_NUMBERS = {bool: jnp.bool_, float: jnp.float32, complex: jnp.complex64}


def _kind(dtype: Any) -> int:
    kinds = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
    return next(index for index, kind in enumerate(kinds) if jnp.issubdtype(dtype, kind))


def common_type(*operands: Any) -> Any:
    """The type of a result. Numbers and 0-d tensors count only if they are of a higher kind."""
    tensors = [x for x in operands if isinstance(x, jax.Array)]
    numbers = [x for x in operands if not isinstance(x, jax.Array | None)]
    groups = (
        [x.dtype for x in tensors if x.ndim],
        [x.dtype for x in tensors if not x.ndim],
        [_NUMBERS.get(type(x), jnp.int64) for x in numbers],
    )
    types = [functools.reduce(jnp.promote_types, group) for group in groups if group]
    dtype = max(types, key=_kind)
    if jnp.issubdtype(dtype, jnp.complexfloating):  # a real tensor keeps its precision
        first = next(each for each in types if jnp.issubdtype(each, jnp.inexact))
        dtype = jnp.promote_types(first, jnp.complex64)
    return jax.dtypes.canonicalize_dtype(dtype)


def converted(x: Any, dtype: Any) -> jax.Array:
    """A tensor or a number in a type. Integers wrap around, and floats overflow to infinity."""
    if isinstance(x, int) and not jnp.iinfo(jnp.int32).min <= x <= jnp.iinfo(jnp.int32).max:
        x = _large_integer(x, dtype)
    x = jnp.asarray(x)
    if (
        jnp.iscomplexobj(x)
        and dtype != jnp.bool_
        and not jnp.issubdtype(dtype, jnp.complexfloating)
    ):
        x = x.real
    with np.errstate(over="ignore"):  # NumPy converts the constants of a trace
        return x.astype(dtype)


def saturated(x: Any, dtype: Any) -> jax.Array:
    """`converted`, except that a mask's -1e9 stays finite in a model cast to half precision."""
    if dtype not in (jnp.float16, jnp.bfloat16) or getattr(x, "dtype", None) == dtype:
        return converted(x, dtype)
    x, most = converted(x, jnp.float32), float(jnp.finfo(dtype).max)
    return jnp.where(jnp.isfinite(x) & (abs(x) > most), jnp.sign(x) * most, x).astype(dtype)


def _large_integer(value: int, dtype: Any) -> int | float:
    if not jnp.issubdtype(dtype, jnp.integer):
        return float(value)
    if jax.dtypes.canonicalize_dtype(jnp.int64) == jnp.int64:
        return value
    if abs(value) < HUGE:
        raise BadValue(
            f"{value} does not fit in 32 bits, which is JAX's size for integers. "
            'Call jax.config.update("jax_enable_x64", True) first'
        )
    return jnp.iinfo(jnp.int32).max if value > 0 else jnp.iinfo(jnp.int32).min


def demand(good: jax.Array, message: str) -> jax.Array | None:
    """Check a condition on values, where PyTorch raises. The answer is for `nan_if_failed`."""
    return value_checks.require(lambda x: x, good, lambda *_: message)


def nan_if_failed(result: jax.Array, *answers: jax.Array | None) -> jax.Array:
    """A result that is NaN if a check failed where it could not raise, as under `jit`."""
    if not is_inexact(result):
        return result
    return functools.reduce(value_checks.nan_unless, answers, result)


def no_gradient_at(where: jax.Array, x: jax.Array) -> jax.Array:
    """`x`, which gets a gradient of zero at some places, even if NaN comes back to them."""
    return jnp.where(where, jax.lax.stop_gradient(x), x)


def gradient_only(x: jax.Array) -> jax.Array:
    """Zeros that have the gradient of `x`."""
    return jnp.where(jnp.isfinite(x), x - jax.lax.stop_gradient(x), 0)


def inexact(dtype: Any) -> Any:
    """The type of a result that is a fraction."""
    return dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.dtype(jnp.float32)


def widened(x: Any) -> Any:
    """Half-precision values in float32, in which PyTorch does its arithmetic on them."""
    return x.astype(jnp.float32) if is_half(x) else x


def factors(*arrays: jax.Array) -> list[jax.Array]:
    """The operands of a product in one type, which is a half-precision one if any has that."""
    dtype = next((x.dtype for x in arrays if is_half(x)), common_type(*arrays))
    return [x.astype(dtype) for x in arrays]


def axes_of(x: jax.Array, dim: int | Sequence[int] | None) -> tuple[int, ...]:
    """The axes that `dim` names. None, or an empty list, names all."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return tuple(axis % x.ndim for axis in dims) if x.ndim else ()


def also_for_scalars(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let a rule that works along an axis take a 0-d tensor, as one of length 1."""

    @functools.wraps(function)
    def general(x: jax.Array, *arguments: Any) -> Any:
        if x.ndim:
            return function(x, *arguments)
        return jax.tree.map(lambda y: y.reshape(()), function(x[None], *arguments))

    return general


def along(axis: int, ndim: int, values: jax.Array) -> jax.Array:
    """Values that broadcast against `ndim` axes, with their own starting at `axis`."""
    return values.reshape((1,) * axis + values.shape + (1,) * (ndim - axis - values.ndim))
