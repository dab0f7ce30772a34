"""Running a model in test mode, compiled once for each shape."""

import collections
import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike import checks
from fluxlike.core.arrays import device_clash, is_inexact, is_traced
from fluxlike.core.errors import ShapeError, public
from fluxlike.core.layer import Layer
from fluxlike.core.paths import Form, flatten
from fluxlike.data.feed import Batch, Feed, arguments, is_arrays
from fluxlike.data.loader import DataLoader
from fluxlike.data.placement import Placement
from fluxlike.layers import Chain
from fluxlike.seeding import checked_key, raw_key
from fluxlike.training import doubts
from fluxlike.training.history import Tally
from fluxlike.training.objective import batch_size, loss_and_metrics, tallied
from fluxlike.training.traced import TracedLoss
from fluxlike.training_pass import checked_pass


def _in_test_mode(
    f: Callable[..., Any], model: Any, key_data: Any, index: Any, batch: tuple
) -> tuple:
    """The result, whether all checks on values passed if there were any, and their doubts."""
    key = jax.random.fold_in(checked_key(key_data), index)
    result, _, answers = checked_pass(lambda m: f(m, *batch), model, key, training=False)
    return result, answers.all_good(), doubts.as_metrics(answers.doubts)


def _measure(
    f: Callable[..., Any], form: Form, arrays: list, key_data: Any, index: Any, batch: tuple
) -> tuple:
    """The loss, or None if `f` gives only metrics, and the metrics: NaN if a check failed."""
    result, good, doubted = _in_test_mode(f, form.build(arrays), key_data, index, batch)
    size = batch_size(batch)
    if isinstance(result, Mapping):
        totals: tuple = None, tallied(result, size)
    else:
        loss, metrics = loss_and_metrics(result, size)
        totals = tallied({"loss": loss}, size), metrics
    return jax.tree.map(lambda x: checks.poison(x, good), totals), doubted


class Evaluator:
    """Averages a function of a model over batches."""

    def __init__(self, f: TracedLoss) -> None:
        self.f = f
        self.forget_programs()

    def forget_programs(self) -> None:
        self._eager = functools.partial(_measure, self.f)
        self._compiled = jax.jit(self._eager, static_argnums=0)

    def __call__(
        self, form: Form, arrays: list, feed: Feed, placement: Placement, key_data: Any
    ) -> tuple[dict, dict]:
        """The mean loss by its name, if there is one, and the mean metrics."""
        tallies, waiting = (Tally(), Tally()), collections.deque[tuple]()
        warned: set[str] = set()

        def settle() -> None:
            index, batch, results = waiting.popleft()
            results, doubted = jax.device_get(results)
            doubts.report(doubted, warned)
            if any(np.isnan(x).any() for x in jax.tree.leaves(results)):
                self._eager(
                    form, placement.gather(arrays), key_data, index, placement.gather(batch)
                )  # names a bad label
            for tally, pairs in zip(tallies, results, strict=True):
                tally.extend(pairs or {})

        with contextlib.closing(feed.epoch(0, [0])) as batches:
            for index, data in enumerate(batches):
                assert isinstance(data, Batch)
                batch = placement.put_batch(data.arguments) if placement.chosen else data.arguments
                try:
                    waiting.append(
                        (index, batch, self._compiled(form, arrays, key_data, index, batch))
                    )
                except ValueError as error:
                    raise (
                        device_clash(error, model=arrays, batch=batch) or error
                    ) from error.__cause__
                if len(waiting) > 2:
                    settle()
        if not waiting:
            raise ValueError(
                "there are no batches to evaluate on; an iterator can be used only once"
            )
        while waiting:
            settle()
        return tallies[0].means(), tallies[1].means()


@functools.lru_cache(maxsize=16)
def _evaluator(f: Callable[..., Any]) -> Evaluator:
    return Evaluator(TracedLoss(f))


@public
def evaluate(
    f: Callable[..., Any], model: Any, data: Iterable[Any], *, key: jax.Array | None = None
) -> Any:
    """The mean of `f(model, *batch)` in test mode, with batches weighed by their size.

    `f` returns a number, `(number, {name: metric})` or `{name: metric}`, and the result has the
    same form, in floats. A metric given as `(total, count)` is summed first. `data` is a series
    of batches, or a tuple of arrays for one batch.

    Examples:
        >>> data = fl.DataLoader((np.eye(2)[[0, 0, 0, 0, 1]], np.zeros(5, int)), batchsize=4)
        >>> fl.evaluate(lambda m, x, y: fl.accuracy(m(x), y), fl.Chain(), data)
        0.8
    """
    if isinstance(f, Layer):
        raise TypeError("the function comes first: evaluate(f, model, data)")
    arrays, form = flatten(model)
    placement = Placement.around(arrays)
    feed = Feed([data] if is_arrays(data) else data, placement)
    evaluator = _evaluator(
        f if isinstance(checks.function("f", f), Hashable) else functools.partial(f)
    )
    if evaluator.f.rebound():
        evaluator.forget_programs()
    loss, metrics = evaluator(form, arrays, feed, placement, raw_key(key))
    if not loss:
        return metrics
    return (loss["loss"], metrics) if metrics else loss["loss"]


def _forward(model: Any, key_data: Any, index: Any, batch: tuple) -> Any:
    return _in_test_mode(lambda m, *inputs: m(*inputs), model, key_data, index, batch)


_forward_compiled = jax.jit(_forward)


def _predict(model: Layer, key_data: Any, index: int, batch: tuple) -> Any:
    try:
        output, good, doubted = _forward_compiled(model, key_data, index, batch)
    except ValueError as error:
        raise device_clash(error, model=model, input=batch) or error from error.__cause__
    if not is_traced(*doubted.values()):
        doubts.report(jax.device_get(doubted), set())
    if is_traced(good):  # under the user's own transform, nothing can be raised
        return jax.tree.map(lambda y: _spoilt(y, good), output)
    if good is not None and not jax.device_get(good):
        _forward(model, key_data, index, batch)  # names the index that is out of range
    return output


def _spoilt(y: jax.Array, good: jax.Array) -> jax.Array:
    """An output, or if a check failed NaN or a class that does not exist."""
    if jnp.issubdtype(y.dtype, jnp.signedinteger):
        return jnp.where(good, y, jnp.iinfo(y.dtype).min)
    return checks.poison(y, good) if is_inexact(y) else y


@public
def predict(
    model: Callable[..., Any], x: Any, *, batchsize: int | None = None, key: jax.Array | None = None
) -> Any:
    """`model(x)` in test mode, compiled, and `batchsize` rows at a time if that is given.

    A tuple is several inputs. The result stays on the model's device.

    Examples:
        >>> fl.predict(fl.Dense(3, 2), np.ones((10, 3)), batchsize=4).shape
        (10, 2)
    """
    layer = model if isinstance(model, Layer) else Chain(model)
    key_data, inputs = raw_key(key), x if isinstance(x, tuple) else (x,)
    if batchsize is None:
        return _predict(layer, key_data, 0, arguments(inputs))
    outputs = []
    for index, batch in enumerate(DataLoader(inputs, batchsize)):
        outputs.append(_predict(layer, key_data, index, arguments(batch, copy=False)))
        if any(y.shape[:1] != (batch_size(batch),) for y in jax.tree.leaves(outputs[-1])):
            raise ShapeError(
                "with batchsize=, every output must have one row for each row of the input"
            )
        if index > 1:
            jax.block_until_ready(outputs[-3])  # bounds the inputs that wait on the device
    return jax.tree.map(lambda *ys: _joined(list(ys)), *outputs)


def _joined(parts: list[jax.Array]) -> jax.Array:
    # XLA is slow to compile a concatenation of very many arrays.
    while len(parts) > 1:
        parts = [jnp.concatenate(parts[i : i + 16]) for i in range(0, len(parts), 16)]
    return parts[0]
