"""XLA's own convolution, and the same as other operations. JAX derives all their gradients."""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fluxlike.kernels.precision import matmul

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
    rows = matmul(left, right)
    return rows.reshape(*patches.shape[:-1], weight.shape[-1])


def by_folding(x: jax.Array, weight: jax.Array, geometry: Geometry) -> jax.Array:
    """A strided convolution as an unstrided one, with each stride's block folded into the channels.

    cuDNN pads an image's three channels to eight; folded, less of its work is on padding.
    """
    rank, stride, channels = x.ndim - 2, geometry.stride, x.shape[-1]
    axes = list(zip(x.shape[1:-1], weight.shape[:-2], stride, geometry.pad, strict=True))
    kernel = [-(-k // s) for _, k, s, _ in axes]
    blocks = [(n + sum(p) - k) // s + size for (n, k, s, p), size in zip(axes, kernel, strict=True)]
    x = padded(
        x, [(p[0], count * s - n - p[0]) for (n, _, s, p), count in zip(axes, blocks, strict=True)]
    )
    spare = (0, channels % 2)
    x = jnp.pad(x, [(0, 0)] * (rank + 1) + [spare])
    weight = jnp.pad(weight, [*((0, -k % s) for _, k, s, _ in axes), spare, (0, 0)])

    def folded(array: jax.Array, lead: int, counts: list[int]) -> jax.Array:
        pairs = [n for pair in zip(counts, stride, strict=True) for n in pair]
        head, tail = array.shape[:lead], array.shape[lead + rank :]
        inner = range(lead + 1, lead + 2 * rank, 2)
        moved = jnp.moveaxis(
            array.reshape(*head, *pairs, *tail), inner, range(lead + rank, lead + 2 * rank)
        )
        return moved.reshape(*head, *counts, math.prod(stride) * tail[0], *tail[1:])

    return plain(
        folded(x, 1, blocks),
        folded(weight, 0, kernel),
        Geometry((1,) * rank, ((0, 0),) * rank, (1,) * rank),
    )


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
