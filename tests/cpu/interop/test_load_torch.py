"""`load_torch` and `pretrained=` without PyTorch: its formulas are written out in NumPy."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import fluxlike as fl
from tests.helpers import assert_close, assert_equal, assert_on, python, randn


def linear(name, inputs, outputs):
    return {f"{name}.weight": randn(outputs, inputs), f"{name}.bias": randn(outputs)}


def pointwise_conv(name, inputs, outputs):
    return {f"{name}.weight": randn(outputs, inputs, 1, 1), f"{name}.bias": randn(outputs)}


def apply(weights, name, x):
    weight = weights[f"{name}.weight"]
    return x @ weight.reshape(weight.shape[:2]).T + weights[f"{name}.bias"]


def flat_as_in_torch(image):
    return np.moveaxis(image, -1, 1).reshape(len(image), -1)


@pytest.mark.parametrize(("layer", "own"), [(fl.CrossCor, [1, 2]), (fl.Conv, [2, 3])])
def test_a_torch_kernel_gives_torchs_answer_in_either_convolution(layer, own):
    x, model = np.array([1.0, 2, 3]).reshape(1, 3, 1), layer((2,), 1, 1, bias=False)
    assert fl.replace(model, {"weight": [[[1.0]], [[0.0]]]})(x).ravel().tolist() == own
    assert fl.load_torch(model, {"weight": np.array([[[1.0, 0]]])})(x).ravel().tolist() == [1, 2]


def test_numbered_modules_are_matched_in_numeric_order():
    weights, x = linear("10", 3, 3) | linear("2", 3, 3), randn(4, 3)
    weights["10.weight"] = randn(3, 3, seed=1)
    model = fl.load_torch(fl.Chain(fl.Chain(fl.Dense(3, 3, fl.relu)), fl.Dense(3, 3)), weights)
    assert_close(model(x), apply(weights, "10", np.maximum(apply(weights, "2", x), 0)))


@pytest.mark.parametrize(
    "rename",
    [
        {"net": "", "net.fc": "layers.head", "aux": None},
        lambda key: None if "aux" in key else key.replace("net.", "").replace("fc", "head"),
    ],
)
def test_rename_moves_and_drops_keys(rename):
    weights = linear("net.body", 3, 4) | linear("net.fc", 4, 2) | linear("aux", 4, 1)
    model = fl.load_torch(
        fl.Chain(body=fl.Dense(3, 4), head=fl.Dense(4, 2)), weights, rename=rename
    )
    x = randn(5, 3)
    assert_close(model(x), apply(weights, "net.fc", apply(weights, "net.body", x)))


def test_a_rename_that_matches_nothing_or_merges_two_keys_is_an_error():
    model, weights = fl.Chain(a=fl.Dense(3, 3)), linear("a", 3, 3) | linear("ab", 3, 3)
    with pytest.raises(fl.CheckpointError, match=r"\['abc'\].*a\.weight"):
        fl.load_torch(model, weights, rename={"abc": None})
    with pytest.raises(fl.CheckpointError, match=r"a\.weight and ab\.weight"):
        fl.load_torch(model, weights, rename={"ab": "a"})


def test_one_error_lists_all_that_is_missing_unused_or_misshapen():
    model = fl.Chain(a=fl.Dense(3, 4), b=fl.Dense(4, 2), c=fl.PReLU())
    weights = linear("a", 3, 4) | {"b.weight": randn(4, 2), "c.weight": np.array([1])}
    with pytest.raises(fl.CheckpointError) as error:
        fl.load_torch(model, weights | {"extra.weight": randn(1)})
    assert str(error.value).splitlines()[1:-1] == [
        "  layers.b.weight: needs b.weight to have shape (2, 4), not (4, 2)",
        "  missing: layers.b.bias",
        "  layers.c.weight: holds float32, but c.weight holds int64",
        "  unused: extra.weight",
    ]


def test_a_loaded_model_keeps_its_structure_type_device_and_frozen_parts(move):
    model = move(fl.freeze(fl.bf16(fl.Chain(fl.Dense(3, 4), fl.Dense(4, 2))), "layers.0"))
    loaded = fl.load_torch(model, linear("0", 3, 4) | linear("1", 4, 2))
    assert jax.tree.structure(loaded) == jax.tree.structure(model)
    assert [p.dtype for p in fl.params(loaded)] == [jnp.bfloat16] * 2
    assert_on(loaded, move)


def test_a_tied_array_needs_one_key_and_refuses_two_that_differ():
    shared, weights = fl.Dense(2, 2), linear("b", 2, 2)
    model = fl.Chain(a=shared, b=shared)
    for given in (weights, weights | linear("a", 2, 2)):
        assert_equal(fl.params(fl.load_torch(model, given)), [randn(2, 2).T, randn(2)])
    with pytest.raises(fl.CheckpointError, match=r"layers\.b\.bias: is tied to layers\.a\.bias"):
        fl.load_torch(model, weights | linear("a", 2, 2) | {"a.bias": np.zeros(2)})


class Net(fl.Layer):
    def __init__(self):
        self.fc = fl.Dense(24, 2)
        self.conv = fl.Conv((1, 1), 3, 4)
        self.gain = fl.param((2,), fl.ones)

    def __call__(self, x):
        return self.gain[None] * self.fc(fl.flatten(self.conv(x)))


class Excite(fl.Layer):
    def __init__(self):
        self.gate = fl.Chain(fl.GlobalMeanPool(), fl.Dense(4, 4, fl.sigmoid))

    def __call__(self, x):
        return x * self.gate(x)


def test_a_dense_layer_after_flatten_reads_the_channels_in_torchs_order():
    weights, x = pointwise_conv("0", 3, 4) | linear("3", 24, 2), randn(5, 2, 3, 3)
    model = fl.Chain(fl.Conv((1, 1), 3, 4), fl.flatten, fl.Dropout(0.5), fl.Dense(24, 2))
    expected = apply(weights, "3", flat_as_in_torch(apply(weights, "0", x)))
    assert_close(fl.load_torch(model, weights)(x), expected)


def test_a_flatten_in_the_users_own_code_must_be_declared():
    weights = pointwise_conv("conv", 3, 4) | linear("fc", 24, 2) | {"gain": randn(2)}
    with pytest.raises(fl.CheckpointError, match=r"flattened=\{'fc': \.\.\.\}"):
        fl.load_torch(Net(), weights)
    x = randn(5, 2, 3, 3)
    expected = randn(2) * apply(weights, "fc", flat_as_in_torch(apply(weights, "conv", x)))
    assert_close(fl.load_torch(Net(), weights, flattened={"fc": 4})(x), expected)
    with pytest.raises(ValueError, match="24 features, which 5 channels"):
        fl.load_torch(Net(), weights, flattened={"fc": 5})
    with pytest.raises(ValueError, match="'fc1' matches nothing"):
        fl.load_torch(Net(), weights, flattened={"fc1": 4})


def test_a_flattened_input_must_be_declared_if_it_may_be_in_colour():
    fl.load_torch(fl.Chain(fl.flatten, fl.Dense(784, 2)), linear("1", 784, 2))
    model, weights, x = fl.Chain(fl.flatten, fl.Dense(48, 2)), linear("1", 48, 2), randn(2, 4, 4, 3)
    with pytest.raises(fl.CheckpointError, match=r"flattened=\{'layers.1': \.\.\.\}"):
        fl.load_torch(model, weights)
    loaded = fl.load_torch(model, weights, flattened={"layers.1": 3})
    assert_close(loaded(x), apply(weights, "1", flat_as_in_torch(x)))


@pytest.mark.parametrize(
    ("tail", "message"),
    [
        (lambda: [jnp.sin, fl.PixelShuffle(2)], r"layers\.2: PixelShuffle\(2\).*one Chain"),
        (lambda: [fl.flatten, fl.GroupNorm(8, 2)], r"layers\.2: GroupNorm.*flattened image"),
        (lambda: [fl.flatten, fl.SkipConnection(fl.Dense(8, 8), jnp.add)], "flattened image"),
        (lambda: [lambda x: x.reshape(len(x), -1), fl.Dense(8, 2)], r"\{'layers.2': ...\}"),
        (lambda: [Excite(), fl.flatten, fl.Dense(8, 2)], r"\{'layers.3': ...\}"),
        (lambda: [fl.GRUv3(4, 2)], "GRUv3Cell.*hidden_bias=True"),
        (lambda: [fl.SpectralNorm(fl.Dense(4, 2))], "SpectralNorm.*remove the spectral norm"),
    ],
)
def test_what_weights_cannot_make_equal_is_refused(tail, message):
    with pytest.raises(fl.CheckpointError, match=message):
        fl.load_torch(fl.Chain(fl.Conv((1, 1), 3, 4), *tail()), {})


def test_a_gru_needs_room_for_torchs_second_bias_unless_that_is_zero():
    weights = {"weight_ih": randn(6, 3), "weight_hh": randn(6, 2), "bias_ih": randn(6)}
    with pytest.raises(fl.CheckpointError, match="hidden_bias=True"):
        fl.load_torch(fl.GRUCell(3, 2), weights | {"bias_hh": np.ones(6)})
    second = np.array([1.0, 2, 3, 4, 0, 0])
    assert_close(
        fl.load_torch(fl.GRUCell(3, 2), weights | {"bias_hh": second}).bias, randn(6) + second
    )


@pytest.mark.parametrize("dtype", [np.float64, np.float16, "bfloat16"])
def test_a_file_in_any_float_type_loads(tmp_path, dtype):
    save_file({"weight": np.array([[1.5, -2]], dtype)}, tmp_path / "w.safetensors")
    model = fl.load_torch(fl.Dense(2, 1, bias=False), tmp_path / "w.safetensors")
    assert_equal(model.weight, np.array([[1.5], [-2]], np.float32))


def test_a_bfloat16_file_loads_without_importing_torch(tmp_path):
    save_file({"weight": np.array([0.5], jnp.bfloat16)}, tmp_path / "w.safetensors")
    code = "import sys, fluxlike as fl; model = fl.load_torch(fl.PReLU(), sys.argv[1]); "
    code += "print(model.weight, 'torch' in sys.modules)"
    assert python("-c", code, tmp_path / "w.safetensors").strip() == "[0.5] False"


def test_other_things_than_weights_are_named(tmp_path):
    model, path = fl.Dense(2, 2), tmp_path / "w"
    save_file(linear("a", 2, 2), path)
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(fl.CheckpointError, match="truncated"):
        fl.load_torch(model, path)
    path.write_bytes(b"PK\x03\x04" + bytes(20))
    with pytest.raises(fl.CheckpointError, match=r"torch\.load"):
        fl.load_torch(model, path)
    with pytest.raises(TypeError, match=r"weights\['model'\].*state dict inside"):
        fl.load_torch(model, {"model": linear("a", 2, 2)})
    with pytest.raises(TypeError, match="use load_torch"):
        fl.from_torch(linear("a", 2, 2))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "llama"}, "model_type='llama'"),
        ({"activation_function": "relu"}, "activation_function='relu'"),
        ({"n_inner": 100}, "n_inner=100"),
        ({"scale_attn_weights": False}, "scale_attn_weights"),
        ({"scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx"),
        ({"tie_word_embeddings": False}, "tie_word_embeddings"),
        ({"n_layer": 2}, "has depth=2, not 1"),
        ({}, "lacks model.safetensors"),
    ],
)
def test_a_gpt2_that_is_not_ours_is_refused(tmp_path, config, message):
    small = {"model_type": "gpt2", "vocab_size": 9, "n_embd": 8, "n_head": 2, "n_layer": 1}
    (tmp_path / "config.json").write_text(json.dumps(small | config))
    with pytest.raises(ValueError, match=message):
        fl.models.gpt2(depth=1, pretrained=tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architecture": "resnet34"}, "not a plain ResNet-18.*'resnet34'"),
        ({"architecture": "resnet18d"}, "'resnet18d'"),
        ({"architecture": "resnet18", "global_pool": "max"}, "global_pool='max'"),
        ({"architecture": "resnet18", "model_args": {"output_stride": 8}}, "output_stride"),
        ({"model_type": "resnet", "depths": [3, 4, 6, 3]}, r"depths=\[3, 4, 6, 3\]"),
    ],
)
def test_a_resnet_that_is_not_ours_is_refused(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(fl.CheckpointError, match=message):
        fl.models.resnet(18, pretrained=str(tmp_path))


def test_pretrained_must_be_a_name_or_a_folder_with_a_config(tmp_path):
    with pytest.raises(TypeError, match="timm/resnet18"):
        fl.models.resnet(18, pretrained=True)
    with pytest.raises(FileNotFoundError, match="not a folder"):
        fl.models.gpt2(pretrained=str(tmp_path / "absent"))
    with pytest.raises(fl.CheckpointError, match=r"no config\.json"):
        fl.models.gpt2(pretrained=tmp_path)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(fl.CheckpointError, match="not valid JSON"):
        fl.models.gpt2(pretrained=tmp_path)
