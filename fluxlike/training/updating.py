"""`setup` and `update`, for a training loop of the user's own."""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import optax

from fluxlike.compiling import programs
from fluxlike.compiling.functions import Compiled, run_traced
from fluxlike.compiling.loops import is_compiling
from fluxlike.compiling.outside import OutsideValues
from fluxlike.compiling.trace import Trace
from fluxlike.compiling.watch import Watch
from fluxlike.core import paths as core_paths
from fluxlike.core.arrays import device_clash
from fluxlike.core.errors import InputError, InputTypeError, ShapeError, TrainingError, public
from fluxlike.core.pass_state import under_transform
from fluxlike.core.paths import flatten, substitute
from fluxlike.core.tree import split
from fluxlike.core.walk import warn_of_twins
from fluxlike.inputs.convert import as_array
from fluxlike.training.optimise import View, checked_optimizer, checked_start, descend

T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class OptimiserState:
    """An optimiser with its `state` for one model. It is a pytree, so it can be moved and saved."""

    state: Any
    _optimizer: Any = dataclasses.field(metadata={"static": True})
    _treedef: Any = dataclasses.field(metadata={"static": True})
    # The paths of each parameter: several if it is tied outside any layer, where jit would lose it.
    _paths: tuple[tuple[str, ...], ...] = dataclasses.field(metadata={"static": True})

    def __repr__(self) -> str:
        return f"OptimiserState({len(self._paths)} arrays trained)"


@public
def setup(optimizer: optax.GradientTransformation, model: Any) -> OptimiserState:
    """Start an optimiser for a model, for a training loop of your own; see `update`.

    Args:
        optimizer: Any optax optimiser, such as `optax.adam(1e-3)`.
        model: A layer, or any structure of layers and arrays. Buffers and frozen arrays get no
            state, so call this again after `freeze` or `thaw`.

    Returns:
        The optimiser together with its state, such as Adam's moments, which is in `.state`. It can
            be moved and saved.

    Examples:
        >>> fl.setup(optax.adam(1e-3), fl.BatchNorm(3))
        OptimiserState(2 arrays trained)
    """
    optimizer = checked_optimizer(optimizer)
    arrays, form = flatten(model)
    warn_of_twins(split(model)[1])
    view = View.of(arrays, form)
    separate = set(flatten(model, tie=False)[1].paths)
    paths: dict[int, list[str]] = {}
    for use in form.uses:
        paths.setdefault(use.value.index, []).extend({use.path} & separate)
    params = view.treedef.unflatten(map(as_array, view.pick(arrays)))
    init = functools.partial(checked_start, optimizer)
    # With its unused arguments kept, the program makes the state on the model's device.
    state = run_traced(init, params, every_float=True, keep_unused=True)
    return OptimiserState(
        state, optimizer, view.treedef, tuple(tuple(paths[i]) for i in view.indices)
    )


class _Programs:
    """An optimiser's programs for `update`. Only the user's own code in it can change."""

    def __init__(self, optimizer: Any) -> None:
        self._outside, self._watch = OutsideValues(optimizer), Watch(share=0.1)
        self._known: dict[tuple, tuple[Trace | None, Compiled]] = {}
        self._unchecked = 0  # updates since the last trace

    def run(self, opt: OptimiserState, step: Callable[..., tuple], args: tuple) -> tuple:
        if self._outside.changed():
            self._known = {}
        has_code, kind = self._outside.has_code, (opt._treedef, programs.kind_of(args))
        is_due = has_code and (self._watch.has_paused() or self._watch.can_afford())
        if is_due or kind not in self._known:
            old, unchecked = self._known.get(kind, (None,))[0], self._unchecked
            with self._watch.tracing():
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
        self._watch.turned()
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
    if not isinstance(opt, OptimiserState):
        raise InputTypeError(
            f"update takes what setup(optimizer, model) gives, got a {type(opt).__name__}"
        )
    arrays, form = flatten(model, tie=False)
    paths = form.paths
    index = {paths[i]: i for i in form.trainable(arrays)}
    if odd := sorted(index.keys() ^ {path for uses in opt._paths for path in uses}):
        raise InputError(
            f"the model's trainable arrays differ from those at setup, in {odd}. "
            "Call setup again after freeze, thaw or a change of layers"
        )
    found = core_paths.arrays_by_path(grads)
    params = [as_array(arrays[index[uses[0]]]) for uses in opt._paths]
    sums = [
        functools.reduce(jax.numpy.add, [_gradient(found, path, param) for path in uses])
        for uses, param in zip(opt._paths, params, strict=True)
    ]

    def rebuilt(values: list) -> T:
        new = {index[path]: x for uses, x in zip(opt._paths, values, strict=True) for path in uses}
        return form.build(substitute(arrays, new, new.values()))

    extras.pop("grad", None)  # it is `grads`, which `descend` passes on in the optimiser's view
    functions = {name: extras.pop(name) for name, x in list(extras.items()) if callable(x)}
    own = functions.pop("value_fn", None) or functions.pop("obj_fn", None)
    value_fn = own and (lambda values: own(rebuilt(values)))

    def step(state: Any, params: list, grads: list, extras: dict) -> tuple[Any, list]:
        optimizer, treedef = opt._optimizer, opt._treedef
        return descend(optimizer, treedef, state, params, grads, extras | functions, value_fn)

    args = opt.state, params, sums, extras
    try:
        if is_compiling():
            state, params = step(*args)
        elif own or functions or under_transform() or programs.is_debugging():
            state, params = run_traced(step, *args, every_float=True)
        else:
            if (key := opt._optimizer.update) not in _PROGRAMS:
                _PROGRAMS[key] = _Programs(opt._optimizer)
            state, params = _PROGRAMS[key].run(opt, step, args)
    except ValueError as error:
        raise device_clash(error, model=params, optimiser=opt.state) or error from None
    return dataclasses.replace(opt, state=state), rebuilt(params)
