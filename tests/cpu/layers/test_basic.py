import numpy as np
import pytest

import fluxlike as fl

BUILDERS = {
    "Dense": lambda bias: fl.Dense(3, 4, bias=bias),
    "Scale": lambda bias: fl.Scale(4, bias=bias),
    "Bilinear": lambda bias: fl.Bilinear(2, 3, 4, bias=bias),
    "Conv": lambda bias: fl.Conv((3,), 2, 4, bias=bias),
    "ConvTranspose": lambda bias: fl.ConvTranspose((3,), 2, 4, bias=bias),
    "LSTM": lambda bias: fl.LSTM(3, 1, bias=bias),
    "LayerNorm": lambda bias: fl.LayerNorm(4, bias=bias),
}


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_a_bias_can_start_from_an_array(build):
    layer = build(np.arange(4))
    (bias,) = fl.params(layer, "**.bias")
    assert bias.dtype == np.float32 and bias.tolist() == [0, 1, 2, 3]
    assert repr(layer) == repr(build(True))
    with pytest.raises(fl.ShapeError, match=r"bias must have shape \(4,\), got \(3,\)"):
        build([1, 2, 3])
