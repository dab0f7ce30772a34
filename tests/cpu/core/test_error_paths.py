import jax
import numpy as np
import pytest

import fluxlike as fl
from tests.samples.catalogue import Noisy


def test_an_error_names_the_path_inside_a_users_layer():
    class Mapped(fl.Layer):
        def __init__(self):
            self.parts = {"first": fl.Chain(fl.relu, Noisy(3))}

        def __call__(self, x):
            return jax.vmap(lambda layer, x: layer(x), (None, 0))(self.parts["first"], x)

    with pytest.raises(
        fl.ShapeError, match=r"^layers\.a\.parts\.first\.layers\.1\.inner: Dense\(3, 3\)"
    ):
        fl.Chain(a=Mapped())(np.ones((2, 4)))


def test_another_librarys_error_gets_a_note_with_the_path():
    with pytest.raises(TypeError) as caught:
        fl.Chain(fl.Chain(fl.relu, lambda x: x.reshape(5)))(np.ones(2))
    assert "Raised in layers.0.layers.1: <lambda>" in caught.value.__notes__
