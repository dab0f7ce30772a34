"""`save_pretrained`: any family's model in Transformers' files."""

import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from fluxlike.core.errors import CheckpointError, InputError, InputTypeError, public
from fluxlike.core.paths import Form
from fluxlike.core.walk import layers_in
from fluxlike.models.adapters import adapters_in
from fluxlike.models.config import Config
from fluxlike.models.families import (
    check_unedited,
    family_of,
    has_head,
    with_own_classes,
)
from fluxlike.models.hub import GENERATION, Source
from fluxlike.models.language_model import LanguageModel
from fluxlike.models.quantized import QuantizedDense
from fluxlike.models.snapshot import ADAPTER_CONFIG
from fluxlike.models.tables import Table
from fluxlike.models.transformer import unwrapped
from fluxlike.runtime import files, transfer


@public
def save_pretrained(folder: Source, model: Any, *, config: Mapping[str, Any] | None = None) -> None:
    """Write a model as `config.json` and `model.safetensors`, for Transformers' `from_pretrained`.

    The weights keep their type. The tokenizer is not written; its own `save_pretrained` does that.
    A pretrained language model gets its `generation_config.json` back, with any tokens that
    `config` gives. One that another model left in the folder is replaced.

    Args:
        folder: Where to write the files. It is made if need be, and its other files stay.
        model: A `bert`, `vit`, `gpt2`, `llama` or `resnet`. Its weights, its classes, its
            vocabulary and a transformer's depth may have changed; another edit is an error.
        config: More fields for `config.json`, such as `id2label`, `eos_token_id` or a new rate of
            dropout. One that contradicts the model is an error.

    Examples:
        >>> fl.models.save_pretrained("tiny", fl.models.llama(vocab=50, dim=16, depth=1, heads=2))
        >>> fl.models.from_pretrained("tiny").config["model_type"]
        'llama'
    """
    if not isinstance(folder, str | os.PathLike):
        raise InputTypeError("the folder comes first: save_pretrained(folder, model)")
    if (family := family_of(model)) is None:
        raise InputTypeError(
            f"Transformers opens only a bert, vit, gpt2, llama or resnet, not a "
            f"{type(model).__name__}. Pass that part alone, or use fluxlike.save"
        )
    layers = layers_in(model)
    if quantized := [path for path, x in layers.items() if isinstance(x, QuantizedDense)]:
        raise InputError(
            f"{quantized[0]} is quantised, in a form that Transformers does not read. Keep the "
            "model with fluxlike.save, or hand on what lora learned with save_adapter"
        )
    if adapters_in(model):
        raise InputError("the model has adapters; save merge_lora(model), or use save_adapter")
    if ((folder := Path(folder).expanduser()) / ADAPTER_CONFIG).exists():
        raise CheckpointError(
            f"{folder} has a peft adapter ({ADAPTER_CONFIG}), which Transformers would apply to "
            "this model. Save to another folder"
        )
    model, given = unwrapped(model), _as_in_a_file(config)
    arrays, form = transfer.concrete(model, "save", error=CheckpointError)
    own = with_own_classes(family.describe(model), arrays, form)
    own = (own.without("num_labels") if given.get("id2label") else own).updated(**given)
    settled = family.settled(own)
    _check_obeyed(given, settled)
    check_unedited(family, settled, arrays, form)
    dtype = functools.reduce(jnp.promote_types, [array.dtype for array in arrays])
    tensors = _tensors(family.table(own), arrays, form, dtype, has_head(model))
    documents = {"config.json": _fields(own, given, dtype)}
    if isinstance(model, LanguageModel) and (
        own.get("_generation") or (folder / GENERATION).exists()
    ):
        documents[GENERATION] = _generation(own, given)
    write_folder(folder, "model.safetensors", tensors, documents)


def _tensors(
    table: Table, arrays: list[Any], form: Form, dtype: np.dtype, with_head: bool
) -> dict[str, np.ndarray]:
    """The contents of `model.safetensors`."""
    on_host, tensors = dict(zip(form.paths, transfer.fetch(arrays), strict=True)), {}
    for key, place in table.places(arrays, form).items():
        tensor = place.tensor([on_host[path] for path in place.paths])
        tensors[table.in_full(key, with_head)] = np.asarray(tensor, dtype, order="C")
    norms = [key.removesuffix("running_var") for key in tensors if key.endswith(".running_var")]
    return tensors | {f"{norm}num_batches_tracked": np.zeros((), np.int64) for norm in norms}


def _fields(config: Config, given: dict[str, Any], dtype: np.dtype) -> dict[str, Any]:
    """The contents of `config.json`."""
    fields = config.public() | {"dtype": dtype.name, "torch_dtype": dtype.name}
    if config.get("id2label"):
        fields["id2label"] = config.labels()  # numbers, so that 10 is not sorted before 2
    if given.get("id2label"):
        fields["label2id"] = {name: index for index, name in config.labels().items()}
    return fields


def _as_in_a_file(config: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(dict(config or {})))
    except (TypeError, ValueError) as error:
        raise InputTypeError(
            f"config must be a dict that JSON can hold ({error}); convert arrays and NumPy's "
            "numbers with .tolist()"
        ) from None


def _check_obeyed(given: dict[str, Any], settled: Config) -> None:
    """Refuse a field that loses to its other spelling, which only some readers prefer."""
    for name, value in given.items():
        if not isinstance(value, dict) and (own := settled.fields.get(name, value)) != value:
            raise CheckpointError(
                f"config gives {name}={value!r}, where the model has {own!r}; leave {name} out"
            )


def _generation(config: Config, given: dict[str, Any]) -> dict[str, Any]:
    """The model's own `generation_config.json`, which Transformers prefers to `config.json`."""
    tokens = {name: x for name, x in config.fields.items() if name.endswith("_token_id")}
    own = config.get("_generation") or tokens
    return own | {name: x for name, x in given.items() if name in own or name in tokens}


def write_folder(
    folder: Path, weights: str, tensors: dict[str, Any], documents: dict[str, Any]
) -> None:
    """Earlier files are replaced only once all the new ones are whole."""
    with files.drafts(folder) as drafts:
        files.write_tensors(drafts / weights, tensors, {"format": "pt"})
        for name, fields in documents.items():
            (drafts / name).write_text(json.dumps(fields, indent=2, sort_keys=True) + "\n")
        for name in (weights, *documents):
            files.publish(drafts / name, folder / name)
