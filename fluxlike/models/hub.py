"""A published model's files, from the Hugging Face Hub or from a folder laid out like it."""

import contextlib
import dataclasses
import json
import os
import re
from pathlib import Path
from typing import Any

from fluxlike.core.errors import CheckpointError, InputError, InputTypeError, warn
from fluxlike.interop.tensor_files import Tensor, tensors_in
from fluxlike.models.config import Config
from fluxlike.runtime.environment import optional

Source = str | os.PathLike[str]

_HUB_NAME = r"\w[\w.-]*(/\w[\w.-]*)?"
_INDEX = "model.safetensors.index.json"
# These say where a file came from, and nothing of its model.
_PROVENANCE = ("transformers_version", "dtype", "torch_dtype", "auto_map")


@dataclasses.dataclass(frozen=True)
class Repository:
    """A folder, or a name on the Hub, whose files are fetched only as they are needed."""

    source: Source
    revision: str | None = None

    def __str__(self) -> str:
        return os.fspath(self.source)

    def _file(self, name: str) -> Path | None:
        """One of the files on this machine, or None if the model has no such file."""
        source = self.source
        if not isinstance(source, str | os.PathLike):
            raise InputTypeError(
                "a pretrained model is a folder or a Hugging Face name, such as "
                f"'timm/resnet18.a1_in1k' or 'openai-community/gpt2'; got {source!r:.60}"
            )
        if (folder := Path(source).expanduser()).is_dir():
            if self.revision is not None:
                raise InputError(f"{source} is a folder, which has no revisions; leave that out")
            return folder / name if (folder / name).is_file() else None
        if folder.exists() or not isinstance(source, str) or not re.fullmatch(_HUB_NAME, source):
            raise FileNotFoundError(
                f"{source} is not a folder. Give one that holds config.json and "
                "model.safetensors, or a Hugging Face name"
            )
        hub = optional("huggingface_hub", "hub")
        try:
            return Path(hub.hf_hub_download(source, name, revision=self.revision))
        except hub.errors.LocalEntryNotFoundError:  # the Hub is out of reach, as its message says
            raise
        except hub.errors.EntryNotFoundError:
            return None

    def _json(self, name: str) -> dict[str, Any] | None:
        if (path := self._file(name)) is None:
            return None
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError, RecursionError) as error:
            raise CheckpointError(f"{path} is damaged ({error}); fetch it again") from None

    def config(self) -> Config:
        """Without private fields, which Transformers makes anew."""
        if (fields := self._json("config.json")) is None:
            raise CheckpointError(f"{self} has no config.json, which gives the model's sizes")
        config = Config(Config(fields).public(), str(self))
        config.require(
            "stored as plain weights",
            quantization_config=[None, {}],
            transformers_weights=[None, "model.safetensors", _INDEX],
            pruned_heads=[{}, None],
            per_layer_config=[None, {}],
        )
        if config.get("auto_map"):
            warn(
                f"the config of {self} has auto_map, which names code of its own. That is never "
                "run, so this is the standard model, as without trust_remote_code in Transformers"
            )
        return config.without(*_PROVENANCE)

    def generation(self) -> dict[str, Any] | None:
        """The settings for Transformers' `generate`, if there are any within reach."""
        with contextlib.suppress(FileNotFoundError):
            return self._json("generation_config.json")
        return None

    def files(self) -> list[Path]:
        """The one file of weights, or its shards."""
        offline = None
        try:
            if whole := self._file("model.safetensors"):
                return [whole]
        except FileNotFoundError as error:  # out of the Hub's reach, the cache may hold shards
            offline = error
        try:
            index = self._json(_INDEX)
        except FileNotFoundError as error:
            raise offline or error from None
        if index is None:
            raise CheckpointError(
                f"{self} lacks model.safetensors. Other formats are not read, since a pickle can "
                "run code; save the model again with Transformers' save_pretrained"
            )
        names = index.get("weight_map")
        if not isinstance(names, dict) or any(Path(str(x)).name != x for x in names.values()):
            raise CheckpointError(f"{_INDEX} of {self} must give a file beside it for each tensor")
        return [self._shard(name) for name in sorted(set(names.values()))]

    def _shard(self, name: str) -> Path:
        if (path := self._file(name)) is None:
            raise CheckpointError(f"{self} lacks the shard {name}; fetch it again")
        return path

    def tensors(self) -> list[Tensor]:
        return [tensor for path in self.files() for tensor in tensors_in(path)]
