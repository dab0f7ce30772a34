"""Attention as its formula reads, which every other form must agree with."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fluxlike.kernels.dropping import is_kept
from fluxlike.kernels.meshes import on_any_mesh
from fluxlike.kernels.precision import einsum, full_precision


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Band:
    """A mask that takes no room: a query sees the keys whose number is near its own.

    Of positions, it is a window. Of documents' ids, with a width of 1, it keeps those apart.
    """

    queries: jax.Array  # (N or 1, 1, T, 1)
    keys: jax.Array  # (N or 1, 1, 1, S)
    width: int = dataclasses.field(metadata={"static": True})  # the difference is less than this

    @classmethod
    def of(cls, queries: jax.Array, keys: jax.Array, width: int) -> "Band":
        """From `(N, T)` and `(N, S)` numbers."""
        return cls(queries[:, None, :, None], keys[:, None, None], width)


def narrowed(mask: jax.Array | None, bands: Iterable[Band]) -> jax.Array | None:
    """A mask that also hides what any band does."""
    for band in bands:
        gaps = band.queries - band.keys
        near = (gaps < band.width) & (gaps > -band.width)
        mask = near if mask is None else mask & near
    return mask


class Extras(NamedTuple):
    """Attention's optional arrays, each of rank 4 and broadcasting to `(N, heads, T, S)`."""

    mask: jax.Array | None = None
    bias: jax.Array | None = None
    query_words: jax.Array | None = None  # for dropout
    key_words: jax.Array | None = None
    bands: tuple[Band, ...] = ()


def allowed(q: jax.Array, k: jax.Array, mask: jax.Array | None, causal: bool) -> jax.Array | None:
    if not causal:
        return mask
    past = jnp.tri(q.shape[1], k.shape[1], k.shape[1] - q.shape[1], dtype=bool)[None, None]
    return past if mask is None else mask & past


def _grouped(x: jax.Array, groups: int) -> jax.Array:
    """`(N, heads, ...)`, with the heads split into the groups that share their keys and values."""
    return x.reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])


@on_any_mesh(0)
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
    with full_precision(q, k):
        if groups == heads:
            logits = jnp.einsum("nthd,nshd->nhts", q, k, preferred_element_type=wide)
        else:
            grouped = _grouped(q.swapaxes(1, 2), groups)
            logits = jnp.einsum("nghtd,nsgd->nghts", grouped, k, preferred_element_type=wide)
            logits = logits.reshape(batch, heads, queries, keys)
    logits = logits * q.shape[-1] ** -0.5
    mask = allowed(q, k, mask, causal)
    if bias is not None:
        logits += bias.astype(wide)
        # Minus infinity masks a key, and a row of it would otherwise give NaN.
        mask = (bias != -jnp.inf) if mask is None else mask & (bias != -jnp.inf)
    if mask is None:
        return jax.nn.softmax(logits).astype(q.dtype)
    weights = jax.nn.softmax(jnp.where(mask, logits, jnp.finfo(wide).min))
    return jnp.where(mask, weights, 0).astype(q.dtype)


@on_any_mesh(0)
def mix(weights: jax.Array, v: jax.Array) -> jax.Array:
    """The values, averaged by `scores`."""
    (batch, heads, queries, _), (_, _, groups, features) = weights.shape, v.shape
    if groups == heads:
        return einsum("nhts,nshd->nthd", weights, v)
    y = einsum("nghts,nsgd->nghtd", _grouped(weights, groups), v)
    return y.reshape(batch, heads, queries, features).swapaxes(1, 2)


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, causal: bool, rate: float = 0
) -> jax.Array:
    weights = scores(q, k, narrowed(extras.mask, extras.bands), causal, extras.bias)
    if extras.query_words is not None and extras.key_words is not None:
        kept = is_kept(extras.query_words, extras.key_words, rate)
        weights = jnp.where(kept, weights / (1 - rate or 1), 0)
    return mix(weights, v)
