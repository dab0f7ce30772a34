"""Models that keep the config that they were built from."""

import json
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from fluxlike.core.layer import Layer
from fluxlike.models.config import Config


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
