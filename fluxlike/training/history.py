"""The values that a run has measured, one for each entry."""

import os
from collections.abc import Mapping
from typing import Any

import jax

from fluxlike.core.names import named
from fluxlike.training.plots import plot_run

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
        return plot_run(self, path)
