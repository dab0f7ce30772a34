"""Small layers and inputs that tests of several modules use."""

import jax

import fluxlike as fl
from tests.helpers import randn
from tests.samples.catalogue import Noisy

X = randn(6, 3)


class Aux(fl.Layer):
    def __call__(self, x, state=None):
        fl.record(self, aux=x.sum())
        return x + 1 if state is None else (x + 1, state)


def blocks(count=3):
    return [fl.Chain(fl.Dense(3, 3), fl.BatchNorm(3)) for _ in range(count)]


def both(f):
    return [f, jax.jit(f)]


def shifted(x, *rest, shift=0):
    return x + shift


class Holder(fl.Layer):
    def __init__(self, **attributes):
        for name, value in attributes.items():
            setattr(self, name, value)


def shared():
    dense = fl.Dense(2, 2)
    return fl.Chain(dense, fl.relu, dense, fl.Dense(2, 2))


POINTS = randn(9, 2)


ROWS = randn(4, 3)


def network():
    return fl.Chain(fl.Dense(3, 3), fl.BatchNorm(3), fl.Dropout(0.5), Noisy(3))
