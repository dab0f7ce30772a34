"""Layers that standardise their input. Statistics are taken in at least float32."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from numpy.lib.array_utils import normalize_axis_tuple

from fluxlike.core import checks
from fluxlike.core.arrays import as_float, at_least_f32, host_or_jax, is_inexact
from fluxlike.core.errors import ShapeError, TooFewValues, public
from fluxlike.core.init import ones, param, zeros
from fluxlike.core.layer import Layer, Size
from fluxlike.core.mode import training_or_warn
from fluxlike.core.names import name_of, named
from fluxlike.core.provenance import note_output
from fluxlike.kernels.norm import standardise
from fluxlike.kernels.reduce import masked, moments, plain_moments
from fluxlike.layers.basic import finish
from fluxlike.layers.functions import Activation, identity


def _standardised(x: jax.Array, mean: Any, variance: jax.Array, eps: float) -> jax.Array:
    return (x - mean) * jax.lax.rsqrt(variance + eps)


@named
@public
def normalise(x: Any, *, axis: int | Sequence[int] = -1, eps: float = 1e-5) -> jax.Array:
    """`(x - mean) / sqrt(variance + eps)` along an axis, with the biased variance.

    Examples:
        >>> fl.normalise([1.0, 3.0], eps=0).tolist()
        [-1.0, 1.0]
    """
    x = as_float(x)
    wide = at_least_f32(x)
    mean, variance = plain_moments(wide, normalize_axis_tuple(axis, x.ndim))
    return _standardised(wide, mean, variance, checks.real("eps", eps)).astype(x.dtype)


class _Norm(Layer):
    """The scale, shift and activation that follow a standardisation."""

    def __init__(
        self,
        shape: tuple[int, ...],
        activation: Activation,
        affine: bool,
        eps: float,
        bias: bool = True,
    ) -> None:
        self.shape = shape
        self.weight = param(shape, ones) if checks.flag("affine", affine) else None
        self.bias = param(shape, zeros) if checks.flag("bias", bias) and affine else None
        self.activation = checks.function("activation", activation)
        self.eps = checks.real("eps", eps)

    def _input(self, x: Any) -> jax.Array:
        x = host_or_jax(x)
        dtype = jnp.float32 if self.weight is None else self.weight.dtype
        # Arrays kept in float32 for their own sake must not widen a half-precision model.
        own = self.weight is None or (self.full_precision and x.dtype.itemsize == 2)
        x = as_float(x, x.dtype if own and is_inexact(x) else dtype)
        checks.features(x, self.shape)
        return x

    def _output(self, y: jax.Array, dtype: Any, mask: Any = None) -> jax.Array:
        if self.weight is not None:
            y = y * jnp.broadcast_to(self.weight, y.shape)
        y = finish(finish(y, self.bias).astype(dtype), None, self.activation)
        return y if mask is None else jnp.where(mask, y, 0)


def _positions(x: jax.Array, mask: Any) -> tuple[jax.Array, Any]:
    """The input with its padding cleared, and the mask, unless its axes have been pooled away."""
    if mask is None or (mask := checks.boolean_mask(mask)).ndim >= x.ndim == 2:
        return x, None
    if math.prod(x.shape[1:-1]) == 1 and mask.shape != x.shape[: mask.ndim]:
        return x, None
    mask = checks.leading_mask(mask, x.shape)
    return jnp.where(mask, x, 0), mask


class _RunningNorm(_Norm):
    """A norm over `(N, *spatial, channels)` that can keep running statistics for test mode."""

    buffers = ("running_mean", "running_var")
    full_precision = True
    _over_batch: bool

    def __init__(
        self,
        channels: Size,
        activation: Activation,
        affine: bool,
        track_stats: bool,
        momentum: float,
        eps: float,
    ) -> None:
        super().__init__(checks.integers(channels=channels), activation, affine, eps)
        self.running_mean = (
            param(self.shape, zeros) if checks.flag("track_stats", track_stats) else None
        )
        self.running_var = param(self.shape, ones) if track_stats else None
        self.momentum = checks.real("momentum", momentum, 0, 1)

    def __call__(self, x: Any, *, mask: Any = None) -> jax.Array:
        x, mask = _positions(self._input(x), mask)
        if x.ndim < (least := 2 if self._over_batch else 3):
            raise ShapeError(
                f"expected (N, *spatial, C) with at least {least} axes, got shape {x.shape}"
            )
        wide = at_least_f32(x)
        running_mean, running_var = self.running_mean, self.running_var
        if running_mean is not None and running_var is not None and not training_or_warn(self):
            mean, variance = (
                jnp.expand_dims(s, range(x.ndim - 1)) for s in (running_mean, running_var)
            )
            return self._output(_standardised(wide, mean, variance, self.eps), x.dtype, mask)

        axes = tuple(range(0 if self._over_batch else 1, x.ndim - 1))
        count: Any = math.prod(x.shape[axis] for axis in axes)
        if count in (0, 1):  # not `<`, which an exported model's free batch size cannot answer
            raise TooFewValues(
                f"needs more than one value a channel to take a variance, got shape {x.shape}. "
                + ("Use larger batches" if self._over_batch else "Use a larger input")
            )
        if mask is None and name_of(self.activation):  # other functions may hold arrays or layers
            weight = jnp.ones(self.shape) if self.weight is None else self.weight
            bias = jnp.zeros(self.shape) if self.bias is None else self.bias
            scales = (jnp.expand_dims(a, range(x.ndim - 1)) for a in (weight, bias))
            y, mean, variance = standardise(x, *scales, axes, self.eps, self.activation)
            y = note_output(self.activation, y)
        else:
            mean, variance = plain_moments(wide, axes, mask)
            y = self._output(_standardised(wide, mean, variance, self.eps), x.dtype, mask)
        if mask is not None:
            count = jnp.broadcast_to(mask, x.shape).sum(axes, keepdims=True)
        if running_mean is not None and running_var is not None:
            unbiased = variance * (count / jnp.maximum(count - 1, 1))
            self.update(
                running_mean=self._blend(running_mean, mean, count > 1),
                running_var=self._blend(running_var, unbiased, count > 1),
            )
        return y

    def _blend(self, old: jax.Array, new: jax.Array, valid: Any) -> jax.Array:
        """Move a running value toward the mean of the samples' values, where they have one."""
        axes = tuple(range(new.ndim - 1))
        target = masked(jnp.mean, new, axes, valid)
        return jnp.where(jnp.any(valid), (1 - self.momentum) * old + self.momentum * target, old)


class BatchNorm(_RunningNorm):
    """Standardises each channel over the batch and the spatial axes, then scales and shifts it.

    Training uses the batch's statistics, without masked positions, and moves the running ones by
    `momentum` toward them. Test mode uses the running ones, if `track_stats` keeps any.

    Examples:
        >>> y, _ = fl.in_training(lambda m: m([[10.0], [12.0]]))(fl.BatchNorm(1, eps=0))
        >>> y.tolist()
        [[-1.0], [1.0]]
    """

    _over_batch = True

    def __init__(
        self,
        channels: Size,
        activation: Activation = identity,
        *,
        affine: bool = True,
        track_stats: bool = True,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> None:
        super().__init__(channels, activation, affine, track_stats, momentum, eps)


class InstanceNorm(_RunningNorm):
    """Standardises each channel of each sample over the spatial axes. Options are `BatchNorm`'s.

    Examples:
        >>> fl.InstanceNorm(1, eps=0)([[[10.0], [12.0]]]).tolist()
        [[[-1.0], [1.0]]]
    """

    _over_batch = False

    def __init__(
        self,
        channels: Size,
        activation: Activation = identity,
        *,
        affine: bool = False,
        track_stats: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> None:
        super().__init__(channels, activation, affine, track_stats, momentum, eps)


class GroupNorm(_Norm):
    """Standardises each sample over the spatial axes and each of `groups` groups of channels.

    Examples:
        >>> fl.GroupNorm(4, 2, eps=0)([[0.0, 2.0, 5.0, 1.0]]).tolist()
        [[-1.0, 1.0, 1.0, -1.0]]
    """

    full_precision = True

    def __init__(
        self,
        channels: Size,
        groups: int,
        activation: Activation = identity,
        *,
        affine: bool = True,
        eps: float = 1e-5,
    ) -> None:
        count, self.groups = checks.integers(channels=channels, groups=groups)
        if count % groups:
            raise ValueError(f"groups must divide the {count} channels, got {groups} groups")
        super().__init__((count,), activation, affine, eps)

    def __call__(self, x: Any, *, mask: Any = None) -> jax.Array:
        x, mask = _positions(self._input(x), mask)
        if x.ndim < 2:
            raise ShapeError(f"expected (N, *spatial, C), got shape {x.shape}; add a batch axis")
        grouped = at_least_f32(x).reshape(*x.shape[:-1], self.groups, x.shape[-1] // self.groups)
        axes = (*range(1, x.ndim - 1), x.ndim)
        mean, variance = plain_moments(grouped, axes, None if mask is None else mask[..., None])
        return self._output(
            _standardised(grouped, mean, variance, self.eps).reshape(x.shape), x.dtype, mask
        )


def _shape(size: Size | Sequence[int]) -> tuple[int, ...]:
    return checks.sizes("size", size if isinstance(size, Sequence) else (size,))


class LayerNorm(_Norm):
    """Standardises over the last axis, or over the last axes if `size` is a tuple.

    Examples:
        >>> fl.LayerNorm(2, eps=0)([[1.0, 3.0]]).tolist()
        [[-1.0, 1.0]]
    """

    def __init__(
        self,
        size: Size | Sequence[int],
        activation: Activation = identity,
        *,
        affine: bool = True,
        bias: bool = True,
        eps: float = 1e-5,
    ) -> None:
        super().__init__(_shape(size), activation, affine, eps, bias)

    def __call__(self, x: Any) -> jax.Array:
        x = self._input(x)
        wide = at_least_f32(x)
        mean, variance = moments(wide, tuple(range(x.ndim - len(self.shape), x.ndim)))
        return self._output(_standardised(wide, mean, variance, self.eps), x.dtype)


class RMSNorm(_Norm):
    """`x / sqrt(mean(x**2) + eps) * weight` over the last axis, or axes if `size` is a tuple.

    Examples:
        >>> fl.RMSNorm(2, eps=0)([[2.0, -2.0]]).tolist()
        [[1.0, -1.0]]
    """

    def __init__(
        self,
        size: Size | Sequence[int],
        activation: Activation = identity,
        *,
        affine: bool = True,
        eps: float = 1e-5,
    ) -> None:
        super().__init__(_shape(size), activation, affine, eps, bias=False)

    def __call__(self, x: Any) -> jax.Array:
        x = self._input(x)
        wide = at_least_f32(x)
        power = jnp.square(wide).mean(range(-len(self.shape), 0), keepdims=True)
        return self._output(_standardised(wide, 0, power, self.eps), x.dtype)
