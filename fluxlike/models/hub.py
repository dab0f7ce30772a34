"""A published model's files, from the Hugging Face Hub or from a folder laid out like it."""

import json
import os
import re
from pathlib import Path
from typing import Any

from fluxlike.core.errors import CheckpointError, InputError, InputTypeError, warn
from fluxlike.interop.tensor_files import Tensor, tensors_in
from fluxlike.models.config import Config
from fluxlike.models.snapshot import ADAPTER_CONFIG, Snapshot

Source = str | os.PathLike[str]

_HUB_NAME = r"\w[\w.-]*(/\w[\w.-]*)?"
_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_WEIGHTS, GENERATION = "adapter_model.safetensors", "generation_config.json"
# These say where a file came from, and nothing of its model.
_PROVENANCE = ("transformers_version", "dtype", "torch_dtype", "auto_map")


class Repository:
    """A folder, or one commit on the Hub, whose files are fetched only as they are needed."""

    def __init__(self, source: Source, revision: str | None = None) -> None:
        if not isinstance(source, str | os.PathLike):
            raise InputTypeError(
                "a pretrained model is a folder or a Hugging Face name, such as "
                f"'timm/resnet18.a1_in1k' or 'openai-community/gpt2'; got {source!r:.60}"
            )
        self._name, self._folder = os.fspath(source), Path(source).expanduser()
        self._snapshot, self._revision = None, revision
        if self._folder.is_dir():
            if revision is not None:
                raise InputError(f"{source} is a folder, which has no revisions; leave that out")
        elif (
            isinstance(source, str)
            and re.fullmatch(_HUB_NAME, source)
            and not self._folder.exists()
        ):
            self._snapshot = Snapshot(source, revision)
        else:
            raise FileNotFoundError(
                f"{source} is not a folder. Give one that holds config.json and "
                "model.safetensors, or a Hugging Face name"
            )

    def __str__(self) -> str:
        return self._name

    def _file(self, name: str) -> Path | None:
        """One of the files on this machine, or None if the model has no such file."""
        if self._snapshot:
            return self._snapshot.file(name)
        return self._folder / name if (self._folder / name).is_file() else None

    def _optional_file(self, name: str) -> Path | None:
        """As in Transformers, cached weights load without a file that is out of reach."""
        if hub := self._snapshot:
            return hub.optional_file(name, insist=not (hub.holds(_WHOLE) or hub.holds(_INDEX)))
        return self._file(name)

    def _to_edit(self) -> str:
        """How advice to change a file starts, since the Hub's own cannot be changed."""
        if not self._snapshot:
            return "In that folder"
        return f"In a copy from huggingface_hub.snapshot_download({self._name!r}, local_dir='copy')"

    def origin(self) -> dict[str, str | None]:
        """Its name or absolute path, and its revision, as the fields of an adapter's config."""
        name = self._name if self._snapshot else str(self._folder.resolve())
        return {"base_model_name_or_path": name, "revision": self._revision}

    def adapter(self) -> Config | None:
        """The config of its peft adapter, if it has one."""
        path = self._optional_file(ADAPTER_CONFIG)
        return Config(self._json(path), f"the adapter {self}") if path else None

    def adapter_tensors(self) -> list[Tensor]:
        if (path := self._file(ADAPTER_WEIGHTS)) is None:
            raise CheckpointError(
                f"{self} has a peft adapter's config but no {ADAPTER_WEIGHTS}. Other formats are "
                "not read, since a pickle can run code; save the adapter again with peft"
            )
        return tensors_in(path)

    def has_own_base(self) -> bool:
        """Whether its adapter is for the model beside it. In Transformers, only a folder's is."""
        return not self._snapshot and self._file("config.json") is not None

    def _json(self, path: Path) -> dict[str, Any]:
        try:
            fields = json.loads(path.read_bytes())
        except json.JSONDecodeError as error:
            problem = _mistake(error)
        except (ValueError, RecursionError) as error:
            problem = str(error)
        else:
            if isinstance(fields, dict):
                return fields
            problem = "it must be one object, in braces"
        raise CheckpointError(f"{path} is not valid JSON: {problem}. {self._to_edit()}, correct it")

    def config(self, *, knows_adapter: bool = False) -> Config:
        """Its `config.json`, without the private fields that Transformers makes anew.

        An adapter in the repository is an error, unless the caller `knows_adapter` and applies it.
        """
        if not knows_adapter and self._optional_file(ADAPTER_CONFIG):
            raise CheckpointError(
                f"{self} has a peft adapter ({ADAPTER_CONFIG}), which would be left out. To apply "
                f"it, use fluxlike.models.from_pretrained({self._name!r})"
            )
        if (path := self._file("config.json")) is None:
            raise CheckpointError(f"{self} has no config.json, which gives the model's sizes")
        config = Config(Config(self._json(path)).public(), str(self))
        config.require(
            "stored as plain weights",
            quantization_config=[None, {}],
            transformers_weights=[None, _WHOLE, _INDEX],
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
        """The settings for Transformers' `generate`, if there are any."""
        path = self._optional_file(GENERATION)
        return self._json(path) if path else None

    def files(self) -> list[Path]:
        """The one file of weights, or its shards."""
        if whole := self._optional_file(_WHOLE):
            return [whole]
        if (index := self._file(_INDEX)) is None:
            raise CheckpointError(
                f"{self} lacks model.safetensors. Other formats are not read, since a pickle can "
                "run code; save the model again with Transformers' save_pretrained"
            )
        names = self._json(index).get("weight_map")
        if not isinstance(names, dict) or any(Path(str(x)).name != x for x in names.values()):
            raise CheckpointError(f"{_INDEX} of {self} must give a file beside it for each tensor")
        return [self._shard(name) for name in sorted(set(names.values()))]

    def _shard(self, name: str) -> Path:
        if (path := self._file(name)) is None:
            raise CheckpointError(f"{self} lacks the shard {name}; fetch it again")
        return path

    def tensors(self) -> list[Tensor]:
        return [tensor for path in self.files() for tensor in tensors_in(path)]


def _mistake(error: json.JSONDecodeError) -> str:
    """What is wrong and where. Python before 3.13 blames the bracket after a spare comma."""
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if before.endswith(",") and after.startswith(("}", "]")):
        error = json.JSONDecodeError("Illegal trailing comma", error.doc, len(before) - 1)
    near = error.doc.split("\n")[error.lineno - 1][max(error.colno - 40, 0) : error.colno + 20]
    what = error.msg.removesuffix(" at")
    return f"{what} at line {error.lineno}, column {error.colno}, near {near.strip()!r}"
