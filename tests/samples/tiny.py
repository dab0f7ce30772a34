"""Models and losses whose steps can be worked out by hand."""

import numpy as np
import optax

import fluxlike as fl
from tests.helpers import randn


def classify(model, x, y):
    return fl.logitcrossentropy(model(x), y)


ONE = np.ones((1, 1), np.float32)


def one():
    return fl.Dense(1, 1, init=fl.ones, bias=False)


def total(m, x):
    return m(x).sum()


def dense():
    return fl.Dense(1, 1, init=fl.ones)


X = randn(12, 2)


class Shuffled:
    """Each batch moves its own weight, in a new order each epoch."""

    def __len__(self):
        return 4

    def __iter__(self):
        return iter(np.eye(4)[np.random.permutation(4), None])


def counter():
    return fl.Trainer(total, fl.Dense(4, 1, init=fl.zeros, bias=False), optax.sgd(-1.0))
