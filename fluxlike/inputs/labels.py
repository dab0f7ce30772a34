"""A set of labels of any type, and the ways from a label to its position and back."""

import collections
import functools
import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.core.arrays import is_inexact, is_traced
from fluxlike.core.errors import InputError, InputTypeError
from fluxlike.inputs import checks
from fluxlike.inputs.convert import from_foreign

Labels = int | Sequence[Any] | Mapping[Any, int] | np.ndarray | jax.Array


def _in_order(vocabulary: Mapping[Any, Any]) -> list[Any]:
    """A dict's keys, in the order of their ids."""
    ids = list(vocabulary.values())
    if isinstance(vocabulary, collections.Counter) or all(x is None for x in ids):
        return list(vocabulary)
    if all(isinstance(x, numbers.Integral) for x in ids) and set(ids) == set(range(len(ids))):
        return sorted(vocabulary, key=vocabulary.__getitem__)
    raise InputError(
        f"a dict of labels must give each its position, from 0 to {len(ids) - 1}; got the values "
        f"{ids!r:.60}. Pass a list of all the labels in order, with a stand-in for any unused id"
    )


def _as_python(value: Any) -> Any:
    value = from_foreign(value)
    return jax.device_get(value).tolist() if hasattr(value, "tolist") else value


def _cast(values: np.ndarray, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
    """Numbers in another type, and which of them it holds exactly."""
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        return cast, (cast.astype(values.dtype) == values) & ((cast < 0) == (values < 0))


class LabelSet:
    """Labels in order, with a look-up that is as fast as their type allows."""

    def __init__(self, labels: Labels) -> None:
        if isinstance(labels, numbers.Integral):
            labels = range(checks.integer("the count of labels", labels))
        if isinstance(labels, set | frozenset) or not hasattr(labels, "__len__") or not len(labels):
            raise InputTypeError(
                f"labels must be a count or an ordered, non-empty sequence; got {labels!r:.60}"
            )
        self.items = _in_order(labels) if isinstance(labels, Mapping) else list(_as_python(labels))
        self.numeric = all(isinstance(item, numbers.Real) for item in self.items)
        self._positions: dict[Any, int] | None
        try:
            # Backwards, so that a repeated label keeps its first position and is caught below.
            self._positions = {item: i for i, item in reversed(list(enumerate(self.items)))}
        except TypeError:  # labels that cannot be hashed are searched one by one
            self._positions = None
        for position, item in enumerate(self.items):
            if self.find(item) != position:
                raise InputError(f"the label {item!r} is repeated; each label must appear once")

    def find(self, x: Any) -> int:
        """The position of a label, or -1."""
        if self._positions is not None and not isinstance(x, list | dict | set):
            return self._positions.get(x, -1)
        return next((i for i, item in enumerate(self.items) if item == x), -1)

    def find_all(self, xs: Any) -> Any:
        """Nested lists of positions. A list or tuple that is no label is an axis."""
        xs = _as_python(xs)
        position = self.find(xs)
        if position < 0 and isinstance(xs, list | tuple):
            return [self.find_all(x) for x in xs]
        return position

    def search(self, xs: Any) -> Any:
        """Positions for an array of numbers, found where the array is and in its own type."""
        labels = np.asarray(self.items)
        values, usable = _cast(labels, xs.dtype)
        if labels.dtype.kind == "f" and is_inexact(xs):
            # 0.1 in float32 is the label 0.1, unless another label rounds to the same number.
            _, group, sizes = np.unique(
                values.astype(float), return_inverse=True, return_counts=True
            )
            usable |= sizes[group] == 1
        xp = jnp if isinstance(xs, jax.Array) else np
        if not usable.any():
            return xp.full(xs.shape, -1)
        if xs.dtype.itemsize < 4:  # not every narrow type can be sorted
            xs, values = xs.astype(np.float32), values.astype(np.float32)
        order = np.flatnonzero(usable)[np.argsort(values[usable])].astype(np.int32)
        ordered = xp.asarray(values[order])
        at = xp.minimum(xp.searchsorted(ordered, xs), len(order) - 1)
        return xp.where(ordered[at] == xs, xp.asarray(order)[at], -1)

    def at(self, indices: jax.Array) -> Any:
        """The labels at some positions: JAX's array if it can hold them, and otherwise NumPy's."""
        if self.numeric:
            labels = np.asarray(self.items)
            values, whole = _cast(labels, jax.dtypes.canonicalize_dtype(labels.dtype))
            # A fraction may be rounded as all floats are, so long as it stays one label.
            if (whole | (labels % 1 != 0)).all() and len(np.unique(values)) == len(values):
                missing = jnp.nan if is_inexact(values) else -1
                found = jnp.where(indices < 0, missing, jnp.asarray(values)[indices])
                return found.astype(values.dtype)
        if is_traced(indices):
            raise InputTypeError(
                "under jit, onecold needs numeric labels that fit in 32 bits; look these up "
                "outside it"
            )
        positions = jax.device_get(indices)
        if self.numeric:
            return labels[positions]
        table = np.fromiter(self.items, object, len(self.items))
        return table[positions] if positions.ndim else table[int(positions)]

    def unknown(self, xs: Any, position: int | tuple[int, ...]) -> str:
        """The complaint about the item of `xs` at a position."""
        keys = position if isinstance(position, tuple) else (position,)
        value = _as_python(functools.reduce(operator.getitem, keys, xs))
        where = f" at position {position}" if keys else ""
        shown = repr(self.items) if len(self.items) <= 12 else f"{repr(self.items[:12])[:-1]}, ...]"
        return f"{value!r}{where} is not among the labels {shown}. Add it, or pass default="
