"""Standardising by a batch's own statistics, then a scale, a shift and an activation.

`weight` and `bias` have as many axes as `x`, with size 1 on those that the statistics are over.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fluxlike.core.arrays import at_least_f32
from fluxlike.core.names import BATCH_STATISTICS, name_of
from fluxlike.kernels.reduce import moments, plain_moments

Result = tuple[jax.Array, jax.Array, jax.Array]


def plain(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array,
    axes: tuple[int, ...],
    eps: float,
    activation: Callable,
    mask: Any = None,
) -> Result:
    """The output in `x`'s type, and the mean and variance, as constants."""
    wide = at_least_f32(x)
    mean, variance = plain_moments(wide, axes, mask)
    y = (wide - mean) * jax.lax.rsqrt(variance + eps) * weight + bias
    return activation(y.astype(x.dtype)), *jax.lax.stop_gradient((mean, variance))


def _affine(x: jax.Array, mean: jax.Array, gain: jax.Array, bias: jax.Array) -> jax.Array:
    return ((at_least_f32(x) - mean) * gain + bias).astype(x.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3, 4, 5))
def _standardise(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array,
    axes: tuple[int, ...],
    eps: float,
    activation: Callable,
) -> Result:
    """`plain`, in two passes over `x` and two more for its gradient, with only `x` kept between."""
    mean, variance = moments(at_least_f32(x), axes)
    return (
        activation(_affine(x, mean, weight * jax.lax.rsqrt(variance + eps), bias)),
        mean,
        variance,
    )


@_standardise.defjvp
def _jvp(
    axes: tuple[int, ...], eps: float, activation: Callable, primals: tuple, tangents: tuple
) -> tuple:
    x, weight, bias = primals
    mean, variance = moments(at_least_f32(x), axes)
    inverse = jax.lax.rsqrt(variance + eps)
    gain = weight * inverse

    @jax.checkpoint
    def tangent(dx: jax.Array, d_weight: jax.Array, d_bias: jax.Array) -> jax.Array:
        # Grouped so that its transpose has two sums, which are the parameters' gradients too.
        centred, dx = at_least_f32(x) - mean, at_least_f32(dx)
        d_mean = dx.mean(axes, keepdims=True)
        # `centred` sums to zero, and that zero spreads NaN as it does in the plain form.
        d_spread = (dx * centred).mean(axes, keepdims=True) - 0 * d_mean
        slope = inverse * (d_weight - gain * inverse * d_spread)
        shift = d_bias - gain * d_mean
        dy = (dx * gain + centred * slope + shift).astype(x.dtype)
        return jax.jvp(activation, (_affine(x, mean, gain, bias),), (dy,))[1]

    constants = jax.lax.stop_gradient((mean, variance))
    y = activation(_affine(x, mean, gain, bias))
    return (y, *constants), (tangent(*tangents), *map(jnp.zeros_like, constants))


_tuned = jax.jit(_standardise, static_argnums=(3, 4, 5))


def _unchanged(x: jax.Array) -> jax.Array:
    return x


def statistics_scope(axes: tuple[int, ...]) -> contextlib.AbstractContextManager:
    """The scope that marks, in a trace, statistics that are taken over the batch."""
    return jax.named_scope(BATCH_STATISTICS) if 0 in axes else contextlib.nullcontext()


def _fastest(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array,
    axes: tuple[int, ...],
    eps: float,
    activation: Callable,
    mask: Any = None,
) -> Result:
    """`plain`, in the fastest form that applies."""
    # A user's activation may hold arrays or layers, so only one of ours goes into the kernel.
    inner, outer = (activation, _unchanged) if name_of(activation) else (_unchanged, activation)
    with statistics_scope(axes):
        if mask is None and not jnp.iscomplexobj(x):
            y, mean, variance = _tuned(x, weight, bias, axes, eps, inner)
        else:
            y, mean, variance = plain(x, weight, bias, axes, eps, inner, mask)
    return outer(y), mean, variance


standardise: Callable[..., Result] = _fastest
