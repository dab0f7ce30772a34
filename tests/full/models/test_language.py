"""Packed rows, the loss and generation, on small random configs of each language family."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import fluxlike as fl
from fluxlike.models import from_pretrained, next_token_loss
from tests.derivatives import errors
from tests.full.models.family_cases import DECODERS, draw, publish
from tests.full.models.outputs import ROWS
from tests.helpers import KEY, assert_close
from tests.samples.language import (
    DOCUMENTS,
    MASK,
    PROMPTS,
    SCORED,
    SIZES,
    TOKENS,
    unpacked,
    unpacked_loss,
    worn,
)

pytestmark = pytest.mark.usefixtures("quick_compiler")
every_config = pytest.mark.parametrize(
    ("kind", "seed"),
    [(kind, seed) for kind in DECODERS for seed in (3, 1)[: 1 + (kind == "qwen2")]],
)


@every_config
def test_a_packed_row_equals_its_documents_alone(kind, seed, tmp_path):
    module, model = publish(tmp_path, draw(kind, seed)), from_pretrained(tmp_path)
    rows = [torch.tensor(row[kept])[None] for row, kept in zip(*unpacked(TOKENS), strict=True)]
    expected = torch.cat([module(row).logits[0] for row in rows]).detach().numpy()
    assert_close(fl.predict(model, TOKENS, mask=MASK, documents=DOCUMENTS)[MASK], expected, 1e-4)
    unpadded = fl.predict(model, TOKENS[:1], documents=DOCUMENTS[:1])
    assert_close(unpadded[0], expected[: TOKENS.shape[1]], 1e-4)

    def packed_loss(model):
        return next_token_loss(model, TOKENS, mask=MASK, scored=SCORED, documents=DOCUMENTS)

    packed, alone = (jax.jit(jax.value_and_grad(f))(model) for f in (packed_loss, unpacked_loss))
    assert_close(packed, alone, 1e-4)


@pytest.mark.parametrize("axes", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_mesh_changes_neither_the_loss_nor_the_stream_of_a_quantised_model(axes):
    model = fl.quantize(worn(fl.models.llama(**SIZES, hidden=80)), bits=4, group=8)
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axes,) * 2)
    other = fl.lora(fl.shard(model, mesh, {"**.up.integers": jax.P("model")}))
    assert list(fl.stream(other, PROMPTS[0], 6)) == fl.generate(model, PROMPTS[:1], 6)[0]

    def loss(model, tokens, mask, documents):
        return next_token_loss(model, tokens, mask=mask, documents=documents)

    batch = TOKENS[:2], MASK[:2], DOCUMENTS[:2]
    step = fl.Trainer(loss, other, optax.sgd(0.1)).step(*batch)
    assert float(step) == pytest.approx(float(loss(model, *batch)), 1e-5)


@pytest.mark.parametrize(
    ("edit", "dtype"),
    [
        (fl.thaw, jnp.bfloat16),
        (fl.thaw, jnp.float16),
        (fl.lora, None),
        (lambda x: fl.lora(fl.quantize(x)), jnp.bfloat16),
    ],
)
def test_steps_on_the_loss_are_those_on_all_the_logits_with_any_head(edit, dtype):
    model = fl.models.llama(**SIZES | {"depth": 1})
    model = edit(fl.replace(model, {"output": fl.Dense(16, 19)}))

    def whole(model, tokens):
        return fl.logitcrossentropy(model(tokens[:, :-1]), tokens[:, 1:])

    def change(loss):
        trainer = fl.Trainer(loss, model, optax.sgd(1.0), compute_dtype=dtype)
        trainer.step(TOKENS)
        return fl.destructure(trainer.model)[0] - fl.destructure(model)[0]

    tolerance = {None: 1e-5, jnp.bfloat16: 2e-2, jnp.float16: 3e-3}[dtype]
    assert errors(change(next_token_loss), change(whole))[0] < tolerance


@every_config
def test_stream_and_generate_give_transformers_tokens_under_a_penalty(kind, seed, tmp_path):
    module = publish(tmp_path, draw(kind, seed) | {"eos_token_id": [5, 11], "pad_token_id": 22})
    model, options = from_pretrained(tmp_path), {"repetition_penalty": 1.7}
    rows, scores = fl.generate(model, ROWS, 7, logprobs=True, **options)
    for prompt, row, own in zip(ROWS, rows, scores, strict=True):
        prompt = torch.tensor(prompt)[None]
        # With its cache, Transformers gives a Llama a window that its forward pass does not have.
        whole = module.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=7,
            use_cache=False,
            **options,
        )
        assert row == whole[0, prompt.shape[1] :].tolist()
        assert list(fl.stream(model, prompt[0].tolist(), 7, **options)) == row
        logs = module(whole[:, :-1]).logits[0, -len(row) :].log_softmax(-1).detach().numpy()
        assert_close(np.array(own), logs[range(len(row)), row], 1e-4)


@pytest.mark.parametrize("kind", DECODERS)
def test_stream_draws_what_generate_does(kind, tmp_path):
    publish(tmp_path, draw(kind, 2))
    model = from_pretrained(tmp_path)
    options = {"temperature": 3, "top_p": 0.95, "stop": (), "logprobs": True, "key": KEY}
    (row,), (scores,) = fl.generate(model, ROWS[1:], 12, **options)
    streamed = list(fl.stream(model, ROWS[1], 12, **options))
    assert [token for token, _ in streamed] == row and len(set(row)) > 3
    assert [score for _, score in streamed] == pytest.approx(scores, abs=1e-5)
