"""`setup` and `adjust`: an optimiser with its state, for a training loop of the user's own."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from fluxlike.compiling.functions import run_traced
from fluxlike.compiling.recent import Recent
from fluxlike.compiling.trace import Trace
from fluxlike.core import jaxprs
from fluxlike.core.errors import InputError, InputTypeError, ShapeError, listed, public
from fluxlike.core.paths import Form, flatten
from fluxlike.core.tree import split
from fluxlike.core.twins import warn_of_twins
from fluxlike.inputs.convert import as_array
from fluxlike.training import optimiser_state
from fluxlike.training.optimise import ParameterView, checked_optimizer, checked_start, trained

_STATIC = {"static": True}
_SET_UP_AGAIN = "Call setup again for another model, and after freeze, thaw or a change of layers"


@dataclasses.dataclass(frozen=True)
class LoopState:
    """The count of updates and the programs that go with an `OptimiserState` in a Python loop.

    It is not in the pytree, so a move, a file or `jit` leaves it behind.
    """

    updates: int | None = None
    steppers: Recent[Any] = dataclasses.field(default_factory=lambda: Recent(8))  # `trainstep`'s


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class OptimiserState:
    """An optimiser with its `state` for one model. It is a pytree, so it can be moved and saved."""

    state: Any
    _optimizer: Any = dataclasses.field(metadata=_STATIC)
    _structure: Any = dataclasses.field(metadata=_STATIC)  # of the state; loading may reshape that
    _treedef: Any = dataclasses.field(metadata=_STATIC)  # of the parameters
    # The paths of each parameter: several if it is tied outside any layer, where jit would lose it.
    _paths: tuple[tuple[str, ...], ...] = dataclasses.field(metadata=_STATIC)
    _types: tuple[jax.ShapeDtypeStruct, ...] = dataclasses.field(metadata=_STATIC)
    _only: tuple[str, ...] | None = dataclasses.field(metadata=_STATIC)

    def __repr__(self) -> str:
        return f"OptimiserState({len(self._paths)} arrays trained)"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loop": self._loop.updates}

    def __setstate__(self, items: dict[str, Any]) -> None:
        vars(self).update(items, _loop=LoopState(items["_loop"]))

    @functools.cached_property
    def _loop(self) -> LoopState:
        return LoopState()

    @functools.cached_property
    def _leaves(self) -> list:
        return jax.tree.leaves(self.state)

    def _state(self) -> Any:
        return self._structure.unflatten(self._leaves)

    def __getattr__(self, name: str) -> Any:
        if name != "state":
            raise AttributeError(f"OptimiserState has no attribute {name!r}")
        return vars(self).setdefault(name, self._state())

    def _with(self, leaves: list, loop: LoopState, **changes: Any) -> "OptimiserState":
        """Its `state` is put together only if it is asked for, which a loop seldom does."""
        new = object.__new__(OptimiserState)
        vars(new).update(vars(self), **changes, _leaves=leaves, _loop=loop)
        vars(new).pop("state", None)
        return new

    def _updated(self, leaves: list) -> "OptimiserState":
        count = self._loop.updates
        return self._with(
            leaves, LoopState(None if count is None else count + 1, self._loop.steppers)
        )

    def _updates(self) -> Any:
        """How many updates it has had, if that is known."""
        if self._loop.updates is not None:
            return self._loop.updates
        found = optimiser_state.leaves(self._state(), self._treedef)
        return next((leaf.value for leaf in found if leaf.role.endswith(".count")), None)

    def _indices(self, arrays: Sequence[Any], form: Form) -> list[list[int]]:
        """Where each parameter is among a model's arrays, if that is the model it was made for."""
        index = {use.path: use.value.index for use in form.uses}
        found = [[index.get(path, -1) for path in uses] for uses in self._paths]
        trainable, known = set(trained(arrays, form, self._only)), set().union(*found)
        odd = {form.paths[i] for i in trainable - known}
        odd |= {path for uses in self._paths for path in uses if index.get(path) not in trainable}
        if odd:
            raise InputError(
                f"the model's trainable arrays differ from those at setup, in "
                f"[{listed(sorted(map(repr, odd)))}]. {_SET_UP_AGAIN}"
            )
        for (first, *_), like in zip(found, self._types, strict=True):
            if arrays[first].shape != like.shape:
                raise ShapeError(
                    f"{form.paths[first] or 'the array'} has shape {arrays[first].shape}, but had "
                    f"{like.shape} at setup. {_SET_UP_AGAIN}"
                )
        return found

    def _view(self, arrays: Sequence[Any], form: Form) -> ParameterView:
        """The optimiser's view of a model, whose ties must be those at `setup`."""
        found = self._indices(arrays, form)
        firsts = tuple(own[0] for own in found)
        if not len(found) == len(set(firsts)) == len(set().union(*found)):
            raise InputError(f"the model's ties differ from those at setup. {_SET_UP_AGAIN}")
        return ParameterView(self._treedef, firsts)


def checked_state(taker: str, opt: Any) -> OptimiserState:
    if not isinstance(opt, OptimiserState):
        is_bare = isinstance(opt, optax.GradientTransformation)
        found = "an optimiser that has no state yet" if is_bare else type(opt).__name__
        raise InputTypeError(f"{taker} takes what setup(optimizer, model) gives, got {found}")
    return opt


def _globs(only: Any) -> tuple[str, ...] | None:
    if not isinstance(only, str | list | tuple | None):
        raise InputTypeError(f'only= takes globs for paths, such as "critic"; got {only!r:.60}')
    return (only,) if isinstance(only, str) else None if only is None else tuple(only)


@public
def setup(
    optimizer: optax.GradientTransformation,
    model: Any,
    *,
    only: str | Sequence[str] | None = None,
) -> OptimiserState:
    """Start an optimiser for a model, for a training loop of your own; see `trainstep`.

    Args:
        optimizer: Any optax optimiser, such as `optax.adam(1e-3)`.
        model: A layer, or any structure of layers and arrays. Buffers and frozen arrays get no
            state, so call this again after `freeze` or `thaw`.
        only: A glob or several, as in `freeze`, for the part that this state trains. The rest keeps
            its parameters. It is still in training mode, so its dropout draws and its running
            statistics move. An array that it shares with the rest must be named in both places.
            None trains the whole model.

    Returns:
        The optimiser together with its state, such as Adam's moments, which is in `.state`. It can
            be moved and saved.

    Examples:
        >>> gan = {"generator": fl.Dense(2, 3), "critic": fl.Dense(3, 1)}
        >>> fl.setup(optax.adam(1e-3), gan, only="critic")
        OptimiserState(2 arrays trained)
    """
    optimizer, globs = checked_optimizer(optimizer), _globs(only)
    arrays, form = flatten(model)
    warn_of_twins(split(model)[1])
    view = ParameterView.of(arrays, form, globs)
    separate = set(flatten(model, tie=False)[1].paths)
    paths: dict[int, list[str]] = {}
    for use in form.uses:
        paths.setdefault(use.value.index, []).extend({use.path} & separate)
    params = [*map(as_array, view.pick(arrays))]
    init = functools.partial(checked_start, optimizer)
    # With its unused arguments kept, the program makes the state on the model's device.
    state = run_traced(init, view.treedef.unflatten(params), every_float=True, keep_unused=True)
    own = tuple(tuple(paths[index]) for index in view.indices)
    types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in params)
    leaves, structure = jax.tree.flatten(state)
    opt = OptimiserState(state, optimizer, structure, view.treedef, own, types, globs)
    return opt._with(leaves, LoopState(0))


@public
def adjust(opt: OptimiserState, optimizer: optax.GradientTransformation) -> OptimiserState:
    """Go on under another rate or rule, with the same moments. This is Flux's `adjust!`.

    A new rate costs a trace, and compiles nothing. A new schedule goes on at the current step.

    Args:
        opt: What `setup`, `trainstep` or `update` gave. It is not changed.
        optimizer: Any optax optimiser. Moments that it has no place for are dropped, with a
            warning, and those that only it has start afresh.

    Returns:
        The state under the new optimiser.

    Examples:
        >>> model = fl.Dense(1, 1, init=fl.ones)
        >>> opt = fl.adjust(fl.setup(optax.sgd(0.5), model), optax.sgd(0.25))
        >>> fl.trainstep(lambda m, x: m(x).sum(), model, np.ones(1), opt)[1].weight.tolist()
        [[0.75]]
    """
    opt, optimizer = checked_state("adjust", opt), checked_optimizer(optimizer)

    def init(params: list) -> Any:
        return checked_start(optimizer, opt._treedef.unflatten(params))

    trace = Trace(init, list(opt._types), device=None, every_float=True)
    before, after = (optimiser_state.leaves(x, opt._treedef) for x in (opt._state(), trace.shapes))
    fresh = [i for i, x in enumerate(optimiser_state.sources(before, after)) if x is None]
    for index in fresh:
        if jaxprs.depends(trace.jaxpr, range(len(opt._types)), index):
            raise InputError(
                f"the new optimiser's {after[index].role} starts from the weights, which adjust "
                "does not have. Call setup(optimizer, model)"
            )

    def start() -> list:
        zeros = [jnp.zeros(x.shape, x.dtype) for x in opt._types]
        leaves = jax.tree.leaves(trace.evaluate(trace.constants, zeros))
        return [leaves[index] for index in fresh]

    made = dict(zip(fresh, run_traced(start, every_float=True) if fresh else (), strict=True))
    new = optimiser_state.with_values(
        trace.shapes, [made.get(i, x.value) for i, x in enumerate(after)]
    )
    is_late = not made.keys().isdisjoint(optimiser_state.schedule_counts(after))
    if (updates := opt._updates() if is_late else 0) is None:
        raise InputError(
            "a new schedule goes on at the current step, but this state has no count of its steps. "
            "Set it up with a rate that counts, such as optax.constant_schedule(0.1)"
        )
    same = optimiser_state.same_rules(opt._optimizer, optimizer)
    state = optimiser_state.inherited(opt._state(), new, opt._treedef, updates, same)
    leaves, structure = jax.tree.flatten(state)
    loop = opt._loop if structure == opt._structure and not fresh else LoopState(opt._loop.updates)
    return opt._with(leaves, loop, _structure=structure, _optimizer=optimizer)
