"""The optimiser's part of a step, as a trace whose numbers are all data."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from fluxlike.compiling.identity import Identity
from fluxlike.compiling.trace import Trace
from fluxlike.training import optimiser_state
from fluxlike.training.objective import Inputs, Objective, TracedObjective
from fluxlike.training.optimise import descend


class NeedsLoss(Exception):
    """The signal that an optimiser runs the loss itself, as a line search does.

    Its trace then depends on the batch, and cannot be shared between kinds of batch.
    """


@dataclasses.dataclass(frozen=True)
class Descent:
    """The optimiser's update of one objective's parameters, as a function."""

    objective: Objective
    optimizer: Any
    cohorts: tuple[optimiser_state.Cohort, ...]

    def __call__(
        self, state: Any, params: list, grads: list, loss: Any, value_fn: Any, grad_fn: Any
    ) -> tuple[Any, list]:
        view = self.objective.view

        def update(state: Any) -> tuple[Any, list]:
            args = state, params, grads, {"value": loss}, value_fn, grad_fn
            return descend(self.optimizer, view.treedef, *args)

        new_state, new_params = update(state)
        after = jax.tree.leaves(new_state)
        # Later parameters take their step from a run with their own counts. XLA drops the rest.
        for cohort in self.cohorts:
            before = optimiser_state.leaves(state, view.treedef)
            values, starts = [leaf.value for leaf in before], dict(cohort.starts)
            for index in optimiser_state.moment_counts(before):
                values[index] = jnp.maximum(values[index] - starts.get(before[index].role, 0), 0)
            own_state, own_params = update(optimiser_state.with_values(state, values))
            paths = view.pick(self.objective.form.paths)
            members = {index for index, path in enumerate(paths) if path in cohort.paths}
            new_params = [own_params[i] if i in members else x for i, x in enumerate(new_params)]
            rows = zip(before, jax.tree.leaves(own_state), after, strict=True)
            after = [own if leaf.param in members else x for leaf, own, x in rows]
        return optimiser_state.with_values(new_state, after), new_params


class TracedDescent:
    """The trace of a `Descent`, in which every float is data, so a new rate compiles nothing.

    Without the objective and its inputs, making it may raise `NeedsLoss`.

    Attributes:
        owners: For each leaf of the state, the position of the parameter that it belongs to.
        zeroes_nans: Whether the optimiser turns a gradient's NaN to zero.
    """

    def __init__(
        self,
        descent: Descent,
        types: tuple,
        device: jax.Device,
        objective: TracedObjective | None = None,
        inputs: Inputs | None = None,
    ) -> None:
        """`types` stand for the optimiser's state, the parameters and the loss."""
        self._descent, self._device, self._objective = descent, device, objective
        state, params, loss = types
        self._types = state, params, params, loss, inputs
        self.trace = self._traced()
        leaves = optimiser_state.leaves(state, descent.objective.view.treedef)
        self.owners = [leaf.param for leaf in leaves]
        self.zeroes_nans = optimiser_state.holds(state, optax.ZeroNansState)
        self.identity = Identity.of(self.trace.identity, self.owners, self.zeroes_nans)

    def _traced(self) -> Trace:
        return Trace(self._run, *self._types, device=self._device, every_float=True)

    def check_repeats(self) -> None:
        self.trace.check_repeats(self._traced())

    def is_current(self) -> bool:
        return self._traced().equals(self.trace)

    def _run(self, state: Any, params: list, grads: list, loss: Any, inputs: Inputs) -> tuple:
        def objective() -> TracedObjective:
            if self._objective is None:
                raise NeedsLoss
            return self._objective

        def value(params: list) -> Any:
            return objective().forward(objective().at(inputs, params)).loss

        def gradient(params: list) -> list:
            return objective()(objective().at(inputs, params))[1]

        return self._descent(state, params, grads, loss, value, gradient)

    def __call__(
        self, constants: list, state: Any, params: list, grads: list, loss: Any, inputs: Inputs
    ) -> tuple[Any, list]:
        needed = None if self._objective is None else inputs
        return self.trace.evaluate(constants, state, params, grads, loss, needed)
