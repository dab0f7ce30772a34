"""All the families, and whether a model is still what its family's config builds."""

from typing import Any

from fluxlike.checkpoint.compare import outline
from fluxlike.checkpoint.structure import encode
from fluxlike.core.errors import CheckpointError
from fluxlike.core.paths import Form
from fluxlike.core.tree import join
from fluxlike.models.bert_family import BertFamily
from fluxlike.models.config import Config
from fluxlike.models.family import Family
from fluxlike.models.gpt_family import GPT2Family
from fluxlike.models.llama_family import LlamaFamily
from fluxlike.models.resnet_family import ResNetFamily
from fluxlike.models.vit_family import ViTFamily

FAMILIES = BertFamily(), GPT2Family(), LlamaFamily(), ViTFamily(), ResNetFamily()
# Settings that do not change the outputs in test mode: dropout's, and a norm's in training.
_TRAINING_ONLY = "dropout", "p", "axis", "momentum"


def family_of(model: Any) -> Family | None:
    return next((family for family in FAMILIES if family.holds(model)), None)


def has_head(model: Any) -> bool:
    """Whether Transformers' model is a body with a head, and not the body alone."""
    return getattr(model, "head", True) is not None


def with_own_classes(config: Config, arrays: list[Any], form: Form) -> Config:
    """The config, with the number of classes that the model's classifier has now."""
    weight = dict(zip(form.paths, arrays, strict=True)).get("head.layers.classifier.weight")
    if weight is None or weight.shape[-1] == config.classes():
        return config
    return config.with_classes(weight.shape[-1])


def _structure(arrays: list[Any], form: Form) -> dict[str, str]:
    """What is at each path, as far as it decides the outputs in test mode."""
    entries = outline(encode(form.slots()), [("an array of", x.shape) for x in arrays])
    return {
        join(*keys): entry.text
        for keys, entry in entries.items()
        if entry.role != "setting"
        or not (keys[-1] in _TRAINING_ONLY or keys[-2:] == ("tokens", "padding_idx"))
    }


def check_unedited(family: Family, settled: Config, arrays: list[Any], form: Form) -> None:
    """Refuse a model that is not what its config builds."""
    own, expected = _structure(arrays, form), _structure(*family.outline(settled))
    for path in own | expected:
        if own.get(path) != expected.get(path):
            raise CheckpointError(
                f"{path} is {own.get(path, 'missing')}, where Transformers' model has "
                f"{expected.get(path, 'nothing')}. Undo that edit, or use fluxlike.save"
            )
