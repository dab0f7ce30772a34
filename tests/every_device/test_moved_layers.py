"""A layer that was moved computes there what it computes on the CPU, with no setting changed."""

import jax
import numpy as np
import pytest

import fluxlike as fl
from tests.derivatives import assert_as_on_the_cpu
from tests.helpers import KEY, assert_on, randn
from tests.samples.catalogue import build, every_layer, score


@jax.jit
def everything(layer, x):
    """The outputs, new buffers and all gradients, in both modes."""
    return [
        layer(x),
        fl.in_training(lambda m: m(x))(layer, key=KEY),
        [
            fl.gradient(lambda m, x, mode=mode: score(m, x, mode), layer, x)
            for mode in (False, True)
        ],
    ]


def assert_agrees_with_the_cpu(layer, x, move, code):
    there = everything(*move((layer, x)))
    assert_on(there, move)
    assert_as_on_the_cpu(there, everything(*fl.cpu((layer, x))), move, code)


@every_layer
def test_a_moved_layer_agrees_with_the_cpu(code, move):
    assert_agrees_with_the_cpu(*build(code), move, code)


@pytest.mark.parametrize("layer", [fl.RNN, fl.GRU, fl.LSTM])
@pytest.mark.parametrize("batch", [1, 5])
@pytest.mark.parametrize("onehot", [False, True])
def test_a_moved_recurrent_layer_agrees_with_the_cpu(layer, batch, onehot, move):
    steps = 11  # more than one unrolled turn of the loop, with a remainder
    x = (
        fl.onehotbatch(np.arange(batch * steps).reshape(batch, steps) % 3, 3)
        if onehot
        else randn(batch, steps, 3)
    )
    assert_agrees_with_the_cpu(layer(3, 4), x, move, layer.__name__)
