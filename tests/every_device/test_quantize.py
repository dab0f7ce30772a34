"""Weights of 8 and 4 bits on a device."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from fluxlike.models import rounding
from tests.derivatives import assert_near
from tests.helpers import assert_close, assert_equal, assert_on, randn
from tests.samples.language import PROMPTS, SIZES, TOKENS, worn

every_width = pytest.mark.parametrize("bits", [8, 4])


@every_width
def test_a_layer_computes_with_its_rounded_weight_in_value_and_gradient(bits, move):
    dense, x = move((worn(fl.Dense(64, 131, fl.tanh)), randn(2, 3, 64) / 8))
    layer = fl.quantize(dense, bits=bits)
    assert_on(layer, move)
    assert layer.integers.nbytes == 64 * 131 * bits // 8

    @jax.jit
    def results(layer, x):
        return jax.value_and_grad(lambda x: jnp.sin(layer(x)).astype(np.float32).sum())(x)

    expected = results(layer.dense(), x)
    assert_close(results(layer, x), expected, 1e-4)
    assert_near(results(*fl.bf16((layer, x)))[1], expected[1])
    traced = jax.jit(rounding.rounded, static_argnums=(1, 2))(dense.weight, bits, 32)
    assert_close(abs(traced[1]), abs(layer.scale), 1e-2)


def test_a_quantised_model_generates_as_its_wide_twin_and_learns_through_lora(move):
    model = fl.quantize(move(worn(fl.models.llama(**SIZES | {"depth": 1}, hidden=80))), "**.mlp")
    model = fl.quantize(model, bits=4, group=8)
    assert fl.generate(model, PROMPTS[:1], 9) == fl.generate(
        fl.merge_lora(fl.lora(model)), PROMPTS[:1], 9
    )
    loss, adam = fl.models.next_token_loss, optax.adam(0.03)
    trainer = fl.Trainer(loss, fl.lora(model), adam, compute_dtype=jnp.bfloat16)
    losses = trainer.fit([TOKENS], 20, progress=False)["loss"]
    assert losses[-1] < losses[0] / 2
    assert_equal(trainer.model.blocks[0].attention.q_proj.layer, model.blocks[0].attention.q_proj)
