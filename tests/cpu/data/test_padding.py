import numpy as np
import pytest

import fluxlike as fl
from tests.helpers import randn


def test_batchseq_pads_on_either_side_to_few_lengths():
    array, mask = fl.batchseq([[1, 2, 3], []], -1, lengths=[8, 2, 5], side="left")
    assert (array.tolist(), mask.sum()) == ([[-1, -1, 1, 2, 3], [-1] * 5], 3)
    assert fl.batchseq([randn(5, 2), randn(2, 2)])[0].shape == (2, 8, 2)
    with pytest.raises(ValueError, match="3 items, more than"):
        fl.batchseq([[1, 2, 3]], lengths=[2])


def test_sequences_may_come_in_one_reused_buffer():
    buffer = np.zeros(1, int)
    assert fl.batchseq(np.add(buffer, 1, out=buffer) for _ in range(2))[0].tolist() == [[1], [2]]
