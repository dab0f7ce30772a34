"""Pooling of `(N, *spatial, C)` inputs."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fluxlike.core.arrays import at_least_f32, is_fixed
from fluxlike.kernels.meshes import is_split, on_any_mesh
from fluxlike.kernels.reduce import masked
from fluxlike.kernels.reverse_only import with_all_derivatives
from fluxlike.kernels.windows import Window, spread
from fluxlike.runtime import target

_MOST_TAPS, _MOST_AT_ONCE = 32, 9  # along one axis, and in a window that is not taken by axes


def _reduce(x: jax.Array, start: float, op: Any, window: Window) -> jax.Array:
    pad = ((0, 0), *window.pad, (0, 0))
    return lax.reduce_window(x, start, op, (1, *window.size, 1), (1, *window.stride, 1), pad)


def _ranks(x: jax.Array) -> jax.Array:
    """Numbers in the order of `x`'s, with NaN the largest."""
    x = lax.stop_gradient(x)
    return jnp.where(jnp.isnan(x), jnp.inf, jnp.minimum(x, jnp.finfo(x.dtype).max))


def _slid_max(x: jax.Array, window: Window) -> jax.Array:
    return _reduce(x, -math.inf, lax.max, window)


plain_max = jax.custom_jvp(_slid_max, nondiff_argnums=(1,))


@plain_max.defjvp
def _plain_max_jvp(window: Window, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """A window's first NaN is its maximum. XLA's own gradient would pass over it."""
    (x,) = primals
    slide = functools.partial(_slid_max, window=window)
    return plain_max(x, window), jax.jvp(slide, (_ranks(x),), tangents)[1]


def plain_mean(x: jax.Array, window: Window) -> jax.Array:
    total = _reduce(at_least_f32(x), 0.0, lax.add, window)
    return (total / math.prod(window.size)).astype(x.dtype)


def _reshapes(x: jax.Array, window: Window) -> bool:
    """Whether to find the windows by a reshape.

    On free sizes they slide instead, so that JAX sees that a convolution's result is as large.
    """
    return window.tiles and (is_fixed(*x.shape[1:-1]) or not is_fixed(*window.size))


def _tiled(x: jax.Array, size: tuple[int, ...]) -> tuple[jax.Array, tuple[int, ...]]:
    """The input with each spatial axis split in two, and the axes within a window."""
    pairs = [(n // k, k) for n, k in zip(x.shape[1:-1], size, strict=True)]
    whole = x[:, *(slice(count * k) for count, k in pairs)]
    tiles = whole.reshape(x.shape[0], *(n for pair in pairs for n in pair), x.shape[-1])
    return tiles, tuple(range(2, 2 * len(size) + 1, 2))


def _slides(x: jax.Array, window: Window) -> bool:
    """Whether a window is few enough slices along each axis of a whole array of fixed sizes."""
    is_whole = is_fixed(*x.shape, *window.size) and x.size and not is_split(x)
    return bool(is_whole) and max(window.size) <= _MOST_TAPS


def max_by_axes(x: jax.Array, window: Window) -> jax.Array:
    """The same maximum along one axis at a time, which the CPU makes several times faster."""
    return functools.reduce(_slid_max, window.by_axes(), x)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _tiled_max(x: jax.Array, window: Window) -> jax.Array:
    return jnp.max(*_tiled(x, window.size))


@_tiled_max.defjvp
def _tiled_max_jvp(window: Window, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """A tie's gradient goes to its first element, where `jnp.max` would share it out."""
    (x,), (dx,) = primals, tangents
    y, (tiles, axes), count = _tiled_max(x, window), _tiled(x, window.size), math.prod(window.size)
    shape = [n if axis in axes else 1 for axis, n in enumerate(tiles.shape)]
    order = jnp.arange(count, dtype=jnp.int8 if count < 128 else jnp.int32).reshape(shape)
    is_top = (tiles == jnp.expand_dims(y, axes)) | jnp.isnan(tiles)
    first = jnp.where(is_top, order, count).min(axes, keepdims=True)
    return y, jnp.where(order == first, _tiled(dx, window.size)[0], 0).sum(axes)


def _first_max(x: jax.Array, window: Window) -> tuple[jax.Array, jax.Array]:
    """Each window's maximum and its first place, in one type. A NaN is the maximum."""
    y, *taps = window.taps(x, -math.inf)
    first = jnp.zeros_like(y)
    for place, tap in enumerate(taps, 1):
        is_larger = ~(tap <= y) & (y == y)
        y, first = jnp.where(is_larger, tap, y), jnp.where(is_larger, place, first)
    return y, first


def _sliding_max(x: jax.Array, window: Window) -> jax.Array:
    """Its gradient keeps only the places of the maxima."""
    shape = x.shape

    def value(xs: list, _: list) -> jax.Array:
        forms = {"cpu": max_by_axes, "default": _slid_max}
        return target.by_platform(
            *xs, **{name: functools.partial(f, window=window) for name, f in forms.items()}
        )

    kernel = jax.custom_vjp(value)
    kernel.defvjp(
        lambda xs, _: _first_max(xs[0], window),
        lambda first, dy: ([spread(dy, window, shape, first)], []),
    )
    return with_all_derivatives(kernel, lambda xs, _: plain_max(xs[0], window))([x], [])


@functools.partial(jax.jit, static_argnums=1)
@on_any_mesh(0)
def max_pool(x: jax.Array, window: Window, mask: jax.Array | None = None) -> jax.Array:
    """The maximum of each window. Padding and masked positions are ignored."""
    if mask is not None:
        some = _slid_max(jnp.broadcast_to(mask, x.shape).astype(x.dtype), window) > 0
        return jnp.where(some, max_pool(jnp.where(mask, x, -jnp.inf), window), 0)
    if _reshapes(x, window):
        return _tiled_max(x, window)
    if not _slides(x, window):
        return plain_max(x, window)
    is_small = math.prod(window.size) <= _MOST_AT_ONCE
    return functools.reduce(_sliding_max, [window] if is_small else window.by_axes(), x)


def _sliding_sum(x: jax.Array, window: Window) -> jax.Array:
    shape = x.shape

    def total(xs: list, _: list) -> jax.Array:
        return functools.reduce(jnp.add, window.taps(xs[0], 0))

    kernel = jax.custom_vjp(total)
    kernel.defvjp(
        lambda *args: (total(*args), None), lambda _, dy: ([spread(dy, window, shape)], [])
    )
    return with_all_derivatives(kernel, total)([x], [])


def mean_by_axes(x: jax.Array, window: Window) -> jax.Array:
    """Sums of shifted slices, along one axis at a time, which the CPU makes much faster."""
    total = functools.reduce(_sliding_sum, window.by_axes()[::-1], at_least_f32(x))
    return (total / math.prod(window.size)).astype(x.dtype)


@functools.partial(jax.jit, static_argnums=1)
def mean_pool(x: jax.Array, window: Window, mask: jax.Array | None = None) -> jax.Array:
    """The mean of each window. Padding and masked positions count as zeros."""
    x = x if mask is None else jnp.where(mask, x, 0)
    if _reshapes(x, window):
        return jnp.mean(*_tiled(x, window.size))
    if not _slides(x, window):
        return plain_mean(x, window)
    # With a stride, the plain form's gradient slides the whole window over inserted zeros.
    on_gpu = mean_by_axes if max(window.stride) > 1 else plain_mean
    forms = {"cpu": mean_by_axes, "cuda": on_gpu, "default": plain_mean}
    return target.by_platform(
        x, **{name: functools.partial(f, window=window) for name, f in forms.items()}
    )


def kept_max(x: jax.Array, mask: jax.Array, axis: int) -> jax.Array:
    """The first of the largest values that a mask keeps along an axis, or zero."""
    x = jnp.where(mask, x, -jnp.inf)
    top = lax.stop_gradient(x).max(axis, keepdims=True)
    order = lax.broadcasted_iota(jnp.int32, x.shape, axis)
    first = jnp.where((x == top) | jnp.isnan(x), order, x.shape[axis]).min(axis, keepdims=True)
    return jnp.where(mask & (order == first), x, 0).sum(axis)


def kept_mean(x: jax.Array, mask: jax.Array, axis: int) -> jax.Array:
    """The mean of the values that a mask keeps along an axis, or zero."""
    return masked(jnp.mean, x, mask, axis=axis)


@functools.partial(jax.jit, static_argnums=(0, 2))
def adaptive_pool(
    reduce: Callable[..., jax.Array], x: jax.Array, size: tuple[int, ...], mask: jax.Array
) -> jax.Array:
    """Pool each row to `size` with `kept_max` or `kept_mean`, in windows for its own length."""
    # The last axis goes first, so that the first of a tie is the first in row-major order.
    for axis in reversed(range(1, x.ndim - 1)):
        count, mask = size[axis - 1], jnp.broadcast_to(mask, (*x.shape[:-1], mask.shape[-1]))
        others = tuple(a for a in range(1, x.ndim - 1) if a != axis)
        present = jnp.expand_dims(mask.any(others, keepdims=True), axis)
        place = jnp.cumsum(present, axis + 1) - 1  # among the row's own positions
        length = present.sum(axis + 1, keepdims=True)
        stride = length // count
        start = stride * jnp.arange(count).reshape(
            [-1 if a == axis else 1 for a in range(x.ndim + 1)]
        )
        inside = (start <= place) & (place < start + length - (count - 1) * stride)
        inside &= jnp.expand_dims(mask, axis)
        windows = jnp.broadcast_to(jnp.expand_dims(x, axis), (*inside.shape[:-1], x.shape[-1]))
        x, mask = reduce(windows, inside, axis + 1), inside.any(axis + 1)
    return x
