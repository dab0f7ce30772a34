"""Comparing what a file tells of a layer, besides its arrays, with our layer."""

import math
from collections.abc import Iterator
from typing import Any

from fluxlike import layers
from fluxlike.core.names import code, name_of
from fluxlike.interop.feature_order import CONVOLUTIONS
from fluxlike.interop.flux.records import Record, described, spelled

_ACTIVATIONS = """celu elu gelu gelu_erf hardsigmoid hardswish hardtanh identity leakyrelu lisht
    logcosh logsigmoid logsoftmax mish relu relu6 selu sigmoid softmax softplus softshrink softsign
    swish tanh tanhshrink trelu""".split()
_JULIA_MODULES = ("Base", "NNlib", "Statistics")
_JULIA_FUNCTIONS = {
    **{name: name for name in _ACTIVATIONS},
    **{"σ": "sigmoid", "logσ": "logsigmoid", "hardσ": "hardsigmoid"},  # noqa: RUF001
    **{"sigmoid_fast": "sigmoid", "tanh_fast": "tanh", "gelu_tanh": "gelu"},
    **{"+": "jnp.add", "-": "jnp.subtract", "*": "jnp.multiply"},
    **{"max": "jnp.maximum", "min": "jnp.minimum", "maximum": "jnp.max", "minimum": "jnp.min"},
    **{"mean": "jnp.mean", "sum": "jnp.sum"},
}
_JAX_FUNCTIONS = {
    **{f"jax.nn.{name}": name for name in _ACTIVATIONS},
    **{"jnp.tanh": "tanh", "jax.nn.silu": "swish", "jax.nn.leaky_relu": "leakyrelu"},
    "jax.nn.log_softmax": "logsoftmax",
}

# Our attribute for each field that has a value for each spatial axis.
_PER_AXIS = {
    "k": "window",
    "stride": "stride",
    "dilation": "dilation",
    "outpad": "outpad",
    "out": "size",
    "scale": "scale",
}
_COUNTS = {"groups": "groups", "G": "groups", "nheads": "heads", "r": "factor"}


def their_function(value: Any) -> str | None:
    """Our name for a function in a file, if it is one of Julia's that we have too."""
    if isinstance(value, Record) and len(value.kind) > 1 and value.kind[-2] in _JULIA_MODULES:
        return _JULIA_FUNCTIONS.get(value.kind[-1].removeprefix("#"))
    return None


def our_function(f: Any) -> str | None:
    """The name that `their_function` gives to the same function, if it knows it."""
    name = name_of(f) or ""
    name = _JAX_FUNCTIONS.get(name, name)
    return name if name in _JULIA_FUNCTIONS.values() else None


def _numbers(value: Any) -> tuple[Any, ...]:
    """A Julia tuple of numbers, or one number, as a tuple."""
    items = value.fields.values() if isinstance(value, Record) else [value]
    return tuple(item if isinstance(item, int | float) else described(item) for item in items)


def _pairs(pad: tuple[Any, ...], rank: int) -> tuple[Any, ...]:
    """Flux has one number for both ends of each axis, or one for each end."""
    if len(pad) == 2 * rank:
        return tuple(zip(pad[::2], pad[1::2], strict=True))
    return tuple(zip(pad, pad, strict=True))


def _expected(layer: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """The value that a file asks for each attribute, with spatial axes in our order."""
    if isinstance(layer, layers.Scale):  # its `scale` is its weight
        return {}
    expected: dict[str, Any] = {
        ours: _numbers(fields[theirs])[::-1]
        for theirs, ours in _PER_AXIS.items()
        if fields.get(theirs) is not None
    }
    expected |= {ours: fields[theirs] for theirs, ours in _COUNTS.items() if theirs in fields}
    if "pad" in fields:
        expected["pad"] = _pairs(_numbers(fields["pad"]), len(layer.pad))[::-1]
    if fields.get("size") is not None:
        is_norm = isinstance(layer, layers.LayerNorm)
        expected["shape" if is_norm else "size"] = _numbers(fields["size"])[::-1]
    if isinstance(index := fields.get("padding_idx"), int):
        expected["padding_idx"] = index - 1
    if isinstance(layer, CONVOLUTIONS):
        expected.setdefault("groups", 1)
    if isinstance(layer, layers.ConvTranspose):
        expected.setdefault("outpad", (0,) * len(layer.stride))
    if isinstance(layer, layers.Upsample):
        expected["align_corners"] = layer.mode != "nearest" or layer.align_corners
    if isinstance(layer, layers.MultiHeadAttention):  # what Flux's cannot do
        expected |= {"kv_heads": layer.heads, "rotary": False, "_window": None, "_scale": None}
    return expected


def _agree(name: str, ours: Any, theirs: Any) -> bool:
    if name == "scale":  # one factor may stand for all axes, on either side
        ours = ours if isinstance(ours, tuple) else (ours,)
        return ours == theirs or len({*ours, *theirs}) == 1
    if name == "shape" and len(theirs) > 1:  # over an image the channels move; arrays check that
        return ours in (theirs, (*theirs[1:], theirs[0]))
    return isinstance(theirs, tuple | int | None) and ours == theirs


def differences(layer: Any, fields: dict[str, Any]) -> Iterator[str]:
    """Each setting of a layer that would make it compute something else than Flux's."""
    for name, theirs in _expected(layer, fields).items():
        if not _agree(name, ours := getattr(layer, name), theirs):
            yield f"needs {name.lstrip('_')}={code(theirs)}, not {code(ours)}"
    if isinstance(eps := fields.get(spelled("ϵ")), float):
        # Some versions of Flux's LayerNorm add the square to the variance.
        allowed = (eps, eps * eps) if isinstance(layer, layers.LayerNorm) else (eps,)
        if not any(math.isclose(layer.eps, value, rel_tol=0.01) for value in allowed):
            yield f"needs eps={eps:.3g}, not {layer.eps:.3g}"
