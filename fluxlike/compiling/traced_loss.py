"""A user's loss as a trace, whose numbers are split into terms that add up over batches."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.compiling.functions import repeatable
from fluxlike.compiling.identity import Identity
from fluxlike.compiling.trace import Trace
from fluxlike.core.errors import InputError
from fluxlike.core.tree import is_layer
from fluxlike.inputs import value_checks
from fluxlike.metrics import counts, linearity
from fluxlike.metrics.measure import Result, batch_size
from fluxlike.metrics.report import Report, Term

KEY = jax.ShapeDtypeStruct((2,), np.uint32)


class Measurement(NamedTuple):
    """The outputs of a traced loss for one batch."""

    loss: jax.Array | None  # NaN if a check on values failed
    report: Report
    buffers: list[jax.Array]
    carry: tuple
    good: jax.Array | None


class _Split(NamedTuple):
    """The marks that the loss or a metric is a sum of. Any rest is one more term."""

    marks: tuple[int, ...] = ()
    is_mark: bool = False  # it is that one mark's value, and no more


def with_rows(types: Any, old: int, new: int) -> Any:
    """Stand-ins for a batch with another number of rows."""

    def one(x: Any) -> Any:
        if is_layer(x) or x.shape[:1] != (old,):
            return x
        place = x.sharding
        if isinstance(place, jax.sharding.NamedSharding):
            place = place.update(spec=jax.P())  # the devices may not divide the new number
        return x.update(shape=(new, *x.shape[1:]), sharding=place)

    return jax.tree.map(one, types, is_leaf=is_layer)


def refusal(reason: str) -> InputError:
    """The error for a loss that `accumulate` cannot run in parts."""
    return InputError(
        f"accumulate cannot give the step of one batch for this loss, since {reason}. Use the "
        "built-in losses with agg= and mask=, masked_mean, and means over the rows; or leave "
        "accumulate out"
    )


def _functions(trace: Trace) -> dict[str, Callable[..., Any]]:
    """Those of a loss's `Collect`s, which run on the host."""
    return {name: collect.f for name, collect in trace.shapes.collected.items()}


def _outline(trace: Trace) -> str:
    """The names and the structure of what a loss gives."""
    result = trace.shapes
    collected = {name: collect.arrays for name, collect in result.collected.items()}
    plain = result._replace(collected=collected, carry=jax.tree.leaves(result.carry))
    return str(jax.tree.structure(plain))


class TracedLoss:
    """The trace of a loss for one kind of batch, which reports its numbers as `Term`s.

    It traces `run(arrays, carry, batch, key_data)`, which gives a `Result`. The terms say how the
    loss and each metric add up over batches; see `metrics.counts` and `metrics.linearity`.

    Args:
        types: Stand-ins for the arrays, the carry and the batch.
        in_parts: Whether batches are parts of one step, whose loss must then be exactly theirs.
    """

    def __init__(
        self,
        run: Callable[..., Result],
        types: tuple,
        device: jax.Device,
        *,
        training: bool,
        in_parts: bool = False,
    ) -> None:
        self._run, self._types, self._device = run, types, device
        self._training, self._in_parts = training, in_parts
        self.rows, self.trace = batch_size(types[2]), repeatable(self._traced)
        self.functions = _functions(self.trace)

    def _traced(self) -> Trace:
        return Trace(self._run, *self._types, KEY, device=self._device, derivatives=self._training)

    def is_current(self) -> bool:
        """Whether the Python still gives this trace."""
        now = self._traced()
        self.functions = _functions(now)
        return now.equals(self.trace) and _outline(now) == _outline(self.trace)

    @functools.cached_property
    def identity(self) -> Identity:
        return Identity.of(self.trace.identity, self._splits, _outline(self.trace))

    def _makeups(self, trace: Trace, is_data: Callable[[Any], Any], rows: int | None = None) -> Any:
        """A `Result` of makeups, if these arrays of the carry and the batch are what varies."""
        arrays, *data = self._types
        inputs = [linearity.constant()] * len(arrays)
        for part in jax.tree.leaves(data, is_layer):
            kind = linearity.DATA if not is_layer(part) and is_data(part) else linearity.constant()
            inputs += [kind] * len(jax.tree.leaves(part))
        inputs.append(linearity.constant())
        return trace.outputs.unflatten(
            linearity.makeups(trace.jaxpr, trace.constants, inputs, rows)
        )

    def _has_rows(self, x: Any) -> bool:
        return x.shape[:1] == (self.rows,)

    @functools.cached_property
    def from_rows(self) -> tuple[list[bool], list[bool]]:
        """For each new buffer, and each array of the new carry, whether the rows decide it."""
        found = self._makeups(self.trace, self._has_rows)
        buffers, carry = (
            [not x.is_constant for x in jax.tree.leaves(y)] for y in (found.buffers, found.carry)
        )
        return buffers, carry

    @functools.cached_property
    def _probed(self) -> dict[str, linearity.Probed] | Exception:
        """What two traces with other numbers of rows show, or why there are none."""
        sizes = {size for x in jax.tree.leaves(self._types) for size in x.shape if size}
        few, many, *_ = (p for p in linearity.PRIMES if all(size % p for size in sizes))
        found = []
        for rows in (few, many):
            arrays, *data = self._types
            try:
                data = with_rows(data, self.rows, rows)
                probe = Trace(self._run, arrays, *data, KEY, device=self._device)
                if len(counts.marks_in(probe.jaxpr)) != len(counts.marks_in(self.trace.jaxpr)):
                    raise InputError("it takes a loss of each row in a Python loop")
            except Exception as error:
                return error
            found.append(self._makeups(probe, self._has_rows, rows).numbers)
        return {k: linearity.Probed(x, found[1][k], (few, many)) for k, x in found[0].items()}

    def _refuse_parts(self) -> None:
        cause = self._probed if isinstance(self._probed, Exception) else None
        if isinstance(self._probed, Exception):
            reason: Any = f"it does not run alike on any number of rows ({self._probed!s:.200})"
        else:
            reason = self._probed["loss"].obstacle(counts.marks_in(self.trace.jaxpr))
        if reason:
            raise refusal(reason) from cause

    @functools.cached_property
    def _splits(self) -> dict[str, _Split]:
        trace, marks = self.trace, counts.marks_in(self.trace.jaxpr)
        if self._in_parts:
            self._refuse_parts()
        makeups = functools.cache(lambda: self._makeups(trace, lambda _: True).numbers)

        def split(name: str, output: int) -> _Split:
            own = linearity.mark_at(trace.jaxpr, output) if marks else None
            if self._in_parts:
                chosen = self._probed[name].own_marks()  # type: ignore[index]
            elif own is not None and not marks[own].is_sum:
                chosen = [own]
            else:
                chosen = makeups()[name].linear_marks() if marks else []
                # A sum may have been divided by `len(x)`, and a stack may be one of rows.
                unclear = [n for n in chosen if (marks[n].is_sum and n != own) or marks[n].shape]
                if unclear and not isinstance(self._probed, Exception):
                    chosen = self._probed[name].own_marks()
                elif unclear:
                    chosen = [n for n in chosen if n not in unclear]
            return _Split(tuple(chosen), chosen == [own])

        places = trace.outputs.unflatten(range(trace.outputs.num_leaves))
        return {name: split(name, output) for name, output in places.numbers.items()}

    def __call__(
        self, constants: Sequence[Any], arrays: list, carry: tuple, batch: tuple, key_data: Any
    ) -> Measurement:
        marks, splits = counts.marks_in(self.trace.jaxpr), self._splits

        def scaled(scales: dict) -> tuple[dict, tuple]:
            scaling = counts.Scaling(scales)
            result = self.trace.evaluate(constants, arrays, carry, batch, key_data, bind=scaling)
            derived = {k: result.numbers[k] for k, x in splits.items() if x.marks and not x.is_mark}
            return derived, (result, scaling.counts)

        used = {number for split in splits.values() for number in split.marks}
        ones = {number: jnp.ones(marks[number].shape, marks[number].dtype) for number in used}
        if all(split.is_mark or not split.marks for split in splits.values()):
            derived, (result, counted) = scaled(ones)
        else:
            derived, pullback, (result, counted) = jax.vjp(scaled, ones, has_aux=True)

        def term(number: int, value: jax.Array) -> Term:
            if marks[number].is_sum:
                return Term("sum", value)
            size = marks[number].size
            return Term("mean", value, counted[number] if size is None else None, size)

        def terms(name: str, value: jax.Array) -> list[Term]:
            if name not in derived:
                return [term(n, value) for n in splits[name].marks] or [Term("rows", value)]
            # It is linear in these marks, so each one's part is its derivative by that scale.
            (parts,) = pullback({k: jnp.full_like(x, k == name) for k, x in derived.items()})
            total = sum(parts[number].sum().astype(value.dtype) for number in splits[name].marks)
            rest = jnp.where(jnp.isfinite(total), value - total, 0)
            return [*(term(n, parts[n]) for n in splits[name].marks), Term("rows", rest)]

        found = {name: terms(name, value) for name, value in result.numbers.items()}
        found |= {name: [Term("ratio", *pair)] for name, pair in result.ratios.items()}
        report = Report(found, {k: x.arrays for k, x in result.collected.items()}, result.warnings)
        loss = None if result.loss is None else value_checks.nan_unless(result.loss, result.good)
        return Measurement(loss, report, result.buffers, result.carry, result.good)
