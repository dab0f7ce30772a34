"""`evaluate`: the mean of a function of a model over batches, in test mode."""

import collections
import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.compiling import conditions, programs
from fluxlike.compiling.functions import placed
from fluxlike.compiling.identity import Identity
from fluxlike.compiling.members import for_each, member_of, member_types
from fluxlike.compiling.traced_loss import KEY, TracedLoss
from fluxlike.core.arrays import device_clash
from fluxlike.core.errors import InputError, InputTypeError, public
from fluxlike.core.layer import Layer
from fluxlike.core.paths import Form, flatten
from fluxlike.data.batches import Span
from fluxlike.data.feed import Feed
from fluxlike.distributed.placement import Placement, without_mesh
from fluxlike.inputs import checks
from fluxlike.inputs.convert import with_data_as_arrays
from fluxlike.metrics.measure import Result, measure
from fluxlike.metrics.report import give_warnings
from fluxlike.metrics.tally import Tallies, Tally
from fluxlike.runtime import tuning
from fluxlike.runtime.seeding import checked_key, raw_key


def batch_key(key_data: Any, index: Any) -> jax.Array:
    return jax.random.fold_in(checked_key(key_data), index)


class _CompiledBatch:
    """The trace and the program of an evaluated function, for one kind of batch and carry.

    With `stack`, the arrays and the carry are those of several members of a sweep.
    """

    def __init__(self, run: Callable[..., Result], arrays: list, data: tuple, stack: bool) -> None:
        treedef: Any
        leaves, treedef = jax.tree.flatten(data)
        device = conditions.devices_of([*arrays, *leaves])[0]
        *own, batch = jax.tree.map(conditions.type_of, (arrays, *data))
        types = *(member_types(own) if stack else own), batch
        self.loss = loss = TracedLoss(run, types, device, training=False)

        def flat(constants: list, arrays: list, leaves: list, key_data: Any, index: Any) -> tuple:
            key_data = jax.random.key_data(batch_key(key_data, index))
            carry, batch = treedef.unflatten(leaves)

            def one(own: tuple) -> tuple:
                found = loss(constants, own[0], own[1], batch, key_data)
                return (found.loss, found.report, found.good), jax.tree.leaves(found.carry)

            return for_each(one, (arrays, carry)) if stack else one((arrays, carry))

        self._constants = placed(loss.trace.constants, [*arrays, *leaves])
        self._carry: Any = jax.tree.structure(loss.trace.shapes.carry)
        self._program = programs.program(
            Identity.of("evaluate", loss.identity, stack),
            flat,
            *(self._constants, arrays, leaves, KEY, np.int32(0)),
            options=tuning.quick(device),
        )

    def __call__(self, arrays: list, data: tuple, key_data: Any, index: int) -> tuple:
        args = self._constants, arrays, jax.tree.leaves(data), key_data, np.int32(index)
        results, carry = self._program(*args)
        return results, self._carry.unflatten(carry)


class Evaluator:
    """A callable that gives the mean of a function of a model over batches.

    It traces the function once for each kind of batch, so later changes to the code are not seen.
    With a number of `members`, the arrays and the carry are stacks, and each mean is a list.
    """

    def __init__(
        self, f: Callable[..., Any], form: Form, carry: tuple = (), *, members: int = 0
    ) -> None:
        self._f, self._form, self._carry, self._members = f, form, carry, members
        self._kinds: dict[tuple, _CompiledBatch] = {}

    def _run(self, arrays: list, carry: tuple, batch: tuple, key: Any) -> Result:
        model = self._form.build(arrays)
        return measure(self._f, model, carry, batch, checked_key(key), training=False)[0]

    def _kind(self, arrays: list, data: tuple) -> _CompiledBatch:
        if (key := conditions.kind_of(data)) not in self._kinds:
            try:
                self._kinds[key] = _CompiledBatch(self._run, arrays, data, bool(self._members))
            except ValueError as error:
                clash = device_clash(error, model=arrays, batch=data[1])
                raise clash or error from error.__cause__
        return self._kinds[key]

    def __call__(
        self, arrays: list, feed: Feed, placement: Placement, key_data: Any
    ) -> tuple[float | None, dict]:
        """The mean loss, if there is one, and the metrics."""
        tally = Tallies(self._members) if self._members else Tally()
        waiting, warned = collections.deque[tuple](), set[str]()
        carry, key_data = self._carry, jax.device_get(key_data)

        def settle() -> None:
            index, data, rows, functions, results = waiting.popleft()
            loss, report, good = jax.tree.map(lambda x: x[None], jax.device_get(results))
            give_warnings(report.warnings, warned)
            if good is not None and not good.all():  # Python names the bad value
                own = arrays, data[0]
                own = member_of(own, int(good.argmin())) if self._members else own
                self._run(*placement.readable((*own, data[1], batch_key(key_data, index))))
            tally.add(np.zeros(1) if loss is None else loss, report, rows, functions)

        with contextlib.closing(feed.epoch(0, [0])) as pieces:
            for index, piece in enumerate(pieces):
                batch, rows = piece.batch(0) if isinstance(piece, Span) else piece
                data = carry, placement.put_batch(batch) if placement.chosen else batch
                kind = self._kind(arrays, data)
                results, carry = kind(arrays, data, key_data, index)
                count = kind.loss.rows if rows is None else len(rows)
                waiting.append((index, data, count, kind.loss.functions, results))
                if len(waiting) > 2:
                    settle()
        if not waiting:
            raise InputError(
                "there are no batches to evaluate on; an iterator can be used only once"
            )
        while waiting:
            settle()
        metrics = tally.results()
        return None if kind.loss.trace.shapes.loss is None else metrics.pop("loss"), metrics


def as_carry(state: Any) -> tuple:
    """The user's `carry=` as programs take it: in a tuple of one item, or of none for None."""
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
        f: Returns a number, `(number, {name: metric})` or `{name: metric}`. Each built-in mean in
            a number is weighed by the items that it counted, built-in sums add up, and the rest is
            weighed by the batch's rows. A metric may also be `(total, count)`, or a `Collect`.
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
        feed = Feed.for_evaluation(data, placement)
        evaluator = Evaluator(checks.function("f", f), form, as_carry(carry))
        loss, metrics = evaluator(placement.inward(arrays), feed, placement, raw_key(key))
    if loss is None:
        return metrics
    return (loss, metrics) if metrics else loss
