"""Changed copies of a model: new arrays or parts, frozen flags, modes and types."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.core import hidden
from fluxlike.core.arrays import is_inexact, is_key, is_traced
from fluxlike.core.convert import host_or_jax, with_data_as_arrays
from fluxlike.core.display import recorded
from fluxlike.core.errors import ShapeError, public
from fluxlike.core.layer import Layer, remake
from fluxlike.core.paths import Form, apart, flatten, matches, unknown_path
from fluxlike.core.tree import Slot, is_array, join, map_items, split
from fluxlike.core.walk import fields, walk

T = TypeVar("T")


def rewrite(
    node: Any,
    marks: Callable[[str, Layer], dict[str, Any]],
    swaps: dict[str, Any],
    path: str = "",
) -> Any:
    """Rebuild a structure of slots, giving each layer new `marks` and using up the `swaps`."""
    if path in swaps:
        return swaps.pop(path)
    if isinstance(node, Layer):
        changes = marks(path, node)
        inner = {k: rewrite(x, marks, swaps, join(path, k)) for k, x in fields(node).items()}
        return remake(node, inner, **changes)
    return map_items(lambda key, item: rewrite(item, marks, swaps, join(path, key)), node)


def with_arrays(slotted: Any, arrays: Sequence[Any] | Mapping[int, Any]) -> Any:
    """Put arrays back in place of their slots.

    Edits are made on slots because two slots are the same object only if they are tied, which
    is not true of arrays.
    """
    slots, form = flatten(slotted)
    return form.build(arrays[slot.index] for slot in slots)


def append_slots(value: Any, arrays: list[Any]) -> Any:
    """A new part as slots, with its arrays added to the end of `arrays`."""
    new, form = flatten(value)
    start = len(arrays)
    arrays += [jnp.array(x) if isinstance(x, np.ndarray) else x for x in new]
    return form.build(map(Slot, range(start, len(arrays))))


def remark(arrays: Sequence[Any], form: Form, marks: Callable[[str, Layer], dict]) -> Any:
    """The model, with `marks(path, layer)` set on each layer's blueprint."""
    return with_arrays(rewrite(form.slots(), marks, {}), arrays)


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


def _slots_in(value: Any) -> list[int]:
    return [use.value.index for use in walk(value) if isinstance(use.value, Slot)]


@public
def replace(model: T, changes: Mapping[str, Any]) -> T:
    """A copy of a model with other values at some paths.

    A new array must have the old one's shape, and takes its type and device. A path may also
    name a whole layer, a function or a setting. Every use of a tied array or layer changes.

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
    swaps: dict[str, Any] = {}
    setters: dict[int, str] = {}
    for path, value in changes.items():
        old = places.get(path)
        if isinstance(old, Slot) and value is not None:
            if changes[setters.setdefault(old.index, path)] is not value:
                raise ValueError(f"{setters[old.index]} and {path} are one array; give one value")
            arrays[old.index] = _fitted(path, value, arrays[old.index])
            continue
        if problem := hidden.captured_layer(split({path: value})[0]):
            raise TypeError(problem)
        swaps[path] = slotted = append_slots(with_data_as_arrays(value), arrays)
        if held := _slots_in(old):
            twins = [p for p, x in places.items() if type(x) is type(old) and _slots_in(x) == held]
            # A wrapper holds the same arrays as what it wraps, but is not another use of it.
            others = [p for p in twins if not (matches(p, path) or matches(path, p) or not p)]
            swaps |= dict.fromkeys(others, slotted)

    def marks(path: str, layer: Layer) -> dict[str, Any]:
        plan = layer._blueprint
        shown = {k: recorded(swaps[join(path, k)]) for k in fields(layer) if join(path, k) in swaps}
        return {"arguments": plan.arguments | shown}

    edited = rewrite(form.slots(), marks, swaps) if swaps else form.slots()
    for path in swaps:
        if any(path.startswith(f"{other}.") for other in changes):
            raise ValueError(
                f"{path} lies inside another replaced part; replace it in a second call"
            )
        raise unknown_path(path, places)
    flatten(edited)[1].places  # noqa: B018 (checks the ties)
    return with_arrays(edited, apart(arrays, form))


def _covered(form: Form, globs: Sequence[str]) -> set[str]:
    """The paths of the layers and arrays that globs reach; with no globs, all of them."""
    paths = [use.path for use in form.places]
    for glob in globs:
        if not isinstance(glob, str):
            raise TypeError(f"expected paths or globs such as 'layers.0', got {glob!r:.60}")
        if not any(matches(glob, path) for path in paths):
            raise unknown_path(glob, paths)
    return {path for path in paths if not globs or any(matches(glob, path) for glob in globs)}


def _set_frozen(model: T, globs: Sequence[str], frozen: bool) -> T:
    arrays, form = flatten(model)
    covered = _covered(form, globs)
    hit = {use.value.index for use in form.uses if use.path in covered}
    for use in form.uses:
        if use.value.index in hit:
            covered.add(use.path)
            if use.owner is None and frozen:
                raise ValueError(
                    f"{use.path or 'the array'} is outside any layer, and only a layer can "
                    "remember that an array is frozen; put it in a Layer"
                )

    def marks(path: str, layer: Layer) -> dict[str, Any]:
        own = ["", *(name for name, part in split(fields(layer))[1] if is_array(part))]
        reached = {name for name in own if join(path, name) in covered}
        old = layer._blueprint.frozen
        return {"frozen": old | reached if frozen else old - reached}

    return remark(arrays, form, marks)


@public
def freeze(model: T, *globs: str) -> T:
    """A copy in which the arrays under `globs`, or all of them, are not trained.

    A glob matches whole segments of a path and everything beneath them. `*` stands for one
    segment and `**` for any number. A frozen `BatchNorm` uses and keeps its running statistics.

    Examples:
        >>> model = fl.freeze(fl.Chain(fl.Dense(3, 4), fl.Dense(4, 2)), "layers.0", "**.bias")
        >>> [p.shape for p in fl.params(model)]
        [(4, 2)]
    """
    return _set_frozen(model, globs, True)


@public
def thaw(model: T, *globs: str) -> T:
    """Undo `freeze` for the arrays under `globs`, or for all of them.

    Examples:
        >>> len(fl.params(fl.thaw(fl.freeze(fl.Dense(3, 4)), "bias")))
        1
    """
    return _set_frozen(model, globs, False)


@public
def testmode(model: T, *globs: str, on: bool = True) -> T:
    """A copy whose layers under `globs`, or all of them, stay in test mode during training.

    Their parameters are still trained. `on=False` undoes it.

    Examples:
        >>> y, _ = fl.in_training(lambda m: m(jnp.ones(3)))(fl.testmode(fl.Dropout(0.5)))
        >>> y.tolist()
        [1.0, 1.0, 1.0]
    """
    arrays, form = flatten(model)
    layers = [use.path for use in form.places if isinstance(use.value, Layer)]
    covered = _covered(form, globs)
    for glob in globs:
        if not any(matches(glob, path) for path in layers):
            raise unknown_path(glob, layers)
    return remark(arrays, form, lambda path, _: {"testmode": on} if path in covered else {})


testmode.__test__ = False  # type: ignore[attr-defined]  # pytest collects imported test* names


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
    """Cast to float16. Integers stay; so do the arrays of Batch-, Instance- and GroupNorm.

    Examples:
        >>> fl.f16(fl.Dense(2, 2)).weight.dtype
        dtype('float16')
    """
    return _cast(model, jnp.float16)


def bf16(model: T) -> T:
    """Cast to bfloat16. Integers stay; so do the arrays of Batch-, Instance- and GroupNorm.

    Examples:
        >>> fl.bf16(fl.BatchNorm(2)).weight.dtype
        dtype('float32')
    """
    return _cast(model, jnp.bfloat16)


def f32(model: T) -> T:
    """Cast the floating-point arrays of any structure to float32.

    Examples:
        >>> fl.f32(np.ones(2)).dtype
        dtype('float32')
    """
    return _cast(model, jnp.float32)


@public
def f64(model: T) -> T:
    """Cast the floating-point arrays of any structure to float64, in JAX's 64-bit mode.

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
