"""Holding signals back while a trainer's records are half written."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
]


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Deliver Ctrl-C or another handled signal when the block ends, and a second one at once."""
    main = threading.current_thread() is threading.main_thread()
    handlers: dict = {n: f for n in _SIGNALS if main and callable(f := signal.getsignal(n))}
    held: dict[int, Any] = {}

    def hold(number: int, frame: Any) -> None:
        if number in held:
            handlers[number](number, held.pop(number))
        held[number] = frame

    for number in handlers:
        signal.signal(number, hold)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in held.items():
            handlers[number](number, frame)
