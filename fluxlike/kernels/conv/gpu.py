"""Convolution on the GPU, in forms that XLA hands to the right kernel of cuDNN's.

cuDNN has one each for the value, the input's gradient and the weight's. XLA finds the last two by
their pattern, and what it misses runs as the first, on inserted zeros or with a whole image for a
kernel, up to hundreds of times slower.
"""

import functools
import math
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from fluxlike.kernels.conv.forms import (
    MOST_TAPS,
    Geometry,
    by_folding,
    by_lattices,
    by_patches,
    by_tiles,
    is_tiling,
    plain,
    spread_out,
)
from fluxlike.kernels.reverse_only import with_all_derivatives

_MOST_PATCH_VALUES = 1 << 28


def correlate(x: jax.Array, weight: jax.Array, geometry: Geometry) -> jax.Array:
    count, channels = math.prod(weight.shape[:-2]), x.shape[-1]
    stride, _, dilation, groups, spread = geometry
    if spread:
        if groups == 1 == max(dilation + stride) < max(spread):
            return _transposed(x, weight, geometry)
        # With groups, XLA would give cuDNN a wrong gradient problem.
        x, geometry = spread_out(x, geometry)
    if channels <= 4 and is_tiling(weight.shape[:-2], geometry):
        return by_tiles(x, weight, geometry)
    if groups == 1 and count <= MOST_TAPS:
        if channels == 1 and x.size * count <= _MOST_PATCH_VALUES:
            return by_patches(x, weight, geometry)
        if channels <= 4 and min(stride) > 1 and max(dilation) == 1:
            return by_folding(x, weight, geometry)
    if max(stride) > 1:
        return _with_tangents((_with_fixed_weight, plain), geometry, x, weight)
    if max(dilation) == 1:
        return plain(x, weight, geometry)
    if groups == 1 and x.ndim > 3:  # the one dilated kind whose value cuDNN computes quickly
        return _with_tangents((plain, by_lattices), geometry, x, weight)
    return by_lattices(x, weight, geometry)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _with_tangents(
    forms: tuple[Callable, Callable], geometry: Geometry, x: jax.Array, weight: jax.Array
) -> jax.Array:
    """`plain`, with the derivative of one form for the input and of another for the weight."""
    return plain(x, weight, geometry)


def _tangent(forms: tuple, geometry: Geometry, primals: tuple, tangents: tuple) -> tuple:
    (x, weight), (dx, d_weight) = primals, tangents
    terms = [
        form(*pair, geometry)
        for form, pair in zip(forms, [(dx, weight), (x, d_weight)], strict=True)
        if not any(isinstance(array, SymbolicZero) for array in pair)
    ]
    return _with_tangents(forms, geometry, x, weight), functools.reduce(operator.add, terms)


_with_tangents.defjvp(_tangent, symbolic_zeros=True)


def _with_fixed_weight(x: jax.Array, weight: jax.Array, geometry: Geometry) -> jax.Array:
    """XLA knows an input's gradient by its flip of the weight, which `Conv`'s own would cancel."""
    return plain(x, lax.optimization_barrier(weight), geometry)


def _transposed(x: jax.Array, weight: jax.Array, geometry: Geometry) -> jax.Array:
    """As the input's gradient of a strided convolution, in which `x` and `dy` change roles."""
    kernel, spatial = weight.shape[:-2], range(x.ndim - 2)
    edges = zip(kernel, geometry.pad, strict=True)
    pad = tuple((k - 1 - low, k - 1 - high) for k, (low, high) in edges)
    strided = Geometry(geometry.spread or (), pad, geometry.dilation)

    def forward(inputs: list, _: list) -> jax.Array:
        flipped = lax.optimization_barrier(jnp.flip(inputs[1], spatial))
        return plain(inputs[0], jnp.flip(flipped, spatial), geometry)

    def backward(inputs: list, dy: jax.Array) -> tuple:
        def input_gradient(weight: jax.Array) -> jax.Array:
            return plain(dy, jnp.flip(weight, spatial).swapaxes(-1, -2), strided)

        dx, pullback = jax.vjp(input_gradient, inputs[1])
        return [dx, *pullback(inputs[0])], []

    tuned = jax.custom_vjp(forward)
    tuned.defvjp(lambda inputs, _: (forward(inputs, []), inputs), backward)
    return with_all_derivatives(tuned, forward)([x, weight], [])
