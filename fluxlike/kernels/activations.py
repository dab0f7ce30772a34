"""Activations for a transformer's widest arrays, whose gradients move and keep little memory."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from fluxlike.core.arrays import at_least_f32


def recomputing(formula: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
    """An elementwise formula in float32, for half precision. Its gradient keeps only the input."""

    @jax.custom_jvp
    def function(x: jax.Array) -> jax.Array:
        return formula(at_least_f32(x)).astype(x.dtype)

    @jax.checkpoint
    def tangent(x: jax.Array, dx: jax.Array) -> jax.Array:
        slope = jax.jvp(formula, (at_least_f32(x),), (jnp.ones_like(x, jnp.float32),))[1]
        return dx * slope.astype(x.dtype)  # or XLA would store the product in float32

    function.defjvp(lambda xs, dxs: (function(*xs), tangent(*xs, *dxs)))
    return jax.jit(function)
