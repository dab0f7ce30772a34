"""Published weights give PyTorch's logits. With `-s`, the largest differences are printed."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file

import fluxlike as fl
from tests.helpers import assert_close, assert_equal, python, randn

RESNET, GPT2 = "timm/resnet18.a1_in1k", "openai-community/gpt2"
call = jax.jit(lambda model, x: model(x))


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def transformers(torch):
    return pytest.importorskip("transformers")


def assert_same_logits(name, ours, theirs):
    theirs = theirs.detach().numpy()
    assert ours.shape == theirs.shape
    difference = np.abs(np.asarray(ours) - theirs).max()
    print(f"\n{name}: logits up to {np.abs(theirs).max():.0f} differ by {difference:.1e}")
    assert difference < 1e-3


def timm_resnet18(torch, x):
    """timm's forward pass, written out over its state dict."""
    f = torch.nn.functional
    arrays = load_file(hf_hub_download(RESNET, "model.safetensors"))
    w = {key: torch.tensor(array) for key, array in arrays.items()}

    def conv_norm(x, conv, norm, stride=1):
        kernel = w[f"{conv}.weight"]
        x = f.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2)
        names = ("running_mean", "running_var", "weight", "bias")
        return f.batch_norm(x, *(w[f"{norm}.{name}"] for name in names))

    x = f.max_pool2d(conv_norm(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        shrinks = f"{block}.downsample.0.weight" in w
        y = conv_norm(x, f"{block}.conv1", f"{block}.bn1", 1 + shrinks).relu()
        if shrinks:
            x = conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = (x + conv_norm(y, f"{block}.conv2", f"{block}.bn2")).relu()
    return f.linear(x.mean((2, 3)), w["fc.weight"], w["fc.bias"])


def test_timms_resnet18_gives_torchs_logits(torch):
    x, model = randn(2, 3, 224, 224), fl.models.resnet(18, pretrained=RESNET)
    expected = timm_resnet18(torch, torch.tensor(x))
    assert_same_logits(RESNET, call(model, fl.from_layout(x, "NCHW")), expected)


def test_transformers_resnet50_gives_torchs_logits(torch, transformers):
    name, x = "microsoft/resnet-50", randn(2, 3, 224, 224)
    expected = transformers.ResNetForImageClassification.from_pretrained(name)(torch.tensor(x))
    model = fl.models.resnet(50, pretrained=name)
    assert_same_logits(name, call(model, fl.from_layout(x, "NCHW")), expected.logits)


def test_gpt2_gives_torchs_logits(torch, transformers):
    tokens = np.random.default_rng(0).integers(50257, size=(2, 32))
    expected = transformers.GPT2LMHeadModel.from_pretrained(GPT2)(torch.tensor(tokens)).logits
    assert_same_logits(GPT2, call(fl.models.gpt2(pretrained=GPT2), tokens), expected)


def test_minilm_gives_torchs_features(torch, transformers):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = ["A short one.", "And one that is a good deal longer than that."]
    rows = transformers.AutoTokenizer.from_pretrained(name)(texts)["input_ids"]
    tokens, mask = fl.batchseq(rows, side="left")
    features = fl.predict(fl.models.from_pretrained(name), tokens, mask=mask)
    module = transformers.AutoModel.from_pretrained(name)
    expected = torch.cat([module(torch.tensor([row]))[0][0] for row in rows])
    assert_same_logits(name, features[mask], expected)


def test_a_squad_model_finds_the_answer(transformers):
    name = "distilbert/distilbert-base-cased-distilled-squad"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer("Where did it rain?", "On Tuesday it rained in Lisbon.")["input_ids"]
    start, end = fl.predict(fl.models.from_pretrained(name), [tokens])[0].argmax(0).tolist()
    assert tokenizer.decode(tokens[start : end + 1]) == "Lisbon"


def test_a_chat_model_loads_in_4_bits_in_less_than_its_16_bit_size():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    file, config = (Path(hf_hub_download(name, x)) for x in ("model.safetensors", "config.json"))
    code = f"from benchmarks.quantised import loading; print(loading({str(config.parent)!r}, 4)[1])"
    assert int(python("-c", code)) < file.stat().st_size


def test_from_pretrained_finds_a_resnets_depth():
    model = fl.models.from_pretrained(RESNET, revision="main")
    assert_equal(model, fl.models.resnet(18, pretrained=RESNET))


def test_a_sharded_folder_sets_gpt2s_sizes(torch, transformers, tmp_path):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=11, n_positions=7, n_embd=12, n_layer=11, n_head=3, layer_norm_epsilon=0.1
    )
    module = transformers.GPT2LMHeadModel(config).eval()
    for tensor in module.parameters():
        tensor.data.uniform_(-0.5, 0.5)
    module.save_pretrained(tmp_path, max_shard_size="30KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    model, tokens = fl.models.gpt2(heads=3, pretrained=tmp_path), np.array([[1, 5, 10, 0]])
    assert_close(model(tokens), module(torch.tensor(tokens)).logits.detach().numpy())
    fl.save(tmp_path / "ours.safetensors", model)
    assert_equal(fl.load(tmp_path / "ours.safetensors")(tokens), model(tokens))


def test_a_sharded_model_in_the_cache_loads_offline(tmp_path):
    cache, commit = tmp_path / "models--own--tiny", "0" * 40
    folder = cache / "snapshots" / commit
    fl.models.save_pretrained(folder, fl.models.gpt2(vocab=5, dim=4, depth=1, heads=1))
    shard = (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
    index = {"weight_map": dict.fromkeys(load_file(shard), shard.name)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text(commit)
    code = "import fluxlike as fl; print(fl.models.gpt2(pretrained='own/tiny').tokens.weight.shape)"
    assert (
        python("-c", code, env={"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}) == "(5, 4)\n"
    )


def test_other_classes_give_a_new_head_on_the_same_body(tmp_path):
    whole = fl.models.resnet(18, classes=1000, pretrained=RESNET)
    arrays = load_file(hf_hub_download(RESNET, "model.safetensors"))
    assert_equal(whole["head"].weight, arrays["fc.weight"].T)

    shutil.copy(hf_hub_download(RESNET, "config.json"), tmp_path)
    headless = {key: array for key, array in arrays.items() if not key.startswith("fc.")}
    save_file(headless, tmp_path / "model.safetensors")
    with pytest.raises(fl.CheckpointError, match="pass classes="):
        fl.models.resnet(18, pretrained=tmp_path)
    for source in (RESNET, tmp_path):
        model = fl.models.resnet(18, classes=3, pretrained=source)
        assert_equal(model[:-1], whole[:-1])
        assert model["head"].weight.shape == (512, 3) and model["head"].weight.any()


def test_weights_that_contradict_their_config_are_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet34"}))
    shutil.copy(hf_hub_download(RESNET, "model.safetensors"), tmp_path)
    with pytest.raises(fl.CheckpointError, match=r"missing: layer1\.2\."):
        fl.models.resnet(34, pretrained=tmp_path)
