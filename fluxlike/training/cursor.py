"""Where a run stands: in its data, and in its history."""

import dataclasses
from typing import Any

from fluxlike.data.feed import Feed
from fluxlike.data.reader import Reader
from fluxlike.metrics.tally import Tally
from fluxlike.training.history import History


@dataclasses.dataclass
class Cursor:
    """A run's place in its data and in its history. A checkpoint holds all of it."""

    epoch: int = 0  # finished
    position: int = 0  # batches of the current epoch
    signature: list = dataclasses.field(default_factory=list)  # of the data; see `Feed`
    digest: int | None = None
    tally: Tally = dataclasses.field(default_factory=Tally)  # since the last entry
    steps: list[int] = dataclasses.field(default_factory=list)  # at each entry of the history
    # The names in a last entry that only the end of a `fit` made. Training on takes it back.
    provisional: list[str] = dataclasses.field(default_factory=list)
    items: dict[str, Any] = dataclasses.field(default_factory=dict)  # of training and validation
    # For each name, the length of its history when its data changed, and when a model was assigned.
    since_data: dict[str, int] = dataclasses.field(default_factory=dict)
    since_model: dict[str, int] = dataclasses.field(default_factory=dict)

    def compare_anew(self, feed: Feed, history: History, *, validation: bool) -> None:
        """Note it if values from now on are measured on other data than the earlier ones."""
        side = "validation" if validation else "training"
        now = {side: feed.items}
        if validation and (checksum := feed.checksum()) is not None:
            now["checksum"] = checksum
        before, self.items = self.items, self.items | now
        if any(before.get(name, value) != value for name, value in now.items()):
            for name, values in history.items():
                if name.startswith("val_") == validation:
                    self.since_data[name] = len(values)

    def take_back(self, history: History) -> None:
        """Remove a provisional last entry from the history, since training goes on from it."""
        for name in self.provisional:
            history[name].pop()
            if not history[name]:
                del history[name]
        if self.provisional:
            self.steps.pop()
        self.provisional = []


@dataclasses.dataclass
class FitState:
    """The records that a trainer keeps on the host from one `fit` to the next."""

    cursor: Cursor = dataclasses.field(default_factory=Cursor)
    history: History = dataclasses.field(default_factory=History)
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)
    reader: Reader = dataclasses.field(default_factory=Reader)
    origins: list[Any] = dataclasses.field(default_factory=list)  # of the epoch that is under way
    # While steps are dispatched: the step count at the epoch's start.
    epoch_start: int | None = None
    fitting: bool = False
    stop_asked: bool = False
    stopped: bool = False
    carry_assigned: bool = False
    restored: bool = False  # and no `fit` has run since
    lengths: dict[str, int] = dataclasses.field(default_factory=dict)  # before the newest entry
    counts_steps: bool = False  # whether that entry's "step" is the number of steps
