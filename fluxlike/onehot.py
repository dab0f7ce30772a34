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
from numpy.lib.array_utils import normalize_axis_tuple

from fluxlike.core.arrays import is_fixed, is_traced
from fluxlike.core.errors import InputError, InputTypeError, ShapeError, public
from fluxlike.core.names import named
from fluxlike.core.tree import is_array
from fluxlike.inputs import checks, value_checks
from fluxlike.inputs.convert import as_array, as_float, exact, from_foreign, host_or_jax, is_foreign
from fluxlike.inputs.labels import Labels, LabelSet
from fluxlike.kernels.precision import look_up, matmul

__all__ = ["OneHotArray", "onecold", "onehot", "onehotbatch"]

_OF_THE_INDICES = ("committed", "device", "devices", "is_deleted", "is_ready")
_EMPTY_AXES = (0, 0, 0, 0)
_SPOILT = -2  # an index that a JAX function has computed on; -1 is an unknown label
_COMPUTED_ON = (
    "a JAX function computed on a one-hot array's indices, or on its last axes, which would "
    "change its classes. Use fluxlike.fmap or fluxlike.vmap, or pass x.dense()"
)
_NO_DEFAULT: Any = type("NoDefault", (), {"__repr__": lambda _: "<none>"})()


def _dense_operator(op: Callable[[Any, Any], Any], *, reflected: bool = False) -> Any:
    def method(self: "OneHotArray", other: Any) -> Any:
        if not isinstance(other, numbers.Number | list | tuple) and not hasattr(other, "shape"):
            return NotImplemented
        other = other if isinstance(other, numbers.Number) else as_array(other)
        return op(other, self.dense()) if reflected else op(self.dense(), other)

    return method


def _entries(indices: jax.Array, columns: Any, count: int) -> jax.Array:
    """Entries of a one-hot array. A label that was unknown under `jit` has a row of NaN."""
    return jnp.where(value_checks.within(indices, count), indices == columns, jnp.nan).astype(
        jnp.float32
    )


@functools.partial(jax.jit, static_argnums=1)
def _dense(indices: jax.Array, count: int) -> jax.Array:
    columns = jax.lax.broadcasted_iota(jnp.int32, (*indices.shape, count), indices.ndim)
    return _entries(indices[..., None], columns, count)


def _index(item: Any) -> Any:
    if isinstance(item, list) and not item:
        return np.zeros(0, int)
    is_data = isinstance(item, list | range | np.ndarray) or is_foreign(item)
    return exact(item, "an index") if is_data else item


def _is_shaped(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def _check_witness(pairs: Any, witness: Any) -> None:
    """Refuse pairs whose type or shape shows that a JAX function took them for one-hot values.

    The witness is an empty boolean array that has been through the same function. Arithmetic
    changes its type, and work on the last axes changes its shape.
    """
    if witness.dtype == jax.dtypes.float0:  # JAX's tangent of integers
        return
    is_classes = witness.dtype == bool and jnp.issubdtype(pairs.dtype, jnp.integer)
    if not is_classes or witness.shape != (*pairs.shape[:-1], *_EMPTY_AXES):
        raise InputTypeError(_COMPUTED_ON)


def _computed(f: Callable[..., Any], x: Any) -> Any:
    """`f(module, x)`, which is NumPy's, concrete or a stand-in wherever `x` is."""
    if isinstance(x, np.ndarray | np.generic):
        return f(np, x)
    if isinstance(x, jax.ShapeDtypeStruct):
        return x.update(shape=jax.eval_shape(functools.partial(f, jnp), x).shape, sharding=None)
    with jax.ensure_compile_time_eval():
        return _jitted(f)(x)


@functools.cache
def _jitted(f: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(functools.partial(f, jnp))


def _paired(xp: Any, indices: Any) -> Any:
    """Each class, from 1, beside its complement. Moving keeps such pairs; computing does not."""
    return xp.stack([indices + 1, ~(indices + 1)], -1)


def _is_spoilt(xp: Any, indices: Any) -> Any:
    return (indices == _SPOILT).any()


def _unpaired(xp: Any, pairs: Any) -> Any:
    first, second = pairs[..., 0], pairs[..., 1]
    return xp.where((second == ~first) & (first >= 0), first - 1, _SPOILT)


@named
@jax.tree_util.register_pytree_with_keys_class
class OneHotArray:
    """A float32 array of shape `(*indices.shape, count)` with a single 1 along its last axis.

    Only `indices` is stored. It acts as an array. Indexing, `sum`, `mean`, `argmax` and
    `x @ matrix`, which looks rows up, work from the indices; other operations, `reshape` among
    them, give the dense array. To reshape it cheaply, reshape the labels before encoding them.

    JAX's own tree functions and transforms can move it, and pick or join along its leading axes.
    Computing with it there is an error, or under your own `jit` may give NaN: use `fmap` or `vmap`,
    or pass `dense()`.

    Args:
        indices: The position of each 1: integers from 0 to `count - 1`, in any shape.
        count: The number of classes, which is the length of the last axis.

    Examples:
        >>> y = fl.OneHotArray([2, 0], 3)
        >>> (y @ jnp.array([10.0, 20.0, 30.0])).tolist()
        [30.0, 10.0]
    """

    # It holds its indices, or JAX's leaves, and makes the one from the other when that is needed.
    __slots__ = ("_indices", "_leaves", "count")
    _fluxlike_onehot = True
    # NumPy's and pandas's operators defer to ours, which stay on the device.
    __array_priority__ = __pandas_priority__ = 10_000
    dtype = np.dtype(np.float32)

    def __init__(self, indices: Any, count: int) -> None:
        self.count = checks.integer("count", count)
        indices = host_or_jax(indices, "indices")
        value_checks.in_range(indices, self.count, "class")
        self._indices: Any = jnp.array(indices, jnp.int32)
        self._leaves: tuple = ()

    @classmethod
    def _unchecked(cls, indices: Any, count: int, leaves: tuple = ()) -> "OneHotArray":
        made = object.__new__(cls)
        made._indices, made._leaves, made.count = indices, leaves, count
        return made

    @property
    def indices(self) -> Any:
        """The position of each 1."""
        if self._indices is not None or not self._leaves:
            return self._indices
        if not _is_shaped(pairs := self._leaves[0]) or pairs.dtype == jax.dtypes.float0:
            return pairs[..., 0] if _is_shaped(pairs) else pairs
        indices = _computed(_unpaired, pairs)
        is_known = not (is_traced(indices) or isinstance(indices, jax.ShapeDtypeStruct))
        if is_known and jax.device_get(_computed(_is_spoilt, indices)):
            raise InputTypeError(_COMPUTED_ON)
        self._indices = indices
        return indices

    def tree_flatten_with_keys(self) -> tuple[list, int]:
        leaves = self._leaves or (self._indices, None)
        if not self._leaves and _is_shaped(self._indices):
            shape = (*self._indices.shape, *_EMPTY_AXES)
            witness = np.zeros(shape, bool) if is_fixed(*shape) else jnp.zeros(shape, bool)
            leaves = _computed(_paired, self._indices), witness
            self._leaves = () if is_traced(*leaves) else leaves
        keys = map(jax.tree_util.GetAttrKey, ("indices", "_witness"))
        return [*zip(keys, leaves, strict=True)], self.count

    @classmethod
    def tree_unflatten(cls, count: int, children: Sequence[Any]) -> "OneHotArray":
        made = cls._unchecked(None, count, tuple(children))
        if all(map(_is_shaped, children)):  # and not axes, shardings or the like
            _check_witness(*children)
            if is_traced(children[0]):  # later, another trace may be under way
                made._indices = made.indices
        return made

    @property
    def shape(self) -> tuple[int, ...]:
        rows = self._leaves[0].shape[:-1] if self._leaves else self._indices.shape
        return (*rows, self.count)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def dense(self) -> jax.Array:
        """Write out the zeros and ones.

        Returns:
            An ordinary float32 array `(*indices.shape, count)`, on the same device.
        """
        return _dense(self.indices, self.count)

    __jax_array__ = dense

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        indices = np.asarray(self.indices)
        hot = (indices[..., None] == np.arange(self.count)).astype(self.dtype)
        hot[~value_checks.within(indices, self.count)] = np.nan
        return hot.astype(dtype or self.dtype, copy=False)

    def __getattr__(self, name: str) -> Any:
        if name in _OF_THE_INDICES:
            return getattr(self._leaves[0] if self._indices is None else self._indices, name)
        if name.startswith("_") or name == "count" or not hasattr(jax.Array, name):
            raise AttributeError(f"OneHotArray has no attribute {name!r}")
        if name in ("sum", "mean", "argmax"):
            return functools.partial(self._reduced, name)
        return getattr(self.dense(), name)

    def _reduced(self, name: str, axis: Any = None, *more: Any, **options: Any) -> jax.Array:
        """`sum`, `mean` or `argmax`, from the indices alone unless other options are given."""
        last = self.ndim - 1
        axes = normalize_axis_tuple(range(self.ndim) if axis is None else axis, self.ndim)
        plain = not more and all(value is None for value in options.values())
        if not plain or (name == "argmax" and axes != (last,)):
            return getattr(self.dense(), name)(axis, *more, **options)
        indices = jnp.asarray(self.indices)
        known = value_checks.within(indices, self.count)
        if name == "argmax":
            return jnp.where(known, indices, 0).astype(int)
        leading = tuple(a for a in axes if a != last)
        if last in axes:
            totals = jnp.where(known, 1, jnp.nan).astype(self.dtype).sum(leading)
        else:
            places = jnp.indices(indices.shape, sparse=True)
            where = [place for a, place in enumerate(places) if a not in axes]
            shape = [n for a, n in enumerate(self.shape) if a not in axes]
            counts = jnp.zeros(shape, jnp.int32).at[*where, indices].add(1)
            totals = jnp.where(known.all(leading)[..., None], counts.astype(self.dtype), jnp.nan)
        return totals if name == "sum" else totals / float(math.prod(self.shape[a] for a in axes))

    def tolist(self) -> list:
        """Write out the zeros and ones as Python's floats.

        Returns:
            Nested lists, one level for each axis.
        """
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
        items = tuple(map(_index, items))
        items = items[:-1] if items and items[-1] is ... else items
        used = sum(
            x.ndim if getattr(x, "dtype", None) == np.bool_ else x is not None and x is not ...
            for x in items
        )
        reaches_end = used >= self.ndim or any(x is ... for x in items)
        if (
            reaches_end
            and used <= self.ndim
            and isinstance(items[-1], slice)
            and items[-1] == slice(None)
        ):
            items, reaches_end = items[:-1], False
        if is_traced(*items):
            return (
                self.dense()[items] if reaches_end else self._of(jnp.asarray(self.indices)[items])
            )
        # NumPy refuses an index that is out of range, where JAX would clamp it.
        items = jax.device_get(items)
        if not reaches_end:
            np.broadcast_to(False, self.indices.shape)[items]
            return self._of(self.indices[items])
        # Only the entries that are asked for are made.
        rows = np.arange(self.indices.size, dtype=np.int32).reshape(*self.indices.shape, 1)
        row, column = (
            np.broadcast_to(x, self.shape)[items]
            for x in (rows, np.arange(self.count, dtype=np.int32))
        )
        return _entries(jnp.ravel(self.indices)[row], column, self.count)

    def _of(self, indices: Any) -> "OneHotArray":
        return self._unchecked(indices, self.count)

    def __matmul__(self, other: Any) -> jax.Array:
        table = as_float(other)
        if table.ndim > 2:
            return matmul(self.dense(), table)
        if table.shape[:1] != (self.count,):
            raise ShapeError(f"cannot multiply a one-hot array {self.shape} by shape {table.shape}")
        good = value_checks.in_range(self.indices, self.count, "class")
        return value_checks.nan_unless(look_up(table, self.indices), good)

    def __abs__(self) -> jax.Array:
        return self.dense()

    __pos__ = __abs__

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
    __floordiv__ = _dense_operator(operator.floordiv)
    __rfloordiv__ = _dense_operator(operator.floordiv, reflected=True)
    __mod__, __rmod__ = _dense_operator(operator.mod), _dense_operator(operator.mod, reflected=True)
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


def _encode(xs: Any, labels: LabelSet, default: Any) -> OneHotArray:
    if np.ma.is_masked(xs := from_foreign(xs)):
        if default is _NO_DEFAULT:
            raise InputError(
                "the labels are a masked array that hides some; pass default= for those"
            )
        xs = xs.astype(object).filled(default)
    if labels.numeric and is_array(xs):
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
            raise InputError(f"the default {default!r} must itself be one of the labels")
        # An unknown label is -1. Arithmetic leaves the indices NumPy's or JAX's, as they came.
        indices = indices + (indices < 0) * (fallback + 1)
    else:
        value_checks.require(
            lambda found: found >= 0, indices, lambda _, at: labels.unknown(xs, at)
        )
    return OneHotArray._unchecked(jnp.asarray(indices, jnp.int32), len(labels.items))


@public
def onehot(x: Any, labels: Labels, default: Any = _NO_DEFAULT) -> OneHotArray:
    """A one-hot vector for one label.

    Args:
        x: The label. It is matched by `==`.
        labels: All the labels: a sequence, a count `n` that stands for `range(n)`, or a dict that
            gives each label's position, from 0 and with no gaps.
        default: One of the labels, to use for an unknown `x`. Without it, that is an error.

    Returns:
        A `OneHotArray` of shape `(C,)`, for `C` labels.

    Examples:
        >>> fl.onehot("b", ["a", "b", "c"]).tolist()
        [0.0, 1.0, 0.0]
    """
    encoded = _encode(x, LabelSet(labels), default)
    if encoded.ndim != 1:
        raise ShapeError(f"onehot takes one label, got shape {encoded.shape[:-1]}; use onehotbatch")
    return encoded


@public
def onehotbatch(xs: Any, labels: Labels, default: Any = _NO_DEFAULT) -> OneHotArray:
    """A one-hot vector for each of many labels.

    Args:
        xs: An array or nested lists of labels, in any shape. They are matched by `==`. A string is
            a sequence of letters.
        labels: All the labels: a sequence, a count `n` that stands for `range(n)`, or a dict that
            gives each label's position, from 0 and with no gaps.
        default: One of the labels, to use for unknown items. Without it, those are an error.

    Returns:
        A `OneHotArray` of shape `(*xs.shape, C)`, for `C` labels.

    Examples:
        >>> fl.onehotbatch("abca", "abc")
        OneHotArray([0, 1, 2, 0], 3)
    """
    if not isinstance(xs := from_foreign(xs), jax.Array | np.ndarray):
        if not isinstance(xs, Iterable):
            raise InputTypeError(
                f"onehotbatch takes a sequence of labels, got {xs!r:.60}; use onehot"
            )
        xs = list(xs)
    return _encode(xs, LabelSet(labels), default)


@public
def onecold(y: Any, labels: Labels | None = None) -> Any:
    """The label of the largest score along the last axis. It undoes `onehotbatch`.

    Args:
        y: Scores `(..., C)`, such as logits, probabilities or a one-hot array. A NaN score is an
            error; under your own `jax.jit` it gives -1, or NaN for float labels.
        labels: The `C` labels, as `onehotbatch` takes them. None gives positions, from 0.

    Returns:
        A label for each row, `(...)`. With no labels, or numeric ones, that is an array on `y`'s
            device; it is NumPy's if the labels need more than JAX's 32 bits. Other labels give a
            NumPy array of objects, or for one row the label itself.

    Examples:
        >>> fl.onecold([[0.2, 0.8], [0.9, 0.1]], ["cat", "dog"])
        array(['dog', 'cat'], dtype=object)
    """
    scores = y if isinstance(y, OneHotArray) else exact(y, "the scores")
    known = None if labels is None else LabelSet(labels)
    if not scores.ndim or not scores.shape[-1] or (known and scores.shape[-1] != len(known.items)):
        expected = f"{len(known.items)} scores, one for each label," if known else "scores"
        raise ShapeError(f"onecold expected {expected} on the last axis, got shape {scores.shape}")
    if isinstance(scores, OneHotArray):
        indices, problem = jnp.asarray(scores.indices), "was encoded from an unknown label"
    elif scores.shape[-1] == 1:
        raise ShapeError(
            f"onecold needs two or more scores a row, got shape {scores.shape}. For a binary "
            "model's one score, write y > 0 for a logit, or y > 0.5 for a probability"
        )
    else:
        # NumPy's scores are compared before they lose any precision.
        broken, indices = (scores != scores).any(-1), scores.argmax(-1)
        indices, problem = jnp.where(broken, -1, indices), "has a score that is NaN"
    value_checks.require(
        lambda found: value_checks.within(found, scores.shape[-1]),
        indices,
        lambda _, at: f"{value_checks.row(at)} {problem}, so it has no label",
    )
    return indices if known is None else known.at(indices)


class _CallableModule(ModuleType):
    """A module that can be called, so that `fluxlike.onehot` is also its function of that name."""

    __call__ = staticmethod(onehot)


sys.modules[__name__].__class__ = _CallableModule
