"""Pooling of `(N, *spatial, C)` inputs."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fluxlike.core.arrays import at_least_f32, is_fixed
from fluxlike.kernels.conv import taps
from fluxlike.kernels.meshes import is_split, on_any_mesh
from fluxlike.kernels.reduce import masked
from fluxlike.runtime import target

_MOST_TAPS = 32


class Window(NamedTuple):
    """How a window slides over an input, with one entry for each spatial axis."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    pad: tuple[tuple[int, int], ...]

    @property
    def tiles(self) -> bool:
        """Whether the windows lie side by side, so that a reshape finds them."""
        return self.size == self.stride and not any(map(any, self.pad))

    def along(self, axis: int) -> "Window":
        """The window that slides like this one on one axis, and leaves the others as they are."""

        def only(values: tuple, neutral: Any) -> tuple:
            return tuple(value if i == axis else neutral for i, value in enumerate(values))

        return Window(only(self.size, 1), only(self.stride, 1), only(self.pad, (0, 0)))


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


def _window_taps(x: jax.Array, fill: float, window: Window) -> list[jax.Array]:
    padded = jnp.pad(x, ((0, 0), *window.pad, (0, 0)), constant_values=fill)
    return taps(padded, window.size, window.stride, (1,) * len(window.size))


def _sliding(x: jax.Array, window: Window, **forms: Callable) -> jax.Array:
    """The platform's form for a whole array of fixed sizes, and the `default` for any other."""
    if not is_fixed(*x.shape) or is_split(x):
        return forms["default"](x, window)
    return target.by_platform(
        x, **{name: functools.partial(f, window=window) for name, f in forms.items()}
    )


def max_by_axes(x: jax.Array, window: Window) -> jax.Array:
    """The same maximum along one axis at a time, which the CPU makes several times faster."""
    for axis in reversed(range(len(window.size))):
        x = _slid_max(x, window.along(axis))
    return x


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _max(x: jax.Array, window: Window) -> jax.Array:
    if _reshapes(x, window):
        return jnp.max(*_tiled(x, window.size))
    return _sliding(x, window, cpu=max_by_axes, default=_slid_max)


@_max.defjvp
def _max_jvp(window: Window, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """A tie's gradient goes to its first element, where `jnp.max` would share it out."""
    (x,), (dx,) = primals, tangents
    y = _max(x, window)
    count = math.prod(window.size)
    index = jnp.int8 if count < 128 else jnp.int32
    if window.tiles:
        tiles, axes = _tiled(x, window.size)
        shape = [n if axis in axes else 1 for axis, n in enumerate(tiles.shape)]
        order = jnp.arange(count, dtype=index).reshape(shape)
        is_top = (tiles == jnp.expand_dims(y, axes)) | jnp.isnan(tiles)
        first = jnp.where(is_top, order, count).min(axes, keepdims=True)
        return y, jnp.where(order == first, _tiled(dx, window.size)[0], 0).sum(axes)
    first, top = jnp.full(y.shape, count, index), _ranks(y)
    for offset, tap in reversed(list(enumerate(_window_taps(_ranks(x), -math.inf, window)))):
        first = jnp.where(tap == top, offset, first)
    picked = [jnp.where(first == i, tap, 0) for i, tap in enumerate(_window_taps(dx, 0, window))]
    return y, functools.reduce(jnp.add, picked)


@functools.partial(jax.jit, static_argnums=1)
@on_any_mesh(0)
def max_pool(x: jax.Array, window: Window, mask: jax.Array | None = None) -> jax.Array:
    """The maximum of each window. Padding and masked positions are ignored."""
    if mask is not None:
        some = _slid_max(jnp.broadcast_to(mask, x.shape).astype(x.dtype), window) > 0
        return jnp.where(some, max_pool(jnp.where(mask, x, -jnp.inf), window), 0)
    count = math.prod(window.size)
    tuned = _reshapes(x, window) or (is_fixed(count) and count <= _MOST_TAPS)
    return _max(x, window) if tuned else plain_max(x, window)


def mean_by_axes(x: jax.Array, window: Window) -> jax.Array:
    """Sums of shifted slices, along one axis at a time, which the CPU makes much faster."""
    total, ones = jnp.pad(at_least_f32(x), ((0, 0), *window.pad, (0, 0))), (1,) * len(window.size)
    for axis in range(len(ones)):
        size, stride, _ = window.along(axis)
        total = functools.reduce(jnp.add, taps(total, size, stride, ones))
    return (total / math.prod(window.size)).astype(x.dtype)


@functools.partial(jax.jit, static_argnums=1)
def mean_pool(x: jax.Array, window: Window, mask: jax.Array | None = None) -> jax.Array:
    """The mean of each window. Padding and masked positions count as zeros."""
    x = x if mask is None else jnp.where(mask, x, 0)
    if _reshapes(x, window):
        return jnp.mean(*_tiled(x, window.size))
    if not is_fixed(*window.size) or max(window.size) > _MOST_TAPS:
        return plain_mean(x, window)
    # With a stride, the plain form's gradient slides the whole window over inserted zeros.
    on_gpu = mean_by_axes if max(window.stride) > 1 else plain_mean
    return _sliding(x, window, cpu=mean_by_axes, cuda=on_gpu, default=plain_mean)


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
