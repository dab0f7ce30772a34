"""Our counterpart of each of PyTorch's standard layers, with its weights."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from fluxlike import layers
from fluxlike.core.layer import Layer
from fluxlike.core.paths import flatten
from fluxlike.editing.casts import bf16, f16, f64
from fluxlike.editing.freeze import freeze
from fluxlike.editing.replace import replace
from fluxlike.interop.torch.functions import pad_image, torch_adaptive_pool, torch_pixel_shuffle
from fluxlike.interop.torch.standard import Inexact, check_standard, kind_of
from fluxlike.interop.torch.weights import load_torch, source_keys
from fluxlike.layers.initialisers import zeros

Step = Callable[..., Any]

_PAD_MODES = {
    **{"ZeroPad": "constant", "ConstantPad": "constant"},
    **{"ReflectionPad": "reflect", "ReplicationPad": "edge", "CircularPad": "wrap"},
    **{"reflect": "reflect", "replicate": "edge", "circular": "wrap"},
}
_FUNCTIONS = {
    "Identity": layers.identity,
    "ReLU": layers.relu,
    "ReLU6": layers.relu6,
    "SELU": layers.selu,
    "SiLU": layers.swish,
    "Mish": layers.mish,
    "Sigmoid": layers.sigmoid,
    "Tanh": layers.tanh,
    "Softsign": layers.softsign,
    "LogSigmoid": layers.logsigmoid,
    "Hardsigmoid": layers.hardsigmoid,
    "Hardswish": layers.hardswish,
    "Tanhshrink": layers.tanhshrink,
}


def _require(module: Any, **settings: Any) -> None:
    """Refuse a module unless each setting has the given value, on every axis."""
    for name, value in settings.items():
        actual = getattr(module, name)
        if any(x != value for x in (actual if isinstance(actual, tuple | list) else [actual])):
            raise Inexact(f"{name}={actual!r} has no exact counterpart; only {name}={value!r} has")


def with_keyword(f: Step, default: Any, **setting: Any) -> Step:
    """A function with one keyword set, unless that is its default."""
    return f if [*setting.values()] == [default] else functools.partial(f, **setting)


def _per_axis(value: Any, rank: int) -> tuple:
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    return values * rank if len(values) == 1 else values


def _short(values: Any) -> Any:
    """One number in place of several equal ones, as a person would write it."""
    items = [_short(value) if isinstance(value, tuple) else value for value in values]
    return items[0] if len(set(items)) == 1 and not isinstance(items[0], tuple) else tuple(items)


def _filled(layer: Any, module: Any) -> Any:
    """A layer with the module's weights, in their type, and frozen where they are."""
    tensors = module.state_dict(keep_vars=True)
    types = {str(tensor.dtype) for tensor in tensors.values() if tensor.is_floating_point()}
    casts: Mapping[str, Step] = {"torch.float16": f16, "torch.bfloat16": bf16, "torch.float64": f64}
    for name in types & casts.keys():
        if casts[name] is not f64 or jax.dtypes.canonicalize_dtype(float).itemsize == 8:
            layer = casts[name](layer)
    layer = load_torch(layer, tensors)
    # An array is frozen if the tensors that it is made from are.
    trains = {name: tensor.requires_grad for name, tensor in module.named_parameters()}
    sources, frozen = source_keys(layer, tensors), []
    for use in flatten(layer)[1].uses:
        flags = {trains[key] for key in sources[use.path] if key in trains}
        if len(flags) > 1:
            raise Inexact(
                f"{' and '.join(sources[use.path])} become one array, but only one is frozen"
            )
        frozen += [use.path] if flags == {False} else []
    return freeze(layer, *frozen) if frozen else layer


def _convolution(m: Any, transposed: bool) -> list[Step]:
    if m.padding == "same":  # PyTorch puts the larger half at the high end
        totals = [(k - 1) * d for k, d in zip(m.kernel_size, m.dilation, strict=True)]
        pad = tuple((total // 2, total - total // 2) for total in totals)
    else:
        sizes = _per_axis(0 if m.padding == "valid" else m.padding, len(m.kernel_size))
        pad = tuple((size, size) for size in sizes)
    before: list[Step] = []
    if m.padding_mode != "zeros":
        before = [functools.partial(pad_image, pad=pad, mode=_PAD_MODES[m.padding_mode])]
    build: Any = layers.CrossCor
    if transposed:
        build = functools.partial(layers.ConvTranspose, outpad=_short(m.output_padding))
    layer = build(
        m.kernel_size, m.in_channels, m.out_channels, stride=_short(m.stride),
        pad=0 if before else _short(pad), dilation=_short(m.dilation), groups=m.groups,
        bias=m.bias is not None, init=zeros,
    )  # fmt: skip
    return [*before, _filled(layer, m)]


def _pool(m: Any, kind: str, rank: int) -> Step:
    window, stride, low = (
        _per_axis(x, rank) for x in (m.kernel_size, m.stride or m.kernel_size, m.padding)
    )
    high = low
    if kind == "AvgPool":
        _require(m, ceil_mode=False)
        if any(low):
            _require(m, count_include_pad=True)
        if rank > 1:
            _require(m, divisor_override=None)
    else:
        _require(m, dilation=1, return_indices=False)
        if m.ceil_mode:  # room for one more window, provided that it starts inside the input
            high = tuple(min(p + s, k) - 1 for p, s, k in zip(low, stride, window, strict=True))
    return (layers.MeanPool if kind == "AvgPool" else layers.MaxPool)(
        window,
        stride=None if stride == window else _short(stride),
        pad=_short(zip(low, high, strict=True)),
    )


def _adaptive_pool(m: Any, mean: bool, rank: int) -> Step:
    if not mean:
        _require(m, return_indices=False)
    size = _per_axis(m.output_size, rank)
    if set(size) == {1}:
        return layers.GlobalMeanPool() if mean else layers.GlobalMaxPool()
    return functools.partial(
        torch_adaptive_pool, size=size, reduction=jnp.mean if mean else jnp.max
    )


def _upsample(m: Any, rank: int | None) -> Step:
    factors = () if m.scale_factor is None else _per_axis(m.scale_factor, 1)
    whole = bool(factors) and all(float(factor).is_integer() for factor in factors)
    mode = "nearest" if m.mode == "nearest-exact" and whole else m.mode
    if mode not in ("nearest", "linear", "bilinear", "trilinear"):
        raise Inexact(f"mode={mode!r} has no counterpart; the nearest and linear modes have")
    if factors and not (whole or m.align_corners or m.recompute_scale_factor):
        raise Inexact(
            "with a fractional scale_factor PyTorch samples at other points than we do. "
            "Give it size=, or recompute_scale_factor=True"
        )
    options: dict[str, Any] = {} if mode == "nearest" else {"align_corners": bool(m.align_corners)}
    if factors:
        scale = [int(factor) if whole else factor for factor in factors]
        return layers.Upsample(mode, scale=_short(scale), **options)
    rank = {"linear": 1, "bilinear": 2, "trilinear": 3}.get(mode, rank)
    if isinstance(m.size, int) and rank is None:
        raise Inexact("its number of spatial axes is unknown. Pass an example")
    return layers.Upsample(mode, size=_per_axis(m.size, rank or 1), **options)


def _norm(m: Any, kind: str) -> Step:
    layer: Layer
    options = {"affine": m.weight is not None, "eps": m.eps}
    if kind == "GroupNorm":
        layer = layers.GroupNorm(m.num_channels, m.num_groups, **options)
    elif kind in ("LayerNorm", "RMSNorm"):
        size = m.normalized_shape if len(m.normalized_shape) > 1 else m.normalized_shape[0]
        if m.eps is None:  # PyTorch then takes the machine epsilon of float64 or float32
            wide = m.weight is not None and m.weight.element_size() == 8
            options["eps"] = 2.0 ** (-52 if wide else -23)
        if kind == "LayerNorm":
            options["bias"] = m.bias is not None or m.weight is None
        layer = getattr(layers, kind)(size, **options)
    else:
        tracks = m.running_mean is not None
        if tracks and not m.track_running_stats:
            raise Inexact(
                "track_running_stats was changed after it was built, so its statistics are only "
                "half used. Set that back, or set running_mean and running_var to None as well"
            )
        if tracks and m.momentum is None:
            raise Inexact("momentum=None, a cumulative average, has no counterpart. Set a number")
        layer = getattr(layers, kind)(
            m.num_features, track_stats=tracks, momentum=m.momentum if tracks else 0.1, **options
        )
    if getattr(m, "bias", None) is None and vars(layer)["bias"] is not None:
        layer = replace(layer, {"bias": None})
    return _filled(layer, m)


def _recurrent(m: Any, kind: str) -> Step:
    options: dict[str, Any] = {"bias": bool(m.bias), "init": zeros, "init_hidden": zeros}
    if kind.startswith("RNN"):
        options["activation"] = getattr(layers, m.nonlinearity)
    if kind.startswith("GRU"):
        options["hidden_bias"] = bool(m.bias)
    build = functools.partial(getattr(layers, kind), out_features=m.hidden_size, **options)
    if kind.endswith("Cell"):
        return _filled(build(m.input_size), m)
    _require(m, proj_size=0)
    stack: list[Step] = []
    for level in range(m.num_layers):
        size = m.hidden_size * (1 + m.bidirectional) if level else m.input_size
        if level and m.dropout:
            stack.append(layers.Dropout(m.dropout))
        forward = build(size)
        stack.append(layers.Bidirectional(forward, build(size)) if m.bidirectional else forward)
    return _filled(chained(stack), m)


def _attention(m: Any) -> Step:
    _require(m, kdim=m.embed_dim, vdim=m.embed_dim, add_zero_attn=False)
    if m.bias_k is not None:
        raise Inexact("add_bias_kv=True has no counterpart")
    options = {"heads": m.num_heads, "bias": m.in_proj_bias is not None, "dropout": m.dropout}
    return _filled(layers.MultiHeadAttention(m.embed_dim, init=zeros, **options), m)


def _encoder_layer(m: Any) -> Step:
    if hasattr(m.activation, "forward"):
        activation = _part(m.activation)
    elif getattr(m.activation, "__module__", "").startswith("torch") and (
        name := {"relu": "relu", "gelu": "gelu_erf"}.get(m.activation.__name__)
    ):
        activation = getattr(layers, name)
    else:
        raise Inexact("its activation is an unknown function. Give it a module, such as nn.SiLU()")
    attention = [_part(m.self_attn), _part(m.dropout1)]
    mlp = [_part(m.linear1), activation, *map(_part, (m.dropout, m.linear2, m.dropout2))]
    steps: list[Step] = []
    for body, norm in ((attention, _part(m.norm1)), (mlp, _part(m.norm2))):
        inner = layers.Chain(norm, *body) if m.norm_first else layers.Chain(*body)
        steps += [layers.SkipConnection(inner, jnp.add), *([] if m.norm_first else [norm])]
    return layers.Chain(*steps)


def _part(module: Any) -> Step:
    """The counterpart of a module inside a transformer, where features are last."""
    check_standard(module)
    kind, rank = kind_of(module)
    if rank or kind in ("PReLU", "GroupNorm", "BatchNorm"):
        raise Inexact(f"it holds a {type(module).__name__}, which takes time for channels there")
    return chained(counterpart(module, 3))


def chained(steps: list[Step]) -> Step:
    """Several steps as one."""
    return steps[0] if len(steps) == 1 else layers.Chain(*steps)


def _pointwise(m: Any, kind: str) -> Step | None:
    match kind:
        case "LeakyReLU":
            return with_keyword(layers.leakyrelu, 0.01, slope=m.negative_slope)
        case "ELU" | "CELU":
            return with_keyword(getattr(layers, kind.lower()), 1.0, alpha=m.alpha)
        case "GELU":
            return layers.gelu if m.approximate == "tanh" else layers.gelu_erf
        case "Softshrink":
            return with_keyword(layers.softshrink, 0.5, threshold=m.lambd)
        case "Threshold":
            _require(m, value=0)
            return with_keyword(layers.trelu, 1.0, threshold=m.threshold)
        case "Softplus":
            _require(m, beta=1, threshold=max(m.threshold, 20))
            return layers.softplus
        case "Hardtanh" if (m.min_val, m.max_val) == (0, 6):
            return layers.relu6
        case "Hardtanh":
            _require(m, min_val=-1, max_val=1)
            return layers.hardtanh
    return _FUNCTIONS.get(kind)


def counterpart(m: Any, ndim: int | None) -> list[Step]:
    """The steps that do a module's work in our layout, for an input with `ndim` axes if known."""
    kind, rank = kind_of(m)
    step: Step | None
    match kind:
        case "Conv" | "ConvTranspose":
            return _convolution(m, kind == "ConvTranspose")
        case "Linear":
            shape = m.weight.shape[::-1]
            step = _filled(layers.Dense(*shape, bias=m.bias is not None, init=zeros), m)
        case "Bilinear":
            shape = m.in1_features, m.in2_features, m.out_features
            step = _filled(layers.Bilinear(*shape, bias=m.bias is not None, init=zeros), m)
        case "Embedding":
            _require(m, max_norm=None, scale_grad_by_freq=False)
            step = layers.Embedding(*m.weight.shape, padding_idx=m.padding_idx, init=zeros)
            step = _filled(step, m)
        case "EmbeddingBag":
            _require(m, max_norm=None, scale_grad_by_freq=False, padding_idx=None)
            step = layers.EmbeddingBag(*m.weight.shape, reduction=getattr(jnp, m.mode), init=zeros)
            step = _filled(step, m)
        case "PReLU":
            step = _filled(layers.PReLU(m.num_parameters), m)
        case "BatchNorm" | "InstanceNorm" | "GroupNorm" | "LayerNorm" | "RMSNorm":
            step = _norm(m, kind)
        case "MaxPool" | "AvgPool" if rank:
            step = _pool(m, kind, rank)
        case "AdaptiveMaxPool" | "AdaptiveAvgPool" if rank:
            step = _adaptive_pool(m, kind == "AdaptiveAvgPool", rank)
        case "Upsample":
            step = _upsample(m, None if ndim is None else ndim - 2)
        case "PixelShuffle":
            step = functools.partial(torch_pixel_shuffle, factor=m.upscale_factor)
        case "PixelUnshuffle":
            step = functools.partial(torch_pixel_shuffle, factor=m.downscale_factor, inverse=True)
        case _ if kind in _PAD_MODES:
            if min(m.padding) < 0:
                raise Inexact("negative padding has no counterpart. Crop with a slice instead")
            pad = tuple(zip(m.padding[-2::-2], m.padding[::-2], strict=True))
            step = with_keyword(pad_image, "constant", mode=_PAD_MODES[kind])
            step = with_keyword(functools.partial(step, pad=pad), 0, value=getattr(m, "value", 0))
        case "Dropout":
            step = layers.Dropout(m.p, axis=(0, -1) if rank else None)
        case "AlphaDropout" | "FeatureAlphaDropout":
            step = layers.AlphaDropout(m.p, axis=None if kind == "AlphaDropout" else (0, -1))
        case "RNN" | "LSTM" | "GRU" | "RNNCell" | "LSTMCell" | "GRUCell":
            step = _recurrent(m, kind)
        case "MultiheadAttention":
            step = _attention(m)
        case "TransformerEncoderLayer":
            step = _encoder_layer(m)
        case "TransformerEncoder":
            step = layers.Chain(*map(_part, [*m.layers, *([] if m.norm is None else [m.norm])]))
        case _:
            step = _pointwise(m, kind)
    if step is None:
        raise Inexact(
            "it has no counterpart. Write the model with fluxlike's layers and your own, and fill "
            "it with load_torch"
        )
    return [step]
