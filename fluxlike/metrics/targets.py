"""What every loss does with its arguments: convert, check and mask them, and join the items."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fluxlike.core.arrays import at_least_f32, is_inexact
from fluxlike.core.errors import ShapeError
from fluxlike.inputs import checks, masks, value_checks
from fluxlike.inputs.convert import as_float, host_or_jax
from fluxlike.kernels.reduce import masked
from fluxlike.metrics import counts
from fluxlike.onehot import OneHotArray

Agg = Callable[..., Any] | None
_ROUNDING = 0.01  # how far half precision may carry a probability past 0 or 1


class Items(NamedTuple):
    """A checked prediction and target, with harmless values wherever the mask drops them."""

    prediction: jax.Array
    target: jax.Array  # for class losses: integer classes, or probabilities on the last axis
    mask: Any
    good: jax.Array | None = None  # whether a traced target passed its checks

    def total(self, losses: jax.Array, agg: Agg) -> jax.Array:
        """The losses joined by `agg`. A mean or a sum is marked as one in a trace."""
        losses = value_checks.nan_unless(losses, self.good)
        if agg is None:
            return masks.zeroed(losses, self.mask)
        checks.function("agg", agg)
        if not losses.size and agg is jnp.mean:
            raise ShapeError(f"there are no items to take the mean of: shape {losses.shape}")
        result = agg(losses) if self.mask is None else masked(agg, losses, self.mask)
        if agg in (jnp.mean, np.mean, jnp.sum, np.sum):
            return counts.marked(result, losses, self.mask, is_sum=agg in (jnp.sum, np.sum))
        return result

    def eps(self, eps: float | None) -> float:
        wide = jnp.promote_types(self.prediction.dtype, jnp.float32)
        return float(jnp.finfo(wide).eps) if eps is None else checks.real("eps", eps)

    def probabilities(self, instead: str, *, complemented: bool = False) -> jax.Array:
        """The prediction in at least float32, if it can be probabilities.

        Above 1 it may be meant as a weight, unless the loss is of the complement, `1 - prediction`.
        """
        good = value_checks.require(
            lambda p: ~(_outside_0_and_1(p) if complemented else p.real < -_ROUNDING),
            self.prediction,
            lambda value, at: (
                f"this loss takes probabilities, but the prediction has {value} at position {at}. "
                f"For logits, {instead}"
            ),
        )
        if not complemented:
            value_checks.warn_if(
                self.prediction.real > 1 + _ROUNDING,
                "the prediction has values above 1, but this loss takes probabilities. "
                f"For logits, {instead}",
            )
        return value_checks.nan_unless(at_least_f32(self.prediction), good)

    def weights(self, weight: Any) -> jax.Array:
        """One weight for each class."""
        weight, count = at_least_f32(as_float(weight)), self.prediction.shape[-1]
        if weight.shape not in ((), (count,)):
            raise ShapeError(
                f"weight must be one number, or {count}, one a class; got shape {weight.shape}"
            )
        return jnp.broadcast_to(weight, (count,))

    def over_classes(self, terms: jax.Array, weight: Any) -> jax.Array:
        """The weighted sum of each item's terms."""
        if weight is not None:
            terms = terms * jnp.broadcast_to(self.weights(weight), terms.shape)
        return terms.sum(-1)

    def expected(self, costs: jax.Array, weight: Any, smoothing: float = 0) -> jax.Array:
        """`sum(weight * target * costs)` over the classes, where 0 times infinity is 0."""
        count = costs.shape[-1]
        if is_inexact(self.target):
            target = self.target * (1 - smoothing) + smoothing / count if smoothing else self.target
            return self.over_classes(times(target, costs), weight)
        own = jnp.take_along_axis(costs, self.target[..., None], -1, mode="clip")[..., 0]
        own = own * jnp.where(jnp.isnan(costs).any(-1), jnp.nan, 1)  # as 0 * NaN would be
        if weight is not None:
            own = own * self.weights(weight)[self.target]
        if not smoothing:
            return own
        return (1 - smoothing) * own + smoothing / count * self.over_classes(costs, weight)


def times(x: jax.Array, log: jax.Array) -> jax.Array:
    """`x * log`, which is 0 where `x` is 0 and `log` infinite."""
    return x * jnp.where((x == 0) & jnp.isinf(log), 0, log)


def _outside_0_and_1(x: jax.Array) -> jax.Array:
    return (x.real < -_ROUNDING) | (x.real > 1 + _ROUNDING)


def _binary_labels(target: Any, mask: Any) -> jax.Array | None:
    """Check targets that are 0 or 1, or if they are floats anything between.

    A whole number out of range is a label of another kind. Any other may be noise that is meant.
    """
    if jnp.issubdtype(target.dtype, jnp.integer):
        return value_checks.in_range(target, 2, "label", mask)
    if not jnp.issubdtype(target.dtype, jnp.floating):
        return None
    good = value_checks.require(
        lambda y: ~((y < 0) | (y > 1)) | (y != y.round()),
        target,
        lambda value, at: value_checks.out_of_range("label", 2)(f"{float(value):g}", at),
        mask,
    )
    value_checks.warn_if(
        _outside_0_and_1(masks.zeroed(jnp.asarray(target), mask)),
        "the target has values outside 0 to 1, but this loss takes labels or probabilities. "
        "Scale the target, or use mse",
    )
    return good


def _repeated(target: Any, shape: tuple[int, ...]) -> Any:
    """One value for every item. NumPy's stays on the host, where checking it costs no wait."""
    return (np if isinstance(target, np.ndarray) else jnp).broadcast_to(target, shape)


def pairs(prediction: Any, target: Any, mask: Any, *, binary: bool = False) -> Items:
    """The arguments of an elementwise loss."""
    prediction = at_least_f32(as_float(prediction, mask=mask))
    target = host_or_jax(target, "the target", mask)
    if prediction.ndim and not target.ndim:  # one number for every item
        target = _repeated(target, prediction.shape)
    if prediction.shape != target.shape:
        raise ShapeError(
            f"the prediction has shape {prediction.shape} and the target {target.shape}. They must "
            "be equal, since broadcasting would compare the wrong items. Reshape one of them, or "
            "encode classes with onehotbatch"
        )
    mask = masks.leading(mask, target.shape)
    good = _binary_labels(target, mask) if binary else None
    real = target.dtype.kind != "c"
    target = as_float(target.astype(prediction.dtype) if real else target, prediction.dtype)
    if mask is not None:
        prediction, target = jnp.where(mask, prediction, 0.5), jnp.where(mask, target, 0.5)
    return Items(prediction, target, mask, good)


def classes(prediction: Any, target: Any, mask: Any, axis: int) -> Items:
    """The arguments of a class loss, with the classes moved to the last axis."""
    scores = as_float(prediction, mask=mask)
    if not -scores.ndim <= axis < scores.ndim:
        raise ShapeError(
            f"the prediction, of shape {scores.shape}, has no axis {axis} for the classes"
        )
    axis, shape = normalize_axis_index(axis, scores.ndim), scores.shape
    scores = jnp.moveaxis(scores, axis, -1)
    items, count = scores.shape[:-1], scores.shape[-1]
    if isinstance(target, OneHotArray) and target.shape == scores.shape:
        target = target.indices  # its classes are on its last axis, wherever the prediction's are
    target = host_or_jax(target, "the target", mask)
    if items and not target.ndim:  # one class for every item
        target = _repeated(target, items)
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
    mask = masks.leading(mask, items)
    kept = None if mask is None else mask[..., None]
    if kept is not None:
        scores = jnp.where(kept, scores, 0.5)
    if target.shape == items:
        good = value_checks.in_range(target, count, "class", mask)
        return Items(scores, masks.zeroed(jnp.asarray(target, jnp.int32), mask), mask, good)
    target, good = jnp.moveaxis(jnp.asarray(target), axis, -1), None
    if jnp.issubdtype(target.dtype, jnp.integer):
        good = value_checks.in_range(target, 2, "one-hot value", kept)
    target = target.astype(jnp.promote_types(scores.dtype, jnp.float32))
    return Items(scores, target if kept is None else jnp.where(kept, target, 0.5), mask, good)


def distributions(prediction: Any, target: Any, mask: Any, axis: int) -> Items:
    """`classes`, with a warning about a target that is no distribution over them."""
    items = classes(prediction, target, mask, axis)
    if is_inexact(items.target):
        value_checks.warn_if(
            _outside_0_and_1(items.target).any(-1) | ((items.target == 1).sum(-1) > 1),
            "the target has the prediction's shape, but a row of it is neither one-hot nor "
            "probabilities. Give classes as integers; for one score a row, or several labels a "
            "row, use the binary losses",
        )
    return items


def overlaps(prediction: Any, target: Any, mask: Any) -> Items:
    """`pairs` of probabilities and labels. Integer classes are for the prediction's last axis."""
    prediction = as_float(prediction, mask=mask)
    target = host_or_jax(target, "the target", mask)
    by_class = prediction.ndim and prediction.shape[-1] > 1 and not is_inexact(target)
    if not by_class or target.shape != prediction.shape[:-1]:
        return pairs(prediction, target, mask, binary=True)
    items = classes(prediction, target, mask, -1)
    hot = jax.nn.one_hot(items.target, prediction.shape[-1], dtype=jnp.float32)
    kept = None if items.mask is None else items.mask[..., None]
    return Items(at_least_f32(items.prediction), hot, kept, items.good)
