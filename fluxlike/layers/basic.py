"""Layers that multiply by a weight: `Dense`, `Scale`, `Bilinear` and `PReLU`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.compiling.plain_calls import compiled
from fluxlike.core.errors import InputTypeError, ShapeError
from fluxlike.core.layer import Layer, Size
from fluxlike.inputs import checks
from fluxlike.inputs.convert import as_float
from fluxlike.kernels.precision import broadcast, einsum, matmul
from fluxlike.layers.activation_functions import Activation, identity
from fluxlike.layers.initialisers import Init, glorot_uniform, ones, param, zeros
from fluxlike.metrics.probabilities import note_output
from fluxlike.onehot import OneHotArray


def new_bias(bias: Any, shape: int | tuple[int, ...], dtype: Any) -> jax.Array | None:
    """Zeros, None, or the array that is given. A JAX array is used as it is, which makes a tie."""
    if np.ndim(bias):
        if np.shape(bias) != (wanted := tuple(np.atleast_1d(shape).tolist())):
            raise ShapeError(f"bias must have shape {wanted}, got {np.shape(bias)}")
        return param(shape, bias, dtype=dtype)
    if not isinstance(bias, bool | np.bool_):
        raise InputTypeError(
            f"bias must be True or False, or an array of shape {shape}; got {bias!r}"
        )
    return param(shape, zeros, dtype=dtype) if bias else None


def plus_bias(y: jax.Array, bias: jax.Array | None) -> jax.Array:
    return y if bias is None else y + broadcast(bias, y.shape)


def activate(activation: Activation, y: jax.Array) -> jax.Array:
    """`activation(y)`. A loss on logits can then tell if it was a softmax or a sigmoid."""
    return note_output(activation, activation(y))


def input_of(weight: jax.Array, x: Any) -> Any:
    """Data that can multiply a weight: in its type, or one-hot, and with the right features."""
    x = x if isinstance(x, OneHotArray) else as_float(x, weight.dtype)
    checks.features(x, weight.shape[:1])
    return x


class Dense(Layer):
    """`activation(x @ weight + bias)`, from `(..., in_features)` to `(..., out_features)`.

    Args:
        in_features: The size of the input's last axis, or `...` for `autosize` to fill in.
        out_features: The size of the output's last axis.
        activation: A function applied to the result.
        bias: Whether to learn a bias, which starts at zero, or an array of its first values.
        init: An initialiser, such as `kaiming_normal`, or an array to start from, of shape
            `(in_features, out_features)`. That is the transpose of PyTorch's and Flux's weight.
        key: A JAX random key for the initial weights. None draws from the stream that `seed` sets.

    Examples:
        >>> fl.Dense(3, 2, fl.relu)(jnp.ones((5, 3))).shape
        (5, 2)
    """

    def __init__(
        self,
        in_features: Size,
        out_features: Size,
        activation: Activation = identity,
        *,
        bias: Any = True,
        init: Init = glorot_uniform,
        key: jax.Array | None = None,
    ) -> None:
        shape = checks.integers(in_features=in_features, out_features=out_features)
        self.weight = param(shape, init, key=key)
        self.bias = new_bias(bias, shape[1], self.weight.dtype)
        self.activation = checks.function("activation", activation)

    @compiled
    def __call__(self, x: Any) -> jax.Array:
        """Apply the layer to the last axis.

        Args:
            x: `(..., in_features)`. For a one-hot array, rows of the weight are looked up.

        Returns:
            An array of shape `(..., out_features)`.
        """
        x = input_of(self.weight, x)
        return activate(self.activation, plus_bias(matmul(x, self.weight), self.bias))


class Scale(Layer):
    """`activation(x * weight + bias)`, elementwise over the last axes.

    Args:
        *shape: The sizes of those axes, which the weight and the bias have too. A size of 1 shares
            one value along its axis.
        activation: A function applied to the result.
        bias: Whether to learn a bias, which starts at zero, or an array of its first values.
        init: An initialiser, such as `kaiming_normal`, or an array to start from, of shape `shape`.
        key: A JAX random key for the initial weights. None draws from the stream that `seed` sets.

    Examples:
        >>> fl.Scale(2)(jnp.array([[1.0, 2.0]])).tolist()
        [[1.0, 2.0]]
    """

    def __init__(
        self,
        *shape: Size,
        activation: Activation = identity,
        bias: Any = True,
        init: Init = ones,
        key: jax.Array | None = None,
    ) -> None:
        if shape and callable(shape[-1]):
            raise InputTypeError("pass the activation by name: Scale(3, activation=relu)")
        self.weight = param(checks.sizes("the shape", shape), init, key=key)
        self.bias = new_bias(bias, self.weight.shape, self.weight.dtype)
        self.activation = checks.function("activation", activation)

    @compiled
    def __call__(self, x: Any) -> jax.Array:
        """Scale and shift each value.

        Args:
            x: `(..., *shape)`.

        Returns:
            An array of the same shape.
        """
        x = as_float(x, self.weight.dtype)
        last = x.shape[-self.weight.ndim :]
        if x.ndim < self.weight.ndim or any(
            n not in (1, m) for n, m in zip(self.weight.shape, last, strict=True)
        ):
            checks.features(x, self.weight.shape)
        y = x * broadcast(self.weight, x.shape)
        return activate(self.activation, plus_bias(y, self.bias))


class Bilinear(Layer):
    """`activation(x @ weight[o] @ y + bias[o])` for each output `o`.

    Args:
        in1: The size of the first input's last axis.
        in2: The size of the second input's last axis.
        out_features: The size of the output's last axis.
        activation: A function applied to the result.
        bias: Whether to learn a bias, which starts at zero, or an array of its first values.
        init: An initialiser, such as `kaiming_normal`, or an array to start from, of shape
            `(out_features, in1, in2)`.
        key: A JAX random key for the initial weights. None draws from the stream that `seed` sets.

    Examples:
        >>> fl.Bilinear(3, 4, 2)(jnp.ones((5, 3)), jnp.ones((5, 4))).shape
        (5, 2)
    """

    def __init__(
        self,
        in1: Size,
        in2: Size,
        out_features: Size,
        activation: Activation = identity,
        *,
        bias: Any = True,
        init: Init = glorot_uniform,
        key: jax.Array | None = None,
    ) -> None:
        shape = checks.integers(out_features=out_features, in1=in1, in2=in2)
        self.weight = param(shape, init, key=key)
        self.bias = new_bias(bias, shape[0], self.weight.dtype)
        self.activation = checks.function("activation", activation)

    @compiled
    def __call__(self, x: Any, y: Any = None) -> jax.Array:
        """Combine two inputs.

        Args:
            x: `(..., in1)`, or a tuple of both inputs.
            y: `(..., in2)`, with the same leading axes as `x`. None uses `x` twice, unless it is a
                tuple.

        Returns:
            An array of shape `(..., out_features)`.
        """
        if y is None:
            x, y = x if isinstance(x, tuple) else (x, x)
        x, y = as_float(x, self.weight.dtype), as_float(y, self.weight.dtype)
        checks.features(x, self.weight.shape[1:2], "first input")
        checks.features(y, self.weight.shape[2:], "second input")
        if x.shape[:-1] != y.shape[:-1]:
            raise ShapeError(
                f"the inputs must have the same batch axes, got {x.shape} and {y.shape}"
            )
        z = einsum("...i,oij,...j->...o", x, self.weight, y)
        return activate(self.activation, plus_bias(z, self.bias))


class PReLU(Layer):
    """`x` where it is positive, and `weight * x` elsewhere: a `leakyrelu` that learns its slope.

    Args:
        channels: The size of the input's last axis, for one weight a channel. With 1, all share
            one.
        slope: The value at which each weight starts.

    Examples:
        >>> fl.PReLU()(jnp.array([-4.0, 4.0])).tolist()
        [-1.0, 4.0]
    """

    def __init__(self, channels: Size = 1, *, slope: float = 0.25) -> None:
        count = checks.integer("channels", channels)
        self.weight: Any = np.full(count, checks.real("slope", slope, -math.inf), np.float32)

    @compiled
    def __call__(self, x: Any) -> jax.Array:
        """Scale the negative values.

        Args:
            x: `(..., channels)`, or any shape if there is one weight.

        Returns:
            An array of the same shape.
        """
        x = as_float(x, self.weight.dtype)
        if self.weight.size > 1:
            checks.features(x, self.weight.shape)
        return jnp.where(x > 0, x, broadcast(self.weight.squeeze(), x.shape) * x)
