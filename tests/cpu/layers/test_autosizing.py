import numpy as np
import pytest

import fluxlike as fl


def test_autosize_fills_sizes_in_any_container_and_keeps_ties():
    twice = fl.Dense(..., ...)
    lazy = fl.Chain(
        fl.Conv((3,), ..., 4), fl.BatchNorm(...), fl.Remat(fl.LSTM(..., 5)), twice, twice
    )
    assert "LSTM(..., 5)" in repr(lazy)
    with pytest.raises(ValueError, match=r"layers\.0: Conv.*autosize"):
        lazy(np.ones((1, 6, 2)))
    model = fl.autosize((1, 6, 2), lazy)
    assert fl.outputsize(model, (7, 6, 2)) == (7, 4, 5)
    assert model[3].weight is model[4].weight
    assert fl.autosize([(1, 2), (1, 3)], fl.Bilinear(..., ..., 4)).weight.shape == (4, 2, 3)
