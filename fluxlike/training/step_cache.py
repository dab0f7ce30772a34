"""Keeping a step's traces in line with the user's Python, for each kind of batch."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fluxlike.compiling import conditions
from fluxlike.compiling.budget import TraceBudget
from fluxlike.compiling.outside import OutsideValues
from fluxlike.compiling.shape_warning import ShapeCounter
from fluxlike.core.errors import TrainingError, warn
from fluxlike.distributed.placement import Placement
from fluxlike.runtime import target, tuning
from fluxlike.training.compiled_step import CompiledStep
from fluxlike.training.descent import TracedDescent
from fluxlike.training.step import State, Step, TracedStep

_OFTEN = 3  # programs for one kind of batch, after the first


def _brief(x: Any) -> Any:
    """A quick key for one leaf of a batch."""
    return (x.shape, x.dtype, getattr(x, "weak_type", False)) if hasattr(x, "dtype") else type(x)


class Pace:
    """A run's compiler settings: quick ones, until its steps repay making faster programs."""

    def __init__(self, devices: Sequence[jax.Device]) -> None:
        self._devices, self.taken, self.planned = devices, 0, 0
        self.tuning, self.is_long = tuning.tuning_for(devices, half=False, long=False), False
        self._has_choice = tuning.tuning_for(devices, half=False, long=True) != self.tuning

    def is_repaid(self, compiled: CompiledStep) -> bool:
        """Whether it is time to `lengthen`."""
        is_due = max(self.taken, self.planned) >= compiled.steps_to_repay
        return is_due and self._has_choice and not self.is_long

    def lengthen(self, *, half: bool) -> None:
        self.tuning, self.is_long = tuning.tuning_for(self._devices, half=half, long=True), True


class StepCache:
    """A `CompiledStep` for each kind of batch, which is traced again when the code may change.

    A *kind* of batch is its structure, shapes and types. A new `generation` starts whenever the
    Python may have changed. Each kind is then traced again before its next use, and compiled only
    if it computes something new.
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
        self._steps: dict[tuple, CompiledStep] = {}
        self._digests: dict[tuple, set[str]] = {}  # of each kind's programs so far
        self._last: tuple = ()  # the key of the kind that was used last
        self._descent: TracedDescent | None = None
        self._shapes, self._budget = ShapeCounter(), TraceBudget()
        self._sync_budget = TraceBudget(share=0.05, head_start=1)
        self._loss_reads = self._optimizer_reads = OutsideValues()
        # The first step that ran with no trace just before it.
        self._unchecked_since: int | None = None
        self.generation = 0

    def follow(self, step: Step) -> None:
        """Go on with another loss or optimiser, for the same state."""
        self._descent = self._descent if step.optimizer is self._step.optimizer else None
        self._step, self._steps = step, {}
        self._next_generation()

    @property
    def _is_half(self) -> bool:
        types = self._step.objective.compute_dtype, *(x.dtype for x in self._types.arrays)
        return any(dtype in (jnp.bfloat16, jnp.float16) for dtype in types)

    def find(self, leaves: list, treedef: Any) -> CompiledStep:
        """The step for a batch, or for stand-ins for one, as the Python is in this generation."""
        key = treedef, conditions.settings(), *map(_brief, leaves)
        if len(self._placement.devices) > 1:
            key += tuple(map(conditions.sharding_of, leaves))
        compiled = self._steps.get(key)
        if compiled is None or not self._is_current(compiled):
            compiled = self._steps[key] = self._make(key, leaves, treedef)
        if self._pace.is_repaid(compiled):  # and so are the kernels that are slow to compile
            self._pace.lengthen(half=self._is_half)
            self._steps, self._digests = {}, {}
            return self.find(leaves, treedef)
        self._last = key
        return compiled

    def _make(self, key: tuple, leaves: list, treedef: Any) -> CompiledStep:
        place = self._placement
        # Naming the one device makes NumPy and JAX batches share a program.
        sharding = place.replicated if len(place.devices) == 1 else None
        types = [conditions.type_of(x, sharding) for x in leaves]
        args = self._step, self._types, treedef.unflatten(types), place.local, self._descent
        with target.patient(self._pace.is_long):
            traced = self._trace(*args)
        self._note_outside_values()
        if traced.descent is not self._descent and self._optimizer_reads.has_code:
            traced.descent.check_repeats()
        if not self._digests:
            traced.objective.check_trains()
        compiled = CompiledStep(traced, types, treedef, [self._types.status])
        compiled.generation, self._descent = self.generation, traced.shared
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
        return compiled

    def _note_outside_values(self) -> None:
        objective = self._step.objective
        self._loss_reads = OutsideValues(objective.loss, objective.form.slots())
        self._optimizer_reads = OutsideValues(self._step.optimizer)

    def _is_current(self, compiled: CompiledStep) -> bool:
        if compiled.generation == self.generation:
            return True
        with self._budget.tracing(), target.patient(self._pace.is_long):
            traced, may_change = compiled.traced, self._optimizer_reads.has_code
            if may_change and not traced.descent.is_current():
                self._descent = None
                return False
            if not all(loss.is_current() for loss in traced.objective.losses):
                return False
        # Tracing may itself have changed one, as it does a counter in the loss.
        if self._loss_reads.changed() or self._optimizer_reads.changed():
            self._note_outside_values()
        compiled.generation = self.generation
        return True

    def note_steps(self, steps: int) -> None:
        """Note that so many steps were dispatched."""
        self._pace.taken += steps
        self._budget.note_turn()

    def before_step(self, step: int) -> None:
        """Look for changes, and trace again if the budget allows or the loop has paused.

        Call it if the user's code has run since the last step. `step` is the number of the next
        one.
        """
        if self._has_changed():
            return
        if not (self._budget.has_paused() or self._budget.can_afford()):
            self._unchecked_since = self._unchecked_since or step
        elif self._unchecked_since:
            self.check_current()
        else:
            self._next_generation()

    def _has_changed(self) -> bool:
        """Whether there is a sign of a change since the last step. Then a generation starts."""
        if not (self._loss_reads.changed() or self._optimizer_reads.changed()):
            return False
        self._note_outside_values()
        self.invalidate()
        return True

    def invalidate(self) -> None:
        """Start a generation, and drop the steps whose traces cannot show every change."""
        known = {key: x.traced.identity for key, x in self._steps.items()}
        clear = (key for key, x in known.items() if x.is_whole and not any(x.callbacks))
        self._steps = {key: self._steps[key] for key in clear}
        self._next_generation()

    def _next_generation(self) -> None:
        self.generation, self._unchecked_since = self.generation + 1, None

    def check_current_if_affordable(self) -> None:
        """`check_current`, unless a loop asks for that at every turn."""
        self._sync_budget.note_turn()
        if self._unchecked_since and self._sync_budget.can_afford():
            with self._sync_budget.tracing():
                self.check_current()

    def check_current(self) -> None:
        """Raise if steps may have run on code that had changed."""
        first = self._unchecked_since
        if first is None or self._last not in self._steps or self._has_changed():
            return
        self._next_generation()
        if not self._is_current(self._steps[self._last]):
            raise TrainingError(
                f"the loss or the optimiser has changed, and steps from {first} on may have run "
                "as it was before. Later ones follow it. Pass a value that changes as a part of "
                "the batch, or after changing it assign trainer.loss again, or give trainstep a "
                "new lambda"
            )
