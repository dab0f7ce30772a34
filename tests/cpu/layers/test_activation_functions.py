import jax
import numpy as np
import pytest
from jax.experimental.jet import jet

import fluxlike as fl
from tests.helpers import assert_close


def test_activations_follow_their_formulas_for_any_parameter():
    x = np.array([-2.0, 0.5, 200.0])
    assert_close(fl.celu(x, -1.0), [-np.expm1(2), 0.5, 200])
    assert_close(jax.grad(lambda x: fl.celu(x, 0.5).sum())(x), [np.exp(-4), 1, 1])
    with pytest.raises(ValueError, match="threshold must be at least 0"):
        fl.softshrink(x, -1.0)


def test_taylor_series_pass_through_gelu():
    series = (np.float32(0.3),), ([np.float32(1), np.float32(0)],)
    assert_close(jet(fl.gelu, *series), jet(jax.nn.gelu, *series))
