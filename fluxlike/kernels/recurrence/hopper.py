"""Fitting an LSTM or a GRU in 16 bits to our own kernel, which is for the H100's generation."""

import functools

import jax
import jax.numpy as jnp

from fluxlike.core.arrays import is_fixed, is_half
from fluxlike.kernels.recurrence.loop import Gates, State, plain
from fluxlike.kernels.reverse_only import with_all_derivatives
from fluxlike.runtime.backends import runs_our_kernels

_SIZES = range(128, 513, 64)  # whose weights fit a cluster of blocks
_MOST_ROWS = 256  # more would take turns on the chip, and the loop is as fast
_FEWEST_STEPS = 16  # fewer would not repay loading the weights


def takes(weight: jax.Array, x: jax.Array, state: State) -> bool:
    return (
        is_half(weight)
        and x.dtype == state[0].dtype == weight.dtype
        and len(weight) in _SIZES
        and weight.shape[1] // len(weight) in (3, 4)
        and x.ndim == 3
        and is_fixed(*x.shape)
        and x.shape[0] >= _FEWEST_STEPS
        and 0 < x.shape[1] <= _MOST_ROWS
        and runs_our_kernels()
    )


def _kernel(gates: Gates, inputs: list, mask: jax.Array | None) -> jax.Array:
    from fluxlike.kernels.recurrence import mosaic  # Pallas takes a second to import

    def padded(x: jax.Array) -> jax.Array:
        return jnp.pad(x, [*[(0, 0)] * (x.ndim - 2), (0, -rows % mosaic.ROWS), (0, 0)])

    weight, x, *rest = inputs
    (length, rows, _), sides = x.shape, [own for own in rest if own.ndim == 3]
    if mask is not None:
        mask = jnp.broadcast_to(mask, (length, rows, len(weight))).astype(x.dtype)
    steps = x, next(iter(sides), None), mask
    return mosaic.recur(gates, weight, *jax.tree.map(padded, (steps, tuple(rest[len(sides) :]))))[
        :, :rows
    ]


def _formula(gates: Gates, inputs: list, mask: jax.Array | None) -> jax.Array:
    weight, x, *rest = inputs
    side, state = (rest[0], rest[1:]) if rest[0].ndim == 3 else (None, rest)
    ys, last = plain(gates, 1, weight, None, (x, side, mask), tuple(state))
    return jnp.concatenate([ys, *(own[None].astype(ys.dtype) for own in last[1:])])


def recur(gates: Gates, weight: jax.Array, _: None, inputs: tuple, state: State) -> tuple:
    x, side, mask = inputs
    forms = (functools.partial(form, gates) for form in (_kernel, _formula))
    ys = with_all_derivatives(*forms)(jax.tree.leaves((weight, x, side, state)), mask)
    last = (ys[len(x) - 1 + index].astype(own.dtype) for index, own in enumerate(state))
    return ys[: len(x)], tuple(last)
