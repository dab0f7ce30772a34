"""Any family's model from Transformers' files, and back to them."""

import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from fluxlike.checkpoint.compare import outline
from fluxlike.checkpoint.structure import encode
from fluxlike.core.errors import CheckpointError, InputError, InputTypeError, public
from fluxlike.core.paths import Form, flatten
from fluxlike.core.tree import join
from fluxlike.core.walk import layers_in
from fluxlike.editing.casts import cast_arrays
from fluxlike.models.bert_family import BertFamily
from fluxlike.models.config import Config
from fluxlike.models.gpt_family import GPT2Family
from fluxlike.models.hub import ADAPTER, GENERATION, Repository, Source
from fluxlike.models.llama_family import LlamaFamily
from fluxlike.models.lora import LoRA
from fluxlike.models.resnet_family import depth_of, pretrained_resnet
from fluxlike.models.transformer import LanguageModel, unwrapped
from fluxlike.models.vit_family import ViTFamily
from fluxlike.runtime import files, transfer

_FAMILIES = BertFamily(), GPT2Family(), LlamaFamily(), ViTFamily()
# Settings that do not change the outputs in test mode, since they are dropout's.
_FREE = "dropout", "p", "axis"


@public
def from_pretrained(
    name_or_folder: Source,
    *,
    classes: int | None = None,
    dtype: Any = None,
    revision: str | None = None,
) -> Any:
    """The model in a Hugging Face repository: a `bert`, `vit`, `gpt2`, `llama` or `resnet`.

    Its config picks the family. A field that cannot be obeyed, a missing or spare tensor and a
    damaged file are errors. Nothing in the repository is run or unpickled.

    Args:
        name_or_folder: A name on the Hub, which needs the `hub` extra, or a folder that has
            `config.json` and `model.safetensors` or its shards.
        classes: Makes a classifier with this many outputs. Its last layer is new, unless the
            pretrained one has as many. None leaves the model with the head it has, if any.
            A `gpt2` or a `llama` takes no classes.
        dtype: The type of the weights, such as `jnp.bfloat16`; by default float32.
        revision: A branch, a tag or a commit on the Hub. None takes the main branch.

    Returns:
        The model with its weights, to be called as its family's function describes.

    Examples:
        >>> fl.models.save_pretrained("tiny", fl.models.bert(vocab=50, dim=16, depth=1, heads=2))
        >>> fl.models.from_pretrained("tiny", classes=3)([[1, 2]]).shape
        (1, 3)
    """
    if isinstance(dtype, str) and dtype == "auto":
        raise InputError("dtype must be a type, such as jnp.bfloat16; the file's own is not taken")
    dtype = jnp.dtype(jnp.float32 if dtype is None else dtype)
    if dtype not in map(jax.dtypes.canonicalize_dtype, ("float16", jnp.bfloat16, "float32", float)):
        raise InputError(
            f"dtype must be float32, bfloat16, float16, or in 64-bit mode float64; got {dtype}"
        )
    repository = Repository(name_or_folder, revision)
    config = repository.config()
    if config.get("model_type") is None and config.get("architecture") is None:  # timm's field
        config = config.updated(model_type=_unstated_type(repository, config))
    for family in _FAMILIES:
        if config.get("model_type") in family.types:
            return family.load(repository, family.settled(config), dtype, classes=classes)
    if (depth := depth_of(config)) is None:
        known = ", ".join(kind for family in _FAMILIES for kind in family.types)
        raise config.refusal(
            "architecture" if "architecture" in config.fields else "model_type",
            f"fluxlike has only {known} and plain ResNets. Write the model yourself, and fill it "
            "with load_torch",
        )
    arrays, form = flatten(pretrained_resnet(repository, config, depth, classes))
    return form.build(cast_arrays(arrays, form, dtype))


def _unstated_type(repository: Repository, config: Config) -> str:
    """The `model_type` of a config from before that field, if its class or its tensors say it."""
    for family in _FAMILIES:
        if kind := family.type_of(config):
            return kind
    if config.get("type_vocab_size") and any(
        tensor.key.startswith("bert.") for tensor in repository.tensors()
    ):
        return "bert"
    raise CheckpointError(
        f"the config of {repository} has no model_type, which names its family. Name it yourself, "
        f"as in fluxlike.models.bert(pretrained={str(repository)!r}), or with vit, gpt2 or llama"
    )


@public
def save_pretrained(folder: Source, model: Any, *, config: Mapping[str, Any] | None = None) -> None:
    """Write a model as `config.json` and `model.safetensors`, for Transformers' `from_pretrained`.

    The weights keep their type. The tokenizer is not written; its own `save_pretrained` does that.
    A pretrained language model gets its `generation_config.json` back, with any tokens that
    `config` gives. One that another model left in the folder is replaced.

    Args:
        folder: Where to write the files. It is made if need be, and its other files stay.
        model: A `bert`, `vit`, `gpt2` or `llama`. Its weights, its classes, its vocabulary and its
            depth may have changed; another edit is an error.
        config: More fields for `config.json`, such as `id2label`, `eos_token_id` or a new rate of
            dropout. One that contradicts the model is an error.

    Examples:
        >>> fl.models.save_pretrained("tiny", fl.models.llama(vocab=50, dim=16, depth=1, heads=2))
        >>> fl.models.from_pretrained("tiny").config["model_type"]
        'llama'
    """
    if not isinstance(folder, str | os.PathLike):
        raise InputTypeError("the folder comes first: save_pretrained(folder, model)")
    if (family := next((x for x in _FAMILIES if type(model) is x.model), None)) is None:
        raise InputTypeError(
            f"Transformers opens only a bert, vit, gpt2 or llama, not a {type(model).__name__}. "
            "Pass that part alone, or use fluxlike.save"
        )
    if any(isinstance(layer, LoRA) for layer in layers_in(model).values()):
        raise InputError("the model has adapters; save merge_lora(model)")
    if ((folder := Path(folder).expanduser()) / ADAPTER).exists():
        raise CheckpointError(
            f"{folder} has a peft adapter ({ADAPTER}), which Transformers would apply to this "
            "model. Save to another folder"
        )
    model, given = unwrapped(model), _as_in_a_file(config)
    arrays, form = transfer.concrete(model, "save", error=CheckpointError)
    own = _with_own_classes(family.describe(model), arrays, form)
    own = (own.without("num_labels") if given.get("id2label") else own).updated(**given)
    settled = family.settled(own)
    _check_obeyed(given, settled)
    shapes, expected = family.outline(settled)
    _check_same(_outline(arrays, form), _outline(shapes, expected))
    dtype = functools.reduce(jnp.promote_types, [array.dtype for array in arrays])
    table, on_host = family.table(own), transfer.fetch(arrays)
    has_head = isinstance(model, LanguageModel) or model.head is not None
    tensors = {
        join(table.prefix if has_head and not table.is_head(key) else "", key): entry.tensor(
            on_host, dtype
        )
        for key, entry in table.entries(arrays, form).items()
    }
    fields = own.public() | {"dtype": dtype.name, "torch_dtype": dtype.name}
    if own.get("id2label"):
        fields["id2label"] = own.labels()  # numbers, so that 10 is not sorted before 2
    if given.get("id2label"):
        fields["label2id"] = {name: index for index, name in own.labels().items()}
    documents = {"config.json": fields}
    if isinstance(model, LanguageModel) and (
        own.get("_generation") or (folder / GENERATION).exists()
    ):
        documents[GENERATION] = _generation(own, given)
    _write(folder, tensors, documents)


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


def _with_own_classes(config: Config, arrays: list[Any], form: Form) -> Config:
    weight = dict(zip(form.paths, arrays, strict=True)).get("head.layers.classifier.weight")
    if weight is None or weight.shape[-1] == config.classes():
        return config
    return config.with_classes(weight.shape[-1])


def _outline(arrays: list[Any], form: Form) -> dict[str, str]:
    """What is at each path, as far as it decides the outputs in test mode."""
    entries = outline(encode(form.slots()), [("an array of", x.shape) for x in arrays])
    return {
        join(*keys): entry.text
        for keys, entry in entries.items()
        if entry.role != "setting"
        or not (keys[-1] in _FREE or keys[-2:] == ("tokens", "padding_idx"))
    }


def _check_same(own: dict[str, str], expected: dict[str, str]) -> None:
    for path in own | expected:
        if own.get(path) != expected.get(path):
            raise CheckpointError(
                f"{path} is {own.get(path, 'missing')}, where Transformers' model has "
                f"{expected.get(path, 'nothing')}. Undo that edit, or use fluxlike.save"
            )


def _write(folder: Path, tensors: dict[str, Any], documents: dict[str, Any]) -> None:
    """Earlier files are replaced only once all the new ones are whole."""
    with files.drafts(folder) as drafts:
        files.write_tensors(drafts / "model.safetensors", tensors, {"format": "pt"})
        for name, fields in documents.items():
            (drafts / name).write_text(json.dumps(fields, indent=2, sort_keys=True) + "\n")
        for name in ("model.safetensors", *documents):
            files.publish(drafts / name, folder / name)
