"""Reading batches from an iterable, and going back to those that were not trained on."""

import collections
import itertools
from collections.abc import Iterator
from typing import Any

from fluxlike.core.errors import warn
from fluxlike.data.batches import Batch, arguments


class Reader:
    """An open iterator over a user's batches, which is kept from one `fit` to the next.

    Iterating anew might give another order. Steps are dispatched before earlier ones are known to
    be good, so the reader also keeps recent batches, to give them again after a failure.
    """

    def __init__(self) -> None:
        self.source: Any = None
        self._iterator: Iterator[Any] = iter(())
        self._position = 0
        self._unread: collections.deque[Batch] = collections.deque()
        self._recent: collections.deque[Batch] = collections.deque()

    def batches(self, data: Any, start: int) -> Iterator[Batch]:
        one_shot = isinstance(data, Iterator)
        in_step = 0 < start == self._position and not isinstance(data, list | tuple)
        if data is not self.source or not (one_shot or in_step):
            if start and "Random" in type(getattr(data, "sampler", None)).__name__:
                warn(
                    "this loader shuffles anew, so the rest of the epoch repeats some items and "
                    "misses others. A fluxlike.DataLoader resumes exactly"
                )
            self.source = data
            self._iterator = itertools.islice(data, 0 if one_shot else start, None)
            self._unread.clear()
        self._position = start
        self._recent.clear()
        # The user's own iterator runs on the user's thread, ahead of the device all the same.
        fresh = (Batch(arguments(batch)) for batch in self._iterator)
        while (batch := self._unread.popleft() if self._unread else next(fresh, None)) is not None:
            self._recent.append(batch)
            self._position += 1
            yield batch

    def confirm(self, waiting: int) -> None:
        """Forget all batches but the last few, which may yet fail."""
        while len(self._recent) > waiting:
            self._recent.popleft()

    def give_back(self, position: int, *, failed: bool) -> None:
        """Go back to the first batch that was not trained on. An iterator loses one that failed."""
        untrained = list(self._recent)[max(len(self._recent) - (self._position - position), 0) :]
        self._recent.clear()
        self._position = position
        if failed and not isinstance(self.source, Iterator):
            self.source = None  # it is read again, by when the user may have mended it
        self._unread.extendleft(reversed(untrained[1:] if failed else untrained))
