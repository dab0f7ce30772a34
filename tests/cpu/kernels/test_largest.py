"""The largest values of each row, found in a few chunks."""

import jax
import numpy as np

from fluxlike.kernels import largest
from tests.helpers import assert_equal, randn


def test_chunks_give_the_same_values_and_places_among_ties_and_infinities():
    x = randn(4, 1301)
    x[1] = x[1].round()
    x[2, 3:] = -np.inf
    x[3, [7, 1300]] = np.inf
    assert_equal(jax.jit(largest.in_chunks, static_argnums=1)(x, 5), tuple(jax.lax.top_k(x, 5)))
