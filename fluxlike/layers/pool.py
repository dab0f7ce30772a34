"""Pools, which shrink the spatial axes of `(N, *spatial, channels)`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from fluxlike.compiling.plain_calls import compiled
from fluxlike.core.errors import InputError, ShapeError
from fluxlike.core.layer import Layer
from fluxlike.inputs import checks, masks
from fluxlike.inputs.convert import as_float
from fluxlike.kernels.pool import adaptive_pool, kept_max, kept_mean, max_pool, mean_pool
from fluxlike.kernels.windows import Window
from fluxlike.layers.image_checks import Pad, check_fit, check_image, padding


class _Pool(Layer):
    """A pool with a window of a given size."""

    _kernel: ClassVar[Callable[..., jax.Array]]

    def __init__(
        self, window: Sequence[int], *, stride: int | Sequence[int] | None = None, pad: Pad = 0
    ) -> None:
        self.window = checks.sizes("the window", window)
        self.stride = checks.per_axis("stride", window if stride is None else stride, len(window))
        self.pad = padding(pad, [size - 1 for size in self.window])
        if any(max(pair) >= size for pair, size in zip(self.pad, self.window, strict=True)):
            raise InputError(
                f"pad must be smaller than the window {self.window}, or some windows would hold "
                f"only padding; got {pad}"
            )

    @compiled
    def __call__(self, x: Any, *, mask: Any = None) -> jax.Array:
        """Pool each channel's windows.

        Args:
            x: `(N, *spatial, channels)`.
            mask: Booleans over the leading axes, such as `(N, T)`, that are True where a position
                counts.

        Returns:
            An array of shape `(N, *new_spatial, channels)`, in which an axis of size `n` has become
                `(n + low + high - window) // stride + 1`.
        """
        x = as_float(x, mask=mask)
        check_image(x, len(self.window))
        check_fit(x, self.window, self.pad)
        window = Window(self.window, self.stride, self.pad)
        return type(self)._kernel(x, window, masks.windowed(mask, x.shape))


class MaxPool(_Pool):
    """The maximum of each window.

    Padding is ignored, as are masked positions; a window that has only those gives zero. A tie's
    gradient goes to its first element.

    Args:
        window: One size for each spatial axis: `(2,)` for sequences, `(2, 2)` for images.
        stride: The step between windows: one integer, or one for each axis. None steps by the
            window, so that none overlap.
        pad: The padding around the input: an integer, an integer or `(low, high)` pair for each
            axis, or `"same"`, a total of `window - 1`. Each end's must be less than the window.

    Examples:
        >>> fl.MaxPool((2, 2))(jnp.ones((5, 8, 8, 3))).shape
        (5, 4, 4, 3)
    """

    _kernel = max_pool


class MeanPool(_Pool):
    """The mean of each window, in which padding and masked positions count as zeros.

    Args:
        window: One size for each spatial axis: `(2,)` for sequences, `(2, 2)` for images.
        stride: The step between windows: one integer, or one for each axis. None steps by the
            window, so that none overlap.
        pad: The padding around the input: an integer, an integer or `(low, high)` pair for each
            axis, or `"same"`, a total of `window - 1`. Each end's must be less than the window.

    Examples:
        >>> fl.MeanPool((2,))([[[1.0], [3.0]]]).tolist()
        [[[2.0]]]
    """

    _kernel = mean_pool


def _adapted(x: jax.Array, size: Sequence[int]) -> Window:
    check_image(x, len(size))
    axes = list(zip(x.shape[1:-1], size, strict=True))
    if any(n < m for n, m in axes):
        if 0 in x.shape[1:-1]:
            raise ShapeError(f"there are no positions to pool in shape {x.shape}")
        raise ShapeError(
            f"cannot pool shape {x.shape} to the larger size {tuple(size)}; use Upsample"
        )
    window = tuple(n - (m - 1) * (n // m) for n, m in axes)
    return Window(window, tuple(n // m for n, m in axes), ((0, 0),) * len(size))


class _AdaptivePool(Layer):
    """A pool with an output of a given size."""

    _kernel: ClassVar[Callable[..., jax.Array]]
    _masked_kernel: ClassVar[Callable[..., jax.Array]]

    def __init__(self, size: Sequence[int]) -> None:
        self.size = checks.sizes("the output size", size)

    @compiled
    def __call__(self, x: Any, *, mask: Any = None) -> jax.Array:
        """Pool each channel to the layer's `size`.

        Args:
            x: `(N, *spatial, channels)`.
            mask: Booleans over the leading axes, such as `(N, T)`, that are True where a position
                counts.

        Returns:
            An array of shape `(N, *size, channels)`.
        """
        x = as_float(x, mask=mask)
        window, mask = _adapted(x, self.size), masks.windowed(mask, x.shape)
        if mask is None:
            return type(self)._kernel(x, window)
        return adaptive_pool(type(self)._masked_kernel, x, self.size, mask)


class AdaptiveMaxPool(_AdaptivePool):
    """A `MaxPool` that gives an output of `size`.

    The stride is `n // size`, and the window `n - (size - 1) * stride`. With a mask, `n` is each
    row's own length, so a row that is shorter than `size` gives its maximum at every position.

    Args:
        size: The output's size on each spatial axis, at most the input's.

    Examples:
        >>> fl.AdaptiveMaxPool((2, 2))(jnp.ones((5, 9, 7, 3))).shape
        (5, 2, 2, 3)
    """

    _kernel, _masked_kernel = max_pool, kept_max


class AdaptiveMeanPool(_AdaptivePool):
    """A `MeanPool` that gives an output of `size`, with the windows of `AdaptiveMaxPool`.

    Args:
        size: The output's size on each spatial axis, at most the input's.

    Examples:
        >>> fl.AdaptiveMeanPool((3,))(jnp.ones((5, 10, 2))).shape
        (5, 3, 2)
    """

    _kernel, _masked_kernel = mean_pool, kept_mean


class _GlobalPool(Layer):
    """A pool over all positions."""

    _kernel: ClassVar[Callable[..., jax.Array]]
    _masked_kernel: ClassVar[Callable[..., jax.Array]]

    def __init__(self) -> None:
        pass

    @compiled
    def __call__(self, x: Any, *, mask: Any = None) -> jax.Array:
        """Pool each channel to one value.

        Args:
            x: `(N, *spatial, channels)`.
            mask: Booleans over the leading axes, such as `(N, T)`, that are True where a position
                counts.

        Returns:
            An array of shape `(N, 1, ..., 1, channels)`. `flatten` makes that `(N, channels)`.
        """
        x = as_float(x, mask=mask)
        if x.ndim < 3:
            raise ShapeError(f"expected shape (N, *spatial, C) with a spatial axis, got {x.shape}")
        if mask is None:
            return type(self)._kernel(x, _adapted(x, (1,) * (x.ndim - 2)))
        mask = jnp.broadcast_to(masks.leading(mask, x.shape), x.shape)
        flat = (x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1])
        pooled = type(self)._masked_kernel(x.reshape(flat), mask.reshape(flat), 1)
        return jnp.expand_dims(pooled, range(1, x.ndim - 1))


class GlobalMaxPool(_GlobalPool):
    """The maximum over all spatial axes, which keep size 1. Masked positions do not count.

    Examples:
        >>> fl.GlobalMaxPool()(jnp.ones((5, 9, 7, 3))).shape
        (5, 1, 1, 3)
    """

    _kernel, _masked_kernel = max_pool, kept_max


class GlobalMeanPool(_GlobalPool):
    """The mean over all spatial axes, which keep size 1. Masked positions do not count.

    Examples:
        >>> fl.GlobalMeanPool()([[[1.0], [3.0], [99.0]]], mask=[[True, True, False]]).tolist()
        [[[2.0]]]
    """

    _kernel, _masked_kernel = mean_pool, kept_mean
