"""Losses between numbers, one for each value of the prediction."""

from typing import Any

import jax
import jax.numpy as jnp

from fluxlike import checks
from fluxlike.losses.items import Agg, pairs, xlogy
from fluxlike.losses.wrapper import loss


@loss
def mae(prediction: Any, target: Any, *, agg: Agg = jnp.mean, mask: Any = None) -> jax.Array:
    """The absolute error, `abs(prediction - target)`.

    Args:
        prediction: The model's output, of any shape.
        target: The true values, in the same shape. Nothing is broadcast.
        agg: Joins the items' losses, as `jnp.mean` and `jnp.sum` do. None keeps them apart.
        mask: Booleans over the target's leading axes, True where an item counts. A mean is over
            those items only.

    Returns:
        A scalar. With `agg=None`, the losses in the prediction's shape, and zero where masked.

    Examples:
        >>> float(fl.mae([1.0, 4.0], [1.0, 1.0]))
        1.5
    """
    items = pairs(prediction, target, mask)
    error = items.prediction - items.target
    return items.total(jnp.where(error == 0, 0, jnp.abs(error)), agg)


@loss
def mse(prediction: Any, target: Any, *, agg: Agg = jnp.mean, mask: Any = None) -> jax.Array:
    """The squared error, `abs(prediction - target) ** 2`.

    Args:
        prediction: The model's output, of any shape.
        target: The true values, in the same shape. Nothing is broadcast.
        agg: Joins the items' losses, as `jnp.mean` and `jnp.sum` do. None keeps them apart.
        mask: Booleans over the target's leading axes, True where an item counts. A mean is over
            those items only.

    Returns:
        A scalar. With `agg=None`, the losses in the prediction's shape, and zero where masked.

    Examples:
        >>> float(fl.mse([1.0, 4.0, 9.0], [1.0, 1.0, 1.0], mask=[True, True, False]))
        4.5
    """
    items = pairs(prediction, target, mask)
    error = items.prediction - items.target
    return items.total((error * error.conj()).real, agg)


@loss
def msle(
    prediction: Any, target: Any, *, agg: Agg = jnp.mean, mask: Any = None, eps: float | None = None
) -> jax.Array:
    """The squared logarithmic error, `log((prediction + eps) / (target + eps)) ** 2`.

    Args:
        prediction: The model's output, of any shape, with no negative values.
        target: The true values, in the same shape. Nothing is broadcast.
        agg: Joins the items' losses, as `jnp.mean` and `jnp.sum` do. None keeps them apart.
        mask: Booleans over the target's leading axes, True where an item counts. A mean is over
            those items only.
        eps: Keeps the logarithm finite at zero. None means float32's epsilon, or float64's for such
            a prediction.

    Returns:
        A scalar. With `agg=None`, the losses in the prediction's shape, and zero where masked.

    Examples:
        >>> round(float(fl.msle([np.e], [1.0])), 3)
        1.0
    """
    items = pairs(prediction, target, mask)
    eps = items.eps(eps)
    return items.total(jnp.square(jnp.log((items.prediction + eps) / (items.target + eps))), agg)


@loss
def huber_loss(
    prediction: Any, target: Any, *, agg: Agg = jnp.mean, mask: Any = None, delta: float = 1.0
) -> jax.Array:
    """`error**2 / 2` up to `delta`, and `delta * (abs(error) - delta / 2)` beyond it.

    Args:
        prediction: The model's output, of any shape.
        target: The true values, in the same shape. Nothing is broadcast.
        agg: Joins the items' losses, as `jnp.mean` and `jnp.sum` do. None keeps them apart.
        mask: Booleans over the target's leading axes, True where an item counts. A mean is over
            those items only.
        delta: The size of error at which the loss turns from quadratic to linear.

    Returns:
        A scalar. With `agg=None`, the losses in the prediction's shape, and zero where masked.

    Examples:
        >>> fl.huber_loss([0.5, 3.0], [0.0, 0.0], agg=None).tolist()
        [0.125, 2.5]
    """
    items, delta = pairs(prediction, target, mask), checks.real("delta", delta)
    error = jnp.abs(items.prediction - items.target)
    return items.total(jnp.where(error < delta, error**2 / 2, delta * (error - delta / 2)), agg)


@loss
def poisson_loss(
    prediction: Any, target: Any, *, agg: Agg = jnp.mean, mask: Any = None
) -> jax.Array:
    """`prediction - target * log(prediction)`, for predicted rates and observed counts.

    Args:
        prediction: Positive rates, not their logarithms, of any shape.
        target: The counts, in the same shape.
        agg: Joins the items' losses, as `jnp.mean` and `jnp.sum` do. None keeps them apart.
        mask: Booleans over the target's leading axes, True where an item counts. A mean is over
            those items only.

    Returns:
        A scalar. With `agg=None`, the losses in the prediction's shape, and zero where masked.

    Examples:
        >>> float(fl.poisson_loss([1.0], [3]))
        1.0
    """
    items = pairs(prediction, target, mask)
    return items.total(items.prediction - xlogy(items.target, items.prediction), agg)
