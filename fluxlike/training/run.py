"""A training run: its state on the devices, and every change that is made to it between steps."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.core.arrays import at_least_f32, is_half, narrow
from fluxlike.core.errors import InputError, InputTypeError, warn
from fluxlike.core.paths import Form, flatten, substitute
from fluxlike.distributed.placement import Placement
from fluxlike.inference.evaluate import Evaluator, as_carry
from fluxlike.inputs import checks
from fluxlike.metrics.tally import Tally
from fluxlike.runtime.transfer import concrete
from fluxlike.training import optimiser_state
from fluxlike.training.carry import WiderCarry, widened
from fluxlike.training.engine import Engine
from fluxlike.training.objective import Objective
from fluxlike.training.optimise import ParameterView, checked_optimizer
from fluxlike.training.optimiser_init import OptimiserInit
from fluxlike.training.optimiser_state import same_type
from fluxlike.training.setting_up import OptimiserState
from fluxlike.training.step import State, Status, Step

T = TypeVar("T")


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
    only: tuple[str, ...] | None

    @classmethod
    def checked(
        cls,
        loss: Callable[..., Any],
        optimizer: Any,
        *,
        compute_dtype: Any = None,
        accumulate: int = 1,
        on_nonfinite: str = "raise",
        ema: float | None = None,
        carry: Any = None,
        grad_norm: bool = False,
    ) -> "Settings":
        """The optimiser may be what `setup` gives."""
        if on_nonfinite not in ("raise", "skip"):
            raise InputError(f'on_nonfinite must be "raise" or "skip", got {on_nonfinite!r}')
        dtype = None if compute_dtype is None else jnp.dtype(compute_dtype)
        if dtype is not None and dtype.name not in ("bfloat16", "float16", "float32"):
            raise InputError(f"compute_dtype must be bfloat16, float16 or float32, got {dtype}")
        if ema is not None and checks.real("ema", ema, 0, 1) == 1:
            raise InputError("with ema=1 the average never moves; use a decay such as 0.999")
        is_set_up = isinstance(optimizer, OptimiserState)
        return cls(
            checks.function("the loss", loss),
            optimizer._optimizer if is_set_up else checked_optimizer(optimizer),
            dtype,
            checks.integer("accumulate", accumulate),
            on_nonfinite == "skip",
            ema and float(ema),
            checks.flag("grad_norm", grad_norm),
            jax.device_get(as_carry(carry)),
            optimizer._only if is_set_up else None,
        )


class Run:
    """A training run: its engine, and the changes of model, loss or optimiser between its steps."""

    engine: Engine  # from `start` on

    def __init__(self, settings: Settings, placement: Placement, key: list[int]) -> None:
        self.settings, self.placement, self.key = settings, placement, key
        self._inits: dict[tuple, OptimiserInit] = {}
        # The averages of arrays that are no longer trained.
        self.idle_averages: dict[str, jax.Array] = {}

    def start(self, model: Any, opt: OptimiserState | None) -> None:
        self.engine = Engine(*self.first_state(model, opt), self.placement)
        self._earlier_updates = int(jax.device_get(opt and opt._updates()) or 0)

    def first_state(self, model: Any, opt: OptimiserState | None) -> tuple[Step, State, State]:
        """`prepare` for a new run, which goes on from the moments in `opt` if there is one."""
        if opt is not None:
            opt._view(*flatten(model))  # refuses the state of another model
        step, state, layout = self.prepare(model, Status(*self.key))
        if opt is None:
            return step, state, layout
        pairs = zip(*map(jax.tree.leaves, (opt.state, state.optimizer)), strict=True)
        given = [x if x.dtype == like.dtype else x.astype(like.dtype) for x, like in pairs]
        optimizer = optimiser_state.with_values(state.optimizer, given)
        return step, state._replace(optimizer=optimizer), layout

    def new_tally(self) -> Tally:
        return Tally()

    def evaluator(self) -> Callable[..., tuple]:
        return Evaluator(self.settings.loss, self.form, self.settings.carry)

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
        view = ParameterView.of(arrays, form, settings.only)
        params = view.pick(arrays)
        if any(map(is_half, params)):
            warn(
                "half-precision weights round small updates away. Pass compute_dtype=jnp.bfloat16, "
                "which computes in that type and keeps the weights in float32"
            )
        objective = Objective(
            settings.loss, form, view, settings.compute_dtype, settings.accumulate
        )
        step = Step(objective, settings.optimizer, settings.skip, settings.ema, settings.grad_norm)
        optimizer, optimizer_layout = self._new_optimizer_state(view, params)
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
        return dict(zip(self.form.paths, self.engine.types.arrays, strict=True)).get(path)

    def _new_optimizer_state(self, view: ParameterView, params: list) -> tuple[Any, Any]:
        """A new state of the optimiser, and its layout."""
        optimizer = self.settings.optimizer
        kind = optimizer, view.treedef, *((x.shape, x.dtype, x.sharding) for x in params)
        if kind not in self._inits:
            self._inits = {kind: OptimiserInit(optimizer, view.treedef, params, self.placement)}
        return self._inits[kind](params), self._inits[kind].layout

    def snapshot(self, *, averaged: bool = False) -> list[jax.Array]:
        """The model's arrays, or with `averaged` the average in place of the trained ones."""
        arrays, view = self.engine.copy("arrays"), self.engine.step.objective.view
        if not averaged:
            return arrays
        arrays = [
            self.idle_averages.get(path, x) for path, x in zip(self.form.paths, arrays, strict=True)
        ]
        return substitute(arrays, view.indices, self.engine.copy("average"))

    def keep_idle_averages(self, averages: Mapping[str, Any]) -> None:
        """Keep those of these averages whose arrays are in the model, but are not trained."""
        idle = set(self.form.paths) - set(self.engine.step.paths) if self.settings.ema else ()
        types = dict(zip(self.form.paths, self.engine.types.arrays, strict=True))
        self.idle_averages = {
            path: self.placement.put(x, types[path].sharding)
            for path, x in averages.items()
            if path in idle and x.shape == types[path].shape
        }

    def model(self, *, averaged: bool = False) -> Any:
        arrays, place = self.snapshot(averaged=averaged), self.placement
        split = place.mesh is not None or (place.shard_params and not place.spans_processes)
        form = self.form
        return form.build(place.outward(arrays) if split else place.gather(arrays))

    def set_model(self, model: Any, reset: Collection[str] = (), *, same_run: bool = True) -> None:
        """Go on with another model. The paths that remain keep their state, but for `reset`.

        Unless it is the `same_run`, an array that has changed starts its average again.
        """
        old_step, old = self.engine.step, self.engine.state()
        step, state, layout = self.prepare(model, self.engine.status())
        was = dict(zip(self.form.paths, old.arrays, strict=True))
        now = dict(zip(step.objective.form.paths, state.arrays, strict=True))
        trained_before, paths = set(old_step.paths), step.paths
        remaining = {
            path: was[path]
            for path in paths
            if path in trained_before and path not in reset and same_type(was[path], now[path])
        }

        optimizer = self._moved_optimizer_state(old.optimizer, remaining, step, state)
        fresh = [path for path in paths if path not in remaining]
        leaves = optimiser_state.leaves(optimizer, step.objective.view.treedef)
        cohorts = optimiser_state.with_cohort(old_step.cohorts, fresh, paths, leaves)

        def keeps_average(path: str) -> bool:
            if path in reset or not same_type(now.get(path), was[path]):
                return False
            return (same_run and path in paths) or jax.device_get((now[path] == was[path]).all())

        averages = self.idle_averages | dict(zip(old_step.paths, old.average, strict=False))
        averages = {path: x for path, x in averages.items() if keeps_average(path)}
        average = kept_or_fresh(averages, paths, state.average)

        state = state._replace(optimizer=optimizer, average=average, carry=old.carry)
        self.engine.load(dataclasses.replace(step, cohorts=cohorts), state, layout)
        self.keep_idle_averages(averages)

    def _moved_optimizer_state(
        self, old: Any, remaining: Mapping[str, Any], step: Step, state: State
    ) -> Any:
        """The optimiser's part of a new `state`, with the leaves of the `old` one that still apply.

        `remaining` has, by path, the old values of the parameters that keep their state.
        """
        view, paths = step.objective.view, step.paths
        kept = optimiser_state.leaves_by_path(old)
        new = optimiser_state.leaves(state.optimizer, view.treedef)

        def stays(leaf: optimiser_state.Leaf) -> bool:
            is_wanted = leaf.param is None or paths[leaf.param] in remaining
            return is_wanted and same_type(kept.get(leaf.path), leaf.value)

        values = [kept[leaf.path] if stays(leaf) else leaf.value for leaf in new]
        # Some optimisers start from a copy of the weights, and would pull new weights back to it.
        earlier = [*map(remaining.get, paths, view.pick(state.arrays))]
        old_start = jax.tree.leaves(self._new_optimizer_state(view, earlier)[0])
        values = optimiser_state.shifted(values, old_start, [leaf.value for leaf in new])
        return optimiser_state.with_values(state.optimizer, values)

    def change(self, **changes: Any) -> None:
        """Go on with another loss or optimiser, and with the state that the new one can use."""
        old_step, old, settings = self.engine.step, self.engine.state(), self.settings
        status, treedef = self.engine.status(), old_step.objective.view.treedef
        self.settings = dataclasses.replace(settings, **changes)
        try:
            step, state, layout = self.prepare(old_step.objective.form.build(old.arrays), status)
            optimizer = old.optimizer
            if "optimizer" in changes:
                same = optimiser_state.same_rules(settings.optimizer, step.optimizer)
                updates = self._earlier_updates + status.steps - status.skipped
                optimizer = optimiser_state.inherited(
                    old.optimizer, state.optimizer, treedef, updates, same
                )
        except BaseException:
            self.settings = settings
            raise
        step = dataclasses.replace(step, cohorts=old_step.cohorts)
        self.engine.load(step, old._replace(optimizer=optimizer), layout)
        self.engine.step_cache.invalidate()

    def widen_carry(self, like: tuple) -> None:
        """Give the carry those types that its own cannot hold, as a start of 0 cannot hold 0.5."""
        engine, first = self.engine, widened(self.settings.carry, like)
        if jax.tree.leaves(first) and _type_names(first) != _type_names(engine.types.carry):
            engine.sync()
            state, self.settings = engine.state(), dataclasses.replace(self.settings, carry=first)
            engine.load(
                engine.step, state._replace(carry=widened(state.carry, like)), engine.layout
            )

    def with_widening_carry(self, action: Callable[..., T], *args: Any) -> T:
        """`action(*args)`, tried again with wider types if the carry turns out to need them."""
        while True:
            try:
                return action(*args)
            except WiderCarry as found:
                self.widen_carry(found.like)


def _type_names(tree: Any) -> list[str]:
    return [*map(optimiser_state.type_name, jax.tree.leaves(tree))]


def kept_or_fresh(kept: Mapping[str, Any], paths: Collection[str], fresh: list) -> list:
    """For each path, the array that was kept if it fits, and otherwise the fresh one."""
    pairs = zip(paths, fresh, strict=False)
    return [kept[p] if same_type(kept.get(p), x) else x for p, x in pairs]
