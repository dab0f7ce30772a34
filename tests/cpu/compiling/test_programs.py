import gc
import weakref

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.samples.tiny import ONE, one


def test_randomness_on_the_host_warns():
    def mixup(m, x):
        return m(x * np.random.beta(1, 1)).sum()

    for run in (
        lambda: fl.Trainer(mixup, one(), optax.sgd(0.1)).step(ONE),
        lambda: fl.evaluate(mixup, one(), [ONE]),
        lambda: fl.predict(lambda x: mixup(jnp.abs, x), ONE),
    ):
        with pytest.warns(UserWarning, match=r"model\.rng\(\)"):
            run()


def test_predict_lets_go_of_a_dropped_model():
    def used():
        table = np.ones(1 << 19, np.float32)
        fl.predict(fl.Chain(one(), lambda x: (x[0] * table).sum()), ONE)
        return weakref.ref(table)

    table = used()
    gc.collect()
    assert table() is None


def test_a_fourth_compilation_names_what_changed():
    model = one()
    trainer = fl.Trainer(lambda m, x: m(x).sum(), model, optax.sgd(0))
    for run in (trainer.step, lambda x: fl.predict(model, x)):
        with pytest.warns(UserWarning, match=r"fourth time.*\[3,1\].*\[4,1\]") as caught:
            for rows in range(1, 6):
                run(np.ones((rows, 1)))
        assert len(caught) == 1
