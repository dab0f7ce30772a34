"""What PyTorch calls the modules and tensors of a model: a family's, or a traced one's."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from fluxlike.core.errors import InputError, InputTypeError
from fluxlike.core.paths import flatten
from fluxlike.core.walk import layers_in
from fluxlike.editing.replace import map_layers
from fluxlike.interop.aten.layer import TorchModule, TorchPart, linear_parts
from fluxlike.layers import Dense, identity
from fluxlike.models.configured import Configured
from fluxlike.models.families import check_unedited, family_of, has_head, with_own_classes
from fluxlike.models.loading import Outline, outline_of
from fluxlike.models.lora import adaptable
from fluxlike.models.quantized import QuantizedDense
from fluxlike.models.tables import Place, Table
from fluxlike.models.transformer import unwrapped

PREFIX = "base_model.model."  # of every key in an adapter's file


@dataclasses.dataclass(frozen=True)
class Names:
    """PyTorch's names for the parts of a model that has no adapters.

    Attributes:
        tensors: By their keys, such as `model.norm.weight`.
        linear: The weights of the modules that can be adapted, by the modules' names. Their shapes
            are `(inputs, outputs)`.
        modules: The names of all modules, at any depth.
        spelled: Gives a file's key as `tensors` has it, or None if it holds nothing for this model.
    """

    tensors: dict[str, Place]
    linear: dict[str, Place]
    modules: set[str]
    spelled: Callable[[str], str | None]


def _wide_outline(model: Any) -> Outline:
    """The model's outline, with a `Dense` in the place of each quantised layer."""
    arrays, form = flatten(model)
    if not any(isinstance(use.owner, QuantizedDense) for use in form.uses):
        return arrays, form
    return outline_of(
        lambda arrays: map_layers(QuantizedDense.dense, form.build(arrays), QuantizedDense), arrays
    )


def tables_of(model: Any) -> Sequence[Table | None]:
    """A family's `module_tables`, if no edit has made them wrong. A traced module needs none."""
    if type(model) is TorchModule:
        return [None]
    if not isinstance(model, Configured) or (family := family_of(model)) is None:
        raise InputTypeError(
            "peft's adapters are for a bert, vit, gpt2, llama or traced module, not a "
            f"{type(model).__name__}. Pass that part alone, or use fluxlike.save and fluxlike.load"
        )
    if unwrapped(model) is not model:
        raise InputError("load the adapter before Remat or Stack wraps the model's blocks")
    arrays, form = _wide_outline(model)
    try:
        config = family.settled(with_own_classes(family.describe(model), arrays, form))
    except (AttributeError, TypeError):
        raise InputError(
            "the model's blocks have been replaced, which peft's files cannot hold. Keep such an "
            "edit with fluxlike.save"
        ) from None
    check_unedited(family, config, arrays, form)
    return family.module_tables(config)


def _traced_places(outline: Outline) -> dict[str, Place]:
    places = {}
    for use in outline[1].uses:
        is_dense = type(use.owner) is Dense and use.owner.activation is identity
        if not (is_dense or isinstance(use.owner, TorchPart)):
            raise InputError(
                f"{use.path} is in a layer that PyTorch's module lacks. Keep the model with "
                "fluxlike.save"
            )
        shape = outline[0][use.value.index].shape
        axes = tuple(range(len(shape)))
        places[use.path] = Place([use.path], [shape], axes[::-1] if is_dense else axes)
    return places


def names_of(model: Any, table: Table | None) -> Names:
    """By a table from `tables_of`, which is None for a traced module."""
    (arrays, form), layers = _wide_outline(model), layers_in(model)
    if table is None:
        tensors, modules = _traced_places((arrays, form)), set(layers)
    else:
        tensors = {
            table.in_full(key, has_head(model)): place
            for key, place in table.places(arrays, form).items()
        }
        modules = {key.rsplit(".", n)[0] for key in tensors for n in range(1, key.count(".") + 1)}

    def spelled(key: str) -> str | None:
        if table is None:
            return key
        return (own := table.spelled(key)) and table.in_full(own, has_head(model))

    paths = adaptable(layers)
    turned = {} if table else linear_parts(model)

    def as_dense(place: Place) -> Place:
        is_turned = turned.get(place.layers[0]) and isinstance(layers[place.layers[0]], TorchPart)
        return place._replace(shapes=[place.shapes[0][::-1]]) if is_turned else place

    linear = {
        key.removesuffix(".weight"): as_dense(place)
        for key, place in tensors.items()
        if key.endswith(".weight") and place.layers[0] in paths
    }
    return Names(tensors, linear, modules, spelled)
