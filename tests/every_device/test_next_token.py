"""Packed rows and `next_token_loss` on a device."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.derivatives import assert_near
from tests.helpers import assert_close
from tests.samples.language import DOCUMENTS, MASK, SCORED, SIZES, TOKENS, unpacked_loss, worn


def packed_loss(model, tokens=TOKENS, mask=MASK, scored=SCORED, documents=DOCUMENTS):
    return fl.models.next_token_loss(model, tokens, mask=mask, scored=scored, documents=documents)


@pytest.mark.parametrize("family", [fl.models.gpt2, fl.models.llama])
def test_a_packed_rows_loss_and_gradient_are_those_of_its_documents_alone(family, move):
    model = move(worn(family(**SIZES | {"depth": 1})))
    packed, alone = (jax.jit(jax.value_and_grad(f))(model) for f in (packed_loss, unpacked_loss))
    assert_close(packed, alone, 1e-4)


def test_a_half_precision_step_on_packed_rows_follows_float32(move):
    model = move(fl.models.llama(**SIZES | {"dim": 32, "depth": 1}, kv_heads=1))
    trainer = fl.Trainer(packed_loss, model, optax.sgd(1.0), compute_dtype=jnp.bfloat16)
    trainer.step(TOKENS, MASK, SCORED, DOCUMENTS)
    steps = jax.tree.map(np.subtract, *fl.read((fl.params(model), fl.params(trainer.model))))
    assert_near(steps, fl.params(jax.jit(jax.grad(packed_loss))(model)))
