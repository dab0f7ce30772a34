"""Reading an image between its pixels. These rules see `(N, *spatial, C)`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fluxlike.core.arrays import at_least_f32, is_fixed
from fluxlike.core.errors import ShapeError
from fluxlike.interop.aten.rules.table import rule
from fluxlike.interop.aten.rules.types import along
from fluxlike.kernels.precision import matmul
from fluxlike.kernels.sampling import Taps, cubic, cubic_taps, linear_taps, sample

Scales = Sequence[float] | None


def _triangle(distance: jax.Array) -> jax.Array:
    return jnp.maximum(1 - distance, 0)


def _axes(x: jax.Array, size: Sequence[int] | None, scales: Scales) -> list[tuple[int, Any, Any]]:
    """Each spatial axis from the last, its new size, and the step between new pixels."""
    axes = []
    for axis, n in enumerate(x.shape[1:-1]):
        if size is not None:
            axes.append((axis + 1, size[axis], n / size[axis]))
        elif scales is not None:
            axes.append((axis + 1, _scaled(n, scales[axis]), 1 / scales[axis]))
    return axes[::-1]


def _scaled(n: Any, scale: float) -> Any:
    if is_fixed(n):
        return math.floor(n * scale)
    above, below = scale.as_integer_ratio()
    if below > 1024:  # then the size depends on how the product is rounded
        raise ShapeError(f"a free size cannot be scaled by {scale}; give interpolate a size")
    return n * above // below


def _rounded(y: jax.Array, dtype: Any) -> jax.Array:
    """PyTorch takes an image of bytes back to bytes after each axis."""
    return jnp.clip(jnp.floor(y + 0.5), 0, 255) if dtype == jnp.uint8 else y


def _nearest(shift: float, x: jax.Array, size: Sequence[int] | None, scales: Scales) -> jax.Array:
    for axis, count, step in _axes(x, size, scales):
        n = x.shape[axis]
        times = count // n if count % n == 0 else None
        if times in (1, 2, 4, 8) and (scales is None or scales[axis - 1] == times):
            x = jnp.repeat(x, times, axis)
        else:
            places = (jnp.arange(count, dtype=jnp.float32) + shift) * step
            x = jnp.take(x, places.astype(int), axis, mode="clip")
    return x


for _rank in "123":
    rule(f"upsample_nearest{_rank}d.vec", "image")(functools.partial(_nearest, 0))
    rule(f"_upsample_nearest_exact{_rank}d.vec", "image")(functools.partial(_nearest, 0.5))


def _corner_step(n: Any, count: Any) -> Any:
    return 0 if count == 1 else (n - 1) / (count - 1)


def _interpolated(
    taps: Callable[[jax.Array], Taps], x: jax.Array, size: Any, corners: bool, scales: Scales
) -> jax.Array:
    y: Any = at_least_f32(x)
    for axis, count, step in _axes(x, size, scales):
        n, index = x.shape[axis], jnp.arange(count, dtype=y.dtype)
        if count == n and taps is linear_taps:
            continue
        position = index * _corner_step(n, count) if corners else (index + 0.5) * step - 0.5
        y = sum(
            jnp.take(y, place.astype(int), axis, mode="clip") * along(axis, x.ndim, weight)
            for place, weight in taps(jnp.maximum(position, 0) if taps is linear_taps else position)
        )
        y = _rounded(y, x.dtype)
    return y.astype(x.dtype)


rule("upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec", "image")(
    functools.partial(_interpolated, linear_taps)
)
rule("upsample_bicubic2d.vec", "image")(functools.partial(_interpolated, cubic_taps))


def _antialiased(
    kernel: Callable[..., jax.Array], x: jax.Array, size: Any, corners: bool, scales: Scales
) -> jax.Array:
    """With a kernel that widens as the image shrinks."""
    y = at_least_f32(x)
    for axis, count, step in _axes(x, size, scales):
        if count == (n := x.shape[axis]):
            continue
        step = _corner_step(n, count) if corners else step
        centres = step * (jnp.arange(count, dtype=y.dtype)[:, None] + 0.5)
        weights = kernel(jnp.abs(jnp.arange(n) + 0.5 - centres) / jnp.maximum(step, 1))
        weights /= weights.sum(1, keepdims=True)
        y = jnp.moveaxis(matmul(jnp.moveaxis(y, axis, -1), weights.T), -1, axis)
        y = _rounded(y, x.dtype)
    return y.astype(x.dtype)


rule("_upsample_bilinear2d_aa.vec", "image")(functools.partial(_antialiased, _triangle))
rule("_upsample_bicubic2d_aa.vec", "image")(
    functools.partial(_antialiased, functools.partial(cubic, a=-0.5))
)


rule("grid_sampler_2d grid_sampler_3d", "image")(sample)
