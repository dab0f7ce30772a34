"""The layers and functions that must export, with inputs for them, and ways to run a file."""

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
from jax import lax

import fluxlike as fl
from tests.helpers import randn

IMAGES, SEQUENCES, ROWS = randn(3, 7, 6, 4), randn(3, 5, 4), randn(3, 6)
TOKENS = np.array([[1, 0, 6, 2, 2], [3, 5, 0, 4, 1], [6, 6, 2, 0, 3]], np.int32)
MASK = np.array([[1, 1, 1, 0, 0], [0, 1, 0, 1, 1], [1, 1, 1, 1, 1]], bool)


def run(path, *inputs):
    """The outputs for any structures of arrays. A file takes a one-hot array as its indices."""
    session = onnxruntime.InferenceSession(path)
    names = [value.name for value in session.get_inputs()]
    leaves = jax.tree.leaves(inputs, is_leaf=lambda x: isinstance(x, fl.OneHotArray))
    inputs = [x.indices if isinstance(x, fl.OneHotArray) else x for x in leaves]
    return session.run(None, dict(zip(names, map(np.asarray, inputs), strict=True)))


def worn(model):
    """A model with no weight left at 0 or 1, where a lost bias or gain would go unnoticed."""
    rng = np.random.default_rng(0)
    return fl.fmap(lambda x: x + rng.uniform(0.05, 0.2, x.shape).astype(x.dtype), model)


def signature(path):
    session = onnxruntime.InferenceSession(path)
    values = (*session.get_inputs(), *session.get_outputs())
    return [(value.name, value.type[7:-1], value.shape) for value in values]


def each(*layers):
    return fl.Parallel(lambda *ys: ys, *layers)


class Leaky(fl.Layer):
    """A cell of a user's own."""

    def __init__(self):
        self.dense = fl.Dense(4, 3, fl.tanh)

    def __call__(self, x, state=None):
        y = self.dense(x) + (0 if state is None else 0.5 * state)
        return y, y


def recurrent():
    return each(
        fl.RNN(4, 3),
        fl.LSTM(4, 3, return_state=True),
        fl.GRU(4, 3, hidden_bias=True),
        fl.GRUv3(4, 3),
        fl.Recurrence(Leaky()),
        fl.Bidirectional(fl.LSTM(4, 2), fl.GRU(4, 3)),
    )


def attention():
    return each(
        fl.MultiHeadAttention(4, heads=2, bias=True, dropout=0.5),
        fl.MultiHeadAttention(4, heads=2, kv_heads=1, rotary=True),
    )


def embeddings():
    bags = (fl.EmbeddingBag(7, 3, reduction=f) for f in (jnp.mean, jnp.sum, jnp.max))
    return each(fl.Embedding(7, 3, padding_idx=0), *bags)


LAYERS = {
    "basic": lambda: (
        each(fl.Dense(4, 3, fl.relu), fl.Scale(5, 4), fl.Bilinear(4, 4, 2), fl.PReLU(4)),
        SEQUENCES,
    ),
    "containers": lambda: (
        fl.Chain(
            fl.SkipConnection(fl.Dense(6, 6), jnp.add),
            fl.Maxout(fl.Dense(6, 5), fl.Dense(6, 5)),
            fl.Stack(*[fl.Chain(fl.Dense(5, 5, fl.tanh), fl.BatchNorm(5)) for _ in range(3)]),
            fl.Ensemble(fl.Dense(5, 5), fl.Dense(5, 5)),
            lambda y: y.mean(1),
            fl.Remat(fl.Chain(fl.Dense(5, 4, fl.gelu), fl.Dropout(0.5), fl.AlphaDropout(0.5))),
            fl.PairwiseFusion(jnp.multiply, fl.Dense(4, 4), fl.Dense(4, 2)),
        ),
        ROWS,
    ),
    "convolutions": lambda: (
        each(
            fl.Conv((3, 2), 4, 5, fl.relu, pad="same"),
            fl.Conv((2, 3), 4, 6, stride=(2, 1), pad=((0, 2), 1), dilation=(1, 2), groups=2),
            fl.CrossCor((3, 3), 4, 2, stride=2, bias=False),
            fl.DepthwiseConv((3, 3), 4, 8),
            fl.Chain(lambda x: x[:, 0], fl.Conv((3,), 4, 2)),
            fl.Chain(lambda x: x[..., None], fl.Conv((2, 3, 2), 1, 2, pad=1)),
        ),
        IMAGES,
    ),
    "transposed convolutions": lambda: (
        each(
            fl.ConvTranspose((3, 2), 4, 5),
            fl.ConvTranspose((4, 3), 4, 2, stride=2, pad="same"),
            fl.ConvTranspose((3, 3), 4, 6, stride=(2, 3), outpad=1, dilation=(2, 1), groups=2),
            fl.ConvTranspose((2, 2), 4, 2, stride=2, pad=3),
            fl.ConvTranspose((2, 2), 4, 2, pad=2),
            fl.Chain(lambda x: x[:, 0], fl.ConvTranspose((3,), 4, 2, stride=2)),
        ),
        IMAGES,
    ),
    "pools": lambda: (
        each(
            fl.MaxPool((2, 2)),
            fl.MaxPool((3, 2), stride=(2, 1), pad="same"),
            fl.MeanPool((2, 3)),
            fl.MeanPool((3, 3), stride=2, pad=1),
            fl.AdaptiveMaxPool((3, 4)),
            fl.AdaptiveMeanPool((2, 4)),
            fl.GlobalMaxPool(),
            fl.Chain(fl.GlobalMeanPool(), fl.flatten),
            fl.Chain(lambda x: x[:, 0], fl.MaxPool((3,), stride=1)),
            fl.Chain(lambda x: x[..., None], fl.MeanPool((2, 2, 3), stride=1)),
        ),
        IMAGES,
    ),
    "resizing": lambda: (
        each(
            fl.Upsample(scale=2),
            fl.Upsample(size=(9, 4)),
            fl.Upsample("bilinear", scale=1.5),
            fl.Upsample("bilinear", size=(10, 11), align_corners=False),
            fl.PixelShuffle(2),
        ),
        IMAGES,
    ),
    "norms": lambda: (
        each(
            fl.BatchNorm(4, fl.relu),
            fl.BatchNorm(4, track_stats=False),
            fl.InstanceNorm(4, affine=True),
            fl.InstanceNorm(4, track_stats=True),
            fl.GroupNorm(4, 2),
            fl.LayerNorm((6, 4)),
            fl.RMSNorm(4),
            fl.WeightNorm(fl.Conv((2, 2), 4, 3)),
            fl.SpectralNorm(fl.Dense(4, 3)),
            fl.normalise,
        ),
        IMAGES,
    ),
    "cells": lambda: (
        each(fl.RNNCell(6, 3), fl.LSTMCell(6, 3), fl.GRUCell(6, 3), fl.GRUv3Cell(6, 3)),
        ROWS,
    ),
    "recurrent": lambda: (recurrent(), SEQUENCES),
    "one step": lambda: (each(fl.LSTM(4, 3), fl.Recurrence(Leaky())), SEQUENCES[:, :1]),
    "attention": lambda: (attention(), SEQUENCES),
    "embeddings": lambda: (embeddings(), TOKENS),
    "one-hot": lambda: (
        each(fl.Dense(7, 3), fl.Embedding(7, 2), fl.LSTM(7, 2), fl.Conv((2,), 7, 2)),
        fl.OneHotArray(TOKENS, 7),
    ),
}
MASKED = {
    "recurrent": lambda: (recurrent(), SEQUENCES),
    "attention": lambda: (attention(), SEQUENCES),
    "embeddings": lambda: (embeddings(), TOKENS),
    "others": lambda: (
        each(
            fl.Chain(fl.Conv((3,), 4, 4, pad="same"), fl.BatchNorm(4), fl.GlobalMaxPool()),
            fl.Chain(fl.GroupNorm(4, 2), fl.InstanceNorm(4), fl.GlobalMeanPool()),
        ),
        SEQUENCES,
    ),
}
ACTIVATIONS = """celu elu gelu gelu_erf glu hardsigmoid hardswish hardtanh identity leakyrelu lisht
logcosh logsigmoid logsoftmax logsumexp mish relu relu6 selu sigmoid softmax softplus softshrink
softsign swish tanh tanhshrink trelu""".split()


def picks(x):
    """Indices that depend on the data: some negative, some repeated, some out of range."""
    return (x[:, :4] * 5).astype(int)


FUNCTIONS = {
    "arithmetic": lambda x: [
        *(f(x) for f in (jnp.sin, jnp.cos, jnp.tan, jnp.sinh, jnp.cosh, jnp.arctan, jnp.arcsinh)),
        *(f(x) for f in (jnp.exp2, jnp.expm1, jnp.cbrt, jnp.sign, jnp.ceil, jnp.sinc, lax.erf)),
        *(f(jnp.abs(x) + 1) for f in (jnp.log2, jnp.log10, jnp.log1p, jnp.arccosh, lax.rsqrt)),
        *(f(jnp.tanh(x) / 2) for f in (jnp.arcsin, jnp.arccos, jnp.arctanh)),
        *(x**n for n in (0, 1, 2, 5, -3)),
        *(f(x, x[:, ::-1]) for f in (jnp.arctan2, jnp.hypot, jnp.fmod, jnp.mod, jnp.logaddexp)),
        *(f(jnp.floor(4 * x) / 2) for f in (jnp.round, lax.round, jnp.trunc)),
        *(2**x, x // 0.3, jnp.clip(x, -0.5, 0.2), lax.clamp(-0.5, x, 0.2)),
        jnp.nan_to_num(jnp.log(x), nan=7),
        jnp.isfinite(1 / jnp.floor(x)),
    ],
    "integers and booleans": lambda x: [
        *(picks(x) // 3, picks(x) % -3, picks(x) ** 2, picks(x) & 6, ~picks(x) | 1, -picks(x)),
        *((x > 0) ^ (x < 1), (x > 0) > (x > 1), jnp.maximum(x > 1, x < 0), x.astype(bool)),
        (jnp.abs(x) * 20).astype(jnp.uint8) * 9,
        picks(x).astype(jnp.int8) * 100,
        picks(x).astype(jnp.uint32) // 3,
        jnp.where(x > 0, x > 1, x < -1),
        lax.select_n(jnp.abs(picks(x)) % 3, x[:, :4], x[:, 1:5], x[:, 2:]),
        jax.nn.one_hot(picks(x), 4),
        fl.onecold(x, [5, 4, 3, 2, 1, 0]),
        fl.Dense(3, 2, init=fl.ones, key=jax.random.key(0))(fl.onehotbatch(picks(x) % 3, 3)),
    ],
    "bits": lambda x: [
        *(picks(x) << 29, picks(x) >> 1, lax.shift_right_logical(picks(x), abs(picks(x)) * 4)),
        *(picks(x).astype(jnp.uint8) >> 2, jnp.copysign(2, x), jax.scipy.stats.norm.cdf(x)),
    ],
    "layout": lambda x: [
        *(x.T, x[:, ::-2], x[:, 1:5:3], x[:, -1], x[..., None], x[:, :0], jnp.roll(x, 2, 1)),
        *(jnp.pad(x, ((0, 0), (2, 1)), mode) for mode in ("constant", "edge", "reflect", "wrap")),
        lax.pad(x, 9.0, [(0, 0, 0), (-2, 1, 2)]),
        *(jnp.tile(x, (1, 2)), jnp.repeat(x, 2, 1), jnp.stack([x, -x], 1), jnp.hstack([x, x])),
        *jnp.split(x, [1, 4], 1),
        *jnp.unstack(x, axis=1),
        jnp.triu(x[:, None] * x[..., None]),
        jnp.diagonal(x.reshape(-1, 2, 3), axis1=1, axis2=2),
        jax.image.resize(x, (x.shape[0], 9), "cubic"),
        lax.stop_gradient(jnp.array(x)) + jnp.zeros_like(x),
    ],
    "reductions": lambda x: [
        *(f(x, 1) for f in (jnp.sum, jnp.prod, jnp.min, jnp.std, jnp.median, jnp.argmin)),
        *(f(x, 1) for f in (jnp.cumsum, jnp.cumprod, lax.cummax, lax.cumlogsumexp, jnp.sort)),
        *(f(x, 1, reverse=True) for f in (lax.cumsum, lax.cummin)),
        *((x > 0).any(1), (x > -1).all(1), (x > 0).argmax(1), jnp.linalg.norm(x, axis=1)),
        *lax.top_k(x, 2),
        jnp.argsort(picks(x) // 4, 1, descending=True),
        jnp.lexsort([picks(x), picks(x) // 4]),
        lax.reduce_window(x, jnp.inf, lax.min, (1, 3), (1, 2), "SAME"),
        lax.reduce_window(x, 0.0, lax.add, (1, 2), (1, 1), ((0, 0), (3, 1)), (1, 2), (1, 3)),
        lax.reduce_window(picks(x), np.iinfo(np.int32).min, lax.max, (1, 2), (1, 1), "SAME"),
    ],
    "products": lambda x: [
        *(x @ x.T, x @ ROWS[0], ROWS[0] @ x.T, picks(x) @ picks(x).T, jax.vmap(jnp.outer)(x, x)),
        jnp.einsum("nab,cba->cn", x.reshape(-1, 2, 3), randn(4, 3, 2)),
        jnp.einsum("nab,nac->bnc", x.reshape(-1, 2, 3), x.reshape(-1, 2, 3)),
        jax.vmap(lambda row: jnp.convolve(row, ROWS[0, :3], "same"))(x),
        lax.conv_general_dilated(x[:, None], randn(2, 1, 3), (2,), [(-1, 2)], (2,)),
        jax.nn.dot_product_attention(*[x.reshape(-1, 3, 1, 2)] * 3, is_causal=True),
    ],
    "reading by index": lambda x: [
        x[:, np.array([4, 0, -1])],
        jnp.asarray(IMAGES)[picks(x) % 3, :, picks(x)],
        jnp.asarray(IMAGES)[1:, picks(x), 2],
        x[jnp.arange(x.shape[0]), x.argmax(1)],
        jnp.take(x[0], picks(x), fill_value=-7),
        jnp.take_along_axis(x, picks(x), 1, mode="clip"),
        lax.dynamic_slice_in_dim(x, picks(x)[0, 0], 3, 1),
        jax.vmap(lambda row, at: lax.dynamic_slice(row, at[:1], (2,)))(x, picks(x)),
        jnp.interp(x, jnp.arange(-1.0, 2), ROWS[0, :3]),
    ],
    "writing by index": lambda x: [
        *(x.at[:, 1].set(0), x.at[:, ::2].multiply(3), (x > 0).at[:, 1:3].set(True)),
        *(getattr(x.at[:, picks(x)[0]], op)(x[:, 2:]) for op in ("add", "subtract", "max", "min")),
        x.at[:, picks(x)[-1]].add(1, mode="clip"),
        jax.vmap(lambda row, at: row.at[at].add(1))(x, picks(x)),
        lax.dynamic_update_slice_in_dim(x, -x[:, :2], picks(x)[0, 1], 1),
    ],
    "the batch size": lambda x: [
        *(x - x.mean(0)[None], x / x.shape[0], x.ravel(), x[::2], x[::-1], x[-1], x[1:], x[:2]),
        *(jnp.concatenate([x, x]), jnp.eye(x.shape[0]), (x @ x.T).ravel(), x.sum()),
        *(jnp.sort(x, 0), x.cumsum(0), lax.cummax(x, 0), jnp.arange(x.shape[0] % 2 + 1)),
    ],
    "control flow": lambda x: [
        jax.jit(lambda a: jax.jit(jnp.sin)(a) * ROWS[:1])(x),
        *lax.scan(lambda c, a: (c / 2 + a + x[:, 0], c), x[:, 1], x.T, reverse=True),
        lax.scan(lambda c, a: (c / 2 + a, c), x[:, 1], x.T, reverse=True)[0],
        lax.scan(lambda c, _: (c * x, c), x, length=3)[1],
        lax.map(lambda row: row - row.max(), x),
        lax.fori_loop(0, 4, lambda i, c: c + x[:, i], x[:, 5]),
        *lax.while_loop(lambda c: c[1].sum() < 99, lambda c: (c[0] + 1, c[1] + x**2), (0, x)),
        *(lax.cond(sign * x[0, 0] > 0, jnp.sin, lambda a: a, x) for sign in (1, -1)),
        lax.map(lambda i: lax.switch(i, [jnp.sin, jnp.cos, jnp.abs], x), jnp.arange(-1, 4)),
        jax.grad(lambda a: (jnp.tanh(a) * a[:, ::-1]).sum())(x),
    ],
}
