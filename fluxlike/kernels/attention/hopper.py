"""Fitting attention to our own kernel, which is for one H100 or another GPU of its generation."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from fluxlike.core.arrays import is_fixed
from fluxlike.kernels.attention import blocks
from fluxlike.kernels.attention.plain import Extras
from fluxlike.kernels.precision import chosen_precision
from fluxlike.kernels.reverse_only import with_all_derivatives
from fluxlike.runtime import target
from fluxlike.runtime.backends import runs_our_kernels

_FEWEST_SCORES = 1 << 22  # fewer would not repay the kernel's compilation
_SHORTEST = 64  # or most of a tile would be padding
_LONGEST_WON = 1024
_SHORTEST_IN_PIECES = 256
# For float32, by the precision that the user has set.
_PIECES = dict.fromkeys([None, "highest", "float32"], 3)
_PIECES |= dict.fromkeys(["default", "high", "bfloat16", "tensorfloat32"], 2)


def _pieces(dtype: Any) -> int | None:
    """How many 16-bit pieces give a type the precision that is asked for, if any do."""
    if dtype in (jnp.float16, jnp.bfloat16):
        return 1
    return _PIECES.get(chosen_precision()) if dtype == jnp.float32 else None


def takes(q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, rate: float) -> bool:
    if not (pieces := _pieces(q.dtype)) or not is_fixed(*q.shape, *k.shape):
        return False
    if pieces > 1 and (target.is_hurried() or k.shape[1] < _SHORTEST_IN_PIECES):
        return False
    return (
        extras.bias is None
        and (extras.mask is None or extras.mask.shape[1:3] == (1, 1))
        and rate < 1
        and max(q.shape[-1], v.shape[-1]) <= (128 if pieces < 3 else 64)  # more would not fit
        and min(q.shape[1], k.shape[1]) >= _SHORTEST
        and math.prod(q.shape[:3]) * k.shape[1] >= _FEWEST_SCORES
        and runs_our_kernels()
    )


def beats_cudnn(k: jax.Array, mask: jax.Array | None, causal: bool) -> bool:
    """For work that both take. A causal mask with padding is a dense one to cuDNN."""
    keys, features = k.shape[1], k.shape[-1]
    fills_tiles = features == 64 and keys % _SHORTEST == 0
    # It takes seconds longer to compile, which only a long run repays.
    is_won = fills_tiles and keys <= _LONGEST_WON and not target.is_hurried()
    return (causal and mask is not None) or is_won


def _padded(x: jax.Array, *sizes: int) -> jax.Array:
    return jnp.pad(x, [(0, size - n) for n, size in zip(x.shape, sizes, strict=True)])


def _kernel(causal: bool, rate: float, pieces: Any, qkv: list, extras: Extras) -> jax.Array:
    from fluxlike.kernels.attention import mosaic  # Pallas takes a second to import

    (batch, queries, heads, features), (_, keys, _, outputs) = qkv[0].shape, qkv[2].shape
    rows, length = (n + -n % mosaic.TILE for n in (queries, max(queries, keys)))
    width = 64 if max(features, outputs) <= 64 else 128
    # If the three were split from one product, XLA undoes that and copies nothing.
    parts = (jnp.repeat(x, heads // x.shape[2], 2) for x in qkv)
    flat = [_padded(x, batch, length, heads, width).reshape(batch, length, -1) for x in parts]
    joined = jnp.concatenate(flat, -1).reshape(batch, length, 3 * heads, width)

    mask, words = None, []
    if extras.mask is not None or keys < length:
        given = True if extras.mask is None else extras.mask[:, 0, 0]
        mask = _padded(jnp.broadcast_to(given, (batch, keys)), batch, length)
    if extras.query_words is not None and extras.key_words is not None:
        vectors = extras.query_words[..., 0], extras.key_words[:, :, 0]
        words = [_padded(x, batch, heads, length) for x in vectors]
    ahead = keys - queries if causal else None
    settings = mosaic.Settings(rows, features**-0.5, rate, ahead, pieces)
    y = mosaic.attend(settings, joined, mosaic.sides(mask, words, (batch, heads, length)))
    return y[:, :queries, :, :outputs]


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, causal: bool, rate: float
) -> jax.Array:
    def formula(qkv: list, extras: Extras) -> jax.Array:
        return blocks.attend(qkv[0], qkv[1], qkv[2], extras, causal, rate)

    kernel = functools.partial(_kernel, causal, rate, _pieces(q.dtype))
    return with_all_derivatives(kernel, formula)([q, k, v], extras)
