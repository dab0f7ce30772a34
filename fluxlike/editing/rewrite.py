"""The one way to rebuild a model with other parts, and the edits that are made with it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.core import hidden
from fluxlike.core.display import argument_code
from fluxlike.core.errors import InputError
from fluxlike.core.layer import Layer, remake
from fluxlike.core.paths import Form, flatten, unknown_path, without_new_ties
from fluxlike.core.tree import Slot, attribute_of, join, map_items
from fluxlike.core.twins import note_reused
from fluxlike.core.walk import fields, layers_in, walk

T = TypeVar("T")


def rewrite(
    tree: Any,
    edit: Callable[[str, Any], Any],
    *,
    whole: Callable[[str, Any], bool] = lambda path, part: False,
    path: str = "",
) -> Any:
    """A structure with `edit(path, part)` in the place of each part, the innermost first.

    A part for which `whole(path, part)` is true goes to `edit` as it is, without being entered.
    """

    def inner(key: Any, item: Any) -> Any:
        return rewrite(item, edit, whole=whole, path=join(path, key))

    if whole(path, tree):
        return edit(path, tree)
    if isinstance(tree, Layer):
        return edit(path, remake(tree, {key: inner(key, x) for key, x in fields(tree).items()}))
    return edit(path, map_items(inner, tree))


def marked(slotted: Any, marks: Callable[[str, Layer], dict[str, Any]]) -> Any:
    """A structure of slots, with `marks(path, layer)` set on each layer's blueprint."""

    def mark(path: str, part: Any) -> Any:
        changes = isinstance(part, Layer) and marks(path, part)
        return remake(part, fields(part), **changes) if changes else part

    return rewrite(slotted, mark)


def with_arrays(slotted: Any, arrays: Sequence[Any] | Mapping[int, Any]) -> Any:
    """Put arrays back in place of their slots.

    Edits are made on slots because two slots are the same object only if they are tied, which
    is not true of arrays.
    """
    slots, form = flatten(slotted)
    return form.build(arrays[slot.index] for slot in slots)


def append_slots(value: Any, arrays: list[Any], path: str = "") -> Any:
    """A new part as slots, with its arrays added to the end of `arrays`."""
    hidden.refuse_captured_layer(path, value)
    new, form = flatten(value)
    start = len(arrays)
    arrays += [jnp.array(x) if isinstance(x, np.ndarray) else x for x in new]
    return form.build(map(Slot, range(start, len(arrays))))


def with_marks(arrays: Sequence[Any], form: Form, marks: Callable[[str, Layer], dict]) -> Any:
    """The model, with `marks(path, layer)` set on each layer's blueprint."""
    return with_arrays(marked(form.slots(), marks), arrays)


def uses_of_parts(form: Form) -> dict[str, list[str]]:
    """For the path of each layer or array, the paths of all its uses."""
    groups: dict[tuple, list[str]] = {}
    for use in form.places:
        slots = [inner.value.index for inner in walk(use.value) if isinstance(inner.value, Slot)]
        key = jax.tree.structure(use.value), tuple(slots) or use.path
        groups.setdefault(key, []).append(use.path)
    return {path: paths for paths in groups.values() for path in paths}


def swapped(arrays: list[Any], form: Form, parts: dict[str, Any]) -> Any:
    """The model with new parts, given as slots, at every use of what is at their paths."""
    uses = uses_of_parts(form) if parts else {}
    swaps = {use: part for path, part in parts.items() for use in uses.get(path, [path])} | parts

    unused = dict(swaps)

    def swap(path: str, part: Any) -> Any:
        if path in swaps:
            return unused.pop(path, swaps[path])
        names = fields(part) if isinstance(part, Layer) else ()
        shown = {k: argument_code(swaps[join(path, k)]) for k in names if join(path, k) in swaps}
        return (
            remake(part, fields(part), arguments=part._blueprint.arguments | shown)
            if shown
            else part
        )

    edited = rewrite(form.slots(), swap, whole=lambda path, _: path in swaps or not swaps)
    for path in unused:
        if any(path.startswith(f"{other}.") for other in parts):
            raise InputError(
                f"{path} lies inside another replaced part; replace it in a second call"
            )
        raise unknown_path(path, [use.path for use in form.places])
    flatten(edited)[1].places  # noqa: B018 (checks the ties)
    return with_arrays(edited, without_new_ties(arrays, form))


def sliced(layer: T, attribute: str, index: slice) -> T:
    """A container with only some of the members in one attribute, a tuple or a dict."""
    arrays, form = flatten(layer)
    whole = form.slots()
    members, frozen = fields(whole)[attribute], whole._blueprint.frozen
    if isinstance(members, dict):
        kept: Any = dict(list(members.items())[index])
    else:
        kept = members[index]
        # Arrays inside a partial are the container's own, and their paths are renumbered.
        frozen = {path for path in frozen if attribute_of(path) != attribute} | {
            f"{attribute}.{new}.{path.removeprefix(f'{attribute}.{old}.')}"
            for new, old in enumerate(range(len(members))[index])
            for path in frozen
            if path.startswith(f"{attribute}.{old}.")
        }
    part = remake(whole, fields(whole) | {attribute: kept}, frozen=frozenset(frozen))
    part = with_arrays(part, arrays)
    note_reused(layers_in(part).values())
    return part
