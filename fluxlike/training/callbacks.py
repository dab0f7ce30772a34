"""Callbacks for `fit`: `f(trainer, history)` runs after each epoch, and True stops.

These two keep no state. They judge by `trainer.history` since the data last changed in size,
which a checkpoint keeps, so a resumed run decides as an unbroken one would.
"""

import math
import os
from typing import Literal

from fluxlike import checks
from fluxlike.checkpoint import save
from fluxlike.training.history import History
from fluxlike.training.trainer import Trainer

Mode = Literal["min", "max"] | None


class _Monitor:
    def __init__(self, monitor: str | None, mode: Mode, min_delta: float = 0.0) -> None:
        if mode not in ("min", "max") and not (
            mode is None and (monitor or "loss").endswith("loss")
        ):
            raise ValueError(
                f'say whether a good {monitor or "loss"} is low or high: mode="min" or mode="max"'
            )
        self._monitor, self._sign = monitor, -1 if mode == "max" else 1
        self._min_delta = checks.real("min_delta", min_delta)

    def _epochs_since_best(self, trainer: Trainer, history: History) -> int:
        name = self._monitor or ("val_loss" if "val_loss" in history else "loss")
        if name not in history:
            raise ValueError(
                f"there is no {name!r} to monitor, only {list(history)}; is validation= given?"
            )
        best, since = math.inf, 0
        for value in trainer.history[name][trainer.since - len(trainer.history["loss"]) :]:
            better = self._sign * value < best - self._min_delta
            best, since = (self._sign * value, 0) if better else (best, since + 1)
        return since


class EarlyStopping(_Monitor):
    """Stops after `patience` epochs in which `monitor` has not improved by more than `min_delta`.

    `monitor` defaults to `"val_loss"`, or to `"loss"` without validation. Anything but a loss
    needs `mode`.

    Examples:
        >>> stop = fl.EarlyStopping(patience=3, monitor="val_accuracy", mode="max")
    """

    def __init__(
        self,
        patience: int = 5,
        *,
        monitor: str | None = None,
        mode: Mode = None,
        min_delta: float = 0.0,
    ) -> None:
        super().__init__(monitor, mode, min_delta)
        self._patience = checks.integer("patience", patience, least=0)

    def __call__(self, trainer: Trainer, history: History) -> bool:
        return self._epochs_since_best(trainer, history) >= max(self._patience, 1)


class SaveBest(_Monitor):
    """Saves the model to `path` after each epoch that is the best so far; see `EarlyStopping`.

    Examples:
        >>> keep = fl.SaveBest("best.safetensors", monitor="val_loss")
    """

    def __init__(
        self, path: str | os.PathLike[str], *, monitor: str | None = None, mode: Mode = None
    ) -> None:
        super().__init__(monitor, mode)
        self._path = os.fspath(path)

    def __call__(self, trainer: Trainer, history: History) -> bool:
        is_best = self._epochs_since_best(trainer, history) == 0
        # A run that gains this callback late has no file yet, whatever its earlier epochs reached.
        if is_best or not trainer.once(lambda: os.path.exists(self._path)):
            model = trainer.model
            trainer.once(lambda: save(self._path, model))
        return False
