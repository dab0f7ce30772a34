"""Dispatching a run's steps without waiting for them, and reading what they gave."""

import collections
import contextlib
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.compiling import programs
from fluxlike.compiling.traced_loss import with_rows
from fluxlike.core.arrays import different_devices, is_key
from fluxlike.core.errors import TrainingError
from fluxlike.data.batches import Batch, Span
from fluxlike.data.feed import Joining
from fluxlike.distributed.placement import Placement
from fluxlike.metrics.report import give_warnings, value_of
from fluxlike.metrics.tally import Tally
from fluxlike.runtime import tuning
from fluxlike.training.diagnose import diagnose
from fluxlike.training.interrupt import uninterrupted
from fluxlike.training.kinds import Kind, Kinds
from fluxlike.training.step import State, Status, Step
from fluxlike.training.store import Store, types_of

_POLL_STEPS, _POLL_SECONDS = 16, 0.02
_WAITING_BYTES = 256 << 20  # of batches that `fit` has sent ahead of the device


class _Sent(NamedTuple):
    """Steps that were dispatched, with their data, in case one has to be replayed."""

    first: int
    data: Batch | Span
    kind: Kind
    tally: Tally | None
    results: tuple | None  # the losses and the report

    @property
    def rows(self) -> int:
        """How many items of the data each step took."""
        if isinstance(self.data, Span):
            return self.data.size
        return self.kind.traced.objective.rows if self.data.rows is None else len(self.data.rows)


def _stacks(records: Sequence[_Sent]) -> Iterator[tuple]:
    """For each series of like dispatches: the first, and all their results, on the host."""
    pairs = zip(records, jax.device_get([record.results for record in records]), strict=True)
    for _, series in itertools.groupby(pairs, lambda x: (x[0].kind, x[0].tally, x[0].rows)):
        alike, results = zip(*series, strict=True)
        # A single step's results have no axis of steps.
        rows = [
            slice(x.data.count) if own[0].ndim else None
            for x, own in zip(alike, results, strict=True)
        ]

        def joined(*arrays: np.ndarray, rows: list = rows) -> np.ndarray:
            return np.concatenate([x[own] for x, own in zip(arrays, rows, strict=True)])

        yield alike[0], *jax.tree.map(joined, *results)


def _count(tally: Tally, record: _Sent, losses: np.ndarray, report: Any) -> None:
    functions = record.kind.traced.objective.losses[0].functions
    tally.add(losses, report, record.rows, functions, ~np.isnan(losses))


class Engine:
    """A run's state on the devices, on which steps are dispatched without waiting.

    It starts with programs that are quick to compile, and changes to faster ones when the steps
    that it has taken and `planned` repay that.
    """

    def __init__(self, step: Step, state: State, layout: State, placement: Placement) -> None:
        self.placement, self.planned, self._taken = placement, 0, 0
        self._sent: collections.deque[_Sent] = collections.deque()
        self._polled, self._warned = time.monotonic(), set[str]()
        self._tuning = tuning.tuning_for(placement.devices, half=False, long=False)
        self._is_long, self._last_count = False, 0
        self._follow(step, state, layout)
        self.load(step, state, layout)

    def _follow(self, step: Step, state: State, layout: State) -> None:
        self.step, self.types, self.layout = step, types_of(state, layout), layout
        self.kinds = Kinds(step, self.types, self.placement, is_long=self._is_long)

    def load(self, step: Step, state: State, layout: State) -> None:
        """Go on from another state, or with another step. Call it after `sync`."""
        store = Store(state, layout, self.placement, self._tuning.packed_size)
        if step != self.step or jax.tree.flatten(store.types) != jax.tree.flatten(self.types):
            self._follow(step, state, layout)
        self._store = store
        self._sent.clear()
        self.steps = int(Status(*jax.device_get(state.status)).steps)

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
        return Status(*jax.device_get(self.copy("status")).tolist())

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

    def _kind(self, leaves: list, treedef: Any) -> Kind:
        kind = self.kinds.find(leaves, treedef)
        if not self._is_long and max(self._taken, self.planned) >= kind.steps_to_repay:
            chosen = tuning.tuning_for(self.placement.devices, half=self.kinds.is_half, long=True)
            if chosen.packed_size:
                self._keep_last_results()
                self._store = Store(self.state(), self.layout, self.placement, chosen.packed_size)
            if chosen != self._tuning:
                self._tuning, self._is_long = chosen, True
                self.kinds.lengthen()
                return self.kinds.find(leaves, treedef)
            kind.steps_to_repay = math.inf  # this platform has only one kind of program
        return kind

    def plan(self, steps: int) -> None:
        """Say how many more steps are to come."""
        self.planned = self._taken + steps

    def joining(self, batch: tuple, every: int | None) -> Joining | None:
        """How steps on batches like this one are joined, with a stop after `every` so many."""
        kind, most = self._kind(*jax.tree.flatten(batch)), self._tuning.steps_a_dispatch
        if most == 1 or not kind.work.is_light:
            return None
        return Joining(min(most, every or most), bool(self._tuning.unroll))

    def prepare(self, data: Batch | Span, short: int | None) -> None:
        """Start to compile for this data, and meanwhile for a later batch of `short` rows."""
        if len(self.placement.devices) > 1:
            return
        batch = data.data.types(data.size) if isinstance(data, Span) else data.arguments
        types = jax.tree.map(programs.type_of, batch)
        self._check_device(jax.tree.leaves(batch))
        kind = self._kind(*jax.tree.flatten(types))
        if isinstance(data, Span) and data.is_joined:
            kind.many(self._store, self._tuning, data)
        else:
            kind.one(self._store, self._tuning)
        if short is None:
            return
        with contextlib.suppress(Exception):  # which that batch will raise, when it comes
            leaves, treedef = jax.tree.flatten(with_rows(types, kind.traced.objective.rows, short))
            self.kinds.find(leaves, treedef).one(self._store, self._tuning)

    def run(self, data: Batch | Span, tally: Tally | None = None) -> jax.Array:
        """Dispatch steps, and give their losses. `tally` gets the results when they are read."""
        if isinstance(data, Span) and data.is_joined:
            count, kind = data.count, self._kind(*jax.tree.flatten(data.data.types(data.size)))
            program = kind.many(self._store, self._tuning, data)
            inputs: Any = data.where()
        else:
            if isinstance(data, Batch) and self.placement.chosen:
                data = data._replace(arguments=self.placement.put_batch(data.arguments))
            batch = data.batch(0) if isinstance(data, Span) else data
            inputs, treedef = jax.tree.flatten(batch.arguments)
            self._check_device(inputs)
            count, kind = 1, self._kind(inputs, treedef)
            program = kind.one(self._store, self._tuning)
        results = self._store.advance(program, kind.constants, inputs)
        if tally is not None or not self.step.skip:
            # Holding every loss would move the program's buffers about, and make XLA record its
            # CUDA graph again for each step.
            kept = None if tally is None else results
            self._sent.append(_Sent(self.steps, data, kind, tally, kept))
        self.steps, self._taken, self._last_count = self.steps + count, self._taken + count, count
        self.kinds.turned()
        return results[0]

    def _check_device(self, leaves: list) -> None:
        home = self.placement.replicated
        for x in () if self.placement.chosen else leaves:
            elsewhere = getattr(x, "committed", False) and x.sharding != home
            if elsewhere and (error := different_devices(model=self._store.buffers, batch=x)):
                raise error

    def poll(self, *, throttle: bool = False) -> None:
        """Now and then, read the results that are ready. `throttle` bounds the data in flight."""
        sent, count = self._sent, 0
        if throttle and len(sent) > 2:
            count = len(sent) - 2 if sent[-1].kind.batch_bytes * len(sent) > _WAITING_BYTES else 0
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
        failed = bool(stacks) and not self.step.skip and np.isnan(stacks[-1][1]).any()
        with uninterrupted():
            for record, *results in stacks:
                if record.tally is not None:
                    _count(record.tally, record, *results)
            if failed:
                status, state = self.status(), self.state()
                vector = status._replace(halted=0).vector()
                self.load(self.step, state._replace(status=vector), self.layout)
            else:
                for _ in records:
                    self._sent.popleft()
        for _, _, report in stacks:
            give_warnings(report.warnings, self._warned)
        if failed:
            raise self._explain(records, state, status)

    def _explain(self, records: list[_Sent], state: State, status: Status) -> TrainingError:
        record = next((r for r in reversed(records) if r.first <= status.steps), records[0])
        data = record.data
        batch = data.batch(status.steps - record.first) if isinstance(data, Span) else data
        inputs = self.placement.readable((state.arrays, state.carry, batch.arguments))
        details: tuple = (*inputs, status.key(), status.steps + 1, batch.rows)
        return diagnose(self.step.objective, *details)
