import numpy as np
import pytest

import fluxlike as fl
from tests.helpers import randn, trained


def test_dropout_keeps_the_mean_and_shares_its_choice_along_other_axes():
    y = np.asarray(trained(fl.Dropout(0.25, axis=(0, -1)), np.ones((100, 3, 100)))[0])
    assert (y.mean(), (y == 0).mean()) == pytest.approx((1, 0.25), abs=0.02)
    assert (y == y[:, :1]).all()
    assert not trained(fl.Dropout(1), np.ones(5))[0].any()


def test_alphadropout_keeps_mean_and_variance():
    y = np.asarray(trained(fl.AlphaDropout(0.3), randn(50_000))[0])
    assert (y.mean(), y.var()) == pytest.approx((0, 1), abs=0.03)
