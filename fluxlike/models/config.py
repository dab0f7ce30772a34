"""The fields of a Hugging Face `config.json`, checked as they are read."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from fluxlike import layers
from fluxlike.core.errors import CheckpointError
from fluxlike.inputs import checks

_ACTIVATIONS = {
    **dict.fromkeys(["gelu", "gelu_python"], layers.gelu_erf),
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_accurate"], layers.gelu),
    **dict.fromkeys(["gelu_pytorch_tanh", "gelu_python_tanh"], layers.gelu),
    **{"silu": layers.swish, "linear": layers.identity, "leaky_relu": layers.leakyrelu},
    **{name: getattr(layers, name) for name in "hardswish mish relu relu6 sigmoid swish".split()},
    "tanh": layers.tanh,
}


@dataclasses.dataclass(frozen=True)
class Config:
    """A config's fields, and the name of its `source` for errors.

    `integer`, `real` and the like check a field. If it is absent or null they take their `default`,
    and without one they raise.
    """

    fields: Mapping[str, Any]
    source: str = "the model"

    def get(self, name: str, default: Any = None) -> Any:
        value = self.fields.get(name)
        return default if value is None else value

    def updated(self, **changes: Any) -> "Config":
        return Config({**self.fields, **changes}, self.source)

    def with_defaults(self, **defaults: Any) -> "Config":
        """Values for the fields that are absent. A null may mean something else, and stays."""
        return Config({**defaults, **self.fields}, self.source)

    def without(self, *names: str) -> "Config":
        return Config({k: x for k, x in self.fields.items() if k not in names}, self.source)

    def moved(self, **names: str) -> "Config":
        """With fields renamed: `moved(old="new")` puts any value of `old` in `new`."""
        found = {new: self.fields[old] for old, new in names.items() if old in self.fields}
        return self.without(*names).updated(**found)

    def public(self) -> dict[str, Any]:
        """The fields that belong in a file. Ours, and Transformers' own, start with `_`."""
        return {name: x for name, x in self.fields.items() if not name.startswith("_")}

    def text(self) -> str:
        return json.dumps(self.fields, sort_keys=True)

    def refusal(self, name: str, reason: str) -> CheckpointError:
        return CheckpointError(
            f"the config of {self.source} has {name}={self.fields.get(name)!r:.200}, but {reason}"
        )

    def require(self, what: str, **allowed: list[Any]) -> None:
        """Refuse a setting that our model lacks. An absent one counts as None."""
        for name, values in allowed.items():
            if self.fields.get(name) not in values:
                raise CheckpointError(
                    f"{self.source} is not {what}: its config has "
                    f"{name}={self.fields.get(name)!r:.200}, where {values[0]!r} is needed. Write "
                    "the model yourself, and fill it with load_torch"
                )

    def _checked(self, check: Callable[[str, Any], Any], name: str, default: Any) -> Any:
        try:
            return check(name, self.get(name, default))
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"in the config of {self.source}, {error}") from None

    def integer(self, name: str, default: int | None = None, *, least: int = 1) -> int:
        return self._checked(functools.partial(checks.integer, least=least), name, default)

    def real(self, name: str, default: float | None = None) -> float:
        return self._checked(checks.real, name, default)

    def rate(self, name: str, default: float = 0.0) -> float:
        return self._checked(functools.partial(checks.real, high=1), name, default)

    def flag(self, name: str) -> bool:
        return self._checked(checks.flag, name, False)

    def pair(self, name: str) -> tuple[int, ...]:
        """A height and a width, from both or from one number."""
        return self._checked(functools.partial(checks.per_axis, rank=2), name, None)

    def choice(self, name: str, options: Mapping[str, Any]) -> Any:
        if not isinstance(value := self.get(name), str) or value not in options:
            raise self.refusal(name, f"fluxlike has only {', '.join(options)}")
        return options[value]

    def activation(self, name: str) -> Callable[..., Any]:
        return self.choice(name, _ACTIVATIONS)

    def padding(self) -> int | None:
        """The row of the embedding that gets no gradient. A negative one counts from the end."""
        if self.get("pad_token_id") is None:
            return None
        vocab = self.integer("vocab_size")
        if (index := self.integer("pad_token_id", least=-vocab)) >= vocab:
            raise self.refusal("pad_token_id", f"there are only {vocab} tokens")
        return index % vocab

    def task(self, name: str, tasks: tuple[str, ...]) -> str:
        """What follows `name` in the architecture: one of `tasks`, by default the first."""
        found = self.get("architectures") or [name + tasks[0]]
        options = [name + task for task in tasks]
        for task, option in zip(tasks, options, strict=True):
            # Older files have other capitals, as in LLaMAForCausalLM.
            if isinstance(found, list) and str(found[0]).lower() == option.lower():
                return task
        raise self.refusal("architectures", f"fluxlike has only {', '.join(options)}")

    def labels(self) -> dict[int, str]:
        """The classes' names by number, in order, as Transformers reads them."""
        given = self.get("id2label", {})
        if not isinstance(given, dict) or not all(re.fullmatch(r"-?\d+", key) for key in given):
            raise self.refusal("id2label", "it must map numbers to names, as {0: 'no', 1: 'yes'}")
        count = self.integer("num_labels", len(given) or 2, least=0)
        if count != len(given):
            return {index: f"LABEL_{index}" for index in range(count)}
        return {int(key): given[key] for key in sorted(given, key=int)}

    def classes(self) -> int:
        return self.integer("num_labels", len(self.labels()))

    def with_classes(self, count: int) -> "Config":
        """For a new classifier, whose classes have no names yet."""
        labels = {str(index): f"LABEL_{index}" for index in range(count)}
        return self.without("num_labels", "label2id", "problem_type").updated(id2label=labels)
