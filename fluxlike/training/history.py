"""The numbers that training produces: running sums, and one value an epoch."""

import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from fluxlike.core.arrays import is_half
from fluxlike.core.names import named
from fluxlike.environment import optional
from fluxlike.training.report import Report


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


@named
class History(dict[str, list[float]]):
    """Maps `"loss"`, `"val_loss"` and each metric's name to one value an epoch.

    With `fit(every=)` there is one value an interval instead, and `"step"` says when.

    Examples:
        >>> figure = fl.History(loss=[0.9, 0.5], val_loss=[1.0, 0.7]).plot("loss.png")
    """

    def _record(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self.setdefault(name, []).append(value)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draw a panel for each metric, with its training and validation curves.

        It needs the `plot` extra.

        Args:
            path: A file to save the figure in, whose suffix gives the format. With None, the figure
                is left open for `pyplot.show()` or a notebook.

        Returns:
            The matplotlib figure.
        """
        pyplot = optional("matplotlib.pyplot", "plot")
        names = list(dict.fromkeys(name.removeprefix("val_") for name in self if name != "step"))
        if not names:
            raise ValueError("there is nothing to plot: no epoch has finished")
        figure, panels = pyplot.subplots(
            1, len(names), figsize=(4.5 * len(names), 3.4), squeeze=False, layout="constrained"
        )
        count = max(map(len, self.values()))
        unit = "step" if len(self.get("step", ())) == count else "epoch"
        places = self["step"] if unit == "step" else range(1, count + 1)
        for name, panel in zip(names, panels[0], strict=True):
            for label, values in (
                ("training", self.get(name)),
                ("validation", self.get(f"val_{name}")),
            ):
                if values:
                    panel.plot(
                        places[count - len(values) :],
                        values,
                        marker="." if count < 50 else "",
                        label=label,
                    )
            panel.set(xlabel=unit, title=name)
            panel.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
            panel.grid(alpha=0.3)
            panel.legend()
        if path is not None:
            figure.savefig(path, dpi=120)
            pyplot.close(figure)
        return figure
