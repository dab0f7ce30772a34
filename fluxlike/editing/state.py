"""A model's arrays: listing them, and mapping a function over them."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from fluxlike.core.errors import InputError, InputTypeError, ShapeError, public
from fluxlike.core.layer import remake
from fluxlike.core.paths import Form, flatten, without_new_ties
from fluxlike.core.tree import Slot, is_onehot, join
from fluxlike.core.walk import fields
from fluxlike.editing.rewrite import rewrite, with_arrays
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
    return [arrays[index] for index in form.trainable(arrays, globs or None)]


@public
def state(model: Any, *, trainable: bool = False) -> dict[str, jax.Array]:
    """Every array of a model by its path, like PyTorch's `state_dict`.

    Args:
        model: A layer, or any structure of layers and arrays.
        trainable: Whether to give only what training can change: parameters, such as `lora`'s
            adapters, and buffers, such as running statistics, that are not frozen.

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
        return {form.paths[i]: arrays[i] for i in sorted([*form.trainable(arrays), *form.buffers])}
    return found


def _with_whole_onehots(tree: Any, *, tie: bool = True) -> tuple[list[Any], Form]:
    """`flatten`, with each one-hot array in the place of its indices."""
    arrays, form = flatten(tree, tie=tie)
    if not any(use.path.endswith("indices") for use in form.uses):
        return arrays, form
    made: dict[tuple[int, int], Slot] = {}

    def whole(_: str, part: Any) -> Any:
        if not is_onehot(part):
            return part
        if (key := (part.indices.index, part.count)) not in made:
            made[key] = Slot(len(arrays))
            arrays.append(part._of(arrays[part.indices.index]))
        return made[key]

    slots, form = flatten(rewrite(form.slots(), whole), tie=tie)
    return [arrays[slot.index] for slot in slots], form


def _new_counts(form: Form, old: list[Any], new: list[Any]) -> dict[str, int]:
    """By its path, the number of members of each `Stack` or `Ensemble` that now has another."""
    stacks = {use.path: use.value for use in form.places if hasattr(use.value, "_with_members")}
    counts = {}
    for path, stack in stacks.items():
        axis = sum(f"{path}.".startswith(join(outer, "layers.")) for outer in stacks)
        own = [use.value.index for use in form.uses if use.path.startswith(join(path, "layers."))]
        if own and all(getattr(new[i], "ndim", None) == old[i].ndim for i in own):
            size, *others = {new[i].shape[axis] for i in own}
            if not others and size != stack.count == old[own[0]].shape[axis]:
                counts[path] = size
    return counts


def _rebuilt(form: Form, old: list[Any], new: list[Any]) -> Any:
    """The structure around new arrays, with the static sizes that those imply."""
    for use in form.uses:
        was, now = old[use.value.index], new[use.value.index]
        if use.owner is not None and is_onehot(was) and not is_onehot(now):
            raise InputTypeError(
                f"{use.path} is a layer's one-hot array, and f would make it a parameter. Give it "
                "back as it is, or let the layer keep its dense() as a buffer"
            )
    counts = _new_counts(form, old, new)
    arrays = without_new_ties([x.indices if is_onehot(x) else x for x in new], form)
    if not counts and not any(map(is_onehot, new)):
        return form.build(arrays)

    def edit(path: str, part: Any) -> Any:
        if path in counts:
            return remake(part, fields(part) | {"count": counts[path]})
        is_hot = isinstance(part, Slot) and is_onehot(new[part.index])
        return new[part.index]._of(part) if is_hot else part

    return with_arrays(rewrite(form.slots(), edit), arrays)


@public
def fmap(f: Callable[..., Any], model: T, *others: Any) -> T:
    """Apply `f` once to each array of any structure, buffers and frozen arrays too.

    Args:
        f: Takes an array of `model`, then the array at the same path in each of `others`, and gives
            the new array. It gets a one-hot array as it is, and a `Stack`'s arrays with all the
            members along their first axis.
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
    arrays, form = _with_whole_onehots(model)
    columns = []
    for other in others:
        values, other_form = _with_whole_onehots(other, tie=False)
        found = {use.path: values[use.value.index] for use in other_form.uses}
        if odd := sorted(found.keys() ^ {use.path for use in form.uses}):
            raise ShapeError(f"fmap needs structures with the same paths; only one has {odd}")
        columns.append([found[path] for path in form.paths])
    return _rebuilt(form, arrays, [*map(f, arrays, *columns)])
