"""Flux's losses, as `loss(prediction, target, *, agg=jnp.mean, mask=None, ...)`.

`agg=None` gives each item's loss. A mask covers the leading axes, and a mean counts kept items
only. Class losses sum over `axis`, and take as target probabilities, a one-hot array or integer
classes; `weight` multiplies each class's term. No loss broadcasts its two arguments, and all of
them compute in at least float32. `eps` defaults to that type's epsilon. A label out of range is an
error, as is a negative probability. Values that only look like another loss's give a warning.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from numpy.lib.array_utils import normalize_axis_tuple

from fluxlike.compiling.plain_calls import compiled_loss
from fluxlike.core.arrays import at_least_f32, is_inexact
from fluxlike.core.errors import InputTypeError, ShapeError
from fluxlike.inputs import checks, masks, value_checks
from fluxlike.inputs.convert import as_float, host_or_jax
from fluxlike.kernels.entropy import cross_entropy
from fluxlike.metrics.probabilities import warn_if_output_of
from fluxlike.metrics.targets import Agg, Items, classes, distributions, overlaps, pairs, times
from fluxlike.onehot import OneHotArray

__all__ = [
    "accuracy", "binary_focal_loss", "binarycrossentropy", "crossentropy", "dice_coeff_loss",
    "focal_loss", "hinge_loss", "huber_loss", "kldivergence", "label_smoothing",
    "logitbinarycrossentropy", "logitcrossentropy", "mae", "masked_mean", "mse", "msle",
    "poisson_loss", "siamese_contrastive_loss", "squared_hinge_loss", "tversky_loss",
]  # fmt: skip


def _xlogy(x: jax.Array, y: jax.Array) -> jax.Array:
    """`x * log(y)`, which is 0 with a finite gradient where both are 0."""
    return x * jnp.log(jnp.where((x == 0) & (y == 0), 1, y))


def _focus(miss: jax.Array, gamma: float) -> jax.Array:
    """`miss ** gamma`, with its limit at zero, which `eps` can overshoot."""
    gamma = checks.real("gamma", gamma)
    return jnp.where(miss <= 0, float(gamma == 0), jnp.where(miss <= 0, 1, miss) ** gamma)


@compiled_loss
def masked_mean(values: Any, mask: Any) -> jax.Array:
    """The mean of the values that a mask keeps, as a built-in loss takes it.

    Unlike `(values * mask).sum() / mask.sum()`, it tells `evaluate`, the history and `accumulate`
    how many items it counted, so their results do not depend on how the data is split.

    Args:
        values: Your own loss or metric for each item, in any shape. Masked ones may be NaN.
        mask: Booleans over their leading axes, True where an item counts. None keeps all.

    Returns:
        A scalar, in at least float32. It is zero if no item counts.

    Examples:
        >>> float(fl.masked_mean([1.0, 3.0, 50.0], [True, True, False]))
        2.0
    """
    array = at_least_f32(as_float(values, mask=mask))
    return Items(array, array, masks.leading(mask, array.shape)).total(array, jnp.mean)


@compiled_loss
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


@compiled_loss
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


@compiled_loss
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


@compiled_loss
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


@compiled_loss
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
    return items.total(items.prediction - _xlogy(items.target, items.prediction), agg)


def _log(x: jax.Array) -> jax.Array:
    """`log(x)`, whose gradient at 0 is 0 and not NaN if the result goes unused."""
    return jnp.where(x == 0, -jnp.inf, jnp.log(jnp.where(x == 0, 1, x)))


@compiled_loss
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
    has_classes = axis is None or (-array.ndim <= axis < array.ndim and array.shape[axis] > 1)
    if not (has_classes or isinstance(target, OneHotArray)):
        raise ShapeError(
            f"expected two or more classes on axis {axis}, got shape {array.shape}. For binary "
            "labels, pass axis=None"
        )
    good = value_checks.require(
        lambda y: ~((y < 0) | (y > 1)) | (y != y.round()),
        array,
        lambda value, at: (
            f"expected one-hot targets, got the class {value:g} at position {at}; use onehotbatch "
            "first"
        ),
    )
    smoothed = array * (1 - alpha) + alpha / (2 if axis is None else array.shape[axis])
    return value_checks.nan_unless(smoothed, good)


@compiled_loss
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


@compiled_loss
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


@compiled_loss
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
        losses += items.over_classes(_xlogy(items.target, items.target), weight)
    return items.total(losses, agg)


@compiled_loss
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
    p = items.probabilities("apply softmax first", complemented=True) + items.eps(eps)
    return items.total(items.expected(-_focus(1 - p, gamma) * _log(p), weight), agg)


@compiled_loss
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
        raise InputTypeError(
            f"expected a score for each class, got {prediction.dtype}. For predicted classes, "
            "use (prediction == target).mean()"
        )
    items = classes(prediction, target, mask, axis)
    wanted, broken = items.target, jnp.isnan(items.prediction).any(-1)
    if is_inexact(wanted):
        named = value_checks.require(
            lambda count: count < 2,
            jnp.where(wanted.any(-1), (wanted == 1).sum(-1), 2),
            lambda _, at: (
                f"the target names several classes, or none, in {value_checks.row(at)}. For one "
                "score a row or several labels a row, use ((prediction > 0) == target).mean()"
            ),
        )
        wanted, broken = wanted.argmax(-1), broken | jnp.isnan(wanted).any(-1)
        broken = broken if named is None else broken | ~named
    hits = (items.prediction.argmax(-1) == wanted).astype(jnp.float32)
    return items.total(jnp.where(broken, jnp.nan, hits), agg)


@compiled_loss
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
    p = items.probabilities("use logitbinarycrossentropy", complemented=True)
    y, eps = items.target, items.eps(eps)
    # The barrier keeps XLA from folding 1 + eps, which would round eps away at p = 1.
    miss = jax.lax.optimization_barrier(1 - p)
    return items.total(-_xlogy(y, p + eps) - _xlogy(1 - y, miss + eps), agg)


@compiled_loss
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


@compiled_loss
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
    q = items.probabilities("apply sigmoid first", complemented=True)
    y, eps = items.target, items.eps(eps)
    p = y * (q + eps) + (1 - y) * (1 - (q + eps))
    p = jnp.where(jnp.abs(p) <= eps, p - jax.lax.stop_gradient(p) + eps, p)  # eps took it past zero
    return items.total(-_focus(1 - p, gamma) * jnp.log(p), agg)


def _hinge(items: Items) -> jax.Array:
    good = value_checks.require(
        lambda y: ~((y == 0) | (abs(y) > 1)),
        items.target,
        lambda value, at: (
            f"a hinge loss takes labels of -1 and 1, got {value:g} at position {at}. For labels "
            "of 0 and 1, pass 2 * target - 1"
        ),
    )
    return value_checks.nan_unless(jax.nn.relu(1 - items.prediction * items.target), good)


@compiled_loss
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


@compiled_loss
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


@compiled_loss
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


@compiled_loss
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


@compiled_loss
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
