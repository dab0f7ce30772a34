"""What XLA's GPU code does with quantised weights."""

import pytest

from tests.samples.quantised import scratch_shares


@pytest.mark.parametrize("bits", [8, 4])
def test_no_loop_or_gradient_keeps_the_weights_wide(bits, move):
    assert max(scratch_shares(bits, move.device)) < 0.5
