"""Adapters' files without peft: the round trip, and what is refused."""

import json

import jax
import pytest

import fluxlike as fl
from fluxlike.models import from_pretrained, load_adapter, save_adapter, save_pretrained
from tests.helpers import KEY, assert_equal, randn
from tests.samples.language import SIZES, worn


@pytest.fixture
def saved(tmp_path):
    """A base model, and the same with an adapter that is in `tmp_path`."""
    save_pretrained(tmp_path / "base", fl.models.llama(**SIZES))
    base = from_pretrained(tmp_path / "base")
    model = fl.lora(base, "**.q_proj", rank=3, alpha=7, train="norm")
    model = fl.replace(model, worn(fl.state(model, trainable=True)))
    save_adapter(tmp_path, model)
    return base, model


def edit(folder, **fields):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_an_adapter_comes_back_with_its_alpha_its_base_and_what_was_trained(saved, tmp_path):
    base, model = saved
    for again in (load_adapter(base, tmp_path), from_pretrained(tmp_path)):
        assert jax.tree.structure(again) == jax.tree.structure(model)
        assert_equal(again, model)
    save_adapter(tmp_path / "base", fl.replace(model, {"blocks": fl.Stack(*model.blocks)}))
    edit(tmp_path / "base", base_model_name_or_path="a/name-that-is-not-asked-for")
    assert_equal(from_pretrained(tmp_path / "base"), model)


def test_what_was_trained_is_saved_even_if_it_is_frozen_by_then(saved, tmp_path):
    base, model = saved
    save_adapter(tmp_path / "frozen", fl.freeze(model))
    assert_equal(load_adapter(base, tmp_path / "frozen"), model)


def test_an_adapters_dropout_acts_in_training_and_on_the_change_alone(saved, tmp_path):
    edit(tmp_path, lora_dropout=1.0)
    layer, x = load_adapter(saved[0], tmp_path).blocks[0].attention.q_proj, randn(2, 16)
    assert_equal(fl.in_training(lambda m: m(x))(layer, key=KEY)[0], layer.layer(x))
    assert abs(layer(x) - layer.layer(x)).max() > 0.1


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"use_dora": True}, "use_dora=True"),
        ({"a_field_of_next_year": 2}, "a_field_of_next_year=2"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"r": 4}, r"q_proj.lora_A.weight is \(3, 16\), not \(4, 16\)"),
        ({"lora_alpha": "7"}, "lora_alpha"),
        ({"target_modules": ["q_proj", "v_proj"]}, r"missing: model.layers.0.self_attn.v_proj"),
        ({"layers_to_transform": 0}, r"spare: base_model.model.model.layers.1"),
        ({"target_modules": "*.q_proj"}, "no regular expression"),
        ({"base_model_name_or_path": None}, "give it to load_adapter"),
        ({"base_model_name_or_path": "/not/here"}, "no such folder"),
    ],
)
def test_a_field_that_cannot_be_obeyed_is_named(fields, message, saved, tmp_path):
    edit(tmp_path, **fields)
    with pytest.raises(fl.CheckpointError, match=message):
        from_pretrained(tmp_path)


def test_an_adapter_for_another_model_is_refused(saved, tmp_path):
    base, model = saved
    for other, message in [
        (fl.models.llama(**SIZES | {"dim": 8}), "of another shape"),
        (fl.models.llama(**SIZES | {"depth": 3}), r"missing: model\.layers\.2\."),
        (fl.models.gpt2(**SIZES), r"(?s)spare: .*It was made for .*base"),
        (fl.replace(base, {"blocks": fl.Remat(base.blocks)}), "before Remat"),
        (fl.replace(base, {"blocks": fl.Stack(*base.blocks)}), "before Remat or Stack"),
        (fl.Chain(base), "not a Chain"),
        (model, "already has adapters"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            load_adapter(other, tmp_path)
    with pytest.raises(fl.CheckpointError, match=r"no adapter_config\.json"):
        load_adapter(base, tmp_path / "base")
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(fl.CheckpointError, match="a pickle can run code"):
        load_adapter(base, tmp_path)


def test_what_pefts_files_cannot_hold_is_not_saved(saved, tmp_path):
    base, model = saved
    for other, message in [
        (base, "no adapters"),
        (fl.replace(model, {"norm": fl.LayerNorm(16)}), "where Transformers' model has"),
        (fl.thaw(fl.lora(fl.quantize(base)), "**.k_proj.layer"), "belongs to a quantised weight"),
    ]:
        with pytest.raises(ValueError, match=message):
            save_adapter(tmp_path / "new", other)
    assert not (tmp_path / "new").exists()
