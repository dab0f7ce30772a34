"""The tuned pools against XLA's own, on drawn windows."""

import functools

import numpy as np
import pytest

from fluxlike.kernels import pool
from fluxlike.kernels.windows import Window
from tests.derivatives import assert_agree
from tests.helpers import randn


@pytest.mark.parametrize("seed", range(15))
def test_drawn_windows_on_values_with_ties(seed):
    rng, rank = np.random.default_rng(seed), 1 + seed % 3
    size, stride = (rng.integers(1, 6, rank) for _ in range(2))
    pad = tuple(zip(*(rng.integers(0, size).tolist() for _ in range(2)), strict=True))
    window = Window(tuple(size.tolist()), tuple(stride.tolist()), pad)
    x = randn(2, *rng.integers(5, 9, rank), 2).round()
    for forms in ((pool.max_pool, pool.plain_max), (pool.mean_pool, pool.plain_mean)):
        assert_agree(*(functools.partial(f, window=window) for f in forms), (x,))
