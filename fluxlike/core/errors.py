"""The errors and warnings that users see."""

import contextlib
import contextvars
import functools
import itertools
import os
import sys
import warnings
from collections.abc import Callable, Collection
from types import FrameType, TracebackType
from typing import Any, TypeVar, cast

import jax

_F = TypeVar("_F", bound=Callable[..., Any])
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = (_PACKAGE, os.path.dirname(jax.__file__) + os.sep, contextlib.__file__)
# True while a call is traced for reuse, where a warning would be given only the first time.
WARNINGS_RAISE = contextvars.ContextVar("warnings raise", default=False)


class FluxlikeError(Exception):
    """An error whose message is ours. It gains the place in a model, and loses library frames."""


class InputError(FluxlikeError, ValueError):
    """An argument, a model or data has a value that cannot be used."""


class InputTypeError(FluxlikeError, TypeError):
    """An argument, a model or data is of a kind that cannot be used."""


class ShapeError(InputError):
    """An array has the wrong shape for the place where it is used."""


class TooFewValues(ShapeError):
    """A norm has one value a channel, which a short last batch can cause."""


class BadValue(InputError):
    """One item of an array is wrong, such as a label out of range."""

    row: int | None = None

    def at(self, position: tuple[int, ...]) -> "BadValue":
        self.row = position[0] if position else None
        return self


class IntegerOverflow(InputError, OverflowError):
    """A 64-bit integer does not fit the 32 bits that JAX would keep."""


class CheckpointError(InputError):
    """A file is damaged, of another kind, or does not fit the model."""


class DeviceError(FluxlikeError, RuntimeError):
    """A device is missing or full, or arrays are not where they must be."""


class TrainingError(FluxlikeError, RuntimeError):
    """An error that stops training, or for a training feature that is used outside it."""


def _in_library(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_LIBRARIES)


def warn(message: str) -> None:
    """Warn, pointing at the user's own line."""
    if WARNINGS_RAISE.get():
        raise UserWarning(message)
    level, frame = 1, sys._getframe()
    while frame.f_back is not None and _in_library(frame):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


def _entries(error: BaseException) -> list[TracebackType]:
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def trim(error: BaseException) -> None:
    """Drop library frames from one of our errors, so that it ends at the user's line."""
    is_off = jax.config.values["jax_traceback_filtering"] == "off"
    if is_off or not isinstance(error, FluxlikeError):
        return
    kept = None
    for entry in reversed(_entries(error)):
        if not _in_library(entry.tb_frame):
            kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = kept


def public(function: _F) -> _F:
    """Mark an entry point: its errors are trimmed on the way out."""

    @functools.wraps(function)
    def entry(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            trim(error)
            raise

    return cast(_F, entry)


def listed(items: Collection[str], most: int = 12) -> str:
    """The first few items, for a message."""
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(itertools.islice(items, most)) + more
