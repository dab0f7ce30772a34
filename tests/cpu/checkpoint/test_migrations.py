import jax
import numpy as np
import pytest

import fluxlike as fl
from fluxlike.kernels import dropping
from tests.data import format_1, second_release
from tests.helpers import ROOT, assert_close, assert_equal


def test_a_model_in_format_1_still_opens_and_computes_the_same():
    model = fl.load(format_1.FOLDER / "model.safetensors")
    expected = fl.load(format_1.FOLDER / "values.safetensors")["outputs"]
    assert len(model) == len(expected) > 40
    assert_close(jax.jit(format_1.outputs)(model), expected, 1e-4)


def test_values_in_format_1_still_open():
    loaded = fl.load(format_1.FOLDER / "values.safetensors")
    assert repr(loaded["values"]) == repr(format_1.values())


def test_a_trainer_in_format_1_still_resumes(monkeypatch):
    def kept(key, rate, shape):  # the masks with which the expected weights were trained
        return jax.random.bernoulli(key, np.float32(1 - rate), shape)

    monkeypatch.setattr(dropping, "kept", kept)
    trainer = format_1.trainer().restore(format_1.FOLDER / "trainer.safetensors")
    assert (trainer.steps, len(trainer.history["loss"])) == (4, 1)
    trainer.fit(format_1.loader())
    assert_close(trainer.model, fl.load(format_1.FOLDER / "values.safetensors")["resumed"], 1e-4)


@pytest.mark.parametrize("name", [*second_release.models(), "traced"])
def test_a_model_that_the_second_release_saved_opens_and_computes_the_same(name):
    path = second_release.FOLDER / f"{name}.safetensors"
    expected = fl.load(second_release.FOLDER / "results.safetensors")[name]
    new, x = second_release.models().get(name, (None, second_release.SEQUENCE))
    for like in [new] if name in ("subclass", "traced") else [new, None]:
        model = fl.load(path, like=like)
        assert_close(model(x), expected)
        assert new is None or jax.tree.structure(model) == jax.tree.structure(new)


@pytest.mark.parametrize("file", ["second_release/trainer", "trainer_3"])
def test_a_trainer_with_an_average_resumes_in_mid_epoch_from_entries_2_and_3(file):
    trainer = second_release.trainer().restore(ROOT / f"tests/data/{file}.safetensors")
    # The second release itself gives this, for the steps before the file and after it.
    assert trainer.fit(format_1.loader())["loss"] == [pytest.approx(0.709308, abs=1e-4)]
    expected = fl.load(second_release.FOLDER / "results.safetensors")["resumed"]
    assert_close((trainer.model, trainer.ema_model), expected, 1e-4)


def test_a_rebuild_of_attention_that_the_second_release_saved_opens():
    like = fl.destructure(fl.MultiHeadAttention(8, heads=2))
    flat, rebuild = fl.load(second_release.FOLDER / "rebuild.safetensors", like=like)
    assert_equal(fl.destructure(rebuild(flat))[0], flat)


@pytest.mark.parametrize("name", ["lora_8_bits", "dropout_4_bits"])
def test_a_model_in_format_3_opens_and_computes_the_same(name):
    model, x, expected = fl.load(ROOT / "tests/data/format_3.safetensors")[name]
    assert_close(model(x), expected)


@pytest.mark.parametrize("name", ["lora_llama", "normed", "gpt2"])
def test_a_model_in_format_2_opens_and_computes_the_same(name):
    model, x, expected = fl.load(ROOT / "tests/data/format_2.safetensors")[name]
    assert_close(model(x), expected)
