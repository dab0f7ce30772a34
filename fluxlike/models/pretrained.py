"""Any family's model from Transformers' files, and back to them."""

import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.core.errors import CheckpointError, InputError, InputTypeError, public
from fluxlike.core.paths import Form
from fluxlike.core.walk import layers_in
from fluxlike.models.adapters import Adapter
from fluxlike.models.config import Config
from fluxlike.models.families import (
    FAMILIES,
    check_unedited,
    family_of,
    has_head,
    with_own_classes,
    write,
)
from fluxlike.models.hub import GENERATION, Repository, Source
from fluxlike.models.peft.config import base_of, checked, head_of
from fluxlike.models.peft.load import with_adapter
from fluxlike.models.quantized import QuantizedDense
from fluxlike.models.resnet_family import ResNetFamily, depth_of
from fluxlike.models.rounding import checked_bits
from fluxlike.models.snapshot import ADAPTER
from fluxlike.models.tables import Table
from fluxlike.models.transformer import LanguageModel, unwrapped
from fluxlike.runtime import transfer


@public
def from_pretrained(
    name_or_folder: Source,
    *,
    classes: int | None = None,
    dtype: Any = None,
    bits: int | None = None,
    revision: str | None = None,
) -> Any:
    """The model in a Hugging Face repository: a `bert`, `vit`, `gpt2`, `llama` or `resnet`.

    Its config picks the family. A field that cannot be obeyed, a missing or spare tensor and a
    damaged file are errors. Nothing in the repository is run or unpickled. If it holds a peft
    adapter, the result is the adapter's base model after `load_adapter`.

    Args:
        name_or_folder: A name on the Hub, which needs the `hub` extra, or a folder that has
            `config.json` and `model.safetensors` or its shards.
        classes: Makes a classifier with this many outputs. Its last layer is new, unless the
            pretrained one has as many. None leaves the model with the head it has, if any.
            A `gpt2` or a `llama` takes no classes.
        dtype: The type of the weights, such as `jnp.bfloat16`; by default float32.
        bits: 8 or 4 gives what `quantize` would, but converts one tensor at a time, so the wide
            model is never in memory.
        revision: A branch, a tag or a commit on the Hub. None takes the main branch.

    Returns:
        The model with its weights, to be called as its family's function describes.

    Examples:
        >>> fl.models.save_pretrained("tiny", fl.models.bert(vocab=50, dim=16, depth=1, heads=2))
        >>> fl.models.from_pretrained("tiny", classes=3)([[1, 2]]).shape
        (1, 3)
    """
    dtype = _checked_dtype(dtype)
    bits = None if bits is None else checked_bits(bits)[0]
    repository = Repository(name_or_folder, revision)
    if (adapter := repository.adapter()) is None:
        config = repository.config(knows_adapter=True)
        return _loaded(repository, config, dtype, bits, classes=classes)
    adapter, tensors = checked(adapter), repository.adapter_tensors()
    base = repository if repository.has_own_base() else base_of(adapter)
    head = head_of(adapter, tensors) | ({} if classes is None else {"classes": classes})
    model = _loaded(base, base.config(knows_adapter=base is repository), dtype, bits, **head)
    return with_adapter(model, adapter, tensors)


def _checked_dtype(dtype: Any) -> np.dtype:
    if isinstance(dtype, str) and dtype == "auto":
        raise InputError("dtype must be a type, such as jnp.bfloat16; the file's own is not taken")
    try:
        dtype = jnp.dtype(jnp.float32 if dtype is None else dtype)
    except TypeError:
        raise InputTypeError(
            f"dtype must be one of JAX's types, such as jnp.bfloat16; got {dtype!r:.60}"
        ) from None
    if dtype not in map(jax.dtypes.canonicalize_dtype, ("float16", jnp.bfloat16, "float32", float)):
        raise InputError(
            f"dtype must be float32, bfloat16, float16, or in 64-bit mode float64; got {dtype}"
        )
    return dtype


def _loaded(repository: Repository, config: Config, dtype: Any, bits: Any, **head: Any) -> Any:
    if config.get("model_type") is None and config.get("architecture") is None:  # timm's field
        config = config.updated(model_type=_unstated_type(repository, config))
    family = next((x for x in FAMILIES if config.get("model_type") in x.types), None)
    if (family := ResNetFamily() if depth_of(config) else family) is None:
        known = ", ".join(kind for x in FAMILIES for kind in x.types)
        raise config.refusal(
            "architecture" if "architecture" in config.fields else "model_type",
            f"fluxlike has only {known}. Write the model yourself, and fill it with load_torch",
        )
    return family.load(repository, family.settled(config), dtype, bits, **head)


def _unstated_type(repository: Repository, config: Config) -> str:
    """The `model_type` of a config from before that field, if its class or its tensors say it."""
    for family in FAMILIES:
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
    if any(isinstance(layer, Adapter) for layer in layers.values()):
        raise InputError("the model has adapters; save merge_lora(model), or use save_adapter")
    if ((folder := Path(folder).expanduser()) / ADAPTER).exists():
        raise CheckpointError(
            f"{folder} has a peft adapter ({ADAPTER}), which Transformers would apply to this "
            "model. Save to another folder"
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
    write(folder, "model.safetensors", tensors, documents)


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
