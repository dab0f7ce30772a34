"""The values that a run has measured, one for each entry."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from fluxlike.core.errors import InputError
from fluxlike.core.names import named
from fluxlike.runtime.environment import optional

Path = str | os.PathLike[str] | None
_COLOURS = 10  # beyond that many curves they repeat, and a legend tells nothing
STEP_METRIC = "step (metric)"  # what a metric called "step" becomes beside the number of steps


def plain(value: Any) -> Any:
    """A value that a callback gave, as a number, text or a list, which any file can hold."""
    if hasattr(value, "tolist"):
        value = jax.device_get(value).tolist()
    if isinstance(value, list | tuple):
        return [*map(plain, value)]
    return value if value is None or type(value) in (bool, int, float, str) else str(value)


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

    def _lengths(self) -> dict[str, int]:
        return {name: len(column) for name, column in self.items() if isinstance(column, list)}

    def _added(self, lengths: Mapping[str, int]) -> dict[str, Any]:
        """The newest value of each name that has grown since it had those lengths."""
        grown = (name for name, now in self._lengths().items() if now > lengths.get(name, 0))
        return {str(name): plain(self[name][-1]) for name in grown}

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draw a panel for each metric, with its training and validation curves.

        It needs the `plot` extra.

        Args:
            path: A file to save the figure in, whose suffix gives the format. With None, the figure
                is left open for `pyplot.show()` or a notebook.

        Returns:
            The matplotlib figure.
        """
        names = dict.fromkeys(name.removeprefix("val_") for name in self if name != "step")
        panels = {
            name: [("training", self, name), ("validation", self, f"val_{name}")] for name in names
        }
        return _draw(panels, path)

    def _curve(self, name: str) -> tuple[str, Sequence[Any], list[float]]:
        """The unit of a metric's places, its places, and its values."""
        count, values = max(map(len, self.values())), self[name]
        unit = "step" if len(self.get("step", ())) == count else "epoch"
        places: Sequence[Any] = self["step"] if unit == "step" else range(1, count + 1)
        return unit, places[count - len(values) :], values


def plot_together(histories: Sequence[History], labels: Sequence[str], path: Path) -> Any:
    """A panel for each name, in which each history keeps one colour."""
    names = dict.fromkeys(name for history in histories for name in history if name != "step")
    pairs = list(zip(labels, histories, strict=True))
    return _draw({name: [(*pair, name) for pair in pairs] for name in names}, path)


def _draw(panels: Mapping[str, list[tuple[str, History, str]]], path: Path) -> Any:
    """A figure of titled panels, whose curves are each a label, a history and a name in that."""
    pyplot = optional("matplotlib.pyplot", "plot")
    if not panels:
        raise InputError("there is nothing to plot: no epoch has finished")
    figure, axes = pyplot.subplots(
        1, len(panels), figsize=(4.5 * len(panels), 3.4), squeeze=False, layout="constrained"
    )
    for (title, curves), panel in zip(panels.items(), axes[0], strict=True):
        for index, (label, history, name) in enumerate(curves):
            if history.get(name):
                unit, places, values = history._curve(name)
                marker = "." if len(values) < 50 else ""
                panel.plot(places, values, f"C{index}", marker=marker, label=label)
                panel.set_xlabel(unit)
            elif len(curves) > 2:
                panel.plot([], [], f"C{index}", label=f"{label} (stopped)")
        drawn = np.concatenate([line.get_ydata() for line in panel.lines], axis=None)
        if len(curves) > 2 and drawn.min() > 0 and drawn.max() > 1000 * np.median(drawn):
            panel.set_yscale("log")  # or one that diverges would flatten the others
        panel.set_title(title)
        panel.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
        panel.grid(alpha=0.3)
        if len(curves) <= _COLOURS:
            panel.legend()
    if path is not None:
        figure.savefig(path, dpi=120)
        pyplot.close(figure)
    return figure
