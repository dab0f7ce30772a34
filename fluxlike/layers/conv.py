"""Convolutions of any rank, over `(N, *spatial, channels)`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fluxlike.compiling.plain_calls import compiled
from fluxlike.core.errors import InputError, ShapeError
from fluxlike.core.layer import Layer, Size
from fluxlike.inputs import checks, masks
from fluxlike.inputs.convert import as_float
from fluxlike.kernels.conv import Geometry, correlate
from fluxlike.kernels.meshes import whole
from fluxlike.layers.activation_functions import Activation, identity
from fluxlike.layers.basic import activate, new_bias, plus_bias
from fluxlike.layers.image_checks import Pad, check_fit, check_image, padding
from fluxlike.layers.initialisers import Init, glorot_uniform, param

PerAxis = int | Sequence[int]


class _Convolution(Layer):
    """The options and checks that all convolutions share."""

    _flips = True
    _transposed = False

    def __init__(
        self,
        kernel: Sequence[int],
        in_channels: Size,
        out_channels: Size,
        activation: Activation = identity,
        *,
        stride: PerAxis = 1,
        pad: Pad = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: Any = True,
        init: Init = glorot_uniform,
        key: jax.Array | None = None,
    ) -> None:
        kernel = checks.sizes("the kernel", kernel)
        inputs, outputs, groups = checks.integers(
            in_channels=in_channels, out_channels=out_channels, groups=groups
        )
        if inputs % groups or outputs % groups:
            raise InputError(
                f"groups must divide both channel counts, {inputs} and {outputs}; got {groups}"
            )
        self.stride = checks.per_axis("stride", stride, len(kernel))
        self.dilation = checks.per_axis("dilation", dilation, len(kernel))
        axes = zip(kernel, self.stride, self.dilation, strict=True)
        self.pad = padding(pad, [(k - (s if self._transposed else 1)) * d for k, s, d in axes])
        self.groups = groups
        narrow, wide = (outputs, inputs) if self._transposed else (inputs, outputs)
        self.weight = param((*kernel, narrow // groups, wide), init, key=key)
        self.bias = new_bias(bias, outputs, self.weight.dtype)
        self.activation = checks.function("activation", activation)

    def _span(self) -> list[int]:
        """How far the dilated kernel reaches along each axis."""
        return [(k - 1) * d + 1 for k, d in zip(self.weight.shape[:-2], self.dilation, strict=True)]

    def _correlate(self, x: jax.Array) -> jax.Array:
        rank = self.weight.ndim - 2
        check_image(x, rank, self.weight.shape[-2] * self.groups)
        check_fit(x, self._span(), self.pad)
        weight = jnp.flip(self.weight, range(rank)) if self._flips else self.weight
        geometry = Geometry(self.stride, self.pad, self.dilation, self.groups)
        return correlate(x, weight.astype(x.dtype), geometry)

    @compiled
    def __call__(self, x: Any, *, mask: Any = None) -> jax.Array:
        """Convolve a batch.

        Args:
            x: `(N, *spatial, in_channels)`. Channels come last; `from_layout` converts other
                orders.
            mask: Booleans over the leading axes, such as `(N, T)`. Where it is False, the input is
                read as zeros.

        Returns:
            An array of shape `(N, *new_spatial, out_channels)`.
        """
        x = as_float(x, self.weight.dtype, mask)
        x = masks.zeroed(x, masks.leading(mask, x.shape))
        return activate(self.activation, plus_bias(self._correlate(x), self.bias))


class Conv(_Convolution):
    """A true convolution: the kernel is flipped, as in Flux. For PyTorch's, see `CrossCor`.

    A spatial axis of size `n` with padding `(low, high)` becomes
    `(n + low + high - (kernel - 1) * dilation - 1) // stride + 1`.

    Args:
        kernel: One size for each spatial axis: `(3,)` for sequences, `(3, 3)` for images.
        in_channels: The size of the input's last axis, or `...` for `autosize` to fill in.
        out_channels: The size of the output's last axis.
        activation: A function applied to the result.
        stride: The step between windows: one integer, or one for each axis.
        pad: The zeros added around the input: an integer, an integer or `(low, high)` pair for each
            axis, or `"same"`. That is a total of `(kernel - 1) * dilation`, with the larger half at
            the low end.
        dilation: The step between the kernel's taps: one integer, or one for each axis.
        groups: Splits the channels into this many groups, each convolved alone. It must divide both
            channel counts.
        bias: Whether to learn a bias, which starts at zero, or an array of its first values.
        init: An initialiser, such as `kaiming_normal`, or an array to start from, of shape
            `(*kernel, in_channels / groups, out_channels)`.
        key: A JAX random key for the initial weights. None draws from the stream that `seed` sets.

    Examples:
        >>> fl.Conv((3, 3), 1, 8, fl.relu, pad="same", stride=2)(jnp.ones((5, 28, 28, 1))).shape
        (5, 14, 14, 8)
    """


class CrossCor(_Convolution):
    """`Conv` without the flip of the kernel: what PyTorch and Keras call a convolution.

    Args:
        kernel: One size for each spatial axis: `(3,)` for sequences, `(3, 3)` for images.
        in_channels: The size of the input's last axis, or `...` for `autosize` to fill in.
        out_channels: The size of the output's last axis.
        activation: A function applied to the result.
        stride: The step between windows: one integer, or one for each axis.
        pad: The zeros added around the input: an integer, an integer or `(low, high)` pair for each
            axis, or `"same"`. That is a total of `(kernel - 1) * dilation`, with the larger half at
            the low end.
        dilation: The step between the kernel's taps: one integer, or one for each axis.
        groups: Splits the channels into this many groups, each convolved alone. It must divide both
            channel counts.
        bias: Whether to learn a bias, which starts at zero, or an array of its first values.
        init: An initialiser, such as `kaiming_normal`, or an array to start from, of shape
            `(*kernel, in_channels / groups, out_channels)`.
        key: A JAX random key for the initial weights. None draws from the stream that `seed` sets.

    Examples:
        >>> layer = fl.CrossCor((2,), 1, 1, init=[[[1.0]], [[0.0]]])
        >>> layer([[[1.0], [2.0], [3.0]]]).ravel().tolist()
        [1.0, 2.0]
    """

    _flips = False


class DepthwiseConv(Conv):
    """A `Conv` with one group for each input channel, so that channels are not mixed.

    Args:
        kernel: One size for each spatial axis: `(3,)` for sequences, `(3, 3)` for images.
        in_channels: The size of the input's last axis, or `...` for `autosize` to fill in.
        out_channels: The size of the output's last axis, a multiple of `in_channels`.
        activation: A function applied to the result.
        stride: The step between windows: one integer, or one for each axis.
        pad: The zeros added around the input: an integer, an integer or `(low, high)` pair for each
            axis, or `"same"`. That is a total of `(kernel - 1) * dilation`, with the larger half at
            the low end.
        dilation: The step between the kernel's taps: one integer, or one for each axis.
        bias: Whether to learn a bias, which starts at zero, or an array of its first values.
        init: An initialiser, such as `kaiming_normal`, or an array to start from, of shape
            `(*kernel, 1, out_channels)`.
        key: A JAX random key for the initial weights. None draws from the stream that `seed` sets.

    Examples:
        >>> fl.DepthwiseConv((3, 3), 4, 8).weight.shape
        (3, 3, 1, 8)
    """

    def __init__(
        self,
        kernel: Sequence[int],
        in_channels: Size,
        out_channels: Size,
        activation: Activation = identity,
        *,
        stride: PerAxis = 1,
        pad: Pad = 0,
        dilation: PerAxis = 1,
        bias: Any = True,
        init: Init = glorot_uniform,
        key: jax.Array | None = None,
    ) -> None:
        super().__init__(
            kernel,
            in_channels,
            out_channels,
            activation,
            stride=stride,
            pad=pad,
            dilation=dilation,
            groups=checks.integer("in_channels", in_channels),
            bias=bias,
            init=init,
            key=key,
        )


class ConvTranspose(_Convolution):
    """The adjoint of a `Conv` with the same weight and padding, which makes its input larger.

    A spatial axis of size `n` with padding `(low, high)` becomes
    `(n - 1) * stride + (kernel - 1) * dilation + 1 - low - high + outpad`.

    Args:
        kernel: One size for each spatial axis: `(3,)` for sequences, `(3, 3)` for images.
        in_channels: The size of the input's last axis, or `...` for `autosize` to fill in.
        out_channels: The size of the output's last axis.
        activation: A function applied to the result.
        stride: The step in the output between neighbours of the input: one integer, or one for each
            axis.
        pad: What is cut from the ends of the output: an integer, an integer or `(low, high)` pair
            for each axis, or `"same"`. As in Flux, that totals `(kernel - stride) * dilation`. With
            a stride it is less than `Conv`'s `"same"`, so those two are not adjoint; give both the
            same numbers.
        outpad: Extends the output at its high end: one integer, or one for each axis.
        dilation: The step between the kernel's taps: one integer, or one for each axis.
        groups: Splits the channels into this many groups, each convolved alone. It must divide both
            channel counts.
        bias: Whether to learn a bias, which starts at zero, or an array of its first values.
        init: An initialiser, such as `kaiming_normal`, or an array to start from, of shape
            `(*kernel, out_channels / groups, in_channels)`.
        key: A JAX random key for the initial weights. None draws from the stream that `seed` sets.

    Examples:
        >>> fl.ConvTranspose((4, 4), 8, 1, stride=2, pad=1)(jnp.ones((5, 7, 7, 8))).shape
        (5, 14, 14, 1)
    """

    _transposed = True

    def __init__(
        self,
        kernel: Sequence[int],
        in_channels: Size,
        out_channels: Size,
        activation: Activation = identity,
        *,
        stride: PerAxis = 1,
        pad: Pad = 0,
        outpad: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: Any = True,
        init: Init = glorot_uniform,
        key: jax.Array | None = None,
    ) -> None:
        super().__init__(
            kernel,
            in_channels,
            out_channels,
            activation,
            stride=stride,
            pad=pad,
            dilation=dilation,
            groups=groups,
            bias=bias,
            init=init,
            key=key,
        )
        self.outpad = checks.per_axis("outpad", outpad, len(kernel), least=0)

    def _correlate(self, x: jax.Array) -> jax.Array:
        *kernel, outputs, inputs = self.weight.shape
        check_image(x, len(kernel), inputs)
        axes = list(zip(self._span(), self.pad, self.outpad, strict=True))
        pad = tuple((span - 1 - low, span - 1 - high + extra) for span, (low, high), extra in axes)
        sizes = [
            (n - 1) * s + span - low - high + extra
            for n, s, (span, (low, high), extra) in zip(
                x.shape[1:-1], self.stride, axes, strict=True
            )
        ]
        if any(size < 1 for size in sizes):
            raise ShapeError(
                f"the padding leaves an output of size {tuple(sizes)} for shape {x.shape}"
            )
        grouped = whole(self.weight).reshape(*kernel, outputs, self.groups, inputs // self.groups)
        weight = grouped.swapaxes(-1, -3).reshape(*kernel, inputs // self.groups, -1)
        geometry = Geometry((1,) * len(kernel), pad, self.dilation, self.groups, self.stride)
        return correlate(x, weight.astype(x.dtype), geometry)
