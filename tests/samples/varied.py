"""Small seeded models, each with some of ties, buffers, dropout and frozen parts."""

import numpy as np
import optax

import fluxlike as fl

OPTIMIZERS = [
    optax.adam,
    lambda rate: optax.sgd(rate, momentum=0.9),
    lambda rate: optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(rate, 20))
    ),
]


def varied(kind, seed=0):
    """A classifier of 4 features. `kind` decides its structure, of which 0 has everything."""
    has = (np.random.default_rng(kind).random(5) < 0.6) | (kind == 0)
    fl.seed(seed)
    inner = fl.Dense(6, 6, fl.tanh)
    layers = [fl.Dense(4, 6, bias=False), fl.BatchNorm(6, fl.tanh) if has[0] else fl.tanh, inner]
    layers += [fl.Dropout(0.3)] * int(has[1]) + [inner] * int(has[2])
    layers += [fl.Dense(6, 6, fl.tanh, init=inner.weight)] * int(has[3]) + [fl.Dense(6, 3)]
    model = fl.Chain(*layers)
    return fl.freeze(model, "layers.0") if has[4] else model
