"""The tuned forms of the product with a quantised weight."""

import numpy as np
import pytest

from fluxlike.kernels import quantized
from tests.derivatives import assert_agree
from tests.helpers import randn


@pytest.mark.parametrize(
    ("form", "rows", "dtype", "groups"),
    [
        (quantized.in_blocks, 2, np.uint8, 2),
        (quantized.by_sums, 1, np.uint8, 2),
        (quantized.by_sums, 1, np.int8, 1),
    ],
)
def test_it_agrees_with_the_plain_form(form, rows, dtype, groups, monkeypatch):
    monkeypatch.setattr(quantized, "_VALUES_A_BLOCK", 1)
    monkeypatch.setattr(quantized, "_FEWEST_OUTPUTS", 3)  # which do not divide them
    integers = np.random.default_rng(0).integers(256, size=(16, 8 // groups)).astype(dtype)
    tuned, plain = (lambda x, scale, f=f: f(x, integers, scale) for f in (form, quantized.plain))
    x, scale = randn(rows, 8), randn(16, groups) / 128
    assert_agree(tuned, plain, (x, scale))
    x[0, 3] = np.inf
    np.testing.assert_array_equal(tuned(x, scale)[0], plain(x, scale)[0])
