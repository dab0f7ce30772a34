"""Each layer beside its twin in PyTorch, as the code that builds them, and the input's shape.

The shapes are fluxlike's, with the batch for the CPU. A GPU takes `GPU_FACTOR` times as many.
"""

from typing import NamedTuple

GPU_FACTOR = 16
ROWS, TEXT, STEPS, IMAGES = (512, 1024), (4, 256, 512), (16, 64, 256), (8, 56, 56, 64)


class Twins(NamedTuple):
    ours: str
    theirs: str
    shape: tuple[int, ...]
    kind: str = "values"  # or "images", whose channels PyTorch takes second, or "indices"


def _on_images(ours, theirs, shape=IMAGES):
    return Twins(ours, theirs, shape, "images")


TWINS = [
    Twins("Dense(1024, 1024)", "Linear(1024, 1024)", ROWS),
    Twins("Scale(1024)", "Own(lambda x, a, b: x * a + b, (1024,), (1024,))", ROWS),
    Twins("Bilinear(128, 128, 64)", "Call(Bilinear(128, 128, 64), 2)", (256, 128)),
    Twins("PReLU(1024)", "PReLU(1024)", ROWS),
    Twins("WeightNorm(Dense(1024, 1024))", "weight_norm(Linear(1024, 1024))", ROWS),
    Twins("SpectralNorm(Dense(1024, 1024))", "spectral_norm(Linear(1024, 1024))", ROWS),
    Twins("Embedding(30000, 256)", "Embedding(30000, 256)", (32, 256), "indices"),
    Twins("EmbeddingBag(30000, 256)", "EmbeddingBag(30000, 256)", (256, 32), "indices"),
    Twins("Dropout(0.1)", "Dropout(0.1)", TEXT),
    Twins("AlphaDropout(0.1)", "AlphaDropout(0.1)", TEXT),
    Twins("Chain(gelu_erf)", "GELU()", TEXT),
    Twins("Chain(softmax)", "Softmax(-1)", TEXT),
    Twins("LayerNorm(512)", "LayerNorm(512)", TEXT),
    Twins("RMSNorm(512)", "RMSNorm(512)", TEXT),
    _on_images("BatchNorm(64)", "BatchNorm2d(64)"),
    _on_images("GroupNorm(64, 8)", "GroupNorm(8, 64)"),
    _on_images("InstanceNorm(64)", "InstanceNorm2d(64)"),
    _on_images("Conv((3, 3), 64, 64, pad=1)", "Conv2d(64, 64, 3, padding=1)"),
    _on_images("CrossCor((1, 1), 64, 256)", "Conv2d(64, 256, 1)"),
    _on_images("Conv((3, 3), 64, 128, stride=2, pad=1)", "Conv2d(64, 128, 3, 2, 1)"),
    _on_images("Conv((3, 3), 64, 64, pad=2, dilation=2)", "Conv2d(64, 64, 3, 1, 2, 2)"),
    _on_images("Conv((7, 7), 3, 64, stride=2, pad=3)", "Conv2d(3, 64, 7, 2, 3)", (4, 224, 224, 3)),
    _on_images("Conv((3, 3), 64, 64, pad=1, groups=4)", "Conv2d(64, 64, 3, 1, 1, groups=4)"),
    _on_images(
        "Conv((3, 3), 128, 128, pad=1, groups=32)",
        "Conv2d(128, 128, 3, 1, 1, groups=32)",
        (4, 56, 56, 128),
    ),
    _on_images("Conv((5,), 128, 128, pad=2)", "Conv1d(128, 128, 5, padding=2)", (8, 1024, 128)),
    _on_images("Conv((3, 3, 3), 32, 32, pad=1)", "Conv3d(32, 32, 3, 1, 1)", (2, 16, 32, 32, 32)),
    _on_images("DepthwiseConv((3, 3), 64, 64, pad=1)", "Conv2d(64, 64, 3, 1, 1, groups=64)"),
    _on_images(
        "DepthwiseConv((5, 5), 64, 64, stride=2, pad=2)", "Conv2d(64, 64, 5, 2, 2, groups=64)"
    ),
    _on_images("DepthwiseConv((7, 7), 64, 64, pad=3)", "Conv2d(64, 64, 7, 1, 3, groups=64)"),
    _on_images("ConvTranspose((2, 2), 64, 32, stride=2)", "ConvTranspose2d(64, 32, 2, 2)"),
    _on_images(
        "ConvTranspose((4, 4), 64, 32, stride=2, pad=1)", "ConvTranspose2d(64, 32, 4, 2, 1)"
    ),
    _on_images("MaxPool((2, 2))", "MaxPool2d(2)"),
    _on_images("MaxPool((3, 3), stride=2, pad=1)", "MaxPool2d(3, 2, 1)"),
    _on_images("MeanPool((2, 2))", "AvgPool2d(2)"),
    _on_images("MeanPool((3, 3), stride=1, pad=1)", "AvgPool2d(3, 1, 1)"),
    _on_images("AdaptiveMaxPool((6, 6))", "AdaptiveMaxPool2d(6)"),
    _on_images("AdaptiveMeanPool((6, 6))", "AdaptiveAvgPool2d(6)"),
    _on_images("GlobalMaxPool()", "AdaptiveMaxPool2d(1)"),
    _on_images("GlobalMeanPool()", "AdaptiveAvgPool2d(1)"),
    _on_images("Upsample(scale=2)", "Upsample(scale_factor=2)"),
    _on_images(
        "Upsample('bilinear', scale=2)", "Upsample(None, 2, 'bilinear', align_corners=True)"
    ),
    _on_images("PixelShuffle(2)", "PixelShuffle(2)"),
    # Tiny and odd sizes: an input smaller than its kernel, one row, odd channels, long kernels.
    _on_images("Conv((3, 3), 512, 512, pad=1)", "Conv2d(512, 512, 3, 1, 1)", (32, 2, 2, 512)),
    _on_images("Conv((3, 3), 256, 256, pad=1)", "Conv2d(256, 256, 3, 1, 1)", (32, 1, 1, 256)),
    _on_images(
        "Conv((3, 3), 256, 512, stride=2, pad=1)", "Conv2d(256, 512, 3, 2, 1)", (32, 4, 4, 256)
    ),
    _on_images("Conv((3, 3), 256, 256, pad=1)", "Conv2d(256, 256, 3, 1, 1)", (32, 4, 4, 256)),
    _on_images("Conv((7, 7), 96, 96, pad=3)", "Conv2d(96, 96, 7, 1, 3)", (16, 3, 5, 96)),
    _on_images("Conv((3, 3), 128, 128, pad=1)", "Conv2d(128, 128, 3, 1, 1)", (1, 14, 14, 128)),
    _on_images("Conv((3, 3), 37, 53, pad=1)", "Conv2d(37, 53, 3, 1, 1)", (7, 29, 31, 37)),
    _on_images("Conv((5, 5), 3, 6)", "Conv2d(3, 6, 5)", (64, 32, 32, 3)),
    _on_images("Conv((3, 3), 1, 32, pad=1)", "Conv2d(1, 32, 3, 1, 1)", (64, 28, 28, 1)),
    _on_images("Conv((3, 3), 32, 1, pad=1)", "Conv2d(32, 1, 3, 1, 1)", (8, 64, 64, 32)),
    _on_images("Conv((16, 16), 3, 192, stride=16)", "Conv2d(3, 192, 16, 16)", (8, 224, 224, 3)),
    _on_images("Conv((251,), 1, 64)", "Conv1d(1, 64, 251)", (8, 4000, 1)),
    _on_images("Conv((65,), 32, 32, pad=32)", "Conv1d(32, 32, 65, 1, 32)", (8, 1000, 32)),
    _on_images("Conv((400,), 1, 80, stride=160)", "Conv1d(1, 80, 400, 160)", (8, 16000, 1)),
    _on_images(
        "DepthwiseConv((31,), 256, 256, pad=15)",
        "Conv1d(256, 256, 31, 1, 15, groups=256)",
        (8, 400, 256),
    ),
    _on_images(
        "DepthwiseConv((101,), 64, 64, pad=50)",
        "Conv1d(64, 64, 101, 1, 50, groups=64)",
        (8, 400, 64),
    ),
    _on_images(
        "DepthwiseConv((7, 7), 768, 768, pad=3)",
        "Conv2d(768, 768, 7, 1, 3, groups=768)",
        (16, 2, 2, 768),
    ),
    _on_images("ConvTranspose((4, 4), 100, 512)", "ConvTranspose2d(100, 512, 4)", (64, 1, 1, 100)),
    _on_images(
        "ConvTranspose((4, 4), 512, 256, stride=2, pad=1)",
        "ConvTranspose2d(512, 256, 4, 2, 1)",
        (16, 2, 2, 512),
    ),
    _on_images("BatchNorm(512)", "BatchNorm2d(512)", (32, 2, 2, 512)),
    _on_images("BatchNorm(3)", "BatchNorm2d(3)", (16, 63, 65, 3)),
    _on_images("MaxPool((3,), stride=2)", "MaxPool1d(3, 2)", (8, 1001, 37)),
    Twins("Dense(1023, 517)", "Linear(1023, 517)", (1, 1023)),
    Twins("Dense(37, 1)", "Linear(37, 1)", (4097, 37)),
    Twins("LayerNorm(37)", "LayerNorm(37)", (4097, 37)),
    Twins("LSTM(32, 256)", "Call(LSTM(32, 256, batch_first=True))", (64, 100, 32)),
    Twins("LSTM(37, 53)", "Call(LSTM(37, 53, batch_first=True))", (1, 200, 37)),
    Twins(
        "MultiHeadAttention(36, heads=3, bias=True)",
        "Call(MultiheadAttention(36, 3, batch_first=True), 3, need_weights=False)",
        (33, 7, 36),
    ),
    Twins("RNN(256, 256)", "Call(RNN(256, 256, batch_first=True))", STEPS),
    Twins("LSTM(256, 256)", "Call(LSTM(256, 256, batch_first=True))", STEPS),
    Twins("GRU(256, 256)", "Call(GRU(256, 256, batch_first=True))", STEPS),
    Twins("GRUv3(256, 256)", "Call(GRU(256, 256, batch_first=True))", STEPS),
    Twins(
        "Bidirectional(LSTM(256, 256), LSTM(256, 256))",
        "Call(LSTM(256, 256, batch_first=True, bidirectional=True))",
        STEPS,
    ),
    Twins("RNNCell(256, 256)", "RNNCell(256, 256)", (256, 256)),
    Twins("LSTMCell(256, 256)", "Call(LSTMCell(256, 256))", (256, 256)),
    Twins("GRUCell(256, 256)", "GRUCell(256, 256)", (256, 256)),
    Twins(
        "MultiHeadAttention(512, bias=True)",
        "Call(MultiheadAttention(512, 8, batch_first=True), 3, need_weights=False)",
        TEXT,
    ),
    Twins(
        "MultiHeadAttention(512, bias=True, dropout=0.1)",
        "Call(MultiheadAttention(512, 8, 0.1, batch_first=True), 3, need_weights=False)",
        TEXT,
    ),
]
