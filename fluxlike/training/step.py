"""One training step as a pure function, with its guard against values that are not finite."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fluxlike.compiling.identity import Identity
from fluxlike.compiling.traced_loss import KEY
from fluxlike.core.arrays import at_least_f32, is_inexact
from fluxlike.core.errors import InputError
from fluxlike.core.paths import substitute
from fluxlike.kernels.reduce import squared
from fluxlike.metrics.report import Report, Term
from fluxlike.runtime.seeding import checked_key
from fluxlike.training import optimiser_state
from fluxlike.training.descent import Descent, NeedsLoss, TracedDescent
from fluxlike.training.objective import Inputs, Objective, TracedObjective

_FIRST_SCALE, _LARGEST_SCALE = 15, 24  # powers of two
_STEPS_BEFORE_GROWTH = 1000
_LARGE = 1 << 16  # values in an array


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
    """The arrays that a step changes."""

    arrays: list[jax.Array]
    optimizer: Any
    status: Any
    average: list[jax.Array]  # of the trained arrays, or empty
    carry: tuple  # the loss's carried state, or empty


# These use `lax`, since each of `jnp`'s functions is traced anew for each of a model's shapes.
def _finite(x: jax.Array) -> jax.Array:
    return lax.is_finite(x) if jnp.issubdtype(x.dtype, jnp.floating) else jnp.isfinite(x)


def _all(answers: Sequence[jax.Array]) -> jax.Array:
    """By counting the others, which a GPU does several times faster than it reduces booleans."""
    wrong = (lax.convert_element_type(lax.bitwise_not(x), jnp.float32) for x in answers)
    counts = [lax.expand_dims(lax.reduce_sum(x, range(x.ndim)), [0]) for x in wrong]
    return lax.reduce_sum(lax.concatenate(counts, 0), [0]) == 0


def _together(answers: Sequence[jax.Array]) -> jax.Array:
    """Answers of one shape, in one pass. XLA is slow at a reduction over many large arrays."""
    both = functools.reduce(lax.bitwise_and, answers)
    return lax.optimization_barrier(both) if len(answers) > 1 and both.size >= _LARGE else both


def _as(x: jax.Array, like: jax.Array) -> jax.Array:
    return x if x.dtype == like.dtype else x.astype(like.dtype)


@dataclasses.dataclass(frozen=True)
class Step:
    """The definition of a run's step: its objective, its optimiser and its options."""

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
        """The paths of the trained arrays."""
        return self.objective.view.pick(self.objective.form.paths)


class TracedStep:
    """A step for one kind of batch: a call gives the next state, the loss and the report.

    The loss is NaN exactly when the step failed, or was not taken because an earlier one had.

    Args:
        state: Stand-ins for the run's state.
        batch: Stand-ins for the batch.
        shared: The optimiser's trace from another kind of batch, which may serve this one too.
    """

    def __init__(
        self,
        step: Step,
        state: State,
        batch: tuple,
        device: jax.Device,
        shared: "TracedDescent | None",
    ) -> None:
        self._step = step
        self.objective = TracedObjective(step.objective, (state.arrays, state.carry, batch), device)
        result = self.objective.losses[0].trace.shapes
        if step.grad_norm and "grad_norm" in (*result.metrics, *result.ratios, *result.collected):
            raise InputError('with grad_norm=True, a metric cannot be called "grad_norm"')
        descent = Descent(step.objective, step.optimizer, step.cohorts)
        loss = jax.ShapeDtypeStruct((), result.loss.dtype)
        types = state.optimizer, step.objective.view.pick(state.arrays), loss
        self._alike: dict[Any, list[int]] = {}  # the parameters of each shape and layout
        for index, param in enumerate(types[1]):
            self._alike.setdefault((param.shape, param.sharding), []).append(index)
        try:
            self.descent = self.shared = shared or TracedDescent(descent, types, device)
        except NeedsLoss:
            scale = jax.ShapeDtypeStruct((), jnp.float32) if step.scales_loss else None
            inputs = Inputs(self.objective.constants, state.arrays, state.carry, batch, KEY, scale)
            self.descent = TracedDescent(descent, types, device, self.objective, inputs)
            self.shared = None  # type: ignore[assignment]
        self.constants = [self.descent.trace.constants, *self.objective.constants]
        settings = step.skip, step.ema, step.grad_norm, step.scales_loss
        self.identity = Identity.of(self.objective.identity, self.descent.identity, settings)

    def __call__(
        self, constants: list, state: State, batch: tuple, key_data: Any = None
    ) -> tuple[State, jax.Array, Report]:
        """The pass has the key that follows from the status, unless one is given."""
        step, status, view = self._step, Status(*state.status), self._step.objective.view
        key_data = jax.random.key_data(status.key()) if key_data is None else key_data
        scale = jnp.exp2(status.scale.astype(jnp.float32)) if step.scales_loss else None
        inputs = Inputs(constants[1:], state.arrays, state.carry, batch, key_data, scale)
        found, grads = self.objective(inputs)
        optimizer, params = self.descent(
            constants[0], state.optimizer, view.pick(state.arrays), grads, found.loss, inputs
        )

        running = status.halted == 0
        carried = jax.tree.leaves((found.loss, found.buffers, found.carry))
        forward = _all([*map(_finite, filter(is_inexact, carried))])
        taken = running & forward & self._is_sound(state, grads, optimizer, params)
        # A gradient that overflows under loss scaling is expected, and calls for a smaller scale.
        overflow = running & forward & ~taken & (status.scale > 0) if step.scales_loss else False
        failed = running & ~(taken | overflow)

        decay = step.ema or 0
        pairs = zip(state.average, params, strict=False)
        average = [decay * old + (1 - decay) * at_least_f32(new) for old, new in pairs]
        indices = [*view.indices, *step.objective.form.buffers]
        new = optimizer, [*params, *found.buffers], average, found.carry
        old = state.optimizer, [state.arrays[i] for i in indices], state.average, state.carry
        optimizer, changed, average, carry = jax.tree.map(
            lambda a, b: lax.select(taken, _as(jnp.asarray(a), b), b), new, old
        )
        counters = jnp.stack(self._count(status, running, failed, overflow)).astype(jnp.uint32)
        arrays = substitute(state.arrays, indices, changed)
        loss = jnp.where(running & ~failed, found.loss, jnp.nan)  # type: ignore[arg-type]
        report = self._report(found.report, grads, taken)
        return State(arrays, optimizer, counters, average, carry), loss, report

    def _report(self, report: Report, grads: list, taken: jax.Array) -> Report:
        terms = dict(report.terms)
        first, *others = terms["loss"]
        if not others and not first.value.ndim:  # each result of a program has its price
            terms["loss"] = [dataclasses.replace(first, value=None)]
        if self._step.grad_norm:
            norm = jnp.sqrt(sum(squared(at_least_f32(g)).sum() for g in grads))
            terms["grad_norm"] = [
                Term("ratio", jnp.where(taken, norm, 0), taken.astype(norm.dtype))
            ]
        return report._replace(terms=terms)

    def _is_sound(self, state: State, grads: list, optimizer: Any, params: list) -> jax.Array:
        """Whether the gradient, and the parameters and their state after the update, are finite."""
        if self.descent.zeroes_nans and not self._step.scales_loss:
            grads = [jnp.where(jnp.isnan(g), 0, g) for g in grads]
        goods = [
            lax.bitwise_and(_finite(g), _finite(x)) for g, x in zip(grads, params, strict=True)
        ]
        leaves = map(jax.tree.leaves, (state.optimizer, optimizer))
        for owner, old, new in zip(self.descent.owners, *leaves, strict=True):
            if owner is None or not is_inexact(new):
                continue
            good = lax.bitwise_or(_finite(new), lax.eq(new, _as(old, new)))  # some start infinite
            if new.shape == params[owner].shape:
                goods[owner] = lax.bitwise_and(goods[owner], good)
            else:
                goods.append(good)
        # Few reductions, since on a GPU each is a kernel to launch.
        alike = [_together([goods[index] for index in group]) for group in self._alike.values()]
        return _all([*alike, *goods[len(params) :]])

    def _count(self, status: Status, running: Any, failed: Any, overflow: Any) -> Status:
        if self._step.skip:
            status = status._replace(steps=status.steps + 1, skipped=status.skipped + failed)
        else:
            status = status._replace(
                steps=status.steps + (running & ~failed), halted=status.halted | failed
            )
        if not self._step.scales_loss:
            return status
        streak = jnp.where(overflow, 0, status.streak + (running & ~failed))
        grows = streak >= _STEPS_BEFORE_GROWTH
        scale = jnp.minimum(status.scale + grows - overflow, _LARGEST_SCALE)
        return status._replace(
            skipped=status.skipped + overflow, scale=scale, streak=jnp.where(grows, 0, streak)
        )
