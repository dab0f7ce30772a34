"""Repositories that are damaged or cannot be obeyed, and edited models on the way back."""

import json
import pickle

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import fluxlike as fl
from fluxlike.models import from_pretrained, save_pretrained
from tests.helpers import ROOT, assert_close, assert_equal

SIZES = {"dim": 8, "depth": 2, "heads": 2}
OWN = {
    "bert": {"vocab": 9},
    "llama": {"vocab": 9},
    "vit": {"size": 4, "patch": 2},
    "gpt2": {"vocab": 9},
}
NORM = "model.norm.weight"


def saved(folder, name="llama", **changes):
    model = getattr(fl.models, name)(**SIZES, **OWN[name])
    save_pretrained(folder, model)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return model


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("llama", "model_type", "t5"),
        ("llama", "architectures", ["LlamaForSequenceClassification"]),
        ("llama", "rope_scaling", {"type": "dynamic", "factor": 2}),
        ("llama", "rope_parameters", {"rope_type": "longrope"}),
        ("llama", "rope_parameters", {"full_attention": {"rope_theta": 9}}),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "hidden_act", "xielu"),
        ("llama", "is_causal", False),
        ("llama", "quantization_config", {"bits": 4}),
        ("llama", "hidden_size", "8"),
        ("llama", "tie_word_embeddings", "false"),
        ("llama", "num_hidden_layers", 10**9),
        ("llama", "pad_token_id", 9),
        ("bert", "position_embedding_type", "relative_key"),
        ("bert", "is_decoder", True),
        ("bert", "pruned_heads", {"0": [1]}),
        ("bert", "architectures", ["BertForQuestionAnswering"]),
        ("vit", "architectures", ["ViTForMaskedImageModeling"]),
        ("vit", "patch_size", [1, 2, 3]),
    ],
)
def test_a_field_that_cannot_be_obeyed_is_named(name, field, value, tmp_path):
    saved(tmp_path, name, **{field: value})
    with pytest.raises(fl.CheckpointError, match=field):
        from_pretrained(tmp_path)


def test_fields_that_transformers_ignores_are_ignored_and_written_back(tmp_path):
    model = saved(tmp_path, rope_interleaved=False, use_cache=False, eos_token_id=[2, 3])
    save_pretrained(tmp_path, loaded := from_pretrained(tmp_path))
    assert_equal(loaded, model)
    assert from_pretrained(tmp_path).config["eos_token_id"] == [2, 3]


@pytest.mark.parametrize("by_family", [False, True])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_special_tokens_and_generation_settings_go_back(name, by_family, tmp_path):
    saved(tmp_path, name, eos_token_id=7)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 8]}')
    model = (
        getattr(fl.models, name)(pretrained=tmp_path) if by_family else from_pretrained(tmp_path)
    )
    save_pretrained(tmp_path / "back", model, config={"pad_token_id": 1})
    config = from_pretrained(tmp_path / "back").config
    assert (config["eos_token_id"], config["pad_token_id"]) == (7, 1)
    generation = json.loads((tmp_path / "back/generation_config.json").read_text())
    assert generation == {"eos_token_id": [7, 8], "pad_token_id": 1}


def test_the_generation_settings_in_a_used_folder_never_win(tmp_path):
    new, path = saved(tmp_path), tmp_path / "generation_config.json"
    path.write_text('{"eos_token_id": [7, 8], "top_k": 2}')
    save_pretrained(tmp_path, from_pretrained(tmp_path), config={"eos_token_id": 3, "top_k": 5})
    assert json.loads(path.read_text()) == {"eos_token_id": 3, "top_k": 5}
    save_pretrained(tmp_path, new, config={"eos_token_id": 4})
    assert json.loads(path.read_text()) == {"eos_token_id": 4}
    save_pretrained(tmp_path, new)
    assert json.loads(path.read_text()) == {}


def test_a_peft_adapter_in_a_folder_is_never_left_out_in_silence(tmp_path):
    model = saved(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(fl.CheckpointError, match=r"adapter_config\.json.*from_pretrained"):
        fl.models.llama(pretrained=tmp_path)
    with pytest.raises(fl.CheckpointError, match=r"adapter_config\.json.*another folder"):
        save_pretrained(tmp_path, model)


def test_classes_are_named_by_number_and_in_order(tmp_path):
    names = dict(enumerate("abcdefghijkl"))
    save_pretrained(
        tmp_path, fl.models.bert(vocab=9, classes=12, **SIZES), config={"id2label": names}
    )
    labels = from_pretrained(tmp_path).config["id2label"]
    assert list(labels.items()) == list(names.items()) and labels["1"] == "b"
    written = json.loads((tmp_path / "config.json").read_text())["id2label"]
    assert list(written.values()) == list(names.values())


@pytest.mark.parametrize(("count", "stated"), [(2, {}), (3, {"num_labels": 3})])
def test_classes_with_no_names_have_transformers_own_until_they_are_named(count, stated, tmp_path):
    save_pretrained(tmp_path, fl.models.bert(vocab=9, classes=count, **SIZES))
    config = json.loads((path := tmp_path / "config.json").read_text())
    path.write_text(json.dumps(config | {"id2label": None} | stated))
    model = from_pretrained(tmp_path)
    assert model.config["id2label"] == {index: f"LABEL_{index}" for index in range(count)}
    with pytest.raises(fl.CheckpointError, match="classifier"):
        save_pretrained(tmp_path, model, config={"id2label": {0: "alone"}})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"id2label": {"no": 0, "yes": 1}}, "must map numbers to names"),
        ({"id2label": ["no", "yes"]}, "must map numbers to names"),
        ({"eos_token_id": np.int64(3)}, "tolist"),
        ({"rope_theta": 5}, "rope_theta=5, where the model has 10000"),
    ],
)
def test_a_field_that_would_not_be_read_as_given_is_not_saved(fields, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        save_pretrained(tmp_path, fl.models.llama(vocab=9, **SIZES), config=fields)
    assert not list(tmp_path.iterdir())


def test_an_architecture_may_have_other_capitals(tmp_path):
    model = saved(tmp_path, architectures=["LLaMAForCausalLM"])
    assert_equal(loaded := from_pretrained(tmp_path), model)
    assert loaded.config["architectures"] == ["LlamaForCausalLM"]


@pytest.mark.parametrize("name", OWN)
def test_the_architecture_stands_in_for_a_missing_model_type(name, tmp_path):
    model = saved(tmp_path, name, model_type=None)
    assert_equal(from_pretrained(tmp_path), model)


def test_a_config_that_names_no_family_needs_the_caller_or_the_tensors_to_name_it(tmp_path):
    model = saved(tmp_path, "bert", model_type=None, architectures=None)
    with pytest.raises(fl.CheckpointError, match=r"no model_type.*bert\(pretrained="):
        from_pretrained(tmp_path)
    assert_equal(fl.models.bert(pretrained=tmp_path), model)
    tensors = load_file(path := tmp_path / "model.safetensors")
    save_file({f"bert.{key}": x for key, x in tensors.items()}, path)
    assert_equal(from_pretrained(tmp_path), model)


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ('{\n "a": 1,\n "b": 2,\n}', "trailing comma.* line 3, column 8, near '\"b\": 2,'"),
        ('{\n "a": True\n}', "line 2, column 7, near '\"a\": True'"),
        ("", "line 1, column 1"),
        ("[]", "one object"),
    ],
)
def test_a_mistake_in_a_config_is_given_its_place(text, place, tmp_path):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(fl.CheckpointError, match=rf"config\.json is not valid JSON.*{place}"):
        from_pretrained(tmp_path)


def test_classes_can_be_named_but_a_field_cannot_contradict_the_model(tmp_path):
    model = fl.models.bert(vocab=9, classes=2, **SIZES)
    save_pretrained(tmp_path, model, config={"id2label": {0: "no", 1: "yes"}})
    assert from_pretrained(tmp_path).config["label2id"] == {"no": 0, "yes": 1}
    for fields in ({"id2label": {0: "no"}}, {"hidden_act": "relu"}, {"is_decoder": True}):
        with pytest.raises(fl.CheckpointError):
            save_pretrained(tmp_path, model, config=fields)


def test_a_repositorys_own_code_is_not_run(tmp_path):
    model = saved(tmp_path, auto_map={"AutoModel": "own.Model"})
    (tmp_path / "own.py").write_text("raise SystemExit")
    with pytest.warns(UserWarning, match="auto_map"):
        assert_equal(from_pretrained(tmp_path), model)


def test_both_rotary_spellings_are_written(tmp_path):
    saved(tmp_path, rope_parameters={"rope_type": "linear", "factor": 2, "rope_theta": 77})
    save_pretrained(tmp_path, from_pretrained(tmp_path))
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["rope_scaling"] == {"rope_type": "linear", "factor": 2}
    assert config["rope_parameters"] == config["rope_scaling"] | {"rope_theta": 77}
    assert config["rope_theta"] == 77


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_from_a_windows_editor_is_read(encoding, tmp_path):
    model, path = saved(tmp_path), tmp_path / "config.json"
    path.write_text(path.read_text().replace(", ", ",\r\n"), encoding)
    assert_equal(from_pretrained(tmp_path), model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({NORM: None}, "missing: norm.weight"),
        ({"score.weight": np.ones(2, "f4")}, "spare: score.weight"),
        ({NORM: np.ones(3, "f4")}, rf"{NORM} is \(3,\), not \(8,\)"),
        ({NORM: np.ones(8, "i1")}, f"{NORM} as I8"),
        ({NORM: np.full(8, 1e6, "f4")}, f"{NORM} has values too large for float16"),
        ({"norm.weight": np.ones(8, "f4")}, "one of them is spare"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(changes, message, tmp_path):
    saved(tmp_path)
    tensors = load_file(path := tmp_path / "model.safetensors") | changes
    save_file({key: x for key, x in tensors.items() if x is not None}, path)
    with pytest.raises(fl.CheckpointError, match=message):
        from_pretrained(tmp_path, dtype="float16")


def test_shards_are_read_in_pieces_and_a_bad_one_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("fluxlike.interop.tensor_files._VALUES_A_READ", 20)
    model, index = saved(tmp_path), tmp_path / "model.safetensors.index.json"
    tensors = load_file(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    index.write_text(json.dumps({"weight_map": {k: "b" if k == NORM else "a" for k in tensors}}))
    save_file({NORM: tensors.pop(NORM)}, tmp_path / "b")
    with pytest.raises(fl.CheckpointError, match="lacks the shard a"):
        from_pretrained(tmp_path)
    save_file(tensors, tmp_path / "a")
    assert_equal(from_pretrained(tmp_path), model)
    (tmp_path / "b").write_bytes((tmp_path / "b").read_bytes()[:-4])
    with pytest.raises(fl.CheckpointError, match="b is truncated"):
        from_pretrained(tmp_path)
    index.write_text(json.dumps({"weight_map": {NORM: "../a"}}))
    with pytest.raises(fl.CheckpointError, match="a file beside it"):
        from_pretrained(tmp_path)


def test_only_a_new_head_is_drawn(tmp_path):
    saved(tmp_path, "bert")
    fl.seed(1)
    expected = fl.Dense(2, 2)
    fl.seed(1)
    from_pretrained(tmp_path)
    assert_equal(fl.Dense(2, 2), expected)
    assert from_pretrained(tmp_path, classes=2).head["pooler"].weight.any()


def test_another_kind_of_head_needs_its_classes(tmp_path):
    sizes = {"vocab": 9, "dim": 8, "depth": 1, "heads": 2}
    fl.models.save_pretrained(tmp_path, fl.models.bert(**sizes, classes=3, per_token=True))
    with pytest.raises(TypeError, match="classes"):
        fl.models.bert(pretrained=tmp_path, per_token=False)


def test_arguments_that_do_not_fit_the_repository_are_refused(tmp_path):
    saved(tmp_path)
    for load, message in [
        (lambda: from_pretrained(tmp_path, classes=2), "no classes="),
        (lambda: from_pretrained(tmp_path, dtype="int8"), "dtype must"),
        (lambda: from_pretrained(tmp_path, revision="main"), "no revisions"),
        (lambda: fl.models.bert(pretrained=tmp_path), "model_type='llama'"),
        (lambda: fl.models.llama(pretrained=tmp_path, dim=16), "has dim=8, not 16"),
    ]:
        with pytest.raises(ValueError, match=message):
            load()
    with pytest.raises(TypeError, match="one of JAX's types"):
        from_pretrained(tmp_path, dtype="torch.bfloat16")


def test_new_sizes_go_back_and_another_edit_is_refused(tmp_path):
    model = fl.models.bert(vocab=9, classes=2, **SIZES)
    changes = {
        "tokens": fl.Embedding(12, 8),
        "blocks": model.blocks[:1],
        "dropout": fl.Dropout(0.3),
    }
    edited = fl.replace(model, changes | {"head.layers.classifier": fl.Dense(8, 5)})
    save_pretrained(tmp_path, edited)
    assert_equal(from_pretrained(tmp_path), edited)
    for other, message in [
        (fl.replace(model, {"norm.eps": 0.1}), "norm.eps is 0.1, where"),
        (fl.replace(model, {"head": fl.Dense(8, 2)}), "head is Dense"),
        (fl.lora(model), "merge_lora"),
        (fl.Chain(model), "not a Chain"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            save_pretrained(tmp_path, other)
    assert_equal(from_pretrained(tmp_path), edited)
    assert {path.name for path in tmp_path.iterdir()} == {"config.json", "model.safetensors"}


def test_the_first_releases_gpt2_opens_whole_and_its_seed_gives_it_again():
    new = fl.models.gpt2(vocab=7, context=4, dim=4, depth=1, heads=2, dropout=0.1)
    path = ROOT / "tests/data/format_1/gpt2.safetensors"
    logits = np.load(path.with_name("gpt2_logits.npy"))
    for old in (pickle.loads(pickle.dumps(new)), fl.load(path), fl.load(path, like=new)):
        assert jax.tree.structure(old) == jax.tree.structure(new)
        assert_equal(old, new)
        assert_close(old([[1, 6, 2]]), logits)
        assert repr(old).count("parameters") == repr(new).count("parameters")


def test_a_configs_other_names_are_obeyed_or_refused(tmp_path):
    def load(**changes):
        fl.models.save_pretrained(tmp_path, fl.models.gpt2(vocab=5, dim=8, depth=1, heads=2))
        config = json.loads((tmp_path / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        return fl.models.gpt2(pretrained=tmp_path)

    assert load(num_attention_heads=4).blocks[0].attention.heads == 4
    with pytest.raises(fl.CheckpointError, match="is_causal"):
        load(is_causal=False)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"in_chans": 3, "num_classes": 9, "global_pool": "avg"}, "lacks model"),
        ({"act_layer": "gelu"}, "act_layer"),
    ],
)
def test_timms_arguments_are_refused_only_if_they_change_the_model(arguments, words, tmp_path):
    config = {"architecture": "resnet18", "model_args": arguments}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(fl.CheckpointError, match=words):
        fl.models.resnet(18, pretrained=tmp_path)


def test_a_pretrained_gpt2_has_its_config_and_its_file_fits_a_new_one(tmp_path):
    new = fl.models.gpt2(vocab=7, context=4, dim=4, depth=1, heads=2)
    fl.models.save_pretrained(tmp_path, new, config={"eos_token_id": 3})
    model = fl.models.gpt2(pretrained=tmp_path)
    assert (model.config["eos_token_id"], model.config["n_embd"], new.config["n_embd"]) == (3, 4, 4)
    fl.save(tmp_path / "file", model)
    assert fl.load(tmp_path / "file", like=new).config == model.config
