"""The product with a quantised weight, in blocks."""

import numpy as np

from fluxlike.kernels import quantized
from tests.derivatives import assert_agree
from tests.helpers import randn


def test_blocks_that_do_not_divide_the_outputs_agree_with_the_whole(monkeypatch):
    monkeypatch.setattr(quantized, "_VALUES_A_BLOCK", 1)
    monkeypatch.setattr(quantized, "_FEWEST_COLUMNS", 3)
    integers = np.random.default_rng(0).integers(256, size=(4, 16), dtype=np.uint8)

    def call(form):
        return lambda x, scale: form(x, integers, scale)

    args = randn(2, 8), randn(2, 16) / 8
    assert_agree(call(quantized.in_blocks), call(quantized.plain), args)
