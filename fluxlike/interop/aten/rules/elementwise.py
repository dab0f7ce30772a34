"""Functions of each value. At a kink, the gradient is the one that PyTorch picks."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy import special

from fluxlike.interop.aten.rules.table import rule
from fluxlike.interop.aten.rules.types import (
    common_type,
    converted,
    demand,
    inexact,
    no_gradient_at,
    saturated,
    widened,
)
from fluxlike.layers.activation_functions import gelu, gelu_erf


def _pointwise(names: str, operands: int = 1, *, fraction: bool = False) -> Callable[..., Any]:
    """Enter a rule whose first `operands` arguments come in one type, of at least 32 bits.

    With `fraction`, that type is never an integer's.
    """

    def enter(function: Callable[..., Any]) -> Callable[..., Any]:
        def promoting(*arguments: Any) -> jax.Array:
            dtype = common_type(*arguments[:operands])
            dtype = inexact(dtype) if fraction else dtype
            is_float = jnp.issubdtype(dtype, jnp.floating)
            wide = jnp.promote_types(dtype, jnp.float32) if is_float else dtype
            arrays = [None if x is None else converted(x, wide) for x in arguments[:operands]]
            y = function(*arrays, *arguments[operands:])
            return y.astype(dtype) if y.dtype == wide else y

        rule(names, "pointwise")(promoting)
        return function

    return enter


def _dividing(function: Callable[..., jax.Array], x: jax.Array, y: jax.Array) -> jax.Array:
    """A quotient or a remainder, which integers do not have for a divisor of zero."""
    if jnp.issubdtype(y.dtype, jnp.integer):
        x, y = jnp.broadcast_arrays(x, y)
        demand(y != 0, "an integer is divided by zero. Clamp the divisor, or divide floats")
    return function(x, y)


_function: Any
for _name in """acos acosh asin asinh atan atanh cos cosh exp exp2 expm1 log log10 log1p log2
        reciprocal sin sinh sqrt tan tanh""".split():
    _pointwise(_name, fraction=True)(getattr(jnp, _name))
for _name, _function in {
    "erf": lax.erf,
    "erfc": lax.erfc,
    "erfinv": lax.erf_inv,
    "lgamma": lax.lgamma,
    "rsqrt": lax.rsqrt,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "mish": jax.nn.mish,
    "log_sigmoid": jax.nn.log_sigmoid,
    "special_ndtri": special.ndtri,
    "special_log_ndtr": special.log_ndtr,
    "sinc": jnp.sinc,
}.items():
    _pointwise(_name, fraction=True)(_function)
for _name in "ceil floor round trunc isinf isnan signbit logical_not bitwise_not".split():
    _pointwise(_name)(getattr(jnp, _name))
for _name in "logical_and logical_or logical_xor maximum minimum gcd lcm".split():
    _pointwise(_name, 2)(getattr(jnp, _name))
for _name in "hypot logaddexp".split():
    _pointwise(_name, 2, fraction=True)(getattr(jnp, _name))
for _name, _function in {
    "mul": jnp.multiply,
    "fmod": functools.partial(_dividing, jnp.fmod),
    "remainder": functools.partial(_dividing, jnp.remainder),
    "bitwise_and": jnp.bitwise_and,
    "bitwise_or": jnp.bitwise_or,
    "bitwise_xor": jnp.bitwise_xor,
}.items():
    _pointwise(f"{_name}.Tensor {_name}.Scalar", 2)(_function)
_pointwise("remainder.Scalar_Tensor", 2)(functools.partial(_dividing, jnp.remainder))
for _name in "bitwise_and bitwise_or bitwise_xor".split():
    _pointwise(f"{_name}.Scalar_Tensor", 2)(getattr(jnp, _name))
for _side, _function in {"left": jnp.left_shift, "right": jnp.right_shift}.items():
    _name, _operator = f"bitwise_{_side}_shift", f"__{_side[0]}shift__"
    _pointwise(f"{_name}.Tensor {_name}.Tensor_Scalar {_name}.Scalar_Tensor", 2)(_function)
    _pointwise(f"{_operator}.Tensor {_operator}.Scalar", 2)(_function)


def _compare(function: Callable[..., jax.Array], x: Any, y: Any) -> jax.Array:
    """A number is rounded to the tensor's type first, so that a bfloat16 0.1 equals 0.1."""
    dtype = common_type(x, y)
    return function(converted(x, dtype), converted(y, dtype))


for _name in "eq ne lt le gt ge".split():
    _function = functools.partial(_compare, getattr(operator, _name))
    rule(f"{_name}.Tensor {_name}.Scalar", "pointwise")(_function)

rule("alias clone lift_fresh_copy", "pointwise")(lambda x: x)
rule("detach", "pointwise")(lax.stop_gradient)
rule("neg", "pointwise")(jnp.negative)
rule("relu", "pointwise")(lambda x: jax.nn.relu(x))
rule("_conj _conj_physical conj_physical", "pointwise")(jnp.conj)
rule("_to_copy", "pointwise")(lambda x, dtype: converted(x, dtype or x.dtype))
_pointwise("complex", 2)(lambda real, imag: lax.complex(*jnp.broadcast_arrays(real, imag)))
_pointwise("ldexp.Tensor", 2, fraction=True)(lambda x, exponent: x * 2**exponent)
_pointwise("polar", 2)(lambda size, angle: size * jnp.exp(1j * angle))


@_pointwise("add.Tensor add.Scalar", 2)
def add(x: jax.Array, y: jax.Array, alpha: Any) -> jax.Array:
    return x + (y if alpha == 1 else converted(alpha, y.dtype) * y)


@_pointwise("sub.Tensor sub.Scalar", 2)
def subtract(x: jax.Array, y: jax.Array, alpha: Any) -> jax.Array:
    return x - (y if alpha == 1 else converted(alpha, y.dtype) * y)


@_pointwise("div.Tensor div.Scalar", 2, fraction=True)
def divide(x: jax.Array, y: jax.Array) -> jax.Array:
    """XLA multiplies by a reciprocal, so 41 / 41 is just below 1. Here whole results are exact."""
    quotient = x / y
    if jnp.iscomplexobj(quotient):
        return quotient
    whole = jnp.round(quotient)
    is_whole = (whole * y == x) & jnp.isfinite(x) & (whole != 0)
    return quotient + lax.stop_gradient(jnp.where(is_whole, whole - quotient, -0.0))


@_pointwise("div.Tensor_mode div.Scalar_mode", 2)
def divide_and_round(x: jax.Array, y: jax.Array, mode: str | None) -> jax.Array:
    if mode is None:
        return divide(x, y)
    if jnp.issubdtype(x.dtype, jnp.integer):
        return _dividing(jnp.floor_divide if mode == "floor" else lax.div, x, y)
    if mode == "trunc":
        return jnp.trunc(lax.stop_gradient(divide(x, y)))
    return lax.stop_gradient(jnp.where(y == 0, x / y, x // y))


@_pointwise("abs")
def absolute(x: jax.Array) -> jax.Array:
    return jnp.where(x == 0, 0, jnp.abs(x))


@_pointwise("sign")
def sign(x: jax.Array) -> jax.Array:
    return x if x.dtype == bool else (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


@_pointwise("copysign.Tensor copysign.Scalar", 2, fraction=True)
def with_sign(x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.copysign(no_gradient_at(x == 0, x), lax.stop_gradient(y))


@_pointwise("fmax", 2)
def larger_number(x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.where((x >= y) | jnp.isnan(y), x, y)


@_pointwise("fmin", 2)
def smaller_number(x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.where((x <= y) | jnp.isnan(y), x, y)


@_pointwise("atan2", 2, fraction=True)
def arctangent(y: jax.Array, x: jax.Array) -> jax.Array:
    is_origin = (x == 0) & (y == 0)
    return jnp.arctan2(no_gradient_at(is_origin, y), no_gradient_at(is_origin, x))


@_pointwise("angle", fraction=True)
def angle(x: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(x):
        return arctangent(x.imag, x.real)
    return lax.stop_gradient(jnp.where(jnp.isnan(x), x, jnp.pi * (x < 0)))


@_pointwise("digamma", fraction=True)
def digamma(x: jax.Array) -> jax.Array:
    """Reflected here, since XLA's gradient is wrong for negative values."""
    is_negative = x < 0
    part = jnp.where(is_negative, x - jnp.round(x), 0.5)
    turn = jnp.where(part == 0, jnp.nan, jnp.pi / jnp.tan(jnp.pi * part))
    y = lax.digamma(jnp.where(is_negative, 1 - x, x)) - jnp.where(is_negative, turn, 0)
    return jnp.where(x == 0, -1 / lax.stop_gradient(x), y)


def _times_logarithm(log: Callable[..., jax.Array], x: jax.Array, y: jax.Array) -> jax.Array:
    """Zero where `x` is, whatever the logarithm."""
    is_void = (x == 0) & ~jnp.isnan(y) & ~jnp.isfinite(log(y))
    return x * log(jnp.where(is_void, 1, y)) * ~is_void


_pointwise("xlogy.Tensor", 2, fraction=True)(functools.partial(_times_logarithm, jnp.log))
_pointwise("special_xlog1py", 2, fraction=True)(functools.partial(_times_logarithm, jnp.log1p))


@_pointwise("round.decimals")
def round_decimals(x: jax.Array, decimals: int) -> jax.Array:
    return jnp.round(x, decimals)


@_pointwise("pow.Scalar pow.Tensor_Tensor", 2)
def power(x: jax.Array, y: jax.Array) -> jax.Array:
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return jnp.power(no_gradient_at(y == 0, x), y)
    # A negative power of an integer is 0, except of 1 and -1.
    is_zero = ((y < 0) & (jnp.abs(x) != 1)) | ((y > 0) & (x == 0))
    return jnp.where(is_zero, 0, jnp.power(x, jnp.abs(y)))


@rule("pow.Tensor_Scalar", "pointwise")
def power_of_tensor(x: jax.Array, exponent: Any) -> jax.Array:
    dtype = common_type(x, exponent)
    wide = widened(x.astype(dtype))
    is_small = isinstance(exponent, float) and exponent.is_integer() and abs(exponent) < 64
    if isinstance(exponent, int) or is_small:
        return (wide ** int(exponent)).astype(dtype)
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        return (jnp.sqrt(wide) if exponent > 0 else lax.rsqrt(wide)).astype(dtype)
    return jnp.power(wide, converted(exponent, wide.dtype)).astype(dtype)


@_pointwise("clamp clamp.Tensor", 3)
def clamp(x: jax.Array, low: jax.Array | None, high: jax.Array | None) -> jax.Array:
    if low is not None and high is not None:
        low = no_gradient_at(low == high, low)
    if low is not None:
        x = jnp.where((x < low) | jnp.isnan(low), low, x)
    if high is not None:
        x = jnp.where((x > high) | jnp.isnan(high), high, x)
    return x


@rule("where.self", "pointwise")
def where(condition: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    dtype = common_type(x, y)
    return jnp.where(condition, saturated(x, dtype), saturated(y, dtype))


@_pointwise("hardtanh")
def hardtanh(x: jax.Array, low: float, high: float) -> jax.Array:
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x)).astype(x.dtype)


@_pointwise("hardsigmoid")
def hardsigmoid(x: jax.Array) -> jax.Array:
    return hardtanh(x + 3, 0, 6) / 6


@_pointwise("hardswish")
def hardswish(x: jax.Array) -> jax.Array:
    return x * hardsigmoid(x)


@_pointwise("leaky_relu")
def leaky_relu(x: jax.Array, slope: float) -> jax.Array:
    return jnp.where(x > 0, x, x * slope)


@_pointwise("elu")
def elu(x: jax.Array, alpha: float, scale: float, input_scale: float) -> jax.Array:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) * input_scale))


@_pointwise("celu")
def celu(x: jax.Array, alpha: float) -> jax.Array:
    return elu(x, alpha, 1, 1 / alpha)


@_pointwise("softplus")
def softplus(x: jax.Array, beta: float, threshold: float) -> jax.Array:
    return jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta)


@rule("gelu", "pointwise")
def gaussian_linear_unit(x: jax.Array, approximate: str) -> jax.Array:
    return gelu(x) if approximate == "tanh" else gelu_erf(x)
