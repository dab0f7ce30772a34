"""Callbacks that judge a run or keep it safe. Like any other, they use only public names.

What they know is in the trainer's history and notes, which a checkpoint keeps, so a resumed run
decides as an unbroken one would.
"""

import contextlib
import math
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from fluxlike.core.errors import InputError, warn
from fluxlike.inputs import checks
from fluxlike.training.history import History
from fluxlike.training.resume import numbered
from fluxlike.training.trainer import Trainer

Mode = Literal["min", "max"] | None


class _Monitor:
    """A callback that watches one metric for its best value."""

    # The last search, for the next to go on from: its values, start and stop, and its two results.
    _scan: tuple = (None, 0, 0, math.inf, 0)

    def __init__(self, monitor: str | None, mode: Mode, min_delta: float = 0.0) -> None:
        is_implied = mode is None and (monitor or "loss").endswith("loss")
        if mode not in ("min", "max") and not is_implied:
            raise InputError(
                f'say whether a good {monitor or "loss"} is low or high: mode="min" or mode="max"'
            )
        self._monitor, self._sign = monitor, -1 if mode == "max" else 1
        self._min_delta = checks.real("min_delta", min_delta)

    def _name(self, history: History) -> str:
        name = self._monitor or ("val_loss" if "val_loss" in history else "loss")
        if name not in history:
            raise InputError(
                f"there is no {name!r} to monitor, only {list(history)}; is validation= given?"
            )
        return name

    def _best(self, values: list[float], start: int, stop: int) -> tuple[float, int]:
        """The best of `values[start:stop]`, as a cost, and the index after it."""
        known, first, scanned, best, after = self._scan
        if known is not values or first != start or scanned > stop:
            scanned, best, after = start, math.inf, start
        for index in range(scanned, stop):
            if self._sign * values[index] < best - self._min_delta:
                best, after = self._sign * values[index], index + 1
        self._scan = values, start, max(stop, start), best, after
        return best, after


class EarlyStopping(_Monitor):
    """A callback that stops `fit` when a metric no longer improves.

    It starts afresh with another loss, other data, or a model assigned between fits.

    Args:
        patience: It stops after this many entries in a row with no improvement. There is an entry
            each epoch, or each `every` steps of `fit`. 0 acts as 1.
        monitor: The name in the history to watch. None is `"val_loss"`, or `"loss"` without
            validation.
        mode: `"min"` if a low value is good, and `"max"` if a high one is. None is `"min"`, and is
            allowed only for a name that ends in `loss`.
        min_delta: A value improves only if it beats the best by more than this.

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
        """Judge the newest entry. `fit` calls this.

        Args:
            trainer: The trainer that is running.
            history: The entries of this `fit` so far.

        Returns:
            Whether to stop.
        """
        return self._is_over(trainer, self._name(history))

    def _had_stopped(self, trainer: Trainer) -> bool:
        with contextlib.suppress(InputError):  # it has nothing to judge yet
            return self._is_over(trainer, self._name(trainer.history))
        return False

    def _is_over(self, trainer: Trainer, name: str) -> bool:
        values = trainer.history[name]
        best, after = self._best(values, trainer.since(name, this_model=True), len(values) - 1)
        improved = self._sign * values[-1] < best - self._min_delta
        return not improved and len(values) - after >= max(self._patience, 1)


class SaveBest(_Monitor):
    """A callback that saves the model, or its average, at each entry that is the best so far.

    Args:
        path: The file to write, and to overwrite with each better model. `load` reads it.
        monitor: The name in the history to watch. None is `"val_loss"`, or `"loss"` without
            validation.
        mode: `"min"` if a low value is good, and `"max"` if a high one is. None is `"min"`, and is
            allowed only for a name that ends in `loss`.

    Examples:
        >>> keep = fl.SaveBest("best.safetensors", monitor="val_loss")
    """

    def __init__(
        self, path: str | os.PathLike[str], *, monitor: str | None = None, mode: Mode = None
    ) -> None:
        super().__init__(monitor, mode)
        self._path, self._has_failed = os.fspath(path), False

    def __call__(self, trainer: Trainer, history: History) -> bool:
        """Save if the newest entry is the best, or if there is no file yet. `fit` calls this.

        A failure to write is only a warning, and the next entry that beats the file is saved.

        Args:
            trainer: The trainer that is running.
            history: The entries of this `fit` so far.

        Returns:
            False, so training goes on.
        """
        self._judge(trainer, history, in_history=True)
        return False

    def unfinished(self, trainer: Trainer, history: History) -> None:
        """Judge the last entry of a `fit` that ends inside an epoch too. `fit` calls this.

        Args:
            trainer: The trainer that is running.
            history: The entries of this `fit`, the last of which is for that part of an epoch.
        """
        self._judge(trainer, history, in_history=False)

    def _judge(self, trainer: Trainer, history: History, *, in_history: bool) -> None:
        """The entry for a part of an epoch is not in the run's history, so the notes keep it."""
        name = self._name(history)
        values, start = trainer.history.get(name, []), trainer.since(name)
        earlier = len(values) - 1 if in_history else len(values)
        best = math.inf if self._has_failed else self._best(values, start, earlier)[0]
        note = f"best {name} in {self._path}"
        noted_start, noted = trainer.notes.get(note, (None, math.inf))
        cost = self._sign * float(history[name][-1])
        is_best = cost < min(best, noted if noted_start == start else math.inf)
        # A run that gains this callback late has no file yet, whatever its earlier epochs reached.
        if is_best or not trainer.once(lambda: os.path.exists(self._path)):
            failed_before, self._has_failed = self._has_failed, True
            with survivable(self._path):
                trainer.save(self._path, model_only=True)
                self._has_failed = failed_before
                trainer.notes.update({note: (start, cost)} if is_best else {})


@contextlib.contextmanager
def survivable(what: str) -> Iterator[None]:
    """Turn a failure to write into a warning, since the run is worth more than its record."""
    try:
        yield
    except OSError as error:
        warn(f"could not write {what}, and training goes on without it: {error}")


class Checkpoint:
    """Saves the run at each entry, and after the current step when the process gets SIGTERM.

    After that it passes the signal on: to the program's own handler, or as `SystemExit(143)`.
    `trainer.restore(folder)` goes on. List it last, so that it saves what other callbacks add.

    Args:
        folder: Where the files go, named `step-N.safetensors`. It is made if it is missing.
        keep: How many of the newest files to keep. Older ones are deleted.

    Examples:
        >>> trainer = fl.Trainer(lambda m, x: m(x).sum(), fl.Dense(1, 1), optax.sgd(0.1))
        >>> _ = trainer.fit([np.ones(1)], 3, callbacks=[fl.Checkpoint("run", keep=2)])
        >>> trainer.restore("run").steps
        3
    """

    def __init__(self, folder: str | os.PathLike[str], *, keep: int = 3) -> None:
        self._folder, self._keep = Path(folder), checks.integer("keep", keep)

    def __call__(self, trainer: Trainer, history: History | None = None) -> None:
        """Save the run now. A failure to write is only a warning. `fit` calls this.

        Args:
            trainer: The trainer to save.
            history: Not used, since the file holds the trainer's whole history.
        """
        steps = trainer.steps
        with survivable(f"a checkpoint in {self._folder}"):
            trainer.save(self._folder / f"step-{steps:09d}.safetensors")
            trainer.once(lambda: self._rotate(steps))

    def unfinished(self, trainer: Trainer, history: History) -> None:
        """Save a `fit` that ends inside an epoch too. `fit` calls this.

        Args:
            trainer: The trainer to save.
            history: Not used, since the file holds the trainer's whole history.
        """
        self(trainer)

    def _rotate(self, steps: int) -> None:
        files = numbered(self._folder)
        for step in [step for step in files if step <= steps][: -self._keep]:
            files[step].unlink()

    @contextlib.contextmanager
    def during(self, trainer: Trainer) -> Iterator[None]:
        """Listen for SIGTERM while a `fit` runs. Only the main thread can.

        Args:
            trainer: The trainer to stop and save when the signal comes.

        Returns:
            A context manager, which `fit` enters before its first step and leaves after its last.
        """
        if max(numbered(self._folder), default=0) > trainer.steps:
            warn(
                f"{self._folder} holds a later step than this run's, which restore would prefer. "
                "Restore it first, or use another folder"
            )
        signals: list[Any] = []

        def stop(*details: Any) -> None:
            signals.append(details)
            trainer.stop()

        main = threading.current_thread() is threading.main_thread()
        before = signal.signal(signal.SIGTERM, stop) if main else None
        try:
            yield
            if trainer.stopped:
                self(trainer)
        finally:
            if main:
                signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
        if signals and callable(before):
            before(*signals[0])
        elif signals and before != signal.SIG_IGN:
            raise SystemExit(128 + signal.SIGTERM)
