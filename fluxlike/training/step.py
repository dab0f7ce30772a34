"""One training step as a pure function, with its guard against values that are not finite."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fluxlike.core.arrays import at_least_f32, is_inexact
from fluxlike.core.errors import InputError
from fluxlike.core.paths import substitute
from fluxlike.kernels.reduce import squared
from fluxlike.metrics.report import Report
from fluxlike.runtime.seeding import checked_key
from fluxlike.training import optimiser_state
from fluxlike.training.objective import Objective, Outcome
from fluxlike.training.optimise import descend

_FIRST_SCALE, _LARGEST_SCALE = 15, 24  # powers of two
_STEPS_BEFORE_GROWTH = 1000
# A larger array would have to be updated twice, once to check it, so it is judged by its first
# values and by whether the square of its gradient is finite.
_CHECKED_IN_FULL, _SAMPLE, _LARGEST_GRADIENT = 1 << 16, 8, 1e18


class Status(NamedTuple):
    """The counters of a run. On the device they are one uint32 vector, updated by one kernel."""

    key_high: Any
    key_low: Any
    steps: Any = 0  # taken or skipped
    halted: Any = 0
    skipped: Any = 0
    scale: Any = _FIRST_SCALE  # float16's loss scale is 2 ** scale
    streak: Any = 0  # steps since that scale changed

    def vector(self) -> np.ndarray:
        return np.array(self, np.uint32)

    def key(self) -> jax.Array:
        """The key of the next step."""
        key_data = jnp.stack([jnp.uint32(self.key_high), jnp.uint32(self.key_low)])
        return jax.random.fold_in(checked_key(key_data), self.steps)


class State(NamedTuple):
    """Everything that a step changes."""

    arrays: list[jax.Array]
    optimizer: Any
    status: Any
    average: list[jax.Array]  # of the trained arrays, or empty
    carry: tuple  # the loss's carried state, or empty


def _finite(x: jax.Array) -> jax.Array:
    return jnp.isfinite(x).all() if is_inexact(x) else jnp.array(True)


def _sample(x: jax.Array) -> jax.Array:
    return x if x.size <= _CHECKED_IN_FULL else x.ravel()[:_SAMPLE]


def _all(answers: Sequence[jax.Array]) -> jax.Array:
    return jnp.stack([jnp.array(True), *answers]).all()


@dataclasses.dataclass(frozen=True)
class Step:
    """One training step: `step(state, batch)` gives the next state, the loss and the report.

    The loss is NaN exactly when the step failed, or was not taken because an earlier one had.
    """

    objective: Objective
    optimizer: Any
    skip: bool
    ema: float | None = None
    grad_norm: bool = False
    cohorts: tuple[optimiser_state.Cohort, ...] = ()

    @property
    def scales_loss(self) -> bool:
        return self.objective.compute_dtype == jnp.float16

    @property
    def paths(self) -> list[str]:
        """Of the trained arrays."""
        return self.objective.view.pick(self.objective.form.paths)

    def __call__(self, state: State, batch: tuple) -> tuple[State, jax.Array, Report]:
        objective, status = self.objective, Status(*state.status)
        view, key, batch = objective.view, status.key(), (*state.carry, *batch)
        scale = jnp.exp2(status.scale.astype(jnp.float32)) if self.scales_loss else 1
        outcome = objective(state.arrays, batch, key, scale)
        optimizer, params = self._descend(state, outcome, batch, key, scale)

        running = status.halted == 0
        carried = jax.tree.leaves((outcome.buffers, outcome.carry))
        forward = _all([*map(_finite, (outcome.loss, *carried))])
        taken = running & forward & self._is_sound(state, outcome.grads, optimizer, params)
        # A gradient that overflows under loss scaling is expected, and calls for a smaller scale.
        overflow = running & forward & ~taken & (status.scale > 0) if self.scales_loss else False
        failed = running & ~(taken | overflow)

        decay = self.ema or 0
        pairs = zip(state.average, params, strict=False)
        average = [decay * old + (1 - decay) * at_least_f32(new) for old, new in pairs]
        indices = [*view.indices, *objective.buffers]
        new = optimizer, [*params, *outcome.buffers], average, outcome.carry
        old = state.optimizer, [state.arrays[i] for i in indices], state.average, state.carry
        optimizer, changed, average, carry = jax.tree.map(
            lambda a, b: jnp.where(taken, a, b).astype(b.dtype), new, old
        )
        if self.grad_norm:
            if "grad_norm" in outcome.report.metrics:
                raise InputError('with grad_norm=True, a metric cannot be called "grad_norm"')
            norm = jnp.sqrt(sum(squared(at_least_f32(g)).sum() for g in outcome.grads))
            outcome.report.metrics["grad_norm"] = jnp.where(taken, jnp.stack([norm, 1]), 0)
        counters = jnp.stack(self._count(status, running, failed, overflow)).astype(jnp.uint32)
        arrays = substitute(state.arrays, indices, changed)
        loss = jnp.where(running & ~failed, outcome.loss, jnp.nan)
        return State(arrays, optimizer, counters, average, carry), loss, outcome.report

    def _descend(
        self, state: State, outcome: Outcome, batch: tuple, key: jax.Array, scale: Any
    ) -> tuple[Any, list]:
        objective, view = self.objective, self.objective.view

        def at(params: list, run: Any) -> Outcome:
            return run(substitute(state.arrays, view.indices, params), batch, key)

        def gradient(params: list) -> list:
            return at(params, functools.partial(objective, scale=scale)).grads

        before = optimiser_state.leaves(state.optimizer, view.treedef)

        def update(optimizer: Any) -> tuple[Any, list]:
            forward = objective if objective.accumulate > 1 else objective.run
            return descend(
                self.optimizer,
                view.treedef,
                optimizer,
                view.pick(state.arrays),
                outcome.grads,
                {"value": outcome.loss},
                lambda params: at(params, forward).loss,
                gradient,
            )

        optimizer, params = update(state.optimizer)
        after = jax.tree.leaves(optimizer)
        # Later parameters take their step from a run with their own counts. XLA drops the rest.
        for cohort in self.cohorts:
            values, starts = [leaf.value for leaf in before], dict(cohort.starts)
            for index in optimiser_state.ages(before):
                values[index] = jnp.maximum(values[index] - starts.get(before[index].role, 0), 0)
            own_state, own_params = update(optimiser_state.with_values(state.optimizer, values))
            members = {index for index, path in enumerate(self.paths) if path in cohort.paths}
            params = [own_params[i] if i in members else x for i, x in enumerate(params)]
            rows = zip(before, jax.tree.leaves(own_state), after, strict=True)
            after = [own if leaf.param in members else x for leaf, own, x in rows]
        return optimiser_state.with_values(optimizer, after), params

    def _is_sound(self, state: State, grads: list, optimizer: Any, params: list) -> jax.Array:
        """Whether the gradient, and the parameters and their state after the update, are finite."""
        before = optimiser_state.leaves(state.optimizer, self.objective.view.treedef)
        mends = optimiser_state.holds(state.optimizer, optax.ZeroNansState)
        # One reduction for each array, since on a GPU each is a kernel to launch.
        answers, goods = [], []
        for g, x in zip(grads, params, strict=True):
            g = jnp.where(jnp.isnan(g), 0, g) if mends and not self.scales_loss else g
            if g.size <= _CHECKED_IN_FULL:
                goods.append(jnp.isfinite(g) & jnp.isfinite(x))
            else:
                answers.append((abs(at_least_f32(g)) < _LARGEST_GRADIENT).all())
                goods.append(jnp.isfinite(_sample(x)))
        for leaf, new in zip(before, jax.tree.leaves(optimizer), strict=True):
            if leaf.param is not None and is_inexact(new) and new.shape == params[leaf.param].shape:
                if new.size <= _CHECKED_IN_FULL:  # some states start at infinity
                    goods[leaf.param] &= jnp.isfinite(new) | jnp.isinf(leaf.value)
            elif leaf.param is not None and is_inexact(new) and 0 < new.size <= _CHECKED_IN_FULL:
                answers.append((jnp.isfinite(new) | jnp.isinf(leaf.value)).all())
        return _all([*answers, *(good.all() for good in goods)])

    def _count(self, status: Status, running: Any, failed: Any, overflow: Any) -> Status:
        if self.skip:
            status = status._replace(steps=status.steps + 1, skipped=status.skipped + failed)
        else:
            status = status._replace(
                steps=status.steps + (running & ~failed), halted=status.halted | failed
            )
        if not self.scales_loss:
            return status
        streak = jnp.where(overflow, 0, status.streak + (running & ~failed))
        grows = streak >= _STEPS_BEFORE_GROWTH
        scale = jnp.minimum(status.scale + grows - overflow, _LARGEST_SCALE)
        return status._replace(
            skipped=status.skipped + overflow, scale=scale, streak=jnp.where(grows, 0, streak)
        )
