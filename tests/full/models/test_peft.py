"""Adapters between peft and here, in both directions, on small random configs of each family."""

import copy
import json

import jax
import optax
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import fluxlike as fl
from fluxlike.models import from_pretrained, load_adapter, save_adapter
from tests.full.models.family_cases import ENCODERS, NAMES, draw, publish
from tests.full.models.outputs import assert_same_outputs, in_numpy, theirs
from tests.helpers import assert_close, assert_equal, randn

pytestmark = [
    pytest.mark.usefixtures("quick_compiler"),
    # peft's advice on its own options, and not on anything that we wrote.
    pytest.mark.filterwarnings("ignore:fan_in_fan_out is set to", "ignore:Setting `save_embedding"),
    pytest.mark.filterwarnings("ignore:Model (has|with) `tie_word_embeddings=True`"),
]
TASKS = {"SequenceClassification": "SEQ_CLS", "TokenClassification": "TOKEN_CLS"}
TASKS |= {"QuestionAnswering": "QUESTION_ANS", "CausalLM": "CAUSAL_LM"}


def base(folder, fields):
    """As a user loads it, so that it knows its name."""
    return getattr(transformers, fields["architectures"][0]).from_pretrained(folder)


def published(folder, fields, source, **options):
    """An adapter from peft, with every trainable tensor moved as if by training."""
    task = TASKS.get(fields["architectures"][0].rpartition("For")[2])
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 3, "task_type": task} | options)
    module = peft.get_peft_model(base(source, fields), config).eval()
    torch.manual_seed(1)
    for tensor in module.parameters():
        tensor.data += tensor.requires_grad * torch.empty_like(tensor).uniform_(-0.3, 0.3)
    module.save_pretrained(folder)
    return module


def trained(model):
    arrays = fl.read(fl.state(model, trainable=True))
    moved = {path: x + randn(*x.shape, seed=i) / 4 for i, (path, x) in enumerate(arrays.items())}
    return fl.replace(model, moved)


def assert_opens_in_peft(model, folder, fields, source):
    save_adapter(folder, model)
    module = peft.PeftModel.from_pretrained(base(source, fields), folder)
    assert_same_outputs(model, module, fields)
    assert_same_outputs(from_pretrained(folder), module, fields)


@pytest.mark.parametrize("kind", NAMES)
def test_pefts_adapter_gives_the_same_outputs_here_and_back_there(kind, tmp_path):
    seed = [*NAMES].index(kind)
    fields, source = draw(kind, seed % 3), tmp_path / "base"
    before = in_numpy(theirs(publish(source, fields), fields))
    options = {"target_modules": "all-linear", "use_rslora": bool(seed % 2), "lora_dropout": 0.1}
    options |= {"exclude_modules": ["classifier"]} if "Token" in fields["architectures"][0] else {}
    module = published(tmp_path / "theirs", fields, source, **options)
    assert abs(in_numpy(theirs(module, fields))[0] - before[0]).max() > 0.01
    model = from_pretrained(tmp_path / "theirs")
    assert_same_outputs(model, module, fields)
    assert_equal(load_adapter(from_pretrained(source), tmp_path / "theirs"), model)
    assert_opens_in_peft(model, tmp_path / "back", fields, source)
    written = json.loads((tmp_path / "back/adapter_config.json").read_text())
    assert (written["r"], written["rank_pattern"], written["lora_dropout"]) == (2, {}, 0.1)


@pytest.mark.parametrize("kind", NAMES)
def test_our_adapter_gives_the_same_outputs_in_peft(kind, tmp_path):
    seed = [*NAMES].index(kind)
    fields, source = draw(kind, 3 if kind == "dinov2" else (seed + 1) % 3), tmp_path / "base"
    publish(source, fields)
    globs = ["**.q_proj", "**.v_proj", "blocks.layers.0.mlp"] if seed % 2 == 0 else []
    train = ["norm", "**.out_proj.bias"] if kind in ("bert", "gpt2") else ["tokens"] * (seed > 8)
    model = trained(fl.lora(from_pretrained(source), *globs, rank=3, alpha=5, train=train))
    assert_opens_in_peft(model, tmp_path / "ours", fields, source)


def test_one_part_of_a_fused_projection_may_be_adapted_and_another_trained_in_full(tmp_path):
    fields, source = draw("gpt2", 0), tmp_path / "base"
    publish(source, fields)
    model = trained(fl.lora(from_pretrained(source), "**.k_proj", train="**.q_proj"))
    assert_opens_in_peft(model, tmp_path / "ours", fields, source)


@pytest.mark.parametrize(
    ("kind", "tied", "options"),
    [
        ("llama", True, {"modules_to_save": ["embed_tokens"]}),
        ("llama", True, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama", True, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", True, {"target_modules": ["lm_head", "up_proj"]}),
        ("llama", False, {"modules_to_save": ["lm_head", "norm"], "layers_to_transform": [1]}),
        ("llama", False, {"target_modules": r".*\.0\..*_proj", "exclude_modules": ["k_proj"]}),
        ("qwen2", False, {"rank_pattern": {"1.self_attn.v_proj": 4}, "bias": "all"}),
        ("gpt2", True, {"alpha_pattern": {"c_attn": 7}, "modules_to_save": ["lm_head"]}),
    ],
)
def test_pefts_options_are_obeyed(kind, tied, options, tmp_path):
    fields, source = draw(kind, 1) | {"tie_word_embeddings": tied}, tmp_path / "base"
    publish(source, fields)
    module = published(tmp_path / "theirs", fields, source, **options)
    assert_same_outputs(model := from_pretrained(tmp_path / "theirs"), module, fields)
    if kind != "gpt2":  # which has no form with an output layer of its own
        assert_opens_in_peft(model, tmp_path / "back", fields, source)


@pytest.mark.parametrize(("kind", "task"), [*zip(ENCODERS[1:], TASKS, strict=False)])
def test_an_adapter_brings_its_head_to_a_base_without_one(kind, task, tmp_path):
    fields, source = draw(kind, 0) | {"num_labels": 2}, tmp_path / "base"
    publish(source, fields)
    fields["architectures"] = [f"{NAMES[kind]}For{task}"]
    module = published(tmp_path / "theirs", fields, source, target_modules=["value", "v_lin"])
    assert_same_outputs(model := from_pretrained(tmp_path / "theirs"), module, fields)
    assert_opens_in_peft(fl.freeze(model), tmp_path / "back", fields, source)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_transformers_opens_an_adapter_that_was_trained_on_a_quantised_base(kind, tmp_path):
    fields, source = draw(kind, 2), tmp_path / "base"
    publish(source, fields)
    model = trained(fl.lora(from_pretrained(source, bits=8), "blocks"))
    save_adapter(tmp_path / "ours", model)
    module = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    assert_same_outputs(from_pretrained(tmp_path / "ours"), module, fields)
    again = from_pretrained(tmp_path / "ours", bits=8)
    assert_close(again([[1, 2, 3]]), model([[1, 2, 3]]), 1e-4)


def test_a_vits_adapter_may_have_the_names_of_transformers_4(tmp_path):
    fields, source, folder = draw("vit", 1), tmp_path / "base", tmp_path / "theirs"
    publish(source, fields)
    module = published(folder, fields, source, target_modules=["q_proj"])
    tensors, config = folder / "adapter_model.safetensors", folder / "adapter_config.json"
    old = {
        key.replace(".layers.", ".encoder.layer.").replace("q_proj", "attention.query"): x
        for key, x in load_file(tensors).items()
    }
    save_file(old, tensors)
    config.write_text(config.read_text().replace("q_proj", "query"))
    assert_same_outputs(from_pretrained(folder), module, fields)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm = torch.nn.Linear(4, 6), torch.nn.BatchNorm1d(3)
        self.attention = torch.nn.MultiheadAttention(6, 2, batch_first=True)
        self.inner = torch.nn.ModuleDict({"fc": transformers.pytorch_utils.Conv1D(5, 6)})
        self.last = torch.nn.Linear(5, 2)

    def forward(self, x):
        x = self.norm(self.fc(x)) + self.fc.weight.sum()  # a weight that is also read by hand
        return self.last(
            self.inner["fc"](self.attention(x, x, x, need_weights=False)[0].contiguous()).tanh()
        )


@pytest.fixture(scope="module")
def traced():
    torch.manual_seed(0)
    module = Net().eval()
    return module, fl.trace_torch(module, torch.randn(2, 3, 4))


def test_lora_adapts_a_traced_module_by_its_names_and_merging_undoes_it(traced, tmp_path):
    model, x = traced[1], randn(5, 3, 4)
    adapted = fl.lora(model, rank=2)
    names = "fc", "attention.out_proj", "inner.fc", "last"
    assert [*fl.state(adapted, trainable=True)] == [
        f"{a}.{b}" for a in names for b in ("down", "up")
    ]
    assert_close(adapted(x), model(x), 1e-6)
    merged = fl.merge_lora(adapted := trained(adapted))
    assert jax.tree.structure(merged) == jax.tree.structure(model)
    twin = Net().eval()
    twin.load_state_dict({k: torch.tensor(x) for k, x in fl.read(fl.state(merged)).items()})
    assert_close(adapted(x), twin(torch.tensor(x)).detach().numpy(), 1e-4)
    assert abs(adapted(x) - model(x)).max() > 0.1
    assert_close(fl.activations(adapted, x, at=["last"])["last"], adapted(x))
    fl.save(tmp_path / "file", adapted)
    assert_close(fl.load(tmp_path / "file")(x), adapted(x))


def test_a_traced_module_learns_through_its_adapters_alone(traced):
    data = [(randn(8, 3, 4), randn(8, 3, 2))]

    def loss(model, x, y):
        return fl.mse(model(x), y)

    adapted = fl.lora(traced[1], "inner", "last")
    tuned = fl.train(loss, adapted, data, optax.adam(0.03), 40, progress=False)
    assert fl.evaluate(loss, tuned, data) < 0.8 * fl.evaluate(loss, adapted, data)
    assert_equal(tuned.last.layer, adapted.last.layer)


def test_a_traced_modules_adapter_goes_both_ways(traced, tmp_path):
    (module, model), x = traced, randn(5, 3, 4)
    adapted = trained(fl.lora(model, "inner", "last", rank=2, train="norm.weight"))
    save_adapter(tmp_path / "ours", adapted)
    twin = peft.PeftModel.from_pretrained(copy.deepcopy(module), tmp_path / "ours")
    assert_close(adapted(x), twin(torch.tensor(x)).detach().numpy(), 1e-4)

    config = peft.LoraConfig(target_modules=["last", "inner.fc"], modules_to_save=["norm"])
    twin = peft.get_peft_model(copy.deepcopy(module), config)
    optimizer = torch.optim.SGD(twin.parameters(), 1.0)
    twin.train()(torch.tensor(x)).sum().backward()
    optimizer.step()
    twin.eval().save_pretrained(tmp_path / "theirs")
    expected = twin(torch.tensor(x)).detach().numpy()
    assert_close(load_adapter(model, tmp_path / "theirs")(x), expected, 1e-4)
