"""The structure around a module's input and output tensors, as JSON.

A pattern is `{"tensor": index}`, `{"fixed": value}`, `{"list": [pattern]}`, `{"tuple": [pattern]}`,
`{"dict": [[key, pattern]]}` or `{"named": [[field, pattern]]}`.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from fluxlike.core.errors import InputTypeError

Pattern = dict[str, Any]


def _pairs(value: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return None


def pattern_of(value: Any, name: str, is_tensor: Callable[[Any], bool], found: dict) -> Pattern:
    """A value's pattern. Its tensors are added to `found`, by name."""

    def inner(pairs: Any) -> list[list]:
        return [[key, pattern_of(x, f"{name}[{key!r}]", is_tensor, found)] for key, x in pairs]

    if is_tensor(value):
        found[name] = value
        return {"tensor": len(found) - 1}
    if isinstance(value, bool | int | float | str | None):
        return {"fixed": value}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return {"named": inner(zip(value._fields, value, strict=True))}
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        return {"named": inner(_pairs(value))}
    if isinstance(value, tuple | list):
        kind = "list" if isinstance(value, list) else "tuple"
        return {kind: [pattern for _, pattern in inner(enumerate(value))]}
    if (pairs := _pairs(value)) is not None and all(isinstance(k, str | int) for k, _ in pairs):
        return {"dict": inner(pairs)}
    kind = type(value).__name__
    fix = "Pass use_cache=False" if "Cache" in kind else "Wrap the module in one that converts it"
    raise InputTypeError(
        f"{name} is a {kind}, but only tensors, plain values and containers of them can go in "
        f"and out. {fix}"
    )


@functools.cache
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Named", fields)


def filled(pattern: Pattern, tensors: Sequence[Any]) -> Any:
    """Undo `pattern_of`."""
    ((kind, content),) = pattern.items()
    if kind in ("tensor", "fixed"):
        return tensors[content] if kind == "tensor" else content
    if kind in ("list", "tuple"):
        items = [filled(item, tensors) for item in content]
        return items if kind == "list" else tuple(items)
    named = {key: filled(item, tensors) for key, item in content}
    return named if kind == "dict" else _named_tuple(tuple(named))(**named)


def tensors_in(value: Any, name: str, pattern: Pattern) -> Iterator[tuple[str, Any]]:
    """What an argument has where a pattern has tensors, by name. All else must be as it was."""
    ((kind, content),) = pattern.items()
    if kind == "tensor" and value is not None:
        yield name, value
        return
    if kind == "fixed" and isinstance(value, bool | int | float | str | None) and value == content:
        return
    if kind in ("list", "tuple", "named") and isinstance(value, list | tuple):
        value = dict(enumerate(value)) if kind != "named" else _by_field(content, value)
    expected = dict(enumerate(content)) if kind in ("list", "tuple") else None
    expected = dict(content) if kind in ("dict", "named") else expected
    given = dict(_pairs(value) or ())
    if expected is None or _pairs(value) is None or given.keys() != expected.keys():
        was = repr(content) if kind == "fixed" else f"a {kind}"
        was += f" with the items {list(expected)}" if expected is not None else ""
        raise InputTypeError(
            f"{name} was {was} when the module was traced, and only the values and sizes of "
            f"tensors can change; got {value!r:.60}. Trace it again with such an example"
        )
    for key, item in expected.items():
        yield from tensors_in(given[key], f"{name}[{key!r}]", item)


def _by_field(content: list, value: Sequence[Any]) -> Any:
    fields = [field for field, _ in content]
    return dict(zip(fields, value, strict=True)) if len(fields) == len(value) else value
