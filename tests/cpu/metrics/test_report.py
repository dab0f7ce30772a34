import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.helpers import assert_close, randn
from tests.samples.tiny import ONE, one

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


def test_means_weigh_batches_by_size_and_pairs_are_summed_first():
    def measured(m, x, y):
        return m(x).sum() * 0 + y.mean(), {"positive": ((x[:, 0] * y).sum(), y.sum())}

    data = fl.DataLoader((np.arange(5.0)[:, None], np.array([1.0, 0, 0, 1, 1])), 4)
    history = fl.Trainer(measured, fl.Dense(1, 1), optax.sgd(0.1)).fit(data, 2, validation=data)
    assert list(history) == ["loss", "positive", "val_loss", "val_positive"]
    assert_close(np.array(list(history.values())), np.array([[0.6] * 2, [7 / 3] * 2] * 2))


def test_a_short_last_batch_counts_for_its_size_in_accuracy():
    data = fl.DataLoader((np.eye(2)[[0, 0, 0, 0, 1]], np.zeros(5, int)), 4)
    assert fl.evaluate(lambda m, x, y: {"accuracy": fl.accuracy(m(x), y)}, fl.Chain(), data) == {
        "accuracy": 0.8
    }


def test_a_batchs_size_is_not_taken_from_an_odd_array_beside_the_rows():
    batches = [{"classes": np.ones(3), "x": np.full((n, 1), n)} for n in (6, 2)]
    assert fl.evaluate(lambda m, batch: batch["x"].mean(), fl.Chain(), batches) == 5
