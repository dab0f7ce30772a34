"""A run of several models alike, as one stack: the trainer's step, mapped over the members."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from fluxlike.compiling.identity import Identity
from fluxlike.compiling.members import for_each, member_of, member_types, stacked
from fluxlike.compiling.outside import OutsideValues
from fluxlike.core.errors import warn
from fluxlike.inference.evaluate import Evaluator
from fluxlike.metrics.tally import Tallies, Tally
from fluxlike.training.descent import Descent, NeedsLoss, TracedDescent
from fluxlike.training.diagnose import BadBatch, Failure
from fluxlike.training.engine import Engine
from fluxlike.training.run import Run
from fluxlike.training.setting_up import OptimiserState
from fluxlike.training.step import State, Status, Step, TracedStep
from fluxlike.training.store import types_of


class Member:
    """One model of a sweep, with the `Run` that it would have alone. That run is never started.

    Args:
        descents: Traces of optimisers, which the members of a sweep share.
    """

    def __init__(
        self, number: int, run: Run, model: Any, opt: OptimiserState | None, descents: dict
    ) -> None:
        self.number, self.run, self._start, self._descents = number, run, (model, opt), descents
        self.step, state, layout = self.prepared()
        self.types = types_of(state, layout)
        self.has_code = OutsideValues(self.step.optimizer).has_code

    def prepared(self) -> tuple[Step, State, State]:
        return self.run.first_state(*self._start)

    def descent(self, loss: jax.ShapeDtypeStruct) -> TracedDescent | None:
        """Its optimiser's trace, unless that depends on the batch."""
        objective = self.step.objective
        key = self.step, loss, *jax.tree.leaves(self.types)
        if key not in self._descents:
            descent = Descent(objective, self.step.optimizer, ())
            types = self.types.optimizer, objective.view.pick(self.types.arrays), loss
            try:
                self._descents[key] = TracedDescent(descent, types, self.run.placement.local)
            except NeedsLoss:
                self._descents[key] = None
            if self.has_code and self._descents[key]:
                self._descents[key].check_repeats()
        return self._descents[key]

    def likeness(self) -> tuple:
        """A key that is equal for members which differ only in arrays and optimisers' numbers."""
        descent = self.descent(jax.ShapeDtypeStruct((), jax.dtypes.canonicalize_dtype(float)))
        is_known = descent is not None and descent.identity.is_whole
        rule = descent.identity if descent and is_known else self.step.optimizer
        return self.step.objective, rule, *jax.tree.leaves(self.types)


class _MappedStep(TracedStep):
    """A step for a stack of states. Where the optimisers differ, their constants are stacked."""

    def __init__(self, members: Sequence[Member], step: Step, state: State, *args: Any) -> None:
        super().__init__(step, member_types(state), *args)
        self._has_own_numbers = any(x.step.optimizer != step.optimizer for x in members)
        if self._has_own_numbers:
            loss = self.objective.losses[0].trace.shapes.loss
            descents: list[Any] = [x.descent(jax.ShapeDtypeStruct((), loss.dtype)) for x in members]
            self.constants[0] = stacked([x.trace.constants for x in descents])
        self.identity = Identity.of("members", self.identity, self._has_own_numbers)

    def __call__(self, constants: list, state: State, batch: tuple, key_data: Any = None) -> Any:
        def one(own: tuple) -> Any:
            numbers = own[1] if self._has_own_numbers else constants[0]
            return TracedStep.__call__(self, [numbers, *constants[1:]], own[0], batch, key_data)

        return for_each(one, (state, constants[0] if self._has_own_numbers else []))


class _GroupEngine(Engine):
    """An engine for a stack of members. One whose step fails halts, and the others go on."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._numbers, self._stopped = [x.number for x in members], set[int]()
        steps, states, layouts = zip(*(_on_the_host(*x.prepared()) for x in members), strict=True)

        def trace(*args: Any) -> TracedStep:
            return _MappedStep(members, *args)

        super().__init__(steps[0], stacked(states), layouts[0], members[0].run.placement, trace)

    def statuses(self) -> list[Status]:
        return [Status(*own) for own in jax.device_get(self.copy("status")).tolist()]

    def _status_of(self, vector: Any) -> Status:
        """The group has taken as many steps as its furthest member."""
        return Status(0, 0, max(Status(*own).steps for own in jax.device_get(vector).tolist()))

    def _failures(self, has_failed: np.ndarray) -> list[tuple[int, State]]:
        new = [index for index in np.flatnonzero(has_failed).tolist() if index not in self._stopped]
        self._stopped.update(new)
        state = self.state() if new else None
        return [(index, member_of(state, index)) for index in new]

    def _report_failure(self, member: int, failure: Failure) -> None:
        text = f"member {self._numbers[member]} stopped at step {failure.step}: {failure.cause}"
        if failure.kind is BadBatch:  # which no member can get past
            raise BadBatch(text)
        warn(f"{text}. It keeps its last good model, and the others go on")


def _on_the_host(step: Step, state: State, layout: State) -> tuple[Step, State, State]:
    return step, member_of(stacked([state]), 0), layout


class Group(Run):
    """A run whose state, tallies and history hold one value for each member."""

    def __init__(self, members: Sequence[Member]) -> None:
        first, self._count = members[0].run, len(members)
        carry = stacked([first.settings.carry] * self._count)
        super().__init__(
            dataclasses.replace(first.settings, carry=carry), first.placement, first.key
        )
        self.engine: _GroupEngine = _GroupEngine(members)

    def new_tally(self) -> Tally:
        return Tallies(self._count)

    def evaluator(self) -> Callable[..., tuple]:
        return Evaluator(self.settings.loss, self.form, self.settings.carry, members=self._count)

    def models(self, *, averaged: bool = False) -> list[Any]:
        arrays = self.snapshot(averaged=averaged)
        return [self.form.build(member_of(arrays, index)) for index in range(self._count)]
