"""Reading images `(N, *spatial, C)` at any positions, between their pixels."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp

from fluxlike.core.arrays import at_least_f32

Taps = list[tuple[jax.Array, jax.Array]]  # the pixels around each position, and their weights


def cubic(distance: jax.Array, a: float = -0.75) -> jax.Array:
    """Keys's kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return jnp.where(distance <= 1, near, jnp.where(distance <= 2, far, 0))


def linear_taps(position: jax.Array) -> Taps:
    low = jnp.floor(position)
    return [(low, 1 - (position - low)), (low + 1, position - low)]


def cubic_taps(position: jax.Array) -> Taps:
    low = jnp.floor(position)
    part = position - low
    distances = (1 + part, part, 1 - part, 2 - part)
    return [(low + offset, cubic(distance)) for offset, distance in enumerate(distances, -1)]


def _inside(position: jax.Array, n: Any, padding: int, corners: bool) -> jax.Array:
    """A position, moved by the padding: 0 is zeros, 1 is the border and 2 is reflection."""
    if padding == 2:
        low, span = (0, n - 1) if corners else (-0.5, n)
        turn = (position - low) % (2 * span) if span != 0 else jnp.zeros_like(position)
        position = jnp.where(turn <= span, turn, 2 * span - turn) + low
    if padding:
        position = jnp.where(position <= 0, 0, jnp.where(position >= n - 1, n - 1, position))
    return position


def sample(x: jax.Array, grid: jax.Array, mode: int, padding: int, corners: bool) -> jax.Array:
    """`mode` is 0 for linear, 1 for nearest and 2 for cubic. The grid names the last axis first."""
    sizes, wide, axes = x.shape[1:-1], at_least_f32(x), []
    for n, unit in zip(sizes, jnp.unstack(at_least_f32(grid), axis=-1)[::-1], strict=True):
        position = (unit + 1) / 2 * (n - 1) if corners else ((unit + 1) * n - 1) / 2
        if mode == 2:
            axes.append([(_inside(at, n, padding, corners), w) for at, w in cubic_taps(position)])
        else:
            position = _inside(position, n, padding, corners)
            nearest = [(jnp.round(position), jnp.ones_like(position))]
            axes.append(nearest if mode == 1 else linear_taps(position))
    rows, y = jnp.arange(x.shape[0]).reshape(-1, *[1] * (grid.ndim - 2)), jnp.zeros(())
    for corner in itertools.product(*axes):
        places = [at.astype(int) for at, _ in corner]
        pixels = wide.at[rows, *places].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        y += pixels * math.prod(weight[..., None] for _, weight in corner)
    return y.astype(x.dtype)
