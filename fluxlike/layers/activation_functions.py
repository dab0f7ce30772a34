"""Activation functions, under NNlib's names. They take arrays, lists or numbers."""

import functools
import math
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

import jax
import jax.numpy as jnp

from fluxlike.compiling.plain_calls import call_function
from fluxlike.core.arrays import at_least_f32, is_half
from fluxlike.core.names import named
from fluxlike.inputs import checks
from fluxlike.inputs.convert import as_float
from fluxlike.kernels.activations import recomputing
from fluxlike.metrics.probabilities import note_output

P = ParamSpec("P")
Activation = Callable[..., Any]


def _activation(
    formula: Callable[Concatenate[jax.Array, P], jax.Array],
) -> Callable[Concatenate[Any, P], jax.Array]:
    def of_data(x: Any, /, *args: Any, **kwargs: Any) -> jax.Array:
        return formula(as_float(x), *args, **kwargs)

    @functools.wraps(formula)
    def activation(x: Any, /, *args: P.args, **kwargs: P.kwargs) -> jax.Array:
        return note_output(activation, call_function(of_data, x, *args, **kwargs))

    return named(activation)


@named
def identity(x: Any) -> Any:
    """`x`, unchanged.

    Args:
        x: Any value.

    Returns:
        The same object.

    Examples:
        >>> fl.identity(2.0)
        2.0
    """
    return x


@_activation
def sigmoid(x: jax.Array) -> jax.Array:
    """`1 / (1 + exp(-x))`.

    Args:
        x: An array of any shape.

    Returns:
        Values between 0 and 1, in the same shape.

    Examples:
        >>> round(float(fl.sigmoid(0.0)), 3)
        0.5
    """
    return jax.nn.sigmoid(x)


@_activation
def tanh(x: jax.Array) -> jax.Array:
    """The hyperbolic tangent.

    Args:
        x: An array of any shape.

    Returns:
        Values between -1 and 1, in the same shape.

    Examples:
        >>> round(float(fl.tanh(1.0)), 3)
        0.762
    """
    return jnp.tanh(x)


@_activation
def relu(x: jax.Array) -> jax.Array:
    """`max(0, x)`, with gradient 0 at 0.

    Args:
        x: An array of any shape.

    Returns:
        An array of the same shape.

    Examples:
        >>> round(float(fl.relu(-1.0)), 3)
        0.0
    """
    return jax.nn.relu(x)


@_activation
def relu6(x: jax.Array) -> jax.Array:
    """`min(max(0, x), 6)`.

    Args:
        x: An array of any shape.

    Returns:
        An array of the same shape.

    Examples:
        >>> round(float(fl.relu6(7.0)), 3)
        6.0
    """
    return jax.nn.relu6(x)


@_activation
def leakyrelu(x: jax.Array, slope: float = 0.01) -> jax.Array:
    """`x` where it is positive, and `slope * x` elsewhere.

    Args:
        x: An array of any shape.
        slope: The gradient where `x` is negative.

    Returns:
        An array of the same shape.

    Examples:
        >>> round(float(fl.leakyrelu(-1.0)), 3)
        -0.01
    """
    return jnp.where(x > 0, x, slope * x)


@_activation
def elu(x: jax.Array, alpha: float = 1.0) -> jax.Array:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere.

    Args:
        x: An array of any shape.
        alpha: The result tends to `-alpha` as `x` falls.

    Returns:
        An array of the same shape.

    Examples:
        >>> round(float(fl.elu(-1.0)), 3)
        -0.632
    """
    return jax.nn.elu(x, alpha)


@_activation
def celu(x: jax.Array, alpha: float = 1.0) -> jax.Array:
    """`x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere.

    Args:
        x: An array of any shape.
        alpha: The result tends to `-alpha` as `x` falls.

    Returns:
        An array of the same shape.

    Examples:
        >>> round(float(fl.celu(-1.0)), 3)
        -0.632
    """
    return jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) / alpha))


@_activation
def selu(x: jax.Array) -> jax.Array:
    """`1.0507 * elu(x, 1.6733)`, which keeps zero mean and unit variance.

    Args:
        x: An array of any shape.

    Returns:
        An array of the same shape.

    Examples:
        >>> round(float(fl.selu(1.0)), 3)
        1.051
    """
    return jax.nn.selu(x)


# Half of 1 + tanh(u) is sigmoid(2 * u), which takes fewer instructions.
_half_gelu = recomputing(
    lambda x: x * jax.lax.logistic(x * (1 + 0.044715 * x * x) * math.sqrt(8 / math.pi))
)


def _gelu_erf(x: jax.Array) -> jax.Array:
    """As PyTorch has it. `jax.nn.gelu` uses erfc, which a CPU takes several times as long for."""
    return x / 2 * (1 + jax.lax.erf(x * math.sqrt(0.5)))


_half_gelu_erf = recomputing(_gelu_erf)


@_activation
def gelu(x: jax.Array) -> jax.Array:
    """`x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))`; see also `gelu_erf`.

    Args:
        x: An array of any shape.

    Returns:
        An array of the same shape.

    Examples:
        >>> round(float(fl.gelu(1.0)), 3)
        0.841
    """
    return _half_gelu(x) if is_half(x) else jax.nn.gelu(x)


@_activation
def gelu_erf(x: jax.Array) -> jax.Array:
    """The exact GELU, `x / 2 * (1 + erf(x / sqrt(2)))`, which is PyTorch's default.

    Args:
        x: An array of any shape.

    Returns:
        An array of the same shape.

    Examples:
        >>> round(float(fl.gelu_erf(-1.0)), 3)
        -0.159
    """
    return _half_gelu_erf(x) if is_half(x) else _gelu_erf(x)


@_activation
def swish(x: jax.Array) -> jax.Array:
    """`x * sigmoid(x)`, also known as SiLU.

    Args:
        x: An array of any shape.

    Returns:
        An array of the same shape.

    Examples:
        >>> round(float(fl.swish(1.0)), 3)
        0.731
    """
    return jax.nn.silu(x)


@_activation
def mish(x: jax.Array) -> jax.Array:
    """`x * tanh(softplus(x))`.

    Args:
        x: An array of any shape.

    Returns:
        An array of the same shape.

    Examples:
        >>> round(float(fl.mish(1.0)), 3)
        0.865
    """
    return jax.nn.mish(x)


@_activation
def softplus(x: jax.Array) -> jax.Array:
    """`log(1 + exp(x))`.

    Args:
        x: An array of any shape.

    Returns:
        An array of the same shape.

    Examples:
        >>> round(float(fl.softplus(0.0)), 3)
        0.693
    """
    return jax.nn.softplus(x)


@_activation
def softsign(x: jax.Array) -> jax.Array:
    """`x / (1 + abs(x))`.

    Args:
        x: An array of any shape.

    Returns:
        Values between -1 and 1, in the same shape.

    Examples:
        >>> round(float(fl.softsign(1.0)), 3)
        0.5
    """
    return jax.nn.soft_sign(x)


@_activation
def logsigmoid(x: jax.Array) -> jax.Array:
    """`log(sigmoid(x))`.

    Args:
        x: An array of any shape.

    Returns:
        An array of the same shape.

    Examples:
        >>> round(float(fl.logsigmoid(0.0)), 3)
        -0.693
    """
    return jax.nn.log_sigmoid(x)


@_activation
def hardsigmoid(x: jax.Array) -> jax.Array:
    """`clip((x + 3) / 6, 0, 1)`.

    Args:
        x: An array of any shape.

    Returns:
        Values between 0 and 1, in the same shape.

    Examples:
        >>> round(float(fl.hardsigmoid(0.0)), 3)
        0.5
    """
    return jax.nn.hard_sigmoid(x)


@_activation
def hardtanh(x: jax.Array) -> jax.Array:
    """`clip(x, -1, 1)`.

    Args:
        x: An array of any shape.

    Returns:
        Values between -1 and 1, in the same shape.

    Examples:
        >>> round(float(fl.hardtanh(2.0)), 3)
        1.0
    """
    return jax.nn.hard_tanh(x)


@_activation
def hardswish(x: jax.Array) -> jax.Array:
    """`x * hardsigmoid(x)`.

    Args:
        x: An array of any shape.

    Returns:
        An array of the same shape.

    Examples:
        >>> round(float(fl.hardswish(1.0)), 3)
        0.667
    """
    return jax.nn.hard_silu(x)


@_activation
def lisht(x: jax.Array) -> jax.Array:
    """`x * tanh(x)`.

    Args:
        x: An array of any shape.

    Returns:
        An array of the same shape.

    Examples:
        >>> round(float(fl.lisht(1.0)), 3)
        0.762
    """
    return x * jnp.tanh(x)


@_activation
def logcosh(x: jax.Array) -> jax.Array:
    """`log(cosh(x))`, without overflow.

    Args:
        x: An array of any shape.

    Returns:
        An array of the same shape.

    Examples:
        >>> round(float(fl.logcosh(1.0)), 3)
        0.434
    """
    return jnp.logaddexp(x, -x) - math.log(2)


@_activation
def tanhshrink(x: jax.Array) -> jax.Array:
    """`x - tanh(x)`.

    Args:
        x: An array of any shape.

    Returns:
        An array of the same shape.

    Examples:
        >>> round(float(fl.tanhshrink(1.0)), 3)
        0.238
    """
    return x - jnp.tanh(x)


@_activation
def softshrink(x: jax.Array, threshold: float = 0.5) -> jax.Array:
    """`x` moved toward zero by `threshold`, and zero within it.

    Args:
        x: An array of any shape.
        threshold: How far each value moves. It cannot be negative.

    Returns:
        An array of the same shape.

    Examples:
        >>> round(float(fl.softshrink(2.0)), 3)
        1.5
    """
    if isinstance(threshold, int | float):
        checks.real("softshrink's threshold", threshold)
    return jax.nn.relu(x - threshold) - jax.nn.relu(-x - threshold)


@_activation
def trelu(x: jax.Array, threshold: float = 1.0) -> jax.Array:
    """`x` where it exceeds `threshold`, and zero elsewhere.

    Args:
        x: An array of any shape.
        threshold: The largest value that becomes zero.

    Returns:
        An array of the same shape.

    Examples:
        >>> round(float(fl.trelu(0.5)), 3)
        0.0
    """
    return jnp.where(x <= threshold, 0, x)


@_activation
def softmax(x: jax.Array, axis: int = -1) -> jax.Array:
    """`exp(x) / sum(exp(x))` along an axis.

    Args:
        x: Scores, or logits, of any shape.
        axis: The axis of the classes.

    Returns:
        Probabilities in the same shape, which sum to 1 along `axis`.

    Examples:
        >>> fl.softmax([0.0, 0.0]).tolist()
        [0.5, 0.5]
    """
    return jax.nn.softmax(at_least_f32(x), axis).astype(x.dtype)


@_activation
def logsoftmax(x: jax.Array, axis: int = -1) -> jax.Array:
    """`log(softmax(x))` along an axis.

    Args:
        x: Scores, or logits, of any shape.
        axis: The axis of the classes.

    Returns:
        Logarithms of probabilities, in the same shape.

    Examples:
        >>> round(float(fl.logsoftmax([0.0, 0.0])[0]), 3)
        -0.693
    """
    return jax.nn.log_softmax(at_least_f32(x), axis).astype(x.dtype)


@_activation
def logsumexp(x: jax.Array, axis: int | None = -1) -> jax.Array:
    """`log(sum(exp(x)))` along an axis, without overflow.

    Args:
        x: An array of any shape.
        axis: The axis to sum over. None sums over all.

    Returns:
        An array without that axis.

    Examples:
        >>> round(float(fl.logsumexp([0.0, 0.0])), 3)
        0.693
    """
    return jax.nn.logsumexp(at_least_f32(x), axis).astype(x.dtype)


@_activation
def glu(x: jax.Array, axis: int = -1) -> jax.Array:
    """`a * sigmoid(b)`, where `a` and `b` are the two halves of an axis.

    Args:
        x: An array of any shape.
        axis: The axis to split, whose size must be even.

    Returns:
        An array in which that axis is half as long.

    Examples:
        >>> fl.glu([4.0, 0.0]).tolist()
        [2.0]
    """
    a, b = jnp.split(x, 2, axis)
    return a * jax.nn.sigmoid(b)
