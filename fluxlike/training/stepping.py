"""`trainstep`: the trainer's step as a function, for a training loop of the user's own."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from fluxlike.compiling import conditions, programs
from fluxlike.compiling.identity import Identity
from fluxlike.compiling.traced_loss import KEY
from fluxlike.core.arrays import different_devices
from fluxlike.core.errors import InputTypeError, TrainingError, public
from fluxlike.core.layer import Layer
from fluxlike.core.pass_state import under_transform
from fluxlike.core.paths import Form, flatten, substitute
from fluxlike.data.batches import arguments
from fluxlike.distributed.placement import Placement, without_mesh
from fluxlike.inputs import checks
from fluxlike.inputs.convert import as_array
from fluxlike.metrics.report import give_warnings
from fluxlike.runtime import transfer
from fluxlike.runtime.seeding import checked_key, raw_key
from fluxlike.runtime.transfer import concrete
from fluxlike.training import optimiser_state
from fluxlike.training.compiled_step import CompiledStep
from fluxlike.training.diagnose import diagnose
from fluxlike.training.objective import Objective
from fluxlike.training.setting_up import OptimiserState, checked_state
from fluxlike.training.step import State, Status, Step
from fluxlike.training.step_cache import Pace, StepCache
from fluxlike.training.store import types_of

T = TypeVar("T")
_START = Status(0, 0).vector()


class _Stepper:
    """The programs of one loss, for one kind of model and state. It holds none of their arrays."""

    def __init__(self, loss: Callable[..., Any], model: Any, opt: OptimiserState) -> None:
        arrays, form = concrete(model, "train", error=InputTypeError, split=True)
        arrays, view = [*map(as_array, arrays)], opt._view(arrays, form)
        self._place = place = Placement.around(arrays)
        if not place.chosen and (clash := different_devices(model=arrays, optimiser=opt.state)):
            raise clash
        objective = Objective(loss, form, view, None, 1, verbatim=True)
        self._step = Step(objective, opt._optimizer, skip=False)
        self._changing = [*view.indices, *objective.form.buffers]
        first = jax.tree.map(as_array, opt._state())
        params, leaves = view.pick(arrays), optimiser_state.leaves(first, view.treedef)
        owners = [None if x.param is None else params[x.param] for x in leaves]
        moments = [*map(place.for_state, (np.shape(x.value) for x in leaves), owners)]
        own: list[Any] = [place.for_state(x.shape, x) for x in arrays]
        layout = State(own, optimiser_state.with_values(first, moments), place.replicated, [], ())
        state = State(arrays, first, _START, [], ())
        self._types, self._pace = types_of(state, layout), Pace(place.devices)
        self._cache = StepCache(self._step, self._types, place, self._pace)
        self._warned: set[str] = set()

    def follow(self, loss: Callable[..., Any], optimizer: Any) -> None:
        """Take the next step with these, as their Python is now."""
        step = self._step
        if loss == step.objective.loss and optimizer is step.optimizer:
            self._cache.before_step(self._pace.taken + 1)
            return
        objective = dataclasses.replace(step.objective, loss=loss)
        self._step = dataclasses.replace(step, objective=objective, optimizer=optimizer)
        self._cache.follow(self._step)

    def _program(self, compiled: CompiledStep) -> programs.Program:
        """The step's program, which donates nothing and gives only the arrays that change."""
        traced, treedef, changing, types = (
            compiled.traced,
            compiled.treedef,
            self._changing,
            self._types,
        )

        def step(constants: list, arrays: list, moments: list, batch: list, key: Any) -> tuple:
            optimizer = optimiser_state.with_values(types.optimizer, moments)
            start = State(arrays, optimizer, jax.numpy.asarray(_START), [], ())
            new, loss, report = traced(constants, start, treedef.unflatten(batch), key)
            changed = [new.arrays[index] for index in changing], jax.tree.leaves(new.optimizer)
            return changed, [x[0] for x in report.collected["result"][1:]], loss, report.warnings

        moments, place = jax.tree.leaves(types.optimizer), self._place
        answer = place.replicated if place.chosen else transfer.result_place(place.local)
        changed = [types.arrays[index] for index in changing], moments
        return programs.program(
            Identity.of("trainstep", traced.identity),
            *(step, compiled.constants, types.arrays, moments, compiled.types, KEY),
            options=self._pace.tuning.compiler,
            out_shardings=(jax.tree.map(lambda x: x.sharding, changed), None, answer, None),
        )

    def __call__(self, arrays: list, moments: list, batch: tuple, key: Any) -> tuple:
        """The new arrays of the model and the optimiser, and a function that waits for the rest."""
        place = self._place
        if place.chosen:
            types = self._types.arrays, jax.tree.leaves(self._types.optimizer)
            put = jax.tree.map(
                lambda x, like: place.put(x, like.sharding), (arrays, moments), types
            )
            (arrays, moments), batch = put, place.put_batch(batch)
        treedef: Any
        leaves, treedef = jax.tree.flatten(batch)
        try:
            compiled = self._cache.find(leaves, treedef)
            if () not in compiled.programs:
                compiled.programs[()] = self._program(compiled)
            changed, result, loss, warnings = compiled.programs[()](
                compiled.constants, arrays, moments, leaves, key
            )
        except ValueError as error:
            clash = None if place.chosen else different_devices(model=arrays, batch=batch)
            raise clash or error from error.__cause__
        self._cache.note_steps(1)
        changed = place.outward((substitute(arrays, self._changing, changed[0]), changed[1]))
        return changed, functools.partial(
            self._result, compiled, result, loss, warnings, (arrays, batch, key)
        )

    def _result(
        self, compiled: CompiledStep, result: list, loss: Any, warnings: dict, given: tuple
    ) -> Any:
        """What the loss gave, once the step is known to be good."""
        if warnings:
            give_warnings(jax.device_get(warnings), self._warned)
        if np.isnan(jax.device_get(loss)):
            (arrays, batch, key), place = given, self._place
            inputs: tuple = (*place.readable((arrays, (), batch)), checked_key(key), 0, None)
            failure = diagnose(self._step.objective, *inputs)
            raise failure.kind(
                f"the step failed: {failure.cause}. The model and the state that you gave are "
                "still good"
            )
        return compiled.traced.objective.losses[0].functions["result"](result)


def _code(loss: Any) -> Any:
    """What the lambdas that one line makes have in common."""
    if isinstance(loss, functools.partial):
        return _code(loss.func)
    return getattr(loss, "__code__", type(loss))


def _stepper(
    loss: Callable[..., Any], model: Any, opt: OptimiserState, form: Form, arrays: list
) -> _Stepper:
    """The stepper for this loss and model, from those that the optimiser's state keeps."""
    key = _code(loss), form, conditions.kind_of(arrays)
    stepper: _Stepper = opt._loop.steppers.get(key, lambda: _Stepper(loss, model, opt))
    stepper.follow(loss, opt._optimizer)
    return stepper


@public
def trainstep(
    loss: Callable[..., Any],
    model: T,
    batch: Any,
    opt: OptimiserState,
    *,
    key: jax.Array | None = None,
) -> tuple[Any, T, OptimiserState]:
    """One training pass and update, as one compiled program. This is Flux's `trainstep!`.

    Nothing changes in place, so the arguments stay valid. It waits for the device.

    Args:
        loss: `loss(model, *batch)` gives one real number, or `(number, extras)`. A new lambda, or a
            new value that it closes over, is followed at the cost of a trace.
        model: A layer, or any structure of layers and arrays. All of it runs in training mode.
        batch: A tuple or list is several arguments of the loss, and anything else is one.
        opt: What `setup` or the previous step gave.
        key: A JAX random key for dropout, which draws as it does in `in_training`. None takes one
            from the stream that `seed` sets.

    Returns:
        `(result, model, opt)`: all that the loss gave, the model with its new parameters and
            buffers, and the optimiser's new state.

    Raises:
        TrainingError: The loss, the gradient or the update is not finite. It names the cause.

    Examples:
        >>> model, x = fl.Dense(1, 1), np.linspace(-1, 1, 32)[:, None]
        >>> opt, loss = fl.setup(optax.sgd(0.5), model), lambda m, x, y: fl.mse(m(x), y)
        >>> for _ in range(40):
        ...     value, model, opt = fl.trainstep(loss, model, (x, 3 * x), opt)
        >>> round(float(model.weight[0, 0]), 2)
        3.0
    """
    if isinstance(loss, Layer):
        raise InputTypeError("the loss comes first: trainstep(loss, model, batch, opt)")
    opt = checked_state("trainstep(loss, model, batch, opt)", opt)
    loss = checks.function("the loss", loss)
    if under_transform():
        raise TrainingError(
            "trainstep compiles and checks its own step, which it cannot do under jit or another "
            "JAX transform. Call it from plain Python, or use withgradient and update there"
        )
    arrays, form = flatten(model)
    arrays = [x if isinstance(x, jax.Array) else as_array(x) for x in arrays]
    stepper = _stepper(loss, model, opt, form, arrays)
    with without_mesh():
        inputs = arrays, opt._leaves, arguments(batch, copy=False), raw_key(key)
        (arrays, moments), wait = stepper(*inputs)
        model, opt = form.build(arrays), opt._updated(moments)  # while the device is at work
        return wait(), model, opt
