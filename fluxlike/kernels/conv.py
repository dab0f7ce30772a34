"""Cross-correlation of `(N, *spatial, C)` inputs with `(*kernel, C/groups, out)` weights."""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fluxlike.kernels.meshes import on_any_mesh
from fluxlike.kernels.precision import matmul
from fluxlike.kernels.reverse_only import completed

_MOST_TAPS = 64  # a larger kernel makes too many slices to compile
_MOST_PATCH_VALUES = 1 << 28
_CACHED_VALUES = 1 << 19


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


def _padded(
    x: jax.Array, pad: Iterable[tuple[int, int]], gaps: Iterable[int] | None = None
) -> jax.Array:
    edges = zip(pad, gaps or itertools.repeat(0), strict=False)
    return lax.pad(
        x, jnp.zeros((), x.dtype), [(0, 0, 0), *((*p, gap) for p, gap in edges), (0, 0, 0)]
    )


def _patches(x: jax.Array, kernel: tuple[int, ...], geometry: Geometry) -> jax.Array:
    return jnp.concatenate(
        taps(_padded(x, geometry.pad), kernel, geometry.stride, geometry.dilation), -1
    )


def by_patches(x: jax.Array, weight: jax.Array, geometry: Geometry) -> jax.Array:
    """Patches times a matrix, which is best when the patches are narrow."""
    patches = _patches(x, weight.shape[:-2], geometry)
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
    x = _padded(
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


def _input_gradient(
    x: jax.Array, weight: jax.Array, dy: jax.Array, geometry: Geometry
) -> jax.Array:
    """As an ordinary convolution, the only kind that XLA's CPU runs at full speed inside a loop."""
    stride, pad, dilation, _, _ = geometry
    axes = zip(x.shape[1:-1], dy.shape[1:-1], weight.shape[:-2], stride, pad, dilation, strict=True)
    full = tuple(((k - 1) * d - low, n + low - (m - 1) * s - 1) for n, m, k, s, (low, _), d in axes)
    flipped = lax.optimization_barrier(jnp.flip(weight, range(x.ndim - 2)).swapaxes(-1, -2))
    return plain(dy, flipped, Geometry((1,) * len(stride), full, dilation, 1, stride))


def _weight_gradient(
    x: jax.Array, weight: jax.Array, dy: jax.Array, geometry: Geometry
) -> jax.Array:
    """Patches times the gradient, for as many images at a time as keep the patches in the cache."""
    width, wide = math.prod(weight.shape[:-1]), jnp.promote_types(x.dtype, jnp.float32)
    most = max(_CACHED_VALUES // (math.prod(dy.shape[1:-1]) * width), 1)
    count = max(n for n in range(1, most + 1) if len(x) % n == 0)

    def add(total: jax.Array, pair: tuple) -> tuple:
        patches = _patches(pair[0], weight.shape[:-2], geometry).reshape(-1, width)
        rows = pair[1].reshape(-1, dy.shape[-1])
        return total + jnp.einsum("rk,ro->ko", patches, rows, preferred_element_type=wide), None

    groups = tuple(a.reshape(len(a) // count, count, *a.shape[1:]) for a in (x, dy))
    total = lax.scan(add, jnp.zeros((width, dy.shape[-1]), wide), groups)[0]
    return total.reshape(weight.shape).astype(weight.dtype)


def with_own_gradient(x: jax.Array, weight: jax.Array, geometry: Geometry) -> jax.Array:
    """`plain`, with a backward pass that is several times faster on the CPU."""

    def forward(inputs: list, _: list) -> jax.Array:
        return plain(inputs[0], inputs[1], geometry)

    def backward(inputs: tuple, dy: jax.Array) -> tuple:
        x, weight = inputs
        return [part(x, weight, dy, geometry) for part in (_input_gradient, _weight_gradient)], []

    kernel = jax.custom_vjp(forward)
    kernel.defvjp(lambda inputs, _: (forward(inputs, []), tuple(inputs)), backward)
    return completed(kernel, forward)([x, weight], [])


@functools.partial(jax.jit, static_argnums=2)
@on_any_mesh(0)
def correlate(x: jax.Array, weight: jax.Array, geometry: Geometry) -> jax.Array:
    """The fastest form on the platform."""
    if jax.export.is_symbolic_dim(x.size):  # being exported: there is no size to choose by
        return plain(x, weight, geometry)
    if geometry.spread and geometry.groups > 1:
        # XLA gives cuDNN a wrong gradient problem for this pair, so the zeros are written out.
        x = _padded(x, [(0, 0)] * (x.ndim - 2), [step - 1 for step in geometry.spread])
        geometry = geometry._replace(spread=None)
    count, channels = math.prod(weight.shape[:-2]), x.shape[-1]
    if geometry.groups > 1 or geometry.spread or count > _MOST_TAPS or not x.size:
        return plain(x, weight, geometry)
    narrow = channels == 1 and x.size * count <= _MOST_PATCH_VALUES
    foldable = channels <= 4 and min(geometry.stride) > 1 and max(geometry.dilation) == 1
    forms = {
        "cpu": by_patches if count == 1 else with_own_gradient,
        "cuda": by_patches if narrow else by_folding if foldable else plain,
        "default": plain,
    }
    return lax.platform_dependent(
        x, weight, **{k: functools.partial(f, geometry=geometry) for k, f in forms.items()}
    )
