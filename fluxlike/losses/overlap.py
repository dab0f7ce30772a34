"""Losses for segmentation, which measure how far two regions overlap."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from numpy.lib.array_utils import normalize_axis_tuple

from fluxlike import checks, masks
from fluxlike.losses.items import Agg, Items, overlaps
from fluxlike.losses.wrapper import loss

Axes = int | Sequence[int] | None


def _overlap_loss(
    items: Items, shared: jax.Array, whole: jax.Array, smooth: float, axis: Axes, agg: Agg
) -> jax.Array:
    """`1 - (sum(shared) + smooth) / (sum(whole) + smooth)` over some axes, joined by `agg`."""
    if axis is not None:
        axis = normalize_axis_tuple(axis, shared.ndim)
    top, bottom = (masks.zeroed(x, items.mask).sum(axis) + smooth for x in (shared, whole))
    losses = jnp.where(bottom == 0, 0, 1 - top / jnp.where(bottom == 0, 1, bottom))
    # A sample that is all padding has no loss of its own.
    counted = None if items.mask is None or not losses.ndim else items.mask.any(axis)
    return items._replace(mask=counted).total(losses, agg)


@loss
def dice_coeff_loss(
    prediction: Any,
    target: Any,
    *,
    agg: Agg = jnp.mean,
    mask: Any = None,
    smooth: float = 1.0,
    axis: Axes = None,
) -> jax.Array:
    """`1 - (2 * sum(p * t) + smooth) / (sum(p**2 + t**2) + smooth)`, for probabilities `p`.

    Args:
        prediction: Probabilities, such as `(N, H, W, classes)`.
        target: Labels of 0 and 1 or probabilities in the same shape, or integer classes for the
            prediction's last axis.
        agg: Joins the losses that `axis` leaves, as `jnp.mean` and `jnp.sum` do. None keeps them
            apart.
        mask: Booleans over the target's leading axes, True where an item counts in the sums.
        smooth: Added above and below, which steadies the loss where both sums are small.
        axis: The prediction's axes that are summed. None means all. For `(N, H, W, classes)`,
            `(0, 1, 2)` gives a loss for each class and `(1, 2, 3)` for each sample.

    Returns:
        A scalar. With `agg=None`, the losses in the prediction's shape without the summed axes.

    Examples:
        >>> float(fl.dice_coeff_loss([1.0, 0.0], [1.0, 0.0]))
        0.0
        >>> fl.dice_coeff_loss([[1.0, 0.0], [1.0, 0.0]], [0, 1], axis=0, agg=None).tolist()
        [0.25, 0.5]
    """
    items = overlaps(prediction, target, mask)
    p, t = items.probabilities("apply sigmoid or softmax first"), items.target
    return _overlap_loss(items, 2 * p * t, p**2 + t**2, checks.real("smooth", smooth), axis, agg)


@loss
def tversky_loss(
    prediction: Any,
    target: Any,
    *,
    agg: Agg = jnp.mean,
    mask: Any = None,
    beta: float = 0.7,
    axis: Axes = None,
) -> jax.Array:
    """`1 - (TP + 1) / (TP + beta * FP + (1 - beta) * FN + 1)`, for probabilities.

    TP, FP and FN are the soft counts of true positives, false positives and false negatives.

    Args:
        prediction: Probabilities, such as `(N, H, W, classes)`.
        target: Labels of 0 and 1 or probabilities in the same shape, or integer classes for the
            prediction's last axis.
        agg: Joins the losses that `axis` leaves, as `jnp.mean` and `jnp.sum` do. None keeps them
            apart.
        mask: Booleans over the target's leading axes, True where an item counts in the sums.
        beta: The weight of false positives, from 0 to 1. False negatives get the rest.
        axis: The prediction's axes that are summed. None means all. For `(N, H, W, classes)`,
            `(0, 1, 2)` gives a loss for each class and `(1, 2, 3)` for each sample.

    Returns:
        A scalar. With `agg=None`, the losses in the prediction's shape without the summed axes.

    Examples:
        >>> round(float(fl.tversky_loss([1.0], [0.0], beta=1)), 3)
        0.5
    """
    items, beta = overlaps(prediction, target, mask), checks.real("beta", beta, 0, 1)
    p, t = items.probabilities("apply sigmoid or softmax first"), items.target
    whole = p * t + beta * p * (1 - t) + (1 - beta) * (1 - p) * t
    return _overlap_loss(items, p * t, whole, 1, axis, agg)
