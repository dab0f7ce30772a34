"""What every family of models shares: going from a config and its files to a model."""

import abc
import json
import math
import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from fluxlike.core.errors import CheckpointError, InputError, listed
from fluxlike.core.layer import Layer
from fluxlike.core.paths import Form, flatten
from fluxlike.inputs import checks
from fluxlike.interop.tensor_files import Tensor
from fluxlike.layers.initialisers import Init, Initialiser, param, truncated_normal, zeros
from fluxlike.models.config import Config
from fluxlike.models.hub import Repository, Source
from fluxlike.models.tables import Table
from fluxlike.models.transformer import LanguageModel

# Traced, these zeros take no memory.
_BLANK = Initialiser(lambda draws, shape: jnp.zeros(shape))


class _Labels(dict[int, str]):
    """The classes' names by number. A number as text, as `config.json` has it, finds one too."""

    def __missing__(self, key: Any) -> str:
        if isinstance(key, str) and key.isdecimal():
            return self[int(key)]
        raise KeyError(key)


class Configured(Layer):
    """A model that keeps the config that it was built from."""

    _config: str  # as text, since a layer's settings are compared and hashed

    @property
    def config(self) -> Mapping[str, Any]:
        """The fields of its `config.json`, such as `id2label` and `eos_token_id`, to read."""
        config = config_of(self)
        # Transformers leaves the default names of two classes out of its files.
        if config.get("id2label") or getattr(self, "head", None) is not None:
            config = config.updated(id2label=_Labels(config.labels()))
        return MappingProxyType(config.public())


def config_of(model: Configured) -> Config:
    return Config(json.loads(model._config))


class Family(abc.ABC):
    """How one class of model is described in Transformers' files."""

    model: ClassVar[type[Layer]]
    types: ClassVar[tuple[str, ...]]  # the values of `model_type`
    # The field for each size that the family's function takes.
    sizes: ClassVar[Mapping[str, str]] = {
        "vocab": "vocab_size",
        "context": "max_position_embeddings",
        "dim": "hidden_size",
        "depth": "num_hidden_layers",
        "heads": "num_attention_heads",
        "kv_heads": "num_key_value_heads",
        "hidden": "intermediate_size",
        "size": "image_size",
        "patch": "patch_size",
        "channels": "num_channels",
    }
    dropouts: ClassVar[tuple[str, ...]]  # the fields that its function's `dropout` sets

    @abc.abstractmethod
    def settled(self, config: Config) -> Config:
        """The config with its defaults and in one spelling, or an error if it cannot be obeyed."""

    @abc.abstractmethod
    def table(self, config: Config) -> Table: ...

    def type_of(self, config: Config) -> str | None:
        """The `model_type` of the class that a config names, if that is of this family."""
        names = config.get("architectures")
        name = str(names[0]) if names and isinstance(names, list) else ""
        stem = re.sub(r"(For[A-Z]\w*|(LMHead)?Model)$", "", name).lower()
        return next((kind for kind in self.types if kind.replace("-", "") == stem), None)

    def fitted(self, config: Config, tensors: dict[str, Tensor]) -> Config:
        """The config with what only the files show. It may take out tensors that it has read."""
        return config

    def build(self, config: Config, init: Init) -> Layer:
        return self.model(config, init=init)  # type: ignore[call-arg]

    def classifier(self, config: Config, per_token: bool | None) -> str:
        """The architecture for `classes=`."""
        raise InputError(f"{config.source} is a language model, which takes no classes=")

    @abc.abstractmethod
    def describe(self, model: Any) -> Config:
        """A model's config, with the sizes that an edit may have changed."""

    def outline(self, config: Config) -> tuple[list[Any], Form]:
        """The shapes and the form of a config's model, without making its arrays."""
        forms = []

        def arrays() -> list[Any]:
            leaves, form = flatten(self.build(config, _BLANK))
            forms.append(form)
            return leaves

        try:
            return jax.eval_shape(arrays), forms[0]
        except CheckpointError:
            raise
        except ValueError as error:
            raise CheckpointError(f"the config of {config.source} is not valid: {error}") from None

    def create(
        self,
        pretrained: Source | None,
        sizes: Mapping[str, Any],
        dropout: float | None,
        fresh: Mapping[str, Any],
        **head: Any,
    ) -> Any:
        """The work of a family's function. `fresh` has the fields of a model with no source."""
        sizes = {name: checks.integer(name, x) for name, x in sizes.items() if x is not None}
        repository = None if pretrained is None else Repository(pretrained)
        fields = {
            "model_type": self.types[0],
            **fresh,
            **{self.sizes[k]: x for k, x in sizes.items()},
        }
        config = repository.config() if repository else Config(fields)
        if config.get("model_type") is None:  # the caller has named the family
            config = config.updated(model_type=self.type_of(config) or self.types[0])
        config.require(f"a {self.model.__name__}", model_type=list(self.types))
        config = self.settled(config)
        for name, size in sizes.items():
            if (own := config.get(self.sizes[name])) != size:
                raise InputError(f"{pretrained} has {name}={own}, not {size}; leave {name} out")
        if dropout is not None:
            rate = checks.real("dropout", dropout, 0, 1)
            config = config.updated(
                **{name: rate for name in self.dropouts if name in config.fields}
            )
        if repository:
            return self.load(repository, config, jnp.float32, **head)
        return self.build(self._with_head(config, **head), truncated_normal(std=0.02))

    def _with_head(self, config: Config, classes: Any = None, per_token: Any = None) -> Config:
        """The config itself if its head will do."""
        asks_for_a_kind = per_token is not None and (
            checks.flag("per_token", per_token)
            or self.classifier(config, False) != self.classifier(config, None)
        )
        if classes is None and not asks_for_a_kind:
            return config
        architectures = [self.classifier(config, per_token)]
        if config.get("architectures") == architectures and classes in (None, config.classes()):
            return config
        count = checks.integer("classes", classes)
        return config.with_classes(count).updated(architectures=architectures)

    def load(self, repository: Repository, config: Config, dtype: Any, **head: Any) -> Any:
        """The model of a settled config, filled from the files one tensor at a time."""
        if issubclass(self.model, LanguageModel):
            config = config.updated(_generation=repository.generation())
        own, config = config, self._with_head(config, **head)
        has_new_head, table = config is not own, self.table(config)
        tensors = table.by_key(repository.tensors())
        config = self.fitted(config, tensors)
        if config.integer(self.sizes["depth"]) > len(tensors):
            raise config.refusal(self.sizes["depth"], f"the files have {len(tensors)} tensors")
        shapes, form = self.outline(config)
        entries = table.entries(shapes, form)
        arrays: list[Any] = [None] * len(shapes)
        if has_new_head:  # its last layer is drawn anew, as is any part that the files lack
            tensors = {k: x for k, x in tensors.items() if k in entries or not table.is_head(k)}
            weights = truncated_normal(std=config.real("initializer_range", 0.02))
            for key, ((index, *_), _) in list(entries.items()):
                path, shape = form.paths[index], shapes[index].shape
                if path.startswith("head.") and (key not in tensors or ".classifier." in path):
                    arrays[index] = param(shape, weights if len(shape) > 1 else zeros, dtype=dtype)
                    del entries[key]
                    tensors.pop(key, None)
        _check_fit(
            repository, {key: entry.shape(shapes) for key, entry in entries.items()}, tensors
        )
        # The largest come first, while there is room for a passing copy.
        for key in sorted(entries, key=lambda key: -math.prod(tensors[key].shape)):
            parts = entries[key].read(tensors[key], shapes, dtype)
            for index, part in zip(entries[key].indices, parts, strict=True):
                arrays[index] = part
        return form.build(arrays)


def tie_output(tensors: dict[str, Tensor], embedding: str) -> bool:
    """Whether the embedding can serve as the output layer. If so, only it stays in `tensors`."""
    output = tensors.get("lm_head.weight")
    if output and not output.equals(tensors.setdefault(embedding, output)):
        return False
    tensors.pop("lm_head.weight", None)
    return True


def _check_fit(source: Repository, wanted: dict[str, tuple], tensors: dict[str, Tensor]) -> None:
    problems = {
        "missing": [key for key in wanted if key not in tensors],
        "spare": [tensor.key for key, tensor in tensors.items() if key not in wanted],
        "of another shape": [
            f"{tensor.key} is {tensor.shape}, not {wanted[key]}"
            for key, tensor in tensors.items()
            if wanted.get(key, tensor.shape) != tensor.shape
        ],
    }
    if lines := [f"\n  {kind}: {listed(keys)}" for kind, keys in problems.items() if keys]:
        raise CheckpointError(
            f"the tensors of {source} do not fit its config:{''.join(lines)}\n"
            "Check that config.json is that of these weights, and that its architectures names "
            "their head"
        )
