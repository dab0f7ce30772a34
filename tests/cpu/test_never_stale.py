"""Compiled code gives what the same Python would give now, however the data is split."""

import gc
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.helpers import KEY, assert_close, compilations, randn

ONE = np.ones((1, 1), np.float32)
config = types.SimpleNamespace(scale=1)


def one():
    return fl.Dense(1, 1, init=fl.ones, bias=False)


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


MASK = np.array([[1, 0, 0], [1, 1, 1]], bool)
TARGETS = np.array([[4, 9, 9], [0, 0, 0]], np.float32)
LOSSES = {
    "mean": lambda y, t, mask: fl.mse(y, t, mask=mask),
    "two means": lambda y, t, mask: 0.5 * fl.mse(y, t, mask=mask) + fl.mae(y + 1, t, mask=mask),
    "sum": lambda y, t, mask: fl.mse(y, t, mask=mask, agg=jnp.sum),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_masked_loss_does_not_depend_on_the_split(name):
    def loss(w, t, mask):
        y = jnp.broadcast_to(w, t.shape)
        return LOSSES[name](y, t, mask) + w**2, {"error": 100 * fl.mae(y, t, mask=mask)}

    if name == "sum":
        loss = lambda w, t, mask: LOSSES[name](jnp.broadcast_to(w, t.shape), t, mask)  # noqa: E731
    whole, parts = (
        fl.train(loss, jnp.zeros(()), [(TARGETS, MASK)], optax.sgd(0.5), accumulate=n)
        for n in (1, 2)
    )
    assert_close(parts, whole)
    if name == "sum":
        with pytest.warns(UserWarning, match="how the data is split"):
            fl.evaluate(loss, whole, fl.DataLoader((TARGETS, MASK), 1))
        return
    expected = jax.tree.map(float, loss(0.0, TARGETS, MASK))
    rows = fl.DataLoader((TARGETS, MASK), 1)
    history = fl.Trainer(loss, jnp.zeros(()), optax.sgd(0)).fit(rows, validation=rows)
    assert fl.evaluate(loss, jnp.zeros(()), rows) == expected
    assert history["loss"] == history["val_loss"] == [expected[0]]


def test_a_loss_that_no_count_weighs_exactly_warns_only_when_split():
    def loss(w, t, mask):
        return fl.mse(w + 0 * t, t, mask=mask) + (w * t).mean()

    fl.evaluate(loss, jnp.zeros(()), (TARGETS, MASK))
    with pytest.warns(UserWarning, match="how the data is split"):
        fl.train(loss, jnp.zeros(()), [(TARGETS, MASK)], optax.sgd(0.5), accumulate=2)


def test_a_teacher_in_the_batch_has_no_rows():
    def loss(m, teacher, x):
        return (m(x) * 0 + x).mean()

    teacher = fl.Chain(fl.Dense(1, 4), fl.Dense(4, 4))
    batches = [(teacher, np.zeros((9, 1))), (teacher, np.full((1, 1), 100.0))]
    assert fl.evaluate(loss, one(), batches) == 10
    assert fl.Trainer(loss, one(), optax.sgd(0), accumulate=2).fit(batches)["loss"] == [10]


def test_a_loader_weighs_batches_by_its_items():
    graphs = [np.zeros(1), np.zeros(2), np.ones(9)]
    data = fl.DataLoader(graphs, 2, transform=lambda items, _: np.concatenate(items))
    assert fl.evaluate(lambda m, nodes: nodes.mean(), one(), data) == pytest.approx(1 / 3)


def test_a_matrix_as_a_metric_warns():
    with pytest.warns(UserWarning, match="Collect"):
        fl.evaluate(lambda m, x: {"confusion": jnp.eye(4)}, one(), [randn(8, 1)])


def test_gpt2_takes_padding_on_the_left():
    model = fl.models.gpt2(vocab=8, context=4, dim=4, depth=1, heads=2)
    padded = fl.predict(model, [[0, 0, 3, 5]], mask=np.array([[False, False, True, True]]), key=KEY)
    assert_close(padded[:, 2:], fl.predict(model, [[3, 5]]))


def test_a_fourth_compilation_names_what_changed():
    model = one()
    trainer = fl.Trainer(lambda m, x: m(x).sum(), model, optax.sgd(0))
    for run in (trainer.step, lambda x: fl.predict(model, x)):
        with pytest.warns(UserWarning, match=r"fourth time.*\[3,1\].*\[4,1\]") as caught:
            for rows in range(1, 6):
                run(np.ones((rows, 1)))
        assert len(caught) == 1


def test_a_root_of_a_mean_warns_when_split_and_a_collected_function_follows_its_setting():
    with pytest.warns(UserWarning, match="a root"):
        fl.evaluate(lambda m, x: jnp.sqrt(fl.mse(m(x), -x)), one(), [ONE, 2 * ONE])
    setting = {"k": 1}

    def loss(m, x):
        return m(x).sum(), {"c": fl.Collect(lambda _, k=setting["k"]: k, x)}

    trainer = fl.Trainer(loss, one(), optax.sgd(0))
    trainer.fit([ONE])
    setting["k"] = 2
    trainer.fit([ONE])
    assert trainer.history["c"] == [1, 2]
