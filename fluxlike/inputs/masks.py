"""Masks, which are True where an item counts, and keeping padding out of results."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.core.arrays import is_inexact, is_traced
from fluxlike.core.errors import InputTypeError, ShapeError
from fluxlike.core.pass_state import open_passes
from fluxlike.inputs import value_checks
from fluxlike.inputs.convert import host_or_jax, is_foreign, is_numbers

_HUGE = 2.0**32  # products of a few numbers below this are still finite in float32
_FOR_LENGTHS = "For lengths, pass np.arange(T) < lengths[:, None]"


def boolean(mask: Any, name: str = "mask") -> Any:
    """A mask as booleans. Floats are refused: an additive mask means the opposite."""
    mask = host_or_jax(mask, name)
    if mask.dtype == bool:
        return mask
    if is_inexact(mask):
        raise InputTypeError(f"{name} must be boolean, True where an item counts; got {mask.dtype}")
    if is_traced(mask) and mask.ndim == 1 and not open_passes():
        raise InputTypeError(
            "the mask is a vector of integers, which under a JAX transform cannot be told from "
            f"lengths. For ones and zeros, pass mask != 0. {_FOR_LENGTHS}"
        )
    value_checks.require(
        lambda x: value_checks.within(x, 2),
        mask,
        lambda value, at: (
            f"{name} must be boolean, True where an item counts; got {value} at position {at}. "
            f"{_FOR_LENGTHS}; for tokens, tokens != 0"
        ),
    )
    return mask.astype(bool)


def fits(mask: Any, shape: Sequence[int]) -> bool:
    """Whether a mask covers the leading axes of `shape`."""
    return mask.shape == tuple(shape[: mask.ndim])


def spread(mask: Any, ndim: int) -> Any:
    """A mask with axes of size 1 added at its end."""
    return mask.reshape(mask.shape + (1,) * (ndim - mask.ndim))


def leading(mask: Any, shape: Sequence[int]) -> Any:
    """A mask over the leading axes of `shape`, given size-1 axes for the rest. None stays None."""
    if mask is None:
        return None
    if not fits(mask := boolean(mask), shape):
        raise ShapeError(
            f"the mask must cover the leading axes of {tuple(shape)}, got shape {mask.shape}"
        )
    return spread(mask, len(shape))


def rows(mask: Any, shape: Sequence[int]) -> Any:
    """`leading`, for a mask whose positions are gone: a row counts if any of them did."""
    return leading(mask.any(tuple(range(1, mask.ndim))), shape)


def windowed(mask: Any, shape: Sequence[int]) -> Any:
    """`leading`, for a layer that often follows one which has changed the positions."""
    if mask is not None and not fits(mask := boolean(mask), shape):
        raise ShapeError(
            f"the mask has shape {mask.shape}, which does not cover the leading axes of "
            f"{tuple(shape)}. If an earlier layer changed those, split the model there, and give "
            "the rest a new mask, or none"
        )
    return leading(mask, shape)


def zeroed(x: jax.Array, mask: Any) -> jax.Array:
    """`x` with zeros where a mask, which has as many axes, is False."""
    return x if mask is None else jnp.where(mask, x, 0)


def zero_unsafe_padding(x: Any, mask: Any) -> Any:
    """`x` with zeros in place of masked values that are not finite, or are huge.

    A layer that takes no mask works on padding too, and its zero gradient times NaN would be NaN.
    Ordinary values stay, since a position that is masked as a key may still be a query. Whatever
    is not an array of floats that the mask fits stays too: a user's layer may take any `mask`.
    """
    if isinstance(x, tuple) and not hasattr(x, "_fields"):
        return tuple(zero_unsafe_padding(item, mask) for item in x)
    if not (_is_data(mask) and _is_data(x)):
        return x
    try:
        kept, array = host_or_jax(mask), host_or_jax(x, mask=mask)
    except (TypeError, ShapeError, OverflowError):  # ragged bags, a table with text, long ids
        return x
    if is_inexact(kept) or not is_inexact(array) or not fits(kept, array.shape):
        return x
    ordinary = jnp.abs(array).astype(jnp.float32) < _HUGE
    return jnp.where(spread(kept != 0, array.ndim) | ordinary, array, 0)


def _is_data(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray) or is_foreign(value) or is_numbers(value)
