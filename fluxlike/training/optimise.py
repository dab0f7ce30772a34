"""A model as optax sees it, and one step of an optimiser on that."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import optax
from optax.contrib import HutchinsonState, SAMState

from fluxlike.core.display import header
from fluxlike.core.errors import InputError, InputTypeError, public, warn
from fluxlike.core.paths import Form, flatten, matches, matching
from fluxlike.core.tree import Slot, Tied, is_layer, statics
from fluxlike.training.optimiser_state import holds

_GAPS = (Tied, optax.MaskedNode)


def trained(arrays: Sequence[Any], form: Form, only: Sequence[str] | None) -> list[int]:
    """The indices of the trainable arrays, or of those in the part that some globs cover."""
    indices = form.trainable(arrays, only)
    if only is not None and len(form.uses) > len(arrays):
        inside = matching(form.counted(only), [use.path for use in form.uses])
        named = {use.value.index: use.path for use in form.uses if use.path in inside}
        for use in form.uses:
            if use.value.index in indices and use.path not in inside:
                raise InputError(
                    f"only={list(only)} trains {named[use.value.index]}, and so {use.path} too, "
                    "which is the same array. If they are meant to share it, name both. For a "
                    "separate network, such as a target, use copy.deepcopy"
                )
    return indices


class ParameterView(NamedTuple):
    """A model as the optimiser sees it: with None at the leaves that are not trained."""

    treedef: Any
    indices: tuple[int, ...]  # of the view's leaves among the model's arrays

    @classmethod
    def of(
        cls, arrays: Sequence[Any], form: Form, only: Sequence[str] | None = None
    ) -> "ParameterView":
        for path, value in statics(form.outside.skeleton):
            if isinstance(value, float):
                warn(f"{path} is a Python number, so it is not trained; an array would be")
        slots = {index: Slot(index) for index in trained(arrays, form, only)}
        if not slots:
            what = "the model" if only is None else f"only={list(only)}"
            raise InputError(
                f"{what} has nothing to train: its arrays are frozen, buffers or integers"
            )
        treedef: Any
        leaves, treedef = jax.tree.flatten(form.build(map(slots.get, range(len(arrays)))))
        if {leaf.index if isinstance(leaf, Slot) else None for leaf in leaves} == slots.keys():
            # An array that is tied outside any layer is there at its first use only.
            leaves, treedef = jax.tree.flatten(
                treedef.unflatten(slots.pop(x.index, None) for x in leaves)
            )
        else:  # JAX itself cannot walk this structure
            leaves, treedef = jax.tree.flatten({form.paths[i]: slot for i, slot in slots.items()})
        return cls(treedef, tuple(slot.index for slot in leaves))

    def pick(self, arrays: Sequence[Any]) -> list[Any]:
        return [arrays[index] for index in self.indices]


def checked_optimizer(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        found = header(optimizer)
        if is_layer(optimizer):
            found = f"the model {found}. Check the order of the arguments"
        elif inspect.isfunction(optimizer):
            found = f"the function {found}. Call it to make one"
        raise InputTypeError(f"expected an optax optimiser, such as optax.adam(1e-3); got {found}")
    parameters = inspect.signature(optimizer.update).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if takes_any:
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)

    def update(updates: Any, state: Any, params: Any = None, **extras: Any) -> Any:
        named = {name: x for name, x in extras.items() if name in parameters}
        return optimizer.update(updates, state, params, **named)

    return optax.GradientTransformationExtraArgs(optimizer.init, update)


def checked_start(optimizer: Any, params: Any) -> Any:
    """`optimizer.init(params)`, unless that would go wrong in a way that optax does not explain."""
    if "lookahead" in getattr(optimizer.init, "__qualname__", "") and not hasattr(params, "slow"):
        raise InputTypeError(
            "lookahead trains a pair of models. Give optax.LookaheadParams(model, "
            "copy.deepcopy(model)) to a step of your own, or for averaged weights use Trainer(ema=)"
        )
    return optimizer.init(params)


def descend(
    optimizer: Any,
    treedef: Any,
    state: Any,
    params: list,
    grads: list,
    extras: dict[str, Any],
    value_fn: Callable[[list], Any] | None = None,
    grad_fn: Callable[[list], list] | None = None,
) -> tuple[Any, list]:
    """The next optimiser state and parameters. The functions take a list like `params`."""
    tree, gradient = treedef.unflatten(params), treedef.unflatten(grads)
    extras = {**extras, "grad": gradient}
    if value_fn is not None:
        name = "obj_fn" if holds(state, HutchinsonState) else "value_fn"  # Sophia's name for it
        extras[name] = lambda view: value_fn(treedef.flatten_up_to(view))
    if holds(state, SAMState):  # it takes no other extra, and a line search refuses this one
        extras = {name: x for name, x in extras.items() if name == "grad_fn"}
        if grad_fn is not None:
            extras["grad_fn"] = lambda view, _: treedef.unflatten(
                grad_fn(treedef.flatten_up_to(view))
            )
    updates, state = optimizer.update(gradient, state, tree, **extras)
    return state, treedef.flatten_up_to(optax.apply_updates(tree, updates))


_REQUIRED: Any = type("Required", (), {"__name__": "..."})()


@public
def by_path(values: Mapping[str, Any], default: Any = _REQUIRED) -> Callable[[Any], Any]:
    """Choose optax's labels and masks by the paths of the parameters.

    Args:
        values: A value for each glob, as in `freeze`. The first glob that matches an array wins,
            and one that matches nothing is an error.
        default: The value of the other arrays. Without it, there must be none.

    Returns:
        A function that takes the parameters, and gives their structure with a value in the place of
            each array. Pass it as an optimiser's `mask=`, or as the labels of `optax.partition`.

    Examples:
        >>> decays = fl.by_path({"**.bias": False}, default=True)
        >>> optimizer = optax.adamw(1e-3, mask=decays)
        >>> jax.tree.leaves(decays(fl.Dense(2, 2)))
        [True, False]
    """
    if not isinstance(values, Mapping):
        raise InputTypeError(f"by_path takes {{glob: value}}, got {values!r:.60}")

    def path_of(keys: tuple) -> str:
        return jax.tree_util.keystr(keys, simple=True, separator=".")

    def labels(params: Any) -> Any:
        # The optimiser sees gaps where arrays are frozen, tied or in another group.
        gaps = jax.tree.leaves_with_path(params, lambda x: x is None or isinstance(x, _GAPS))
        form = flatten(params)[1]
        globs = dict(zip(form.counted(values), values.values(), strict=True))
        matching(list(globs), [path_of(keys) for keys, _ in gaps])
        uses: dict[str, list[str]] = {}
        for use in form.uses:
            uses.setdefault(form.paths[use.value.index], []).append(use.path)

        def value(keys: tuple, _: Any) -> Any:
            paths = uses.get(path_of(keys), [path_of(keys)])
            for glob, chosen in globs.items():
                if any(matches(glob, path) for path in paths):
                    return chosen
            if default is _REQUIRED:
                raise InputError(f"no glob matches {paths[0]}; add one, or pass default=")
            return default

        return jax.tree.map_with_path(value, params)

    return labels
