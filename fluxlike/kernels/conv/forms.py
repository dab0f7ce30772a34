"""XLA's own convolution, and the same as other operations. JAX derives all their gradients."""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fluxlike.core.arrays import at_least_f32
from fluxlike.kernels.precision import fast_matmul

MOST_TAPS = 64  # a larger kernel makes too many slices to compile


class Geometry(NamedTuple):
    """How a kernel slides over an input, with one entry for each spatial axis."""

    stride: tuple[int, ...]
    pad: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    groups: int = 1
    spread: tuple[int, ...] | None = None  # dilation of the input, for transposed convolutions


def plain(x: jax.Array, weight: jax.Array, geometry: Geometry) -> jax.Array:
    """XLA's own convolution."""
    spatial = range(1, x.ndim - 1)
    image = (0, x.ndim - 1, *spatial)
    axes = lax.ConvDimensionNumbers(image, (x.ndim - 1, x.ndim - 2, *range(x.ndim - 2)), image)
    stride, pad, dilation, groups, spread = geometry
    return lax.conv_general_dilated(x, weight, stride, pad, spread, dilation, axes, groups)


def taps(
    x: jax.Array, window: tuple[int, ...], stride: tuple[int, ...], dilation: tuple[int, ...]
) -> list[jax.Array]:
    """For each offset in the window, in row-major order, the input that it meets."""
    axes = list(zip(x.shape[1:-1], window, stride, dilation, strict=True))
    spans = [(n - (k - 1) * d - 1) // s * s + 1 for n, k, s, d in axes]
    return [
        lax.slice(
            x,
            (0, *start, 0),
            (x.shape[0], *(a + b for a, b in zip(start, spans, strict=True)), x.shape[-1]),
            (1, *stride, 1),
        )
        for start in itertools.product(*(range(0, k * d, d) for _, k, _, d in axes))
    ]


def padded(
    x: jax.Array, pad: Iterable[tuple[int, int]], gaps: Iterable[int] | None = None
) -> jax.Array:
    edges = zip(pad, gaps or itertools.repeat(0), strict=False)
    return lax.pad(
        x, jnp.zeros((), x.dtype), [(0, 0, 0), *((*p, gap) for p, gap in edges), (0, 0, 0)]
    )


def spread_out(x: jax.Array, geometry: Geometry) -> tuple[jax.Array, Geometry]:
    """The input with the zeros that `spread` stands for, and the geometry without it."""
    gaps = [step - 1 for step in geometry.spread or ()]
    return padded(x, [(0, 0)] * (x.ndim - 2), gaps), geometry._replace(spread=None)


def patches_of(x: jax.Array, kernel: tuple[int, ...], geometry: Geometry) -> jax.Array:
    return jnp.concatenate(
        taps(padded(x, geometry.pad), kernel, geometry.stride, geometry.dilation), -1
    )


def by_patches(x: jax.Array, weight: jax.Array, geometry: Geometry) -> jax.Array:
    """Patches times a matrix, which is best when the patches are narrow."""
    patches = patches_of(x, weight.shape[:-2], geometry)
    left, right = patches.reshape(-1, patches.shape[-1]), weight.reshape(-1, weight.shape[-1])
    if math.prod(weight.shape[:-2]) > 1:  # a GPU's matrix units want a width that 8 divides
        spare = (0, -len(right) % 8)
        left, right = jnp.pad(left, ((0, 0), spare)), jnp.pad(right, (spare, (0, 0)))
    rows = fast_matmul(left, right)
    return rows.reshape(*patches.shape[:-1], weight.shape[-1])


def is_tiling(kernel: tuple[int, ...], geometry: Geometry) -> bool:
    """Whether the windows lie side by side, as a vision transformer's patches do."""
    is_dense = geometry.groups == 1 == max(geometry.dilation) and not geometry.spread
    return is_dense and geometry.stride == kernel and math.prod(kernel) > 1


def by_tiles(x: jax.Array, weight: jax.Array, geometry: Geometry) -> jax.Array:
    """For a tiling: its patches are a rearrangement of the input, with no slice for each tap."""
    x, kernel = padded(x, geometry.pad), weight.shape[:-2]
    counts, rank = [n // k for n, k in zip(x.shape[1:-1], kernel, strict=True)], len(kernel)
    whole = x[:, *(slice(n * k) for n, k in zip(counts, kernel, strict=True))]
    tiles = whole.reshape(len(x), *itertools.chain(*zip(counts, kernel, strict=True)), -1)
    tiles = jnp.moveaxis(tiles, range(2, 2 * rank + 1, 2), range(rank + 1, 2 * rank + 1))
    return fast_matmul(tiles.reshape(len(x), *counts, -1), weight.reshape(-1, weight.shape[-1]))


def _blocks(x: jax.Array, axis: int, count: int, step: int, width: int) -> jax.Array:
    """An axis as two: `count` blocks of `width < 2 * step`, which start `step` apart."""
    rows = count + (width > step)
    edges = [(0, rows * step - n if i == axis else 0, 0) for i, n in enumerate(x.shape)]
    x = lax.pad(x, jnp.zeros((), x.dtype), edges)
    x = x.reshape(*x.shape[:axis], rows, step, *x.shape[axis + 1 :])
    if width <= step:
        return lax.slice_in_dim(x, 0, width, axis=axis + 1)
    overlap = lax.slice_in_dim(
        lax.slice_in_dim(x, 1, rows, axis=axis), 0, width - step, 1, axis + 1
    )
    return jnp.concatenate([lax.slice_in_dim(x, 0, count, axis=axis), overlap], axis + 1)


def by_folding(x: jax.Array, weight: jax.Array, geometry: Geometry) -> jax.Array:
    """A strided convolution as an unstrided one, with blocks of positions folded into the channels.

    cuDNN pads an image's three channels to eight; folded, less of its work is on padding. Where the
    stride does not divide the kernel, blocks overlap, and a tap that two of them hold gives each
    half of its weight. Filling the kernel up with zeros would spread an infinite input as NaN.
    """
    rank, x, weight = x.ndim - 2, padded(x, geometry.pad), at_least_f32(weight)
    for axis in reversed(range(rank)):
        size, step = weight.shape[axis], geometry.stride[axis]
        count = max(size // step, 1)
        width = size - (count - 1) * step
        if width > step:
            uses = np.bincount(np.add.outer(np.arange(count) * step, np.arange(width)).ravel())
            shape = [-1 if i == axis else 1 for i in range(weight.ndim)]
            weight = weight / uses.reshape(shape).astype(weight.dtype)
        weight = _blocks(weight, axis, count, step, width)
        x = _blocks(x, axis + 1, (x.shape[axis + 1] - size) // step + count, step, width)

    def folded(array: jax.Array, lead: int) -> jax.Array:
        first = lead + rank  # of the axes that become the channels
        moved = jnp.moveaxis(array, range(lead + 1, first + rank, 2), range(first, first + rank))
        joined = lax.collapse(moved, first, first + rank + 1)
        return jnp.pad(joined, [(0, -n % 8 * (i == first)) for i, n in enumerate(joined.shape)])

    unstrided = Geometry((1,) * rank, ((0, 0),) * rank, (1,) * rank)
    return plain(folded(x, 1), folded(weight, 0).astype(x.dtype), unstrided)


def by_lattices(x: jax.Array, weight: jax.Array, geometry: Geometry) -> jax.Array:
    """A dilated convolution of stride 1 as undilated ones, on every so-many-th position."""
    rank, (stride, pad, dilation, groups, _) = x.ndim - 2, geometry
    axes = list(zip(x.shape[1:-1], pad, dilation, strict=True))
    spare = [-(n + sum(p)) % d for n, p, d in axes]
    x = padded(x, [(low, high + extra) for (low, high), extra in zip(pad, spare, strict=True)])
    pairs = [m for n, d in zip(x.shape[1:-1], dilation, strict=True) for m in (n // d, d)]
    offsets, after_batch = range(2, 2 * rank + 1, 2), range(1, rank + 1)
    lattices = jnp.moveaxis(x.reshape(len(x), *pairs, -1), offsets, after_batch)
    undilated = Geometry(stride, ((0, 0),) * rank, (1,) * rank, groups)
    y = plain(lattices.reshape(-1, *lattices.shape[rank + 1 :]), weight, undilated)
    sizes = [n * d for n, d in zip(y.shape[1:-1], dilation, strict=True)]
    y = jnp.moveaxis(y.reshape(len(x), *dilation, *y.shape[1:]), after_batch, offsets)
    return padded(y.reshape(len(x), *sizes, -1), [(0, -extra) for extra in spare])
