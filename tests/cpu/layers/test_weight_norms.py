import numpy as np
import pytest

import fluxlike as fl
from tests.helpers import assert_close, randn, trained


def test_weightnorm_starts_as_its_layer_and_ignores_the_weights_length():
    dense, x = fl.Dense(3, 2), randn(4, 3)
    layer = fl.WeightNorm(dense)
    assert_close(fl.replace(layer, {"layer.weight": 5 * dense.weight})(x), dense(x))
    (grads,) = fl.gradient(lambda m: m(x).sum(), fl.freeze(layer, "layer"))
    assert (bool(grads.gain.all()), bool(grads.layer.weight.any())) == (True, False)


def test_spectralnorm_follows_a_weight_that_changes():
    layer = fl.replace(
        fl.SpectralNorm(fl.Dense(4, 3), iterations=30), {"layer.weight": randn(4, 3)}
    )
    y, after = trained(layer, np.eye(4))
    assert np.linalg.norm(y, 2) == pytest.approx(1, abs=1e-3)
    assert_close(after(np.eye(4)), y)
