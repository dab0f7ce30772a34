"""Saying where in a model something happened: an error, or an output that is being watched."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fluxlike.core.errors import is_ours, trim

Watcher = Callable[[str, Any, Any], None]
WATCHER: contextvars.ContextVar[Watcher | None] = contextvars.ContextVar("watcher", default=None)


@contextlib.contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Call `watcher(path, layer, output)` after each layer of a model in a pass has run."""
    token = WATCHER.set(watcher)
    try:
        yield
    finally:
        WATCHER.reset(token)


class Place(NamedTuple):
    """What an error knows, on its way out through the enclosing layers."""

    within: Any  # the outermost layer so far
    path: str  # from there to the culprit
    culprit: str
    message: str


def place_of(error: BaseException) -> Place | None:
    return getattr(error, "_fluxlike_place", None)


def set_place(error: BaseException, within: Any, path: str, culprit: str) -> None:
    """Write the place into one of our own messages, or into a note on anyone else's."""
    old = place_of(error)
    label = f"{path}: {culprit}" if path else culprit
    if is_ours(error):
        message = old.message if old else str(error.args[0])
        error.args = (f"{label}: {message}",)
    else:
        message = f"Raised in {label}"
        notes = getattr(error, "__notes__", [])
        error.__notes__ = [*(note for note in notes if not old or note != old.message), message]
    error.__dict__["_fluxlike_place"] = Place(within, path, culprit, message)
    trim(error)
