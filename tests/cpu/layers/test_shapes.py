import numpy as np
import pytest

import fluxlike as fl
from tests.helpers import assert_equal, randn


def test_from_layout_puts_each_axis_in_its_place():
    x = randn(2, 3, 4, 5)
    assert_equal(fl.from_layout(x.transpose(0, 3, 1, 2), "NCHW"), x)
    assert_equal(fl.from_layout(x.T.transpose(1, 2, 0, 3), "WHCN"), x)
    assert fl.from_layout(np.ones((4, 3, 2)), "FTN").shape == (2, 3, 4)
    with pytest.raises(fl.ShapeError, match="3 axes"):
        fl.from_layout(x, "NCH")


@pytest.mark.parametrize(
    ("shape", "guess"),
    [
        ((2, 3, 8, 8), r'NCHW order: use from_layout\(x, "NCHW"\)'),
        ((8, 8, 3, 2), r'WHCN order: use from_layout\(x, "WHCN"\)'),
        ((8, 8, 3), r"unbatched.*x\[None\]"),
        ((3, 8, 8), r'unbatched.*"CHW"'),
    ],
)
def test_an_image_in_another_layout(shape, guess):
    with pytest.raises(fl.ShapeError, match=guess):
        fl.Conv((3, 3), 3, 4)(np.ones(shape))
