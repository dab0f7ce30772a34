"""Compiled code gives what the same Python would give now."""

import contextlib
import types

import numpy as np
import optax
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

import fluxlike as fl
from fluxlike.compiling.budget import TraceBudget
from tests.helpers import assert_close, compilations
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
    "an array's contents": ("w = np.full(1025, 9.0)", "(w[-1] * m(x)).sum()", "w[-1] = 3"),
    "an item of a list": ("c = [9] * 20", "c[17] * m(x).sum()", "c[17] = 3"),
    "a class's value": ("class C: k = 9\nc = C()", "c.k * m(x).sum()", "c.k = 3"),
    "a slot": ("class C: __slots__ = ['k']\nc = C()\nc.k = 9", "c.k * m(x).sum()", "c.k = 3"),
    "a partial's keyword": (
        "import functools\nc = {'k': 9}\nf = functools.partial(lambda d: d['k'], d=c)",
        "f() * m(x).sum()",
        "c['k'] = 3",
    ),
    "a function's code": ("f = lambda: 9", "f() * m(x).sum()", "f.__code__ = (lambda: 3).__code__"),
    "a layer's method": (
        "class A(fl.Layer):\n    def __call__(self): return 9\na = A()",
        "a() * m(x).sum()",
        "A.__call__ = lambda self: 3",
    ),
}
HIDDEN = {
    "out of sight": ("c = {(1, i): 9 for i in range(999)}", "c[1, 5] * m(x).sum()", "c[1, 5] = 3")
}


@pytest.mark.parametrize("name", CHANGES | HIDDEN)
def test_a_change_outside_the_loss_is_followed(name, monkeypatch):
    monkeypatch.setattr(TraceBudget, "can_afford", lambda _: False)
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


def test_an_outside_value_that_changes_is_followed_with_no_compilation():
    target = fl.Dense(1, 1, init=fl.ones)

    def distance(m, x):
        return (m(x) * 0 + target(x)).sum()

    trainer, x = fl.Trainer(distance, target, optax.sgd(0.1)), np.ones(1)
    assert (trainer.step(x), fl.evaluate(distance, target, [x])) == (1, 1)
    trainer.fit([x], validation=[x])
    target, later = fl.Dense(1, 1, init=[[5.0]]), fl.Dense(1, 1, init=[[7.0]])
    with compilations() as seen:
        values = trainer.step(x), fl.evaluate(distance, target, [x])
        target = later
        history = trainer.fit([x], validation=[x])
    assert (values, history, seen) == ((5, 5), {"loss": [7], "val_loss": [7]}, [])


@pytest.mark.parametrize("finder", ["sync", "has_paused", "can_afford"])
def test_steps_that_may_have_run_on_old_code_are_an_error_that_says_since_when(finder, monkeypatch):
    setup, formula, change = HIDDEN["out of sight"]
    scope = program(f"{setup}\ndef loss(m, x): return {formula}")
    trainer = fl.Trainer(scope["loss"], one(), optax.sgd(0))
    monkeypatch.setattr(TraceBudget, "can_afford", lambda _: True)
    trainer.step(ONE), trainer.step(ONE)
    monkeypatch.setattr(TraceBudget, "has_paused", lambda _: False)
    monkeypatch.setattr(
        TraceBudget, "can_afford", lambda x: x is trainer._engine.step_cache._sync_budget
    )
    exec(change, scope)
    trainer.step(ONE), trainer.step(ONE)
    with pytest.raises(fl.TrainingError, match="steps from 3 on"):
        if finder != "sync":
            monkeypatch.setattr(TraceBudget, finder, lambda _: True)
            trainer.step(ONE)
        trainer.sync()
    assert trainer.step(ONE) == 3


def test_update_follows_a_schedule_or_says_that_it_may_not_have(monkeypatch):
    monkeypatch.setattr(TraceBudget, "can_afford", lambda _: False)
    monkeypatch.setattr(TraceBudget, "has_paused", lambda _: False)
    seen, hidden, w = [1.0], [1.0] * 999, np.ones(1)
    opt = fl.setup(optax.sgd(lambda _: seen[0] * hidden[0]), w)
    for seen[0] in (1.0, 1.0, 2.0, 2.0):
        assert fl.update(opt, w, w)[1] == 1 - seen[0]
    hidden[0] = 2.0
    monkeypatch.setattr(TraceBudget, "can_afford", lambda _: True)
    with pytest.raises(fl.TrainingError, match="may have run as it was before"):
        fl.update(opt, w, w)
    assert fl.update(opt, w, w)[1] == -3


def test_counters_beside_a_loss_or_in_it_start_no_trace(monkeypatch):
    class Job:
        def __init__(self):
            self.calls, self.done, self.config = 0, 0, {"weight": 1, "step": 0}

        def loss(self, m, x):
            self.calls += 1
            return self.config["weight"] * m(x).sum()

        def advance(self, trainer):
            self.done, self.config["step"] = self.done + 1, self.done
            trainer.step(ONE)

    monkeypatch.setattr(TraceBudget, "can_afford", lambda _: False)
    monkeypatch.setattr(TraceBudget, "has_paused", lambda _: False)
    job = Job()
    trainer = fl.Trainer(job.loss, one(), optax.sgd(0))
    for _ in range(9):
        job.advance(trainer)
    assert job.calls <= 2


def test_a_predictor_gives_one_answer_or_raises(monkeypatch):
    predictor = fl.Predictor(lambda x: config.scale * x)
    assert predictor(ONE) == predictor(np.ones((2, 1)))[0] == 1
    monkeypatch.setattr(config, "scale", 3)
    assert predictor(ONE) == 1
    with pytest.raises(ValueError, match="Make a new Predictor"):
        predictor(np.ones((3, 1)))


SOURCE = """
k, table, items, hidden = 1.0, np.ones(20_000), [1] * 300, {(0, i): 1.0 for i in range(300)}
def helper(y): return y
class Own(fl.Layer):
    def __init__(self): self.inner = fl.Dense(1, 1, init=fl.ones)
    def __call__(self, x): return helper(self.inner(x)) * k * items[299] + hidden[0, 7]
def loss(m, x): return (m(x)[0] * table).mean()
"""
EDITS = [
    "k = {}.0",
    "table[5] = {} * 20_000",
    "items[299] = {}",
    "hidden[0, 7] = {}.0",
    "def helper(y): return y + {}",
    "helper.__code__ = (lambda y: y * {}).__code__",
    "Own.__call__ = lambda self, x: self.inner(x) * k + {}",
]


class Editing(RuleBasedStateMachine):
    """After any edits, each entry point gives what plain Python gives, or raises."""

    def __init__(self):
        super().__init__()
        self.scope = program(SOURCE)
        self.model, self.loss = self.scope["Own"](), self.scope["loss"]
        self.trainer = fl.Trainer(self.loss, self.model, optax.sgd(0))

    @rule(edit=st.sampled_from(EDITS), value=st.integers(2, 3))
    def change(self, edit, value):
        exec(edit.format(value), self.scope)

    @rule()
    def predict_evaluate_and_scan(self):
        assert_close(fl.predict(self.model, ONE), self.model(ONE))
        assert_close(fl.evaluate(self.loss, self.model, [ONE]), self.loss(self.model, ONE))
        assert_close(fl.scan(self.advance, None, ONE[None])[1][0], self.model(ONE))

    def advance(self, carry, x):
        return carry, self.model(x)

    @rule()
    def fit(self):
        history = self.trainer.fit([ONE], validation=[ONE])
        assert_close(np.ravel(list(history.values())), [float(self.loss(self.model, ONE))] * 2)

    @rule(count=st.integers(1, 3))
    def steps(self, count):
        with contextlib.suppress(fl.TrainingError):
            values = [self.trainer.step(ONE) for _ in range(count)]
            self.trainer.sync()
            assert_close(values, [self.loss(self.model, ONE)] * count)


@pytest.mark.filterwarnings("ignore:the step is compiled a fourth time")
def test_any_edits_between_calls_are_followed_or_refused():
    run_state_machine_as_test(Editing, settings=settings(max_examples=6, stateful_step_count=14))
