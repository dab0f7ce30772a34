"""Drawing the curves of one run's history, or of several runs' side by side."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fluxlike.core.errors import InputError
from fluxlike.runtime.environment import optional

Path = str | os.PathLike[str] | None
Curves = Mapping[str, list[float]]  # a `History`
_COLOURS = 10  # beyond that many curves they repeat, and a legend tells nothing


def plot_run(history: Curves, path: Path) -> Any:
    """A panel for each metric, with its training and validation curves."""
    names = dict.fromkeys(name.removeprefix("val_") for name in history if name != "step")
    panels = {
        name: [("training", history, name), ("validation", history, f"val_{name}")]
        for name in names
    }
    return _draw(panels, path)


def plot_together(histories: Sequence[Curves], labels: Sequence[str], path: Path) -> Any:
    """A panel for each name, in which each history keeps one colour."""
    names = dict.fromkeys(name for history in histories for name in history if name != "step")
    pairs = list(zip(labels, histories, strict=True))
    return _draw({name: [(*pair, name) for pair in pairs] for name in names}, path)


def _curve(history: Curves, name: str) -> tuple[str, Sequence[Any], list[float]]:
    """A metric's curve: the label of its x axis, its x values and its y values."""
    count, values = max(map(len, history.values())), history[name]
    unit = "step" if len(history.get("step", ())) == count else "epoch"
    places: Sequence[Any] = history["step"] if unit == "step" else range(1, count + 1)
    return unit, places[count - len(values) :], values


def _draw(panels: Mapping[str, list[tuple[str, Curves, str]]], path: Path) -> Any:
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
                unit, places, values = _curve(history, name)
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
