"""Convolutions and pools. The image rules see `(N, *spatial, C)`."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from fluxlike.core.arrays import at_least_f32, is_inexact
from fluxlike.interop.aten.rules.products import plus_bias
from fluxlike.interop.aten.rules.table import rule
from fluxlike.interop.aten.rules.types import along, factors, widened
from fluxlike.kernels.conv import Geometry, correlate
from fluxlike.kernels.pool import max_pool, mean_pool
from fluxlike.kernels.windows import Window

Sizes = Sequence[int]
# For one axis: the places that each window reads, `(windows, size)`, and which of them count.
Reach = tuple[jax.Array, jax.Array]


def _per_axis(x: jax.Array, *options: Sizes) -> list[tuple[int, ...]]:
    """Each option with an entry for each spatial axis. PyTorch lets one entry serve them all."""
    return [tuple(option) * ((x.ndim - 2) // len(option)) for option in options]


@rule("convolution", "image")
def convolution(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    stride: Sizes,
    pad: Sizes,
    dilation: Sizes,
    transposed: bool,
    extra: Sizes,
    groups: int,
) -> jax.Array:
    x, weight = factors(x, weight)
    stride, pad, dilation, extra = _per_axis(x, stride, pad, dilation, extra)
    kernel, spatial = weight.shape[2:], range(2, weight.ndim)
    if not transposed:
        geometry = Geometry(stride, tuple((p, p) for p in pad), dilation, groups)
        return plus_bias(correlate(x, weight.transpose(*spatial, 1, 0), geometry), bias)
    # The weight is (in, out / groups, *kernel); each group's inputs and outputs change places.
    weight = jnp.flip(weight, spatial).transpose(*spatial, 0, 1)
    weight = weight.reshape(*kernel, groups, -1, weight.shape[-1]).swapaxes(-3, -2)
    axes = zip(kernel, pad, dilation, extra, strict=True)
    edges = tuple(((k - 1) * d - p, (k - 1) * d - p + more) for k, p, d, more in axes)
    geometry = Geometry((1,) * len(kernel), edges, dilation, groups, stride)
    return plus_bias(correlate(x, weight.reshape(*weight.shape[:-2], -1), geometry), bias)


def _window(
    x: jax.Array, size: Sizes, stride: Sizes, pad: Sizes, dilation: Sizes, ceil: bool
) -> Window:
    """The window's whole span. With `ceil`, there is more padding for a last, partial window."""
    size, stride, pad, dilation = _per_axis(x, size, stride or size, pad, dilation)
    spans = tuple((k - 1) * d + 1 for k, d in zip(size, dilation, strict=True))
    edges = []
    for n, span, step, p in zip(x.shape[1:-1], spans, stride, pad, strict=True):
        more = -(n + 2 * p - span) % step if ceil else 0
        if ceil and more + p >= span:  # that window would start in the padding
            more = 0
        edges.append((p, p + more))
    return Window(spans, stride, tuple(edges))


def _sliding(x: jax.Array, window: Window, dilation: Sizes) -> list[Reach]:
    reaches = []
    for n, span, step, edge, gap in zip(
        x.shape[1:-1], *window, *_per_axis(x, dilation), strict=True
    ):
        starts = step * jnp.arange((n + sum(edge) - span) // step + 1) - edge[0]
        places = starts[:, None] + jnp.arange(0, span, gap)
        reaches.append((places, (places >= 0) & (places < n)))
    return reaches


def _adaptive(x: jax.Array, size: Sizes) -> list[Reach]:
    reaches = []
    for n, count in zip(x.shape[1:-1], *_per_axis(x, size), strict=True):
        index = jnp.arange(count)[:, None]
        places = index * n // count + jnp.arange(n // count + 2)
        reaches.append((places, places * count < (index + 1) * n))
    return reaches


def _largest(x: jax.Array, reaches: list[Reach]) -> list[jax.Array]:
    """Each window's maximum, and its place in the flattened image: the first, if several tie."""
    flat = jnp.arange(math.prod(x.shape[1:-1])).reshape(*x.shape[1:-1], 1)
    results = [x, jnp.broadcast_to(flat, x.shape)]
    for axis, (places, counts) in reversed(list(enumerate(reaches, 1))):
        first = jnp.take_along_axis(places, counts.argmax(1, keepdims=True), 1)
        windows = [jnp.take(y, jnp.where(counts, places, first), axis) for y in results]
        best = windows[0].argmax(axis + 1, keepdims=True)
        results = [jnp.take_along_axis(y, best, axis + 1).squeeze(axis + 1) for y in windows]
    return results


@rule("max_pool2d_with_indices max_pool3d_with_indices", "image")
def maximum_and_place(
    x: jax.Array, size: Sizes, stride: Sizes, pad: Sizes, dilation: Sizes, ceil: bool
) -> list[jax.Array]:
    return _largest(x, _sliding(x, _window(x, size, stride, pad, dilation, ceil), dilation))


@rule("max_pool1d max_pool2d max_pool3d", "image")
def maximum(
    x: jax.Array, size: Sizes, stride: Sizes, pad: Sizes, dilation: Sizes, ceil: bool
) -> jax.Array:
    if max(dilation) > 1 or not is_inexact(x):
        return maximum_and_place(x, size, stride, pad, dilation, ceil)[0]
    return max_pool(x, _window(x, size, stride, pad, dilation, ceil))


@rule("adaptive_max_pool2d adaptive_max_pool3d", "image")
def adaptive_maximum(x: jax.Array, size: Sizes) -> list[jax.Array]:
    return _largest(x, _adaptive(x, size))


@rule("avg_pool1d avg_pool2d avg_pool3d", "image")
def average(
    x: jax.Array,
    size: Sizes,
    stride: Sizes,
    pad: Sizes,
    ceil: bool,
    count_padding: bool,
    divisor: int | None = None,
) -> jax.Array:
    window = _window(x, size, stride, pad, [1], ceil)
    if is_inexact(x) and not ceil and not divisor and (count_padding or not any(pad)):
        return mean_pool(x, window)
    counts = []
    for axis, (places, inside) in enumerate(_sliding(x, window, [1]), 1):
        inside |= count_padding & (places < x.shape[axis] + window.pad[axis - 1][0])
        counts.append(along(axis, x.ndim, inside.sum(1)))
    sizes, strides = (1, *window.size, 1), (1, *window.stride, 1)
    edges = ((0, 0), *window.pad, (0, 0))
    total = lax.reduce_window(
        widened(x), 0.0 if is_inexact(x) else 0, lax.add, sizes, strides, edges
    )
    count = jnp.broadcast_to(divisor or math.prod(counts), total.shape).astype(total.dtype)
    return lax.div(total, count).astype(x.dtype)


@rule("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d", "image")
@rule("_adaptive_avg_pool2d _adaptive_avg_pool3d", "image")
def adaptive_average(x: jax.Array, size: Sizes) -> jax.Array:
    y = widened(x)
    if all(n == 1 for n in size):
        return y.mean(range(1, x.ndim - 1), keepdims=True).astype(x.dtype)
    for axis, (places, counts) in enumerate(_adaptive(x, size), 1):
        n, count = x.shape[axis], places.shape[0]
        if n % count == 0:
            y = y.reshape(*y.shape[:axis], count, n // count, *y.shape[axis + 1 :]).mean(axis + 1)
        else:
            windows = jnp.take(y, places, axis, mode="clip")
            y = windows.mean(axis + 1, where=along(axis, x.ndim + 1, counts))
    return y.astype(x.dtype)


@rule("col2im")
def fold(
    columns: jax.Array, size: Sizes, kernel: Sizes, dilation: Sizes, pad: Sizes, stride: Sizes
) -> jax.Array:
    """Add patches `(..., C * height * width, windows)` into an image, where they came from."""
    places = []
    for n, k, d, p, s in zip(size, kernel, dilation, pad, stride, strict=True):
        starts = s * jnp.arange((n + 2 * p - (k - 1) * d - 1) // s + 1)
        places.append(d * jnp.arange(k)[:, None] + starts)
    rows, cols = places[0][:, None, :, None], places[1][None, :, None, :]
    lead = (*columns.shape[:-2], columns.shape[-2] // math.prod(kernel))
    patches = columns.reshape(*lead, *kernel, rows.shape[2], cols.shape[3])
    patches = at_least_f32(patches)
    image = jnp.zeros((*lead, size[0] + 2 * pad[0], size[1] + 2 * pad[1]), patches.dtype)
    image = image.at[..., rows, cols].add(patches).astype(columns.dtype)
    return image[..., pad[0] : pad[0] + size[0], pad[1] : pad[1] + size[1]]
