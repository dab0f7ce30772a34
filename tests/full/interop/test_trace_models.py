"""`trace_torch` on whole architectures. Tracing checks both modes on the example; these go on."""

import numpy as np
import pytest

import fluxlike as fl
from tests.full.interop import trace_cases
from tests.full.interop.trace_cases import assert_same_output, nn, torch

transformers = pytest.importorskip("transformers")
WIDTHS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WIDTHS |= {"intermediate_size": 32}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def built(name, **settings):
    config = getattr(transformers, f"{name}Config")(**settings)
    return transformers.AutoModel.from_config(config)


def tokens(batch, length):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, 1 + length // 2 :] = 0
    return {"input_ids": torch.randint(1, 50, (batch, length)), "attention_mask": mask}


@pytest.mark.parametrize(
    "make", [trace_cases.resnet, trace_cases.mobilenet, trace_cases.densenet, trace_cases.unet]
)
def test_a_convolutional_net_takes_other_batches_and_sizes(make):
    module = make()
    module(torch.randn(4, 3, 16, 16))  # so that the statistics are not 0 and 1
    model = fl.trace_torch(module, torch.randn(1, 3, 16, 16))
    assert_same_output(model, module, torch.randn(3, 3, 24, 20))
    assert_same_output(model, module, torch.randn(1, 3, 16, 16))


IMAGE_MODELS = {
    "ConvNext": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2, "drop_path_rate": 0.2},
    "EfficientNet": {"width_coefficient": 0.25, "depth_coefficient": 1.0, "hidden_dim": 320}
    | {"kernel_sizes": [3, 5], "in_channels": [32, 16], "out_channels": [16, 24], "strides": [1, 2]}
    | {"num_block_repeats": [1, 2], "expand_ratios": [1, 6], "initializer_range": 0.5},
    "Swin": {"embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4}
    | {"image_size": 32},
    "ViT": WIDTHS | {"image_size": 32, "patch_size": 8},
}


@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_an_image_model_of_transformers_takes_another_batch(name):
    module = built(name, **IMAGE_MODELS[name])
    model = fl.trace_torch(module, pixel_values=torch.randn(2, 3, 32, 32))
    assert_same_output(model, module, torch.randn(3, 3, 32, 32))


def test_bert_takes_other_sizes_and_exports_with_them_free(tmp_path):
    module = built("Bert", vocab_size=50, max_position_embeddings=32, **WIDTHS)
    model = fl.trace_torch(module, **tokens(2, 6))
    for sizes in (3, 32), (1, 1):
        assert_same_output(model, module, **tokens(*sizes))
    with pytest.raises(fl.ShapeError, match=r"input_ids.shape\[1\] is 33"):
        model(**tokens(2, 33))
    with pytest.raises(ValueError, match=r"word_embeddings.*index 50 is out of range"):
        model(np.full((2, 3), 50), np.ones((2, 3), int))

    onnxruntime = pytest.importorskip("onnxruntime")
    ids, mask = (fl.dynamic(x.numpy(), length=1) for x in tokens(2, 6).values())
    fl.export_onnx(tmp_path / "bert.onnx", model, ids, attention_mask=mask)
    ids, mask = (x.int() for x in tokens(3, 11).values())
    session = onnxruntime.InferenceSession(tmp_path / "bert.onnx")
    feed = {"input": ids.numpy(), "attention_mask": mask.numpy()}
    (y,) = session.run(["output_last_hidden_state"], feed)
    np.testing.assert_allclose(y, module(ids, mask).last_hidden_state.detach(), atol=1e-4)


def test_t5_has_a_length_for_each_side_and_keeps_its_ties():
    module = built("T5", vocab_size=50, d_model=16, d_kv=4, d_ff=32, num_layers=1, num_heads=2)

    def inputs(batch, length, answer):
        return tokens(batch, length) | {"decoder_input_ids": tokens(batch, answer)["input_ids"]}

    with pytest.raises(TypeError, match="use_cache=False"):
        fl.trace_torch(module, **inputs(2, 6, 4))
    model = fl.trace_torch(module, **inputs(2, 6, 4), use_cache=False)
    assert_same_output(model, module, **inputs(3, 9, 12), use_cache=False)
    assert model.shared.weight is model.decoder.embed_tokens.weight
    assert len(fl.params(model)) == len(list(module.parameters()))


def test_llama_takes_other_lengths():
    module = built("Llama", vocab_size=50, num_key_value_heads=1, **WIDTHS)
    model = fl.trace_torch(module, **tokens(1, 6), use_cache=False)
    assert_same_output(model, module, **tokens(3, 9), use_cache=False)


def test_whispers_encoder_takes_another_batch():
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{k}": n for side in ("encoder", "decoder") for k, n in sides.items()}
    module = built("Whisper", d_model=8, num_mel_bins=4, max_source_positions=6, **sizes).encoder
    model = fl.trace_torch(module, torch.randn(1, 4, 12))
    assert_same_output(model, module, torch.randn(3, 4, 12))
    assert "embed_positions.weight" in str(fl.state(model).keys())


@pytest.mark.parametrize(
    "code",
    [
        "nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True, dropout=0.3)",
        "nn.LSTM(3, 4, proj_size=2, bias=False)",
        "nn.GRU(3, 4, 2)",
        "nn.RNN(3, 4, nonlinearity='relu', bidirectional=True)",
        "nn.RNN(3, 4, bias=False)",
        "nn.TransformerEncoderLayer(3, 1, 8, batch_first=True)",
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_sequence_layer_takes_other_lengths(code):
    module = eval(code, {"nn": nn})
    model = fl.trace_torch(module, torch.randn(2, 5, 3))
    for shape in (4, 9, 3), (1, 1, 3):
        assert_same_output(model, module, torch.randn(shape))


def test_an_lstm_takes_a_state():
    def inputs(length, batch):
        return torch.randn(length, batch, 3), tuple(torch.randn(2, 2, batch, 4))

    module = nn.LSTM(3, 4, 2)
    assert_same_output(fl.trace_torch(module, *inputs(5, 3)), module, *inputs(7, 2))
