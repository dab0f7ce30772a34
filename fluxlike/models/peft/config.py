"""The fields of an `adapter_config.json`: which we obey, and what they say of each module."""

import re
from collections.abc import Sequence
from typing import Any

from fluxlike.interop.tensor_files import Tensor
from fluxlike.models.config import Config
from fluxlike.models.hub import Repository

_OBEYED = """peft_type r lora_alpha lora_dropout use_rslora rank_pattern alpha_pattern bias
    target_modules exclude_modules layers_to_transform layers_pattern modules_to_save task_type
    ensure_weight_tying init_lora_weights base_model_name_or_path revision""".split()
# These change no output. peft itself corrects `fan_in_fan_out` for each layer.
_INERT = """auto_mapping peft_version inference_mode fan_in_fan_out megatron_core qalora_group_size
    eva_config runtime_config""".split()
_PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal"  # the others edit the base's weights
_DEFAULTS = {"r": 8, "lora_alpha": 8}


def checked_config(config: Config) -> Config:
    """The config with its defaults, if it is a plain LoRA's. Any other field must be unset."""
    if config.get("peft_type") != "LORA":
        raise config.refusal("peft_type", "fluxlike reads only a peft adapter whose type is 'LORA'")
    advice = "To use it, merge it in peft with merge_and_unload(), and load the saved model"
    for name, value in config.fields.items():
        if value and name not in _OBEYED and name not in _INERT:
            raise config.refusal(name, f"fluxlike cannot obey that field. {advice}")
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        raise config.refusal("init_lora_weights", f"that changes the base's weights too. {advice}")
    for name in ("target_modules", "exclude_modules", "modules_to_save", "layers_pattern"):
        if not all(isinstance(x, str) for x in _listed(config, name)):
            raise config.refusal(name, "it must be a name, or a list of them")
    for name in ("rank_pattern", "alpha_pattern"):
        if not isinstance(config.get(name, {}), dict):
            raise config.refusal(name, "it must map modules' names to numbers")
    return config.with_defaults(**_DEFAULTS)


def _listed(config: Config, name: str) -> list:
    value = config.get(name, [])
    return value if isinstance(value, list) else [value]


def _found(config: Config, name: str, pattern: str, module: str) -> re.Match[str] | None:
    try:
        return re.fullmatch(pattern, module)
    except re.error as error:
        raise config.refusal(name, f"that is no regular expression ({error})") from None


def ends_with(module: str, names: Sequence[str]) -> bool:
    """Whether a dotted name ends with one of these, in whole segments."""
    return any(f".{module}".endswith(f".{name}") for name in names)


def _selects(config: Config, name: str, module: str) -> bool:
    """Text is a regular expression for the whole name, and a list has ends of names."""
    if isinstance(value := config.get(name, []), str):
        return bool(_found(config, name, value, module))
    return ends_with(module, value)


def is_saved_whole(config: Config, module: str) -> bool:
    """Whether a module is, or is in, one that is trained in full."""
    return any(f".{name}." in f".{module}." for name in _listed(config, "modules_to_save"))


def _is_in_chosen_block(config: Config, module: str) -> bool:
    if not (numbers := _listed(config, "layers_to_transform")):
        return True
    names = [x for x in _listed(config, "layers_pattern") if x]
    starts = [rf"(?:.*?\.)?(?:{name})" for name in names] or [r".*?\.[^.]*"]
    found = (_found(config, "layers_pattern", rf"{x}\.(?P<n>\d+)\..*", module) for x in starts)
    return next((int(match["n"]) in numbers for match in found if match), False)


def is_target(config: Config, module: str) -> bool | None:
    """Whether a linear module has an adapter. None if only the file's tensors can tell."""
    targets = config.get("target_modules")
    if _selects(config, "exclude_modules", module) or is_saved_whole(config, module):
        return False
    if isinstance(targets, str) and targets.lower() == "all-linear":
        # That leaves out what peft takes for the head, which is never in a numbered block.
        return True if re.search(r"\.\d+\.", module) else None
    if targets is None:  # peft's defaults for the model's type, which it writes out when it saves
        return None
    if isinstance(targets, str) or module in targets:
        return _selects(config, "target_modules", module)
    return ends_with(module, targets) and _is_in_chosen_block(config, module)


def options_for(config: Config, module: str) -> dict[str, Any]:
    """The arguments of a module's `Adapter`."""
    for name, table in (("r", "rank_pattern"), ("lora_alpha", "alpha_pattern")):
        own = config.get(table, {})
        keys = (key for key in own if _found(config, table, rf"(.*\.)?({key})", module))
        config = config.updated(**{name: own.get(next(keys, None), config.get(name))})
    rank, alpha = config.integer("r"), config.real("lora_alpha")
    alpha *= rank**0.5 if config.flag("use_rslora") else 1
    return {"rank": rank, "alpha": alpha, "dropout": config.rate("lora_dropout")}


def base_of(config: Config) -> Repository:
    """The model that the adapter is for."""
    name, advice = "base_model_name_or_path", "Load that model, and give it to load_adapter"
    if not isinstance(config.get(name), str) or not config.get(name):
        raise config.refusal(name, f"that must name the model that it is for. {advice}")
    try:
        return Repository(config.get(name), config.get("revision"))
    except FileNotFoundError:
        raise config.refusal(name, f"this machine has no such folder. {advice}") from None


def head_of(config: Config, tensors: Sequence[Tensor]) -> dict[str, Any]:
    """The head that the base model needs, as arguments of `Family.load`."""
    last = r"base_model\.model\.(classifier(\.out_proj)?|qa_outputs)\.weight"
    if not (weight := next((x for x in tensors if re.fullmatch(last, x.key)), None)):
        return {}
    if "qa_outputs" in weight.key:
        return {"answers": True}
    per_token = {"SEQ_CLS": False, "TOKEN_CLS": True}.get(config.get("task_type"))
    return {"classes": weight.shape[0], "per_token": per_token}
