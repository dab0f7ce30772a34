"""Adding up batches' reports on the host."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from fluxlike.core.arrays import is_half
from fluxlike.metrics.report import Report


class Tally:
    """Totals and counts of the loss and metrics, in float64, and collected rows, on the host."""

    def __init__(self, sums: Mapping[str, list] | None = None, rows: Any = None) -> None:
        self.sums = {name: list(pair) for name, pair in (sums or {}).items()}
        self.rows: dict[str, list] = {name: list(parts) for name, parts in (rows or {}).items()}
        self._functions: dict[str, Callable[..., Any]] = {}

    def add(self, losses: Any, report: Report, items: int | None, *, taken: Any = None) -> None:
        """Count one batch, or a stack of them, of `items` each if the loader says so.

        By default a NaN loss says that its step was not `taken`.
        """
        taken = ~np.isnan(losses) if taken is None else np.array(taken)
        pairs: dict[str, Any] = report.metrics
        if losses is not None:
            count = np.broadcast_to(report.weight(), np.shape(losses)).astype(np.float64)
            pairs = {"loss": np.stack([losses * abs(count), count], -1), **pairs}
        for name, pair in pairs.items():
            rows = np.asarray(pair, np.float64)[taken]
            by_row = rows[:, 1] < 0
            rows[by_row] *= items / -rows[by_row, 1:] if items else 1
            rows[by_row, 1] *= -1
            # Rows are added in order, so that grouping never changes a sum.
            self.sums[name] = np.vstack([self.sums.get(name, [0, 0]), rows]).cumsum(0)[-1].tolist()
        for name, collect in report.collected.items():
            arrays = [x.astype(np.float32) if is_half(x) else x for x in collect.arrays]
            batches = zip(*(np.asarray(x)[taken] for x in arrays), strict=True)
            self.rows.setdefault(name, []).extend(batches)
            self._functions[name] = collect.f

    def means(self) -> dict[str, float]:
        return {
            name: total / count if count else math.nan for name, (total, count) in self.sums.items()
        }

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
