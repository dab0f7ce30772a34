"""The built-in layers and activation functions, one file a family."""

from fluxlike.layers.activation_functions import (
    celu,
    elu,
    gelu,
    gelu_erf,
    glu,
    hardsigmoid,
    hardswish,
    hardtanh,
    identity,
    leakyrelu,
    lisht,
    logcosh,
    logsigmoid,
    logsoftmax,
    logsumexp,
    mish,
    relu,
    relu6,
    selu,
    sigmoid,
    softmax,
    softplus,
    softshrink,
    softsign,
    swish,
    tanh,
    tanhshrink,
    trelu,
)
from fluxlike.layers.attention import MultiHeadAttention
from fluxlike.layers.autosizing import autosize
from fluxlike.layers.basic import Bilinear, Dense, PReLU, Scale
from fluxlike.layers.cells import GRUCell, GRUv3Cell, LSTMCell, RNNCell
from fluxlike.layers.containers import (
    Chain,
    Maxout,
    PairwiseFusion,
    Parallel,
    Remat,
    SkipConnection,
)
from fluxlike.layers.conv import Conv, ConvTranspose, CrossCor, DepthwiseConv
from fluxlike.layers.dropout import AlphaDropout, Dropout
from fluxlike.layers.embedding import Embedding, EmbeddingBag
from fluxlike.layers.norm import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm, normalise
from fluxlike.layers.outputs import activations
from fluxlike.layers.pool import (
    AdaptiveMaxPool,
    AdaptiveMeanPool,
    GlobalMaxPool,
    GlobalMeanPool,
    MaxPool,
    MeanPool,
)
from fluxlike.layers.recurrent import (
    GRU,
    LSTM,
    RNN,
    Bidirectional,
    GRUv3,
    Recurrence,
    initialstates,
)
from fluxlike.layers.resize import PixelShuffle, Upsample
from fluxlike.layers.shapes import flatten, from_layout
from fluxlike.layers.stacked import Ensemble, Stack
from fluxlike.layers.summaries import outputsize, summary
from fluxlike.layers.weight_norms import SpectralNorm, WeightNorm

__all__ = [
    "AdaptiveMaxPool", "AdaptiveMeanPool", "AlphaDropout", "BatchNorm", "Bidirectional", "Bilinear",
    "Chain", "Conv", "ConvTranspose", "CrossCor", "Dense", "DepthwiseConv", "Dropout", "Embedding",
    "EmbeddingBag", "Ensemble", "GRU", "GRUCell", "GRUv3", "GRUv3Cell", "GlobalMaxPool",
    "GlobalMeanPool", "GroupNorm", "InstanceNorm", "LSTM", "LSTMCell", "LayerNorm", "MaxPool",
    "Maxout", "MeanPool", "MultiHeadAttention", "PReLU", "PairwiseFusion", "Parallel",
    "PixelShuffle", "RMSNorm", "RNN", "RNNCell", "Recurrence", "Remat", "Scale", "SkipConnection",
    "SpectralNorm", "Stack", "Upsample", "WeightNorm", "activations", "autosize", "celu", "elu",
    "flatten", "from_layout", "gelu", "gelu_erf", "glu", "hardsigmoid", "hardswish", "hardtanh",
    "identity", "initialstates", "leakyrelu", "lisht", "logcosh", "logsigmoid", "logsoftmax",
    "logsumexp", "mish", "normalise", "outputsize", "relu", "relu6", "selu", "sigmoid", "softmax",
    "softplus", "softshrink", "softsign", "summary", "swish", "tanh", "tanhshrink", "trelu",
]  # fmt: skip
