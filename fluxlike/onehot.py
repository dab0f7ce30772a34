"""One-hot arrays that store only their indices, and the way from labels to them and back."""

import functools
import math
import numbers
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.core import checks
from fluxlike.core.arrays import as_array, host_or_jax, is_inexact, is_traced, narrow
from fluxlike.core.errors import ShapeError, public
from fluxlike.core.names import named

__all__ = ["OneHotArray", "onecold", "onehot", "onehotbatch"]

Labels = int | Sequence[Any] | np.ndarray | jax.Array
_NO_DEFAULT: Any = type("NoDefault", (), {"__repr__": lambda _: "<none>"})()


def _dense_operator(op: Callable[[Any, Any], Any], *, reflected: bool = False) -> Any:
    def method(self: "OneHotArray", other: Any) -> Any:
        if not isinstance(other, numbers.Number | list | tuple) and not hasattr(other, "shape"):
            return NotImplemented
        other = other if isinstance(other, numbers.Number) else as_array(other)
        return op(other, self.dense()) if reflected else op(self.dense(), other)

    return method


@named
@jax.tree_util.register_pytree_with_keys_class
class OneHotArray:
    """A float32 array of shape `(*indices.shape, count)` with a single 1 along its last axis.

    Only `indices` is stored. It acts as an array, and `x @ matrix` looks rows up.

    Examples:
        >>> y = fl.OneHotArray([2, 0], 3)
        >>> (y @ jnp.array([10.0, 20.0, 30.0])).tolist()
        [30.0, 10.0]
    """

    __slots__ = ("count", "indices")
    __array_priority__ = 1000  # NumPy's operators defer to ours, which stay on the device
    dtype = np.dtype(np.float32)

    def __init__(self, indices: Any, count: int) -> None:
        self.count = checks.integer("count", count)
        indices = host_or_jax(indices, "indices")
        checks.in_range(indices, self.count, "class")
        self.indices = jnp.array(indices, jnp.int32)

    def tree_flatten_with_keys(self) -> tuple[list, int]:
        return [(jax.tree_util.GetAttrKey("indices"), self.indices)], self.count

    @classmethod
    def tree_unflatten(cls, count: int, children: Sequence[Any]) -> "OneHotArray":
        made = object.__new__(cls)
        made.count, (made.indices,) = count, children
        return made

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.indices.shape, self.count)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def dense(self) -> jax.Array:
        """The full array, on the same device."""
        indices = jnp.asarray(self.indices)[..., None]
        hot = indices == jax.lax.broadcasted_iota(jnp.int32, self.shape, self.ndim - 1)
        return jnp.where(checks.within(indices, self.count), hot, jnp.nan).astype(self.dtype)

    __jax_array__ = dense

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        hot = np.asarray(self.indices)[..., None] == np.arange(self.count)
        return hot.astype(dtype or self.dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in self.__slots__ or not hasattr(jax.Array, name):
            raise AttributeError(f"OneHotArray has no attribute {name!r}")
        return getattr(self.dense(), name)

    def tolist(self) -> list:
        return np.asarray(self).tolist()

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(self.dense())

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        """A `OneHotArray` if the last axis stays whole, and a plain array otherwise."""
        items = index if isinstance(index, tuple) else (index,)
        items = tuple(np.asarray(x) if isinstance(x, list) else x for x in items)
        if not is_traced(*items):  # JAX would clamp an index that is out of range
            np.broadcast_to(0, self.shape)[jax.device_get(items)]
        items = items[:-1] if items and items[-1] is ... else items
        used = sum(
            x.ndim if getattr(x, "dtype", None) == np.bool_ else x is not None for x in items
        )
        reaches_end = used >= self.ndim or any(x is ... for x in items)
        if reaches_end and isinstance(items[-1], slice) and items[-1] == slice(None):
            items = items[:-1]
        elif reaches_end:
            return self.dense()[items]
        return self.tree_unflatten(self.count, [self.indices[items]])

    def __matmul__(self, other: Any) -> jax.Array:
        table = as_array(other)
        if table.ndim > 2:
            return self.dense() @ table
        if table.shape[:1] != (self.count,):
            raise ShapeError(f"cannot multiply a one-hot array {self.shape} by shape {table.shape}")
        good = jnp.all(checks.within(self.indices, self.count))
        rows = jnp.take(table, self.indices, axis=0, mode="clip")
        return checks.poison(rows, good) if is_inexact(rows) else rows

    def __neg__(self) -> jax.Array:
        return -self.dense()

    __add__, __radd__ = _dense_operator(operator.add), _dense_operator(operator.add)
    __mul__, __rmul__ = _dense_operator(operator.mul), _dense_operator(operator.mul)
    __sub__ = _dense_operator(operator.sub)
    __rsub__ = _dense_operator(operator.sub, reflected=True)
    __truediv__ = _dense_operator(operator.truediv)
    __rtruediv__ = _dense_operator(operator.truediv, reflected=True)
    __pow__ = _dense_operator(operator.pow)
    __rpow__ = _dense_operator(operator.pow, reflected=True)
    __rmatmul__ = _dense_operator(operator.matmul, reflected=True)
    __eq__, __ne__ = _dense_operator(operator.eq), _dense_operator(operator.ne)
    __lt__, __le__ = _dense_operator(operator.lt), _dense_operator(operator.le)
    __gt__, __ge__ = _dense_operator(operator.gt), _dense_operator(operator.ge)
    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        if is_traced(self.indices) or not isinstance(self.indices, jax.Array | np.ndarray):
            return f"OneHotArray({self.indices!r}, {self.count})"
        values = np.asarray(jax.device_get(self.indices))
        return (
            f"OneHotArray({np.array2string(values, separator=', ', prefix=' ' * 12)}, {self.count})"
        )


class _Labels:
    """A set of labels, with a look-up that is as fast as their type allows."""

    def __init__(self, labels: Labels) -> None:
        if isinstance(labels, numbers.Integral):
            labels = range(checks.integer("the count of labels", labels))
        if isinstance(labels, set | frozenset) or not hasattr(labels, "__len__") or not len(labels):
            raise TypeError(
                f"labels must be a count or an ordered, non-empty sequence; got {labels!r:.60}"
            )
        arrayed = isinstance(labels, jax.Array | np.ndarray)
        self.items: list[Any] = jax.device_get(labels).tolist() if arrayed else list(labels)  # type: ignore[arg-type]
        self.numeric = all(isinstance(item, numbers.Real) for item in self.items)
        self._positions: dict[Any, int] | None
        try:
            self._positions = {item: i for i, item in reversed(list(enumerate(self.items)))}
        except TypeError:
            self._positions = None
        for position, item in enumerate(self.items):
            if self.find(item) != position:
                raise ValueError(f"the label {item!r} is repeated; each label must appear once")

    def find(self, x: Any) -> int:
        """The position of a label, or -1."""
        if self._positions is not None and not isinstance(x, list | dict | set):
            return self._positions.get(x, -1)
        return next((i for i, item in enumerate(self.items) if item == x), -1)

    def find_all(self, xs: Any) -> Any:
        """Nested lists of positions. A list or tuple that is no label is an axis."""
        xs = jax.device_get(xs).tolist() if hasattr(xs, "tolist") else xs
        position = self.find(xs)
        return (
            [*map(self.find_all, xs)] if position < 0 and isinstance(xs, list | tuple) else position
        )

    def search(self, xs: Any) -> Any:
        """Positions for an array of numbers, found where the array is."""
        xp = jnp if isinstance(xs, jax.Array) else np
        values = np.asarray(self.items)
        if values.dtype.kind == "f" and is_inexact(xs):
            values = values.astype(xs.dtype)  # so that 0.1 in float32 matches the label 0.1
        order = np.argsort(values).astype(np.int32)
        ordered = xp.asarray(narrow(values[order], "labels") if xp is jnp else values[order])
        at = xp.minimum(xp.searchsorted(ordered, xs), len(order) - 1)
        return xp.where(ordered[at] == xs, xp.asarray(order)[at], -1)

    def unknown(self, x: Any, where: str = "") -> ValueError:
        shown = repr(self.items) if len(self.items) <= 12 else f"{repr(self.items[:12])[:-1]}, ...]"
        return ValueError(f"{x!r}{where} is not among the labels {shown}. Add it, or pass default=")


def _encode(xs: Any, labels: _Labels, default: Any) -> OneHotArray:
    is_numbers = isinstance(xs, jax.Array) or (
        isinstance(xs, np.ndarray) and xs.dtype.kind in "biuf"
    )
    if labels.numeric and is_numbers:
        indices = labels.search(xs)
    else:
        try:
            indices = np.asarray(labels.find_all(xs), np.int32)
        except ValueError:
            raise ShapeError(
                "the sequences differ in length; pad them to one length first"
            ) from None
    if default is not _NO_DEFAULT:
        fallback = labels.find(default)
        if fallback < 0:
            raise ValueError(f"the default {default!r} must itself be one of the labels")
        indices = indices + (indices < 0) * (fallback + 1)
    elif not is_traced(indices) and len(missing := np.argwhere(jax.device_get(indices) < 0)):
        where = tuple(map(int, missing[0]))
        value = functools.reduce(operator.getitem, where, xs)
        value = jax.device_get(value).item() if hasattr(value, "item") else value
        raise labels.unknown(
            value, f" at position {where[0] if len(where) == 1 else where}" if where else ""
        )
    return OneHotArray.tree_unflatten(len(labels.items), [jnp.asarray(indices, jnp.int32)])


@public
def onehot(x: Any, labels: Labels, default: Any = _NO_DEFAULT) -> OneHotArray:
    """A one-hot vector for one label. `labels` is a count or a sequence, matched by `==`.

    An unknown `x` is an error, unless `default` names the label to use for it.

    Examples:
        >>> fl.onehot("b", ["a", "b", "c"]).tolist()
        [0.0, 1.0, 0.0]
    """
    encoded = _encode(x, _Labels(labels), default)
    if encoded.ndim != 1:
        raise ShapeError(f"onehot takes one label, got shape {encoded.shape[:-1]}; use onehotbatch")
    return encoded


@public
def onehotbatch(xs: Any, labels: Labels, default: Any = _NO_DEFAULT) -> OneHotArray:
    """A one-hot array of shape `(*xs.shape, len(labels))`. A string is a sequence of letters.

    Examples:
        >>> fl.onehotbatch("abca", "abc")
        OneHotArray([0, 1, 2, 0], 3)
    """
    if not isinstance(xs, jax.Array | np.ndarray):
        if not isinstance(xs, Iterable):
            raise TypeError(f"onehotbatch takes a sequence of labels, got {xs!r:.60}; use onehot")
        xs = list(xs)
    return _encode(xs, _Labels(labels), default)


@public
def onecold(y: Any, labels: Labels | None = None) -> Any:
    """The label of the largest score along the last axis.

    With no labels, or numeric ones, the result is an array on `y`'s device. Other labels give
    nested lists. A NaN score is an error; under `jit` it gives -1, or NaN for float labels.

    Examples:
        >>> fl.onecold([[0.2, 0.8], [0.9, 0.1]], ["cat", "dog"])
        ['dog', 'cat']
    """
    scores = y if isinstance(y, OneHotArray) else as_array(y, "the scores")
    known = None if labels is None else _Labels(labels)
    if not scores.ndim or not scores.shape[-1] or (known and scores.shape[-1] != len(known.items)):
        expected = f"{len(known.items)} scores, one for each label," if known else "scores"
        raise ShapeError(f"onecold expected {expected} on the last axis, got shape {scores.shape}")
    if isinstance(scores, OneHotArray):
        indices = jnp.asarray(scores.indices)
    else:
        indices = jnp.where(jnp.isnan(scores).any(-1), -1, jnp.argmax(scores, -1))
        if not is_traced(indices) and jax.device_get((indices < 0).any()):
            where = tuple(map(int, np.argwhere(jax.device_get(jnp.isnan(scores)))[0]))
            raise ValueError(f"the score at position {where} is NaN, so there is no largest one")
    if known is None:
        return indices
    if known.numeric:
        values = as_array(known.items, "labels")
        return jnp.where(
            indices < 0, jnp.nan if is_inexact(values) else -1, values[indices]
        ).astype(values.dtype)
    if is_traced(indices):
        raise TypeError("under jit, onecold needs numeric labels; look these up outside it")
    table = np.fromiter(known.items, object, len(known.items))
    found = jax.device_get(indices)
    return table[found].tolist() if found.ndim else table[int(found)]


class _CallableModule(ModuleType):
    """Lets `fluxlike.onehot` be both this module and its function of that name."""

    __call__ = staticmethod(onehot)


sys.modules[__name__].__class__ = _CallableModule
