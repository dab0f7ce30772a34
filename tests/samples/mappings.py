"""Mappings of every kind, each made from a dict."""

import collections
import types
from collections.abc import Mapping


class Mirrored(dict):
    """Each item is an attribute too, and the constructor is not `dict`'s."""

    def __init__(self, name, **items):
        super().__init__(items)
        vars(self).update(items, name=name)


class OwnDict(dict):
    def __init__(self, items):
        super().__init__(items)
        self.__dict__ = self


class ReadOnly(Mapping):
    __slots__ = ("_items",)

    def __init__(self, items):
        self._items = dict(items)

    def __getitem__(self, key):
        return dict(self._items)[key]

    def __iter__(self):
        return iter(dict(self._items))

    def __len__(self):
        return len(self._items)


class Pairs(ReadOnly):
    def __init__(self, items):
        self._items = tuple(items.items())


class Encoded(collections.UserDict):
    """Like a tokenizer's output."""

    def __init__(self, items):
        super().__init__(items)
        self.offsets = [(0, 1)]

    def __getattr__(self, name):
        try:
            return self.data[name]
        except KeyError:
            raise AttributeError(name) from None


KINDS = {
    "dict": dict,
    "UserDict": collections.UserDict,
    "OrderedDict": collections.OrderedDict,
    "defaultdict": lambda items: collections.defaultdict(list, items),
    "ChainMap": collections.ChainMap,
    "MappingProxyType": types.MappingProxyType,
    "mirrored": lambda items: Mirrored("first", **items),
    "its own __dict__": OwnDict,
    "read-only": ReadOnly,
    "pairs": Pairs,
    "encoded": Encoded,
}
