"""Scaled dot-product attention, in the fastest form that applies.

Queries are `(N, T, heads, D)`; keys and values are `(N, S, kv_heads, D)`. A mask or a bias has
rank 4 and broadcasts to `(N, heads, T, S)`. With `causal`, the queries are the last `T` of the `S`
positions.
"""

import functools
from typing import Any

import jax

from fluxlike.kernels import dropping
from fluxlike.kernels.attention import blocks, cudnn, hopper
from fluxlike.kernels.attention.plain import Band, Extras, mix, narrowed, scores
from fluxlike.kernels.meshes import on_any_mesh
from fluxlike.runtime import target

__all__ = ["Band", "attend", "mix", "narrowed", "scores"]


@functools.partial(jax.jit, static_argnames=("causal", "rate"))
@on_any_mesh(0)
def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: jax.Array | None,
    causal: bool,
    *,
    bias: jax.Array | None = None,
    bands: tuple[Band, ...] = (),
    rate: float = 0,
    key: jax.Array | None = None,
) -> jax.Array:
    """With a `key`, weights are dropped at `rate`: the same ones in every form."""
    (batch, queries, heads, _), keys = q.shape, k.shape[1]
    shapes = (batch, heads, queries, 1), (batch, heads, 1, keys)
    words = (None, None) if key is None else dropping.words(key, *shapes)
    extras = Extras(mask, bias, words[0], words[1], bands)
    default = functools.partial(blocks.attend, causal=causal, rate=rate)

    def by_cudnn(q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras) -> jax.Array:
        if extras.bands:
            return cudnn.attend_in_bands(q, k, v, extras, causal)
        return cudnn.attend(q, k, v, extras.mask, causal)

    fused: Any = None
    if key is None and bias is None and q.shape[-1] == v.shape[-1] and cudnn.takes(q, k):
        fused = by_cudnn
    suits_ours = not bands and hopper.takes(q, k, v, extras, rate)
    if suits_ours and (not fused or hopper.beats_cudnn(k, mask, causal)):
        fused = functools.partial(hopper.attend, causal=causal, rate=rate)
    if not fused:
        return default(q, k, v, extras)
    return target.by_platform(q, k, v, extras, cuda=fused, default=default)
