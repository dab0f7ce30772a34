"""The settings in a user's object, to compare on loading. Text may be secret, so it is hashed."""

import enum
import hashlib
import inspect
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fluxlike.core.mappings import attributes_of, opened
from fluxlike.core.names import code, name_of
from fluxlike.core.tree import join

_DEPTH = 6
_MOST_ITEMS = 256  # a longer container, such as a vocabulary, counts as one setting


def settings_of(value: Any) -> dict[str, str]:
    """By dotted path, each number as it is written, and a digest of each text."""
    return dict(_settings(value, "", ()))


def _digest(text: str) -> str:
    return "#" + hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:8]


def _settings(value: Any, path: str, above: tuple[int, ...]) -> Iterator[tuple[str, str]]:
    if isinstance(value, enum.Enum | str | bytes | np.dtype | range):
        yield path, _digest(str(value))
    elif isinstance(value, int | float | complex | np.number | np.bool_ | None) or name_of(value):
        yield path, code(value)
    elif id(value) not in above and len(above) < _DEPTH:
        pairs, above = _contents(value), (*above, id(value))
        inner = [x for name, item in pairs for x in _settings(item, join(path, name), above)]
        if isinstance(value, set | frozenset) or len(pairs) > _MOST_ITEMS:
            yield path, _digest(repr(sorted(inner)))
        else:
            yield from inner


def _contents(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        found = opened(value)
        return [(_name(key), item) for key, item in found[1].items()] if found else []
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if isinstance(value, set | frozenset):
        return [("", item) for item in value]
    is_code = inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
    if is_code or isinstance(value, logging.Logger):
        return []
    attributes = attributes_of(value)
    if "__wrapped__" in attributes:  # a decorated function
        return []
    return [(name, item) for name, item in attributes.items() if not name.startswith("_")]


def _name(key: Any) -> str:
    if isinstance(key, str) and key.isidentifier():
        return key
    return ",".join(text for _, text in _settings(key, "", ()))
