"""`save_adapter`: what `lora` has learned, in peft's files."""

import collections
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from fluxlike.core.errors import CheckpointError, InputError, InputTypeError, public
from fluxlike.core.paths import flatten
from fluxlike.core.walk import layers_in
from fluxlike.editing.replace import map_layers
from fluxlike.models import linear
from fluxlike.models.adapters import Adapter, adapters_in
from fluxlike.models.configured import Configured, config_of
from fluxlike.models.hub import ADAPTER_WEIGHTS, Source
from fluxlike.models.language_model import LanguageModel
from fluxlike.models.lora import as_trained
from fluxlike.models.peft.config import ends_with
from fluxlike.models.peft.names import PREFIX, Names, names_of, tables_of
from fluxlike.models.saving import write_folder
from fluxlike.models.snapshot import ADAPTER_CONFIG
from fluxlike.models.tables import Place
from fluxlike.models.transformer import unwrapped
from fluxlike.runtime import transfer

_TASKS = {"SequenceClassification": "SEQ_CLS", "TokenClassification": "TOKEN_CLS"}
_TASKS |= {"QuestionAnswering": "QUESTION_ANS"}


def _split(model: Any) -> tuple[Any, dict[str, Adapter]]:
    """The base model, and its adapters. One on a layer that is saved in full is merged into it."""
    adapters, heads = adapters_in(model), linear.heads(layers_in(model))
    trained = {use.path for use in flatten(model)[1].uses if not use.frozen}
    whole = [x for x in adapters if f"{x}.layer.weight" in trained or linear.under(heads, [x])]
    if not (adapters := {path: x for path, x in adapters.items() if path not in whole}):
        raise InputError(
            "the model has no adapters on frozen layers; pass what lora gave, or training made of "
            "it. For a whole model, use save_pretrained"
        )
    model = map_layers(Adapter.merged, model, *linear.exactly(model, whole)) if whole else model
    return map_layers(lambda adapter: adapter.layer, model, Adapter), adapters


def _factors(place: Place, adapters: dict[str, Adapter]) -> tuple[np.ndarray, np.ndarray, float]:
    """One `down`, `up` and scale for a module, which may be several of our layers side by side."""
    own = {i: adapters[path] for i, path in enumerate(place.layers) if path in adapters}
    scale = max(adapter.scale for adapter in own.values())
    downs, ups = list[np.ndarray](), list[np.ndarray]()
    for index, adapter in own.items():
        down, up = (np.asarray(x, np.float32) for x in transfer.fetch([adapter.down, adapter.up]))
        before, after = (n * up.shape[1] for n in (index, len(place.paths) - 1 - index))
        up = np.pad(up * (adapter.scale / scale if scale else 1), ((0, 0), (before, after)))
        if downs and np.array_equal(downs[-1], down):  # as they are when they come from peft
            ups[-1] += up
        else:
            downs, ups = [*downs, down], [*ups, up]
    return np.hstack(downs), np.vstack(ups), scale


def _by_module(name: str, table: str, values: dict[str, Any]) -> dict[str, Any]:
    """The field `name` with the modules' most common value, and `table` with the exceptions."""
    usual = collections.Counter(values.values()).most_common(1)[0][0]
    others = {f"^{re.escape(module)}": x for module, x in values.items() if x != usual}
    return {name: usual, table: others}


def _alpha(scale: float, rank: int) -> float:
    alpha = float(f"{scale * rank:.12g}")
    return int(alpha) if alpha.is_integer() else alpha


def _targets(modules: list[str], names: Names) -> list[str] | str:
    """The modules' short names if those select no other, and else an expression for just them."""
    short = sorted({module.rpartition(".")[2] for module in modules})
    if {x for x in names.modules if ends_with(x, short)} == set(modules):
        return short
    return "|".join(map(re.escape, modules))


def _trained(base: Any, names: Names) -> dict[str, np.ndarray]:
    """The tensors that are trained in full. A classifier always was, even if it is frozen now."""
    (arrays, form), heads = flatten(base), linear.heads(layers_in(base))
    found = {use.path: arrays[use.value.index] for use in form.uses}
    paths = {use.path for use in form.uses if not use.frozen or linear.under(heads, [use.path])}
    places = {key: x for key, x in names.tensors.items() if not paths.isdisjoint(x.paths)}
    if lost := paths.difference(*(x.paths for x in places.values() if found.keys() >= {*x.paths})):
        raise InputError(
            f"{min(lost)} is trained, but it belongs to a quantised weight, which peft's files "
            "cannot hold. Keep the model with fluxlike.save"
        )
    return {key: x.tensor(transfer.fetch([*map(found.get, x.paths)])) for key, x in places.items()}


def _saved_whole(base: Any, names: Names, trained: dict, adapted: list[str]) -> list[str]:
    """peft's `modules_to_save`: the outermost modules in which every tensor is trained.

    peft makes copies of those. It loads any other trained tensor into the base itself.
    """
    others = [*(key for key in names.tensors if key not in trained), *adapted]
    if isinstance(base, LanguageModel) and base.output is None:  # a copy would untie it
        others += [key for key, x in names.tensors.items() if x.paths == ["tokens.weight"]]
    whole = [
        module
        for module in sorted({key.rpartition(".")[0] for key in trained} - {""})
        if not any(f".{module}." in f".{key}." for key in others)
    ]
    # peft copies all of a `classifier`, and takes any module that ends with a name for that one.
    whole = sorted({"classifier" if x.startswith("classifier.") else x for x in whole})
    return [
        module
        for module in whole
        if not any(module.startswith(f"{other}.") for other in whole)
        and [x for x in names.modules if ends_with(x, [module])] == [module]
        and not any(key.startswith(f"{module}.") for key in others)
    ]


def _about(base: Any) -> dict[str, Any]:
    """The fields that say what the adapter is for."""
    about = {"base_model_name_or_path": None, "revision": None, "task_type": None}
    if not isinstance(base, Configured):
        return about
    config = config_of(base)
    task = config.get("architectures", [""])[0].rpartition("For")[2]
    task = "CAUSAL_LM" if isinstance(base, LanguageModel) else _TASKS.get(task)
    return about | config.get("_source", {}) | {"task_type": task}


@public
def save_adapter(folder: Source, model: Any) -> None:
    """Write what `lora` has learned as `adapter_config.json` and `adapter_model.safetensors`.

    peft, Transformers, `load_adapter` and `from_pretrained` open the folder. It holds each
    adapter with its rank and alpha, whatever else is trainable or was named in `train=`, the `head`
    of a `bert` or a `vit`, and the name that the model was loaded by.

    Args:
        folder: Where to write the files. It is made if need be, and its other files stay.
        model: What `lora` or `load_adapter` gave for a `bert`, `vit`, `gpt2`, `llama` or traced
            module, or what training made of that. Its base may be quantised.

    Examples:
        >>> model = fl.lora(fl.models.llama(vocab=50, dim=16, depth=1, heads=2), rank=2)
        >>> fl.models.save_adapter("adapter", model)
    """
    if not isinstance(folder, str | os.PathLike):
        raise InputTypeError("the folder comes first: save_adapter(folder, model)")
    transfer.concrete(model, "save", error=CheckpointError)
    base, adapters = _split(as_trained(unwrapped(model)))
    names = names_of(base, table := tables_of(base)[0])
    trained = _trained(base, names)
    factors = {
        module: _factors(place, adapters)
        for module, place in names.linear.items()
        if not adapters.keys().isdisjoint(place.layers)
    }
    tensors = dict(trained)
    for module, (down, up, _) in factors.items():
        tensors |= {f"{module}.lora_A.weight": down.T, f"{module}.lora_B.weight": up.T}
        for name in ("weight", "bias"):  # peft moves an adapted module's own tensors
            if f"{module}.{name}" in tensors:
                tensors[f"{module}.base_layer.{name}"] = tensors.pop(f"{module}.{name}")
    ranks = {module: len(up) for module, (_, up, _) in factors.items()}
    alphas = {module: _alpha(scale, ranks[module]) for module, (*_, scale) in factors.items()}
    is_turned = all(getattr(adapter, "transposed", True) for adapter in adapters.values())
    config = {
        **_about(base),
        **{"peft_type": "LORA", "inference_mode": True, "bias": "none"},
        **_by_module("r", "rank_pattern", ranks),
        **_by_module("lora_alpha", "alpha_pattern", alphas),
        "lora_dropout": max(getattr(adapter.dropout, "p", 0.0) for adapter in adapters.values()),
        "target_modules": _targets([*factors], names),
        "modules_to_save": _saved_whole(base, names, trained, [*factors]) or None,
        "fan_in_fan_out": not (table.transposed if table else is_turned),
    }
    tensors = {PREFIX + key: np.asarray(x, order="C") for key, x in tensors.items()}
    write_folder(Path(folder).expanduser(), ADAPTER_WEIGHTS, tensors, {ADAPTER_CONFIG: config})
