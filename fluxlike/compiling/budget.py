"""Deciding when a loop that reruns a program should trace its Python again."""

import contextlib
import time
from collections.abc import Iterator

_PAUSE = 1.0  # seconds, in which a person may have edited the code


class TraceBudget:
    """An allowance of time that a loop may spend on tracing its code again.

    Only a new trace shows for certain that the user's code has not changed, but one at every turn
    would make the loop slow. So the loop earns credit as it runs, and each trace spends some.

    Args:
        share: The fraction of the loop's time that may go to tracing.
        head_start: Seconds of credit at the start, so that a short loop is traced at every turn.
    """

    def __init__(self, share: float = 0.005, head_start: float = 0.1) -> None:
        self._share, self._credit, self._cost = share, head_start, 0.0
        self._last, self._gap = time.monotonic(), 0.0

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Charge the block's time to the budget."""
        start = time.monotonic()
        yield
        self._cost = time.monotonic() - start
        self._credit = max(self._credit - self._cost, -self._cost)

    def note_turn(self) -> None:
        """Note the end of a turn, which may have had to wait for the compiler."""
        now = time.monotonic()
        if self._credit < self._cost:
            self._credit = min(self._credit + self._share * (now - self._last), self._cost)
        self._last = now

    def has_paused(self) -> bool:
        """Whether a second has passed since the last turn, unless slow turns are the rule."""
        usual, self._gap = self._gap, time.monotonic() - self._last
        return self._gap > _PAUSE and self._gap > min(10 * self._cost, 3 * usual)

    def can_afford(self) -> bool:
        """Whether there is credit for another trace as long as the last."""
        return self._credit >= self._cost
