"""Every family against Transformers, on small random configs."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from safetensors.numpy import load_file, save_file

import fluxlike as fl
from fluxlike.models import from_pretrained, save_pretrained
from tests.full.models.family_cases import (
    DECODERS,
    ENCODERS,
    IMAGES,
    NAMES,
    VOCAB,
    draw,
    output,
    publish,
    reopened,
)
from tests.full.models.outputs import ROWS, assert_same_outputs, in_numpy, ours, theirs
from tests.helpers import assert_close, assert_equal, randn

CASES = [(kind, seed) for kind in NAMES for seed in range(4)]
pytestmark = pytest.mark.usefixtures("quick_compiler")


@pytest.mark.parametrize(("kind", "seed"), CASES)
def test_outputs_and_gradients_are_transformers_and_the_way_back_keeps_them(kind, seed, tmp_path):
    fields = draw(kind, seed)
    module = publish(tmp_path, fields, max_shard_size="4KB" if seed % 2 else "1GB")
    model, expected = from_pretrained(tmp_path), theirs(module, fields)
    weights = [randn(*row.shape) for row in expected]
    sum((row * torch.tensor(w)).mean() for row, w in zip(expected, weights, strict=True)).backward()

    def score(model, side):
        rows = ours(model, fields, side)
        return sum((row * w).mean() for row, w in zip(rows, weights, strict=True)), tuple(rows)

    for side in ("left", "right")[: 1 if kind in IMAGES else 2]:
        grads, rows = jax.jit(jax.grad(score, has_aux=True), static_argnums=1)(model, side)
        assert_close(rows, in_numpy(expected), 1e-4)
        # Transformers itself puts each gradient beside the weight that it is for.
        save_pretrained(tmp_path / "grads", grads)
        found = dict(reopened(tmp_path / "grads").named_parameters())
        source = module.base_model if "MaskedLM" in fields["architectures"][0] else module
        wanted = {name: x.grad for name, x in source.named_parameters() if x.grad is not None}
        assert_close(in_numpy(map(found.get, wanted)), in_numpy(wanted.values()), 1e-4)

    save_pretrained(tmp_path / "back", model)
    assert_close(in_numpy(theirs(reopened(tmp_path / "back"), fields)), in_numpy(expected), 1e-6)
    assert_equal(from_pretrained(tmp_path / "back"), model)
    fl.save(tmp_path / "ours", model)
    assert jax.tree.structure(fl.load(tmp_path / "ours")) == jax.tree.structure(model)


@pytest.mark.parametrize("kind", DECODERS)
@pytest.mark.parametrize("seed", [1, 3])
def test_generate_gives_transformers_greedy_tokens(kind, seed, tmp_path):
    module = publish(tmp_path, draw(kind, seed))
    expected = [row.tolist() for row in ROWS]
    for row in expected:
        for _ in range(6):
            row.append(int(output(module, [row])[0, -1].argmax()))
    assert fl.generate(from_pretrained(tmp_path), ROWS, 6, stop=()) == [
        row[-6:] for row in expected
    ]


@pytest.mark.parametrize("kind", NAMES)
def test_a_model_tuned_with_lora_goes_back(kind, tmp_path):
    fields = draw(kind, 0)
    publish(tmp_path, fields)
    classes = {} if kind in DECODERS else {"classes": 5}
    model = from_pretrained(tmp_path, **classes)

    def loss(model, _):
        return sum(jnp.square(row - 1).mean() for row in ours(model, fields))

    tuned = fl.train(
        loss, fl.lora(model, rank=2), [np.ones(1)], optax.adam(0.02), 3, progress=False
    )
    save_pretrained(tmp_path, fl.merge_lora(tuned))
    assert_same_outputs(tuned, reopened(tmp_path), fields)
    assert abs(ours(tuned, fields)[1] - ours(model, fields)[1]).max() > 0.01


@pytest.mark.parametrize(
    ("build", "sizes"),
    [
        (fl.models.bert, {"vocab": VOCAB, "classes": 3}),
        (fl.models.bert, {"vocab": VOCAB, "classes": 3, "per_token": True}),
        (fl.models.vit, {"size": 8, "patch": 4, "classes": 2}),
        (fl.models.llama, {"vocab": VOCAB, "kv_heads": 1}),
        (fl.models.gpt2, {"vocab": VOCAB, "context": 16}),
    ],
)
def test_a_new_model_goes_to_transformers(build, sizes, tmp_path):
    model = fl.fmap(lambda x: x + randn(*x.shape) / 3, build(dim=8, depth=2, heads=2, **sizes))
    stacked = fl.replace(model, {"blocks": fl.Stack(*map(fl.Remat, model.blocks))})
    save_pretrained(tmp_path, stacked)
    fields = json.loads((tmp_path / "config.json").read_text())
    assert_same_outputs(stacked, reopened(tmp_path), fields)


@pytest.mark.parametrize("kind", ENCODERS + IMAGES)
def test_other_classes_give_a_new_last_layer_and_keep_the_rest(kind, tmp_path):
    publish(tmp_path, draw(kind, 1) | {"num_labels": 3})
    own, same, new = (fl.state(from_pretrained(tmp_path, classes=n)) for n in (None, 3, 4))
    assert_equal(own, same)
    assert new.pop("head.layers.classifier.weight").shape[1] == 4
    assert not new.pop("head.layers.classifier.bias").any()
    assert_equal(new, {path: own[path] for path in new})


def test_a_shallower_qwen_keeps_each_blocks_window(tmp_path):
    publish(tmp_path, fields := draw("qwen2", 3))
    model = from_pretrained(tmp_path)
    for blocks in (model.blocks[:1], model.blocks[1:]):
        save_pretrained(tmp_path, shallow := fl.replace(model, {"blocks": blocks}))
        assert_same_outputs(shallow, reopened(tmp_path), fields)


def test_a_shallower_dinov2_opens(tmp_path):
    fields = draw("dinov2", 0) | {"num_hidden_layers": 2}
    publish(tmp_path, fields).config.save_pretrained(tmp_path)  # which names the last block
    model = from_pretrained(tmp_path)
    save_pretrained(tmp_path, shallow := fl.replace(model, {"blocks": model.blocks[:1]}))
    assert_same_outputs(shallow, module := reopened(tmp_path), fields)
    assert module.config.stage_names == ["stem", "stage1"]


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_transformers_stops_at_the_tokens_of_the_model_that_was_saved_last(kind, tmp_path):
    module, build = publish(tmp_path, draw(kind, 0)), getattr(fl.models, kind)
    module.generation_config.eos_token_id = [7, 8]
    module.generation_config.save_pretrained(tmp_path)
    save_pretrained(back := tmp_path / "back", build(pretrained=tmp_path))
    assert reopened(back).generation_config.eos_token_id == [7, 8]
    save_pretrained(back, build(vocab=9, dim=8, depth=1, heads=2), config={"eos_token_id": 3})
    assert reopened(back).generation_config.eos_token_id == 3


def test_a_tied_config_with_another_output_layer_keeps_both(tmp_path):
    fields = draw("llama", 1) | {"tie_word_embeddings": False}
    module = publish(tmp_path, fields)
    (tmp_path / "config.json").write_text(json.dumps(fields | {"tie_word_embeddings": True}))
    model = from_pretrained(tmp_path)
    assert_same_outputs(model, module, fields)
    save_pretrained(tmp_path, model)
    assert_same_outputs(model, reopened(tmp_path), fields)


@pytest.mark.parametrize("kind", IMAGES)
def test_an_image_models_state_dict_loads_as_its_file_does(kind, tmp_path):
    module = publish(tmp_path, draw(kind, 1))
    model, state = from_pretrained(tmp_path), {k: x.numpy() for k, x in module.state_dict().items()}
    save_file(state, tmp_path / "model.safetensors")
    assert_equal(from_pretrained(tmp_path), model)


def test_gamma_and_beta_are_a_norms_weight_and_bias(tmp_path):
    publish(tmp_path, draw("bert", 3))
    model, path = from_pretrained(tmp_path), tmp_path / "model.safetensors"
    old = {
        key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): array
        for key, array in load_file(path).items()
    }
    save_file(old, path)
    assert_equal(from_pretrained(tmp_path), model)


def test_vit_stretches_its_positions_only_if_asked(tmp_path):
    module, x = publish(tmp_path, draw("vit", 0) | {"num_channels": 3}), randn(1, 12, 4, 3)
    expected = module(torch.tensor(x).permute(0, 3, 1, 2), interpolate_pos_encoding=True)[0]
    assert_close(from_pretrained(tmp_path)(x, resize=True), expected.detach().numpy(), 1e-4)
    with pytest.raises(fl.ShapeError, match="resize=True"):
        from_pretrained(tmp_path)(x)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_the_saved_config_states_the_true_type(dtype, tmp_path):
    publish(tmp_path, draw("llama", 1) | {"torch_dtype": "bfloat16", "dtype": "bfloat16"})
    model = from_pretrained(tmp_path, dtype=dtype)
    assert {x.dtype.name for x in jax.tree.leaves(model)} == {dtype}
    save_pretrained(tmp_path, model)
    weight = reopened(tmp_path).model.embed_tokens.weight
    assert weight.dtype == getattr(torch, dtype)
    assert_equal(in_numpy([weight])[0], model.tokens.weight.astype("float32"))


@pytest.mark.parametrize("kind", NAMES)
def test_each_dropout_field_is_obeyed(kind, tmp_path):
    """At a rate of 1 dropout is not random, so training mode can be compared too."""
    fields = draw(kind, 1) | ({"drop_path_rate": 0.0} if kind == "dinov2" else {})
    known = publish(tmp_path, fields).config.to_dict()
    rates = [
        name
        for name in known
        if "drop" in name and not name.startswith(("qa", "summary", "drop_path"))
    ]
    assert rates
    for name in rates:
        fields |= dict.fromkeys(rates, 0.0) | {name: 1.0}
        module = publish(tmp_path, fields).train()
        module.set_attn_implementation("eager")
        run = jax.jit(fl.in_training(lambda model, fields=fields: tuple(ours(model, fields))))
        rows, _ = run(from_pretrained(tmp_path), key=jax.random.key(0))
        assert_close(rows, in_numpy(theirs(module, fields)), 1e-4)


@pytest.mark.parametrize("kind", ENCODERS)
def test_question_answering_gives_transformers_starts_and_ends(kind, tmp_path):
    fields = draw(kind, 0) | {
        "architectures": [f"{NAMES[kind]}ForQuestionAnswering"],
        "num_labels": 2,
    }
    module = publish(tmp_path, fields)
    assert_same_outputs(model := from_pretrained(tmp_path), module, fields)
    assert model([[1, 2, 3]]).shape == (1, 3, 2)
    save_pretrained(tmp_path / "back", model)
    assert_same_outputs(model, reopened(tmp_path / "back"), fields)
    assert from_pretrained(tmp_path, classes=2)([[1, 2, 3]]).shape == (1, 2)


@pytest.mark.parametrize("depth", [18, 50])
def test_a_resnet_goes_to_transformers_and_comes_back(depth, tmp_path):
    model, x = fl.models.resnet(depth, classes=3), randn(2, 32, 32, 3)
    vectors = {path: x for path, x in fl.read(fl.state(model)).items() if x.ndim == 1}
    changes = {k: x + abs(randn(*x.shape, seed=i)) / 9 for i, (k, x) in enumerate(vectors.items())}
    model = fl.replace(model, changes)
    save_pretrained(tmp_path, model, config={"id2label": dict(enumerate("abc"))})
    module = reopened(tmp_path)
    expected = output(module, x.transpose(0, 3, 1, 2)).detach().numpy()
    scale = abs(expected).max()
    assert_close(fl.predict(model, x) / scale, expected / scale, 1e-4)
    assert module.config.id2label[2] == "c"
    assert_equal(from_pretrained(tmp_path), model)
    assert_equal(from_pretrained(tmp_path, dtype=jnp.bfloat16), fl.bf16(model))
    with pytest.raises(fl.CheckpointError, match=r"layers\.stem\.layers\.1\.eps"):
        save_pretrained(tmp_path, fl.replace(model, {"layers.stem.layers.1.eps": 0.1}))
