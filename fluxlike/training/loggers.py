"""Callbacks that write each entry of the history to a file.

Both first drop what a lost run logged after the entry before, so a resumed log has no repeats.
"""

import csv
import os
import shutil
import time
from pathlib import Path
from typing import Any

from fluxlike.runtime import files
from fluxlike.runtime.environment import optional
from fluxlike.training.callbacks import survivable
from fluxlike.training.history import History
from fluxlike.training.trainer import Trainer

_FORMULA = ("=", "+", "-", "@", "\t", "\r", "'")  # how a cell starts that a spreadsheet would run


class _Logger:
    """A callback that writes each entry of the history somewhere."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)
        self._written: int | None = None  # the step of the last entry that this wrote

    def __call__(self, trainer: Trainer, history: History) -> None:
        """Write the newest entry. A failure to write is only a warning. `fit` calls this.

        Args:
            trainer: The trainer that is running.
            history: The entries of this `fit` so far.
        """
        *_, before, step = 0, *trainer.history_steps[-2:]  # before the first entry is step 0
        entry = {name: column[-1] for name, column in history.items() if column and name != "step"}
        with survivable(str(self._path)):
            trainer.once(
                lambda: self._write(step, entry, None if before == self._written else before)
            )
            self._written = step

    def _write(self, step: int, entry: dict[str, Any], keep_to: int | None) -> None:
        """Add an entry, after dropping all that is later than the step `keep_to`, if given."""
        raise NotImplementedError


class CSVLogger(_Logger):
    """A callback that writes a row for each entry: `step`, then the loss and the metrics.

    A name that a spreadsheet would take for a formula gets a leading `'`.

    Args:
        path: The file to write. A resumed run goes on in it. If a new run finds a file there, it
            keeps a copy with `.old` added to the name.

    Examples:
        >>> model = fl.Dense(1, 1, init=fl.ones)
        >>> trainer = fl.Trainer(lambda m, x: m(x).sum(), model, optax.sgd(1.0))
        >>> _ = trainer.fit([np.ones(1)], 2, callbacks=[fl.CSVLogger("log.csv")])
        >>> np.loadtxt("log.csv", str).tolist()
        ['step,loss', '1,1.0', '2,-1.0']
    """

    _columns: list[str]

    def _write(self, step: int, entry: dict[str, Any], keep_to: int | None) -> None:
        row = {"step": step} | {
            "'" * name.startswith(_FORMULA) + name: x for name, x in entry.items()
        }
        if keep_to is None and row.keys() <= {*self._columns} and self._path.exists():
            with self._path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self._columns).writerow(row)
            return
        columns, rows = self._read()
        if keep_to == 0 and (rows or columns):
            shutil.copy(self._path, f"{self._path}.old")
            columns = []
        last = step - 1 if keep_to is None else keep_to
        kept = [
            old for old in rows if (old.get("step") or "").isdecimal() and int(old["step"]) <= last
        ]
        self._columns = list(dict.fromkeys([*columns, *row]))
        with (
            files.replacing(self._path) as draft,
            draft.open("w", newline="", encoding="utf-8") as file,
        ):
            writer = csv.DictWriter(file, self._columns, extrasaction="ignore")
            writer.writeheader()
            writer.writerows([*kept, row])

    def _read(self) -> tuple[list[str], list[dict]]:
        if not self._path.exists():
            return [], []
        with self._path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
            reader = csv.DictReader(file)
            columns, rows = list(reader.fieldnames or ()), list(reader)
        if columns and "step" not in columns:
            raise OSError("it holds another table, with no step column, and is left as it is")
        return columns, rows


class TensorBoard(_Logger):
    """A callback that writes each entry as scalars, by step.

    It needs the `tensorboard` extra.

    Args:
        folder: Where the event files go, for `tensorboard --logdir folder`. It is made if it is
            missing.

    Examples:
        >>> log = fl.TensorBoard("logs")
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        super().__init__(folder)
        optional("tensorboardX", "tensorboard")

    def _write(self, step: int, entry: dict[str, Any], keep_to: int | None) -> None:
        # SummaryWriter writes on a thread that `flush` does not wait for, so use what is under it.
        from tensorboardX.proto.event_pb2 import Event, SessionLog
        from tensorboardX.proto.summary_pb2 import Summary
        from tensorboardX.record_writer import RecordWriter

        events = []
        if keep_to is not None:  # the reader drops earlier events from this step on
            self._path.mkdir(parents=True, exist_ok=True)
            seconds, nanoseconds = divmod(time.time_ns(), 10**9)  # files are read in name order
            self._file = self._path / f"events.out.tfevents.{seconds}.{nanoseconds:09d}"
            start = Event(step=keep_to + 1, session_log=SessionLog(status=SessionLog.START))
            events += [Event(file_version="brain.Event:2"), start]
        scalars = [
            Summary.Value(tag=name, simple_value=float(x))
            for name, x in entry.items()
            if not isinstance(x, list | str)
        ]
        events.append(Event(step=step, summary=Summary(value=scalars)))
        # The writer can only start a file, so each entry is written apart and then appended.
        with files.drafts(self._path) as folder:
            writer = RecordWriter(str(folder / "entry"))
            for event in events:
                event.wall_time = time.time()
                writer.write(event.SerializeToString())
            writer.close()
            with self._file.open("ab") as file:
                file.write((folder / "entry").read_bytes())
