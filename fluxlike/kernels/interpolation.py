"""Linear interpolation along an axis: each output lies a `share` of the way between two inputs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.kernels.meshes import is_split
from fluxlike.kernels.reverse_only import with_all_derivatives

_MOST_READERS = 17  # of one input. That is enough to enlarge eight times


def _along(vector: Any, axis: int, like: jax.Array) -> jax.Array:
    return jnp.asarray(vector, like.dtype).reshape(
        [-1 if i == axis else 1 for i in range(like.ndim)]
    )


def plain(x: jax.Array, axis: int, below: Any, above: Any, share: Any) -> jax.Array:
    low, high = (jnp.take(x, at, axis, mode="clip") for at in (below, above))
    return low + (high - low) * _along(share, axis, x)


def interpolate(x: jax.Array, axis: int, below: Any, above: Any, share: Any) -> jax.Array:
    """For rising positions. Each input's gradient gathers from its readers: scattering is slow."""
    if not isinstance(below, np.ndarray) or is_split(x):
        return plain(x, axis, below, above, share)
    inputs = np.arange(x.shape[axis])
    first, end = np.searchsorted(above, inputs), np.searchsorted(below, inputs, "right")
    if (count := (end - first).max()) > _MOST_READERS:
        return plain(x, axis, below, above, share)

    def forward(xs: list, _: list) -> jax.Array:
        return plain(xs[0], axis, below, above, share)

    def backward(_: None, dy: jax.Array) -> tuple:
        total: Any = 0
        for reader in first + np.arange(count)[:, None]:
            at = np.minimum(reader, len(share) - 1)
            weight = (below[at] == inputs) * (1 - share[at]) + (above[at] == inputs) * share[at]
            total += jnp.take(dy, at, axis, mode="clip") * _along(weight * (reader < end), axis, dy)
        return [total], []

    kernel = jax.custom_vjp(forward)
    kernel.defvjp(lambda xs, _: (forward(xs, []), None), backward)
    return with_all_derivatives(kernel, forward)([x], [])
