"""The families, `generate` and LoRA on a device."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.helpers import KEY, assert_close, assert_equal, assert_on, randn
from tests.samples.language import PROMPTS, SIZES, worn

every_decoder = pytest.mark.parametrize("family", [fl.models.gpt2, fl.models.llama])


def greedy(model, prompt, count):
    """By a whole forward pass for each token."""
    row = list(prompt)
    for _ in range(count):
        logits = fl.read(fl.predict(model, fl.batchseq([row], lengths=[24])[0]))
        row.append(int(logits[0, len(row) - 1].argmax()))
    return row[len(prompt) :]


@every_decoder
def test_cached_decoding_equals_the_whole_pass_wherever_the_padding_is(family, move):
    model, tokens = move(worn(family(**SIZES))), np.array([PROMPTS[0][:6], PROMPTS[0][3:]])
    mask = np.array([[0, 0, 1, 1, 1, 1], [1, 0, 1, 1, 0, 1]], bool)

    @jax.jit
    def in_two_parts(model):
        first, caches = model.decode(tokens[:, :5], model.cache(2, 6), mask=mask)
        return jnp.hstack([first, model.decode(tokens[:, 5:], caches, mask=mask)[0]])

    alone = fl.read(fl.predict(model, tokens[mask].reshape(2, 4))).reshape(8, -1)
    assert_close(fl.read(in_two_parts(model))[mask], alone, 1e-4)
    assert_close(fl.read(fl.predict(model, tokens, mask=mask))[mask], alone, 1e-4)


@every_decoder
def test_a_row_of_generate_is_the_same_alone_or_in_a_batch(family, move):
    model = move(worn(family(**SIZES)))
    expected = [greedy(model, prompt, 11) for prompt in PROMPTS]
    assert len({token for row in expected for token in row}) > 3
    assert fl.generate(model, PROMPTS, 11) == expected
    assert [fl.generate(model, [prompt], 11)[0] for prompt in PROMPTS] == expected
    stop = expected[0][4]
    cut = [row[: row.index(stop) + 1] if stop in row else row for row in expected]
    assert fl.generate(model, PROMPTS, 11, stop=stop) == cut


def test_stream_gives_generates_tokens_and_scores_over_several_runs(move):
    model = move(worn(fl.models.llama(**SIZES | {"depth": 1})))
    options = {"temperature": 2, "repetition_penalty": 1.3, "logprobs": True, "key": KEY}
    (row,), (scores,) = fl.generate(model, PROMPTS[:1], 40, **options)
    tokens, streamed = zip(*fl.stream(model, PROMPTS[0], 40, **options), strict=True)
    assert list(tokens) == row
    assert_close(np.array(streamed), scores, 1e-4)


def test_half_precision_decoding_follows_float32(move):
    model = move(fl.models.llama(**SIZES | {"dim": 32}, kv_heads=1))
    tokens, mask = fl.batchseq(PROMPTS, side="left")

    @jax.jit
    def prefill(model):
        return model.decode(tokens, model.cache(3, 16), mask=mask, last=True)[0]

    assert_close(prefill(fl.bf16(model)), prefill(model), 0.01)
    rows = fl.generate(fl.bf16(model), PROMPTS, 5, temperature=1, top_k=5, top_p=0.9, key=KEY)
    assert [len(row) for row in rows] == [5, 5, 5]


@pytest.mark.parametrize("name", ["bert", "vit"])
def test_a_saved_classifier_learns_through_lora_in_half_precision(name, move, tmp_path):
    sizes = {"size": 8, "patch": 4} if name == "vit" else {"vocab": 19, "dropout": 0.0}
    body = move(getattr(fl.models, name)(dim=16, depth=1, heads=2, **sizes))
    fl.models.save_pretrained(tmp_path, body)
    model = move(fl.models.from_pretrained(tmp_path, classes=3))
    assert_equal(model.blocks, body.blocks)
    inputs = (randn(3, 8, 8, 3), None) if name == "vit" else fl.batchseq(PROMPTS)

    def loss(model, x, mask):
        return fl.logitcrossentropy(model(x) if mask is None else model(x, mask=mask), np.arange(3))

    trainer = fl.Trainer(loss, fl.lora(model), optax.adam(0.01), compute_dtype=jnp.bfloat16)
    assert trainer.fit([inputs] * 20, 3, progress=False)["loss"][-1] < 0.2
    merged = fl.merge_lora(trainer.model)
    assert_on(merged, move)
    assert_equal(merged.norm, model.norm)
    assert fl.evaluate(loss, merged, [inputs]) < 0.2
