"""A model's values: listing them, and copies with other ones or in other types."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike import checks
from fluxlike.convert import host_or_jax, with_data_as_arrays
from fluxlike.core import hidden
from fluxlike.core.arrays import is_inexact, is_key, is_traced
from fluxlike.core.edit import append_slots
from fluxlike.core.errors import ShapeError, public, warn
from fluxlike.core.layer import Layer, remake
from fluxlike.core.paths import Form, apart, by_path, flatten, matches, matching
from fluxlike.core.tree import Slot, join, map_items, split
from fluxlike.core.walk import check_ties, fields, layers_in, walk
from fluxlike.parts import swapped, uses_of_parts

T = TypeVar("T")


@public
def params(model: Any, *globs: str) -> list[jax.Array]:
    """The trainable arrays of a model: not its buffers, frozen arrays or integers.

    Args:
        model: A layer, or any structure of layers and arrays.
        *globs: Patterns for the paths to take, as in `freeze`. With none, all are taken.

    Returns:
        A list of the arrays, in the order of `state`, with tied ones once.

    Examples:
        >>> [p.shape for p in fl.params(fl.Dense(3, 2))]
        [(3, 2), (2,)]
    """
    arrays, form = flatten(model)
    if not globs:
        return [arrays[index] for index in form.trainable(arrays)]
    paths = set(matching(globs, [use.path for use in form.uses]))
    chosen = {use.value.index for use in form.uses if use.path in paths}
    return [arrays[index] for index in form.trainable(arrays) if index in chosen]


@public
def state(model: Any, *, trainable: bool = False) -> dict[str, jax.Array]:
    """Every array of a model by its path, like PyTorch's `state_dict`.

    Args:
        model: A layer, or any structure of layers and arrays.
        trainable: Whether to give only the arrays that training changes, such as `lora`'s adapters.
            Otherwise buffers and frozen arrays are there too.

    Returns:
        A dict from dotted paths to arrays. A tied array is there once, under its first path.
            `replace` puts them back.

    Examples:
        >>> list(fl.state(fl.Chain(fl.Dense(3, 2), fl.relu)))
        ['layers.0.weight', 'layers.0.bias']
    """
    arrays, form = flatten(model)
    found = dict(zip(form.paths, arrays, strict=True))
    if len(found) < len(arrays):
        twice = next(path for path in found if form.paths.count(path) > 1)
        raise ValueError(f"two arrays have the path {twice!r}; rename one of their dict keys")
    if checks.flag("trainable", trainable):
        return {form.paths[index]: arrays[index] for index in form.trainable(arrays)}
    return found


@public
def fmap(f: Callable[..., Any], model: T, *others: Any) -> T:
    """Apply `f` once to each array of any structure, buffers and frozen arrays too.

    Args:
        f: Takes an array of `model`, then the array at the same path in each of `others`, and gives
            the new array.
        model: A layer, or any structure of layers and arrays.
        *others: Structures with the same paths, such as a gradient or another version of the model.

    Returns:
        A structure like `model`, with the new arrays. Its ties stay, and so does all that is not an
            array.

    Examples:
        >>> a, b = fl.Dense(2, 2, init=fl.ones), fl.Dense(2, 2, init=fl.zeros)
        >>> float(fl.fmap(lambda x, y: (x + y) / 2, a, b).weight[0, 0])
        0.5
    """
    arrays, form = flatten(model)
    columns = []
    for other in map(by_path, others):
        if odd := sorted(other.keys() ^ {use.path for use in form.uses}):
            raise ShapeError(f"fmap needs structures with the same paths; only one has {odd}")
        columns.append([other[path] for path in form.paths])
    return form.build(apart(map(f, arrays, *columns), form))


def _fitted(path: str, value: Any, old: Any) -> jax.Array:
    """A new value for an array, in its type and on its device."""
    array = host_or_jax(value, path)
    if array.shape != old.shape:
        raise ShapeError(
            f"{path} has shape {old.shape}, but its new value has {array.shape}. "
            "To change a size, replace the whole layer"
        )
    if is_inexact(array) and not is_inexact(old):
        raise TypeError(f"{path} holds {old.dtype}, but its new value is {array.dtype}")
    if not is_key(array) and not jnp.iscomplexobj(array):
        array = array.astype(old.dtype)  # a copy if it is NumPy's, which the caller may change
    bound = isinstance(old, jax.Array) and not is_traced(old, array) and old.committed
    return jax.device_put(array, old.sharding) if bound else jnp.asarray(array)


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
        raise TypeError(
            "replace takes {path: value}; to copy from another model, pass state(other)"
        )
    arrays, form = flatten(model)
    places = {use.path: use.value for use in form.places}
    stacks = tuple(join(p, "layers") for p, x in places.items() if hasattr(x, "_with_members"))
    swaps: dict[str, Any] = {}
    setters: dict[int, str] = {}
    _warn_of_thawing(arrays, form, changes)
    for path, value in changes.items():
        old = places.get(path)
        if isinstance(old, Slot) and value is not None:
            if changes[setters.setdefault(old.index, path)] is not value:
                raise ValueError(f"{setters[old.index]} and {path} are one array; give one value")
            arrays[old.index] = _fitted(path, value, arrays[old.index])
        else:
            swaps[path] = append_slots(with_data_as_arrays(value), arrays, path)
            if path.startswith(stacks) and flatten(swaps[path])[0]:
                raise ValueError(f"{path} stands for a layer of each member; use map_layers there")
    return swapped(arrays, form, swaps)


@public
def map_layers(f: Callable[[Any], Any], model: T, *which: type | str) -> T:
    """A copy of a model with `f(layer)` in the place of each layer that matches.

    Inner layers come first, so `f` gets a layer whose children are already replaced. In a `Stack`
    or an `Ensemble`, `f` gets each member's layer.

    Args:
        f: Takes a layer, and gives the new layer or function.
        model: A layer, or any structure of layers.
        *which: Classes, or globs for whole paths. With none, every layer matches.

    Returns:
        The new model. A layer that is used twice is replaced once, and stays shared.

    Examples:
        >>> model = fl.Chain(fl.Dense(3, 4), fl.Dropout(0.5))
        >>> fl.map_layers(lambda _: fl.Dropout(0.1), model, fl.Dropout)[1]
        Dropout(0.1)
    """
    if isinstance(f, Layer) or not callable(f):
        raise TypeError("the function comes first: map_layers(f, model, *which)")
    arrays, form = flatten(model)
    layers, uses = layers_in(model), uses_of_parts(form)
    kinds: Any = tuple(item for item in which if isinstance(item, type)) if which else Layer
    globs: Any = [item for item in which if not isinstance(item, type)]
    found = [path for path, layer in layers.items() if isinstance(layer, kinds)]
    chosen = {uses[path][0] for path in (*found, *matching(globs, layers, beneath=False))}
    made: dict[str, Any] = {}

    def visit(node: Any, path: str) -> Any:
        if not isinstance(node, Layer):
            return map_items(lambda key, item: visit(item, join(path, key)), node)
        if (first := uses[path][0]) in made:
            return made[first]
        if hasattr(node, "_with_members") and any(matches(join(path, "layers"), p) for p in chosen):
            layer = node._with_members([visit_member(x, join(path, "layers")) for x in node])  # type: ignore[attr-defined]
        else:
            layer = remake(node, {k: visit(x, join(path, k)) for k, x in fields(node).items()})
        return made.setdefault(first, _checked(f(layer), path)) if first in chosen else layer

    def visit_member(member: Layer, path: str) -> Any:
        for inner in [inner for inner in made if matches(path, inner)]:
            del made[inner]  # they were the previous member's
        return visit(member, path)

    # Ties are found again by identity, so arrays that are not tied must be different objects.
    seen: dict[int, int] = {}
    distinct = [x if seen.setdefault(id(x), i) == i else x.copy() for i, x in enumerate(arrays)]
    result = visit(form.build(distinct), "")
    check_ties(list(walk(result)))
    return result


def _checked(layer: Any, path: str) -> Any:
    if not callable(layer):
        raise TypeError(f"f must return a layer or a function, got {layer!r:.60} for {path!r}")
    if problem := hidden.captured_layer(split({path: layer})[0]):
        raise TypeError(problem)
    return layer


def cast_arrays(arrays: Sequence[Any], form: Form, dtype: Any) -> list[Any]:
    """The arrays in a floating-point type, as far as their layers allow."""
    half = jnp.dtype(dtype).itemsize < 4
    kept = {
        u.value.index for u in form.uses if half and u.owner is not None and u.owner.full_precision
    }

    def convert(index: int, array: Any) -> Any:
        if not is_inexact(array):
            return array
        if jnp.issubdtype(array.dtype, jnp.complexfloating):
            return array.astype(jnp.promote_types(dtype, jnp.complex64))
        return array.astype(jnp.float32 if index in kept else dtype)

    return [convert(index, array) for index, array in enumerate(arrays)]


def _cast(tree: T, dtype: Any) -> T:
    arrays, form = flatten(with_data_as_arrays(tree, lists=False))
    return form.build(cast_arrays(arrays, form, dtype))


def f16(model: T) -> T:
    """Cast the floating-point arrays of any structure to float16.

    Args:
        model: A model, an array, or any structure of those.

    Returns:
        The same structure with the new arrays. Integers stay as they are, and the arrays of
            `BatchNorm`, `InstanceNorm` and `GroupNorm` are kept in float32.

    Examples:
        >>> fl.f16(fl.Dense(2, 2)).weight.dtype
        dtype('float16')
    """
    return _cast(model, jnp.float16)


def bf16(model: T) -> T:
    """Cast the floating-point arrays of any structure to bfloat16.

    Args:
        model: A model, an array, or any structure of those.

    Returns:
        The same structure with the new arrays. Integers stay as they are, and the arrays of
            `BatchNorm`, `InstanceNorm` and `GroupNorm` are kept in float32.

    Examples:
        >>> fl.bf16(fl.BatchNorm(2)).weight.dtype
        dtype('float32')
    """
    return _cast(model, jnp.bfloat16)


def f32(model: T) -> T:
    """Cast the floating-point arrays of any structure to float32.

    Args:
        model: A model, an array, or any structure of those.

    Returns:
        The same structure with the new arrays. Integers stay as they are, and complex arrays become
            complex64.

    Examples:
        >>> fl.f32(np.ones(2)).dtype
        dtype('float32')
    """
    return _cast(model, jnp.float32)


@public
def f64(model: T) -> T:
    """Cast the floating-point arrays of any structure to float64.

    It needs JAX's 64-bit mode: `jax.config.update("jax_enable_x64", True)`.

    Args:
        model: A model, an array, or any structure of those.

    Returns:
        The same structure with the new arrays. Integers stay as they are, and complex arrays become
            complex128.

    Examples:
        >>> with jax.enable_x64():
        ...     fl.f64(fl.Dense(2, 2)).weight.dtype
        dtype('float64')
    """
    if jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
        raise ValueError(
            "f64 needs JAX's 64-bit mode, without which every array is cut to 32 bits. "
            "Call jax.config.update('jax_enable_x64', True) first"
        )
    return _cast(model, jnp.float64)
