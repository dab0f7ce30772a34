"""Windows that slide over `(N, *spatial, C)`: their values, and the way back from their results."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fluxlike.kernels.conv import taps


class Window(NamedTuple):
    """How a window slides over an input, with one entry for each spatial axis."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    pad: tuple[tuple[int, int], ...]

    @property
    def tiles(self) -> bool:
        """Whether the windows lie side by side, so that a reshape finds them."""
        return self.size == self.stride and not any(map(any, self.pad))

    def along(self, axis: int) -> "Window":
        """The window that slides like this one on one axis, and leaves the others as they are."""

        def only(values: tuple, neutral: Any) -> tuple:
            return tuple(value if i == axis else neutral for i, value in enumerate(values))

        return Window(only(self.size, 1), only(self.stride, 1), only(self.pad, (0, 0)))

    def by_axes(self) -> list["Window"]:
        """Those along each axis, from the last: in that order, the first of a tie is this one's."""
        return [self.along(axis) for axis in reversed(range(len(self.size)))]

    def taps(self, x: jax.Array, fill: float) -> list[jax.Array]:
        """For each place in the window, in row-major order, its value in every window."""
        padded = jnp.pad(x, ((0, 0), *self.pad, (0, 0)), constant_values=fill)
        return taps(padded, self.size, self.stride, (1,) * len(self.size))


def spread(
    dy: jax.Array, window: Window, shape: tuple[int, ...], chosen: jax.Array | None = None
) -> jax.Array:
    """Add each window's `dy` to all its places in an input of that shape, or to the `chosen` one.

    The input is seen as blocks of one stride, each of which meets only a few windows. So this is
    one elementwise pass, with no scatter and no zeros between the values.
    """
    axes = list(zip(shape[1:-1], *window, strict=True))
    counts = [-(-n // step) for n, _, step, _ in axes]
    # Block `i` meets the windows `i + shift`.
    shifts = [range(-((k - 1 - low) // s), (s - 1 + low) // s + 1) for _, k, s, (low, _) in axes]
    rows = zip(shifts, counts, dy.shape[1:-1], strict=True)
    edges = [(0, 0, 0), *((-own.start, c + own.stop - 1 - n, 0) for own, c, n in rows), (0, 0, 0)]
    dy, chosen = jax.tree.map(lambda x: lax.pad(x, jnp.zeros((), x.dtype), edges), (dy, chosen))
    inner = tuple(range(2, 2 * len(axes) + 1, 2))
    blocked = (len(dy), *itertools.chain(*zip(counts, window.stride, strict=True)), shape[-1])

    def term(shift: tuple[int, ...]) -> jax.Array:
        starts = (at - own.start for at, own in zip(shift, shifts, strict=True))
        part = slice(None), *(slice(a, a + c) for a, c in zip(starts, counts, strict=True))
        place, is_inside = jnp.int32(0), jnp.bool_(True)
        for axis, at, (_, size, step, (low, _)) in zip(inner, shift, axes, strict=True):
            offset = lax.broadcasted_iota(jnp.int32, blocked, axis) + (low - at * step)
            place, is_inside = place * size + offset, is_inside & (offset >= 0) & (offset < size)
        if chosen is not None:
            wanted = jnp.where(is_inside, place, -1).astype(chosen.dtype)
            is_inside = jnp.expand_dims(chosen[part], inner) == wanted
        return jnp.where(is_inside, jnp.expand_dims(dy[part], inner), 0)

    total = functools.reduce(jnp.add, map(term, itertools.product(*shifts)))
    whole = total.reshape(len(dy), *map(math.prod, zip(counts, window.stride, strict=True)), -1)
    return whole[:, *map(slice, shape[1:-1])]
