import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fluxlike as fl
from tests.helpers import assert_close, randn
from tests.samples.windows import apply, geometries, windows


def test_a_ties_gradient_goes_to_its_first_element():
    x = np.array([0, 1, 1, 1], np.float32).reshape(1, 2, 2, 1)
    for pool in (fl.MaxPool((2, 2)), fl.MaxPool((2, 2), stride=1), fl.GlobalMaxPool()):
        assert jax.grad(lambda x, pool=pool: pool(x).sum())(x).ravel().tolist() == [0, 1, 0, 0]


@given(geometries(), st.booleans())
def test_pools_match_a_loop(geometry, tiled):
    window, stride, _, pad, size = geometry
    stride, pad = (window, [(0, 0)] * len(window)) if tiled else (stride, pad)
    x, axes = randn(2, *size, 2), tuple(range(-len(window) - 1, -1))
    both = fl.Parallel(
        lambda *ys: ys,
        *(kind(window, stride=stride, pad=pad) for kind in (fl.MaxPool, fl.MeanPool)),
    )
    largest, mean = (
        windows(x, window, stride, [1] * len(window), pad, fill) for fill in (-np.inf, 0)
    )
    assert_close(apply(both, x), (largest.max(axes), mean.mean(axes)))


def test_an_input_with_no_positions_is_named():
    with pytest.raises(fl.ShapeError, match="no positions to pool"):
        fl.GlobalMeanPool()(np.ones((2, 0, 3)))
