"""Scaled dot-product attention.

Queries are `(N, T, heads, D)`; keys and values are `(N, S, kv_heads, D)`. A mask or a bias has
rank 4 and broadcasts to `(N, heads, T, S)`. With `causal`, the queries are the last `T` of the `S`
positions.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from fluxlike.checks import is_fixed
from fluxlike.kernels.precision import einsum
from fluxlike.kernels.reverse_only import completed
from fluxlike.platforms import backend, cudnn_works


def _allowed(q: jax.Array, k: jax.Array, mask: jax.Array | None, causal: bool) -> jax.Array | None:
    if not causal:
        return mask
    past = jnp.tri(q.shape[1], k.shape[1], k.shape[1] - q.shape[1], dtype=bool)[None, None]
    return past if mask is None else mask & past


def _grouped(x: jax.Array, groups: int) -> jax.Array:
    """`(N, heads, ...)`, with the heads split into the groups that share their keys and values."""
    return x.reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])


def scores(
    q: jax.Array,
    k: jax.Array,
    mask: jax.Array | None,
    causal: bool,
    bias: jax.Array | None = None,
) -> jax.Array:
    """The weights `(N, heads, T, S)`. A query with every key masked gives zeros."""
    wide = jnp.promote_types(q.dtype, jnp.float32)
    (batch, queries, heads, _), (_, keys, groups, _) = q.shape, k.shape
    if groups == heads:
        logits = jnp.einsum("nthd,nshd->nhts", q, k, preferred_element_type=wide)
    else:
        grouped = _grouped(q.swapaxes(1, 2), groups)
        logits = jnp.einsum("nghtd,nsgd->nghts", grouped, k, preferred_element_type=wide)
        logits = logits.reshape(batch, heads, queries, keys)
    logits = logits * q.shape[-1] ** -0.5
    mask = _allowed(q, k, mask, causal)
    if bias is not None:
        logits += bias.astype(wide)
        # Minus infinity masks a key, and a row of it would otherwise give NaN.
        mask = (bias != -jnp.inf) if mask is None else mask & (bias != -jnp.inf)
    if mask is None:
        return jax.nn.softmax(logits).astype(q.dtype)
    weights = jax.nn.softmax(jnp.where(mask, logits, jnp.finfo(wide).min))
    return jnp.where(mask, weights, 0).astype(q.dtype)


def mix(weights: jax.Array, v: jax.Array) -> jax.Array:
    """The values, averaged by `scores`."""
    (batch, heads, queries, _), (_, _, groups, features) = weights.shape, v.shape
    if groups == heads:
        return einsum("nhts,nshd->nthd", weights, v)
    y = einsum("nghts,nsgd->nghtd", _grouped(weights, groups), v)
    return y.reshape(batch, heads, queries, features).swapaxes(1, 2)


def plain(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None, causal: bool
) -> jax.Array:
    return mix(scores(q, k, mask, causal), v)


def _even(x: jax.Array, axis: int) -> jax.Array:
    return jnp.pad(x, [(0, size % 2 if i == axis else 0) for i, size in enumerate(x.shape)])


def fused(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: jax.Array | None,
    causal: bool,
    implementation: Any = "cudnn",
) -> jax.Array:
    """cuDNN's kernel, which never stores the scores."""
    if mask is not None or q.shape[1] != k.shape[1]:
        mask, causal = _allowed(q, k, mask, causal), False
    queries, keys = q.shape[1], k.shape[1]
    if queries % 2 or keys % 2:
        # Its gradient takes only even lengths. A causal query never sees a key added at the end.
        if mask is not None or (keys % 2 and not causal):
            mask = jnp.ones((1, 1, 1, 1), bool) if mask is None else mask
            mask = _even(_even(jnp.broadcast_to(mask, (*mask.shape[:2], queries, keys)), 2), 3)
        return fused(_even(q, 1), _even(k, 1), _even(v, 1), mask, causal, implementation)[
            :, :queries
        ]

    def kernel(inputs: list, masks: list) -> jax.Array:
        return jax.nn.dot_product_attention(
            inputs[0],
            inputs[1],
            inputs[2],
            mask=masks[0] if masks else None,
            is_causal=causal,
            implementation=implementation,
        )

    attend = completed(
        kernel, lambda xs, masks: plain(xs[0], xs[1], xs[2], masks[0] if masks else None, causal)
    )
    if mask is None:
        return attend([q, k, v], [])
    # The kernel gives a query with no keys the mean of all values; it must get zero.
    mask = jnp.broadcast_to(mask, (*mask.shape[:2], q.shape[1], k.shape[1]))
    some = mask.any(-1, keepdims=True)
    return jnp.where(some.transpose(0, 2, 1, 3), attend([q, k, v], [mask | ~some]), 0)


def fusable(q: jax.Array, k: jax.Array) -> bool:
    """Whether cuDNN takes this type and shape, on a GPU that this process has."""
    queries, keys, width = q.shape[1], k.shape[1], q.shape[-1]
    if q.dtype not in (jnp.float16, jnp.bfloat16) or not is_fixed(queries, keys, width):
        return False
    if width % 8 or min(queries, keys) < 2 or not cudnn_works():
        return False
    generation = float(backend("gpu").devices[0].compute_capability)
    return generation >= 8 and width <= (256 if int(generation) == 9 else 128)


@functools.partial(jax.jit, static_argnums=4)
def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None, causal: bool
) -> jax.Array:
    """The fused kernel wherever it applies, and the plain form elsewhere."""
    if not fusable(q, k):
        return plain(q, k, v, mask, causal)
    cuda, default = (functools.partial(form, causal=causal) for form in (fused, plain))
    return jax.lax.platform_dependent(q, k, v, mask, cuda=cuda, default=default)
