"""`evaluate`: the mean of a function of a model over batches, in test mode."""

import collections
import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.compiling import programs
from fluxlike.core.arrays import device_clash
from fluxlike.core.errors import InputError, InputTypeError, public
from fluxlike.core.layer import Layer
from fluxlike.core.paths import Form, flatten
from fluxlike.data.batches import Batch, is_arrays
from fluxlike.data.feed import Feed
from fluxlike.distributed.placement import Placement, without_mesh
from fluxlike.inputs import checks
from fluxlike.inputs.convert import with_data_as_arrays
from fluxlike.metrics.report import UNEVEN, give_warnings, measure
from fluxlike.metrics.tally import Tally
from fluxlike.runtime.seeding import checked_key, raw_key


def batch_key(key_data: Any, index: Any) -> jax.Array:
    return jax.random.fold_in(checked_key(key_data), index)


class Evaluator:
    """The mean of a function of a model over batches, with the programs that it has traced."""

    def __init__(self, f: Callable[..., Any], form: Form, carry: tuple = ()) -> None:
        self._f, self._form, self._carry = f, form, carry
        self._programs: dict[tuple, Callable[..., Any]] = {}

    def _measure(
        self, arrays: list, key_data: Any, index: Any, carry: tuple, batch: tuple
    ) -> tuple:
        model, key = self._form.build(arrays), batch_key(key_data, index)
        found = measure(self._f, model, carry, batch, key, training=False)
        return (found.loss, found.report, found.good), found.carry

    def __call__(
        self, arrays: list, feed: Feed, placement: Placement, key_data: Any
    ) -> tuple[float | None, dict]:
        """The mean loss, if there is one, and the metrics."""
        tally, waiting, warned = Tally(), collections.deque[tuple](), {UNEVEN}
        carry, has_loss = self._carry, False

        def settle() -> None:
            nonlocal has_loss
            args, rows, results = waiting.popleft()
            loss, report, good = jax.device_get(results)
            give_warnings(report.warnings, warned)
            if good is not None and not good:
                self._measure(*placement.readable(args))  # names the bad value
            has_loss = loss is not None
            tally.add(loss, report, None if rows is None else len(rows), taken=True)

        with contextlib.closing(feed.epoch(0, [0])) as batches:
            for index, data in enumerate(batches):
                assert isinstance(data, Batch)
                if index == 1:
                    warned.remove(UNEVEN)  # only now has the data been split
                batch = placement.put_batch(data.arguments) if placement.chosen else data.arguments
                args = arrays, key_data, np.int32(index), carry, batch
                if (kind := programs.signature(args)) not in self._programs:
                    self._programs[kind] = programs.compiled(self._measure, *args)
                try:
                    results, carry = self._programs[kind](*args)
                except ValueError as error:
                    clash = device_clash(error, model=arrays, batch=batch)
                    raise clash or error from error.__cause__
                waiting.append((args, data.rows, results))
                if len(waiting) > 2:
                    settle()
        if not waiting:
            raise InputError(
                "there are no batches to evaluate on; an iterator can be used only once"
            )
        while waiting:
            settle()
        metrics = tally.results()
        return metrics.pop("loss") if has_loss else None, metrics


def carried(state: Any) -> tuple:
    """The user's `carry=` as the programs take it."""
    if state is None:
        return ()
    return (jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), with_data_as_arrays(state)),)


@public
def evaluate(
    f: Callable[..., Any],
    model: Any,
    data: Iterable[Any],
    *,
    key: jax.Array | None = None,
    carry: Any = None,
) -> Any:
    """The mean of `f(model, *batch)` in test mode, as if all the data were one batch.

    Args:
        f: Returns a number, `(number, {name: metric})` or `{name: metric}`. A built-in loss is
            weighed by the items that it counted, and another number by the batch's. A metric may
            also be `(total, count)`, or a `Collect`.
        model: A layer, or any structure of layers and arrays.
        data: A `DataLoader`, any iterable of batches, or a tuple of arrays for one batch. A batch
            that is a tuple or list is several arguments.
        key: A JAX random key for layers that draw in test mode. None draws from the stream that
            `seed` sets.
        carry: State for the first batch, such as a recurrent layer's. With it,
            `f(model, carry, *batch)` gives `(result, carry)`.

    Returns:
        What `f` gives, as Python floats over all the data: a number, a dict, or both.

    Examples:
        >>> data = fl.DataLoader((np.eye(2)[[0, 0, 0, 0, 1]], np.zeros(5, int)), batchsize=4)
        >>> fl.evaluate(lambda m, x, y: fl.accuracy(m(x), y), fl.Chain(), data)
        0.8
    """
    if isinstance(f, Layer):
        raise InputTypeError("the function comes first: evaluate(f, model, data)")
    arrays, form = flatten(model)
    placement = Placement.around(arrays)
    with without_mesh():
        feed = Feed([data] if is_arrays(data) else data, placement)
        evaluator = Evaluator(checks.function("f", f), form, carried(carry))
        loss, metrics = evaluator(placement.inward(arrays), feed, placement, raw_key(key))
    if loss is None:
        return metrics
    return (loss, metrics) if metrics else loss
