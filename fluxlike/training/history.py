"""The numbers that training produces: running sums, and one value an epoch."""

import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from fluxlike.core.names import named
from fluxlike.environment import optional


class Tally:
    """Totals and counts of the loss and metrics, in float64 on the host."""

    def __init__(self, sums: Mapping[str, list[float]] | None = None) -> None:
        self.sums = {name: list(pair) for name, pair in (sums or {}).items()}

    def add(self, losses: Any, metrics: Mapping[str, Any], size: int) -> None:
        """Count steps on batches of one size, but not those whose NaN loss says they failed."""
        losses = np.asarray(losses, np.float64).reshape(-1)
        taken = ~np.isnan(losses)
        pairs = {"loss": np.stack([losses * size, np.full_like(losses, size)], -1), **metrics}
        self.extend({name: np.reshape(pair, (-1, 2))[taken] for name, pair in pairs.items()})

    def extend(self, pairs: Mapping[str, Any]) -> None:
        """Add rows of totals and counts, in order, so that grouping never changes a sum."""
        for name, rows in pairs.items():
            stacked = np.vstack([self.sums.get(name, [0.0, 0.0]), np.asarray(rows, np.float64)])
            self.sums[name] = stacked.cumsum(0)[-1].tolist()

    def means(self) -> dict[str, float]:
        return {
            name: total / count if count else math.nan for name, (total, count) in self.sums.items()
        }


@named
class History(dict[str, list[float]]):
    """Maps `"loss"`, `"val_loss"` and each metric's name to one value an epoch.

    Examples:
        >>> figure = fl.History(loss=[0.9, 0.5], val_loss=[1.0, 0.7]).plot("loss.png")
    """

    def _record(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self.setdefault(name, []).append(value)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib figure with a panel for each metric, saved to `path` if there is one."""
        pyplot = optional("matplotlib.pyplot", "plot")
        names = list(dict.fromkeys(name.removeprefix("val_") for name in self))
        if not names:
            raise ValueError("there is nothing to plot: no epoch has finished")
        figure, panels = pyplot.subplots(
            1, len(names), figsize=(4.5 * len(names), 3.4), squeeze=False, layout="constrained"
        )
        epochs = max(map(len, self.values()))
        for name, panel in zip(names, panels[0], strict=True):
            for label, values in (
                ("training", self.get(name)),
                ("validation", self.get(f"val_{name}")),
            ):
                if values:
                    panel.plot(
                        range(epochs - len(values) + 1, epochs + 1),
                        values,
                        marker="." if epochs < 50 else "",
                        label=label,
                    )
            panel.set(xlabel="epoch", title=name)
            panel.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
            panel.grid(alpha=0.3)
            panel.legend()
        if path is not None:
            figure.savefig(path, dpi=120)
            pyplot.close(figure)
        return figure
