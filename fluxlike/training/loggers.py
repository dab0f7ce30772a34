"""Callbacks that write each entry of the history to a file.

Both first drop what a lost run logged after the entry before, so a resumed log has no repeats.
"""

import csv
import functools
import io
import itertools
import os
import shutil
import time
from pathlib import Path
from typing import Any

from fluxlike.runtime import files
from fluxlike.runtime.environment import optional
from fluxlike.training.callbacks import survivable
from fluxlike.training.history import STEP_METRIC, History
from fluxlike.training.trainer import Trainer

_FORMULA = ("=", "+", "-", "@", "\t", "\r", "'")  # how a cell starts that a spreadsheet would run


class _Logger:
    """A callback that writes each entry of the history somewhere."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)
        self._written: int | None = None  # the step of the last entry that this wrote
        self._newest: tuple[int, dict] = 0, {}  # the last entry that this saw, with its step
        self._waiting: list[tuple[int, int, dict]] = []  # entries, after the step before and theirs

    def __call__(self, trainer: Trainer, history: History) -> None:
        """Write the newest entry. `fit` calls this.

        A failure to write is only a warning, and the entry is written with the next one.

        Args:
            trainer: The trainer that is running.
            history: The entries of this `fit` so far.
        """
        *_, before, step = 0, *trainer.history_steps[-2:]  # before the first entry is step 0
        self._newest = step, _newest(trainer, history)
        self._waiting.append((before, *self._newest))
        self._flush(trainer)

    def _amend(self, trainer: Trainer, history: History) -> None:
        """Add to the newest entry what later callbacks have logged."""
        step, seen = self._newest
        if late := {k: x for k, x in _newest(trainer, history).items() if k not in seen}:
            self._waiting.append((step, step, late))
            self._flush(trainer)

    def _flush(self, trainer: Trainer) -> None:
        with survivable(str(self._path)):
            while self._waiting:
                before, step, entry = self._waiting[0]
                keep_to = None if before == self._written else before
                trainer.once(functools.partial(self._write, step, entry, keep_to))
                self._written, self._waiting = step, self._waiting[1:]

    def _write(self, step: int, entry: dict[str, Any], keep_to: int | None) -> None:
        """Add values at a step, after dropping all that is later than `keep_to`, if given."""
        raise NotImplementedError


def _newest(trainer: Trainer, history: History) -> dict[str, Any]:
    """The values that were logged at the newest entry."""
    entry = history._added(trainer._fit_state.lengths)
    if trainer._fit_state.counts_steps:
        entry.pop("step", None)
    return {STEP_METRIC if name == "step" else name: x for name, x in entry.items()}


def _cell(value: Any) -> Any:
    return "'" + value if isinstance(value, str) and value.startswith(_FORMULA) else value


class CSVLogger(_Logger):
    """A callback that writes a row for each entry: `step`, then the loss and the metrics.

    A value that was not logged at an entry is blank. Text that a spreadsheet would take for a
    formula gets a leading `'`.

    Args:
        path: The file to write. A resumed run goes on in it. If a new run finds a file there, it
            keeps a copy with `.old` added to the name, or `.old.2` and so on if that is taken.

    Examples:
        >>> model = fl.Dense(1, 1, init=fl.ones)
        >>> trainer = fl.Trainer(lambda m, x: m(x).sum(), model, optax.sgd(1.0))
        >>> _ = trainer.fit([np.ones(1)], 2, callbacks=[fl.CSVLogger("log.csv")])
        >>> np.loadtxt("log.csv", str).tolist()
        ['step,loss', '1,1.0', '2,-1.0']
    """

    _columns: list[str]

    def _write(self, step: int, entry: dict[str, Any], keep_to: int | None) -> None:
        row = {"step": step} | {_cell(name): _cell(x) for name, x in entry.items()}
        is_next = keep_to is None and step != self._written and self._path.exists()
        if is_next and row.keys() <= {*self._columns}:
            files.append(self._path, self._encoded([row]))
            return
        columns, rows = self._read()
        if keep_to == 0 and (rows or columns):
            self._keep_old()
            columns = []
        rows = [old for old in rows if (old.get("step") or "").isdecimal()]
        kept = [old for old in rows if int(old["step"]) <= (step if keep_to is None else keep_to)]
        row = kept.pop() | row if kept and int(kept[-1]["step"]) == step else row
        self._columns = list(dict.fromkeys([*columns, *row]))
        with files.replacing(self._path) as draft:
            draft.write_bytes(self._encoded([{name: name for name in self._columns}, *kept, row]))

    def _encoded(self, rows: list[dict]) -> bytes:
        csv.DictWriter(text := io.StringIO(), self._columns, extrasaction="ignore").writerows(rows)
        return text.getvalue().encode(errors="backslashreplace")

    def _keep_old(self) -> None:
        names = (f"{self._path}.old" + f".{n}" * (n > 1) for n in itertools.count(1))
        with files.replacing(next(itertools.filterfalse(os.path.exists, names))) as draft:
            shutil.copyfile(self._path, draft)

    def _read(self) -> tuple[list[str], list[dict]]:
        if not self._path.exists():
            return [], []
        limit = csv.field_size_limit(2**31 - 1)
        try:
            with self._path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
                reader = csv.DictReader(file)
                columns, rows = list(reader.fieldnames or ()), list(reader)
        finally:
            csv.field_size_limit(limit)
        if columns and "step" not in columns:
            raise OSError("it holds another table, with no step column, and is left as it is")
        return columns, rows


class TensorBoard(_Logger):
    """A callback that writes each entry's numbers as scalars, by step.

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
            Summary.Value(tag=name.encode(errors="backslashreplace"), simple_value=float(x))
            for name, x in entry.items()
            if isinstance(x, float) or (isinstance(x, int) and abs(x) < 1e308)
        ]
        events.append(Event(step=step, summary=Summary(value=scalars)))
        # The writer can only start a file, so each entry is written apart and then appended.
        with files.drafts(self._path) as folder:
            writer = RecordWriter(str(folder / "entry"))
            for event in events:
                event.wall_time = time.time()
                writer.write(event.SerializeToString())
            writer.close()
            files.append(self._file, (folder / "entry").read_bytes())
