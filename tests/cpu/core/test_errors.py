"""Common mistakes, and what the user gets for each."""

import pickle
import traceback

import numpy as np
import pytest

import fluxlike as fl
from tests.samples.blocks import POINTS, ROWS


def test_sizes_that_do_not_chain():
    with pytest.raises(
        fl.ShapeError, match=r"^layers\.2: Dense\(4, 1\): expected 4 .* got 3"
    ) as caught:
        fl.Chain(fl.Dense(2, 3), fl.relu, fl.Dense(4, 1))(POINTS)
    assert [frame.filename for frame in traceback.extract_tb(caught.tb)] == [__file__]


def test_an_unscaled_image():
    with pytest.warns(UserWarning, match="x / 255"):
        assert (
            fl.Conv((1, 1), 1, 1, init=fl.ones)(np.full((1, 1, 1, 1), 200, np.uint8)).item() == 200
        )


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: fl.Dropout(1.5), "between 0 and 1"),
        (lambda: fl.Conv((3,), 1, 1, stride=0), "stride must be at least 1"),
        (lambda: fl.Conv((3,), 4, 6, groups=4), "groups must divide"),
        (lambda: fl.Conv(3, 1, 1), r"such as \(3, 3\)"),
    ],
)
def test_arguments_that_make_no_sense(build, words):
    with pytest.raises((ValueError, TypeError), match=words):
        build()


def test_an_error_pickles_without_its_model():
    with pytest.raises(fl.ShapeError) as caught:
        fl.Chain(lambda x: x, fl.Dense(300, 300))(ROWS)
    data = pickle.dumps(caught.value)
    assert len(data) < 1000
    assert str(pickle.loads(data)) == str(caught.value)
