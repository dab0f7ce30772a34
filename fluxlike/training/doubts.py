"""Warnings about values, which leave a compiled program among its metrics."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from fluxlike.core.errors import warn

_MARK = "\0"  # starts no name of a user's


def as_metrics(doubts: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """Each doubt as a total and a count, so that it passes through whatever sums metrics."""
    return {_MARK + message: jnp.full(2, found, jnp.float32) for message, found in doubts.items()}


def without(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """The user's own metrics."""
    return {name: value for name, value in metrics.items() if not name.startswith(_MARK)}


def report(metrics: Mapping[str, Any], given: set[str]) -> None:
    """Give the warnings among metrics on the host, but none of those already `given`."""
    for name, found in metrics.items():
        if name.startswith(_MARK) and name not in given and (found > 0).any():
            given.add(name)
            warn(name.removeprefix(_MARK))
