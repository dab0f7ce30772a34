import jax

import fluxlike as fl
from tests.helpers import KEY, assert_close, trained
from tests.samples.blocks import X, blocks


def test_activations_at_paths_follow_the_pass():
    model = fl.Chain(fl.Dropout(0.5), fl.Stack(*blocks()), fl.relu)
    found = fl.activations(model, X, at=["layers.1.layers", "layers.2"])
    assert list(found) == ["layers.1.layers", "layers.2"]
    assert_close((found["layers.1.layers"][0], found["layers.2"]), (model[1][0](X), model(X)))
    tap = fl.in_training(lambda m: fl.activations(m[1:], X, at=["layers.0"]))
    found, after = jax.jit(tap)(model, key=KEY)
    assert_close((found["layers.0"], after[1]), trained(model[1], X), 1e-4)
