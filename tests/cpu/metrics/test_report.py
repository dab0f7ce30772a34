import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fluxlike as fl
from fluxlike.passes.transforms import checkpointed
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

    whole, parts = (
        fl.train(loss, jnp.zeros(()), [(TARGETS, MASK)], optax.sgd(0.5), accumulate=n)
        for n in (1, 2)
    )
    assert_close(parts, whole)
    expected = jax.tree.map(float, loss(0.0, TARGETS, MASK))
    rows = fl.DataLoader((TARGETS, MASK), 1)
    history = fl.Trainer(loss, jnp.zeros(()), optax.sgd(0)).fit(rows, validation=rows)
    assert fl.evaluate(loss, jnp.zeros(()), rows) == expected
    assert history["loss"] == history["val_loss"] == [expected[0]]


def test_half_a_sum_in_two_parts_takes_the_whole_step():
    def loss(m, x):
        return 0.5 * fl.mse(m(x), 0 * x, agg=jnp.sum)

    x = np.arange(1.0, 5)[:, None]
    assert_close(fl.train(loss, one(), [x], optax.sgd(0.01), accumulate=2).weight, [[0.7]])


class Error(fl.Layer):
    def __call__(self, y, t, mask):
        return fl.mse(y, t, mask=mask)


WRAPPED = {
    "jit": jax.jit(Error().__call__),
    "Remat": fl.Remat(Error()),
    "vmap": lambda *xs: fl.vmap(Error())(*(jnp.stack([x, x]) for x in xs)).mean(),
    "scan": lambda *xs: fl.scan(lambda c, _: (c + Error()(*xs) / 2, None), 0.0, length=2)[0],
}


@pytest.mark.parametrize("name", WRAPPED)
def test_a_masked_mean_under_a_transform_counts_its_items(name):
    def loss(w, t, mask):
        return WRAPPED[name](w + 0 * t, t, mask) + 0.01 * (w + 1) ** 2

    rows = fl.DataLoader((TARGETS, MASK), 1)
    assert fl.evaluate(loss, jnp.zeros(()), rows) == pytest.approx(4.01)


def test_an_unmasked_mean_counts_its_items_beside_a_penalty():
    batches = [np.full((1, 1), 4.0), np.zeros((1, 3))]
    found = fl.evaluate(lambda w, t: fl.mse(w + 0 * t, t) + 0.01 * (w + 1), jnp.zeros(()), batches)
    assert found == pytest.approx(4.01)


# Terms of outputs and targets `(N, 3)`, a mask and the model. The first must be exact.
EXACT = {
    "mean": lambda y, t, mask, m: fl.mae(y, t),
    "masked": lambda y, t, mask, m: fl.mse(y, t, mask=mask),
    "sum": lambda y, t, mask, m: fl.huber_loss(y, t, mask=mask, agg=jnp.sum),
    "own masked": lambda y, t, mask, m: fl.masked_mean(jnp.cos(y - t), ~mask),
    "own mean": lambda y, t, mask, m: jnp.tanh(y * t).sum(-1).mean(),
    "picked": lambda y, t, mask, m: y[jnp.arange(len(y)), t.argmax(-1)].mean(),
    "against ones": lambda y, t, mask, m: fl.mse(y, np.ones(y.shape)),
    "penalty": lambda y, t, mask, m: jnp.sqrt((m.weight**2).sum()),
    "by row": lambda y, t, mask, m: fl.vmap(lambda *xs: Error()(*xs))(y, t, mask).mean(),
}
DOUBTFUL = {
    "own sum": lambda y, t, mask, m: (y * t).sum(),
    "divided by the mask": lambda y, t, mask, m: (y * mask).sum() / jnp.maximum(mask.sum(), 1),
    "divided by the length": lambda y, t, mask, m: fl.mse(y, t, agg=jnp.sum) / len(y),
    "root": lambda y, t, mask, m: jnp.sqrt(fl.mse(y, t)),
    "product": lambda y, t, mask, m: fl.mse(y, t) * fl.mae(y, t),
    "dice": lambda y, t, mask, m: fl.dice_coeff_loss(fl.sigmoid(y), 1.0 * mask),
    "centred": lambda y, t, mask, m: ((y - y.mean(0)[None]) ** 2).mean(),
    "neighbours": lambda y, t, mask, m: fl.mse(y, jnp.roll(t, 1, 0)),
    "pairs": lambda y, t, mask, m: (y @ y.T).mean(),
    "largest": lambda y, t, mask, m: y.max(),
    "first rows": lambda y, t, mask, m: fl.mse(y, t, mask=jnp.arange(len(y)) < 2),
    "by place": lambda y, t, mask, m: (y.sum(-1) * 0.5 ** np.arange(len(y))).mean(),
    "only if long": lambda y, t, mask, m: y.mean() + (fl.mse(y, t) if len(y) > 4 else 0),
    "times long": lambda y, t, mask, m: fl.mse(y, t) * (len(y) > 4),
    "first row": lambda y, t, mask, m: y[0].mean(),
}
TRANSFORMS = {
    "none": lambda f: f(),
    "jit": lambda f: jax.jit(f)(),
    "Remat": lambda f: checkpointed(f),
    "vmap": lambda f: fl.vmap(lambda scale: scale * f())(jnp.arange(2.0)).sum(),
    "scan": lambda f: fl.scan(lambda c, _: (c + f(), None), 0.0, length=2)[0],
}


def check_parts(terms, parts=2):
    """`accumulate` takes one batch's step, and may refuse only if a term is doubtful."""

    def loss(m, x, t, mask):
        def term(weight, name, transform):
            return weight * TRANSFORMS[transform](
                lambda: (EXACT | DOUBTFUL)[name](m(x), t, mask, m)
            )

        return sum(term(*each) for each in terms)

    model, batch = fl.Dense(2, 3), (randn(5, 2), randn(5, 3), randn(5, 3, seed=1) > 0)
    trainer = fl.Trainer(loss, model, optax.sgd(1.0), accumulate=parts)
    try:
        value = trainer.step(*batch)
    except ValueError as error:
        assert "accumulate cannot" in str(error)
        assert any(name in DOUBTFUL for _, name, _ in terms)
        return
    expected, grads = jax.jit(jax.value_and_grad(loss))(model, *batch)
    assert_close((value, trainer.model), (expected, jax.tree.map(jnp.subtract, model, grads)), 1e-4)


@pytest.mark.parametrize("name", [*DOUBTFUL, "picked", "against ones"])
def test_accumulate_is_exact_or_refuses(name):
    check_parts([(1.0, name, "none")])


@settings(max_examples=12)
@given(
    st.lists(
        st.tuples(
            st.sampled_from([0.5, -2.0]),
            st.sampled_from([*EXACT, *EXACT, *EXACT, *DOUBTFUL]),
            st.sampled_from(list(TRANSFORMS)),
        ),
        min_size=2,
        max_size=3,
    ),
    st.integers(2, 3),
)
def test_accumulate_gives_one_batchs_step_for_any_linear_combination(terms, parts):
    check_parts(terms, parts)


def test_a_counter_in_a_buffer_or_in_the_carry_moves_once_a_step_in_parts():
    class Counting(fl.Layer):
        buffers = ("calls",)

        def __init__(self):
            self.weight, self.calls = jnp.ones(()), jnp.ones(())

        def __call__(self, x):
            y = self.calls * self.weight * x
            self.update(calls=self.calls + 1)
            return y

    def new(following):
        def loss(m, c, x):
            return c * m(x).mean(), following(c, x)

        return fl.Trainer(loss, Counting(), optax.sgd(0), carry=1.0, accumulate=3)

    trainer = new(lambda c, x: c + 1)
    assert_close([trainer.step(np.ones(6)) for _ in range(2)], [1, 4])
    with pytest.raises(ValueError, match="one number for all the rows"):
        new(lambda c, x: x.mean()).step(np.ones(6))


def test_a_penalty_on_the_gradient_of_a_class_loss_is_measured():
    def loss(m, x, y):
        value, slope = jax.value_and_grad(lambda x: fl.logitcrossentropy(m(x), y))(x)
        return value + (slope**2).mean()

    model, batch = fl.Dense(2, 3), (randn(4, 2), np.arange(4) % 3)
    assert_close(fl.Trainer(loss, model, optax.sgd(0)).step(*batch), loss(model, *batch))


def test_masked_mean_leaves_out_what_is_masked_in_value_and_gradient():
    values = jnp.where(MASK, TARGETS, jnp.nan)
    value, (grads,) = fl.withgradient(lambda x: fl.masked_mean(x, MASK), values)
    assert_close((value, grads), (1, MASK / 4))
    assert fl.masked_mean(values, np.zeros(2, bool)) == 0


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


def test_a_root_is_averaged_over_batches_and_a_collected_function_follows_its_setting():
    assert fl.evaluate(lambda m, x: jnp.sqrt(fl.mse(m(x), -x)), one(), [ONE, 2 * ONE]) == 3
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
