"""Reductions that respect a mask: means, extremes, and the moments that norms need."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Axes = int | tuple[int, ...] | None


def masked(reduction: Callable[..., Any], x: jax.Array, axis: Axes, mask: Any) -> jax.Array:
    """Reduce the items that a mask keeps. Where it keeps none, the result is zero."""
    mask = jnp.broadcast_to(mask, x.shape)
    count, kept = mask.sum(axis), jnp.where(mask, x, 0)
    if reduction in (jnp.sum, np.sum, sum):
        return kept.sum(axis)
    if reduction in (jnp.mean, np.mean):
        wide = jnp.promote_types(x.dtype, jnp.float32)
        return (kept.sum(axis, wide) / jnp.maximum(count, 1)).astype(x.dtype)
    if reduction in (jnp.max, jnp.min):
        result = reduction(
            x, axis, where=mask, initial=-jnp.inf if reduction is jnp.max else jnp.inf
        )
    elif "where" in inspect.signature(reduction).parameters:
        result = reduction(kept, axis=axis, where=mask)
    else:
        raise TypeError(
            "with a mask, the reduction must be jnp.mean, sum, max or min, or take `axis` and "
            "`where` as they do; any other would count the masked items"
        )
    return jnp.where(count > 0, result, 0)


def plain_moments(
    x: jax.Array, axes: tuple[int, ...], mask: Any = None
) -> tuple[jax.Array, jax.Array]:
    """Mean and biased variance in two passes, with the reduced axes kept."""

    def mean(values: jax.Array) -> jax.Array:
        if mask is None:
            return values.mean(axes, keepdims=True)
        return jnp.expand_dims(masked(jnp.mean, values, axes, mask), axes)

    centre = mean(x)
    return centre, mean(jnp.square(x - centre))


def moments(x: jax.Array, axes: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """Mean and biased variance in one pass.

    Sums are taken around a value from the data, so that a large mean does not cancel the variance.
    The value comes from the middle, since an image's padded corner is not typical of it.
    """
    middle = [
        slice(n // 2, n // 2 + 1) if a in axes else slice(None) for a, n in enumerate(x.shape)
    ]
    pivot = jax.lax.stop_gradient(x[tuple(middle)])
    offset = x - pivot
    shift = offset.mean(axes, keepdims=True)
    variance = jnp.square(offset).mean(axes, keepdims=True) - jnp.square(shift)
    return pivot + shift, jnp.where(variance < 0, 0, variance)
