"""Standardising by a batch's own statistics, then a scale, a shift and an activation.

`weight` and `bias` have as many axes as `x`, with size 1 on those that the statistics are over.
"""

import functools
from collections.abc import Callable

import jax

from fluxlike.core.arrays import at_least_f32
from fluxlike.kernels.reduce import moments, plain_moments

Result = tuple[jax.Array, jax.Array, jax.Array]


def plain(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array,
    axes: tuple[int, ...],
    eps: float,
    activation: Callable,
) -> Result:
    """The output in `x`'s type, and the mean and variance, as constants."""
    wide = at_least_f32(x)
    mean, variance = plain_moments(wide, axes)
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
        slope = inverse * (d_weight - gain * inverse * (dx * centred).mean(axes, keepdims=True))
        shift = d_bias - gain * dx.mean(axes, keepdims=True)
        dy = (dx * gain + centred * slope + shift).astype(x.dtype)
        return jax.jvp(activation, (_affine(x, mean, gain, bias),), (dy,))[1]

    constants = jax.lax.stop_gradient((mean, variance))
    y = activation(_affine(x, mean, gain, bias))
    return (y, *constants), (tangent(*tangents), *map(jax.numpy.zeros_like, constants))


standardise = jax.jit(_standardise, static_argnums=(3, 4, 5))
