"""Owning a run's arrays on the devices, and dispatching compiled steps on them."""

import collections
import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.compiling.programs import Compilations
from fluxlike.core.arrays import different_devices, is_key
from fluxlike.core.errors import TrainingError
from fluxlike.data.batches import Batch, Span, gather
from fluxlike.distributed.placement import Placement
from fluxlike.metrics.report import Report, give_warnings
from fluxlike.metrics.tally import Tally
from fluxlike.runtime import tuning
from fluxlike.training.diagnose import diagnose
from fluxlike.training.interrupt import uninterrupted
from fluxlike.training.step import State, Status, Step

_POLL_STEPS, _POLL_SECONDS = 16, 0.02
_WAITING_BYTES = 256 << 20  # of batches that `fit` has sent ahead of the device


class _Sent(NamedTuple):
    """Steps that were dispatched, with their data, in case one has to be replayed."""

    first: int
    data: Batch | Span
    tally: Tally | None
    results: tuple | None  # the losses and the report

    def items(self) -> int | None:
        """How many items of the data each step took, if that is known."""
        if isinstance(self.data, Span):
            return self.data.size
        return None if self.data.rows is None else len(self.data.rows)


def _one(
    step: Step, packing: tuning.Packing, seen: Compilations, buffers: list, batch: tuple
) -> tuple:
    seen.note(batch)
    state, loss, report = step(packing.unpack(buffers), batch)
    return packing.pack(state), loss, report


def _many(
    step: Step,
    packing: tuning.Packing,
    unroll: int,
    buffers: list,
    where: tuple,
    count: int,
    size: int,
) -> tuple:
    data, order, start = where

    def advance(state: State, rows: jax.Array) -> tuple:
        state, *results = step(state, gather(data, rows, 0, size))
        return state, results

    rows = jax.lax.dynamic_slice_in_dim(order, start, count * size).reshape(count, size)
    results: Any
    state, results = jax.lax.scan(advance, packing.unpack(buffers), rows, unroll=unroll)
    return packing.pack(state), *results


def _strong_copy(x: jax.Array) -> jax.Array:
    # A weak type would become a strong one in the first step, and so compile a second.
    return jnp.copy(jax.lax.convert_element_type(x, x.dtype) if jax.typeof(x).weak_type else x)


def _shapes(state: State) -> State:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), state)


class Engine:
    """A run's donated `State` on the devices, on which steps are dispatched without waiting."""

    def __init__(self, step: Step, state: State, layout: State, placement: Placement) -> None:
        self.step, self.placement = step, placement
        types = [step.objective.compute_dtype, *(x.dtype for x in state.arrays)]
        half = any(dtype in (jnp.bfloat16, jnp.float16) for dtype in types)
        self.tuning = tuning.tuning_for(placement.devices, half)
        packing = tuning.Packing(state, self.tuning.packed_size)
        packed = placement.replicated if len(placement.devices) == 1 else packing.pack(layout)
        self._functions = (
            functools.partial(_one, step, packing, Compilations()),
            functools.partial(_many, step, packing, self.tuning.unroll),
        )
        self._packed, self._measured = packed, set[tuple]()
        self._lock = threading.RLock()  # another thread must not copy buffers that were donated
        self._compile()
        self._pack = jax.jit(
            lambda s: packing.pack(jax.tree.map(_strong_copy, s)), out_shardings=packed
        )
        self._unpack = jax.jit(
            lambda b, field: jax.tree.map(jnp.copy, packing.unpack(b)[field]), static_argnums=1
        )
        self._duplicate = jax.jit(lambda b: jax.tree.map(jnp.copy, b), out_shardings=packed)
        self._with_carry = jax.jit(
            lambda b, carry: (packing.pack(packing.unpack(b)._replace(carry=carry)),),
            donate_argnums=0,
            out_shardings=(packed,),
        )
        self.layout, self.steps = layout, 0
        # One item: the state's buffers, and after a dispatch its losses and its report too.
        self._latest: collections.deque[tuple] = collections.deque(maxlen=1)
        self._sent: collections.deque[_Sent] = collections.deque()
        self._polled = time.monotonic()
        self._warned: set[str] = set()
        self._light: dict[Any, bool] = {}
        self.shapes = _shapes(state)
        self._load(state)

    def _compile(self) -> None:
        everywhere = self.placement.replicated
        jit: Callable[..., Any] = functools.partial(
            jax.jit, donate_argnums=0, out_shardings=(self._packed, everywhere, everywhere)
        )
        # Naming the one device makes NumPy and JAX batches share a compilation.
        inputs = {"in_shardings": everywhere} if len(self.placement.devices) == 1 else {}
        one, many = self._functions
        self._one = self._traced = jit(
            one, compiler_options=self.tuning.compiler_options(), **inputs
        )
        options = self.tuning.compiler_options(loop=True)
        self._many = jit(many, static_argnums=(2, 3), compiler_options=options)

    def _load(self, state: State) -> None:
        self._latest.append((self._pack(jax.tree.map(self.placement.put, state, self.layout)),))
        self._sent.clear()
        self.steps = int(Status(*jax.device_get(state.status)).steps)

    def reload(self, step: Step, state: State, layout: State) -> bool:
        """Go on from another state, if the programs that are already compiled fit it."""
        new, old = map(jax.tree.flatten, (_shapes(state), self.shapes))
        fits = (
            step == self.step
            and new == old
            and jax.tree.leaves(layout) == jax.tree.leaves(self.layout)
        )
        if fits:
            self._load(state)
        return fits

    def set_carry(self, carry: tuple) -> None:
        """Call it after `sync`."""
        carry = jax.tree.map(self.placement.put, carry, self.layout.carry)
        # An assignment that Ctrl-C cannot split from its call; see `run`.
        self._latest.extend(itertools.starmap(self._with_carry, [(self._latest[0][0], carry)]))

    @contextlib.contextmanager
    def tentatively(self) -> Iterator[Callable[[], None]]:
        """Undo the block's steps, unless it calls the function that it is given."""
        saved, steps, count = self._duplicate(self._latest[0][0]), self.steps, len(self._sent)
        kept: list[bool] = []
        try:
            yield lambda: kept.append(True)
        finally:
            if not kept:
                self._latest.append((saved,))
                self._sent, self.steps = collections.deque(list(self._sent)[:count]), steps

    def forget_programs(self) -> None:
        self._one.clear_cache()
        self._many.clear_cache()

    def outline(self) -> Any:
        """The model, with arrays on the host that have the right shapes and take no memory."""
        return self.step.objective.form.build(
            jnp.zeros(x.shape, x.dtype)
            if is_key(x)
            else np.broadcast_to(np.zeros((), x.dtype), x.shape)
            for x in self.shapes.arrays
        )

    def copy(self, field: str) -> Any:
        """A copy of one field of the state, which later steps leave alone."""
        with self._lock:
            copied = self._unpack(self._latest[0][0], State._fields.index(field))
        if len(self.placement.devices) == 1:
            return copied
        return jax.tree.map(self.placement.put, copied, getattr(self.layout, field))

    def report(self) -> Report | None:
        """That of the last dispatch."""
        return self._latest[0][2] if len(self._latest[0]) > 1 else None

    @property
    def waiting(self) -> int:
        """The dispatches that are not yet known to be good."""
        return len(self._sent)

    def settled(self, tally: Tally) -> Tally:
        """A copy of a tally with the steps that are under way, safe to take in a signal handler."""
        records = [record for record in list(self._sent) if record.tally is tally]
        tally = Tally(tally.sums, tally.rows)
        for record in records:
            losses, report = jax.device_get(record.results)
            tally.add(losses, report, record.items())
        return tally

    def state(self) -> State:
        return State(*map(self.copy, State._fields))

    def status(self) -> Status:
        return Status(*jax.device_get(self.copy("status")).tolist())

    def steps_at_once(self, batch: Batch, planned: int) -> int:
        """How many steps like this one should go in one dispatch."""
        if self.tuning.steps_a_dispatch == 1 or self.steps + planned < self.tuning.steps_to_repay:
            return 1
        shapes = tuple((x.shape, x.dtype) for x in jax.tree.leaves(batch.arguments))
        if shapes not in self._light:
            self._light[shapes] = tuning.is_light(
                self._traced.trace(self._latest[0][0], batch.arguments).jaxpr
            )
        return self.tuning.steps_a_dispatch if self._light[shapes] else 1

    def run(self, data: Batch | Span, tally: Tally | None = None) -> jax.Array:
        """Dispatch steps, and give their losses. `tally` gets the results when they are read."""
        program: Callable[..., tuple]
        if isinstance(data, Span):
            count, program = data.count, self._many
            rest: tuple = ((data.data, data.order, np.int32(data.start)), count, data.size)
        else:
            if self.placement.chosen:
                data = data._replace(arguments=self.placement.put_batch(data.arguments))
            else:
                self._check_device(data.arguments)
            if self.tuning.block_bytes:
                self._fit_blocks(data.arguments)
            count, program, rest = 1, self._one, (data.arguments,)
        # `extend` of a one-item deque is an assignment, with the call and the store in one step of
        # the interpreter. So Ctrl-C cannot fall between them and leave only the donated buffers.
        with self._lock:
            self._latest.extend(itertools.starmap(program, [(self._latest[0][0], *rest)]))
        results = self._latest[0][1:]
        if tally is not None or not self.step.skip:
            # Holding every loss would move the program's buffers about, and make XLA record its
            # CUDA graph again for each step.
            self._sent.append(_Sent(self.steps, data, tally, None if tally is None else results))
        self.steps += count
        return results[0]

    def _fit_blocks(self, batch: tuple) -> None:
        if (shapes := tuple(map(np.shape, jax.tree.leaves(batch)))) not in self._measured:
            needed = tuning.largest_bytes(self._traced.trace(self._latest[0][0], batch).jaxpr)
            self._measured.add(shapes)
            if needed > self.tuning.block_bytes:
                self.tuning = self.tuning._replace(block_bytes=2 * needed)
                self._compile()

    def _check_device(self, batch: tuple) -> None:
        home = self.placement.replicated
        for x in jax.tree.leaves(batch):
            elsewhere = getattr(x, "sharding", home) != home and x.committed
            if elsewhere and (error := different_devices(model=self._latest[0][0], batch=x)):
                raise error

    def poll(self, *, throttle: bool = False) -> None:
        """Now and then, read the results that are ready. `throttle` bounds the data in flight."""
        sent, count = self._sent, 0
        if throttle and len(sent) > 2 and isinstance(sent[-1].data, Batch):
            size = sum(getattr(x, "nbytes", 0) for x in jax.tree.leaves(sent[-1].data.arguments))
            count = len(sent) - 2 if size * len(sent) > _WAITING_BYTES else 0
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
            self._sent[-1] = self._sent[-1]._replace(results=self._latest[0][1:])

    def sync(self) -> None:
        """Wait for every step, and raise if one failed."""
        jax.block_until_ready(self._latest[0])
        self._read(len(self._sent))

    def _read(self, count: int) -> None:
        self._keep_last_results()
        records = list(itertools.islice(self._sent, count))
        # A failure halts every later step, so the last loss speaks for all before it.
        wanted = [r for r in records if r.tally is not None or r is records[-1]]
        results = jax.device_get([record.results for record in wanted])
        failed = bool(results) and not self.step.skip and np.isnan(results[-1][0]).any()
        with uninterrupted():
            for record, (losses, report) in zip(wanted, results, strict=True):
                if record.tally is not None:
                    record.tally.add(losses, report, record.items())
            if failed:
                status, state = self.status(), self.state()
                self._load(state._replace(status=status._replace(halted=0).vector()))
            else:
                for _ in records:
                    self._sent.popleft()
        for _, report in results:
            give_warnings(report.warnings, self._warned)
        if failed:
            raise self._explain(records, state, status)

    def _explain(self, records: list[_Sent], state: State, status: Status) -> TrainingError:
        record = next((r for r in reversed(records) if r.first <= status.steps), records[0])
        data = record.data
        batch = data.batch(status.steps - record.first) if isinstance(data, Span) else data
        arrays, arguments = self.placement.readable(
            (state.arrays, (*state.carry, *batch.arguments))
        )
        return diagnose(
            self.step.objective, arrays, arguments, status.key(), status.steps + 1, batch.rows
        )
