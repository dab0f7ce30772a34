"""One training step as a pure function, with its guard against values that are not finite."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.core.arrays import is_inexact
from fluxlike.core.paths import substitute
from fluxlike.seeding import checked_key
from fluxlike.training.objective import Metrics, Objective
from fluxlike.training.optimise import descend

_FIRST_SCALE, _LARGEST_SCALE = 15, 24  # powers of two
_STEPS_BEFORE_GROWTH = 1000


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


def all_finite(arrays: Sequence[jax.Array]) -> jax.Array:
    """Whether no array holds a NaN or an infinity."""
    answers = [jnp.isfinite(x).all() for x in arrays if is_inexact(x)]
    return jnp.stack([jnp.array(True), *answers]).all()


@dataclasses.dataclass(frozen=True)
class Step:
    """`step(state, batch)` gives the next state, the loss and the metrics.

    The loss is NaN exactly when the step failed, or was not taken because an earlier one had.
    """

    objective: Objective
    optimizer: Any
    skip: bool

    @property
    def scales_loss(self) -> bool:
        return self.objective.compute_dtype == jnp.float16

    def __call__(self, state: State, batch: tuple) -> tuple[State, jax.Array, Metrics]:
        objective, status = self.objective, Status(*state.status)
        view, key = objective.view, status.key()
        scale = jnp.exp2(status.scale.astype(jnp.float32)) if self.scales_loss else 1
        outcome = objective(state.arrays, batch, key, scale)

        def value_fn(params: list) -> jax.Array:
            arrays = substitute(state.arrays, view.indices, params)
            in_parts = objective.accumulate > 1
            return (
                objective(arrays, batch, key).loss
                if in_parts
                else objective.run(arrays, batch, key)[0]
            )

        params = view.pick(state.arrays)
        extras = {"value": outcome.loss}
        new = descend(
            self.optimizer, view.treedef, state.optimizer, params, outcome.grads, extras, value_fn
        )

        running = status.halted == 0
        forward = [outcome.loss, *outcome.buffers]
        # A broken schedule spoils every array, so the smallest shows it at almost no cost.
        probe = min(new[1], key=jnp.size)
        taken = running & all_finite([*outcome.grads, *forward, probe])
        # A gradient that overflows under loss scaling is expected, and calls for a smaller scale.
        overflow = (
            running & all_finite(forward) & ~taken & (status.scale > 0)
            if self.scales_loss
            else False
        )
        failed = running & ~(taken | overflow)

        old = state.optimizer, params, [state.arrays[index] for index in objective.buffers]
        optimizer, params, buffers = jax.tree.map(
            lambda a, b: jnp.where(taken, a, b).astype(b.dtype), (*new, outcome.buffers), old
        )
        arrays = substitute(state.arrays, [*view.indices, *objective.buffers], [*params, *buffers])
        counters = self._count(status, running, failed, overflow)
        loss = jnp.where(running & ~failed, outcome.loss, jnp.nan)
        return (
            State(arrays, optimizer, jnp.stack(counters).astype(jnp.uint32)),
            loss,
            outcome.metrics,
        )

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
