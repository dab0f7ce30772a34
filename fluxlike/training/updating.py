"""`update`, for a training loop of the user's own."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from fluxlike.compiling import conditions
from fluxlike.compiling.budget import TraceBudget
from fluxlike.compiling.functions import Compiled, run_traced
from fluxlike.compiling.loops import is_compiling
from fluxlike.compiling.outside import OutsideValues
from fluxlike.compiling.trace import Trace
from fluxlike.core.arrays import device_clash
from fluxlike.core.errors import ShapeError, TrainingError, public
from fluxlike.core.pass_state import under_transform
from fluxlike.core.paths import arrays_by_path, flatten, substitute
from fluxlike.inputs.convert import as_array
from fluxlike.training.optimise import descend
from fluxlike.training.setting_up import OptimiserState, checked_state

T = TypeVar("T")


class _Programs:
    """An optimiser's programs for `update`. Only the user's own code in it can change."""

    def __init__(self, optimizer: Any) -> None:
        self._outside, self._budget = OutsideValues(optimizer), TraceBudget(share=0.1)
        self._known: dict[tuple, tuple[Trace | None, Compiled]] = {}
        self._unchecked = 0  # updates since the last trace

    def run(self, opt: OptimiserState, step: Callable[..., tuple], args: tuple) -> tuple:
        if self._outside.changed():
            self._known = {}
        has_code, kind = self._outside.has_code, (opt._treedef, conditions.kind_of(args))
        is_due = has_code and (self._budget.has_paused() or self._budget.can_afford())
        if is_due or kind not in self._known:
            old, unchecked = self._known.get(kind, (None,))[0], self._unchecked
            with self._budget.tracing():
                trace = Trace(step, *args, device=None, every_float=True)
                self._known[kind] = trace if has_code else None, Compiled(trace, *args)
                self._outside, self._unchecked = OutsideValues(opt._optimizer), 0
            if old and unchecked and not old.equals(trace):
                raise TrainingError(
                    f"the optimiser has changed, and the last {unchecked} updates may have run as "
                    "it was before. Later ones follow it. To change a rate, use a function of the "
                    "step's number or optax.inject_hyperparams"
                )
        else:
            self._unchecked += 1
        results = self._known[kind][1](*args)
        self._budget.note_turn()
        return results


_PROGRAMS: weakref.WeakKeyDictionary[Any, _Programs] = weakref.WeakKeyDictionary()


def _gradient(grads: dict[str, Any], path: str, like: Any) -> Any:
    if path not in grads or grads[path].shape != like.shape:
        came = grads[path].shape if path in grads else "none"
        raise ShapeError(
            f"expected a gradient of shape {like.shape} for {path or 'the array'}, got {came}. "
            "`gradient` gives a tuple: write `(grads,) = gradient(f, model)`"
        )
    return grads[path] if isinstance(grads[path], jax.Array) else as_array(grads[path], path)


@public
def update(opt: OptimiserState, model: T, grads: Any, **extras: Any) -> tuple[OptimiserState, T]:
    """Take one step of an optimiser. Nothing changes in place.

    Args:
        opt: What `setup` or the previous `update` gave.
        model: The model that `opt` was set up for, with its current values.
        grads: The gradient, in the model's structure and shapes. It is one entry of the tuple that
            `gradient` gives.
        **extras: What some optimisers need besides, such as `value=loss` and
            `value_fn=lambda model: ...` for a line search.

    Returns:
        `(opt, model)`, the new optimiser state and the new model. Only trainable arrays have
            changed.

    Examples:
        >>> model = fl.Dense(1, 1, init=fl.ones)
        >>> (grads,) = fl.gradient(lambda m: m([2.0]).sum(), model)
        >>> opt, model = fl.update(fl.setup(optax.sgd(0.25), model), model, grads)
        >>> model.weight.tolist()
        [[0.5]]
    """
    opt = checked_state("update", opt)
    arrays, form = flatten(model, tie=False)
    indices = opt._indices(arrays, form)
    found = arrays_by_path(grads)
    params = [as_array(arrays[own[0]]) for own in indices]
    sums = [
        functools.reduce(jax.numpy.add, [_gradient(found, path, param) for path in uses])
        for uses, param in zip(opt._paths, params, strict=True)
    ]

    def rebuilt(values: list) -> T:
        new = {index: x for own, x in zip(indices, values, strict=True) for index in own}
        return form.build(substitute(arrays, new, new.values()))

    extras.pop("grad", None)  # it is `grads`, which `descend` passes on in the optimiser's view
    functions = {name: extras.pop(name) for name, x in list(extras.items()) if callable(x)}
    own = functions.pop("value_fn", None) or functions.pop("obj_fn", None)
    value_fn = own and (lambda values: own(rebuilt(values)))

    def step(state: Any, params: list, grads: list, extras: dict) -> tuple[Any, list]:
        optimizer, treedef = opt._optimizer, opt._treedef
        return descend(optimizer, treedef, state, params, grads, extras | functions, value_fn)

    args = opt._state(), params, sums, extras
    try:
        if is_compiling():
            state, params = step(*args)
        elif own or functions or under_transform() or conditions.is_debugging():
            state, params = run_traced(step, *args, every_float=True)
        else:
            if (key := opt._optimizer.update) not in _PROGRAMS:
                _PROGRAMS[key] = _Programs(opt._optimizer)
            state, params = _PROGRAMS[key].run(opt, step, args)
    except ValueError as error:
        raise device_clash(error, model=params, optimiser=opt.state) or error from None
    return opt._updated(jax.tree.leaves(state)), rebuilt(params)
