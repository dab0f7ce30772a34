"""Products with a weight that is `integers * scale`, which is wide only while it is used.

Both have a row for each output, since a GPU sums along rows over twice as fast as down columns.
int8 integers are `(outputs, inputs)`, with an `(outputs, 1)` scale. uint8 ones hold in each byte
the levels of two neighbouring inputs, plus 8, and their scale has a column for each group of those.
"""

import math

import jax
import jax.numpy as jnp

from fluxlike.core.arrays import at_least_f32, is_fixed
from fluxlike.kernels.meshes import on_any_mesh
from fluxlike.kernels.precision import broadcast, einsum, is_one_row
from fluxlike.runtime import target

_VALUES_A_BLOCK = 1 << 18  # which stay in a core's cache
_FEWEST_OUTPUTS, _MOST_OUTPUTS = 64, 1024  # of a block


@on_any_mesh(None)
def widened(integers: jax.Array, scale: jax.Array) -> jax.Array:
    """The `(outputs, inputs)` weight, in the type of `scale`."""
    if integers.dtype == jnp.uint8:
        shifts = 4 * jnp.arange(2, dtype=jnp.uint8)[None, None]
        integers = ((integers[..., None] >> shifts) & 15).astype(jnp.int8) - 8
    groups = integers.reshape(*scale.shape, -1).astype(scale.dtype)
    return (groups * broadcast(scale[..., None], groups.shape)).reshape(len(scale), -1)


def plain(x: jax.Array, integers: jax.Array, scale: jax.Array) -> jax.Array:
    if integers.dtype == jnp.uint8 or x.dtype == jnp.float16:  # whose range the sums could pass
        return einsum("...i,oi->...o", x, widened(integers, scale))
    # A GPU makes a bare conversion a part of the product, which then reads one byte a weight.
    y = einsum("...i,oi->...o", x, integers.astype(x.dtype))
    return y * broadcast(scale[:, 0], y.shape)


def by_sums(x: jax.Array, integers: jax.Array, scale: jax.Array) -> jax.Array:
    """For one row. A GPU widens each weight as it reads it for the sum."""
    row, scale = at_least_f32(x).reshape(1, -1), at_least_f32(scale)
    if integers.dtype == jnp.uint8:
        y = (row * widened(integers, scale)).sum(1)
    else:
        y = (row * integers.astype(row.dtype)).sum(1) * scale[:, 0]
    return y.astype(x.dtype).reshape(*x.shape[:-1], len(y))


@jax.checkpoint
def _on_a_gpu(x: jax.Array, integers: jax.Array, scale: jax.Array) -> jax.Array:
    if is_one_row(x):
        return by_sums(x, integers, scale)
    # The weight waits for its input, or XLA may widen the whole model before the first product.
    x, integers = jax.lax.optimization_barrier((x, integers))
    return plain(x, integers, scale)


def in_blocks(x: jax.Array, integers: jax.Array, scale: jax.Array) -> jax.Array:
    """A loop over the outputs. Without one, XLA's CPU code widens a whole model first."""
    rows, outputs = math.prod(x.shape[:-1]), len(scale)
    if not is_fixed(rows) or outputs <= _FEWEST_OUTPUTS:
        return jax.checkpoint(plain)(x, integers, scale)
    widest = max(_VALUES_A_BLOCK // x.shape[-1], min(rows, _MOST_OUTPUTS), _FEWEST_OUTPUTS)
    size = -(-outputs // max(-(-outputs // widest), 2))
    count = -(-outputs // size)

    @jax.checkpoint
    def block(start: jax.Array) -> jax.Array:
        return plain(x, *(jax.lax.dynamic_slice_in_dim(w, start, size) for w in (integers, scale)))

    # The last block moves back, to end with the outputs.
    blocks = jax.lax.map(block, jnp.minimum(size * jnp.arange(count), outputs - size))
    first = jnp.moveaxis(blocks[:-1], 0, -2).reshape(*x.shape[:-1], (count - 1) * size)
    return jnp.concatenate([first, blocks[-1][..., count * size - outputs :]], -1)


@jax.jit
@on_any_mesh(0)
def product(x: jax.Array, integers: jax.Array, scale: jax.Array) -> jax.Array:
    """`x @ widened(integers, scale).T`. The gradient widens the weight again."""
    return target.by_platform(x, integers, scale, cpu=in_blocks, default=_on_a_gpu)
