"""Marking parts of a model: frozen, or kept in test mode."""

from collections.abc import Sequence
from typing import Any, TypeVar

from fluxlike.core.errors import InputError, public
from fluxlike.core.layer import Layer
from fluxlike.core.paths import Form, flatten, matching
from fluxlike.core.tree import is_array, join, split
from fluxlike.core.walk import fields, layers_in
from fluxlike.editing.rewrite import with_marks

T = TypeVar("T")


def _covered(form: Form, globs: Sequence[str]) -> set[str]:
    """The paths of the layers and arrays that globs reach; with no globs, all of them."""
    return set(matching(form.counted(globs) or ["**"], [use.path for use in form.places] or [""]))


def _set_frozen(model: T, globs: Sequence[str], frozen: bool) -> T:
    arrays, form = flatten(model)
    covered = _covered(form, globs)
    hit = {use.value.index for use in form.uses if use.path in covered}
    for use in form.uses:
        if use.value.index in hit:
            covered.add(use.path)
            if use.owner is None and frozen:
                raise InputError(
                    f"{use.path or 'the array'} is outside any layer, and only a layer can "
                    "remember that an array is frozen; put it in a Layer"
                )

    def marks(path: str, layer: Layer) -> dict[str, Any]:
        own = ["", *(name for name, part in split(fields(layer))[1] if is_array(part))]
        reached = {name for name in own if join(path, name) in covered}
        old = layer._blueprint.frozen
        return {"frozen": old | reached if frozen else old - reached}

    return with_marks(arrays, form, marks)


@public
def freeze(model: T, *globs: str) -> T:
    """Keep some or all of a model's arrays from being trained.

    A frozen `BatchNorm` uses and keeps its running statistics.

    Args:
        model: A layer, or any structure of layers.
        *globs: Patterns for the dotted paths that `state` shows. A glob matches whole segments of a
            path and everything beneath them. `*` stands for one segment and `**` for any number.
            One that matches nothing is an error. With none, everything is frozen.

    Returns:
        A copy in which those arrays are frozen, at every use if they are tied.

    Examples:
        >>> model = fl.freeze(fl.Chain(fl.Dense(3, 4), fl.Dense(4, 2)), "layers.0", "**.bias")
        >>> [p.shape for p in fl.params(model)]
        [(4, 2)]
    """
    return _set_frozen(model, globs, True)


@public
def thaw(model: T, *globs: str) -> T:
    """Undo `freeze`.

    Args:
        model: A layer, or any structure of layers.
        *globs: Patterns for the paths to thaw, as in `freeze`. With none, everything is thawed.

    Returns:
        A copy in which those arrays are trained again.

    Examples:
        >>> len(fl.params(fl.thaw(fl.freeze(fl.Dense(3, 4)), "bias")))
        1
    """
    return _set_frozen(model, globs, False)


@public
def testmode(model: T, *globs: str, on: bool = True) -> T:
    """Keep some or all of a model's layers in test mode during training.

    There `Dropout` drops nothing, and `BatchNorm` uses and keeps its running statistics. Their
    parameters are still trained.

    Args:
        model: A layer, or any structure of layers.
        *globs: Patterns for the layers' paths, as in `freeze`. With none, every layer is taken.
        on: False undoes it, so that the layers follow the mode of their pass again.

    Returns:
        A copy with those layers marked.

    Examples:
        >>> y, _ = fl.in_training(lambda m: m(jnp.ones(3)))(fl.testmode(fl.Dropout(0.5)))
        >>> y.tolist()
        [1.0, 1.0, 1.0]
    """
    arrays, form = flatten(model)
    covered = matching(form.counted(globs), layers_in(model)) if globs else layers_in(model)
    return with_marks(arrays, form, lambda path, _: {"testmode": on} if path in covered else {})


testmode.__test__ = False  # type: ignore[attr-defined]  # pytest collects imported test* names
