import jax
import numpy as np
import pytest

from fluxlike.kernels import dropping


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropouts_choices_look_independent(rate):
    size = 1024
    first, second = (
        (np.asarray(dropping.kept(jax.random.key(seed), rate, (size, size))) - (1 - rate))
        / np.sqrt(rate * (1 - rate))
        for seed in (0, 1)
    )
    # Each of these is standard normal if the choices are independent.
    square = first[::2, ::2] * first[1::2, ::2] * first[::2, 1::2] * first[1::2, 1::2]
    pairs = first * second, first * np.roll(first, 1, 0), first * np.roll(first, 1, 1)
    assert max(abs(x.sum()) / np.sqrt(x.size) for x in (first, square, *pairs)) < 4
    for x in (first, first.T):
        between_rows = (x @ x.T / np.sqrt(size))[np.triu_indices(size, 1)]
        for scores in (x.sum(1) / np.sqrt(size), between_rows):
            assert abs(scores.std() - 1) < 4 / np.sqrt(2 * scores.size) + 0.002
            assert abs(scores).max() < 6.5
