"""The loop of `fit`: epochs of batches, and the place where it stands."""

import contextlib
import dataclasses
from collections.abc import Callable

from fluxlike.core.errors import TooFewValues
from fluxlike.data.feed import Batch, Feed, Span
from fluxlike.training.engine import Engine
from fluxlike.training.history import Tally
from fluxlike.training.interrupt import uninterrupted
from fluxlike.training.objective import batch_size


@dataclasses.dataclass
class Cursor:
    """A place in the data: the epochs finished, and the batches and sums of the current one."""

    epoch: int = 0
    position: int = 0
    since: int = 0  # the epoch at which the data last changed
    signature: list = dataclasses.field(default_factory=list)
    tally: Tally = dataclasses.field(default_factory=Tally)

    def attach(self, feed: Feed) -> None:
        """Keep the place if it means the same in this data, and start an epoch otherwise."""
        if feed.signature != self.signature:
            self.signature, self.since = feed.signature, self.epoch
            self.restart()
        elif feed.one_shot:
            self.restart()

    def restart(self) -> None:
        self.position, self.tally = 0, Tally()


def run_epoch(
    engine: Engine,
    feed: Feed,
    cursor: Cursor,
    entropy: list[int],
    limit: int | None,
    planned: int,
    report: Callable[[], None],
) -> bool:
    """Train on the rest of an epoch, or on `limit` batches of it, and say whether it ended.

    However this returns or raises, the cursor is left at the first batch that was not trained on.
    """
    start, before = cursor.position, engine.steps
    pieces = feed.epoch(
        cursor.epoch, entropy, start, limit, lambda batch: engine.steps_at_once(batch, planned)
    )
    try:
        with contextlib.closing(pieces):
            for piece in pieces:
                with uninterrupted():
                    _dispatch(engine, piece, feed, cursor.tally)
                engine.poll(throttle=True)
                report()
    finally:
        try:
            engine.sync()
        finally:
            cursor.position = start + engine.steps - before
    stopped = cursor.position - start == limit
    return feed.one_shot or not stopped or cursor.position == feed.length


def _dispatch(engine: Engine, piece: Batch | Span, feed: Feed, tally: Tally) -> None:
    try:
        engine.run(piece, tally)
    except TooFewValues as error:
        if (
            isinstance(piece, Batch)
            and piece.rows is not None
            and batch_size(piece.arguments) < feed.signature[-1]
        ):
            error.args = (
                f"{error}. This is the loader's short last batch: pass partial=False to drop it",
            )
        raise
