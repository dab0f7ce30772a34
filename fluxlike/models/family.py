"""What every family of models shares: going from a config and its files to a model."""

import abc
import re
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from fluxlike.core.errors import CheckpointError, InputError
from fluxlike.core.layer import Layer
from fluxlike.inputs import checks
from fluxlike.interop.tensor_files import Tensor
from fluxlike.layers.initialisers import Init, param, truncated_normal, zeros
from fluxlike.models.config import Config
from fluxlike.models.hub import Repository, Source
from fluxlike.models.language_model import LanguageModel
from fluxlike.models.loading import BLANK, Outline, filled, outline_of
from fluxlike.models.tables import Table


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
    def table(self, config: Config) -> Table:
        """Where the files keep each array of the config's model."""

    def module_tables(self, config: Config) -> list[Table]:
        """The names of Transformers' modules, which adapters use: today's, and any before."""
        return [self.table(config)]

    def holds(self, model: Any) -> bool:
        """Whether a model is of this family, though it may have been edited."""
        return type(model) is self.model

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

    def outline(self, config: Config) -> Outline:
        """The shapes and the form of a config's model, without making its arrays."""
        try:
            return outline_of(lambda: self.build(config, BLANK))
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
        """What `bert`, `llama` and the like return. `fresh` has a new model's config fields."""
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
        """The config with the head that is asked for: the same object, if it has that already."""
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

    def load(
        self,
        repository: Repository,
        config: Config,
        dtype: Any,
        bits: int | None = None,
        **head: Any,
    ) -> Any:
        """The model of a settled config, filled from the files one tensor at a time."""
        if issubclass(self.model, LanguageModel):
            config = config.updated(_generation=repository.generation())
        config = config.updated(_source=repository.origin())
        own, config = config, self._with_head(config, **head)
        has_new_head, table = config is not own, self.table(config)
        tensors = table.by_key(repository.tensors())
        config = self.fitted(config, tensors)
        if config.integer(self.sizes["depth"]) > len(tensors):
            raise config.refusal(self.sizes["depth"], f"the files have {len(tensors)} tensors")
        shapes, form = self.outline(config)
        places = table.places(shapes, form)
        new: dict[str, jax.Array] = {}
        if has_new_head:  # its last layer is drawn anew, as is any part that the files lack
            old = [k for k in tensors if table.is_head(k) or self.table(own).is_head(k)]
            tensors = {k: x for k, x in tensors.items() if k in places or k not in old}
            weights = truncated_normal(std=config.real("initializer_range", 0.02))
            for key, place in list(places.items()):
                path, shape = place.paths[0], place.shapes[0]
                if path.startswith("head.") and (key not in tensors or ".classifier." in path):
                    new[path] = param(shape, weights if len(shape) > 1 else zeros, dtype=dtype)
                    del places[key]
                    tensors.pop(key, None)
        return filled((shapes, form), places, tensors, new, str(repository), dtype, bits)


def tie_output(tensors: dict[str, Tensor], embedding: str) -> bool:
    """Whether the embedding can serve as the output layer. If so, only it stays in `tensors`."""
    output = tensors.get("lm_head.weight")
    if output and not output.equals(tensors.setdefault(embedding, output)):
        return False
    tensors.pop("lm_head.weight", None)
    return True
