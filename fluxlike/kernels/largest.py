"""The largest values of each row, for which a GPU would sort a whole vocabulary."""

import jax
import jax.numpy as jnp

from fluxlike.kernels.meshes import on_any_mesh
from fluxlike.runtime import target

_CHUNK = 64


def in_chunks(x: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """They all lie in the `count` chunks with the highest maxima, so only those are sorted."""
    rows, width = x.shape
    if 4 * count * _CHUNK > width:
        return tuple(jax.lax.top_k(x, count))  # type: ignore[return-value]
    padded = jnp.pad(x, ((0, 0), (0, -width % _CHUNK)), constant_values=-jnp.inf)
    chunks = padded.reshape(rows, -1, _CHUNK)
    chosen = jax.lax.top_k(chunks.max(2), count)[1].sort()  # in order, so that ties keep theirs
    candidates = jnp.take_along_axis(chunks, chosen[..., None], 1).reshape(rows, -1)
    values, places = jax.lax.top_k(candidates, count)
    return values, jnp.take_along_axis(chosen, places // _CHUNK, 1) * _CHUNK + places % _CHUNK


@on_any_mesh(0)
def top_k(x: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """`lax.top_k` of a matrix of floats: the values, largest first, and their places."""
    return target.by_platform(
        x, cpu=lambda x: tuple(jax.lax.top_k(x, count)), default=lambda x: in_chunks(x, count)
    )
