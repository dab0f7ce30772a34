"""`from_pretrained`: any family's model from Transformers' files."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.core.errors import CheckpointError, InputError, InputTypeError, public
from fluxlike.models.config import Config
from fluxlike.models.families import FAMILIES
from fluxlike.models.hub import Repository, Source
from fluxlike.models.peft.config import base_of, checked_config, head_of
from fluxlike.models.peft.load import with_adapter
from fluxlike.models.resnet_family import ResNetFamily, depth_of
from fluxlike.models.rounding import checked_bits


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
    adapter, tensors = checked_config(adapter), repository.adapter_tensors()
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
