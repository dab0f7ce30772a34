"""A `Dense` whose weight is kept as integers of 8 or 4 bits, and the rounding that makes them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from fluxlike.compiling.plain_calls import compiled
from fluxlike.core.arrays import at_least_f32
from fluxlike.core.errors import InputError
from fluxlike.core.layer import Layer
from fluxlike.editing.replace import replace
from fluxlike.inputs import checks
from fluxlike.inputs.convert import as_float
from fluxlike.kernels.meshes import on_any_mesh
from fluxlike.kernels.precision import broadcast, matmul
from fluxlike.layers import Dense
from fluxlike.layers.activation_functions import Activation, identity
from fluxlike.layers.basic import activate, plus_bias

GROUP = 32
# The levels that a group's largest weight may get. Past -8 it is clipped, and the others gain.
_TRIED_LEVELS = tuple(x / 4 for x in (*range(-40, -25), *range(26, 37)))


def checked_bits(bits: Any, group: Any = GROUP) -> tuple[int, int]:
    bits, group = checks.integers(bits=bits, group=group)
    if bits not in (8, 4):
        raise InputError(f"bits must be 8 or 4, got {bits}")
    if bits == 8 and group != GROUP:
        raise InputError("8 bits have one scale for each output; leave group out, or pass bits=4")
    if group % 2:
        raise InputError(f"group must be even, as two weights share a byte; got {group}")
    return bits, group


def _levels(weight: jax.Array, scale: jax.Array, bits: int) -> jax.Array:
    half = 2 ** (bits - 1)
    return jnp.clip(jnp.round(weight / jnp.where(scale == 0, 1, scale)), -half, half - 1)


def _best_scale(groups: jax.Array) -> jax.Array:
    """For `(groups, inputs, outputs)` weights, the scale that leaves the least squared error."""
    high, low = groups.max(1, keepdims=True), groups.min(1, keepdims=True)
    extreme = jnp.where(high > -low, high, low)

    def attempt(best: tuple, level: jax.Array) -> tuple[tuple, None]:
        levels = _levels(groups, extreme / level, 4)
        overlap, size = ((levels * x).sum(1, keepdims=True) for x in (groups, levels))
        scale = overlap / jnp.maximum(size, 1)  # that of least squares, for these levels
        explained = scale * overlap
        return (jnp.where(explained > best[1], scale, best[0]), jnp.fmax(explained, best[1])), None

    first = extreme / -8, jnp.zeros_like(extreme)
    return jax.lax.scan(attempt, first, jnp.array(_TRIED_LEVELS, groups.dtype))[0][0]


@functools.partial(jax.jit, static_argnums=(1, 2))
@on_any_mesh(None)
def rounded(weight: jax.Array, bits: int, group: int) -> tuple[jax.Array, jax.Array]:
    """A `QuantizedDense`'s `integers` and `scale`, for an `(inputs, outputs)` weight."""
    wide, outputs = at_least_f32(weight), weight.shape[1]
    if bits == 8:
        scale = (abs(wide).max(0, keepdims=True) / 127).astype(weight.dtype)
        return _levels(wide, at_least_f32(scale), 8).astype(jnp.int8), scale
    groups = wide.reshape(-1, group, outputs)
    scale = _best_scale(groups).astype(weight.dtype)
    pairs = (_levels(groups, at_least_f32(scale), 4) + 8).astype(jnp.uint8).reshape(-1, 2, outputs)
    return pairs[:, 0] + 16 * pairs[:, 1], scale[:, 0]


@on_any_mesh(None)
def _widened(integers: jax.Array, scale: jax.Array) -> jax.Array:
    if integers.dtype == jnp.uint8:
        shifts = 4 * jnp.arange(2, dtype=jnp.uint8)[None, :, None]
        integers = ((integers[:, None] >> shifts) & 15).astype(jnp.int8) - 8
    groups = integers.reshape(len(scale), -1, scale.shape[1]).astype(scale.dtype)
    return (groups * broadcast(scale[:, None], groups.shape)).reshape(-1, scale.shape[1])


@jax.checkpoint  # or the gradient would keep each wide weight from the forward pass
def _product(x: jax.Array, integers: jax.Array, scale: jax.Array) -> jax.Array:
    if integers.dtype == jnp.uint8 or x.dtype == jnp.float16:  # whose range the sums could pass
        return matmul(x, _widened(integers, scale))
    # XLA makes a bare conversion a part of the product, which then reads one byte a weight.
    y = matmul(x, integers.astype(x.dtype))
    return y * broadcast(scale[0], y.shape)


class QuantizedDense(Layer):
    """A `Dense` whose weight is `integers * scale`; see `quantize`.

    With 8 bits, `integers` is `(inputs, outputs)` and `scale` is `(1, outputs)`. With 4, each byte
    holds the levels of two neighbouring inputs, plus 8, and `scale` has a row for each group. The
    layer computes in the type of `scale`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        activation: Activation = identity,
        *,
        bits: int,
        group: int = GROUP,
        init: Dense,
    ) -> None:
        self.shape, self.bits, self.group = (in_features, out_features), bits, group
        self.integers, self.scale = rounded(init.weight, bits, group)
        self.bias, self.activation = init.bias, activation

    @property
    def weight(self) -> jax.Array:
        """Made anew for code that reads it."""
        return _widened(self.integers, self.scale)

    def dense(self, weight: Any = None) -> Dense:
        """The same layer with a wide weight: its own, or this one."""
        weight = self.weight if weight is None else weight
        layer = Dense(*self.shape, self.activation, bias=self.bias is not None, init=weight)
        return layer if self.bias is None else replace(layer, {"bias": self.bias})

    def input(self, x: Any) -> jax.Array:
        x = as_float(x, self.scale.dtype)
        checks.features(x, self.shape[:1])
        return x

    def product(self, x: jax.Array) -> jax.Array:
        return _product(x, self.integers, self.scale)

    @compiled
    def __call__(self, x: Any) -> jax.Array:
        return activate(self.activation, plus_bias(self.product(self.input(x)), self.bias))
