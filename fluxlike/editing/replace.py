"""Copies of a model with other values or layers."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from fluxlike.core import hidden
from fluxlike.core.arrays import is_inexact, is_key, is_traced
from fluxlike.core.errors import InputError, InputTypeError, ShapeError, public, warn
from fluxlike.core.layer import Layer
from fluxlike.core.paths import Form, exact_path, flatten, matches, matching
from fluxlike.core.tree import Slot, join
from fluxlike.core.walk import check_ties, layers_in, walk
from fluxlike.editing.rewrite import append_slots, rewrite, swapped, uses_of_parts
from fluxlike.editing.state import params
from fluxlike.inputs.convert import host_or_jax, with_data_as_arrays

T = TypeVar("T")


def _fitted(path: str, value: Any, old: Any) -> jax.Array:
    """A new value for an array, in its type and on its device."""
    array = host_or_jax(value, path)
    if array.shape != old.shape:
        raise ShapeError(
            f"{path} has shape {old.shape}, but its new value has {array.shape}. "
            "To change a size, replace the whole layer"
        )
    if is_inexact(array) and not is_inexact(old):
        raise InputTypeError(f"{path} holds {old.dtype}, but its new value is {array.dtype}")
    if not is_key(array) and not jnp.iscomplexobj(array):
        array = array.astype(old.dtype)  # a copy if it is NumPy's, which the caller may change
    bound = isinstance(old, jax.Array) and not is_traced(old, array) and old.committed
    return jax.device_put(array, old.sharding) if bound else jnp.asarray(array)


def _by_exact_path(form: Form, changes: Mapping[str, Any]) -> dict[str, Any]:
    given: dict[str, str] = {}
    for path in changes:
        if (other := given.setdefault(exact_path(form, path), path)) != path:
            raise InputError(f"{other} and {path} are one place; give one value")
    return {exact: changes[path] for exact, path in given.items()}


def _warn_of_thawing(arrays: list, form: Form, changes: Mapping[str, Any]) -> None:
    """A frozen layer that is given a trained one of the same model was meant as its copy."""
    if not any(use.frozen for use in form.uses):
        return
    trained = {id(arrays[index]) for index in form.trainable(arrays)}
    for path, value in changes.items():
        new = params(value) if isinstance(value, Layer) else []
        if not any(id(array) in trained for array in new):
            continue
        old = [use for use in form.uses if matches(path, use.path) and not use.buffer]
        if old and all(use.frozen for use in old):
            warn(
                f"{path} was frozen, but its new value is a part of the model that is trained, so "
                "it will be too. For a frozen copy, give freeze(copy.deepcopy(layer)); to share "
                "the layer, thaw that path first"
            )


@public
def replace(model: T, changes: Mapping[str, Any]) -> T:
    """A copy of a model with other values at some paths.

    Args:
        model: A layer, or any structure of layers and arrays.
        changes: A new value for each dotted path, such as `state` gives. A new array must have the
            old one's shape, and takes its type and device. A path may also name a whole layer, a
            function or a setting. A new layer is frozen only if you give it frozen.

    Returns:
        The new model. Every use of a tied array or layer has changed.

    Examples:
        >>> model = fl.Chain(fl.Dense(3, 4), fl.Dense(4, 10))
        >>> fl.replace(model, {"layers.0.bias": [1, 2, 3, 4], "layers.1": fl.Dense(4, 2)})
        Chain(
            Dense(3, 4),  # 16 parameters
            Dense(4, 2),  # 10 parameters
        )                 # 26 parameters
    """
    if not isinstance(changes, Mapping):
        raise InputTypeError(
            "replace takes {path: value}; to copy from another model, pass state(other)"
        )
    arrays, form = flatten(model)
    changes = _by_exact_path(form, changes)
    places = {use.path: use.value for use in form.places}
    stacks = tuple(join(p, "layers") for p, x in places.items() if hasattr(x, "_with_members"))
    swaps: dict[str, Any] = {}
    setters: dict[int, str] = {}
    _warn_of_thawing(arrays, form, changes)
    for path, value in changes.items():
        old = places.get(path)
        if isinstance(old, Slot) and value is not None:
            if changes[setters.setdefault(old.index, path)] is not value:
                raise InputError(f"{setters[old.index]} and {path} are one array; give one value")
            arrays[old.index] = _fitted(path, value, arrays[old.index])
        else:
            swaps[path] = append_slots(with_data_as_arrays(value), arrays, path)
            if path.startswith(stacks) and flatten(swaps[path])[0]:
                raise InputError(f"{path} stands for a layer of each member; use map_layers there")
    return swapped(arrays, form, swaps)


@public
def map_layers(f: Callable[[Any], Any], model: T, *which: type | str) -> T:
    """A copy of a model with `f(layer)` in the place of each layer that matches.

    Inner layers come first, so `f` gets a layer whose children are already replaced. In a `Stack`
    or an `Ensemble`, `f` gets each member's layer.

    Args:
        f: Takes a layer, and gives the new layer or function.
        model: A layer, or any structure of layers.
        *which: Classes, or globs for whole paths. With none, every layer matches. A glob that
            matches nothing is an error, and classes that match nothing give a warning.

    Returns:
        The new model. A layer that is used twice is replaced once, and stays shared.

    Examples:
        >>> model = fl.Chain(fl.Dense(3, 4), fl.Dropout(0.5))
        >>> fl.map_layers(lambda _: fl.Dropout(0.1), model, fl.Dropout)[1]
        Dropout(0.1)
    """
    if isinstance(f, Layer) or not callable(f):
        raise InputTypeError("the function comes first: map_layers(f, model, *which)")
    arrays, form = flatten(model)
    layers, uses = layers_in(model), uses_of_parts(form)
    kinds: Any = tuple(item for item in which if isinstance(item, type)) if which else Layer
    globs = form.counted(item for item in which if not isinstance(item, type))
    found = [path for path, layer in layers.items() if isinstance(layer, kinds)]
    _warn_of_unmatched([item for item in which if isinstance(item, type)], layers, found)
    chosen = {uses[path][0] for path in (*found, *matching(globs, layers, beneath=False))}
    made: dict[str, Any] = {}

    def is_made(path: str, part: Any) -> bool:
        return isinstance(part, Layer) and uses[path][0] in made

    def by_member(path: str, part: Any) -> bool:
        """Whether it is a `Stack` or an `Ensemble` that has a chosen layer in its members."""
        is_stacked = isinstance(part, Layer) and hasattr(part, "_with_members")
        return is_stacked and any(matches(join(path, "layers"), p) for p in chosen)

    def edit(path: str, part: Any) -> Any:
        if not isinstance(part, Layer):
            return part
        if (first := uses[path][0]) in made:
            return made[first]
        if by_member(path, part):
            part = part._with_members([edited(x, join(path, "layers")) for x in part])  # type: ignore[attr-defined]
        return made.setdefault(first, _checked(f(part), path)) if first in chosen else part

    def edited(tree: Any, path: str) -> Any:
        for inner in [inner for inner in made if matches(path, inner)]:
            del made[inner]  # they were the previous member's
        return rewrite(tree, edit, whole=lambda *at: is_made(*at) or by_member(*at), path=path)

    # Ties are found again by identity, so arrays that are not tied must be different objects.
    seen: dict[int, int] = {}
    distinct = [x if seen.setdefault(id(x), i) == i else x.copy() for i, x in enumerate(arrays)]
    result = edited(form.build(distinct), "")
    check_ties(list(walk(result)))
    return result


def _warn_of_unmatched(kinds: list[type], layers: dict[str, Any], found: list[str]) -> None:
    """A model may well lack a class, but perhaps it has an earlier one of that name."""
    classes = {cls for layer in layers.values() for cls in type(layer).__mro__}
    names = {(cls.__module__, cls.__qualname__) for cls in classes}
    missing = [kind for kind in kinds if not any(issubclass(cls, kind) for cls in classes)]
    if stale := [kind for kind in missing if (kind.__module__, kind.__qualname__) in names]:
        warn(
            f"the model's {stale[0].__name__} layers are left as they are: that class was defined "
            "again after they were built. Build the model again, or name their paths"
        )
    elif missing and not found:
        warn(f"the model has no {' or '.join(kind.__name__ for kind in missing)} to replace")


def _checked(layer: Any, path: str) -> Any:
    if not callable(layer):
        raise InputTypeError(f"f must return a layer or a function, got {layer!r:.60} for {path!r}")
    hidden.refuse_captured_layer(path, layer)
    return layer
