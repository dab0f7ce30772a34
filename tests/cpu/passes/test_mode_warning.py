import optax
import pytest

import fluxlike as fl
from tests.helpers import KEY
from tests.samples.blocks import X, network


def test_differentiating_a_model_in_test_mode_warns_once():
    model = network()
    with pytest.warns(UserWarning, match="in_training") as record:
        for _ in range(2):
            fl.gradient(lambda m: m(X).sum(), model)
    assert [warning.filename for warning in record] == [__file__]
    for quiet in (fl.testmode, fl.freeze):
        fl.gradient(lambda m: m(X).sum(), quiet(network()))


def test_test_mode_inside_another_models_pass_warns():
    critic = fl.Dropout(0.5)
    with pytest.warns(UserWarning, match="another model's"):
        fl.in_training(lambda m: critic(m(X)))(fl.Dense(3, 3))


@pytest.mark.parametrize("quoted", [1, 3], ids=["trainstep", "withgradient"])
def test_the_warnings_advice_keeps_the_statistics(quoted):
    names = vars(fl) | {
        "model": fl.BatchNorm(1),
        "key": KEY,
        "batch": (),
        "opt": fl.setup(optax.sgd(0.1), fl.BatchNorm(1)),
        "loss": lambda m: m([[0.0], [2.0]]).sum(),
    }
    with pytest.warns(UserWarning, match="test mode") as record:
        fl.gradient(names["loss"], names["model"])
    exec(str(record[0].message).split("`")[quoted], names)
    assert float(names["model"].running_mean[0]) == pytest.approx(0.1)
