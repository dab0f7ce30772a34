"""Dispatching a run's steps without waiting for them, and reading what they gave."""

import collections
import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.compiling import conditions
from fluxlike.compiling.traced_loss import with_rows
from fluxlike.core.arrays import different_devices, is_key
from fluxlike.data.batches import Batch, Span
from fluxlike.data.feed import Joining
from fluxlike.distributed.placement import Placement
from fluxlike.metrics.report import give_warnings, value_of
from fluxlike.metrics.tally import Tally
from fluxlike.training.compiled_step import CompiledStep
from fluxlike.training.diagnose import Failure, diagnose
from fluxlike.training.interrupt import uninterrupted
from fluxlike.training.step import State, Status, Step, TracedStep
from fluxlike.training.step_cache import Pace, StepCache
from fluxlike.training.store import Store, types_of

_POLL_STEPS, _POLL_SECONDS = 16, 0.02
_WAITING_BYTES = 256 << 20  # of batches that `fit` has sent ahead of the device


class _Sent(NamedTuple):
    """A record of one dispatch, with its data, in case a step of it has to be replayed."""

    first: int
    data: Batch | Span
    compiled: CompiledStep
    tally: Tally | None
    results: tuple | None  # the losses and the report

    @property
    def rows(self) -> int:
        """How many items of the data each step took."""
        if isinstance(self.data, Span):
            return self.data.size
        rows = self.data.rows
        return self.compiled.traced.objective.rows if rows is None else len(rows)


def _is_joined(data: Batch | Span) -> TypeGuard[Span]:
    return isinstance(data, Span) and data.is_joined


def _stacks(records: Sequence[_Sent]) -> Iterator[tuple]:
    """For each series of like dispatches: the first, and all their results, on the host."""
    pairs = zip(records, jax.device_get([record.results for record in records]), strict=True)
    for _, series in itertools.groupby(pairs, lambda x: (x[0].compiled, x[0].tally, x[0].rows)):
        alike, results = zip(*series, strict=True)
        # A single step's results have no axis of steps.
        rows = [slice(x.data.count) if _is_joined(x.data) else None for x in alike]

        def joined(*arrays: np.ndarray, rows: list = rows) -> np.ndarray:
            return np.concatenate([x[own] for x, own in zip(arrays, rows, strict=True)])

        yield alike[0], *jax.tree.map(joined, *results)


def _count(tally: Tally, record: _Sent, losses: np.ndarray, report: Any) -> None:
    functions = record.compiled.traced.objective.losses[0].functions
    tally.add(losses, report, record.rows, functions, ~np.isnan(losses))


class Engine:
    """The dispatcher of a run's steps, which owns its state on the devices.

    It sends steps without waiting for them, reads their results later, and raises if one failed.
    """

    def __init__(
        self,
        step: Step,
        state: State,
        layout: State,
        placement: Placement,
        trace: Callable[..., TracedStep] = TracedStep,
    ) -> None:
        self.placement, self._pace, self._trace = placement, Pace(placement.devices), trace
        self._sent: collections.deque[_Sent] = collections.deque()
        self._polled, self._warned = time.monotonic(), set[str]()
        self._last_count = 0
        self._follow(step, state, layout)
        self.load(step, state, layout)

    def _follow(self, step: Step, state: State, layout: State) -> None:
        self.step, self.types, self.layout = step, types_of(state, layout), layout
        self.step_cache = StepCache(step, self.types, self.placement, self._pace, self._trace)

    def load(self, step: Step, state: State, layout: State) -> None:
        """Go on from another state, or with another step. Call it after `sync`."""
        store = Store(state, layout, self.placement, self._pace.tuning.packed_size)
        if step != self.step or jax.tree.flatten(store.types) != jax.tree.flatten(self.types):
            self._follow(step, state, layout)
        self._store = store
        self._sent.clear()
        self.steps = self._status_of(state.status).steps

    def set_carry(self, carry: tuple) -> None:
        """Call it after `sync`."""
        self._store.replace("carry", carry)

    def outline(self) -> Any:
        """The model, with arrays on the host that have the right shapes and take no memory."""
        return self.step.objective.form.build(
            jnp.zeros(x.shape, x.dtype)
            if is_key(x)
            else np.broadcast_to(np.zeros((), x.dtype), x.shape)
            for x in self.types.arrays
        )

    def copy(self, field: str) -> Any:
        """A copy of one field of the state, which later steps leave alone."""
        return self._store.copy(field)

    def state(self) -> State:
        return self._store.state()

    def status(self) -> Status:
        return self._status_of(self.copy("status"))

    def _status_of(self, vector: Any) -> Status:
        return Status(*jax.device_get(vector).tolist())

    def metrics(self) -> dict[str, jax.Array]:
        """Those of the last step, on the device."""
        if not (results := self._store.results):
            return {}
        terms = {name: x for name, x in results[1].terms.items() if name != "loss"}
        last = jax.tree.map(lambda x: x[self._last_count - 1], terms) if results[0].ndim else terms
        return {name: value_of(x) for name, x in last.items()}

    @property
    def waiting(self) -> int:
        """The dispatches that are not yet known to be good."""
        return len(self._sent)

    def settled(self, tally: Tally) -> Tally:
        """A copy of a tally with the steps that are under way, safe to take in a signal handler."""
        records = [record for record in list(self._sent) if record.tally is tally]
        tally = Tally(tally.sums, tally.rows)
        for stack in _stacks(records):
            _count(tally, *stack)
        return tally

    def _compiled_for(self, leaves: list, treedef: Any) -> CompiledStep:
        compiled = self.step_cache.find(leaves, treedef)
        if (size := self._pace.tuning.packed_size) != self._store.packed_size:
            self._keep_last_results()
            self._store = Store(self.state(), self.layout, self.placement, size)
        return compiled

    def plan(self, steps: int) -> None:
        """Say how many more steps are to come."""
        self._pace.planned = self._pace.taken + steps

    def joining(self, batch: tuple, every: int | None) -> Joining | None:
        """How many steps on batches like this go in one dispatch, or None for one at a time.

        `every` is the number of steps between entries, which no dispatch may exceed.
        """
        compiled = self._compiled_for(*jax.tree.flatten(batch))
        most = self._pace.tuning.steps_a_dispatch
        if most == 1 or not compiled.work.is_light:
            return None
        return Joining(min(most, every or most), bool(self._pace.tuning.unroll))

    def prepare(self, data: Batch | Span, short: int | None) -> None:
        """Start to compile for this data, and meanwhile for a later batch of `short` rows."""
        if len(self.placement.devices) > 1:
            return
        batch = data.data.types(data.size) if isinstance(data, Span) else data.arguments
        types = jax.tree.map(conditions.type_of, batch)
        self._check_device(jax.tree.leaves(batch))
        compiled = self._compiled_for(*jax.tree.flatten(types))
        if _is_joined(data):
            compiled.for_span(self._store, self._pace.tuning, data)
        else:
            compiled.for_one_step(self._store, self._pace.tuning)
        if short is None:
            return
        with contextlib.suppress(Exception):  # which that batch will raise, when it comes
            types = with_rows(types, compiled.traced.objective.rows, short)
            compiled = self._compiled_for(*jax.tree.flatten(types))
            compiled.for_one_step(self._store, self._pace.tuning)

    def run(self, data: Batch | Span, tally: Tally | None = None) -> jax.Array:
        """Dispatch steps, and give their losses. `tally` gets the results when they are read."""
        if _is_joined(data):
            count = data.count
            compiled = self._compiled_for(*jax.tree.flatten(data.data.types(data.size)))
            program = compiled.for_span(self._store, self._pace.tuning, data)
            inputs: Any = data.where()
        else:
            if isinstance(data, Batch) and self.placement.chosen:
                data = data._replace(arguments=self.placement.put_batch(data.arguments))
            batch = data.batch(0) if isinstance(data, Span) else data
            inputs, treedef = jax.tree.flatten(batch.arguments)
            count, compiled = 1, self._compiled_for(inputs, treedef)
            program = compiled.for_one_step(self._store, self._pace.tuning)
        try:
            results = self._store.advance(program, compiled.constants, inputs)
        except ValueError:
            self._check_device(jax.tree.leaves(inputs))
            raise
        if tally is not None or not self.step.skip:
            # Holding every loss would move the program's buffers about, and make XLA record its
            # CUDA graph again for each step.
            kept = None if tally is None else results
            self._sent.append(_Sent(self.steps, data, compiled, tally, kept))
        self.steps, self._last_count = self.steps + count, count
        self.step_cache.note_steps(count)
        return results[0]

    def _check_device(self, leaves: list) -> None:
        home = self.placement.replicated
        for x in () if self.placement.chosen else leaves:
            elsewhere = getattr(x, "committed", False) and x.sharding != home
            if elsewhere and (error := different_devices(model=self._store.buffers, batch=x)):
                raise error from None

    def poll(self, *, throttle: bool = False) -> None:
        """Now and then, read the results that are ready. `throttle` bounds the data in flight."""
        sent, count = self._sent, 0
        if throttle and len(sent) > 2:
            waiting_bytes = sent[-1].compiled.batch_bytes * len(sent)
            count = len(sent) - 2 if waiting_bytes > _WAITING_BYTES else 0
        if self.placement.spans_processes:
            # All processes must notice a failure at the same step, or the others would hang.
            count = len(sent) if len(sent) >= _POLL_STEPS else count
        elif not count and time.monotonic() - self._polled > _POLL_SECONDS:
            self._polled = time.monotonic()
            self._keep_last_results()
            ready = (
                n for n in range(len(sent), 0, -1) if (x := sent[n - 1].results) and x[0].is_ready()
            )
            count = next(ready, 0)
        if count:
            self._read(count)

    def _keep_last_results(self) -> None:
        if self._sent and self._sent[-1].results is None:
            self._sent[-1] = self._sent[-1]._replace(results=self._store.results)

    def sync(self) -> None:
        """Wait for every step, and raise if one failed."""
        jax.block_until_ready(self._store.results or self._store.buffers)
        if self._sent:
            self._read(len(self._sent))

    def _read(self, count: int) -> None:
        self._keep_last_results()
        records = list(itertools.islice(self._sent, count))
        # A failure halts every later step, so the last loss speaks for all before it.
        stacks = list(_stacks([r for r in records if r.tally is not None or r is records[-1]]))
        may_fail = bool(stacks) and not self.step.skip
        with uninterrupted():
            for record, *results in stacks:
                if record.tally is not None:
                    _count(record.tally, record, *results)
            for _ in records:
                self._sent.popleft()
            failures = self._failures(np.isnan(stacks[-1][1]).any(0)) if may_fail else []
        for _, _, report in stacks:
            give_warnings(report.warnings, self._warned)
        for member, state in failures:
            self._report_failure(member, self._explain(records, state))

    def _failures(self, has_failed: np.ndarray) -> list[tuple[int, State]]:
        """The last good state, if a step has failed. Later steps go on from it."""
        if not has_failed:
            return []
        status, state = self.status(), self.state()
        self.load(self.step, state._replace(status=status._replace(halted=0).vector()), self.layout)
        return [(0, state)]

    def _report_failure(self, member: int, failure: Failure) -> None:
        raise failure.kind(
            f"training stopped at step {failure.step}: {failure.cause}. The trainer keeps the last "
            "good model"
        )

    def _explain(self, records: list[_Sent], state: State) -> Failure:
        status = Status(*jax.device_get(state.status).tolist())
        record = next((r for r in reversed(records) if r.first <= status.steps), records[0])
        data = record.data
        batch = data.batch(status.steps - record.first) if isinstance(data, Span) else data
        inputs = self.placement.readable((state.arrays, state.carry, batch.arguments))
        details: tuple = (*inputs, status.key(), status.steps + 1, batch.rows)
        return diagnose(self.step.objective, *details)
