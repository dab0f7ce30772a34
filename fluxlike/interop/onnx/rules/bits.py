"""Shifts and the bits of floats, in arithmetic, since the opset has neither for these types.

JAX uses them within ordinary functions, such as `copysign`, integer powers and `norm.cdf`.
"""

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.interop.onnx.graph import FLOAT32, INT32, INT64, Graph, Value
from fluxlike.interop.onnx.translate import Step, inline, rule

_UNIT = 2**23  # a float32 is a sign, 8 bits of exponent, and a fraction of this many parts
_SCALES = np.exp2(np.arange(255) - 127.0).clip(2.0**-126).astype(np.float32)  # by exponent


@rule("shift_left", "shift_right_arithmetic", "shift_right_logical")
def _shift(graph: Graph, step: Step, x: Value, count: Value) -> Value:
    width = 8 * step.exact_dtype.itemsize
    if width > 32:
        raise NotImplementedError("on 64-bit integers")

    def shifted(x: jax.Array, count: jax.Array) -> jax.Array:
        powers = 2 ** np.arange(width + 1, dtype=np.int64)
        factor = jnp.take(powers, jnp.where(count < 0, width, count), mode="clip")
        if step.name == "shift_left":
            return x * (factor % 2**width)
        return (x % 2**width if step.name == "shift_right_logical" else x) // factor

    (y,) = inline(graph, shifted, graph.cast(x, INT64), graph.cast(count, INT64))
    return graph.convert(y, step.exact_dtype)


def _to_bits(x: jax.Array) -> jax.Array:
    size = jnp.where(jnp.isfinite(x), jnp.abs(x), 0)
    # The logarithm can be off by one beside a power of two.
    exponent = jnp.clip(jnp.floor(jnp.log2(size)) + 127, 1, 254).astype(jnp.int32)
    ratio = size / jnp.take(_SCALES, exponent, mode="clip")
    exponent = jnp.maximum(exponent + (ratio >= 2) - (ratio < 1), 1)
    parts = (size / jnp.take(_SCALES, exponent, mode="clip") * _UNIT).astype(jnp.int32)
    special = 255 * _UNIT + jnp.isnan(x) * (_UNIT // 2)
    bits = jnp.where(jnp.isfinite(x), (exponent - 1) * _UNIT + parts, special)
    return jnp.where((x < 0) | (1 / x < 0), bits + np.iinfo(np.int32).min, bits)


def _from_bits(bits: jax.Array) -> jax.Array:
    exponent, fraction = jnp.divmod(bits & np.iinfo(np.int32).max, _UNIT)
    size = (fraction / _UNIT + (exponent > 0)) * jnp.take(_SCALES, exponent, mode="clip")
    size = jnp.where(exponent < 255, size, jnp.where(fraction > 0, jnp.nan, jnp.inf))
    return size * jnp.where(bits < 0, -1, 1)


@rule("bitcast_convert_type")
def _bitcast(graph: Graph, step: Step, x: Value) -> Value:
    if step.exact_dtype.itemsize != 4 or x.shape != step.shape:
        raise NotImplementedError("other than between 32-bit types")
    bits = inline(graph, _to_bits, x)[0] if x.dtype == FLOAT32 else graph.cast(x, INT32)
    if step.dtype == FLOAT32:
        return inline(graph, _from_bits, bits)[0]
    return graph.convert(bits, step.exact_dtype)
