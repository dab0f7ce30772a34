"""Reductions that respect a mask: means, extremes, and the moments that norms need."""

import functools
import inspect
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.core.arrays import at_least_f32
from fluxlike.core.errors import InputTypeError
from fluxlike.kernels.meshes import is_split

_PARTS = 32
_STARTS: dict[Any, float] = {
    **dict.fromkeys([jnp.max, jnp.amax, np.max, np.amax], -math.inf),
    **dict.fromkeys([jnp.min, jnp.amin, np.min, np.amin], math.inf),
}


def masked(reduction: Callable[..., Any], x: jax.Array, mask: Any, **options: Any) -> jax.Array:
    """`reduction(x, **options)` of the items that a mask keeps, and zero where it keeps none."""
    if isinstance(reduction, functools.partial) and not reduction.args:
        return masked(reduction.func, x, mask, **reduction.keywords | options)
    mask = jnp.broadcast_to(mask, x.shape)
    kept = jnp.where(mask, x, 0)
    if reduction in (jnp.sum, np.sum, sum):
        return kept.sum(**options)
    parameters = inspect.signature(reduction).parameters
    if "where" not in parameters:
        raise InputTypeError(
            "with a mask, the reduction must be jnp.mean, sum, max or min, or take `axis` and "
            "`where` as they do; any other would count the masked items"
        )
    own_axis = getattr(parameters.get("axis"), "default", None)
    if own_axis is inspect.Parameter.empty:
        options.setdefault("axis", None)
    count = mask.sum(options.get("axis", own_axis), keepdims=options.get("keepdims", False))
    if reduction in (jnp.mean, np.mean):
        return (at_least_f32(kept).sum(**options) / jnp.maximum(count, 1)).astype(x.dtype)
    if isinstance(reduction, Hashable) and reduction in _STARTS:
        options.setdefault("initial", _STARTS[reduction])
    result = reduction(kept, where=mask, **options)
    # A reduction of the user's may choose axes that its signature does not show.
    return jnp.where(
        (count > 0).reshape(result.shape) if count.size == result.size else mask.any(), result, 0
    )


def squared(x: jax.Array) -> jax.Array:
    """`abs(x) ** 2`, with a gradient at zero."""
    return jnp.square(x.real) + jnp.square(x.imag) if jnp.iscomplexobj(x) else jnp.square(x)


def average(x: jax.Array, axes: tuple[int, ...], mask: Any = None) -> jax.Array:
    """The mean of what a mask keeps, with the reduced axes kept."""
    if mask is None:
        return x.mean(axes, keepdims=True)
    return masked(jnp.mean, x, mask, axis=axes, keepdims=True)


def plain_moments(
    x: jax.Array, axes: tuple[int, ...], mask: Any = None
) -> tuple[jax.Array, jax.Array]:
    """Mean and biased variance in two passes, with the reduced axes kept."""
    mean = average(x, axes, mask)
    return mean, average(squared(x - mean), axes, mask)


def moments(x: jax.Array, axes: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """Mean and biased variance in one pass, after a look at a small part of the data.

    Sums are taken around that part's mean, so that a large mean does not cancel the variance. The
    mean of one part in `n` lies within `sqrt(n)` deviations of the whole's, whatever the data, so
    no outlier can cost more than five of float32's 24 bits.
    """
    length = x.shape[axes[0]]
    if jax.export.is_symbolic_dim(length) or is_split(x):
        return plain_moments(x, axes)
    part = jax.lax.slice_in_dim(x, 0, math.ceil(length / _PARTS), axis=axes[0])
    pivot = jax.lax.stop_gradient(part).mean(axes, keepdims=True)
    pivot = jnp.where(jnp.isfinite(pivot), pivot, 0)
    offset = x - pivot
    shift, squares = offset.mean(axes, keepdims=True), squared(offset).mean(axes, keepdims=True)
    variance = squares - jnp.where(jnp.isinf(squares), 0, squared(shift))
    # Zero, but NaN in the value and in all of the gradient wherever the plain form's are.
    spoilt = (shift * jax.lax.stop_gradient(shift - shift)).real
    return pivot + shift, jnp.where(variance < 0, 0, variance) + spoilt


def group_moments(x: jax.Array, groups: int) -> tuple[jax.Array, jax.Array]:
    """Those of each sample's groups of channels, repeated for each channel of `(N, *spatial, C)`.

    They are put together from the channels' own, since sums that keep the last axis are faster.
    """

    def over_group(values: jax.Array) -> jax.Array:
        grouped = values.reshape(*values.shape[:-1], groups, values.shape[-1] // groups)
        means = grouped.mean(-1, keepdims=True)
        return jnp.broadcast_to(means, grouped.shape).reshape(values.shape)

    means, variances = moments(x, tuple(range(1, x.ndim - 1)))
    mean = over_group(means)
    return mean, over_group(variances + squared(means - mean))
