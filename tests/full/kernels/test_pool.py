"""The tuned pools against XLA's own, on drawn windows."""

import functools

import numpy as np
import pytest

from fluxlike.kernels import pool
from fluxlike.kernels.windows import Window
from tests.derivatives import assert_agree, derivatives
from tests.helpers import assert_close, randn


@pytest.mark.parametrize("seed", range(15))
def test_drawn_windows(seed):
    rng, rank = np.random.default_rng(seed), 1 + seed % 3
    size, stride = (rng.integers(1, 6, rank) for _ in range(2))
    pad = tuple(zip(*(rng.integers(0, size).tolist() for _ in range(2)), strict=True))
    window = Window(tuple(size.tolist()), tuple(stride.tolist()), pad)
    x = randn(2, *rng.integers(5, 9, rank), 2)
    for forms in ((pool.max_pool, pool.plain_max), (pool.mean_pool, pool.plain_mean)):
        tuned, plain = (functools.partial(f, window=window) for f in forms)
        assert_agree(tuned, plain, (x,))
        # A tie's gradient goes to its first element. XLA's tangent may be any of theirs.
        assert_close(*(derivatives(f, x.round())[:2] for f in (tuned, plain)), 2e-4)
