"""What a terminal or a notebook is shown: the bar of `fit`, and a long wait. A log gets nothing."""

import concurrent.futures
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from tqdm import tqdm

from fluxlike.runtime.environment import in_notebook

_FORMAT = "{desc} |{bar:10}| {n_fmt}/{total_fmt}, {remaining} left, {rate_fmt}{postfix}"


class _Bar(tqdm):
    """tqdm's bar, without its thread."""

    monitor_interval = 0  # tqdm's watcher thread would outlive the loop


def _is_watched() -> bool:
    return in_notebook() or (sys.stderr is not None and sys.stderr.isatty())


def wait_for(future: concurrent.futures.Future, doing: str, since: float) -> Any:
    """A future's result. If that takes over a second `since` a time, a passing line says why."""
    patience = max(since + 1 - time.monotonic(), 0)
    if _is_watched() and not concurrent.futures.wait([future], patience).done:
        with _Bar(desc=doing, bar_format="{desc} ({elapsed})", leave=False) as line:
            while not concurrent.futures.wait([future], 1).done:
                line.refresh()
    return future.result()


class Progress:
    """A bar with the loss, the speed and the device, for a terminal or a notebook only.

    It covers so many `rounds` of equal length, each of which is begun with `start`.
    """

    def __init__(self, shown: bool, *, rounds: int = 1) -> None:
        self._is_shown, self._rounds = shown and _is_watched(), rounds
        self._bar: _Bar | None = None
        self._values: dict[str, float] = {}

    def start(self, steps: int | None, epochs: int | None, device: str) -> None:
        if self._is_shown and self._bar is None:
            total = steps and steps * self._rounds
            self._bar = _Bar(total=total, unit="step", dynamic_ncols=True, bar_format=_FORMAT)
        self._epochs, self._device = epochs, device
        self._earlier = 0 if self._bar is None else self._bar.n

    def show(self, epoch: int, before: int, steps: int, values: Callable[[], Mapping]) -> None:
        if self._bar is None:
            return
        self._values |= values()
        notes = [
            f"{name} {value:.3g}"
            for name, value in self._values.items()
            if isinstance(value, float)
        ]
        self._bar.set_description_str(
            f"epoch {epoch}" + (f"/{self._epochs}" if self._epochs else ""), refresh=False
        )
        self._bar.set_postfix_str(", ".join([self._device, *notes]), refresh=False)
        self._bar.update(self._earlier + before + steps - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
