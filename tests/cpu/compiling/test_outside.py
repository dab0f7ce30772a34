"""Compiled code gives what the same Python would give now."""

import types

import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.helpers import compilations
from tests.samples.tiny import ONE, one

config = types.SimpleNamespace(scale=1)


def program(source):
    scope = {"fl": fl, "np": np, "types": types}
    exec(source, scope)
    return scope


# How the loss is written, and what changes it from 9 to 3.
CHANGES = {
    "a global function": ("f = fl.mse", "f(m(x), 4 * x)", "f = fl.mae"),
    "a helper": ("def f(y): return 9 * y.sum()", "f(m(x))", "def f(y): return 3 * y.sum()"),
    "a helper's global": ("k = '9'\ndef f(y): return int(k) * y", "f(m(x)).sum()", "k = '3'"),
    "an attribute": ("c = types.SimpleNamespace(k='9')", "int(c.k) * m(x).sum()", "c.k = '3'"),
    "a key": ("c = {'a': {'f': fl.mse}}", "c['a']['f'](m(x), 4 * x)", "c['a']['f'] = fl.mae"),
    "an array's contents": ("w = np.array([9.0])", "(w[0] * m(x)).sum()", "w[0] = 3"),
}
HIDDEN = {
    "out of sight": ("c = {(1, i): 9 for i in range(99)}", "c[1, 5] * m(x).sum()", "c[1, 5] = 3")
}


@pytest.mark.parametrize("name", CHANGES | HIDDEN)
def test_a_change_outside_the_loss_is_followed(name):
    setup, formula, change = (CHANGES | HIDDEN)[name]
    scope = program(f"{setup}\ndef loss(m, x): return {formula}")
    stepped, fitted = (fl.Trainer(scope["loss"], one(), optax.sgd(0)) for _ in range(2))

    def values():
        history = fitted.fit([ONE], validation=[ONE])
        found = [fl.evaluate(scope["loss"], one(), [ONE]), *history["loss"], *history["val_loss"]]
        return {*found, *([float(stepped.step(ONE))] if name in CHANGES else [])}

    assert values() == {9}
    with compilations() as seen:
        assert values() == {9}
    assert not seen
    exec(change, scope)
    assert values() == {3}


def test_a_schedule_that_reads_a_setting_follows_it():
    setting = types.SimpleNamespace(rate=1.0)
    trainer = fl.Trainer(lambda m, x: m(x).sum(), one(), optax.sgd(lambda _: setting.rate))
    trainer.step(ONE)
    setting.rate = 10.0
    trainer.step(ONE)
    assert trainer.model.weight.item() == -10


def test_predict_follows_a_setting_that_a_layer_reads(monkeypatch):
    class Scaled(fl.Layer):
        def __call__(self, x):
            return config.scale * x

    model = Scaled()
    assert fl.predict(model, ONE) == 1
    monkeypatch.setattr(config, "scale", 3)
    assert fl.predict(Scaled(), ONE) == fl.predict(model, ONE) == 3


def test_an_outside_value_that_changes_is_followed_with_a_warning():
    target = fl.Dense(1, 1, init=fl.ones)

    def distance(m, x):
        return (m(x) * 0 + target(x)).sum()

    trainer, x = fl.Trainer(distance, target, optax.sgd(0.1)), np.ones(1)
    assert (trainer.step(x), fl.evaluate(distance, target, [x])) == (1, 1)
    target = fl.Dense(1, 1, init=[[5.0]])
    with pytest.warns(UserWarning, match="reads 'target' from outside"):
        assert trainer.step(x) == 5
    assert (trainer.step(x), fl.evaluate(distance, target, [x])) == (5, 5)
    target = fl.Dense(1, 1, init=[[7.0]])
    with pytest.warns(UserWarning, match="reads 'target' from outside"):
        assert trainer.fit([x], validation=[x]) == {"loss": [7], "val_loss": [7]}
