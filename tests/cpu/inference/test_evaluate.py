import jax.numpy as jnp
import numpy as np

import fluxlike as fl
from tests.helpers import compilations
from tests.samples.classifier import X, Y, loss, network


def test_evaluate_and_predict_compile_once_a_shape():
    model, data = network(), fl.DataLoader((X, Y), 23)
    fl.evaluate(loss, model, data), fl.predict(model, X)
    other = fl.fmap(jnp.square, model)
    with compilations() as seen:
        fl.evaluate(loss, other, data), fl.predict(other, X.astype(np.float64))
    assert seen == []
