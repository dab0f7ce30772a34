import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.helpers import assert_equal


def network():
    head = fl.Chain(first=fl.Dense(3, 3), last=fl.Dense(3, 2))
    return fl.Chain(fl.Dense(2, 3), head, fl.softmax)


USES = {
    "freeze": lambda m, path: fl.params(fl.freeze(m, path)),
    "params": fl.params,
    "replace": lambda m, path: fl.replace(m, {f"{path}.bias": [1, 2]}),
    "map_layers": lambda m, path: fl.map_layers(fl.f16, m, path),
    "activations": lambda m, path: fl.activations(m, np.ones(2), at=path),
    "by_path": lambda m, path: fl.by_path({path: 1}, default=0)(m),
    "setup": lambda m, path: fl.setup(optax.adam(0.1), m, only=path),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_negative_index_counts_from_the_end_functions_included(use):
    model = network()
    assert_equal(use(model, "layers.-2.layers.-1"), use(model, "layers.1.layers.last"))


def test_it_works_in_a_glob_and_is_an_error_past_the_start():
    model = network()
    assert [x.shape for x in fl.params(model, "**.-1.weight")] == [(3, 2)]
    assert fl.replace(model, {"layers.-1": fl.relu})[2] is fl.relu
    for path in ("layers.-4", "layers.-1"):
        with pytest.raises(ValueError, match=f"'{path}' matches nothing"):
            fl.freeze(model, path)
    with pytest.raises(ValueError, match="are one place"):
        fl.replace(model, {"layers.-1": fl.relu, "layers.2": fl.tanh})
