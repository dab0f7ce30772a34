"""Norms. Their statistics are taken in at least float32."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fluxlike.core.errors import TooFewValues
from fluxlike.interop.aten.rules.table import rule
from fluxlike.interop.aten.rules.types import widened
from fluxlike.kernels.norm import standardise
from fluxlike.kernels.reduce import plain_moments
from fluxlike.layers.activation_functions import identity

Maybe = jax.Array | None


def _affine(y: jax.Array, weight: Maybe, bias: Maybe, dtype: Any) -> jax.Array:
    y = y if weight is None else y * widened(weight)
    return (y if bias is None else y + widened(bias)).astype(dtype)


@rule("_native_batch_norm_legit_no_training", "image")
def fixed_batch_norm(
    x: jax.Array,
    weight: Maybe,
    bias: Maybe,
    mean: jax.Array,
    variance: jax.Array,
    momentum: float,
    eps: float,
) -> list[jax.Array]:
    mean, variance = lax.stop_gradient((mean, variance))
    return [
        _affine((widened(x) - mean) * lax.rsqrt(widened(variance) + eps), weight, bias, x.dtype)
    ]


def _by_batch(x: jax.Array, weight: Maybe, bias: Maybe, eps: float) -> list[jax.Array]:
    """The output, the mean and the biased variance."""
    if math.prod(x.shape[:-1]) == 1:
        raise TooFewValues(
            "a norm needs more than one value a channel to take a variance. Use larger batches"
        )
    weight = jnp.ones(x.shape[-1]) if weight is None else weight
    bias = jnp.zeros(x.shape[-1]) if bias is None else bias
    axes = tuple(range(x.ndim - 1))
    scales = (jnp.expand_dims(widened(a), axes) for a in (weight, bias))
    y, mean, variance = standardise(x, *scales, axes, eps, identity)
    return [y, mean.ravel(), variance.ravel()]


@rule("_native_batch_norm_legit.no_stats", "image")
def batch_norm(
    x: jax.Array, weight: Maybe, bias: Maybe, training: bool, momentum: float, eps: float
) -> list[jax.Array]:
    y, mean, variance = _by_batch(x, weight, bias, eps)
    return [y, mean, lax.rsqrt(variance + eps)]


@rule("_native_batch_norm_legit_functional", "image")
def tracking_batch_norm(
    x: jax.Array,
    weight: Maybe,
    bias: Maybe,
    old_mean: jax.Array,
    old_variance: jax.Array,
    training: bool,
    momentum: float,
    eps: float,
) -> list[jax.Array]:
    """The output, the batch's mean and inverse deviation, and the new running statistics."""
    if not training:
        (y,) = fixed_batch_norm(x, weight, bias, old_mean, old_variance, momentum, eps)
        return [y, jnp.zeros(0), jnp.zeros(0), old_mean, old_variance]
    y, mean, variance = _by_batch(x, weight, bias, eps)
    count = math.prod(x.shape[:-1])
    pairs = (old_mean, mean), (old_variance, variance * (count / (count - 1)))
    running = [((1 - momentum) * old + momentum * new).astype(old.dtype) for old, new in pairs]
    return [y, mean, lax.rsqrt(variance + eps), *running]


def _standardised(x: jax.Array, axes: Sequence[int], eps: float) -> list[jax.Array]:
    """The standardised values, the mean and the inverse deviation."""
    mean, variance = plain_moments(widened(x), tuple(axes))
    inverse = lax.rsqrt(variance + eps)
    return [(widened(x) - mean) * inverse, mean, inverse]


@rule("native_layer_norm")
def layer_norm(
    x: jax.Array, shape: Sequence[int], weight: Maybe, bias: Maybe, eps: float
) -> list[jax.Array]:
    y, *statistics = _standardised(x, range(x.ndim - len(shape), x.ndim), eps)
    return [_affine(y, weight, bias, x.dtype), *statistics]


@rule("native_group_norm", "image")
def group_norm(
    x: jax.Array,
    weight: Maybe,
    bias: Maybe,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> list[jax.Array]:
    grouped = x.reshape(batch, area, groups, channels // groups)
    y, *statistics = _standardised(grouped, (1, 3), eps)
    y = _affine(y.reshape(x.shape), weight, bias, x.dtype)
    return [y, *(s.reshape(batch, groups) for s in statistics)]
