"""Losses for items that each have a score for every class, and their accuracy."""

from typing import Any

import jax
import jax.numpy as jnp

from fluxlike import checks
from fluxlike.convert import as_float, host_or_jax
from fluxlike.core.arrays import at_least_f32, is_inexact, is_traced
from fluxlike.core.errors import ShapeError
from fluxlike.kernels.entropy import cross_entropy
from fluxlike.losses.items import Agg, classes, distributions, focus, xlogy
from fluxlike.losses.wrapper import loss
from fluxlike.onehot import OneHotArray
from fluxlike.provenance import warn_if_output_of


def _log(x: jax.Array) -> jax.Array:
    """`log(x)`, whose gradient at 0 is 0 and not NaN if the result goes unused."""
    return jnp.where(x == 0, -jnp.inf, jnp.log(jnp.where(x == 0, 1, x)))


@loss
def label_smoothing(target: Any, alpha: float, *, axis: int | None = -1) -> jax.Array:
    """`(1 - alpha) * target + alpha / classes`: targets that are less certain.

    Args:
        target: One-hot values or probabilities, not integer classes.
        alpha: The share, from 0 to 1, that is spread evenly over all classes.
        axis: The axis of the classes. None means that each value is a binary label of its own, so
            that there are two classes.

    Returns:
        Probabilities in the target's shape.

    Examples:
        >>> fl.label_smoothing(fl.onehotbatch([0], 2), 0.5).tolist()
        [[0.75, 0.25]]
    """
    if isinstance(target, OneHotArray) and axis not in (None, -1, target.ndim - 1):
        raise ShapeError(f"a one-hot array has its classes on the last axis, got {axis=}")
    array, alpha = at_least_f32(as_float(target)), checks.real("alpha", alpha, 0, 1)
    classed = ((array < 0) | (array > 1)) & (array == array.round())
    if not is_traced(classed) and jax.device_get(classed.any()):
        raise TypeError("expected one-hot targets, got integer classes; use onehotbatch first")
    checks.doubt(classed, "label_smoothing got integer classes; use onehotbatch first")
    return array * (1 - alpha) + alpha / (2 if axis is None else array.shape[axis])


@loss
def crossentropy(
    prediction: Any,
    target: Any,
    *,
    agg: Agg = jnp.mean,
    mask: Any = None,
    axis: int = -1,
    weight: Any = None,
    eps: float | None = None,
    label_smoothing: float = 0,
) -> jax.Array:
    """`-sum(target * log(prediction + eps))`, for predictions that are probabilities.

    Args:
        prediction: Probabilities, such as `softmax` gives, `(..., classes)`.
        target: Integer classes, `(...)`, or one-hot values or probabilities, `(..., classes)`.
        agg: Joins the items' losses, as `jnp.mean` and `jnp.sum` do. None keeps them apart.
        mask: Booleans over the leading axes of `(...)`, True where an item counts. A mean is over
            those items only.
        axis: The prediction's axis of classes, if it is not the last.
        weight: Multiplies each class's term: `(classes,)`, or one number. A mean still divides by
            the number of items, not by the sum of their weights.
        eps: Keeps the logarithm finite at zero. None means float32's epsilon, or float64's for such
            a prediction.
        label_smoothing: The share of the target that is spread evenly over all classes, as in
            PyTorch. Integer classes need no one-hot array for it.

    Returns:
        A scalar. With `agg=None`, each item's loss, `(...)`, and zero where masked.

    Examples:
        >>> round(float(fl.crossentropy([[0.5, 0.5]], [1])), 3)
        0.693
    """
    items = distributions(prediction, target, mask, axis)
    smoothing = checks.real("label_smoothing", label_smoothing, 0, 1)
    p = items.probabilities("use logitcrossentropy") + items.eps(eps)
    return items.total(items.expected(-_log(p), weight, smoothing), agg)


@loss
def logitcrossentropy(
    prediction: Any,
    target: Any,
    *,
    agg: Agg = jnp.mean,
    mask: Any = None,
    axis: int = -1,
    weight: Any = None,
    label_smoothing: float = 0,
) -> jax.Array:
    """`crossentropy(softmax(prediction), target)`, computed stably from the logits.

    This is the loss that PyTorch calls `cross_entropy`.

    Args:
        prediction: Logits, which are scores before any `softmax`, `(..., classes)`.
        target: Integer classes, `(...)`, or one-hot values or probabilities, `(..., classes)`.
        agg: Joins the items' losses, as `jnp.mean` and `jnp.sum` do. None keeps them apart.
        mask: Booleans over the leading axes of `(...)`, True where an item counts. A mean is over
            those items only.
        axis: The prediction's axis of classes, if it is not the last.
        weight: Multiplies each class's term: `(classes,)`, or one number. A mean still divides by
            the number of items, not by the sum of their weights.
        label_smoothing: The share of the target that is spread evenly over all classes, as in
            PyTorch. Integer classes need no one-hot array for it.

    Returns:
        A scalar. With `agg=None`, each item's loss, `(...)`, and zero where masked.

    Examples:
        >>> round(float(fl.logitcrossentropy([[0.0, 0.0]], [1])), 3)
        0.693
        >>> round(float(fl.logitcrossentropy([[0.0, 9.0]], [1], label_smoothing=0.1)), 3)
        0.45
    """
    warn_if_output_of("softmax", prediction, "crossentropy")
    items = distributions(prediction, target, mask, axis)
    smoothing = checks.real("label_smoothing", label_smoothing, 0, 1)
    if is_inexact(items.target) or (smoothing and weight is not None):
        logs = jax.nn.log_softmax(at_least_f32(items.prediction))
        return items.total(items.expected(-logs, weight, smoothing), agg)
    losses = cross_entropy(items.prediction, items.target, smoothing)
    return items.total(
        losses if weight is None else losses * items.weights(weight)[items.target], agg
    )


@loss
def kldivergence(
    prediction: Any,
    target: Any,
    *,
    agg: Agg = jnp.mean,
    mask: Any = None,
    axis: int = -1,
    weight: Any = None,
    eps: float | None = None,
) -> jax.Array:
    """`sum(target * log(target / (prediction + eps)))`, between probabilities.

    Args:
        prediction: Probabilities, not their logarithms, `(..., classes)`.
        target: Integer classes, `(...)`, or one-hot values or probabilities, `(..., classes)`.
        agg: Joins the items' losses, as `jnp.mean` and `jnp.sum` do. None keeps them apart.
        mask: Booleans over the leading axes of `(...)`, True where an item counts. A mean is over
            those items only.
        axis: The prediction's axis of classes, if it is not the last.
        weight: Multiplies each class's term: `(classes,)`, or one number. A mean still divides by
            the number of items, not by the sum of their weights.
        eps: Keeps the logarithm finite at zero. None means float32's epsilon, or float64's for such
            a prediction.

    Returns:
        A scalar. With `agg=None`, each item's loss, `(...)`, and zero where masked.

    Examples:
        >>> round(float(fl.kldivergence([0.5, 0.5], [1.0, 0.0])), 3)
        0.693
    """
    items = distributions(prediction, target, mask, axis)
    q = items.probabilities("apply softmax first") + items.eps(eps)
    losses = items.expected(-_log(q), weight)
    if is_inexact(items.target):  # a single class has no entropy
        losses += items.over_classes(xlogy(items.target, items.target), weight)
    return items.total(losses, agg)


@loss
def focal_loss(
    prediction: Any,
    target: Any,
    *,
    agg: Agg = jnp.mean,
    mask: Any = None,
    axis: int = -1,
    weight: Any = None,
    gamma: float = 2.0,
    eps: float | None = None,
) -> jax.Array:
    """`-sum(target * (1 - p)**gamma * log(p))` with `p = prediction + eps`: easy items count less.

    Args:
        prediction: Probabilities, such as `softmax` gives, `(..., classes)`.
        target: Integer classes, `(...)`, or one-hot values or probabilities, `(..., classes)`.
        agg: Joins the items' losses, as `jnp.mean` and `jnp.sum` do. None keeps them apart.
        mask: Booleans over the leading axes of `(...)`, True where an item counts. A mean is over
            those items only.
        axis: The prediction's axis of classes, if it is not the last.
        weight: Multiplies each class's term: `(classes,)`, or one number. A mean still divides by
            the number of items, not by the sum of their weights.
        gamma: The larger it is, the less an item counts that is already predicted well. With 0 this
            is the cross-entropy.
        eps: Keeps the logarithm finite at zero. None means float32's epsilon, or float64's for such
            a prediction.

    Returns:
        A scalar. With `agg=None`, each item's loss, `(...)`, and zero where masked.

    Examples:
        >>> round(float(fl.focal_loss([[0.5, 0.5]], [1])), 3)
        0.173
    """
    items = distributions(prediction, target, mask, axis)
    p = items.probabilities("apply softmax first") + items.eps(eps)
    return items.total(items.expected(-focus(1 - p, gamma) * _log(p), weight), agg)


@loss
def accuracy(
    prediction: Any, target: Any, *, agg: Agg = jnp.mean, mask: Any = None, axis: int = -1
) -> jax.Array:
    """The share of items whose largest score is at the target's class. NaN scores give NaN.

    Args:
        prediction: Logits or probabilities, `(..., classes)`.
        target: Integer classes, `(...)`, or one-hot values or probabilities, `(..., classes)`.
        agg: Joins the items' results: `jnp.mean` gives a share, and `jnp.sum` a count. None keeps
            them apart.
        mask: Booleans over the leading axes of `(...)`, True where an item counts. A mean is over
            those items only.
        axis: The prediction's axis of classes, if it is not the last.

    Returns:
        A scalar. With `agg=None`, an array `(...)` with 1 for a hit, and 0 for a miss or a masked
            item.

    Examples:
        >>> float(fl.accuracy([[0.9, 0.1], [0.8, 0.2]], [0, 1]))
        0.5
    """
    if not is_inexact(prediction := host_or_jax(prediction, "the prediction", mask)):
        raise TypeError(
            f"expected a score for each class, got {prediction.dtype}. For predicted classes, "
            "use (prediction == target).mean()"
        )
    items = classes(prediction, target, mask, axis)
    wanted, broken = items.target, jnp.isnan(items.prediction).any(-1)
    if is_inexact(wanted):
        named = checks.require(
            lambda count: count < 2,
            jnp.where(wanted.any(-1), (wanted == 1).sum(-1), 2),
            lambda _, at: (
                f"the target names several classes, or none, in {checks.row(at)}. For one score a "
                "row or several labels a row, use ((prediction > 0) == target).mean()"
            ),
        )
        wanted, broken = wanted.argmax(-1), broken | jnp.isnan(wanted).any(-1)
        broken = broken if named is None else broken | ~named
    hits = (items.prediction.argmax(-1) == wanted).astype(jnp.float32)
    return items.total(jnp.where(broken, jnp.nan, hits), agg)
