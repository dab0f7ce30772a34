"""Products with a weight that is `integers * scale`, which is wide only while it is used.

int8 integers are `(inputs, outputs)`, with a `(1, outputs)` scale. uint8 ones hold in each byte the
levels of two neighbouring inputs, plus 8, and their scale has a row for each group of inputs.
"""

import math

import jax
import jax.numpy as jnp

from fluxlike.core.arrays import is_fixed
from fluxlike.kernels.meshes import on_any_mesh
from fluxlike.kernels.precision import broadcast, matmul
from fluxlike.runtime import target

_VALUES_A_BLOCK = 1 << 18  # which stay in a core's cache
_FEWEST_COLUMNS, _MOST_COLUMNS = 64, 1024


@on_any_mesh(None)
def widened(integers: jax.Array, scale: jax.Array) -> jax.Array:
    """The `(inputs, outputs)` weight, in the type of `scale`."""
    if integers.dtype == jnp.uint8:
        shifts = 4 * jnp.arange(2, dtype=jnp.uint8)[None, :, None]
        integers = ((integers[:, None] >> shifts) & 15).astype(jnp.int8) - 8
    groups = integers.reshape(len(scale), -1, scale.shape[1]).astype(scale.dtype)
    return (groups * broadcast(scale[:, None], groups.shape)).reshape(-1, scale.shape[1])


def plain(x: jax.Array, integers: jax.Array, scale: jax.Array) -> jax.Array:
    if integers.dtype == jnp.uint8 or x.dtype == jnp.float16:  # whose range the sums could pass
        return matmul(x, widened(integers, scale))
    # A GPU makes a bare conversion a part of the product, which then reads one byte a weight.
    y = matmul(x, integers.astype(x.dtype))
    return y * broadcast(scale[0], y.shape)


def in_blocks(x: jax.Array, integers: jax.Array, scale: jax.Array) -> jax.Array:
    """A loop over the outputs. Without one, XLA's CPU code widens a whole model first."""
    rows, outputs = math.prod(x.shape[:-1]), scale.shape[1]
    if not is_fixed(rows) or outputs <= _FEWEST_COLUMNS:
        return jax.checkpoint(plain)(x, integers, scale)
    widest = max(_VALUES_A_BLOCK // x.shape[-1], min(rows, _MOST_COLUMNS), _FEWEST_COLUMNS)
    size = -(-outputs // max(-(-outputs // widest), 2))
    count = -(-outputs // size)

    @jax.checkpoint
    def block(start: jax.Array) -> jax.Array:
        return plain(
            x, *(jax.lax.dynamic_slice_in_dim(w, start, size, 1) for w in (integers, scale))
        )

    # The last block moves back, to end with the outputs.
    blocks = jax.lax.map(block, jnp.minimum(size * jnp.arange(count), outputs - size))
    first = jnp.moveaxis(blocks[:-1], 0, -2).reshape(*x.shape[:-1], (count - 1) * size)
    return jnp.concatenate([first, blocks[-1][..., count * size - outputs :]], -1)


@jax.jit
@on_any_mesh(0)
def product(x: jax.Array, integers: jax.Array, scale: jax.Array) -> jax.Array:
    """`x @ widened(integers, scale)`. The gradient widens the weight again."""
    return target.by_platform(x, integers, scale, cpu=in_blocks, default=jax.checkpoint(plain))
