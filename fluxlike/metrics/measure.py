"""Running a user's loss on one batch, and reading what it returns."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fluxlike.core.arrays import at_least_f32
from fluxlike.core.errors import InputError, InputTypeError, warn
from fluxlike.core.tree import is_layer
from fluxlike.metrics.report import Collect
from fluxlike.passes.gradient import loss_and_extras
from fluxlike.passes.run import checked_pass

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
)
_INSTEAD = {
    "detach": "To keep the gradient from passing through x, use jax.lax.stop_gradient(x).",
    "rng": "rng() is a method of layers. If the model is a dict or a tuple, ask a layer in it.",
}


def data_of(batch: Any) -> list[Any]:
    """The arrays of a batch that have rows. A layer in it, such as a teacher, has none."""
    return [x for x in jax.tree.leaves(batch, is_layer) if not is_layer(x) and jnp.ndim(x)]


def batch_size(batch: Any) -> int:
    """The length that most of a batch's arrays have, or else the one with the most axes."""
    shapes = [x.shape for x in data_of(batch)]
    lengths = [shape[0] for shape in shapes]
    return max(shapes, key=lambda s: (lengths.count(s[0]), len(s)), default=(1,))[0]


def _called(f: Callable[..., Any], model: Any, args: tuple) -> Any:
    """`f(model, *args)`, with advice on the mistakes that compiling it invites."""
    try:
        inspect.signature(f).bind(model, *args)
    except TypeError as error:
        raise InputTypeError(
            f"the loss is called as loss(model, *batch), here with a batch of {len(args)} "
            f"part{'s' * (len(args) != 1)}, which it does not take ({error}). Write it as "
            "`lambda m, x, y: ...`, call step(x, y), and give validation a tuple (x, y). With "
            "carry=, the first part is the carry"
        ) from None
    except ValueError:  # it has no signature to check
        pass
    try:
        return f(model, *args)
    except _NEEDS_VALUES as error:
        error.add_note(
            "The loss is compiled, so it cannot read array values. Return a metric to see a "
            "number, pass mask= to leave items out, and use jax.numpy rather than NumPy."
        )
        raise
    except AttributeError as error:
        if error.name in _INSTEAD:
            error.add_note(_INSTEAD[error.name])
        raise


class Result(NamedTuple):
    """The outputs of one pass of a user's loss over one batch, sorted by their kind."""

    loss: jax.Array | None
    metrics: dict[str, jax.Array]
    ratios: dict[str, tuple]  # the metrics that came as a total and a count
    collected: dict[str, Collect]
    warnings: dict[str, jax.Array]
    good: jax.Array | None  # whether the checks on traced values passed
    carry: tuple
    buffers: list[jax.Array]  # the new ones, in training

    @property
    def numbers(self) -> dict[str, Any]:
        return self.metrics if self.loss is None else {"loss": self.loss, **self.metrics}


def _loss_and_metrics(result: Any) -> tuple[jax.Array | None, Mapping[str, Any]]:
    loss, metrics = None, result
    if not isinstance(result, Mapping):
        loss, extras = loss_and_extras(result)
        metrics = extras[0] if len(extras) == 1 else extras or {}
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise InputTypeError(
            f"return the loss, or (loss, {{name: metric}}); got {metrics!r:.60} beside it"
        )
    if loss is not None and "loss" in metrics:
        raise InputError('a metric cannot be called "loss"; choose another name')
    return loss, metrics


def _array(name: str, value: Any, rows: int) -> jax.Array:
    """A metric, or a part of one, that is about to become one number."""
    array = at_least_f32(jnp.asarray(value))
    if array.size > 1 and (len(array) != rows or array.shape == (rows, rows)):
        warn(
            f"the metric {name!r} has shape {array.shape}, and becomes one number. If that is "
            "meant, reduce it yourself; to compute from all the data's rows, use fluxlike.Collect"
        )
    return array


def _split_carry(result: Any, carry: tuple) -> tuple[Any, tuple]:
    if not carry:
        return result, ()
    is_pair = isinstance(result, tuple) and len(result) == 2
    if not is_pair or isinstance(result[1], Mapping) != isinstance(carry[0], Mapping):
        raise InputTypeError("with carry=, the loss must return (its usual result, carry)")
    return result[0], (jax.lax.stop_gradient(result[1]),)


def measure(
    f: Callable[..., Any], model: Any, carry: tuple, batch: tuple, key: Any, *, training: bool
) -> tuple[Result, Any]:
    """Run `f(model, *carry, *batch)` in a pass, and give the model with its new buffers too."""
    result, after, checked = checked_pass(
        lambda copy: _called(f, copy, (*carry, *batch)), model, key, training=training
    )
    result, carry = _split_carry(result, carry)
    loss, metrics = _loss_and_metrics(result)
    rows, numbers, ratios, collected = batch_size(batch), {}, {}, {}
    for name, metric in metrics.items():
        if isinstance(metric, Collect):
            collected[name] = metric
        elif not isinstance(metric, tuple):
            array = _array(name, metric, rows)
            numbers[name] = array.mean() if array.ndim else array
        elif len(metric) == 2:
            total, count = _array(name, metric[0], rows), at_least_f32(jnp.asarray(metric[1]))
            ratios[name] = total.sum(), count.sum()
        else:
            raise InputTypeError(
                f"a metric is a number or (total, count), got a tuple of {len(metric)}"
            )
    loss = None if loss is None else at_least_f32(loss)
    good, warnings = checked.all_good(), dict(checked.warnings)
    return Result(loss, numbers, ratios, collected, warnings, good, carry, []), after
