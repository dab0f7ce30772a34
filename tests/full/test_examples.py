"""The examples that need downloads or other libraries."""

import runpy

import jax
import numpy as np
import pytest
from PIL import Image

import fluxlike as fl
from tests.helpers import ROOT, assert_close, assert_equal

pytestmark = pytest.mark.filterwarnings("ignore:there is no GPU")


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def test_finetuning_learns_the_digits_and_changes_only_the_head():
    model, accuracy = example("finetune_resnet")["main"](size=32, epochs=1)
    assert accuracy > 0.7
    assert_equal(model[:-1], fl.models.resnet(18, pretrained="timm/resnet18.a1_in1k")[:-1])


def test_finetuning_reads_a_folder_of_class_folders(tmp_path):
    rng = np.random.default_rng(0)
    for name, shape in (("columns", (1, 50)), ("rows", (40, 1))):
        (tmp_path / name).mkdir()
        (tmp_path / name / "notes.txt").touch()
        for index in range(20):
            stripes = np.broadcast_to(rng.integers(256, size=shape, dtype=np.uint8), (40, 50))
            Image.fromarray(stripes).save(tmp_path / name / f"{index}.png")
    model, accuracy = example("finetune_resnet")["main"](tmp_path, size=32, epochs=5)
    assert model["head"].weight.shape == (512, 2)
    assert accuracy == 1


def test_gpt2_continues_a_text():
    text = example("generate_gpt2")["main"]("one, two, three, four,", count=4, temperature=0)
    assert text == "one, two, three, four, five, six,"


def test_a_pretrained_encoder_learns_to_classify_text():
    assert example("finetune_text")["main"]() > 0.75


def test_transformers_knows_what_lora_taught(tmp_path):
    assert example("lora_to_transformers")["main"](tmp_path).endswith("called Biscuit.")


def test_the_chat_model_streams_an_answer_that_ends_with_its_turn(capsys):
    _, answer = example("chat")["main"](["What is the capital of France?"])
    assert "Paris" in answer["content"] and "user" not in answer["content"]
    assert answer["content"].endswith(".") and answer["content"] in capsys.readouterr().out


def test_peft_knows_what_lora_taught_a_4_bit_model(tmp_path):
    assert example("tune_chat")["main"](tmp_path) == ["The lighthouse cat is called Biscuit."] * 2


def test_a_neural_ode_learns_a_pendulum():
    with jax.numpy_rank_promotion("allow"):  # diffrax relies on it
        before, after = example("neural_ode")["main"](steps=200)
    assert after < 0.01 < before


def test_scipys_lbfgs_fits_a_network():
    model, result = example("scipy_lbfgs")["main"]()
    x = np.linspace(-2.9, 2.9, 11)[:, None]
    assert result.fun < 1e-4
    assert_close(model(x), np.sin(x), 0.02)


@pytest.mark.filterwarnings("ignore:jax.*deprecated:DeprecationWarning:orbax")
def test_a_run_restored_by_orbax_goes_on_as_if_it_never_stopped(tmp_path):
    unbroken, restored = example("orbax_round_trip")["main"](tmp_path)
    assert jax.tree.structure(restored) == jax.tree.structure(unbroken)
    assert_equal(restored, unbroken)
    assert restored["model"][0].weight is restored["model"][2].weight


def test_the_mixture_learns_and_shares_its_rows():
    accuracy, imbalance = example("mixture_of_experts")["main"](10)
    assert accuracy > 0.9
    assert imbalance < 1.1


def test_the_ensemble_disagrees_far_from_its_data():
    near, far = example("deep_ensemble")["main"](50)
    assert far > 3 * near


def test_maml_learns_to_adapt():
    before, after = example("maml")["main"](500)
    assert after < 0.7 * before
