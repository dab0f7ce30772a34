"""A model's arrays: listing them, and mapping a function over them."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from fluxlike.core.errors import InputError, ShapeError, public
from fluxlike.core.paths import arrays_by_path, flatten, matching, without_new_ties
from fluxlike.inputs import checks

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
        raise InputError(f"two arrays have the path {twice!r}; rename one of their dict keys")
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
    for other in map(arrays_by_path, others):
        if odd := sorted(other.keys() ^ {use.path for use in form.uses}):
            raise ShapeError(f"fmap needs structures with the same paths; only one has {odd}")
        columns.append([other[path] for path in form.paths])
    return form.build(without_new_ties(map(f, arrays, *columns), form))
