"""Flux.jl's way of writing neural networks, in Python, on JAX."""

import typing as _typing

from fluxlike import models as models
from fluxlike.checkpoint import load, save
from fluxlike.compiling.loops import scan
from fluxlike.core.errors import CheckpointError, DeviceError, ShapeError, TrainingError
from fluxlike.core.layer import Layer
from fluxlike.core.other_names import advice as _advice
from fluxlike.data.loader import DataLoader
from fluxlike.data.padding import batchseq
from fluxlike.data.splits import kfolds, splitobs
from fluxlike.device import (
    allowscalar,
    backends,
    cpu,
    cpu_device,
    get_device,
    gpu,
    gpu_device,
    has_cudnn,
    has_gpu,
    memory,
    read,
    read_async,
    ready,
    to_cpu,
    to_gpu,
)
from fluxlike.distributed.shard import shard
from fluxlike.editing.casts import bf16, f16, f32, f64
from fluxlike.editing.destructure import destructure, restructure
from fluxlike.editing.freeze import freeze, testmode, thaw
from fluxlike.editing.replace import map_layers, replace
from fluxlike.editing.state import fmap, params, state
from fluxlike.inference.evaluate import evaluate
from fluxlike.inference.predict import predict
from fluxlike.inference.predictor import Predictor
from fluxlike.interop.flux import load_flux
from fluxlike.interop.onnx import dynamic, export_onnx
from fluxlike.interop.torch.modules import from_torch
from fluxlike.interop.torch.trace.entry import trace_torch
from fluxlike.interop.torch.weights import load_torch
from fluxlike.layers import (
    GRU,
    LSTM,
    RNN,
    AdaptiveMaxPool,
    AdaptiveMeanPool,
    AlphaDropout,
    BatchNorm,
    Bidirectional,
    Bilinear,
    Chain,
    Conv,
    ConvTranspose,
    CrossCor,
    Dense,
    DepthwiseConv,
    Dropout,
    Embedding,
    EmbeddingBag,
    Ensemble,
    GlobalMaxPool,
    GlobalMeanPool,
    GroupNorm,
    GRUCell,
    GRUv3,
    GRUv3Cell,
    InstanceNorm,
    LayerNorm,
    LSTMCell,
    Maxout,
    MaxPool,
    MeanPool,
    MultiHeadAttention,
    PairwiseFusion,
    Parallel,
    PixelShuffle,
    PReLU,
    Recurrence,
    Remat,
    RMSNorm,
    RNNCell,
    Scale,
    SkipConnection,
    SpectralNorm,
    Stack,
    Upsample,
    WeightNorm,
    activations,
    autosize,
    celu,
    elu,
    flatten,
    from_layout,
    gelu,
    gelu_erf,
    glu,
    hardsigmoid,
    hardswish,
    hardtanh,
    identity,
    initialstates,
    leakyrelu,
    lisht,
    logcosh,
    logsigmoid,
    logsoftmax,
    logsumexp,
    mish,
    normalise,
    outputsize,
    relu,
    relu6,
    selu,
    sigmoid,
    softmax,
    softplus,
    softshrink,
    softsign,
    summary,
    swish,
    tanh,
    tanhshrink,
    trelu,
)
from fluxlike.layers.initialisers import (
    glorot_normal,
    glorot_uniform,
    identity_init,
    kaiming_normal,
    kaiming_uniform,
    lecun_normal,
    ones,
    orthogonal,
    param,
    sparse_init,
    truncated_normal,
    zeros,
)
from fluxlike.layers.resize import grid_sample
from fluxlike.losses import (
    accuracy,
    binary_focal_loss,
    binarycrossentropy,
    crossentropy,
    dice_coeff_loss,
    focal_loss,
    hinge_loss,
    huber_loss,
    kldivergence,
    label_smoothing,
    logitbinarycrossentropy,
    logitcrossentropy,
    mae,
    masked_mean,
    mse,
    msle,
    poisson_loss,
    siamese_contrastive_loss,
    squared_hinge_loss,
    tversky_loss,
)
from fluxlike.metrics.report import Collect
from fluxlike.models.generate import generate, stream
from fluxlike.models.lora import lora, merge_lora
from fluxlike.models.quantize import quantize
from fluxlike.onehot import OneHotArray, onecold, onehotbatch
from fluxlike.passes.gradient import gradient, withgradient
from fluxlike.passes.in_training import in_training, record, recorded
from fluxlike.passes.jacobian import hessian, jacobian
from fluxlike.passes.transforms import vmap
from fluxlike.runtime.seeding import seed
from fluxlike.training.callbacks import Checkpoint, EarlyStopping, SaveBest
from fluxlike.training.history import History
from fluxlike.training.loggers import CSVLogger, TensorBoard
from fluxlike.training.optimise import by_path
from fluxlike.training.setting_up import adjust, setup
from fluxlike.training.stepping import trainstep
from fluxlike.training.sweeping import sweep
from fluxlike.training.trainer import Trainer, train
from fluxlike.training.updating import update

if _typing.TYPE_CHECKING:  # at run time, `onehot` is the module, which can be called as well
    from fluxlike.onehot import onehot
else:

    def __getattr__(name: str) -> _typing.NoReturn:
        raise AttributeError(f"module 'fluxlike' has no attribute {name!r}{_advice(name)}")


__version__ = "0.1.0"

__all__ = [
    "AdaptiveMaxPool", "AdaptiveMeanPool", "AlphaDropout", "BatchNorm", "Bidirectional", "Bilinear",
    "CSVLogger", "Chain", "Checkpoint", "CheckpointError", "Collect", "Conv", "ConvTranspose",
    "CrossCor", "DataLoader", "Dense", "DepthwiseConv", "DeviceError", "Dropout", "EarlyStopping",
    "Embedding", "EmbeddingBag", "Ensemble", "GRU", "GRUCell", "GRUv3", "GRUv3Cell",
    "GlobalMaxPool", "GlobalMeanPool", "GroupNorm", "History", "InstanceNorm", "LSTM", "LSTMCell",
    "Layer", "LayerNorm", "MaxPool", "Maxout", "MeanPool", "MultiHeadAttention", "OneHotArray",
    "PReLU", "PairwiseFusion", "Parallel", "PixelShuffle", "Predictor", "RMSNorm", "RNN", "RNNCell",
    "Recurrence", "Remat", "SaveBest", "Scale", "ShapeError", "SkipConnection", "SpectralNorm",
    "Stack", "TensorBoard", "Trainer", "TrainingError", "Upsample", "WeightNorm", "accuracy",
    "activations", "adjust", "allowscalar", "autosize", "backends", "batchseq", "bf16",
    "binary_focal_loss", "binarycrossentropy", "by_path", "celu", "cpu", "cpu_device",
    "crossentropy", "destructure", "dice_coeff_loss", "dynamic", "elu", "evaluate", "export_onnx",
    "f16", "f32", "f64", "flatten", "fmap", "focal_loss", "freeze", "from_layout", "from_torch",
    "gelu", "gelu_erf", "generate", "get_device", "glorot_normal", "glorot_uniform", "glu", "gpu",
    "gpu_device", "gradient", "grid_sample", "hardsigmoid", "hardswish", "hardtanh", "has_cudnn",
    "has_gpu", "hessian", "hinge_loss", "huber_loss", "identity", "identity_init", "in_training",
    "initialstates", "jacobian", "kaiming_normal", "kaiming_uniform", "kfolds", "kldivergence",
    "label_smoothing", "leakyrelu", "lecun_normal", "lisht", "load", "load_flux", "load_torch",
    "logcosh", "logitbinarycrossentropy", "logitcrossentropy", "logsigmoid", "logsoftmax",
    "logsumexp", "lora", "mae", "map_layers", "masked_mean", "memory", "merge_lora", "mish", "mse",
    "msle", "normalise", "onecold", "onehot", "onehotbatch", "ones", "orthogonal", "outputsize",
    "param", "params", "poisson_loss", "predict", "quantize", "read", "read_async", "ready",
    "record", "recorded", "relu", "relu6", "replace", "restructure", "save", "scan", "seed", "selu",
    "setup", "shard", "siamese_contrastive_loss", "sigmoid", "softmax", "softplus", "softshrink",
    "softsign", "sparse_init", "splitobs", "squared_hinge_loss", "state", "stream", "summary",
    "sweep", "swish", "tanh", "tanhshrink", "testmode", "thaw", "to_cpu", "to_gpu", "trace_torch",
    "train", "trainstep", "trelu", "truncated_normal", "tversky_loss", "update", "vmap",
    "withgradient", "zeros",
]  # fmt: skip
