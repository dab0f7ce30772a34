"""ATen operators and their arguments, as the rules know them."""

from collections.abc import Sequence
from typing import Any

import torch

# An array has no device or strides of its own, and a pass has its own random key.
_IGNORED = {"layout", "device", "pin_memory", "memory_format", "non_blocking", "generator"}


def name_of(operator: Any) -> str:
    """Its key among the rules."""
    return str(operator).removeprefix("aten.").removesuffix(".default")


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def all_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments of a call in the schema's order, with its defaults."""
    values = []
    for index, formal in enumerate(operator._schema.arguments):
        default = None if formal.name == "dtype" else formal.default_value
        value = args[index] if index < len(args) else kwargs.get(formal.name, default)
        if formal.N and isinstance(value, int):  # one number may stand for a list
            value = [value] * formal.N
        if formal.name not in _IGNORED:
            values.append(value)
    return values
