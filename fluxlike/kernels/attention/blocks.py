"""Long attention in bounded memory: a block of queries at a time, made again for the gradient."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from fluxlike.core.arrays import is_fixed
from fluxlike.kernels.attention import plain
from fluxlike.kernels.attention.plain import Extras

MOST_SCORES = 1 << 27
_FEWEST_QUERIES = 64  # a smaller block makes slow products
_SECTIONS = 4  # of causal queries. Each is compiled apart, to leave out the keys after it


Form = Callable[[jax.Array, jax.Array, jax.Array, Extras, bool, float], jax.Array]


def _section(
    form: Form,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    extras: Extras,
    ahead: int | None,
    rate: float,
    span: range,
) -> jax.Array:
    """The output for the queries in `span`, in blocks of at most its step."""
    keys = k.shape[1] if ahead is None else max(span.stop + ahead, 1)
    size = -(-(span.stop - span.start) // len(span))

    @jax.checkpoint
    def block(start: jax.Array) -> jax.Array:
        def own(x: jax.Array) -> jax.Array:
            return (lax.dynamic_slice_in_dim(x, start, size, 2) if x.shape[2] > 1 else x)[
                ..., :keys
            ]

        part = jax.tree.map(own, extras)
        if ahead is not None:
            past = jnp.arange(keys)[None] <= (start + ahead + jnp.arange(size))[:, None]
            mask = past[None, None] if part.mask is None else part.mask & past[None, None]
            part = part._replace(mask=mask)
        queries = lax.dynamic_slice_in_dim(q, start, size, 1)
        return form(queries, k[:, :keys], v[:, :keys], part, False, rate)

    starts = [span.start + i * size for i in range(len(span))]
    overlap = starts[-1] + size - span.stop  # the last block moves back, to end with the section
    starts[-1] -= overlap
    *first, last = lax.map(block, jnp.array(starts))
    y = jnp.concatenate([*first, last[:, overlap:]], 1)
    if keys >= k.shape[1]:
        return y
    # One hidden key stands for those left out, which in the plain form still pass on inf and NaN.
    later_k, later_v = ((0 * x[:, keys:]).sum(1, keepdims=True) for x in (k, v))
    hidden = Extras(jnp.zeros((1, 1, 1, 1), bool))
    return y + plain.attend(q[:, span.start : span.stop], later_k, later_v, hidden, False)


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    extras: Extras,
    causal: bool,
    rate: float = 0,
    most_scores: int = MOST_SCORES,
    form: Form = plain.attend,
) -> jax.Array:
    """`form` at once for at most `most_scores`, and on blocks of about that many for more."""
    (batch, queries, heads, _), keys = q.shape, k.shape[1]
    each = batch * heads * keys
    if not is_fixed(each, queries) or each * queries <= most_scores or queries <= _FEWEST_QUERIES:
        return form(q, k, v, extras, causal, rate)
    size, ahead = max(most_scores // each, _FEWEST_QUERIES), keys - queries if causal else None
    count = min(_SECTIONS, queries // _FEWEST_QUERIES) if causal else 1
    edges = itertools.pairwise(queries * i // count for i in range(count + 1))
    return jnp.concatenate(
        [_section(form, q, k, v, extras, ahead, rate, range(*e, size)) for e in edges], 1
    )
