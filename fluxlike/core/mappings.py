"""Taking a mapping of any class apart, and making another like it around new values."""

import collections
import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from fluxlike.core.errors import InputTypeError

_SCALARS = str | bytes | int | float | complex | None


@dataclasses.dataclass(frozen=True)
class _Mirror:
    """An attribute that is the value of one key."""

    key: Any


@dataclasses.dataclass(frozen=True, eq=False)
class _Kept:
    """An attribute that does not hold the items."""

    value: Any

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Kept) or type(self.value) is not type(other.value):
            return False
        try:
            return self.value is other.value or bool(self.value == other.value)
        except (TypeError, ValueError):  # its == gives no truth value
            return False

    def __hash__(self) -> int:
        return hash(type(self.value))


@dataclasses.dataclass(frozen=True)
class Shell:
    """A mapping without its values, from which another like it can be made.

    Attributes:
        cls: Its class.
        base: The built-in class that makes a blank one, or None if only its constructor can.
        attributes: What each is: a mirror, kept, the shell of a store for all the items, or None
            for the mapping itself.
    """

    cls: Any
    base: Any
    attributes: tuple[tuple[str, "_Mirror | _Kept | Shell | None"], ...]

    def around(self, items: dict) -> Any:
        """A new mapping with these items."""
        made = self._constructed(items) if self.base is None else self.base.__new__(self.cls)
        if isinstance(made, dict) and self.base is not None:
            for key, item in items.items():
                self.base.__setitem__(made, key, item)
        for name, role in self.attributes:
            match role:
                case _Mirror(key):
                    value = items[key]
                case _Kept(kept):
                    value = copy.copy(kept) if type(kept) in (list, dict, set) else kept
                case Shell():
                    value = role.around(items)
                case None:
                    value = made
            object.__setattr__(made, name, value)
        return made

    def _constructed(self, items: dict) -> Any:
        try:
            if _holds(made := self.cls(dict(items)), items):
                return made
        except Exception:  # a constructor of the user's can raise anything
            pass
        raise InputTypeError(
            f"a {self.cls.__name__} cannot be made again with other values, since "
            f"{self.cls.__name__}(a_dict) does not give them back. Pass dict(x) instead"
        )

    def kept(self) -> Iterator[tuple[str, Any]]:
        """The attributes that go into every new mapping as they are."""
        for name, role in self.attributes:
            if isinstance(role, Shell):
                yield from role.kept()
            elif isinstance(role, _Kept):
                yield name, role.value


def attributes_of(value: Any) -> dict[str, Any]:
    """What an object keeps in its `__dict__` and its slots."""
    state: Any = object.__getstate__(value)
    parts = state if isinstance(state, tuple) else (state,)
    return {name: item for part in parts if part for name, item in dict.items(part)}


def _holds(store: Any, items: dict) -> bool:
    return (
        issubclass(type(store), Mapping)
        and len(store) == len(items)
        and all(key in store and store[key] is item for key, item in items.items())
    )


def _role(mapping: Mapping, items: dict, name: str, value: Any) -> Any:
    if value is mapping:
        return None
    if name in items and items[name] is value:
        return _Mirror(name)
    if _holds(value, items):
        return _shell(value, items)
    # Equal scalars may be one object by chance.
    keys = [] if isinstance(value, _SCALARS) else [k for k, x in items.items() if x is value]
    return _Mirror(keys[0]) if keys else _Kept(value)


def _dict_class(mapping: Mapping) -> Any:
    return next((x for x in (collections.OrderedDict, dict) if isinstance(mapping, x)), None)


def _shell(mapping: Mapping, items: dict) -> Shell:
    base, attributes = _dict_class(mapping), attributes_of(mapping)
    if isinstance(mapping, collections.defaultdict):
        attributes["default_factory"] = mapping.default_factory
    if type(mapping).__dictoffset__ and object.__getattribute__(mapping, "__dict__") is mapping:
        attributes = {"__dict__": mapping}
    roles = {name: _role(mapping, items, name, value) for name, value in attributes.items()}
    mirrored = {role.key for role in roles.values() if isinstance(role, _Mirror)}
    has_store = any(isinstance(role, Shell) for role in roles.values())
    if base or has_store or (items and mirrored == items.keys()):
        return Shell(type(mapping), base or object, tuple(roles.items()))
    # Where it keeps its values is unknown, so any attribute but a scalar might hold the old ones.
    scalars = [(name, roles[name]) for name, x in attributes.items() if isinstance(x, _SCALARS)]
    return Shell(type(mapping), None, tuple(scalars))


def opened(mapping: Mapping) -> tuple[Shell, dict] | None:
    """A mapping's shell and its items, or None if they cannot be read."""
    base = _dict_class(mapping)
    try:
        items = dict(base.items(mapping) if base else mapping.items())
        return _shell(mapping, items), items
    except Exception:  # such as a config with a value that is still missing
        return None
