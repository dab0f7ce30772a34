"""A user's loss as a pure function of a model's arrays, with its metrics and its gradient."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.compiling.identity import Identity
from fluxlike.compiling.trace import Trace
from fluxlike.compiling.traced_loss import KEY, Measurement, TracedLoss, refusal, with_rows
from fluxlike.core import jaxprs
from fluxlike.core.arrays import at_least_f32, is_half
from fluxlike.core.errors import InputError, InputTypeError, ShapeError
from fluxlike.core.paths import Form, flatten, substitute
from fluxlike.core.tree import is_layer
from fluxlike.editing.casts import cast_arrays
from fluxlike.inputs.value_checks import nan_unless
from fluxlike.kernels.precision import with_wide_sums
from fluxlike.metrics import counts
from fluxlike.metrics.linearity import combine_alike
from fluxlike.metrics.measure import Result, batch_size, data_of, measure
from fluxlike.metrics.report import Collect, Term, joined_rows, merged, value_of
from fluxlike.passes.gradient import loss_and_extras
from fluxlike.runtime.seeding import checked_key
from fluxlike.training.carry import in_types_of
from fluxlike.training.optimise import ParameterView


def _collecting(loss: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(loss)
    def collecting(*args: Any) -> tuple:
        value = loss_and_extras(result := loss(*args))[0]
        arrays, form = flatten(result, tie=False)  # it may hold strings and functions
        return value, {"result": Collect(form.build, *(x[None] for x in [value, *arrays]))}

    return collecting


@dataclasses.dataclass(frozen=True)
class Objective:
    """A user's loss in a training pass, as a function of the arrays of a model of one form.

    `trainstep` sets `verbatim`: whatever the loss returns is then not read as metrics, but is
    handed back whole, as the collected value `"result"`.
    """

    loss: Callable[..., Any]
    form: Form
    view: ParameterView
    compute_dtype: Any
    accumulate: int
    verbatim: bool = False

    def run(self, arrays: Sequence[Any], carry: tuple, batch: tuple, key: Any) -> Result:
        kept, used = self.form.buffers, arrays
        if self.compute_dtype is not None:
            # Buffers are sums over many steps, which half precision would round away.
            cast = cast_arrays(arrays, self.form, self.compute_dtype)
            used = substitute(cast, kept, [arrays[index] for index in kept])
        model, key = self.form.build(used), checked_key(key)
        loss = _collecting(self.loss) if self.verbatim else self.loss
        result, after = measure(loss, model, carry, batch, key, training=True)
        if result.loss is None:
            raise InputTypeError("the function must return a loss, or (loss, {name: metric})")
        new = flatten(after)[0]
        buffers = [new[index] for index in kept]
        return result._replace(buffers=buffers, carry=in_types_of(carry, result.carry))

    def parts(self, carry: tuple, batch: tuple) -> list[tuple[np.ndarray, int]]:
        """How `accumulate` splits a batch, if it does: where the parts of each size start."""
        if min(size := batch_size(batch), self.accumulate) == 1:
            return []
        if lengths := {x.shape[0] for x in data_of((carry, batch))} - {size}:
            raise ShapeError(
                f"accumulate splits every array of a batch, and not all have {size} rows: "
                f"{lengths}. Let the loss close over an array that has no row for each item"
            )
        small, larger = divmod(size, self.accumulate)
        edge = larger * (small + 1)
        runs = [(0, edge, small + 1), (edge, size, small)]
        return [
            (np.arange(start, stop, step, dtype=np.int32), step)
            for start, stop, step in runs
            if stop > start
        ]


class Inputs(NamedTuple):
    """The arguments of a traced objective."""

    constants: list[list]  # for each of its traces
    arrays: list
    carry: tuple
    batch: tuple
    key_data: Any
    scale: Any  # by which float16 multiplies the loss, or None


_loss = operator.attrgetter("loss")


class TracedObjective:
    """The trace of an objective for one kind of batch. A call gives the gradient too.

    With `accumulate`, it has a trace for each size of part, and runs the parts in a loop.
    """

    def __init__(self, objective: Objective, types: tuple, device: jax.Device) -> None:
        """`types` stand for the arrays, the carry and the batch."""
        arrays, *data = types
        self._objective, self._device, self.rows = objective, device, batch_size(data[1])
        self._parts = objective.parts(*data)
        self.count = max(sum(len(starts) for starts, _ in self._parts), 1)
        self.losses = [
            TracedLoss(
                objective.run, (arrays, *own), device, training=True, in_parts=own is not data
            )
            for own in [with_rows(data, self.rows, size) for _, size in self._parts] or [data]
        ]
        self.constants = [loss.trace.constants for loss in self.losses]
        uses = objective.view.indices, objective.form.buffers, objective.accumulate, self.rows
        traces = Identity.of(*(loss.identity for loss in self.losses))
        # A custom rule that its trace does not show may close over that trace's own values.
        self._reruns = traces.has_rules and not traces.is_whole and not self._parts
        self.identity = Identity.of(traces, Identity(repr(uses), embeds=self._reruns))
        if self._parts:
            self._check_parts(Trace(objective.run, *types, KEY, device=device))

    def _check_parts(self, whole: Trace) -> None:
        for loss in self.losses:
            if not combine_alike(whole.jaxpr, loss.trace.jaxpr, self.rows / loss.rows):
                raise refusal(f"it has other terms for {self.rows} rows than for {loss.rows}")
        carry = zip(jax.tree.leaves(whole.shapes.carry), self.losses[0].from_rows[1], strict=True)
        if any(varies and not x.shape for x, varies in carry):
            raise refusal("its carry has one number for all the rows, which those decide")

    def check_trains(self) -> None:
        jaxpr, indices = self.losses[0].trace.jaxpr, self._objective.view.indices
        if not jaxprs.depends(jaxpr, indices, 0):
            raise InputError(
                "the loss does not depend on the trainable arrays of the model that it is given, "
                "so nothing would be learnt. Use its first argument, and not a model from outside, "
                "and check what is frozen or left out by only="
            )

    def at(self, inputs: Inputs, params: list) -> Inputs:
        return inputs._replace(
            arrays=substitute(inputs.arrays, self._objective.view.indices, params)
        )

    def forward(self, inputs: Inputs) -> Measurement:
        if not self._parts:
            return self.losses[0](inputs.constants[0], *inputs[1:5])
        return self._in_parts(inputs, lambda run, arrays, _: (run(arrays), []), [])[0]

    def __call__(self, inputs: Inputs) -> tuple[Measurement, list]:
        """What the batch gives, and the gradient."""
        params = self._objective.view.pick(inputs.arrays)
        if self._parts:
            found, grads = self._accumulated(
                inputs, [at_least_f32(jnp.zeros_like(x)) for x in params]
            )
        elif self._reruns:
            found, grads = self.forward(inputs), self._gradient(self._rerun, inputs, _loss)[1]
        else:
            found, grads = self._gradient(self.forward, inputs, _loss)
        grads = grads if inputs.scale is None else [at_least_f32(g) / inputs.scale for g in grads]
        return found, [g.conj().astype(x.dtype) for g, x in zip(grads, params, strict=True)]

    def _rerun(self, inputs: Inputs) -> Any:
        result = self._objective.run(*inputs[1:5])
        return result._replace(collected={}, carry=())

    def _gradient(
        self, run: Callable[[Inputs], Measurement], inputs: Inputs, loss_of: Callable[..., Any]
    ) -> tuple[Measurement, list]:
        def scaled(params: list) -> tuple[jax.Array, Measurement]:
            loss = loss_of(found := run(self.at(inputs, params)))
            return loss if inputs.scale is None else loss * inputs.scale, found

        gradient, params = jax.grad(scaled, has_aux=True), self._objective.view.pick(inputs.arrays)
        has_half = jaxprs.makes(self.losses[0].trace.jaxpr, is_half)
        grads, found = with_wide_sums(gradient, params) if has_half else gradient(params)
        return found, grads

    def _accumulated(self, inputs: Inputs, zeros: list) -> tuple[Measurement, list]:
        """Each part's terms get the weights that they have in the whole batch's loss."""
        totals: list = []
        if any(mark.size is None for mark in counts.marks_in(self.losses[0].trace.jaxpr)):
            # XLA keeps only as much of this pass as it takes to count what the masks keep.
            totals = [term.count for term in self.forward(inputs).report.terms["loss"]]

        def weighed(index: int, term: Term, rows: int) -> jax.Array:
            if term.count is None:
                return term.value.sum() * (1 if term.kind == "sum" else rows / self.rows)
            count, total = (x.astype(term.value.dtype) for x in (term.count, totals[index]))
            return (term.value * count / jnp.maximum(total, 1)).sum()

        def visit(run: Callable[[list], Measurement], arrays: list, rows: int) -> tuple:
            def share(found: Measurement) -> jax.Array:
                terms = enumerate(found.report.terms["loss"])
                total: Any = sum(weighed(index, term, rows) for index, term in terms)
                return nan_unless(total, found.good)

            return self._gradient(lambda x: run(x.arrays), inputs._replace(arrays=arrays), share)

        return self._in_parts(inputs, visit, zeros)

    def _in_parts(self, inputs: Inputs, visit: Callable[..., tuple], sums: list) -> tuple:
        """The batch's measurement, and the sums of what else `visit` gives for each part."""
        kept, stacks = self._objective.form.buffers, []
        buffers, key = [inputs.arrays[index] for index in kept], checked_key(inputs.key_data)

        def add(number: int, state: tuple, start: jax.Array) -> tuple:
            size = self._parts[number][1]
            data, own_key = part_of((inputs.carry, inputs.batch), key, start, size)

            def run(arrays: list) -> Measurement:
                args: tuple = arrays, *data, jax.random.key_data(own_key)
                return self.losses[number](inputs.constants[number], *args)

            # Statistics pass from part to part. Any other buffer, such as a counter, moves once.
            rows = zip(kept, state[0], self.losses[number].from_rows[0], strict=True)
            moving = {index: x for index, x, varies in rows if varies}
            found, more = visit(run, substitute(inputs.arrays, moving, moving.values()), size)
            added = [a + at_least_f32(b) for a, b in zip(state[1], more, strict=True)]
            return (found.buffers, added), found._replace(buffers=[])

        # On the CPU, XLA's convolutions are many times slower inside a loop.
        unroll = self._device.platform == "cpu"
        stack: Any
        for number, (starts, _) in enumerate(self._parts):
            step = functools.partial(add, number)
            (buffers, sums), stack = jax.lax.scan(step, (buffers, sums), starts, unroll=unroll)
            stacks.append(stack)
        report = merged([x.report for x in stacks], [size for _, size in self._parts])
        good = jnp.concatenate([jnp.isfinite(x.loss) for x in stacks]).all()
        loss = nan_unless(value_of(report.terms["loss"]), good)
        carry = jax.tree.map(_joined, *(x.carry for x in stacks))
        return Measurement(loss, report, buffers, carry, good), sums


def _joined(*stacks: jax.Array) -> jax.Array:
    """An array of the carry, from the parts'. They agree on one that has no rows."""
    return joined_rows(*stacks) if stacks[0].ndim > 1 else stacks[0][0]


def part_of(batch: tuple, key: jax.Array, start: Any, size: int) -> tuple[tuple, jax.Array]:
    """Some rows of a batch, and their key."""

    def rows(x: Any) -> Any:
        return x if is_layer(x) or not np.ndim(x) else jax.lax.dynamic_slice_in_dim(x, start, size)

    return jax.tree.map(rows, batch, is_leaf=is_layer), jax.random.fold_in(key, start)
