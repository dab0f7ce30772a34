"""A classifier with a buffer and dropout, its data and its trainer."""

import numpy as np
import optax

import fluxlike as fl
from tests.helpers import KEY, randn

X, Y = randn(46, 4), np.arange(46) % 3


def loss(model, x, y):
    scores = model(x)
    return fl.logitcrossentropy(scores, y), {"accuracy": fl.accuracy(scores, y)}


def network():
    fl.seed(1)
    return fl.Chain(
        fl.Dense(4, 8, bias=False), fl.BatchNorm(8, fl.tanh), fl.Dropout(0.2), fl.Dense(8, 3)
    )


def make(model=None, optimizer=None, **options):
    model = network() if model is None else model
    return fl.Trainer(loss, model, optimizer or optax.adam(0.01), **{"key": KEY} | options)


def shuffled():
    return fl.DataLoader((X, Y), 8, shuffle=True, partial=False)
