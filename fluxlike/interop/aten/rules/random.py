"""Random values, all made from uniform ones."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtri

from fluxlike.interop.aten.rules.table import Uniform, rule
from fluxlike.interop.aten.rules.types import converted, demand, nan_if_failed, widened

_HALF_STEP = 2.0**-24  # uniform values are multiples of twice this


@rule("rand", draws=True)
def rand(uniform: Uniform, size: Sequence[int], dtype: Any) -> jax.Array:
    dtype = dtype or jnp.float32  # a narrow one would round some values up to 1
    return jnp.minimum(uniform(tuple(size)).astype(dtype), 1 - jnp.finfo(dtype).epsneg)


@rule("randn", draws=True)
def randn(uniform: Uniform, size: Sequence[int], dtype: Any) -> jax.Array:
    return ndtri(uniform(tuple(size)) + _HALF_STEP).astype(dtype or jnp.float32)


rule("rand_like", draws=True)(lambda uniform, x, dtype: rand(uniform, x.shape, dtype or x.dtype))
rule("randn_like", draws=True)(lambda uniform, x, dtype: randn(uniform, x.shape, dtype or x.dtype))


@rule("uniform", draws=True)
def between(uniform: Uniform, x: jax.Array, low: float, high: float) -> jax.Array:
    return (low + (high - low) * uniform(x.shape)).astype(x.dtype)


@rule("normal_functional", draws=True)
def normal(uniform: Uniform, x: jax.Array, mean: float, deviation: float) -> jax.Array:
    return (mean + deviation * randn(uniform, x.shape, None)).astype(x.dtype)


@rule("normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor", draws=True)
def normal_around(uniform: Uniform, mean: Any, deviation: Any) -> jax.Array:
    like = jnp.asarray(mean + deviation)
    good = demand(jnp.asarray(deviation) >= 0, "normal needs a deviation of at least 0")
    values = mean + deviation * randn(uniform, like.shape, like.dtype)
    return jax.lax.stop_gradient(nan_if_failed(values, good))


@rule("normal.float_float", draws=True)
def normal_of_size(
    uniform: Uniform, mean: float, deviation: float, size: Sequence[int], dtype: Any
) -> jax.Array:
    return normal(uniform, jnp.zeros(tuple(size), dtype or jnp.float32), mean, deviation)


@rule("exponential", draws=True)
def exponential(uniform: Uniform, x: jax.Array, rate: float) -> jax.Array:
    return (-jnp.log(uniform(x.shape) + _HALF_STEP) / rate).astype(x.dtype)


@rule("randint.low", draws=True)
def integers(uniform: Uniform, low: Any, high: Any, size: Sequence[int], dtype: Any) -> jax.Array:
    """A remainder of a number with 16 more bits than the span, so that its bias is slight."""
    unsigned = jax.dtypes.canonicalize_dtype(jnp.uint64)
    span = converted(high - low, int).astype(unsigned)
    more = max((high - low).bit_length() - 16, 0) if isinstance(high - low, int) else 0
    coarse, fine, *words = (uniform((2 + more, *size)) * 2**16).astype(unsigned)
    offset = (coarse << 16 | fine) % span
    for word in words:  # a bit at a time, which cannot overflow
        offset = (offset << 1 | word & 1) % span
    return (low + offset.astype(int)).astype(dtype or int)


rule("randint", draws=True)(lambda uniform, *arguments: integers(uniform, 0, *arguments))


@rule("randint_like.low_dtype", draws=True)
def integers_like(uniform: Uniform, x: jax.Array, low: Any, high: Any, dtype: Any) -> jax.Array:
    return integers(uniform, low, high, x.shape, dtype or x.dtype)


rule("randint_like", draws=True)(lambda uniform, x, *rest: integers_like(uniform, x, 0, *rest))


@rule("multinomial", draws=True)
def categories(uniform: Uniform, weights: jax.Array, count: int, replace: bool) -> jax.Array:
    """A race: each category arrives after an exponential time, whose rate is its weight."""
    weights = jax.lax.stop_gradient(widened(weights))
    demand(
        (jnp.isfinite(weights) & (weights >= 0)).all(-1) & (weights > 0).any(-1),
        "multinomial needs finite weights of at least 0, with a positive one in each row",
    )
    if replace:
        weights = jnp.repeat(weights[..., None, :], count, -2)
    speeds = weights / -jnp.log(uniform(weights.shape) + _HALF_STEP)
    return (speeds.argmax(-1) if replace else jax.lax.top_k(speeds, count)[1]).astype(int)


@rule("randperm", draws=True)
def permutation(uniform: Uniform, count: int, dtype: Any) -> jax.Array:
    return jnp.lexsort(uniform((2, count))).astype(dtype or int)  # the second row breaks ties


@rule("bernoulli bernoulli.p bernoulli.Tensor", draws=True)
def bernoulli(uniform: Uniform, x: jax.Array, chance: Any = None) -> jax.Array:
    chance, good = x if chance is None else chance, None
    if isinstance(chance, jax.Array):  # PyTorch has checked a number
        good = demand((chance >= 0) & (chance <= 1), "bernoulli needs chances from 0 to 1")
    return nan_if_failed((uniform(x.shape) < chance).astype(x.dtype), good)


@rule("native_dropout", draws=True)
def dropout(uniform: Uniform, x: jax.Array, p: float, train: bool | None = True) -> list[jax.Array]:
    if p == 0 or train is False:
        return [x, jnp.ones(x.shape, bool)]
    kept = uniform(x.shape) < 1 - p
    return [jnp.where(kept, widened(x) / (1 - p or 1), 0).astype(x.dtype), kept]
