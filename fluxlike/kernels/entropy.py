"""Cross-entropy between logits on the last axis and integer classes."""

import jax
import jax.numpy as jnp

from fluxlike.core.arrays import at_least_f32


def plain(logits: jax.Array, classes: jax.Array) -> jax.Array:
    log_probabilities = jax.nn.log_softmax(at_least_f32(logits))
    return -jnp.take_along_axis(log_probabilities, classes[..., None], -1, mode="clip")[..., 0]


def _shifted(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The row's maximum and the log of the sum of exponentials around it."""
    top = at_least_f32(jax.lax.stop_gradient(logits).max(-1, keepdims=True))
    return top, jnp.log(jnp.exp(at_least_f32(logits) - top).sum(-1, keepdims=True))


def _loss(logits: jax.Array, classes: jax.Array, top: jax.Array, log_sum: jax.Array) -> jax.Array:
    picked = jnp.take_along_axis(logits, classes[..., None], -1, mode="clip")
    return (top - at_least_f32(picked) + log_sum)[..., 0]


@jax.custom_jvp
def cross_entropy(logits: jax.Array, classes: jax.Array) -> jax.Array:
    """The loss of each row, in at least float32.

    Its gradient is one elementwise pass over the logits in their own type, with no scatter and no
    float32 copy of them, which for a language model would be the largest array of all.
    """
    return _loss(logits, classes, *_shifted(logits))


@cross_entropy.defjvp
def _jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    logits, classes = primals
    top, log_sum = _shifted(logits)
    hot = classes[..., None] == jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
    slope = jnp.exp(at_least_f32(logits) - top - log_sum) - hot
    return _loss(logits, classes, top, log_sum), (slope * at_least_f32(tangents[0])).sum(-1)
