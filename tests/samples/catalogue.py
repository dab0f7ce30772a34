"""One list of all layers, each with an input. It drives every check that layers share."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlike as fl
from tests.helpers import KEY, randn


class Noisy(fl.Layer):
    """A user's layer with a child, a parameter, a buffer and random numbers."""

    buffers = ("calls",)

    def __init__(self, size):
        self.inner = fl.Dense(size, size)
        self.gain = fl.param((), fl.ones)
        self.calls = jnp.zeros((), jnp.int32)

    def __call__(self, x):
        if self.training:
            self.update(calls=self.calls + 1)
            x = x + jax.random.normal(self.rng(), x.shape, jnp.float32).astype(x.dtype)
        return self.gain * self.inner(x)


class DropCell(fl.Layer):
    """A user's cell with dropout, whose first state is not zero."""

    def __init__(self, inputs, size):
        self.cell, self.dropout = fl.RNNCell(inputs, size), fl.Dropout(0.5)
        self.start = fl.param(size, fl.ones)

    def __call__(self, x, state=None):
        y, state = self.cell(x, self.start if state is None else state)
        return self.dropout(y), state


def _shared():
    dense = fl.Dense(3, 3, fl.tanh)
    return fl.Chain(dense, dense)


ROWS, SEQUENCE, IMAGE, VOLUME = (4, 3), (2, 4, 3), (2, 5, 4, 2), (2, 3, 3, 2, 2)
TOKENS = np.array([[0, 4, 2], [1, 1, 3]], np.int32)
NAMES = {**vars(fl), "jnp": jnp, "Noisy": Noisy, "DropCell": DropCell, "shared": _shared}

# The code that builds each layer, and the shape of its input, or the input itself.
LAYERS = {
    "Dense(3, 2, tanh)": ROWS,
    "Scale(3, activation=sigmoid)": ROWS,
    "Bilinear(3, 3, 2)": ROWS,
    "PReLU(3)": ROWS,
    "Embedding(5, 2)": TOKENS,
    "EmbeddingBag(5, 2)": TOKENS,
    "Chain(a=Dense(3, 2), b=softmax)": ROWS,
    "shared()": ROWS,
    "SkipConnection(Dense(3, 3, tanh), jnp.add)": ROWS,
    "Parallel(jnp.multiply, Dense(3, 2), Dense(3, 2), Dense(3, 2))": ROWS,
    "Maxout(Dense(3, 2), Dense(3, 2))": ROWS,
    "PairwiseFusion(jnp.add, Dense(3, 3, tanh), Dense(3, 2))": ROWS,
    "Remat(Chain(Dense(3, 3), BatchNorm(3), Dropout(0.5)))": ROWS,
    "Stack(Dense(3, 3, tanh), Dense(3, 3, tanh), Dense(3, 3, tanh))": ROWS,
    "Ensemble(Dense(3, 2), Dense(3, 2))": ROWS,
    "Conv((3, 2), 2, 3, tanh, pad='same')": IMAGE,
    "CrossCor((2, 2, 1), 2, 2, stride=(1, 2, 1))": VOLUME,
    "DepthwiseConv((2,), 3, 6, dilation=2)": SEQUENCE,
    "ConvTranspose((2, 2), 2, 2, stride=2, pad=1, outpad=1)": IMAGE,
    "MaxPool((2, 2))": IMAGE,
    "MaxPool((3, 2), stride=1, pad=1)": IMAGE,
    "MeanPool((2, 2), stride=1)": IMAGE,
    "AdaptiveMaxPool((2, 2))": IMAGE,
    "AdaptiveMeanPool((2,))": SEQUENCE,
    "GlobalMaxPool()": IMAGE,
    "GlobalMeanPool()": IMAGE,
    "Upsample('bilinear', scale=1.5)": IMAGE,
    "PixelShuffle(3)": SEQUENCE,
    "BatchNorm(3, tanh)": ROWS,
    "BatchNorm(2)": IMAGE,
    "InstanceNorm(2, affine=True, track_stats=True)": IMAGE,
    "GroupNorm(2, 2)": IMAGE,
    "LayerNorm(3)": SEQUENCE,
    "RMSNorm(3)": ROWS,
    "WeightNorm(Dense(3, 2))": ROWS,
    "testmode(SpectralNorm(Dense(3, 2)))": ROWS,
    "Dropout(0.5)": ROWS,
    "AlphaDropout(0.25, axis=-1)": ROWS,
    "RNNCell(3, 2)": ROWS,
    "LSTMCell(3, 2)": ROWS,
    "GRUCell(3, 2, hidden_bias=True)": ROWS,
    "GRUv3Cell(3, 2)": ROWS,
    "RNN(3, 2)": SEQUENCE,
    "LSTM(3, 2, return_state=True)": SEQUENCE,
    "GRU(3, 2)": SEQUENCE,
    "GRUv3(3, 2)": SEQUENCE,
    "Recurrence(DropCell(3, 2))": SEQUENCE,
    "Bidirectional(RNN(3, 2), RNN(3, 1))": SEQUENCE,
    "MultiHeadAttention(4, heads=2, kv_heads=1, dropout=0.25, rotary=True)": (2, 3, 4),
    "Noisy(3)": ROWS,
}

every_layer = pytest.mark.parametrize("code", LAYERS)


def build(code):
    """A layer whose parameters are all away from their special first values, and its input."""
    layer, shape = eval(code, NAMES), LAYERS[code]
    moved = {id(x): np.asarray(jax.device_get(x)) + 0.1 * randn(*x.shape) for x in fl.params(layer)}
    layer = fl.fmap(lambda x: jax.device_put(moved[id(x)]) if id(x) in moved else x, layer)
    return layer, randn(*shape) if isinstance(shape, tuple) else shape


def score(layer, x, training=True):
    """One number that depends on every output, and not linearly."""
    if training:
        output = fl.in_training(lambda m: m(x))(layer, key=KEY)[0]
    else:
        output = fl.testmode(layer)(x)
    return sum(jnp.sin(y + randn(*y.shape, seed=1)).sum() for y in jax.tree.leaves(output))
