"""Layers that standardise their input. Statistics are taken in at least float32."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fluxlike.compiling.plain_calls import compiled
from fluxlike.core.arrays import at_least_f32, is_inexact
from fluxlike.core.errors import InputError, InputTypeError, ShapeError, TooFewValues, public
from fluxlike.core.layer import Layer, Size
from fluxlike.core.names import named
from fluxlike.inputs import checks, masks, value_checks
from fluxlike.inputs.convert import as_float, host_or_jax
from fluxlike.kernels.norm import standardise, statistics_scope
from fluxlike.kernels.precision import broadcast
from fluxlike.kernels.reduce import average, group_moments, masked, moments, plain_moments, squared
from fluxlike.layers.activation_functions import Activation, identity
from fluxlike.layers.basic import activate, new_bias, plus_bias
from fluxlike.layers.initialisers import ones, param, zeros
from fluxlike.metrics.probabilities import note_output
from fluxlike.passes.mode_warning import training_or_warn


def _standardised(x: jax.Array, mean: Any, variance: jax.Array, eps: float) -> jax.Array:
    return (x - mean) * jax.lax.rsqrt(variance + eps)


def _refuse_one_value(count: Any, shape: tuple[int, ...]) -> None:
    if count == 1:
        raise ShapeError(
            f"a norm would standardise one value at a time in an input of shape {shape}, which "
            "gives zeros whatever the input. Use more features or fewer groups, or remove it"
        )


def _one_value_left(_: Any, position: Any) -> str:
    what = "batch" if position == () else "row"
    where = "" if position == () else f" in {value_checks.row(position)}"
    return (
        f"the mask leaves one value to standardise{where}, which gives zero whatever it is. A "
        f"variance needs two. Leave out such a {what}, or mask all of it"
    )


def _counted(x: jax.Array, axes: tuple[int, ...], mask: Any) -> tuple[jax.Array, Any]:
    """The input, and how many values each statistic is over. A mask must not leave just one."""
    if mask is None:
        return x, math.prod(x.shape[axis] for axis in axes)
    count = jnp.broadcast_to(mask, x.shape).sum(axes, keepdims=True)
    if any(mask.shape[axis] == 1 and x.shape[axis] != 1 for axis in axes):
        return x, count  # the mask keeps several values at a time
    lone = (count == 1).any(tuple(range(0 if 0 in axes else 1, x.ndim)))
    good = value_checks.require(lambda lone: ~lone, lone, _one_value_left)
    return value_checks.nan_unless(x, good), count


@named
@public
def normalise(x: Any, *, axis: int | Sequence[int] = -1, eps: float = 1e-5) -> jax.Array:
    """`(x - mean) / sqrt(variance + eps)` along an axis, with the biased variance.

    Args:
        x: An array of any shape.
        axis: The axis or axes over which the mean and the variance are taken.
        eps: Added to the variance, so that nothing is divided by zero.

    Returns:
        An array of the same shape.

    Examples:
        >>> fl.normalise([1.0, 3.0], eps=0).tolist()
        [-1.0, 1.0]
    """
    x = as_float(x)
    wide, axes = at_least_f32(x), normalize_axis_tuple(axis, x.ndim)
    _refuse_one_value(math.prod(x.shape[a] for a in axes), x.shape)
    mean, variance = plain_moments(wide, axes)
    return _standardised(wide, mean, variance, checks.real("eps", eps)).astype(x.dtype)


class _Norm(Layer):
    """The scale, shift and activation that follow a standardisation."""

    def __init__(
        self,
        shape: tuple[int, ...],
        activation: Activation,
        affine: bool,
        eps: float,
        bias: Any = True,
    ) -> None:
        self.shape = shape
        self.weight = param(shape, ones) if checks.flag("affine", affine) else None
        if not affine and np.ndim(bias):
            raise InputError("with affine=False there is no bias to give values to")
        self.bias = new_bias(bias if affine else False, shape, jnp.float32)
        self.activation = checks.function("activation", activation)
        self.eps = checks.real("eps", eps)

    def _input(self, x: Any, mask: Any) -> jax.Array:
        x = host_or_jax(x, mask=mask)
        dtype = jnp.float32 if self.weight is None else self.weight.dtype
        # Arrays kept in float32 for their own sake must not widen a half-precision model.
        own = self.weight is None or (self.full_precision and x.dtype.itemsize == 2)
        x = as_float(x, x.dtype if own and is_inexact(x) else dtype)
        checks.features(x, self.shape)
        return x

    def _output(self, y: jax.Array, dtype: Any, mask: Any = None) -> jax.Array:
        if self.weight is not None:
            y = y * broadcast(self.weight, y.shape)
        y = activate(self.activation, plus_bias(y, self.bias).astype(dtype))
        return masks.zeroed(y, mask)


def _positions(x: jax.Array, mask: Any) -> tuple[jax.Array, Any]:
    """The input with zeros for its padding, and the mask with as many axes.

    A chain hands its `(N, T)` mask on after the positions have been pooled away. Then a row counts
    if any of its positions did.
    """
    if mask is None:
        return x, None
    mask = masks.boolean(mask)
    pooled = math.prod(x.shape[1:-1]) == 1 and (x.ndim == 2 or not masks.fits(mask, x.shape))
    if x.ndim == 2 and mask.shape == x.shape:
        value_checks.warn_if(
            mask != mask[:, :1],
            f"a norm got a mask of its input's own shape, {x.shape}, and reads it as that of "
            "sequences that were pooled: a row counts if any of it is True. If that is meant, put "
            "the norm before flatten. To mask single values, pass x[:, None] and mask[:, None]",
        )
    mask = masks.rows(mask, x.shape) if pooled else masks.leading(mask, x.shape)
    return masks.zeroed(x, mask), mask


@functools.partial(jax.jit, static_argnums=3)
def _blend(old: jax.Array, new: jax.Array, valid: Any, momentum: float) -> jax.Array:
    """Move a running value toward the mean of the samples' values, where they have one."""
    target = masked(jnp.mean, new, valid, axis=tuple(range(new.ndim - 1)))
    return jnp.where(jnp.any(valid), (1 - momentum) * old + momentum * target, old)


def _per_channel(values: Any, x: jax.Array) -> jax.Array:
    return jnp.expand_dims(values, range(x.ndim - 1))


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
        track_stats = checks.flag("track_stats", track_stats)
        self.running_mean = param(self.shape, zeros) if track_stats else None
        self.running_var = param(self.shape, ones) if track_stats else None
        self.momentum = checks.real("momentum", momentum, 0, 1)

    @compiled
    def __call__(self, x: Any, *, mask: Any = None) -> jax.Array:
        """Standardise a batch, and in training update any running statistics.

        Args:
            x: `(N, *spatial, channels)`. A `BatchNorm` also takes `(N, channels)`.
            mask: Booleans over the leading axes, such as `(N, T)`. Positions where it is False are
                left out of the statistics, and give zeros.

        Returns:
            An array of the same shape.
        """
        x, mask = _positions(self._input(x, mask), mask)
        if x.ndim < (least := 2 if self._over_batch else 3):
            raise ShapeError(
                f"expected (N, *spatial, C) with at least {least} axes, got shape {x.shape}"
            )
        if self.running_mean is not None and jnp.iscomplexobj(x):
            raise InputTypeError(
                "running statistics are real; for complex input pass track_stats=False"
            )
        if self.running_mean is None or training_or_warn(self):
            return masks.zeroed(self._by_own_statistics(x, mask), mask)
        mean, variance = (_per_channel(s, x) for s in (self.running_mean, self.running_var))
        return self._output(_standardised(at_least_f32(x), mean, variance, self.eps), x.dtype, mask)

    def _by_own_statistics(self, x: jax.Array, mask: Any) -> jax.Array:
        axes = tuple(range(0 if self._over_batch else 1, x.ndim - 1))
        # Not `<`, which an exported model's free batch size cannot answer.
        if math.prod(x.shape[axis] for axis in axes) in (0, 1):
            raise TooFewValues(
                f"needs more than one value a channel to take a variance, got shape {x.shape}. "
                + ("Use larger batches" if self._over_batch else "Use a larger input")
            )
        with statistics_scope(axes):
            x, count = _counted(x, axes, mask)
        weight = _per_channel(jnp.ones(self.shape) if self.weight is None else self.weight, x)
        bias = _per_channel(jnp.zeros(self.shape) if self.bias is None else self.bias, x)
        y, mean, variance = standardise(x, weight, bias, axes, self.eps, self.activation, mask)
        if self.running_mean is not None:
            with statistics_scope(axes):
                unbiased = variance * (count / jnp.maximum(count - 1, 1))
                self.update(
                    running_mean=_blend(self.running_mean, mean, count > 1, self.momentum),
                    running_var=_blend(self.running_var, unbiased, count > 1, self.momentum),
                )
        return note_output(self.activation, y)


class BatchNorm(_RunningNorm):
    """Standardises each channel over the batch and the spatial axes, then scales and shifts it.

    Training uses the batch's statistics, and moves the buffers `running_mean` and `running_var`
    toward them. Test mode uses those buffers.

    Args:
        channels: The size of the input's last axis, or `...` for `autosize` to fill in.
        activation: A function applied to the result.
        affine: Whether to learn a scale and a shift for each channel, which start at one and zero.
        track_stats: Whether to keep a running mean and variance for test mode. Without them, test
            mode too uses the input's own statistics.
        momentum: The share of the way that each training call moves the running statistics toward
            its own, as in PyTorch.
        eps: Added to the variance, so that nothing is divided by zero.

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
    """Standardises each channel of each sample over the spatial axes.

    Args:
        channels: The size of the input's last axis, or `...` for `autosize` to fill in.
        activation: A function applied to the result.
        affine: Whether to learn a scale and a shift for each channel, which start at one and zero.
        track_stats: Whether to keep a running mean and variance for test mode. Without them, test
            mode too uses the input's own statistics.
        momentum: The share of the way that each training call moves the running statistics toward
            its own, as in PyTorch.
        eps: Added to the variance, so that nothing is divided by zero.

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

    Args:
        channels: The size of the input's last axis, or `...` for `autosize` to fill in.
        groups: The number of groups of neighbouring channels. It must divide `channels`.
        activation: A function applied to the result.
        affine: Whether to learn a scale and a shift for each channel, which start at one and zero.
        eps: Added to the variance, so that nothing is divided by zero.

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
            raise InputError(f"groups must divide the {count} channels, got {groups} groups")
        super().__init__((count,), activation, affine, eps)

    @compiled
    def __call__(self, x: Any, *, mask: Any = None) -> jax.Array:
        """Standardise each sample, in the same way in training and in test mode.

        Args:
            x: `(N, *spatial, channels)`, or `(N, channels)`.
            mask: Booleans over the leading axes, such as `(N, T)`. Positions where it is False are
                left out of the statistics, and give zeros.

        Returns:
            An array of the same shape.
        """
        x, mask = _positions(self._input(x, mask), mask)
        if x.ndim < 2:
            raise ShapeError(f"expected (N, *spatial, C), got shape {x.shape}; add a batch axis")
        shape = (*x.shape[:-1], self.groups, x.shape[-1] // self.groups)
        wide, axes = at_least_f32(x), (*range(1, x.ndim - 1), x.ndim)
        _refuse_one_value(math.prod(shape[axis] for axis in axes), x.shape)
        if mask is None and x.ndim > 2:
            mean, variance = group_moments(wide, self.groups)
            return self._output(_standardised(wide, mean, variance, self.eps), x.dtype)
        kept = mask
        if mask is not None:
            kept = (
                mask[..., None]
                if mask.shape[-1] == 1
                else mask.reshape(*mask.shape[:-1], *shape[-2:])
            )
        grouped, _ = _counted(wide.reshape(shape), axes, kept)
        mean, variance = plain_moments(grouped, axes, kept)
        return self._output(
            _standardised(grouped, mean, variance, self.eps).reshape(x.shape), x.dtype, mask
        )


def _shape(size: Size | Sequence[int]) -> tuple[int, ...]:
    return checks.sizes("size", size if isinstance(size, Sequence) else (size,))


def _last_axes(x: jax.Array, count: int, mask: Any) -> tuple[jax.Array, tuple[int, ...], Any]:
    """The input made safe, its last `count` axes, and the mask if it reaches into those."""
    axes = tuple(range(x.ndim - count, x.ndim))
    if count == 1 or mask is None or np.ndim(mask) <= axes[0]:
        return masks.zero_unsafe_padding(x, mask), axes, None
    mask = masks.windowed(mask, x.shape)
    return masks.zeroed(x, mask), axes, mask


class LayerNorm(_Norm):
    """Standardises over the last axis or axes, then scales and shifts each value.

    Args:
        size: The size of the last axis, or a tuple with the sizes of the last axes.
        activation: A function applied to the result.
        affine: Whether to learn a scale and a shift of shape `size`, which start at one and zero.
        bias: Whether `affine` includes the shift, or an array of its first values.
        eps: Added to the variance, so that nothing is divided by zero.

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
        bias: Any = True,
        eps: float = 1e-5,
    ) -> None:
        super().__init__(_shape(size), activation, affine, eps, bias)

    @compiled
    def __call__(self, x: Any, *, mask: Any = None) -> jax.Array:
        """Standardise the last axes, in the same way in training and in test mode.

        Args:
            x: `(..., *size)`.
            mask: Booleans over the leading axes, such as `(N, T)`. If `size` has several axes and
                the mask reaches into them, positions where it is False are left out of the
                statistics, and give zeros.

        Returns:
            An array of the same shape.
        """
        x, axes, mask = _last_axes(self._input(x, mask), len(self.shape), mask)
        _refuse_one_value(math.prod(self.shape), x.shape)
        wide, _ = _counted(at_least_f32(x), axes, mask)
        mean, variance = moments(wide, axes) if mask is None else plain_moments(wide, axes, mask)
        return self._output(_standardised(wide, mean, variance, self.eps), x.dtype, mask)


class RMSNorm(_Norm):
    """`x / sqrt(mean(x**2) + eps) * weight` over the last axis or axes.

    Args:
        size: The size of the last axis, or a tuple with the sizes of the last axes.
        activation: A function applied to the result.
        affine: Whether to learn `weight`, of shape `size`, which starts at one.
        eps: Added to the mean square, so that nothing is divided by zero.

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

    @compiled
    def __call__(self, x: Any, *, mask: Any = None) -> jax.Array:
        """Rescale the last axes, in the same way in training and in test mode.

        Args:
            x: `(..., *size)`.
            mask: Booleans over the leading axes, such as `(N, T)`. If `size` has several axes and
                the mask reaches into them, positions where it is False are left out of the
                statistics, and give zeros.

        Returns:
            An array of the same shape.
        """
        x, axes, mask = _last_axes(self._input(x, mask), len(self.shape), mask)
        wide = at_least_f32(x)
        power = average(squared(wide), axes, mask)
        return self._output(_standardised(wide, 0, power, self.eps), x.dtype, mask)
