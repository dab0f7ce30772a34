"""Cross-correlation of `(N, *spatial, C)` inputs with `(*kernel, C/groups, out)` weights."""

import functools
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

_MOST_TAPS = 64  # a larger kernel makes too many slices to compile
_MOST_PATCH_VALUES = 1 << 28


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


def by_patches(x: jax.Array, weight: jax.Array, geometry: Geometry) -> jax.Array:
    """Patches times a matrix."""
    padding = [(0, 0, 0), *((low, high, 0) for low, high in geometry.pad), (0, 0, 0)]
    padded = lax.pad(x, jnp.zeros((), x.dtype), padding)
    patches = jnp.concatenate(
        taps(padded, weight.shape[:-2], geometry.stride, geometry.dilation), -1
    )
    rows = patches.reshape(-1, patches.shape[-1]) @ weight.reshape(-1, weight.shape[-1])
    return rows.reshape(*patches.shape[:-1], weight.shape[-1])


@functools.partial(jax.jit, static_argnums=2)
def correlate(x: jax.Array, weight: jax.Array, geometry: Geometry) -> jax.Array:
    """The faster of the two forms on the platform."""
    if jax.export.is_symbolic_dim(x.size):  # being exported: there is no size to choose by
        return plain(x, weight, geometry)
    if geometry.spread and geometry.groups > 1:
        # XLA gives cuDNN a wrong gradient problem for this pair, so the zeros are written out.
        gaps = [(0, 0, 0), *((0, 0, step - 1) for step in geometry.spread), (0, 0, 0)]
        x, geometry = lax.pad(x, jnp.zeros((), x.dtype), gaps), geometry._replace(spread=None)
    count = math.prod(weight.shape[:-2])
    too_large = count > _MOST_TAPS or x.size * count > _MOST_PATCH_VALUES * math.prod(
        geometry.stride
    )
    if geometry.groups > 1 or geometry.spread or too_large:
        return plain(x, weight, geometry)
    patches = functools.partial(by_patches, geometry=geometry)
    default = functools.partial(plain, geometry=geometry)
    # cuDNN has no fast kernel for a single input channel.
    cuda = patches if x.shape[-1] == 1 else default
    return lax.platform_dependent(x, weight, cpu=patches, cuda=cuda, default=default)
