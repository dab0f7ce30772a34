"""A step's traces and programs for each kind of batch, kept in line with the user's Python."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from fluxlike.compiling import programs
from fluxlike.compiling.functions import Shapes, placed
from fluxlike.compiling.identity import Identity
from fluxlike.compiling.outside import OutsideValues
from fluxlike.compiling.watch import Watch
from fluxlike.core.errors import TrainingError, warn
from fluxlike.data.batches import Span, gather
from fluxlike.distributed.placement import Placement
from fluxlike.runtime import target, tuning
from fluxlike.training.descent import TracedDescent
from fluxlike.training.step import State, Step, TracedStep
from fluxlike.training.store import Store

_OFTEN = 3  # programs for one kind of batch, after the first


class Kind:
    """A traced step, with its programs for a store."""

    def __init__(self, traced: TracedStep, types: list, treedef: Any, beside: list) -> None:
        self.traced, self.types, self.treedef = traced, types, treedef
        self.constants = [placed(own, beside) for own in traced.constants]
        self.generation = 0  # in which it was last known to be current
        self.programs: dict[tuple, programs.Program] = {}
        self.batch_bytes = sum(x.size * x.dtype.itemsize for x in types)
        part, count = tuning.work(traced.objective.losses[0].trace.jaxpr), traced.objective.count
        self.work = part._replace(values=part.values * count, runs=part.runs * count)
        self.steps_to_repay = self.work.steps_to_repay

    def one(self, store: Store, chosen: tuning.Tuning) -> programs.Program:
        """For one step: `program(buffers, constants, leaves)`."""
        traced, treedef, packing = self.traced, self.treedef, store.packing

        def step(buffers: list, constants: list, leaves: list) -> tuple:
            state, *results = traced(constants, packing.unpack(buffers), treedef.unflatten(leaves))
            return packing.pack(state), *results

        known = self.programs.get((store.identity.digest, chosen))
        return known or self._compile((), step, self.types, store, chosen, chosen.compiler)

    def many(self, store: Store, chosen: tuning.Tuning, span: Span) -> programs.Program:
        """For a span's steps: `program(buffers, constants, (data, order, [start, count]))`.

        Its results have a row for each step, and may have more that mean nothing.
        """
        traced, treedef, packing = self.traced, self.treedef, store.packing
        room, size = span.count if chosen.unroll else chosen.steps_a_dispatch, span.size

        def steps(buffers: list, constants: list, where: tuple) -> tuple:
            data, order, (start, count) = where

            def advance(state: State, index: jax.Array) -> tuple:
                batch = treedef.unflatten(gather(data, order, start + index * size, size))
                state, *results = traced(constants, state, batch)
                return state, results

            results: Any
            state = packing.unpack(buffers)
            if chosen.unroll:
                indices = jnp.arange(room, dtype=count.dtype)
                state, results = jax.lax.scan(advance, state, indices, unroll=chosen.unroll)
            else:
                state, results = _scan_up_to(advance, state, count, room)
            return packing.pack(state), *results

        label = room, len(span.order)
        if known := self.programs.get((store.identity.digest, chosen, *label)):
            return known
        where = span.data.whole, span.data.order, np.zeros(2, np.int32)
        compiler = chosen.compiler._replace(options=chosen.compiler.options + chosen.loop_options)
        return self._compile(label, steps, where, store, chosen, compiler)

    def _compile(
        self, label: tuple, f: Any, data: Any, store: Store, chosen: tuning.Tuning, compiler: Any
    ) -> programs.Program:
        everywhere = store.layout.status
        program = self.programs[store.identity.digest, chosen, *label] = programs.program(
            Identity.of("step", self.traced.identity, store.identity, chosen, label),
            *(f, store.buffers, self.constants, data),
            options=compiler,
            donate_argnums=0,
            out_shardings=(store.shardings, everywhere, everywhere),
        )
        return program


def _scan_up_to(advance: Callable[..., tuple], state: Any, count: jax.Array, room: int) -> tuple:
    """`scan` over `range(count)`, for a traced count, with `room` for the results."""
    program, shapes = jax.make_jaxpr(advance, return_shape=True)(state, count)

    def turn(index: jax.Array, carry: tuple) -> tuple:
        outputs = jaxpr_as_fun(program)(*jax.tree.leaves(carry[0]), index)
        state, results = jax.tree.unflatten(jax.tree.structure(shapes), outputs)
        put = functools.partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
        return state, jax.tree.map(put, carry[1], results)

    empty = jax.tree.map(lambda x: jnp.zeros((room, *x.shape), x.dtype), shapes[1])
    return jax.lax.fori_loop(jnp.zeros_like(count), count, turn, (state, empty))


def _brief(x: Any) -> Any:
    """What tells one kind of a batch's leaf from another."""
    return (x.shape, x.dtype, getattr(x, "weak_type", False)) if hasattr(x, "dtype") else type(x)


class Pace:
    """How a run's programs are compiled: quickly, until its steps repay making faster ones."""

    def __init__(self, devices: Sequence[jax.Device]) -> None:
        self._devices, self.taken, self.planned = devices, 0, 0
        self.tuning, self.is_long = tuning.tuning_for(devices, half=False, long=False), False
        self._has_choice = tuning.tuning_for(devices, half=False, long=True) != self.tuning

    def is_repaid(self, kind: Kind) -> bool:
        """Whether it is time to `lengthen`."""
        is_due = max(self.taken, self.planned) >= kind.steps_to_repay
        return is_due and self._has_choice and not self.is_long

    def lengthen(self, *, half: bool) -> None:
        self.tuning, self.is_long = tuning.tuning_for(self._devices, half=half, long=True), True


class Kinds:
    """The kinds of batch that a step has met.

    A new `generation` starts whenever the Python may have changed. Each kind is then traced again
    before its next use, and compiled only if it computes something new.
    """

    def __init__(
        self,
        step: Step,
        types: State,
        placement: Placement,
        pace: Pace,
        trace: Callable[..., TracedStep] = TracedStep,
    ) -> None:
        self._step, self._types, self._placement = step, types, placement
        self._pace, self._trace = pace, trace
        self._kinds: dict[tuple, Kind] = {}
        self._digests: dict[tuple, set[str]] = {}  # of each kind's programs so far
        self._last: tuple = ()  # the key of the kind that was used last
        self._descent: TracedDescent | None = None
        self._shapes, self._watch, self._syncs = Shapes(), Watch(), Watch(0.05, 1)
        self._outside = self._schedules = OutsideValues()
        self._unchecked: int | None = None  # the first step that ran with no trace just before it
        self.generation = 0

    def follow(self, step: Step) -> None:
        """Go on with another loss or optimiser, for the same state."""
        self._descent = self._descent if step.optimizer is self._step.optimizer else None
        self._step, self._kinds = step, {}
        self._begin()

    @property
    def _is_half(self) -> bool:
        types = self._step.objective.compute_dtype, *(x.dtype for x in self._types.arrays)
        return any(dtype in (jnp.bfloat16, jnp.float16) for dtype in types)

    def find(self, leaves: list, treedef: Any) -> Kind:
        """The kind of a batch, or of stand-ins for one, as the Python is in this generation."""
        key = treedef, programs.settings(), *map(_brief, leaves)
        if len(self._placement.devices) > 1:
            key += tuple(map(programs.place_of, leaves))
        kind = self._kinds.get(key)
        if kind is None or not self._is_current(kind):
            kind = self._kinds[key] = self._make(key, leaves, treedef)
        if self._pace.is_repaid(kind):  # and so are the kernels that are slow to compile
            self._pace.lengthen(half=self._is_half)
            self._kinds, self._digests = {}, {}
            return self.find(leaves, treedef)
        self._last = key
        return kind

    def _make(self, key: tuple, leaves: list, treedef: Any) -> Kind:
        place = self._placement
        # Naming the one device makes NumPy and JAX batches share a program.
        sharding = place.replicated if len(place.devices) == 1 else None
        types = [programs.type_of(x, sharding) for x in leaves]
        args = self._step, self._types, treedef.unflatten(types), place.local, self._descent
        with target.patient(self._pace.is_long):
            traced = self._trace(*args)
        self._look_around()
        if traced.descent is not self._descent and self._schedules.has_code:
            traced.descent.check_repeats()
        if not self._digests:
            traced.objective.check_trains()
        kind = Kind(traced, types, treedef, [self._types.status])
        kind.generation, self._descent = self.generation, traced.shared
        self._shapes.note(types)
        digests = self._digests.setdefault(key, set())
        is_new = traced.identity.digest not in digests
        digests.add(traced.identity.digest)
        if is_new and len(digests) == _OFTEN + 1:
            warn(
                "the step is compiled a fourth time, because the loss reads something from outside "
                "that keeps changing and is compiled in, such as an integer, or a float in a loop "
                "or in a custom derivative. Pass such a value as a part of the batch"
            )
        return kind

    def _look_around(self) -> None:
        objective = self._step.objective
        self._outside = OutsideValues(objective.loss, objective.form.slots())
        self._schedules = OutsideValues(self._step.optimizer)

    def _is_current(self, kind: Kind) -> bool:
        if kind.generation == self.generation:
            return True
        with self._watch.tracing(), target.patient(self._pace.is_long):
            traced, is_own = kind.traced, self._schedules.has_code
            if is_own and not traced.descent.is_current():
                self._descent = None
                return False
            if not all(loss.is_current() for loss in traced.objective.losses):
                return False
        if self._outside.changed() or self._schedules.changed():  # as by a counter in the loss
            self._look_around()
        kind.generation = self.generation
        return True

    def turned(self, steps: int) -> None:
        """Note that so many steps were dispatched."""
        self._pace.taken += steps
        self._watch.turned()

    def look(self, step: int) -> None:
        """Call it before that step, if the user's code has run since the one before."""
        if self._has_changed():
            return
        if not (self._watch.has_paused() or self._watch.can_afford()):
            self._unchecked = self._unchecked or step
        elif self._unchecked:
            self.settle()
        else:
            self._begin()

    def _has_changed(self) -> bool:
        """Whether there is a sign of a change since the last step. Then a generation starts."""
        if not (self._outside.changed() or self._schedules.changed()):
            return False
        self._look_around()
        self.renew()
        return True

    def renew(self) -> None:
        """Start a generation, without the kinds whose traces cannot show every change."""
        known = {key: x.traced.identity for key, x in self._kinds.items()}
        clear = (key for key, x in known.items() if x.is_whole and not any(x.callbacks))
        self._kinds = {key: self._kinds[key] for key in clear}
        self._begin()

    def _begin(self) -> None:
        self.generation, self._unchecked = self.generation + 1, None

    def settle_if_affordable(self) -> None:
        """`settle`, unless a loop asks for that at every turn."""
        self._syncs.turned()
        if self._unchecked and self._syncs.can_afford():
            with self._syncs.tracing():
                self.settle()

    def settle(self) -> None:
        """Raise if steps may have run on code that had changed."""
        first = self._unchecked
        if first is None or self._last not in self._kinds or self._has_changed():
            return
        self._begin()
        if not self._is_current(self._kinds[self._last]):
            raise TrainingError(
                f"the loss or the optimiser has changed, and steps from {first} on may have run "
                "as it was before. Later ones follow it. Pass a value that changes as a part of "
                "the batch, or after changing it assign trainer.loss again, or give trainstep a "
                "new lambda"
            )
