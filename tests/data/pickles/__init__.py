"""What `release_1.pickle` holds. The first release pickled `build()`; it is never written again."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fluxlike as fl

X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(2, 4, 3)


class Tied(fl.Layer):
    buffers = ("calls",)

    def __init__(self):
        self.encoder = fl.Dense(3, 2, jax.nn.relu, bias=False)
        self.parts = {"decoder": [self.encoder.weight], "sizes": [1, 2]}
        self.calls = jnp.zeros((), jnp.int32)

    def __call__(self, x):
        return self.encoder(x) @ self.parts["decoder"][0].T


def _start(params):
    return optax.tree.zeros_like(params)


def _step(grads, state, params=None, **extras):
    state = optax.tree.add(state, grads)
    return optax.tree.scale(-0.1, state), state


def model():
    fl.seed(1)
    shared = fl.Chain(Tied(), fl.BatchNorm(3))
    layers = fl.Chain(
        first=shared,
        drop=fl.Dropout(0.5),
        again=fl.SkipConnection(shared, jnp.add),
        gru=fl.GRU(3, 4),
        head=fl.Dense(4, 2, functools.partial(fl.leakyrelu, slope=0.2)),
    )
    return fl.testmode(fl.freeze(layers, "layers.head.bias"), "layers.drop")


def build():
    net = model()
    held = {"net": net, "twice": [jnp.ones(2)] * 2, "name": "a"}
    return {
        "model": net,
        "rebuild": fl.destructure(net)[1],
        "rebuild of a dict": fl.destructure(held)[1],
        "optimiser": fl.setup(optax.GradientTransformationExtraArgs(_start, _step), net),
        "unsized": fl.Chain(fl.Dense(..., 2, init=fl.truncated_normal(std=0.1))),
        "one-hot": fl.onehotbatch([0, 2], 3),
        "loader": fl.DataLoader(fl.splitobs(X.tolist() * 2, 3)[0], 2),
        "history": fl.History({"loss": [1.0, 0.5]}),
        "callback": fl.EarlyStopping(3),
        "mover": fl.cpu,
        "error": fl.ShapeError("a message"),
    }
