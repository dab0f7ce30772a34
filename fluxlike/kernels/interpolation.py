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


def _ends(x: jax.Array, axis: int, below: Any, above: Any, share: Any) -> tuple:
    """Each output's two inputs, and a share of the second that is not 0, which spoils inf."""
    low, high = (jnp.take(x, at, axis, mode="clip") for at in (below, above))
    return low, high, _along(share + (below == above) * (0.5 - share), axis, x)


def plain(x: jax.Array, axis: int, below: Any, above: Any, share: Any) -> jax.Array:
    low, high, share = _ends(x, axis, below, above, share)
    return low * (1 - share) + high * share


def _by_difference(x: jax.Array, axis: int, below: Any, above: Any, share: Any) -> jax.Array:
    """The same value, in a layout that the CPU need not copy before a convolution."""
    (low, high, share), most = _ends(x, axis, below, above, share), jnp.finfo(x.dtype).max
    return low + (high - jnp.clip(low, -most, most)) * share  # or inf would cancel itself


def interpolate(x: jax.Array, axis: int, below: Any, above: Any, share: Any) -> jax.Array:
    """For rising positions. Each input's gradient gathers from its readers: scattering is slow."""
    if not isinstance(below, np.ndarray) or is_split(x) or jnp.iscomplexobj(x):
        return plain(x, axis, below, above, share)
    inputs = np.arange(x.shape[axis])
    first, end = np.searchsorted(above, inputs), np.searchsorted(below, inputs, "right")
    if (count := (end - first).max()) > _MOST_READERS:
        return plain(x, axis, below, above, share)

    def forward(xs: list, _: list) -> jax.Array:
        return _by_difference(xs[0], axis, below, above, share)

    def formula(xs: list, _: list) -> jax.Array:
        return plain(xs[0], axis, below, above, share)

    def backward(_: None, dy: jax.Array) -> tuple:
        # An input with fewer readers than the others takes its last one again, and shares out its
        # weight. Another output with a weight of zero would pass on an infinite gradient as NaN.
        readers = np.clip(first + np.arange(count)[:, None], None, end - 1).clip(0)
        total: Any = 0
        for at in readers:
            weight = (below[at] == inputs) * (1 - share[at]) + (above[at] == inputs) * share[at]
            uses = (readers == at).sum(0)
            total += jnp.take(dy, at, axis, mode="clip") * _along(weight / uses, axis, dy)
        is_read = first < end
        return [total if is_read.all() else jnp.where(_along(is_read, axis, dy) != 0, total, 0)], []

    kernel = jax.custom_vjp(forward)
    kernel.defvjp(lambda xs, _: (forward(xs, []), None), backward)
    return with_all_derivatives(kernel, formula)([x], [])
