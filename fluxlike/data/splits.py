"""Splitting data by its rows: into parts, or into folds."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from fluxlike.core.errors import InputError, InputTypeError, ShapeError, public
from fluxlike.data.loader import ARRAYS, as_source, entropy_of, length_of, map_parts, take
from fluxlike.inputs import checks
from fluxlike.inputs.convert import from_foreign, unhidden
from fluxlike.onehot import OneHotArray


class _Subset:
    """Some items of a data set, which are still read only when they are used."""

    def __init__(self, source: Any, rows: np.ndarray) -> None:
        self._source, self._rows = source, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self._source[int(self._rows[index])]


def _rows(data: Any, rows: np.ndarray) -> Any:
    is_a_run = (np.diff(rows) == 1).all()

    def piece(_: str, part: Any) -> Any:
        if isinstance(part, list):
            return [part[i] for i in rows]
        if isinstance(part, ARRAYS) and is_a_run:
            return part[int(rows[0]) : int(rows[-1]) + 1]
        in_memory = isinstance(part, ARRAYS) and not isinstance(part, np.memmap)
        return take(part, rows) if in_memory else _Subset(part, rows)

    return map_parts(piece, data)


def _order(count: int, shuffle: bool, seed: int | None) -> np.ndarray:
    if not checks.flag("shuffle", shuffle):
        return np.arange(count)
    return np.random.default_rng(entropy_of(seed)).permutation(count)


def _classes(labels: Any, count: int) -> tuple[list, np.ndarray]:
    """The distinct labels, and each row's position among them. With none there is one class."""
    if labels is None:
        return [None], np.zeros(count, int)
    if isinstance(labels, bool | np.bool_):
        raise InputTypeError("stratified= takes the labels themselves, such as stratified=y")
    labels = labels.indices if isinstance(labels, OneHotArray) else from_foreign(labels)
    labels = np.asarray(jax.device_get(unhidden(labels, "stratified=")))
    if labels.shape not in ((count,), (count, 1)):
        raise ShapeError(
            f"stratified= takes one label for each of the {count} rows, got shape {labels.shape}. "
            "For one-hot rows, pass onecold(y)"
        )
    positions: dict[Any, int] = {}
    found = np.array([positions.setdefault(x, len(positions)) for x in labels.ravel().tolist()])
    for label, position in positions.items():
        if label is None or (isinstance(label, float) and not label.is_integer()):
            raise InputError(
                f"stratified= takes classes, but row {np.argmax(found == position)} has {label}. "
                "Give every row a class; put a continuous target into bins with np.digitize"
            )
    return list(positions), found


def _dealt(classes: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Each row's part. A class's rows go to the parts in turn, `shares[class, part]` to each."""
    parts = np.empty(len(classes), int)
    turns = np.tile(np.arange(shares.shape[1]), len(shares))
    parts[np.argsort(classes, kind="stable")] = turns.repeat(shares.ravel())
    return parts


def _apportioned(counts: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    """How many rows of each class each part gets. Spare rows go to the largest remainders."""
    left, columns = counts.copy(), []
    for size in sizes:
        whole, remainders = np.divmod(left * size, left.sum())
        whole[np.argsort(-remainders, kind="stable")[: size - whole.sum()]] += 1
        columns.append(whole)
        left -= whole
    return np.stack(columns, 1)


@public
def splitobs(
    data: Any,
    at: float | Sequence[float],
    *,
    shuffle: bool = False,
    seed: int | None = None,
    stratified: Any = None,
) -> tuple:
    """Split data along its first axis, such as into a training set and a test set.

    Args:
        data: An array `(N, ...)`, or anything else that a `DataLoader` takes.
        at: The size of the first part, or a sequence with the size of each part but the last. A
            float is a fraction of the items, and an integer is a count.
        shuffle: Whether to deal the items out at random. Otherwise they keep their order.
        seed: Fixes the shuffle. None draws from the stream that `fluxlike.seed` sets.
        stratified: A label for each item, `(N,)`. Each part then has each label's share, as nearly
            as whole items allow.

    Returns:
        A tuple with a part for each size in `at`, and one for the rest. Each has the data's own
            structure. A data set or a memory map is still read only when it is used.

    Examples:
        >>> (x, y), (x_test, y_test) = fl.splitobs((np.arange(10), np.ones(10)), at=0.8)
        >>> x_test.tolist()
        [8, 9]
    """
    data = map_parts(as_source, data)
    count = length_of(data)
    shares = at if isinstance(at, Sequence) else [at]
    wanted = [
        n if isinstance(n, int | np.integer) else checks.real("at", n, 0, 1) * count for n in shares
    ]
    sizes = np.diff([0, *(round(edge) for edge in itertools.accumulate(wanted)), count])
    if (sizes <= 0).any():
        raise InputError(
            f"at={at!r} leaves an empty part of {count} items; the last part is the rest"
        )
    classes, order = _classes(stratified, count)[1], _order(count, shuffle, seed)
    parts = _dealt(classes[order], _apportioned(np.bincount(classes), sizes.tolist()))
    return tuple(_rows(data, order[parts == part]) for part in range(len(sizes)))


class Folds(Sequence[tuple[Any, Any]]):
    """Pairs `(training, held_out)`. Each is made when it is used, so one is in memory at a time."""

    def __init__(self, data: Any, order: np.ndarray, folds: np.ndarray, count: int) -> None:
        self._data, self._order, self._folds, self._count = data, order, folds, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        if isinstance(fold := range(self._count)[index], range):
            return [self[each] for each in fold]
        is_out = self._folds == fold
        return _rows(self._data, self._order[~is_out]), _rows(self._data, self._order[is_out])

    def __repr__(self) -> str:
        return f"Folds({len(self._order):,} items in {self._count} folds)"


@public
def kfolds(
    data: Any, k: int, *, shuffle: bool = False, seed: int | None = None, stratified: Any = None
) -> Sequence[tuple[Any, Any]]:
    """The folds for cross-validation, each of which holds other items out.

    Args:
        data: An array `(N, ...)`, or anything else that a `DataLoader` takes.
        k: The number of folds, from 2 to `N`. Their sizes differ by at most one.
        shuffle: Whether to deal the items out at random. Otherwise they keep their order.
        seed: Fixes the shuffle. None draws from the stream that `fluxlike.seed` sets.
        stratified: A label for each item, `(N,)`. Each label's items are then spread evenly over
            the folds, so there must be at least `k` of each.

    Returns:
        A sequence of `k` pairs `(training, held_out)`, which hold each item out exactly once. Each
            has the data's own structure, with a table as an array, and is made when it is used.

    Examples:
        >>> [held_out.tolist() for training, held_out in fl.kfolds(np.arange(5), 2)]
        [[0, 1, 2], [3, 4]]
    """
    data, k = map_parts(as_source, data), checks.integer("k", k, least=2)
    if k > (count := length_of(data)):
        raise InputError(f"{count} rows cannot fill {k} folds; use at most {count}")
    labels, classes = _classes(stratified, count)
    if (counts := np.bincount(classes)).min() < k:
        raise InputError(
            f"the class {labels[counts.argmin()]!r} has {counts.min()} rows, too few for each of "
            f"{k} folds to hold one out. Use fewer folds, or join the rare classes"
        )
    # Counting round the folds, class after class, keeps both the classes and the totals even.
    shares = np.zeros((len(labels), k), int)
    np.add.at(shares, (np.sort(classes), np.arange(count) % k), 1)
    order = _order(count, shuffle, seed)
    return Folds(data, order, _dealt(classes[order], shares), k)
