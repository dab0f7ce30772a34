"""Flux's losses, as `loss(prediction, target, *, agg=jnp.mean, mask=None, ...)`.

`agg=None` gives each item's loss. A mask covers the leading axes, and a mean counts kept items
only. Class losses sum over `axis`, and take as target probabilities, a one-hot array or integer
classes; `weight` multiplies each class's term. No loss broadcasts its two arguments, and all of
them compute in at least float32. `eps` defaults to that type's epsilon.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from numpy.lib.array_utils import normalize_axis_index

from fluxlike.core import checks
from fluxlike.core.arrays import (
    as_array,
    as_float,
    at_least_f32,
    device_clash,
    host_or_jax,
    is_inexact,
    is_traced,
)
from fluxlike.core.errors import ShapeError, is_ours
from fluxlike.core.place import place_of, set_place
from fluxlike.core.provenance import warn_if_output_of
from fluxlike.kernels.entropy import cross_entropy
from fluxlike.kernels.reduce import masked
from fluxlike.onehot import OneHotArray

__all__ = [
    "accuracy", "binary_focal_loss", "binarycrossentropy", "crossentropy", "dice_coeff_loss",
    "focal_loss", "hinge_loss", "huber_loss", "kldivergence", "label_smoothing",
    "logitbinarycrossentropy", "logitcrossentropy", "mae", "mse", "msle", "poisson_loss",
    "siamese_contrastive_loss", "squared_hinge_loss", "tversky_loss",
]  # fmt: skip

Agg = Callable[..., Any] | None
_F = TypeVar("_F", bound=Callable[..., Any])


def _loss(function: _F) -> _F:
    """Make a loss's errors start with its name."""

    @functools.wraps(function)
    def located(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if clash := device_clash(error, prediction=args[:1], target=(args[1:], kwargs)):
                set_place(clash, None, "", function.__name__)
                raise clash from None
            if is_ours(error) and place_of(error) is None:
                set_place(error, None, "", function.__name__)
            raise

    return cast(_F, located)


class _Items(NamedTuple):
    """A checked prediction and target, with harmless values wherever the mask drops them."""

    prediction: jax.Array
    target: jax.Array  # for class losses: integer classes, or probabilities on the last axis
    mask: Any
    good: jax.Array | None = None  # whether traced classes are all in range

    def total(self, losses: jax.Array, agg: Agg) -> jax.Array:
        losses = checks.poison(losses, self.good)
        if agg is None:
            return losses if self.mask is None else jnp.where(self.mask, losses, 0)
        checks.function("agg", agg)
        if not losses.size and agg is jnp.mean:
            raise ShapeError(f"there are no items to take the mean of: shape {losses.shape}")
        return agg(losses) if self.mask is None else masked(agg, losses, None, self.mask)

    def eps(self, eps: float | None) -> float:
        wide = jnp.promote_types(self.prediction.dtype, jnp.float32)
        return float(jnp.finfo(wide).eps) if eps is None else checks.real("eps", eps)

    def probabilities(self) -> jax.Array:
        if is_inexact(self.target):
            return self.target
        return jax.nn.one_hot(self.target, self.prediction.shape[-1], dtype=jnp.float32)

    def over_classes(self, terms: jax.Array, weight: Any, agg: Agg) -> jax.Array:
        if weight is not None:
            terms = terms * jnp.broadcast_to(self.weights(weight), terms.shape)
        return self.total(terms.sum(-1), agg)

    def weights(self, weight: Any) -> jax.Array:
        weight, count = at_least_f32(as_float(weight)), self.prediction.shape[-1]
        if weight.shape not in ((), (count,)):
            raise ShapeError(
                f"weight must be one number, or {count}, one a class; got shape {weight.shape}"
            )
        return jnp.broadcast_to(weight, (count,))


def _pairs(prediction: Any, target: Any, mask: Any, *, binary: bool = False) -> _Items:
    """The arguments of an elementwise loss."""
    prediction, target = at_least_f32(as_float(prediction)), host_or_jax(target, "the target")
    if prediction.shape != target.shape:
        raise ShapeError(
            f"the prediction has shape {prediction.shape} and the target {target.shape}. They must "
            "be equal, since broadcasting would compare the wrong items. Reshape one of them, or "
            "encode classes with onehotbatch"
        )
    mask = None if mask is None else checks.leading_mask(mask, target.shape)
    labelled = binary and jnp.issubdtype(target.dtype, jnp.integer)
    good = checks.in_range(target, 2, "label", mask) if labelled else None
    target = as_float(
        target.astype(prediction.dtype) if not is_inexact(target) else target, prediction.dtype
    )
    if mask is not None:
        prediction, target = jnp.where(mask, prediction, 0.5), jnp.where(mask, target, 0.5)
    return _Items(prediction, target, mask, good)


def _classes(prediction: Any, target: Any, mask: Any, axis: int) -> _Items:
    """The arguments of a class loss, with the classes moved to the last axis."""
    scores = as_float(prediction)
    if not -scores.ndim <= axis < scores.ndim:
        raise ShapeError(
            f"the prediction, of shape {scores.shape}, has no axis {axis} for the classes"
        )
    axis, shape = normalize_axis_index(axis, scores.ndim), scores.shape
    scores = jnp.moveaxis(scores, axis, -1)
    items, count = scores.shape[:-1], scores.shape[-1]
    if isinstance(target, OneHotArray) and target.shape == shape and axis == len(items):
        target = target.indices
    target = host_or_jax(target, "the target")
    if target.shape not in (shape, items):
        raise ShapeError(
            f"for a prediction of shape {shape}, the target must be integer classes of shape "
            f"{items}, or one-hot or probabilities of shape {shape}; got {target.shape}. If the "
            "classes are on another axis, pass axis="
        )
    if count < 2:
        raise ShapeError(
            f"a class loss needs two or more scores an item, got shape {shape}. For one score, use "
            "the binary losses, or compare it with a threshold"
        )
    mask = None if mask is None else checks.leading_mask(mask, items)
    good = None
    if target.shape == items:
        good = checks.in_range(target, count, "class", mask)
        target = jnp.asarray(target, jnp.int32)
    else:
        target = jnp.moveaxis(jnp.asarray(target), axis, -1)
        if jnp.issubdtype(target.dtype, jnp.integer):
            good = checks.in_range(
                target, 2, "one-hot value", None if mask is None else mask[..., None]
            )
        target = target.astype(jnp.promote_types(scores.dtype, jnp.float32))
    if mask is not None:
        scores = jnp.where(mask[..., None], scores, 0.5)
        target = jnp.where(mask[..., None], target, 0.5) if is_inexact(target) else target * mask
    return _Items(scores, target, mask, good)


def _xlogy(x: jax.Array, y: jax.Array) -> jax.Array:
    """`x * log(y)`, which is 0 with a finite gradient where both are 0."""
    return x * jnp.log(jnp.where((x == 0) & (y == 0), 1, y))


def _times_log(x: jax.Array, log: jax.Array) -> jax.Array:
    return x * jnp.where((x == 0) & jnp.isinf(log), 0, log)


def _focus(miss: jax.Array, gamma: float) -> jax.Array:
    """`miss ** gamma`, with its limit at zero, which `eps` can overshoot."""
    gamma = checks.real("gamma", gamma)
    return jnp.where(miss <= 0, float(gamma == 0), jnp.where(miss <= 0, 1, miss) ** gamma)


@_loss
def mae(prediction: Any, target: Any, *, agg: Agg = jnp.mean, mask: Any = None) -> jax.Array:
    """The absolute error, `abs(prediction - target)`.

    Examples:
        >>> float(fl.mae([1.0, 4.0], [1.0, 1.0]))
        1.5
    """
    items = _pairs(prediction, target, mask)
    error = items.prediction - items.target
    return items.total(jnp.where(error == 0, 0, jnp.abs(error)), agg)


@_loss
def mse(prediction: Any, target: Any, *, agg: Agg = jnp.mean, mask: Any = None) -> jax.Array:
    """The squared error, `abs(prediction - target) ** 2`.

    Examples:
        >>> float(fl.mse([1.0, 4.0, 9.0], [1.0, 1.0, 1.0], mask=[True, True, False]))
        4.5
    """
    items = _pairs(prediction, target, mask)
    error = items.prediction - items.target
    return items.total((error * error.conj()).real, agg)


@_loss
def msle(
    prediction: Any, target: Any, *, agg: Agg = jnp.mean, mask: Any = None, eps: float | None = None
) -> jax.Array:
    """The squared logarithmic error, `log((prediction + eps) / (target + eps)) ** 2`.

    Examples:
        >>> round(float(fl.msle([np.e], [1.0])), 3)
        1.0
    """
    items = _pairs(prediction, target, mask)
    eps = items.eps(eps)
    return items.total(jnp.square(jnp.log((items.prediction + eps) / (items.target + eps))), agg)


@_loss
def huber_loss(
    prediction: Any, target: Any, *, agg: Agg = jnp.mean, mask: Any = None, delta: float = 1.0
) -> jax.Array:
    """`error**2 / 2` up to `delta`, and `delta * (abs(error) - delta / 2)` beyond it.

    Examples:
        >>> fl.huber_loss([0.5, 3.0], [0.0, 0.0], agg=None).tolist()
        [0.125, 2.5]
    """
    items, delta = _pairs(prediction, target, mask), checks.real("delta", delta)
    error = jnp.abs(items.prediction - items.target)
    return items.total(jnp.where(error < delta, error**2 / 2, delta * (error - delta / 2)), agg)


@_loss
def label_smoothing(target: Any, alpha: float, *, axis: int | None = -1) -> jax.Array:
    """`(1 - alpha) * target + alpha / classes`. With `axis=None` the targets are binary.

    Examples:
        >>> fl.label_smoothing(fl.onehotbatch([0], 2), 0.5).tolist()
        [[0.75, 0.25]]
    """
    array, alpha = as_array(target), checks.real("alpha", alpha, 0, 1)
    integers = jnp.issubdtype(array.dtype, jnp.integer)
    if integers and not is_traced(array) and jax.device_get(((array < 0) | (array > 1)).any()):
        raise TypeError("expected one-hot targets, got integer classes; use onehotbatch first")
    return as_float(array) * (1 - alpha) + alpha / (2 if axis is None else array.shape[axis])


@_loss
def crossentropy(
    prediction: Any,
    target: Any,
    *,
    agg: Agg = jnp.mean,
    mask: Any = None,
    axis: int = -1,
    weight: Any = None,
    eps: float | None = None,
) -> jax.Array:
    """`-sum(target * log(prediction + eps))`, for predictions that are probabilities.

    Examples:
        >>> round(float(fl.crossentropy([[0.5, 0.5]], [1])), 3)
        0.693
    """
    items = _classes(prediction, target, mask, axis)
    terms = -_xlogy(items.probabilities(), at_least_f32(items.prediction) + items.eps(eps))
    return items.over_classes(terms, weight, agg)


@_loss
def logitcrossentropy(
    prediction: Any,
    target: Any,
    *,
    agg: Agg = jnp.mean,
    mask: Any = None,
    axis: int = -1,
    weight: Any = None,
) -> jax.Array:
    """`crossentropy(softmax(prediction), target)`, computed stably from the logits.

    Examples:
        >>> round(float(fl.logitcrossentropy([[0.0, 0.0]], [1])), 3)
        0.693
    """
    warn_if_output_of("softmax", prediction, "crossentropy")
    items = _classes(prediction, target, mask, axis)
    if is_inexact(items.target):
        logs = jax.nn.log_softmax(at_least_f32(items.prediction))
        return items.over_classes(-_times_log(items.target, logs), weight, agg)
    losses = cross_entropy(items.prediction, items.target)
    return items.total(
        losses if weight is None else losses * items.weights(weight)[items.target], agg
    )


@_loss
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

    Examples:
        >>> round(float(fl.kldivergence([0.5, 0.5], [1.0, 0.0])), 3)
        0.693
    """
    items = _classes(prediction, target, mask, axis)
    p, q = items.probabilities(), at_least_f32(items.prediction) + items.eps(eps)
    return items.over_classes(_xlogy(p, p) - _xlogy(p, q), weight, agg)


@_loss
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

    Examples:
        >>> round(float(fl.focal_loss([[0.5, 0.5]], [1])), 3)
        0.173
    """
    items = _classes(prediction, target, mask, axis)
    p = at_least_f32(items.prediction) + items.eps(eps)
    return items.over_classes(-_focus(1 - p, gamma) * _xlogy(items.probabilities(), p), weight, agg)


@_loss
def binarycrossentropy(
    prediction: Any, target: Any, *, agg: Agg = jnp.mean, mask: Any = None, eps: float | None = None
) -> jax.Array:
    """`-target * log(prediction + eps) - (1 - target) * log(1 - prediction + eps)`.

    Examples:
        >>> round(float(fl.binarycrossentropy([0.5], [1])), 3)
        0.693
    """
    items = _pairs(prediction, target, mask, binary=True)
    p, y, eps = items.prediction, items.target, items.eps(eps)
    # The barrier keeps XLA from folding 1 + eps, which would round eps away at p = 1.
    miss = jax.lax.optimization_barrier(1 - p)
    return items.total(-_xlogy(y, p + eps) - _xlogy(1 - y, miss + eps), agg)


@_loss
def logitbinarycrossentropy(
    prediction: Any, target: Any, *, agg: Agg = jnp.mean, mask: Any = None
) -> jax.Array:
    """`binarycrossentropy(sigmoid(prediction), target)`, computed stably from the logits.

    Examples:
        >>> round(float(fl.logitbinarycrossentropy([0.0], [1])), 3)
        0.693
    """
    warn_if_output_of("sigmoid", prediction, "binarycrossentropy")
    items = _pairs(prediction, target, mask, binary=True)
    x, y = items.prediction, items.target
    return items.total(
        _times_log(y, jax.nn.softplus(-x)) + _times_log(1 - y, jax.nn.softplus(x)), agg
    )


@_loss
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

    Examples:
        >>> round(float(fl.binary_focal_loss([0.5], [1])), 3)
        0.173
    """
    items = _pairs(prediction, target, mask, binary=True)
    y, eps = items.target, items.eps(eps)
    p = y * (items.prediction + eps) + (1 - y) * (1 - (items.prediction + eps))
    p = jnp.where(jnp.abs(p) <= eps, p - jax.lax.stop_gradient(p) + eps, p)  # eps took it past zero
    return items.total(-_focus(1 - p, gamma) * jnp.log(p), agg)


@_loss
def poisson_loss(
    prediction: Any, target: Any, *, agg: Agg = jnp.mean, mask: Any = None
) -> jax.Array:
    """`prediction - target * log(prediction)`, for predicted rates and observed counts.

    Examples:
        >>> float(fl.poisson_loss([1.0], [3]))
        1.0
    """
    items = _pairs(prediction, target, mask)
    return items.total(items.prediction - _xlogy(items.target, items.prediction), agg)


@_loss
def hinge_loss(prediction: Any, target: Any, *, agg: Agg = jnp.mean, mask: Any = None) -> jax.Array:
    """`max(0, 1 - prediction * target)`, for targets of -1 and 1.

    Examples:
        >>> fl.hinge_loss([2.0, 2.0], [1, -1], agg=None).tolist()
        [0.0, 3.0]
    """
    items = _pairs(prediction, target, mask)
    return items.total(jax.nn.relu(1 - items.prediction * items.target), agg)


@_loss
def squared_hinge_loss(
    prediction: Any, target: Any, *, agg: Agg = jnp.mean, mask: Any = None
) -> jax.Array:
    """`max(0, 1 - prediction * target) ** 2`, for targets of -1 and 1.

    Examples:
        >>> fl.squared_hinge_loss([2.0, 2.0], [1, -1], agg=None).tolist()
        [0.0, 9.0]
    """
    items = _pairs(prediction, target, mask)
    return items.total(jax.nn.relu(1 - items.prediction * items.target) ** 2, agg)


def _overlap_loss(
    items: _Items, shared: jax.Array, whole: jax.Array, smooth: float, agg: Agg
) -> jax.Array:
    top, bottom = (items.total(terms, jnp.sum) + smooth for terms in (shared, whole))
    loss = jnp.where(bottom == 0, 0, 1 - top / jnp.where(bottom == 0, 1, bottom))
    return loss if agg is None else agg(loss)


@_loss
def dice_coeff_loss(
    prediction: Any, target: Any, *, agg: Agg = jnp.mean, mask: Any = None, smooth: float = 1.0
) -> jax.Array:
    """`1 - (2 * sum(p * t) + smooth) / (sum(p**2 + t**2) + smooth)`, over the whole batch.

    Examples:
        >>> float(fl.dice_coeff_loss([1.0, 0.0], [1.0, 0.0]))
        0.0
    """
    items = _pairs(prediction, target, mask, binary=True)
    p, t = items.prediction, items.target
    return _overlap_loss(items, 2 * p * t, p**2 + t**2, checks.real("smooth", smooth), agg)


@_loss
def tversky_loss(
    prediction: Any, target: Any, *, agg: Agg = jnp.mean, mask: Any = None, beta: float = 0.7
) -> jax.Array:
    """`1 - (TP + 1) / (TP + beta * FP + (1 - beta) * FN + 1)`, one number for the whole batch.

    TP, FP and FN are the soft counts of true positives, false positives and false negatives.

    Examples:
        >>> round(float(fl.tversky_loss([1.0], [0.0], beta=1)), 3)
        0.5
    """
    items, beta = _pairs(prediction, target, mask, binary=True), checks.real("beta", beta, 0, 1)
    p, t = items.prediction, items.target
    return _overlap_loss(
        items, p * t, p * t + beta * p * (1 - t) + (1 - beta) * (1 - p) * t, 1, agg
    )


@_loss
def siamese_contrastive_loss(
    prediction: Any, target: Any, *, agg: Agg = jnp.mean, mask: Any = None, margin: float = 1.0
) -> jax.Array:
    """`(1 - target) * d**2 + target * max(0, margin - d)**2`, for distances `d`; 1 means unlike.

    Examples:
        >>> fl.siamese_contrastive_loss([0.25, 0.25], [0, 1], agg=None).tolist()
        [0.0625, 0.5625]
    """
    items, margin = _pairs(prediction, target, mask, binary=True), checks.real("margin", margin)
    d, y = items.prediction, items.target
    return items.total((1 - y) * d**2 + y * jax.nn.relu(margin - d) ** 2, agg)


@_loss
def accuracy(
    prediction: Any, target: Any, *, agg: Agg = jnp.mean, mask: Any = None, axis: int = -1
) -> jax.Array:
    """The share of items whose largest score is at the target's class. NaN scores give NaN.

    Examples:
        >>> float(fl.accuracy([[0.9, 0.1], [0.8, 0.2]], [0, 1]))
        0.5
    """
    if not is_inexact(prediction := host_or_jax(prediction, "the prediction")):
        raise TypeError(
            f"expected a score for each class, got {prediction.dtype}. For predicted classes, "
            "use (prediction == target).mean()"
        )
    items = _classes(prediction, target, mask, axis)
    classes = items.target.argmax(-1) if is_inexact(items.target) else items.target
    hits = (items.prediction.argmax(-1) == classes).astype(jnp.float32)
    return items.total(jnp.where(jnp.isnan(items.prediction).any(-1), jnp.nan, hits), agg)
