"""Enlarging and resampling the spatial axes of `(N, *spatial, channels)`."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.compiling.plain_calls import call_function, compiled
from fluxlike.core.arrays import at_least_f32, is_fixed
from fluxlike.core.errors import InputError, ShapeError, public
from fluxlike.core.layer import Layer
from fluxlike.inputs import checks, masks, value_checks
from fluxlike.inputs.convert import as_float
from fluxlike.kernels.interpolation import interpolate
from fluxlike.kernels.precision import copies
from fluxlike.kernels.sampling import sample
from fluxlike.layers.image_checks import check_image

_PADDINGS = ("zeros", "border")
_RANKS = {"nearest": None, "linear": 1, "bilinear": 2, "trilinear": 3}


class Upsample(Layer):
    """Resizes the spatial axes, to `floor(scale * n)` or to `size`.

    Args:
        mode: `"nearest"`, or `"linear"`, `"bilinear"` or `"trilinear"` for 1, 2 or 3 axes.
        scale: One factor, or one for each axis.
        size: The output's size on each axis, instead of `scale`.
        align_corners: Whether linear modes keep the corner values, as Flux does. PyTorch's default
            is False.

    Examples:
        >>> fl.Upsample("linear", size=(3,))([[[0.0], [2.0]]]).ravel().tolist()
        [0.0, 1.0, 2.0]
    """

    def __init__(
        self,
        mode: str = "nearest",
        *,
        scale: float | Sequence[float] | None = None,
        size: Sequence[int] | None = None,
        align_corners: bool = True,
    ) -> None:
        if not isinstance(mode, str) or mode not in _RANKS:
            raise InputError(
                f"mode must be one of {list(_RANKS)}, got {mode!r}; a factor goes in scale="
            )
        if (scale is None) == (size is None):
            raise InputError("give either scale= or size=")
        self.mode = mode
        self.size = None if size is None else checks.sizes("size", size)
        self.scale: Any = tuple(scale) if isinstance(scale, Sequence) else scale
        self.align_corners = checks.flag("align_corners", align_corners)
        if (
            scale is not None
            and min(checks.real("scale", s) for s in np.ravel(scale).tolist()) <= 0
        ):
            raise InputError(f"scale must be positive, got {scale}")
        given = self.size or self.scale
        if isinstance(given, tuple) and _RANKS[mode] not in (None, len(given)):
            raise InputError(f"{mode} is for {_RANKS[mode]} spatial axes, got {given}")

    @compiled
    def __call__(self, x: Any, *, mask: Any = None) -> jax.Array:
        """Resize a batch.

        Args:
            x: `(N, *spatial, channels)`.
            mask: Booleans over the leading axes, such as `(N, T)`. Padding is resized with the
                rest, so a padded row is an error, unless the mode is `"nearest"` with a whole
                `scale`.

        Returns:
            An array of shape `(N, *new_spatial, channels)`.
        """
        x = as_float(masks.zero_unsafe_padding(x, mask))
        given = self.size or self.scale
        rank = len(given) if isinstance(given, tuple) else _RANKS[self.mode] or max(x.ndim - 2, 1)
        check_image(x, rank)
        sizes = self.size or [*map(_scaled, x.shape[1:-1], np.broadcast_to(self.scale, rank))]
        if any(size < 1 for size in sizes):
            raise ShapeError(f"scale {self.scale} leaves nothing of shape {x.shape}")
        repeats = self.mode == "nearest" and self.size is None and not np.mod(self.scale, 1).any()
        if mask is not None and not repeats:
            mask = masks.boolean(mask)
            good = value_checks.require(
                lambda whole: whole,
                mask == mask.any(tuple(range(1, mask.ndim)), keepdims=True),
                lambda *_: (
                    "Upsample stretches a row's padding along with its items, unless it repeats "
                    "each one: use mode='nearest' with a whole scale, or resize before padding"
                ),
            )
            x = value_checks.nan_unless(x, good)

        def resized(x: jax.Array) -> jax.Array:
            for axis, size in enumerate(sizes, 1):
                x = self._resize(x, axis, size)
            return x

        if self.mode == "nearest":
            return copies(resized, x)
        return resized(at_least_f32(x)).astype(x.dtype)

    def _resize(self, x: jax.Array, axis: int, size: int) -> jax.Array:
        old = x.shape[axis]
        if self.mode == "nearest" and size % old == 0:
            return jnp.repeat(x, size // old, axis)
        locate = self._sources if is_fixed(old, size) else self._free_sources
        below, above, share = locate(old, size)
        if self.mode == "nearest":
            return jnp.take(x, below, axis, mode="clip")
        return interpolate(x, axis, below, above, share)

    def _sources(self, old: int, size: int) -> tuple:
        """For each new position, the old ones on its two sides, and the second one's share."""
        steps = np.arange(size)
        if self.mode == "nearest":
            return steps * old // size, None, None
        if self.align_corners:
            at = steps * (old - 1) / max(size - 1, 1)
        else:
            at = np.clip((steps + 0.5) * old / size - 0.5, 0, old - 1)
        return np.floor(at).astype(np.int32), np.ceil(at).astype(np.int32), at % 1

    def _free_sources(self, old: Any, size: Any) -> tuple:
        """`_sources` inside the program, as fractions of integers: float32 would blur long rows."""
        with jax.enable_x64(True):
            steps = jnp.arange(size, dtype=jnp.int64)
            if self.mode == "nearest":
                at, unit = steps * old, size
            elif self.align_corners:
                at, unit = steps * (old - 1), jax.core.max_dim(size - 1, 1)
            else:
                at, unit = jnp.maximum((2 * steps + 1) * old - size, 0), 2 * size
            below, rest = jnp.divmod(at, jnp.asarray(unit, jnp.int64))
            share = rest.astype(jnp.float64) / jnp.asarray(unit, jnp.int64).astype(jnp.float64)
            above = below + (rest > 0).astype(jnp.int64)
            return below.astype(jnp.int32), above.astype(jnp.int32), share.astype(jnp.float32)


def _scaled(size: Any, scale: Any) -> Any:
    """`floor(scale * size)`. A free size takes only integers, so there the scale is a fraction."""
    if is_fixed(size):
        return int(np.floor(scale * np.int64(size)))
    top, bottom = Fraction(float(scale)).limit_denominator(1000).as_integer_ratio()
    sizes = np.arange(2**16)
    if (np.floor(scale * sizes) != sizes * top // bottom).any():
        raise InputError(
            f"scale {scale} does not round like a fraction, as a free size needs; use one that "
            "floats hold exactly, such as 1.25, or size="
        )
    return size * top // bottom


class PixelShuffle(Layer):
    """Moves channels into space: each spatial axis grows `factor` times.

    Among the channels the first spatial offset varies fastest, which is the reverse of PyTorch.

    Args:
        factor: How many times longer each spatial axis becomes.

    Examples:
        >>> fl.PixelShuffle(2)(jnp.ones((5, 3, 3, 8))).shape
        (5, 6, 6, 2)
    """

    def __init__(self, factor: int) -> None:
        self.factor = checks.integer("factor", factor)

    @compiled
    def __call__(self, x: Any) -> jax.Array:
        """Rearrange a batch.

        Args:
            x: `(N, *spatial, channels)`. With `d` spatial axes, `factor ** d` must divide the
                channels.

        Returns:
            An array with each spatial axis `factor` times as long, and `channels / factor ** d`
                channels.
        """
        x = as_float(x)
        rank = max(x.ndim - 2, 1)
        check_image(x, rank)
        batch, *spatial, channels = x.shape
        block = math.prod([self.factor] * rank)
        if channels % block:
            raise ShapeError(
                f"expected a multiple of {block} channels on the last axis, got shape {x.shape}"
            )
        x = x.reshape(batch, *spatial, channels // block, *[self.factor] * rank)
        paired = [axis for i in range(1, rank + 1) for axis in (i, x.ndim - i)]
        x = x.transpose(0, *paired, rank + 1)
        return x.reshape(batch, *(n * self.factor for n in spatial), channels // block)


def _grid_sample(x: Any, grid: Any, padding: str, align_corners: bool) -> jax.Array:
    x, grid = as_float(x), as_float(grid)
    if x.ndim != 4 or grid.ndim != 4 or grid.shape[::3] != (x.shape[0], 2) or 0 in x.shape[1:3]:
        raise ShapeError(
            f"grid_sample takes images (N, H, W, C) and a grid (N, H', W', 2), got shapes "
            f"{x.shape} and {grid.shape}"
        )
    return sample(x, grid, 0, _PADDINGS.index(padding), align_corners)


@public
def grid_sample(
    x: Any, grid: Any, *, padding: str = "zeros", align_corners: bool = True
) -> jax.Array:
    """Read images between their pixels, bilinearly, as a spatial transformer or a warp does.

    Args:
        x: Images `(N, H, W, C)`.
        grid: Where to read each output pixel, `(N, H', W', 2)`. As in PyTorch, each is `(x, y)`:
            first along the width and then along the height, from -1 at the top left to 1.
        padding: What lies outside the image: `"zeros"`, or the nearest pixel of the `"border"`.
        align_corners: Whether -1 and 1 are the centres of the corner pixels, as in Flux. Otherwise
            they are those pixels' outer corners, which is PyTorch's default.

    Returns:
        Images `(N, H', W', C)`, with gradients for both `x` and `grid`.

    Examples:
        >>> image = np.array([[0.0, 1.0], [2.0, 3.0]]).reshape(1, 2, 2, 1)
        >>> fl.grid_sample(image, [[[[0.0, -1.0], [1.0, 1.0]]]]).ravel().tolist()
        [0.5, 3.0]
    """
    if padding not in _PADDINGS:
        raise InputError(f'padding must be "zeros" or "border", got {padding!r}')
    return call_function(
        _grid_sample, x, grid, padding, checks.flag("align_corners", align_corners)
    )
