"""`load_flux`: Flux's weights in a model of ours."""

import os
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from fluxlike import layers
from fluxlike.core.errors import CheckpointError, InputTypeError, public
from fluxlike.core.paths import flatten
from fluxlike.core.tree import join
from fluxlike.core.walk import layers_in
from fluxlike.editing.replace import replace
from fluxlike.interop.feature_order import reordered, reorderings
from fluxlike.interop.flux.files import read
from fluxlike.interop.flux.items import Item, has_arrays
from fluxlike.interop.flux.params import fill_in_order, listed_arrays
from fluxlike.interop.flux.twins import Twins

T = TypeVar("T")

_MOST_PROBLEMS = 50


def _gains(model: Any, found: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """For each `WeightNorm`, the gain that leaves the weight inside it as it is."""
    gains = {}
    for path, layer in layers_in(model).items():
        if isinstance(layer, layers.WeightNorm):
            weight = found.get(join(path, "layer", layer.which))
            if weight is not None:
                others = tuple(axis for axis in range(weight.ndim) if axis != layer.axis)
                squares = np.square(weight, dtype=np.float64).sum(others, keepdims=True)
                gains[join(path, "gain")] = np.sqrt(squares)
    return gains


def _once_each(model: Any, found: dict[str, np.ndarray]) -> tuple[dict[str, Any], list[str]]:
    """One new value for each of the model's arrays, and the ties that the file does not have."""
    firsts: dict[int, str] = {}
    problems = []
    for use in flatten(model)[1].uses:
        if use.path in found:
            first = firsts.setdefault(use.value.index, use.path)
            if first != use.path and not np.array_equal(found[first], found[use.path], True):
                problems.append(f"{use.path}: is tied to {first}, but their weights differ")
    return {path: found[path] for path in firsts.values()}, problems


@public
def load_flux(
    model: T,
    path: str | os.PathLike[str],
    *,
    name: str | None = None,
    flattened: Mapping[str, int] | None = None,
) -> T:
    """A copy of a model with the weights of its twin in Flux.jl, to give the same outputs.

    For images, `model(from_layout(x, "WHCN"))` is then Flux's answer in test mode. Each array is
    converted as its layer needs. Every array on either side must find its partner, and the
    settings that the file shows must be the model's. In a layer of your own, attributes meet the
    struct's fields by name, or in order where a BSON file has no names, and a bare array has its
    axes reversed.

    It needs the `flux` extra, and runs nothing from the file.

    Args:
        model: The fluxlike model to fill, nested as it was in Flux. A setting with a value for
            each spatial axis, such as a kernel's size, has them in the reverse of Flux's order.
        path: A JLD2 file of `Flux.state(model)`, or a BSON.jl file of that or of the model itself.
            Either may hold `Flux.params(model)` instead, whose arrays are taken in order. That
            shows no settings, so only the shapes are checked.
        name: The variable to read from the file. It may go on into one, as in `"state.layers.2"`.
            None takes the only variable that holds arrays.
        flattened: For the path of a layer that reads a flattened image, the image's number of
            channels. It is needed only where a `Chain` does not show that; an error asks for it.

    Returns:
        A new model with the file's weights. Each array keeps the type and the device that it has
        in `model`, which is unchanged.

    Raises:
        CheckpointError: Lists all that is missing, unused or does not fit. Also if the file is
            damaged or of another kind, or has more than 8 GiB, 100,000 values or 64 levels.

    Examples:
        >>> twin = fl.Chain(fl.Conv((5, 5), 1, 6, fl.relu), fl.flatten, fl.Dense(3456, 10))
        >>> model = fl.load_flux(twin, "lenet.jld2")  # doctest: +SKIP
    """
    if not isinstance(path, str | os.PathLike) or not has_arrays(model):
        raise InputTypeError(
            "load_flux takes a fluxlike model with arrays to fill, then the path of a file; got "
            f"{type(model).__name__} and {type(path).__name__}"
        )
    if not isinstance(name, str | None):
        raise InputTypeError(f"name must be the name of a variable in the file, got {name!r:.60}")
    saved = Item(*read(os.fspath(path), name))
    orders, images = reorderings(model, flattened or {}, "Flux")
    twins = Twins(images)
    if layers_in(model) and (in_order := listed_arrays(saved)):
        fill_in_order(twins, model, in_order)
    else:
        twins.visit(Item("", model), saved)
    found = {place: reordered(array, place, orders) for place, array in twins.found.items()}
    changes, untied = _once_each(model, found | _gains(model, found))
    if problems := twins.problems + untied:
        if (more := len(problems) - _MOST_PROBLEMS) > 0:
            problems[_MOST_PROBLEMS:] = [f"and {more} more"]
        lines = "".join(f"\n  {problem}" for problem in problems)
        raise CheckpointError(
            f"{saved.path} in {os.fspath(path)} does not fit the model:{lines}\nBuild the model as "
            "it was in Flux, with the same nesting and names, and spatial axes in reverse order"
        )
    return replace(model, changes)
