"""Published weights, from the Hugging Face Hub or from a folder that is laid out like it."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fluxlike.core.errors import CheckpointError
from fluxlike.environment import optional
from fluxlike.interop.torch.keys import read

Source = str | os.PathLike[str]
Arrays = dict[str, np.ndarray]

_HUB_NAME = r"\w[\w.-]*(/\w[\w.-]*)?"
# Each of our sizes, with its name in a config and its value if the config has none.
_GPT2_SIZES = {
    "vocab": ("vocab_size", 50257),
    "context": ("n_positions", 1024),
    "dim": ("n_embd", 768),
    "depth": ("n_layer", 12),
    "heads": ("n_head", 12),
    "eps": ("layer_norm_epsilon", 1e-5),
}
# Transformers reads these names too, and prefers them.
_GPT2_ALIASES = {
    "max_position_embeddings": "n_positions",
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
}
# The arguments that timm may record for a plain ResNet. Any value will do where there is None.
_TIMM_ARGUMENTS: dict[str, Any] = {
    **dict.fromkeys(
        ["num_classes", "zero_init_last", "drop_rate", "drop_path_rate", "drop_block_rate"]
    ),
    **{"in_chans": 3, "global_pool": "avg", "output_stride": 32},
}
_GPT2_NAMES = {
    r"^wte\.": "tokens.",
    r"^wpe\.": "positions.",
    r"^ln_f\.": "norm.",
    r"^h\.": "blocks.",
    r"\.ln_1\.": ".norm.",
    r"\.attn\.c_attn\.": ".attention.in_proj_",
    r"\.attn\.c_proj\.": ".attention.out_proj.",
    r"\.ln_2\.": ".mlp.0.",
    r"\.mlp\.c_fc\.": ".mlp.1.",
    r"\.mlp\.c_proj\.": ".mlp.2.",
}
# Only the order of numbered layers matters, so a convolution and its norm become n.0 and n.1.
_TIMM_NAMES = {
    r"^conv1\.": "stem.0.",
    r"^bn1\.": "stem.1.",
    r"^layer(\d)\.": r"stage\1.",
    r"\.conv(\d)\.": r".body.\1.0.",
    r"\.bn(\d)\.": r".body.\1.1.",
    r"\.downsample\.": ".shortcut.",
    r"^fc\.": "head.",
}
_TRANSFORMERS_NAMES = {
    r"^resnet\.": "",
    r"^embedder\.embedder\.": "stem.",
    **{rf"^encoder\.stages\.{stage}\.": f"stage{stage + 1}." for stage in range(4)},
    r"\.layer\.": ".body.",
    r"\.convolution\.": ".0.",
    r"\.normalization\.": ".1.",
    r"^classifier\.1\.": "head.",
}


def _file(source: Source, name: str) -> Path | None:
    """One of a model's files on this machine, or None if the model has no such file."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            "pretrained must be a folder or a Hugging Face name, such as 'timm/resnet18.a1_in1k' "
            f"or 'openai-community/gpt2'; got {source!r:.60}"
        )
    if (folder := Path(source).expanduser()).is_dir():
        return folder / name if (folder / name).is_file() else None
    if folder.exists() or not isinstance(source, str) or not re.fullmatch(_HUB_NAME, source):
        raise FileNotFoundError(
            f"{source} is not a folder. Give one that holds config.json and model.safetensors, "
            "or a Hugging Face name"
        )
    hub = optional("huggingface_hub", "hub")
    try:
        return Path(hub.hf_hub_download(source, name))
    except hub.errors.LocalEntryNotFoundError:  # the Hub is out of reach, as its message says
        raise
    except hub.errors.EntryNotFoundError:
        return None


def _json(source: Source, name: str) -> dict[str, Any] | None:
    if (path := _file(source, name)) is None:
        return None
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"{path} is damaged ({error}); fetch it again") from None


def _config(source: Source) -> dict[str, Any]:
    if (config := _json(source, "config.json")) is None:
        raise CheckpointError(f"{source} has no config.json, which gives the model's sizes")
    return config


def _arrays(source: Source, names: Mapping[str, str]) -> Arrays:
    """A model's arrays, from one file or several, with patterns in their keys replaced."""
    offline = None
    try:
        files = [_file(source, "model.safetensors")]
    except FileNotFoundError as error:  # out of the Hub's reach, the cache may still hold shards
        files, offline = [None], error
    try:
        index = None if files[0] else _json(source, "model.safetensors.index.json")
    except FileNotFoundError as error:
        raise offline or error from None
    if index:
        files = [_file(source, name) for name in sorted(set(index["weight_map"].values()))]
    arrays = {}
    for path in files:
        if path is None:
            raise CheckpointError(
                f"{source} lacks model.safetensors, or one of its shards. Other formats are not "
                "read; save the model again with save_pretrained"
            )
        for key, array in read(path).items():
            for pattern, new in names.items():
                key = re.sub(pattern, new, key)
            arrays[key] = array
    return arrays


def _check(source: Source, config: Mapping[str, Any], what: str, **allowed: list[Any]) -> None:
    """Refuse a config with a setting that our model lacks. An absent one counts as None."""
    for name, values in allowed.items():
        if config.get(name) not in values:
            raise CheckpointError(
                f"{source} is not {what}: its config has {name}={config.get(name)!r}, where "
                f"{values[0]!r} is needed. Write the model yourself, and fill it with load_torch"
            )


def resnet_weights(source: Source, depth: int, stages: tuple[int, ...]) -> Arrays:
    """The weights of a ResNet from timm or Transformers, named for `resnet` and `load_torch`."""
    config, what = _config(source), f"a plain ResNet-{depth}"
    if "model_type" not in config:
        _check(
            source, config, what,
            architecture=[f"resnet{depth}"], global_pool=["avg", None],
        )  # fmt: skip
        for name, value in (config.get("model_args") or {}).items():
            if name not in _TIMM_ARGUMENTS or _TIMM_ARGUMENTS[name] not in (None, value):
                _check(source, {"model_args": {name: value}}, what, model_args=[{}])
        return _arrays(source, _TIMM_NAMES)
    _check(
        source, config, what,
        model_type=["resnet"],
        depths=[list(stages)],
        layer_type=["bottleneck" if depth >= 50 else "basic"],
        hidden_act=["relu", None],
        downsample_in_first_stage=[False, None],
        downsample_in_bottleneck=[False, None],
    )  # fmt: skip
    return _arrays(source, _TRANSFORMERS_NAMES)


def gpt2_sizes(source: Source | None, given: Mapping[str, int | None]) -> dict[str, Any]:
    """The sizes that are given, and for the others those of the source, or of the small GPT-2."""
    config = {} if source is None else _config(source)
    config |= {name: config[alias] for alias, name in _GPT2_ALIASES.items() if alias in config}
    sizes = {ours: config.get(theirs, default) for ours, (theirs, default) in _GPT2_SIZES.items()}
    chosen = {name: size for name, size in given.items() if size is not None}
    if source is None:
        return sizes | chosen
    _check(
        source, config, "a plain GPT-2",
        model_type=["gpt2"],
        activation_function=["gelu_new", "gelu_pytorch_tanh", "gelu_fast", None],
        n_inner=[4 * sizes["dim"], None],
        scale_attn_weights=[True, None],
        scale_attn_by_inverse_layer_idx=[False, None],
        add_cross_attention=[False, None],
        is_causal=[True, None],
        tie_word_embeddings=[True, None],
    )  # fmt: skip
    for name, size in chosen.items():
        if size != sizes[name]:
            raise ValueError(f"{source} has {name}={sizes[name]}, not {size}; leave {name} out")
    return sizes


def gpt2_weights(source: Source) -> Arrays:
    """The weights of a GPT-2 from Transformers, named for `gpt2` and `load_torch`."""
    arrays = _arrays(source, {r"^transformer\.": "", **_GPT2_NAMES})
    if (head := arrays.pop("lm_head.weight", None)) is not None and not np.array_equal(
        head, arrays.setdefault("tokens.weight", head)
    ):
        raise CheckpointError(
            f"{source} has an output layer that differs from its embedding, and ours is tied to it"
        )
    # Transformers' GPT-2 keeps its matrices as (in, out), unlike nn.Linear, and once stored the
    # causal mask beside them.
    return {
        key: array.T if key.startswith("blocks.") else array
        for key, array in arrays.items()
        if not key.endswith((".attn.bias", ".attn.masked_bias"))
    }
