"""Sequences of unequal length as one array and its mask."""

from collections.abc import Iterable
from typing import Any, Literal

import jax
import numpy as np

from fluxlike.core.errors import InputError, ShapeError, public
from fluxlike.inputs import checks
from fluxlike.inputs.convert import exact


def bucket(length: int) -> int:
    """The least power of two that holds `length`."""
    return 1 << max(length - 1, 0).bit_length()


@public
def batchseq(
    sequences: Iterable[Any],
    pad: Any = 0,
    *,
    lengths: Iterable[int] | None = None,
    side: Literal["left", "right"] = "right",
) -> tuple[np.ndarray, np.ndarray]:
    """Pad sequences to one of a few lengths, so that few shapes are compiled.

    Args:
        sequences: `N` arrays or lists. Each is `(T, ...)`, with its own `T`.
        pad: The value of the padding.
        lengths: The lengths to choose from. The shortest that holds every sequence is taken. None
            stands for the powers of two.
        side: Whether the padding goes before each sequence, `"left"`, or after it, `"right"`.

    Returns:
        The NumPy array `(N, length, ...)`, and the mask `(N, length)`, True at real positions.

    Examples:
        >>> tokens, mask = fl.batchseq([[5, 6, 7], [8]])
        >>> tokens.tolist(), mask.sum(1).tolist()
        ([[5, 6, 7, 0], [8, 0, 0, 0]], [3, 1])
    """
    if side not in ("left", "right"):
        raise InputError(f'side must be "left" or "right", got {side!r}')
    rows = [np.array(jax.device_get(exact(row, "a sequence"))) for row in sequences]
    if not rows or not all(row.ndim for row in rows):
        raise ShapeError("expected a list of one or more sequences, such as [[1, 2], [3]]")
    filled = [row for row in rows if len(row)] or rows  # an empty list has no type or shape
    if len(shapes := {row.shape[1:] for row in filled}) > 1:
        raise ShapeError(f"the sequences' items must have one shape, got {sorted(shapes)}")
    longest = max(map(len, rows))
    if lengths is None:
        allowed = [bucket(longest)]
    else:
        allowed = [checks.integer("a length", length) for length in lengths]
    if not (fitting := [length for length in allowed if length >= longest]):
        raise InputError(
            f"a sequence has {longest} items, more than any of lengths={allowed}; cut it"
        )
    dtype, length = np.result_type(*{row.dtype for row in filled}), min(fitting)
    if dtype.kind in "biu" and not (np.isfinite(pad) and np.asarray(pad).astype(dtype) == pad):
        raise InputError(f"the sequences are {dtype}, which cannot hold pad={pad!r}")
    mask = np.arange(length) < np.array([len(row) for row in rows])[:, None]
    mask = mask if side == "right" else mask[:, ::-1].copy()
    array = np.full((len(rows), length, *shapes.pop()), pad, dtype)
    array[mask] = np.concatenate(filled)
    return array, mask
