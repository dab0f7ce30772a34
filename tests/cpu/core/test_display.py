import fluxlike as fl
from tests.samples.catalogue import NAMES, Noisy


def test_a_model_prints_as_its_code_with_counts():
    model = fl.Chain(
        fl.Conv((3, 3), 1, 4, fl.relu, pad="same"), fl.freeze(fl.BatchNorm(4)), fl.flatten, Noisy(2)
    )
    assert repr(model).splitlines() == [
        "Chain(",
        "    Conv((3, 3), 1, 4, relu, pad='same'),  # 40 parameters",
        "    BatchNorm(4),                          # 8 frozen, 8 in buffers",
        "    flatten,",
        "    Noisy(2),                              # 7 parameters, 1 in buffers",
        "    #   inner: Dense(2, 2)                 # 6 parameters",
        ")                                          # 47 parameters, 8 frozen, 9 in buffers",
    ]
    assert len(eval(repr(model), NAMES)) == 4
