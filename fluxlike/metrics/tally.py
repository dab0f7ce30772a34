"""Adding up batches' reports on the host."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from fluxlike.core.arrays import is_half
from fluxlike.metrics.report import Report, Term

Functions = Mapping[str, Callable[..., Any]]


def _columns(terms: list[Term], losses: np.ndarray, rows: int) -> np.ndarray:
    """A line for each batch: its rows, its sums, and then a total and a count for each mean."""
    sums, means = np.zeros(len(losses)), []
    for term in terms:
        values = np.asarray(losses if term.value is None else term.value, np.float64)
        if term.kind == "sum":
            sums += values.reshape(len(losses), -1).sum(1)
            continue
        counts = np.broadcast_to(term.items(rows), values.shape).astype(np.float64)
        totals = values if term.kind == "ratio" else values * counts
        means.append(np.stack([totals, counts], -1).reshape(len(losses), -1))
    return np.column_stack([np.full(len(losses), rows), sums, *means])


def _value(lines: list[list[float]]) -> float:
    """A number's value over all batches, from its totals in the layout of `_columns`.

    There are several lines if the number had other terms in some batches.
    """
    rows = sum(line[0] for line in lines)
    if not rows or all(line[3::2] and not any(line[3::2]) for line in lines):
        return math.nan  # nothing was counted
    return sum(
        sums + own / rows * sum(a / b for a, b in zip(pairs[::2], pairs[1::2], strict=True) if b)
        for own, sums, *pairs in lines
    )


class Tally:
    """A running total of the loss and the metrics over batches, in float64, with collected rows."""

    def __init__(self, sums: Mapping[str, list] | None = None, rows: Any = None) -> None:
        self.sums: dict[str, list[list[float]]] = {k: list(x) for k, x in (sums or {}).items()}
        self.rows: dict[str, list] = {name: list(parts) for name, parts in (rows or {}).items()}
        self._functions: dict[str, Callable[..., Any]] = {}

    def add(
        self, losses: np.ndarray, report: Report, rows: int, functions: Functions, taken: Any = ...
    ) -> None:
        """Count those of a stack of batches, of that many rows each, that were `taken`."""
        for name in sorted(report.terms, key=lambda name: name != "loss"):
            with np.errstate(invalid="ignore"):
                new = _columns(report.terms[name], losses, rows)[taken]
                lines = {len(line): line for line in self.sums.get(name, [])}
                old = lines.get(new.shape[1], np.zeros(new.shape[1]))
                # Batches are added in order, so that grouping never changes a sum.
                lines[new.shape[1]] = np.concatenate([[old], new]).cumsum(0)[-1].tolist()
            self.sums[name] = list(lines.values())
        for name, collected in report.collected.items():
            arrays = [x.astype(np.float32) if is_half(x) else x for x in collected]
            self.rows.setdefault(name, []).extend(zip(*(x[taken] for x in arrays), strict=True))
        self._functions |= functions

    def means(self) -> dict[str, float]:
        return {name: _value(lines) for name, lines in self.sums.items()}

    def results(self) -> dict[str, float]:
        """The means, and the metrics over all the collected rows."""
        return self.means() | {name: self._collected(name) for name in self.rows}

    def _collected(self, name: str) -> float:
        if not self.rows[name] or name not in self._functions:
            return math.nan
        try:
            arrays = [np.concatenate(column) for column in zip(*self.rows[name], strict=True)]
            value = np.asarray(jax.device_get(self._functions[name](*arrays)))
        except Exception as error:
            error.add_note(f"Raised while computing the metric {name!r} from its collected rows")
            raise
        return value.item() if value.size == 1 else value.tolist()


class Tallies(Tally):
    """A tally for each member of a group. Reports have the members on their second axis."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self._members = [Tally() for _ in range(count)]

    def add(
        self, losses: np.ndarray, report: Report, rows: int, functions: Functions, taken: Any = ...
    ) -> None:
        treedef: Any
        leaves, treedef = jax.tree.flatten(report)
        taken = np.ones(losses.shape, bool) if taken is ... else taken
        for index, tally in enumerate(self._members):
            own = treedef.unflatten(x[:, index] for x in leaves)
            tally.add(losses[:, index], own, rows, functions, taken[:, index])

    def results(self) -> dict[str, Any]:
        """A list for each name."""
        each = [tally.results() for tally in self._members]
        return {name: [own[name] for own in each] for name in each[0]}
