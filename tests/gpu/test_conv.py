"""Each kind of convolution gives the CPU's value and derivatives, whatever its geometry."""

import itertools

import numpy as np
import pytest

import fluxlike as fl
from tests.derivatives import derivatives
from tests.helpers import assert_close, randn

pytestmark = pytest.mark.usefixtures("without_tf32")
SPACINGS = ["stride", "dilation", "stride dilation"]
CASES = list(itertools.product(["Conv", "ConvTranspose"], SPACINGS, [1, 2, 3], [1, 6]))


@pytest.mark.parametrize(("name", "spacing", "rank", "groups"), CASES)
def test_drawn_geometries(name, spacing, rank, groups, move):
    rng = np.random.default_rng(CASES.index((name, spacing, rank, groups)))

    def draw(least, most):
        return tuple(rng.integers(least, most + 1, rank).tolist())

    options = {option: draw(2, 3) for option in spacing.split()}
    options["pad"] = tuple(zip(draw(0, 3), draw(0, 2), strict=True))
    if name == "ConvTranspose" and "stride" in options:
        options["outpad"] = draw(0, 1)
    layer = getattr(fl, name)(draw(2, 3), 6, 6, groups=groups, **options)
    args = layer, randn(2, *draw(7, 8), 6) / 4
    actual, expected = (derivatives(lambda m, x: m(x), *to(args)) for to in (move, fl.cpu))
    assert_close(actual, expected, 1e-3)
