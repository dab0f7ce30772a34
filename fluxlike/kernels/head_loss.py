"""An output layer and its cross-entropy together, a few positions at a time.

A language model's logits are its largest array. Here each chunk's are made, used and dropped. The
loss is one number, so its gradient is known but for a factor, and is made in the same sweep. That
takes the three matrix products of the whole layer, where making the logits again would take four.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from fluxlike.core import jaxprs
from fluxlike.core.arrays import at_least_f32
from fluxlike.core.paths import substitute
from fluxlike.kernels.entropy import cross_entropy

MOST_LOGITS = 1 << 28  # at once. Smaller products would leave part of a GPU idle
_FEWEST_CHUNKS = 4

Head = Callable[[jax.Array], jax.Array]


def _chunked(x: jax.Array, count: int) -> jax.Array:
    """`(N, T, ...)` as `(count, N, size, ...)`. Rows stay whole, as a mesh may have split them."""
    size = -(-x.shape[1] // count)
    x = jnp.pad(x, [(0, count * size - n if i == 1 else 0) for i, n in enumerate(x.shape)])
    return x.reshape(len(x), count, size, *x.shape[2:]).swapaxes(0, 1)


def _losses(head: Head, x: jax.Array, classes: jax.Array, kept: jax.Array) -> jax.Array:
    return jnp.where(kept, cross_entropy(head(x), classes), 0)


def _plain(head: Head, *chunks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The gradient makes each chunk's logits again."""
    losses = jax.lax.map(jax.checkpoint(lambda chunk: _losses(head, *chunk)), chunks)
    return losses.sum(), jax.lax.stop_gradient(losses)


def _head(jaxpr: Any, weights: list) -> Head:
    return lambda x: jaxprs.evaluate(jaxpr, weights, [x])[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _in_one_sweep(jaxpr: Any, weights: list, *chunks: jax.Array) -> tuple[jax.Array, jax.Array]:
    losses = jax.lax.map(lambda chunk: _losses(_head(jaxpr, weights), *chunk), chunks)
    return losses.sum(), losses


def _gradients(jaxpr: Any, trained: list[int], weights: list, chunks: list) -> tuple:
    """Those of the `trained` weights and of the input, and the losses."""
    own = [weights[index] for index in trained]

    def visit(sums: list, chunk: list) -> tuple[list, tuple]:
        def total(own: list, x: jax.Array) -> tuple[jax.Array, jax.Array]:
            losses = _losses(_head(jaxpr, substitute(weights, trained, own)), x, *chunk[1:])
            return losses.sum(), losses

        (more, of_x), losses = jax.grad(total, (0, 1), has_aux=True)(own, chunk[0])
        return [a + at_least_f32(b) for a, b in zip(sums, more, strict=True)], (of_x, losses)

    return jax.lax.scan(visit, [at_least_f32(jnp.zeros_like(x)) for x in own], chunks)


def _kept_whole(f: Callable[..., Any]) -> Callable[..., Any]:
    """Under a gradient, JAX would store a loop's constants outside it, each as large as logits."""
    whole = jax.custom_jvp(f)
    whole.defjvp(functools.partial(jax.jvp, f))
    return whole


def _jvp(jaxpr: Any, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    weights, *chunks = primals
    trained = [i for i, x in enumerate(tangents[0]) if not isinstance(x, SymbolicZero)]
    sweep = _kept_whole(functools.partial(_gradients, jaxpr, trained))
    sums, (of_x, losses) = sweep(weights, chunks)
    pairs = zip([*sums, of_x], [*(tangents[0][i] for i in trained), tangents[1]], strict=True)
    change = sum(
        (
            (at_least_f32(g) * at_least_f32(x)).sum()
            for g, x in pairs
            if type(x) is not SymbolicZero
        ),
        jnp.zeros((), losses.dtype),
    )
    return (losses.sum(), losses), (change, jnp.zeros_like(losses))


_in_one_sweep.defjvp(_jvp, symbolic_zeros=True)


def head_loss(
    head: Head, x: jax.Array, classes: jax.Array, kept: jax.Array, *, plain: bool = False
) -> tuple[jax.Array, jax.Array]:
    """The cross-entropy of `head(x)` where `kept`: its sum, and its `(N, T)` terms.

    `x` is `(N, T, D)`, and `head` takes each position by itself. Only the sum has a gradient.
    """
    (rows, length), width = kept.shape, jax.eval_shape(head, x).shape[-1]
    count = _FEWEST_CHUNKS
    while rows * length * width > count * MOST_LOGITS:
        count *= 2
    x = jnp.where(kept[..., None], x, 0)  # or padding's NaN would reach the head's gradient
    classes = jnp.where(kept, classes, 0)
    chunks = [_chunked(array, min(count, length)) for array in (x, classes, kept)]
    # A float16 gradient needs the loss's scale, which is not known until the backward pass.
    if plain or x.dtype == jnp.float16:
        total, losses = _plain(head, *chunks)
    else:
        # The rule may be traced after the head's pass has closed, so it gets the head as it is now.
        jaxpr, weights = jaxprs.opened(jax.make_jaxpr(head)(chunks[0][0]))
        total, losses = _in_one_sweep(jaxpr, list(weights), *chunks)
    return total, jax.lax.stop_gradient(losses.swapaxes(0, 1).reshape(rows, -1)[:, :length])
