"""`load_adapter`: a peft adapter on one of our models."""

import glob
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from fluxlike.core.errors import CheckpointError, InputTypeError, public
from fluxlike.core.layer import Layer
from fluxlike.core.paths import flatten
from fluxlike.core.walk import layers_in
from fluxlike.editing.replace import replace
from fluxlike.editing.rewrite import uses_of_parts
from fluxlike.interop.tensor_files import Tensor
from fluxlike.layers import Dense
from fluxlike.models import linear
from fluxlike.models.config import Config
from fluxlike.models.hub import Repository, Source
from fluxlike.models.language_model import LanguageModel
from fluxlike.models.loading import misfits
from fluxlike.models.lora import adaptable, check_unadapted, frozen_but
from fluxlike.models.peft.config import checked_config, is_saved_whole, is_target, options_for
from fluxlike.models.peft.names import PREFIX, Names, names_of, tables_of
from fluxlike.models.quantized import QuantizedDense
from fluxlike.models.snapshot import ADAPTER_CONFIG
from fluxlike.models.tables import Place

T = TypeVar("T")
_OUTPUT = "lm_head.weight"


def _by_key(names: Names, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    keys = (x.key.removeprefix(PREFIX).replace(".base_layer.", ".") for x in tensors)
    return {key: x for key, x in zip(map(names.spelled, keys), tensors, strict=True) if key}


def _count_known(names: Names, tensors: Sequence[Tensor]) -> int:
    """How many of the tensors are adapters for modules of these names."""
    return sum(key.rpartition(".lora_")[0] in names.linear for key in _by_key(names, tensors))


def _with_output(model: Any, config: Config, names: Names, tensors: dict[str, Tensor]) -> Any:
    """A tied model with an output layer of its own, if the adapter treats the two uses apart.

    If it does not, any `lm_head.weight` in `tensors` moves to the embedding's key.
    """
    key = next(key for key, place in names.tensors.items() if place.paths == ["tokens.weight"])
    output = tensors.get(_OUTPUT)
    is_copied = any(is_saved_whole(config, x.removesuffix(".weight")) for x in (key, _OUTPUT))
    is_apart = is_copied and not config.flag("ensure_weight_tying")
    if output and key in tensors:
        is_apart = not output.equals(tensors[key])
    if is_apart or "lm_head.lora_A.weight" in tensors:
        weight = model.tokens.weight.T
        return replace(model, {"output": Dense(*weight.shape, bias=False, init=weight)})
    if output:
        tensors[key] = tensors.pop(_OUTPUT)
    return model


def _wanted(config: Config, names: Names, tensors: dict) -> tuple[dict, dict]:
    """The options of each module that is to be adapted, and the shapes of the file's tensors."""
    options = {}
    shapes = {key: names.tensors[key].tensor_shape for key in tensors if key in names.tensors}
    for module, place in names.linear.items():
        has_tensors = f"{module}.lora_A.weight" in tensors
        if has_tensors if (is_named := is_target(config, module)) is None else is_named:
            options[module] = options_for(config, module)
            inputs, outputs = place.joined_shape
            shapes[f"{module}.lora_A.weight"] = options[module]["rank"], inputs
            shapes[f"{module}.lora_B.weight"] = outputs, options[module]["rank"]
    return options, shapes


def _trained(model: Any, config: Config, places: dict[str, Place], tensors: dict) -> Any:
    """The model with the tensors that were trained in full, and frozen but for those."""
    values = {
        path: part
        for key, place in places.items()
        for path, part in zip(
            place.paths, place.split(tensors[key].read().transpose(place.axes)), strict=True
        )
    }
    layers = layers_in(model)
    wide = {
        path: layer.dense()
        for path, layer in layers.items()
        if isinstance(layer, QuantizedDense) and f"{path}.weight" in values
    }
    model = replace(model, wide) if wide else model
    uses = uses_of_parts(flatten(model)[1])
    for path, value in values.items():
        if not all(x in values and np.array_equal(value, values[x]) for x in uses[path]):
            raise CheckpointError(
                f"{config.source} changes {path} apart from the weights that are tied to it. Merge "
                "it in peft with merge_and_unload(), and trace the result"
            )
    firsts = {uses[path][0]: value for path, value in values.items()}
    others = [use.path for use in flatten(model)[1].uses if use.path not in values]
    owners = {path.rpartition(".")[0] for path in values}
    whole = [x for x in owners if x and not any(path.startswith(f"{x}.") for path in others)]
    return frozen_but(replace(model, firsts), [*map(glob.escape, [*firsts, *whole])])


def with_adapter(model: Any, config: Config, file: Sequence[Tensor]) -> Any:
    """The model with the adapter that a `checked_config` and the tensors of its file describe."""
    check_unadapted(model)
    choices = [(table, names_of(model, table)) for table in tables_of(model)]
    table, names = max(choices, key=lambda choice: _count_known(choice[1], file))
    tensors = _by_key(names, file)
    if isinstance(model, LanguageModel) and model.output is None:
        model = _with_output(model, config, names, tensors)
        names = names if model.output is None else names_of(model, table)
    options, shapes = _wanted(config, names, tensors)
    if (lines := misfits(shapes, tensors)) or not options:
        base = config.get("base_model_name_or_path") or "a model that it does not name"
        raise CheckpointError(
            f"{config.source} does not fit this model:{lines or ' it adapts none of its layers'}\n"
            f"It was made for {base}. A classifier needs its classes=, and only linear layers can "
            "have adapters"
        )
    if table is None and (tied := linear.tied(model, [*options])):
        raise CheckpointError(f"{config.source} adapts {tied[0]}, whose weight is tied")
    places = {key: place for key, place in names.tensors.items() if key in tensors}
    model = _trained(model, config, places, tensors)
    layers, adapters = layers_in(model), {}
    classes = adaptable(layers)
    for module, own in options.items():
        down, up = (tensors[f"{module}.lora_{x}.weight"].read().T for x in "AB")
        place = names.linear[module]
        for path, part in zip(place.layers, place.split(up), strict=True):
            adapters[path] = classes[path](layers[path], init=(down, part), **own)
    return replace(model, adapters)


@public
def load_adapter(model: T, name_or_folder: Source, *, revision: str | None = None) -> T:
    """A copy of a model with a LoRA adapter that peft or `save_adapter` wrote.

    The adapter's config gives the layers, their rank, alpha and dropout, and what was trained in
    full, such as a classifier. A field that cannot be obeyed is an error, as is a tensor that is
    missing, spare or of another shape.

    Args:
        model: A `bert`, `vit`, `gpt2` or `llama`, which may be quantised, or a traced module.
        name_or_folder: A name on the Hub, or a folder, that has `adapter_config.json` and
            `adapter_model.safetensors`.
        revision: A branch, a tag or a commit on the Hub. None takes the main branch.

    Returns:
        A model as `lora` gives: frozen but for the adapter, and ready to train or to merge.

    Examples:
        >>> model = fl.models.llama(vocab=50, dim=16, depth=1, heads=2)
        >>> fl.models.save_adapter("adapter", fl.lora(model, "**.q_proj", rank=2, alpha=6))
        >>> fl.models.load_adapter(model, "adapter").blocks[0].attention.q_proj.scale
        3.0
    """
    if not isinstance(model, Layer):
        raise InputTypeError("the model comes first: load_adapter(model, name_or_folder)")
    repository = Repository(name_or_folder, revision)
    if (config := repository.adapter()) is None:
        raise CheckpointError(
            f"{repository} has no {ADAPTER_CONFIG}; for a whole model, use from_pretrained"
        )
    return with_adapter(model, checked_config(config), repository.adapter_tensors())
