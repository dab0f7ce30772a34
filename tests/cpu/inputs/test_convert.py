import jax
import numpy as np
import pytest

import fluxlike as fl
from tests.samples.blocks import ROWS


def test_float64_input_to_a_float32_model_warns_once():
    model = fl.Chain(fl.Dense(3, 3), fl.Dense(3, 3))
    with jax.enable_x64(), pytest.warns(UserWarning, match="f64") as caught:
        fl.mse(model(ROWS.astype(np.float64)), ROWS.astype(np.float64))
    assert len(caught) == 1
