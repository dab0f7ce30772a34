import traceback

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.helpers import assert_equal, randn
from tests.samples.blocks import POINTS
from tests.samples.classifier import X, Y, make


def test_a_loss_that_turns_nan():
    model = fl.Chain(fl.Dense(2, 2, init=fl.ones), jax.numpy.log, fl.Dense(2, 1))
    trainer = fl.Trainer(lambda m, x: m(x).mean(), model, optax.sgd(1e-3))
    trainer.step(abs(POINTS))
    good = trainer.model
    with pytest.raises(
        fl.TrainingError, match=r"step 2: layers\.1: jnp\.log is the first layer"
    ) as caught:
        trainer.fit([-abs(POINTS), abs(POINTS)])
    assert_equal(trainer.model, good)
    assert [frame.filename for frame in traceback.extract_tb(caught.tb)] == [__file__]


@pytest.mark.parametrize(
    ("loss", "fix"),
    [(lambda m, x: m[0](x).detach(), "stop_gradient"), (lambda m, x: m.rng(), "ask a layer")],
)
def test_a_missing_method_in_a_loss_names_what_to_use(loss, fix):
    with pytest.raises(AttributeError, match=fix):
        fl.train(loss, (fl.Dense(2, 2),), [randn(3, 2)], optax.sgd(0.1))


@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (
            lambda m, x: jnp.sqrt(jnp.square(m(x) * 0).sum()),
            "the loss is 0, but the gradient of weight, bias",
        ),
        (lambda m, x: jnp.log(-jnp.square(m(x)).sum()), "the loss itself is nan"),
    ],
)
def test_the_replay_tells_a_bad_gradient_from_a_bad_loss(f, cause):
    with pytest.raises(fl.TrainingError, match=cause):
        fl.train(f, fl.Dense(4, 1), [X], optax.sgd(0.1))


def test_the_replay_finds_a_bad_label_in_an_accumulated_part():
    with pytest.raises(fl.TrainingError, match=r"class 7 .* item 30 of the data"):
        make(accumulate=2).fit(fl.DataLoader((X, np.where(np.arange(46) == 30, 7, Y)), 16))


def test_a_bad_index_is_found_even_behind_an_argmax():
    model, tokens = fl.Chain(fl.Embedding(3, 2), lambda x: x.argmax(-1)), np.uint16([1, 7])
    for attempt in (
        lambda: fl.predict(model, tokens),
        lambda: fl.evaluate(lambda m, x: m(x).mean(), model, [tokens]),
        lambda: fl.train(
            lambda m, x: m(x).mean() + m[0].weight.sum(), model, [tokens], optax.sgd(0.1)
        ),
    ):
        with pytest.raises(ValueError, match="index 7"):
            attempt()


def test_a_loss_that_cannot_be_called_or_compiled_is_explained():
    with pytest.raises(TypeError, match=r"loss\(model, \*batch\), here with a batch of 1 part"):
        make().step((X, Y))
    with pytest.raises(TypeError) as caught:
        fl.train(lambda m, x: m(x).sum().item(), fl.Dense(4, 1), [X], optax.sgd(0.1))
    assert any("The loss is compiled" in note for note in caught.value.__notes__)
