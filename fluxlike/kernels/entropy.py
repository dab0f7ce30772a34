"""Cross-entropy between logits on the last axis and integer classes."""

import functools

import jax
import jax.numpy as jnp

from fluxlike.core.arrays import at_least_f32


def plain(logits: jax.Array, classes: jax.Array, smoothing: float = 0) -> jax.Array:
    costs = -jax.nn.log_softmax(at_least_f32(logits))
    own = jnp.take_along_axis(costs, classes[..., None], -1, mode="clip")[..., 0]
    return (1 - smoothing) * own + smoothing * costs.mean(-1) if smoothing else own


def _shifted(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The row's maximum and the log of the sum of exponentials around it."""
    top = at_least_f32(jax.lax.stop_gradient(logits).max(-1, keepdims=True))
    return top, jnp.log(jnp.exp(at_least_f32(logits) - top).sum(-1, keepdims=True))


def _loss(
    logits: jax.Array, classes: jax.Array, smoothing: float, top: jax.Array, log_sum: jax.Array
) -> jax.Array:
    gap = top - at_least_f32(jnp.take_along_axis(logits, classes[..., None], -1, mode="clip"))
    if smoothing:
        mean_gap = (top - at_least_f32(logits)).mean(-1, keepdims=True)
        gap = (1 - smoothing) * gap + smoothing * mean_gap
    return (gap + log_sum)[..., 0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def cross_entropy(logits: jax.Array, classes: jax.Array, smoothing: float = 0) -> jax.Array:
    """The loss of each row, in at least float32, with `smoothing` of the target on all classes.

    Its gradient is one elementwise pass over the logits in their own type, with no scatter and no
    float32 copy of them, which for a language model would be the largest array of all.
    """
    return _loss(logits, classes, smoothing, *_shifted(logits))


@cross_entropy.defjvp
def _jvp(smoothing: float, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    logits, classes = primals
    top, log_sum = _shifted(logits)
    hot = classes[..., None] == jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
    change = at_least_f32(tangents[0])
    target = jnp.where(hot, change, 0)
    if smoothing:
        target = (1 - smoothing) * target + smoothing / logits.shape[-1] * change
    predicted = jnp.exp(at_least_f32(logits) - top - log_sum) * change
    return _loss(logits, classes, smoothing, top, log_sum), (predicted - target).sum(-1)
