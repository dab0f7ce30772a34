"""Losses for items that each have one score, and one of two labels."""

from typing import Any

import jax
import jax.numpy as jnp

from fluxlike import checks
from fluxlike.losses.items import Agg, Items, focus, pairs, times, xlogy
from fluxlike.losses.wrapper import loss
from fluxlike.provenance import warn_if_output_of


@loss
def binarycrossentropy(
    prediction: Any, target: Any, *, agg: Agg = jnp.mean, mask: Any = None, eps: float | None = None
) -> jax.Array:
    """`-target * log(prediction + eps) - (1 - target) * log(1 - prediction + eps)`.

    Args:
        prediction: Probabilities, such as `sigmoid` gives, of any shape.
        target: Labels of 0 and 1, or probabilities, in the same shape.
        agg: Joins the items' losses, as `jnp.mean` and `jnp.sum` do. None keeps them apart.
        mask: Booleans over the target's leading axes, True where an item counts. A mean is over
            those items only.
        eps: Keeps the logarithm finite at zero. None means float32's epsilon, or float64's for such
            a prediction.

    Returns:
        A scalar. With `agg=None`, the losses in the prediction's shape, and zero where masked.

    Examples:
        >>> round(float(fl.binarycrossentropy([0.5], [1])), 3)
        0.693
    """
    items = pairs(prediction, target, mask, binary=True)
    p, y, eps = items.probabilities("use logitbinarycrossentropy"), items.target, items.eps(eps)
    # The barrier keeps XLA from folding 1 + eps, which would round eps away at p = 1.
    miss = jax.lax.optimization_barrier(1 - p)
    return items.total(-xlogy(y, p + eps) - xlogy(1 - y, miss + eps), agg)


@loss
def logitbinarycrossentropy(
    prediction: Any, target: Any, *, agg: Agg = jnp.mean, mask: Any = None
) -> jax.Array:
    """`binarycrossentropy(sigmoid(prediction), target)`, computed stably from the logits.

    Args:
        prediction: Logits, which are scores before any `sigmoid`, of any shape.
        target: Labels of 0 and 1, or probabilities, in the same shape.
        agg: Joins the items' losses, as `jnp.mean` and `jnp.sum` do. None keeps them apart.
        mask: Booleans over the target's leading axes, True where an item counts. A mean is over
            those items only.

    Returns:
        A scalar. With `agg=None`, the losses in the prediction's shape, and zero where masked.

    Examples:
        >>> round(float(fl.logitbinarycrossentropy([0.0], [1])), 3)
        0.693
    """
    warn_if_output_of("sigmoid", prediction, "binarycrossentropy")
    items = pairs(prediction, target, mask, binary=True)
    x, y = items.prediction, items.target
    return items.total(times(y, jax.nn.softplus(-x)) + times(1 - y, jax.nn.softplus(x)), agg)


@loss
def binary_focal_loss(
    prediction: Any,
    target: Any,
    *,
    agg: Agg = jnp.mean,
    mask: Any = None,
    gamma: float = 2.0,
    eps: float | None = None,
) -> jax.Array:
    """`-(1 - p)**gamma * log(p)`, where `p` is the probability given to the true label.

    Args:
        prediction: Probabilities, such as `sigmoid` gives, of any shape.
        target: Labels of 0 and 1, or probabilities, in the same shape.
        agg: Joins the items' losses, as `jnp.mean` and `jnp.sum` do. None keeps them apart.
        mask: Booleans over the target's leading axes, True where an item counts. A mean is over
            those items only.
        gamma: The larger it is, the less an item counts that is already predicted well. With 0 this
            is the cross-entropy.
        eps: Keeps the logarithm finite at zero. None means float32's epsilon, or float64's for such
            a prediction.

    Returns:
        A scalar. With `agg=None`, the losses in the prediction's shape, and zero where masked.

    Examples:
        >>> round(float(fl.binary_focal_loss([0.5], [1])), 3)
        0.173
    """
    items = pairs(prediction, target, mask, binary=True)
    q, y, eps = items.probabilities("apply sigmoid first"), items.target, items.eps(eps)
    p = y * (q + eps) + (1 - y) * (1 - (q + eps))
    p = jnp.where(jnp.abs(p) <= eps, p - jax.lax.stop_gradient(p) + eps, p)  # eps took it past zero
    return items.total(-focus(1 - p, gamma) * jnp.log(p), agg)


def _hinge(items: Items) -> jax.Array:
    checks.doubt(
        (items.target == 0) | (jnp.abs(items.target) > 1),
        "a hinge loss takes labels of -1 and 1, and got others. For labels of 0 and 1, pass "
        "2 * target - 1",
    )
    return jax.nn.relu(1 - items.prediction * items.target)


@loss
def hinge_loss(prediction: Any, target: Any, *, agg: Agg = jnp.mean, mask: Any = None) -> jax.Array:
    """`max(0, 1 - prediction * target)`, for targets of -1 and 1.

    Args:
        prediction: Scores of any shape, whose sign is the predicted label.
        target: Labels of -1 and 1, in the same shape.
        agg: Joins the items' losses, as `jnp.mean` and `jnp.sum` do. None keeps them apart.
        mask: Booleans over the target's leading axes, True where an item counts. A mean is over
            those items only.

    Returns:
        A scalar. With `agg=None`, the losses in the prediction's shape, and zero where masked.

    Examples:
        >>> fl.hinge_loss([2.0, 2.0], [1, -1], agg=None).tolist()
        [0.0, 3.0]
    """
    items = pairs(prediction, target, mask)
    return items.total(_hinge(items), agg)


@loss
def squared_hinge_loss(
    prediction: Any, target: Any, *, agg: Agg = jnp.mean, mask: Any = None
) -> jax.Array:
    """`max(0, 1 - prediction * target) ** 2`, for targets of -1 and 1.

    Args:
        prediction: Scores of any shape, whose sign is the predicted label.
        target: Labels of -1 and 1, in the same shape.
        agg: Joins the items' losses, as `jnp.mean` and `jnp.sum` do. None keeps them apart.
        mask: Booleans over the target's leading axes, True where an item counts. A mean is over
            those items only.

    Returns:
        A scalar. With `agg=None`, the losses in the prediction's shape, and zero where masked.

    Examples:
        >>> fl.squared_hinge_loss([2.0, 2.0], [1, -1], agg=None).tolist()
        [0.0, 9.0]
    """
    items = pairs(prediction, target, mask)
    return items.total(_hinge(items) ** 2, agg)


@loss
def siamese_contrastive_loss(
    prediction: Any, target: Any, *, agg: Agg = jnp.mean, mask: Any = None, margin: float = 1.0
) -> jax.Array:
    """`(1 - target) * d**2 + target * max(0, margin - d)**2`, for distances `d` within pairs.

    Args:
        prediction: The distance between the two members of each pair, in any shape.
        target: 0 for a pair that is alike and 1 for one that is not, in the same shape.
        agg: Joins the items' losses, as `jnp.mean` and `jnp.sum` do. None keeps them apart.
        mask: Booleans over the target's leading axes, True where an item counts. A mean is over
            those items only.
        margin: The distance beyond which an unlike pair has no loss.

    Returns:
        A scalar. With `agg=None`, the losses in the prediction's shape, and zero where masked.

    Examples:
        >>> fl.siamese_contrastive_loss([0.25, 0.25], [0, 1], agg=None).tolist()
        [0.0625, 0.5625]
    """
    items, margin = pairs(prediction, target, mask, binary=True), checks.real("margin", margin)
    d, y = items.prediction, items.target
    return items.total((1 - y) * d**2 + y * jax.nn.relu(margin - d) ** 2, agg)
