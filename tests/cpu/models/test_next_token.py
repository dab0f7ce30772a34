"""`next_token_loss` as a mean, with other heads and in little memory; mistakes in packed rows."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from fluxlike.models import next_token_loss
from tests.helpers import assert_close
from tests.samples.language import DOCUMENTS, MASK, SCORED, SIZES, TOKENS, unpacked_loss, worn

BATCH = TOKENS, MASK, SCORED, DOCUMENTS


def packed_loss(model, tokens, mask, scored, documents):
    return next_token_loss(model, tokens, mask=mask, scored=scored, documents=documents)


@pytest.fixture(scope="module")
def model():
    fl.seed(0)
    return worn(fl.models.gpt2(**SIZES | {"depth": 1, "context": 8}))


def test_accumulate_the_history_and_evaluate_weigh_each_token_alike(model):
    value, gradient = jax.jit(jax.value_and_grad(unpacked_loss))(model)
    trainer = fl.Trainer(packed_loss, model, optax.sgd(1.0), accumulate=3)
    assert trainer.fit([BATCH], progress=False)["loss"][0] == pytest.approx(float(value), 1e-5)
    assert_close(trainer.model, jax.tree.map(np.subtract, model, gradient), 1e-4)
    assert_close(fl.evaluate(packed_loss, model, fl.DataLoader(BATCH, 1)), value)


def test_a_row_may_have_one_token_more_than_the_context(model):
    expected = fl.logitcrossentropy(model(TOKENS[:, :-1]), TOKENS[:, 1:])
    assert_close(next_token_loss(model, TOKENS), expected)
    assert next_token_loss(model, TOKENS, scored=np.zeros_like(SCORED)) == 0


def test_a_frozen_head_gets_no_gradient_computed(model):
    def widest_products(model):
        program = jax.jit(lambda m: fl.gradient(lambda m: next_token_loss(m, TOKENS), m))
        return len(re.findall(r"dot_general.*[<x]128x", program.lower(model).as_text()))

    assert widest_products(model) == 3  # the table is padded to 128 rows
    assert widest_products(fl.lora(model)) == 2


def test_memory_grows_with_neither_the_logits_nor_the_square_of_a_packed_row():
    def scratch(vocab, length):
        model = fl.models.llama(vocab=vocab, dim=8, depth=1, heads=2)
        rows = jax.ShapeDtypeStruct((1, length), np.int32)
        gradient = jax.grad(lambda m, x, ids: next_token_loss(m, x, mask=x > 0, documents=ids))
        program = jax.jit(gradient).lower(model, rows, rows).compile()
        return program.memory_analysis().temp_size_in_bytes

    # The logits would take 64 GiB, and one mask of booleans 16.
    assert scratch(1 << 17, 1 << 17) < 6 << 30


class Blind(fl.Layer):
    def __call__(self, x, *, mask=None):
        return x


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"documents": [[3, 4, 2]] * 3}, r"an id for each token, in shape \(3, 9\)"),
        ({"documents": DOCUMENTS / 1}, "integer ids"),
        ({"documents": DOCUMENTS}, "row 1 of documents, an id comes back"),
        ({"scored": SCORED[:, 1:]}, "scored must have the tokens' shape"),
        ({"tokens": TOKENS[:, :1]}, "needs two tokens"),
        ({"tokens": np.c_[TOKENS[:, 1:], [1, -100, 1]]}, r"next token -100 at position \(1, 7\)"),
        ({"tokens": [[1] * 11], "documents": [[0] * 11]}, "longer than the context of 8"),
    ],
)
def test_a_mistake_is_named(model, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        next_token_loss(model, **{"tokens": TOKENS} | options)


def test_a_model_that_would_be_misread_is_refused(model):
    with pytest.raises(TypeError, match="got a Chain"):
        next_token_loss(fl.Chain(model, jnp.tanh), TOKENS)
    dropping = fl.replace(model, {"output": fl.Chain(fl.Dropout(0.5), fl.Dense(16, 19))})
    with pytest.raises(TypeError, match="output layer in a loop"):
        fl.Trainer(next_token_loss, dropping, optax.sgd(1.0)).step(TOKENS)
    with pytest.raises(TypeError, match="block 1 takes mask= but not documents="):
        packed_loss(fl.replace(model, {"blocks": fl.Chain(*model.blocks, Blind())}), *BATCH)
