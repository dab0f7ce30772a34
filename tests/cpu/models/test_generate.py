"""Sampling, compilation, other models and mistakes in `generate`."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlike as fl
from fluxlike.runtime import tuning
from tests.helpers import KEY, assert_close, compilations
from tests.samples.language import PROMPTS, SIZES, worn


class Dice(fl.Layer):
    """The same logits, whatever came before."""

    def __init__(self, shares):
        self.logits = jnp.log(jnp.array(shares))

    def cache(self, batch, length):
        return ()

    def decode(self, tokens, cache):
        return jnp.broadcast_to(self.logits, (*tokens.shape, len(self.logits))), cache


class Recurrent(fl.Layer):
    def __init__(self):
        self.tokens, self.output = fl.Embedding(19, 8), fl.Dense(8, 19)
        self.lstm = fl.LSTM(8, 8, return_state=True)

    def cache(self, batch, length):
        return fl.initialstates(self.lstm, batch)

    def decode(self, tokens, state):
        y, state = self.lstm(self.tokens(tokens), state)
        return self.output(y), state


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1, "top_k": 2}, [0, 4, 0, 3]),
        ({"temperature": 1, "top_k": 99, "top_p": 0.75}, [0, 4, 2, 3]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),  # 7/9 of what is left
        ({"temperature": 0.5, "top_p": 0.5}, [0, 1, 0, 0]),  # 16/30 after the temperature
        ({"temperature": 9, "top_p": 0}, [0, 1, 0, 0]),
    ],
)
def test_sampling_is_temperature_then_top_k_then_top_p(options, weights):
    rows = fl.generate(Dice([0.1, 0.4, 0.2, 0.3]), [[0]] * 80, 100, key=KEY, **options)
    counts = collections.Counter(token for row in rows for token in row)
    assert set(counts) == set(np.flatnonzero(weights))
    shares = [counts[token] / 8000 for token in range(4)]
    assert shares == pytest.approx(np.divide(weights, sum(weights)), abs=0.02)


@pytest.mark.parametrize(
    ("shares", "top_p", "count"),
    [
        ([0.5, 0.25, 0.125, 0.125], 0.75, 2),
        ([0.5, 0.25, 0.125, 0.125], 0.5, 1),
        ([0.5, 0.25, 0.125, 0.125], 0.7501, 3),
        ([0.4, 0.3, 0.2, 0.1], 0.7, 2),
        ([0.4, 0.3, 0.2, 0.1], 0.9, 3),
    ],
)
def test_top_p_keeps_no_token_after_those_that_reach_it(shares, top_p, count):
    (row,) = fl.generate(Dice(shares), [[0]], 200, temperature=1, top_p=top_p, key=KEY)
    assert set(row) == set(range(count))


def test_a_key_or_the_seed_decides_the_draws():
    def draw(**key):
        return fl.generate(dice, [[0], [0]], 20, temperature=1, **key)

    dice = Dice([0.25] * 4)
    assert draw(key=KEY) == draw(key=KEY) != draw(key=KEY + 1)
    fl.seed(1)
    first, second = draw(), draw()
    fl.seed(1)
    assert draw() == first != second and first[0] != first[1]


def test_any_model_with_cache_and_decode_generates_and_never_sees_padding():
    model, expected = worn(Recurrent()), []
    step = jax.jit(lambda token, state: model.decode(jnp.full((1, 1), token), state))
    for prompt in PROMPTS:
        row, state = list(prompt), model.cache(1, 0)
        for index in range(len(prompt) + 4):
            logits, state = step(row[index], state)
            row += [int(logits.argmax())] * (index + 1 >= len(prompt))
        expected.append(row[len(prompt) :])
    assert fl.generate(model, PROMPTS, 5) == expected
    assert fl.generate(model, PROMPTS[::2], 5) == expected[::2]
    assert list(fl.stream(model, PROMPTS[0], 5)) == expected[0]


def test_only_a_new_token_stops_a_row():
    dice = Dice([0.1, 0.9, 0])
    assert fl.generate(dice, [[2], [2, 2, 2]], 3, stop={0, 2}) == [[1, 1, 1], [1, 1, 1]]
    assert fl.generate(dice, [[1], [1, 1, 1]], 3, stop=[2, 1]) == [[1], [1]]
    assert fl.generate(dice, [[1]], 0) == [[]] and fl.generate(dice, [], 3) == []


def test_a_pretrained_model_stops_at_the_end_tokens_of_its_generation_config_first(tmp_path):
    model = worn(fl.models.llama(**SIZES | {"depth": 1}))
    (row,) = fl.generate(model, PROMPTS[:1], 6)
    assert len(row) == 6 and row[1] != row[0]
    fl.models.save_pretrained(tmp_path, model, config={"eos_token_id": row[0]})
    assert fl.generate(fl.models.from_pretrained(tmp_path), PROMPTS[:1], 6) == [row[:1]]
    (tmp_path / "generation_config.json").write_text(f'{{"eos_token_id": [{row[1]}]}}')
    model = fl.models.from_pretrained(tmp_path)
    assert fl.generate(model, PROMPTS[:1], 6) == [row[:2]]
    assert fl.generate(model, PROMPTS[:1], 6, stop=()) == [row]


def test_process_sees_each_rows_tokens_after_the_penalty_and_scores_are_the_models_own():
    dice, banned = Dice([0.1, 0.4, 0.2, 0.3]), [0]

    def no_repeats(logits, tokens, mask):
        seen = ((tokens[..., None] == jnp.arange(4)[None, None]) & mask[..., None]).any(1)
        return jnp.where(seen, -jnp.inf, logits.at[:, banned[0]].add(-9))

    rows, scores = fl.generate(dice, [[1], [0, 3]], 2, process=no_repeats, logprobs=True)
    assert rows == [[3, 2], [1, 2]]
    assert_close(np.exp(scores), np.array([[0.3, 0.2], [0.4, 0.2]]))
    banned[0] = 3
    tokens = fl.stream(dice, [1], 9, process=no_repeats)
    assert [next(tokens) for _ in range(3)] == [2, 0, 3]
    with pytest.raises(ValueError, match="ruled out every token"):
        next(tokens)
    assert fl.generate(dice, [[1]], 3, repetition_penalty=2) == [[3, 2, 1]]


def test_stream_works_only_a_little_ahead_of_its_reader():
    def count(logits, tokens, mask):
        jax.debug.callback(lambda: steps.append(1))
        return logits

    steps = []
    tokens = fl.stream(Dice([0.4, 0.6]), [0], 1000, process=count)
    assert [next(tokens) for _ in range(3)] == [1, 1, 1]
    jax.effects_barrier()
    assert len(steps) == 4


def test_stream_names_a_mistake_before_it_is_read():
    for prompt in ("Hello", [[1, 2]], 3):
        with pytest.raises(TypeError, match="one prompt as a list of tokens"):
            fl.stream(Dice([1.0]), prompt, 2)
    with pytest.raises(TypeError, match=r"no option top_n=.*top_k"):
        fl.stream(Dice([1.0]), [0], 2, top_n=2)
    assert list(fl.stream(Dice([1.0]), [0], 0)) == []


def test_nothing_is_compiled_again_within_a_bucket():
    model = fl.models.llama(**SIZES | {"depth": 1})
    fl.generate(model, [[1] * 17], 9, temperature=1, top_p=0.5, stop=3)
    trained = jax.tree.map(jnp.negative, model)
    with compilations() as seen:
        fl.generate(trained, [[1] * 32], 16, temperature=2, top_p=0.9, stop=4)
    assert not seen


def test_a_cpu_decodes_with_no_precision_asked_for_and_no_transposed_table():
    seen = []

    class Watched(fl.Layer):
        def __init__(self):
            self.model = fl.models.llama(**SIZES | {"depth": 1})

        def cache(self, batch, length):
            return self.model.cache(batch, length)

        def decode(self, tokens, caches):
            seen.append(str(jax.make_jaxpr(self.model.decode)(tokens, caches)))
            return jnp.zeros((*tokens.shape, 19)), caches

    fl.generate(fl.cpu(Watched()), [[1]], 2)
    assert "dot_general" in seen[-1]
    assert "HIGHEST" not in seen[-1] and "f32[16,19]" not in seen[-1]


@pytest.mark.parametrize("decoding", [tuning.Decoding(), tuning.Decoding(8, 10_000_000, (), 16)])
def test_gpt2_generates_to_the_end_of_its_context_however_it_is_tuned(decoding, monkeypatch):
    monkeypatch.setattr(tuning, "decoding_for", lambda _: decoding)
    model, prompt = worn(fl.models.gpt2(**SIZES | {"depth": 1})), [1, 2, 3] * 7
    (row,) = fl.generate(model, [prompt], 4)
    assert fl.predict(model, [prompt + row[:-1]])[0, -4:].argmax(-1).tolist() == row
    assert list(fl.stream(model, prompt, 4)) == row
    with pytest.raises(ValueError, match="context of 24; lower count"):
        fl.generate(model, [prompt], 5)


@pytest.mark.parametrize("axes", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_adapters_stacks_and_meshes_change_no_token(axes):
    model = worn(fl.models.llama(**SIZES))
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axes,) * 2)
    other = fl.shard(model, mesh, {"**.up.weight": jax.P(None, "model")})
    other = fl.lora(fl.replace(other, {"blocks": fl.Stack(*other.blocks)}))
    other = fl.map_layers(fl.Remat, other, "blocks", fl.MultiHeadAttention)
    assert fl.generate(other, PROMPTS, 4) == fl.generate(model, PROMPTS, 4)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("Hello", {}, "list of token lists"),
        (["Hello"], {}, "prompt 0 is 'Hello'"),
        ([1, 2], {}, "prompt 0 is 1"),
        ([[1], []], {}, "prompt 1 is empty"),
        ([[0.5]], {}, "integers"),
        ([[1], [2, 19]], {}, "prompt 1 .*index 19 .* out of range"),
        ([[1]], {"stop": "."}, "token_to_id"),
        ([[1]], {"stop": [[1, 2]]}, "not sequences"),
        ([[1]], {"top_p": 0.9}, "pass temperature=1"),
        ([[1]], {"top_k": 2}, "pass temperature=1"),
        ([[1]], {"temperature": -1}, "temperature"),
        ([[1]], {"repetition_penalty": 0}, "1 is none"),
        ([[1]], {"process": lambda logits, *_: logits[0]}, r"shape that it gets, \(1, 19\)"),
        ([[1]], {"temperature": 1, "top_p": 1.5}, "top_p"),
    ],
)
def test_a_mistake_is_named(prompts, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fl.generate(Recurrent(), prompts, 2, **options)


def test_what_would_give_meaningless_tokens_is_reported():
    with pytest.raises(ValueError, match="not finite"):
        fl.generate(Dice([1, -1.0]), [[0]], 2)
    with pytest.raises(TypeError, match=r"cache.*decode.*Dense"):
        fl.generate(fl.Dense(2, 2), [[0]], 2)


@pytest.mark.parametrize(
    "tokens",
    [
        {"eos_token_id": 5},
        {"eos_token_id": 5, "pad_token_id": None},
        {"eos_token_id": [6, 5], "pad_token_id": -1},
        {"eos_token_id": 1, "pad_token_id": 5},
    ],
)
def test_a_tokenizers_padded_batch_gives_a_warning(tokens, tmp_path):
    fl.models.save_pretrained(tmp_path, fl.models.gpt2(**SIZES), config=tokens)
    model = fl.models.from_pretrained(tmp_path)
    for padded in ([4, 5, 5], [4, 4, 5], [5, 4, 4]):
        with pytest.warns(UserWarning, match="prompt 1 seems padded with 5"):
            fl.generate(model, np.array([[1, 2, 3], padded]), 1)
    fl.generate(model, [[5, 2, 3], [5, 4, 4]], 1)  # a start token is no padding


def test_gpt2_takes_padding_on_the_left():
    model = fl.models.gpt2(vocab=8, context=4, dim=4, depth=1, heads=2)
    padded = fl.predict(model, [[0, 0, 3, 5]], mask=np.array([[False, False, True, True]]), key=KEY)
    assert_close(padded[:, 2:], fl.predict(model, [[3, 5]]))
