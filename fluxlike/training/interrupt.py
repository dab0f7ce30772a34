"""Holding Ctrl-C back while a trainer's books are half written."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Deliver a Ctrl-C when the block ends. A second one is delivered at once."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held: list[tuple] = []

    def hold(*details: Any) -> None:
        if held:
            handler(*held.pop())
        held.append(details)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held.pop())
