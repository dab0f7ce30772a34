"""One way to take any structure apart into what is static and what holds arrays.

JAX's pytrees sort dict keys, treat functions as leaves and stop at plain dataclasses. Layers,
movers and checkpoints need none of that, so they all go through this module.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
from jax import tree_util

from fluxlike.core import mappings
from fluxlike.core.closures import function_identity
from fluxlike.core.errors import InputError, InputTypeError
from fluxlike.core.names import KNOWN, name_of


@dataclasses.dataclass(eq=False)
class Slot:
    """A numbered stand-in for an array, while a structure is examined or edited."""

    index: int


@tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Tied:
    """The marker that JAX sees at the later uses of a tied array: a node with no leaves."""


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise InputTypeError(
        "a built layer's lists and dicts cannot change; make a new model with replace"
    )


class FrozenList(list):
    """A list inside a built layer."""

    append = extend = insert = pop = remove = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __reduce__(self) -> tuple:
        return FrozenList, (list(self),)


class FrozenDict(dict):
    """A dict inside a built layer."""

    update = setdefault = pop = popitem = clear = _refuse
    __setitem__ = __delitem__ = __ior__ = _refuse

    def __reduce__(self) -> tuple:
        return FrozenDict, (dict(self),)


tree_util.register_pytree_with_keys(
    FrozenList,
    lambda items: ([(tree_util.SequenceKey(i), item) for i, item in enumerate(items)], None),
    lambda _, items: FrozenList(items),
)
tree_util.register_pytree_with_keys(
    FrozenDict,
    lambda items: ([(tree_util.DictKey(key), item) for key, item in items.items()], tuple(items)),
    lambda keys, items: FrozenDict(zip(keys, items, strict=True)),
)


def is_array(value: object) -> bool:
    """Whether `value` is an array of numbers, or a stand-in for one."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "OUSTMm" and value.dtype.names is None
    return isinstance(value, jax.Array | Slot)


def is_layer(value: object) -> bool:
    """`isinstance(value, Layer)`, for the modules that `Layer` itself stands on."""
    return hasattr(type(value), "_fluxlike_layer")


def is_onehot(value: object) -> bool:
    """`isinstance(value, OneHotArray)`, for the modules that do not stand on it."""
    return hasattr(type(value), "_fluxlike_onehot")


def attribute_of(path: str) -> str:
    """The attribute that a path within a layer starts with."""
    return path.partition(".")[0]


def join(*segments: object) -> str:
    """A dotted path."""
    return ".".join(text for text in map(str, segments) if text)


class Branch(NamedTuple):
    """One level of a structure: enough to rebuild it around new items."""

    kind: str
    detail: Any
    keys: tuple
    items: tuple

    def close(self, items: Sequence[Any], *, frozen: bool = False) -> Any:
        match self.kind:
            case "tuple":
                return tuple(items)
            case "list":
                return (FrozenList if frozen else list)(items)
            case "dict":
                return (FrozenDict if frozen else dict)(zip(self.keys, items, strict=True))
            case "mapping":
                return self.detail.around(dict(zip(self.keys, items, strict=True)))
            case "onehot":
                return self.detail[0]._unchecked(items[0], self.detail[1])
            case "namedtuple":
                return self.detail._make(items)
            case "partial":
                return functools.partial(items[0], *items[1], **items[2])
            case "method":
                return MethodType(self.detail, items[0])
            case "pytree":
                return self.detail.unflatten(items)
        made = object.__new__(self.detail)
        for key, item in zip(self.keys, items, strict=True):
            object.__setattr__(made, key, item)
        return made


def _is_mapping(node: Any) -> bool:
    """Whether to open a node by its keys. A pytree or a dataclass has said what its parts are."""
    kind = type(node)
    if kind in (collections.OrderedDict, collections.defaultdict):
        return True
    if not issubclass(kind, Mapping) or tree_util.is_tree_node(kind):
        return False
    return not dataclasses.is_dataclass(kind) or (isinstance(node, dict) and len(node) > 0)


def branch(node: Any) -> Branch | None:
    """Open one level of a container. Arrays, layers and unknown objects give None."""
    kind = type(node)
    if node is None or kind is Slot or is_layer(node):
        return None
    if kind in (tuple, list, FrozenList):
        return Branch("tuple" if kind is tuple else "list", None, (*range(len(node)),), (*node,))
    if kind in (dict, FrozenDict):
        return Branch("dict", None, tuple(node), tuple(node.values()))
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return Branch("namedtuple", kind, node._fields, tuple(node))
    if kind is functools.partial:
        items = (node.func, node.args, node.keywords)
        return Branch("partial", None, ("func", "args", "keywords"), items)
    if kind is MethodType:
        return Branch("method", node.__func__, ("self",), (node.__self__,))
    if is_onehot(node):
        return Branch("onehot", (kind, node.count), ("indices",), (node.indices,))
    if _is_mapping(node) and (found := mappings.opened(node)):
        return Branch("mapping", found[0], tuple(found[1]), tuple(found[1].values()))
    if tree_util.is_tree_node(kind):
        visits = itertools.count()  # only the first visit opens it, even if it contains itself
        pairs, treedef = tree_util.tree_flatten_with_path(node, lambda _: next(visits) > 0)
        keys = tuple(tree_util.keystr(path, simple=True) for path, _ in pairs)
        return Branch("pytree", treedef, keys, tuple(item for _, item in pairs))
    if dataclasses.is_dataclass(kind):
        declared = [field.name for field in dataclasses.fields(node) if hasattr(node, field.name)]
        keys = tuple(dict.fromkeys([*declared, *getattr(node, "__dict__", ())]))
        return Branch("dataclass", kind, keys, tuple(getattr(node, key) for key in keys))
    return None


def map_items(f: Callable[[Any, Any], Any], node: Any) -> Any:
    """A container with `f(key, item)` for its items. If none changes, it is the same object."""
    opened = branch(node)
    if opened is None:
        return node
    items = list(map(f, opened.keys, opened.items))
    unchanged = all(new is old for new, old in zip(items, opened.items, strict=True))
    return node if unchanged else opened.close(items)


def _fingerprint(value: Any) -> Any:
    """A key that is equal for two static values only if they compile to the same program."""
    if isinstance(value, FunctionType):
        return function_identity(value)
    if isinstance(value, np.ndarray):
        return value.dtype, value.tolist()
    if opened := branch(value):
        return *opened[:3], [*map(_fingerprint, opened.items)]
    return type(value), value  # 1, 1.0 and True are equal, but do not compute alike


class Static:
    """A value with no arrays in it."""

    __slots__ = ("_print", "value")

    def __init__(self, value: Any) -> None:
        self.value, self._print = value, _fingerprint(value)

    def __eq__(self, other: object) -> bool:
        try:
            return isinstance(other, Static) and bool(self._print == other._print)
        except (TypeError, ValueError):  # an object whose == gives no truth value
            return False

    def __repr__(self) -> str:
        return repr(self.value)

    def __hash__(self) -> int:
        return hash(type(self.value))

    def __reduce__(self) -> tuple:
        return Static, (_by_name(self.value),)


class _Named(NamedTuple):
    """A known function in a pickle, by its name."""

    name: str

    def __reduce__(self) -> tuple:
        return _known, (self.name,)


def _known(name: str) -> Any:
    return KNOWN[name]


def _by_name(value: Any) -> Any:
    """JAX's own functions do not survive pickling, but their names do."""
    if isinstance(value, functools.partial):
        return value
    name = name_of(value)
    return _Named(name) if name else map_items(lambda _, item: _by_name(item), value)


Skeleton = Branch | Static | None  # None marks the place of an array or a layer


def split(tree: Any, *, frozen: bool = False) -> tuple[Skeleton, list[tuple[str, Any]]]:
    """The static skeleton of `tree`, and its parts, which are arrays and layers, by path."""
    parts: list[tuple[str, Any]] = []
    return _split(tree, "", parts, (), frozen), parts


def _split(node: Any, path: str, parts: list, above: tuple[int, ...], frozen: bool) -> Skeleton:
    if is_array(node) or is_layer(node):
        parts.append((path, node))
        return None
    opened = branch(node)
    if opened is None:
        return Static(node)
    if id(node) in above:
        raise InputError(f"{path} contains itself; a structure must not have cycles")
    pairs = zip(opened.keys, opened.items, strict=True)
    items = [_split(x, join(path, key), parts, (*above, id(node)), frozen) for key, x in pairs]
    values = [item.value for item in items if isinstance(item, Static)]
    if len(values) < len(items) or (frozen and not above):  # a layer's attributes stay a branch
        return opened._replace(items=tuple(items))
    if frozen and opened.kind in ("tuple", "list", "dict"):
        return Static(opened.close(values, frozen=True))
    return Static(node)


def fill(skeleton: Skeleton, parts: Iterator[Any], *, frozen: bool = False) -> Any:
    """Undo `split`."""
    if skeleton is None:
        return next(parts)
    if isinstance(skeleton, Static):
        return skeleton.value
    items = [fill(item, parts, frozen=frozen) for item in skeleton.items]
    return skeleton.close(items, frozen=frozen)


def statics(skeleton: Skeleton, path: str = "") -> Iterator[tuple[str, Any]]:
    """Every static value in a skeleton, with its path."""
    if isinstance(skeleton, Static):
        opened = branch(skeleton.value)
        if opened is None:
            yield path, skeleton.value
        else:
            yield from statics(opened._replace(items=tuple(map(Static, opened.items))), path)
    elif skeleton is not None:
        if skeleton.kind == "pytree":
            yield path, skeleton.detail.node_data()[1]
        elif skeleton.kind == "mapping":
            yield from ((join(path, name), value) for name, value in skeleton.detail.kept())
        for key, item in zip(skeleton.keys, skeleton.items, strict=True):
            if item is not None:
                yield from statics(item, join(path, key))
