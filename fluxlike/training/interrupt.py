"""Holding signals back while a trainer's records are half written."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
]


class Gate:
    """A context manager that holds signals back until its block ends. A second one gets through."""

    def __init__(self, handlers: dict) -> None:
        self._handlers, self._held, self._is_shut = handlers, dict[int, Any](), False

    def receive(self, number: int, frame: Any) -> None:
        if self._is_shut and number not in self._held:
            self._held[number] = frame
        else:
            self._held.pop(number, None)
            self._handlers[number](number, frame)

    def __enter__(self) -> None:
        self._is_shut = True

    def __exit__(self, *_: object) -> None:
        self._is_shut = False
        while self._held:
            number, frame = self._held.popitem()
            self._handlers[number](number, frame)


@contextlib.contextmanager
def gate() -> Iterator[Gate]:
    """A gate before the handlers of Ctrl-C and other signals. Shutting it costs next to nothing."""
    main = threading.current_thread() is threading.main_thread()
    handlers: dict = {n: f for n in _SIGNALS if main and callable(f := signal.getsignal(n))}
    made = Gate(handlers)
    try:
        for number in handlers:
            signal.signal(number, made.receive)
        yield made
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) == made.receive:  # the user's code may have set another
                signal.signal(number, handler)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Deliver Ctrl-C or another handled signal when the block ends, and a second one at once."""
    with gate() as made, made:
        yield
