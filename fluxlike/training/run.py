"""A training run: its state on the devices, and every change that is made to it between steps."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.compiling import programs
from fluxlike.compiling.outside import OutsideValues
from fluxlike.core.arrays import at_least_f32, is_half, narrow
from fluxlike.core.errors import InputTypeError, warn
from fluxlike.core.layer import Layer
from fluxlike.core.paths import Form, substitute
from fluxlike.data.batches import Batch, Span
from fluxlike.distributed.placement import Placement
from fluxlike.metrics.tally import Tally
from fluxlike.runtime.transfer import concrete
from fluxlike.training import optimiser_state
from fluxlike.training.engine import Engine
from fluxlike.training.objective import Objective, part_of
from fluxlike.training.optimise import View, checked_start
from fluxlike.training.step import State, Status, Step

_OFTEN = 3  # recompilations for a changed setting
_DATA = (Layer, jax.Array, np.ndarray, np.number, int, float)  # could be passed in the batch


@dataclasses.dataclass(frozen=True)
class Settings:
    """A `Trainer`'s arguments, checked."""

    loss: Callable[..., Any]
    optimizer: Any
    compute_dtype: Any
    accumulate: int
    skip: bool
    ema: float | None
    grad_norm: bool
    carry: tuple


class Run:
    """A run's step and state, which follow each change of its model, loss or optimiser."""

    def __init__(
        self, settings: Settings, placement: Placement, model: Any, key: list[int]
    ) -> None:
        self.settings, self.placement, self.key = settings, placement, key
        self._starters: dict[tuple, Any] = {}
        step, state, layout = self.prepare(model, Status(*key))
        self.engine = Engine(step, state, layout, placement)
        self._recompiled = 0
        self.version = 0  # counts the changes that make a traced loss stale
        self._forget_traces()

    @property
    def form(self) -> Form:
        """That of the model which is being trained."""
        return self.engine.step.objective.form

    def prepare(self, model: Any, status: Status) -> tuple[Step, State, State]:
        """The step for a model, its state with all else new, and the layout of that state."""
        settings, place = self.settings, self.placement
        arrays, form = concrete(model, "train", error=InputTypeError, split=place.mesh is not None)
        for index, (array, use) in enumerate(zip(arrays, form.first_uses, strict=True)):
            array = narrow(array, use.path) if isinstance(array, np.ndarray) else array
            array = place.put(array, place.for_state(array.shape, self._layout_of(use.path, array)))
            widened = settings.compute_dtype is not None and is_half(array) and not use.frozen
            arrays[index] = array.astype(jnp.float32) if widened else array
        view = View.of(arrays, form)
        params = view.pick(arrays)
        if any(map(is_half, params)):
            warn(
                "half-precision weights round small updates away. Pass compute_dtype=jnp.bfloat16, "
                "which computes in that type and keeps the weights in float32"
            )
        objective = Objective(
            settings.loss,
            form,
            view,
            settings.compute_dtype,
            settings.accumulate,
            bool(settings.carry),
        )
        step = Step(objective, settings.optimizer, settings.skip, settings.ema, settings.grad_norm)
        optimizer, optimizer_layout = self._start(view, params)
        average = [] if settings.ema is None else [at_least_f32(x) for x in params]
        state = State(arrays, optimizer, status.vector(), average, settings.carry)
        own: list[Any] = [place.for_state(x.shape, x) for x in arrays]
        carry = jax.tree.map(lambda _: place.replicated, settings.carry)
        layout = State(
            own, optimizer_layout, place.replicated, view.pick(own)[: len(average)], carry
        )
        return step, state, layout

    def _layout_of(self, path: str, array: Any) -> Any:
        """The array whose layout a new one takes: itself if it is on a mesh, or the one before."""
        if hasattr(getattr(array, "sharding", None), "mesh") or not hasattr(self, "engine"):
            return array
        return self._placed.get(path)

    def _start(self, view: View, params: list) -> tuple[Any, Any]:
        """A new state of the optimiser, and its layout. Left to itself it would use one device."""
        init = functools.partial(checked_start, self.settings.optimizer)
        tree, place = view.treedef.unflatten(params), self.placement
        kind = (
            self.settings.optimizer,
            view.treedef,
            *((x.shape, x.dtype, x.sharding) for x in params),
        )
        if kind not in self._starters:
            shapes = jax.eval_shape(init, tree)
            layout = optimiser_state.with_values(
                shapes,
                [
                    place.for_state(x.value.shape, None if x.param is None else params[x.param])
                    for x in optimiser_state.leaves(shapes, view.treedef)
                ],
            )
            self._starters = {kind: (jax.jit(init, out_shardings=layout), layout)}
        start, layout = self._starters[kind]
        return start(tree), layout

    def adopt(self, step: Step, state: State, layout: State) -> None:
        if not self.engine.reload(step, state, layout):
            self.engine = Engine(step, state, layout, self.placement)
            self._forget_traces()

    def snapshot(self, *, averaged: bool = False) -> list[jax.Array]:
        """The model's arrays, or with `averaged` the average in place of the trained ones."""
        arrays, view = self.engine.copy("arrays"), self.engine.step.objective.view
        return substitute(arrays, view.indices, self.engine.copy("average")) if averaged else arrays

    def model(self, *, averaged: bool = False) -> Any:
        arrays, place = self.snapshot(averaged=averaged), self.placement
        split = place.mesh is not None or (place.shard_params and not place.spans_processes)
        form = self.form
        return form.build(place.outward(arrays) if split else place.gather(arrays))

    def set_model(self, model: Any, reset: Collection[str] = (), *, same_run: bool = True) -> None:
        """Keep the state of the paths that remain, except those to `reset`.

        Unless it is the `same_run`, an array that has changed starts its average again.
        """
        old_step, old = self.engine.step, self.engine.state()
        step, state, layout = self.prepare(model, self.engine.status())
        old_view, paths = old_step.objective.view, step.paths
        before = dict(zip(old_step.paths, old_view.pick(old.arrays), strict=True))
        params = step.objective.view.pick(state.arrays)
        fresh = [
            path
            for path, x in zip(paths, params, strict=True)
            if path in reset or optimiser_state.kind(before.get(path)) != optimiser_state.kind(x)
        ]
        kept = optimiser_state.leaves_by_path(old.optimizer)
        new = optimiser_state.leaves(state.optimizer, step.objective.view.treedef)
        stays = [
            optimiser_state.kind(kept.get(x.path)) == optimiser_state.kind(x.value)
            and (x.param is None or paths[x.param] not in fresh)
            for x in new
        ]
        values = [kept[x.path] if stay else x.value for x, stay in zip(new, stays, strict=True)]
        # Some optimisers start from a copy of the weights, and would pull new weights back to it.
        earlier = [
            x if path in fresh else before[path] for path, x in zip(paths, params, strict=True)
        ]
        old_start = jax.tree.leaves(self._start(step.objective.view, earlier)[0])
        values = optimiser_state.shifted(values, old_start, [x.value for x in new])
        optimizer = optimiser_state.with_values(state.optimizer, values)
        counted = optimiser_state.leaves(optimizer, step.objective.view.treedef)
        step = dataclasses.replace(
            step, cohorts=optimiser_state.with_cohort(old_step.cohorts, fresh, paths, counted)
        )
        now = dict(zip(paths, params, strict=True))
        averages = {
            path: average
            for path, average in zip(old_step.paths, old.average, strict=False)
            if path in now
            and path not in fresh
            and (same_run or jax.device_get((now[path] == before[path]).all()))
        }
        state = state._replace(
            optimizer=optimizer, average=carry_over(averages, paths, state.average), carry=old.carry
        )
        self.adopt(step, state, layout)

    def change(self, **changes: Any) -> None:
        """Go on with another loss or optimiser, and with the state that the new one can use."""
        old_step, old, settings = self.engine.step, self.engine.state(), self.settings
        status, treedef = self.engine.status(), old_step.objective.view.treedef
        self.settings = dataclasses.replace(settings, **changes)
        try:
            step, state, layout = self.prepare(old_step.objective.form.build(old.arrays), status)
            optimizer = old.optimizer
            if "optimizer" in changes:
                same = optimiser_state.rules(settings.optimizer) == optimiser_state.rules(
                    step.optimizer
                )
                updates = status.steps - status.skipped
                optimizer = _inherited(old.optimizer, state.optimizer, treedef, updates, same)
        except BaseException:
            self.settings = settings
            raise
        self.adopt(
            dataclasses.replace(step, cohorts=old_step.cohorts),
            old._replace(optimizer=optimizer),
            layout,
        )

    def _forget_traces(self) -> None:
        engine = self.engine
        self._placed = {
            path: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
            for path, x, sharding in zip(
                engine.step.objective.form.paths,
                engine.shapes.arrays,
                engine.layout.arrays,
                strict=True,
            )
        }
        self._example: tuple | None = None  # the types of the first batch
        self._digest: str | None = None  # of the loss's trace on that; None if it never repeats
        self._outside = self._schedules = OutsideValues()
        self._unchecked = False
        self.version += 1

    def _forward(self, arrays: list, batch: tuple, key_data: jax.Array) -> Any:
        objective = self.engine.step.objective
        key = jax.random.wrap_key_data(key_data, impl="threefry2x32")
        if objective.accumulate > 1:
            batch, key = part_of(batch, key, 0, objective.parts(batch)[0][1])
        return objective.run(arrays, batch, key)

    def _trace(self) -> programs.Trace:
        assert self._example is not None
        trace = programs.Trace(self._forward, *self._example)
        self._outside = OutsideValues(self.settings.loss, self.form.slots())
        self._schedules = OutsideValues(self.settings.optimizer)
        return trace

    def begin_fit(self) -> None:
        """Have the loss traced afresh, when the first steps are dispatched."""
        self.version += 1
        self._unchecked = self._digest is not None

    def refresh(self, *, afresh: bool = False) -> bool:
        """Compile again, and say so, if the Python would now give something else."""
        changed, schedule = self._outside.changed(), self._schedules.changed()
        if self._example is None or not (changed or schedule or afresh):
            return False
        self.version += bool(changed)
        self._unchecked, trace = False, self._trace()
        # A Collect's function is kept with the program, but is no part of its trace.
        collects = changed and "Collect" in str(trace.outputs)
        if trace.digest == self._digest and not (schedule or collects):
            return False
        self._digest = self._digest and trace.digest
        self.engine.forget_programs()
        self._recompiled += 1
        is_data = changed and changed[0].isidentifier() and isinstance(changed[1], _DATA)
        if changed and (is_data or self._recompiled == _OFTEN):
            warn(
                f"the loss reads {changed[0]!r} from outside, and it has changed, so the step is "
                "compiled again. Pass it as a part of the batch instead, which a layer can be too"
            )
        return True

    def dispatch(self, data: Batch | Span, tally: Tally | None = None) -> jax.Array:
        if self._example is None:
            batch = (data.batch(0) if isinstance(data, Span) else data).arguments
            shapes = self.engine.shapes
            types = jax.tree.map(_type, (*shapes.carry, *batch))
            example = self._example = shapes.arrays, types, np.zeros(2, np.uint32)
            try:
                trace = self._trace()
                self._digest = (
                    trace.digest if programs.repeats(trace, self._forward, *example) else None
                )
                return self.engine.run(data, tally)
            except BaseException:
                self._example = self._example if self._digest else None
                raise
        if self._unchecked and isinstance(data, Span):
            # Such steps are so short that tracing would show, so the device works meanwhile.
            with self.engine.tentatively() as keep:
                losses = self.engine.run(data, tally)
                if not self.refresh(afresh=True):
                    keep()
                    return losses
        elif self._unchecked:
            self.refresh(afresh=True)
        return self.engine.run(data, tally)


def _type(x: Any) -> jax.ShapeDtypeStruct:
    found = x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x)
    return jax.ShapeDtypeStruct(found.shape, found.dtype, weak_type=found.weak_type)


def carry_over(kept: Mapping[str, Any], paths: Collection[str], fresh: list) -> list:
    """For each path, the array that was kept if it fits, and otherwise the fresh one."""
    pairs = zip(paths, fresh, strict=False)
    return [
        kept[p] if optimiser_state.kind(kept.get(p)) == optimiser_state.kind(x) else x
        for p, x in pairs
    ]


def _inherited(old: Any, new: Any, treedef: Any, updates: int, same_rules: bool) -> Any:
    """A new optimiser's state, with the moments and counts of the old one."""
    before, after = optimiser_state.leaves(old, treedef), optimiser_state.leaves(new, treedef)
    sources = [
        None if leaf.role.endswith(".hyperparams") else source
        for leaf, source in zip(after, optimiser_state.matched(before, after), strict=True)
    ]
    used = {source.path for source in sources if source}
    dropped = {x.role for x in before if x.path not in used and x.param is not None}
    if dropped:
        warn(f"the new optimiser has no place for {', '.join(sorted(dropped))}, which is dropped")
    elif used and not same_rules and any(source and source.param is not None for source in sources):
        warn(
            "the new optimiser follows another rule, but takes the old one's moments; "
            "reset() clears them"
        )
    ages = optimiser_state.ages(after)
    values = []
    for index, (leaf, source) in enumerate(zip(after, sources, strict=True)):
        is_clock = leaf.role.endswith(".count") and index not in ages and "Schedule" in leaf.role
        values.append(source.value if source else leaf.value + updates if is_clock else leaf.value)
    return optimiser_state.with_values(new, values)
