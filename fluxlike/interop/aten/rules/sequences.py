"""Attention and recurrence."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from fluxlike.interop.aten.rules.products import linear
from fluxlike.interop.aten.rules.random import dropout
from fluxlike.interop.aten.rules.table import Uniform, rule
from fluxlike.interop.aten.rules.types import factors, widened
from fluxlike.kernels import attention
from fluxlike.kernels.recurrence import State, recur


def _four_axes(x: jax.Array, batch: tuple[int, ...], *, whole: bool = True) -> jax.Array:
    """`(N, heads, rows, columns)`, with all of the batch's axes in `N`."""
    x = jnp.expand_dims(x, range(len(batch) + 3 - x.ndim))
    if whole or len(batch) > 1:
        x = jnp.broadcast_to(x, (*batch, *x.shape[-3:]))
    return x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:])


@rule("scaled_dot_product_attention", draws=True)
def attend(
    uniform: Uniform,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: jax.Array | None,
    p: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> jax.Array:
    """Each input is `(..., heads, length, features)`. A mask of floats is added to the scores."""
    ndim, batch = max(q.ndim, k.ndim), jnp.broadcast_shapes(q.shape[:-3], k.shape[:-3])
    q, k, v = (_four_axes(x, batch).swapaxes(1, 2) for x in factors(q, k, v))
    if not grouped:
        q = jnp.broadcast_to(q, (*q.shape[:2], max(q.shape[2], k.shape[2]), q.shape[3]))
    if scale is not None and not math.isclose(gain := scale * q.shape[-1] ** 0.5, 1):
        q = (widened(q) * gain).astype(q.dtype)  # the kernels divide by the width's root
    if causal and q.shape[1] != k.shape[1]:  # PyTorch aligns the first positions, not the last
        mask, causal = jnp.tri(q.shape[1], k.shape[1], dtype=bool), False
    mask = None if mask is None else _four_axes(mask, batch, whole=False)
    bias, mask = (None, mask) if mask is None or mask.dtype == bool else (mask, None)
    if p:
        weights = attention.scores(q, k, mask, causal, bias)
        y = attention.mix(dropout(uniform, weights, p)[0], v)
    else:
        y = attention.attend(q, k, v, mask, causal, bias=bias)
    shape = (*batch, y.shape[2], y.shape[1], y.shape[3])
    return y.swapaxes(1, 2).reshape(shape[-ndim:])


def _lstm(pre: list[jax.Array], _: None, state: State, projection: jax.Array | None) -> State:
    keep_new, keep_old, new, show = map(widened, pre)
    c = jax.nn.sigmoid(keep_old) * state[1] + jax.nn.sigmoid(keep_new) * jnp.tanh(new)
    h = (jax.nn.sigmoid(show) * jnp.tanh(c)).astype(pre[0].dtype)
    return h if projection is None else linear(h, projection, None), c


def _gru(pre: list[jax.Array], new_input: jax.Array, state: State, _: None) -> State:
    reset, keep, new_hidden = map(widened, pre)
    new = jnp.tanh(new_input + jax.nn.sigmoid(reset) * new_hidden)
    return ((new + jax.nn.sigmoid(keep) * (state[0] - new)).astype(pre[0].dtype),)


_GATES: dict[str, Any] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda pre, *_: (jnp.tanh(pre[0]),),
    "rnn_relu": lambda pre, *_: (jax.nn.relu(pre[0]),),
}


@rule("fluxlike.recur")
def recurrence(
    kind: str, x: jax.Array, state: list[jax.Array], weights: list[jax.Array], biased: bool
) -> list[jax.Array]:
    """One direction of one layer, with time first: every output, and then the last state."""
    x, *weights = factors(x, *weights)
    w_input, w_hidden, *rest = weights
    b_input, b_hidden = rest[:2] if biased else (None, 0)
    projection = rest[-1] if len(rest) % 2 else None
    pre, side = linear(x, w_input, b_input), None
    if kind == "gru":  # the reset gate scales only the past's share of the candidate
        width = w_hidden.shape[1]
        pre, side = pre.at[..., -width:].set(0), pre[..., -width:]
    first = (state[0].astype(x.dtype), *(widened(c.astype(x.dtype)) for c in state[1:]))
    y, last = recur(_GATES[kind], w_hidden.T, projection, (pre + b_hidden, side, None), first)
    return [y, *(part.astype(x.dtype) for part in last)]
