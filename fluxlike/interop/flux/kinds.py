"""Flux's struct for each layer of ours, from Flux 0.10 to 0.16."""

# ruff: noqa: RUF001 (Flux names its fields in Greek)

from typing import Any, NamedTuple

from fluxlike import layers
from fluxlike.interop.flux.records import Record, spelled

# A file of `Flux.state` names no types, so layers are told apart by having these fields.
_TELLING = {"stride", "groups", "k", "out", "r", "G"}


class Kind(NamedTuple):
    """One of Flux's layers.

    Args:
        types: The names that its struct has had.
        layouts: The fields in order, for each form that it has had, newest first. Where Flux only
            renamed a field, an older form has the newer name.
        parts: Flux's field for each of our attributes that can hold arrays or be a function.
    """

    types: tuple[str, ...]
    layouts: tuple[tuple[str, ...], ...]
    parts: dict[str, str]

    def fields(self, record: Any) -> dict[str, Any] | None:
        """A record's fields by name, or None if it is not this layer."""
        if not isinstance(record, Record):
            return None
        if record.kind:
            if "Flux" not in record.kind[:-1] or record.kind[-1] not in self.types:
                return None
            values = record.fields.values()
            names = next((names for names in self.layouts if len(names) == len(values)), None)
            return None if names is None else dict(zip(names, values, strict=True))
        found = set(record.fields)
        if not found or not _TELLING.intersection(self.layouts[0]) <= found:
            return None
        return dict(record.fields) if any(found <= {*names} for names in self.layouts) else None


def _kind(types: str, *layouts: str, **parts: str) -> Kind:
    return Kind(
        tuple(types.split()),
        tuple(tuple(spelled(layout).split()) for layout in layouts),
        {ours: spelled(theirs) for ours, theirs in parts.items()},
    )


_AFFINE = {"weight": "weight", "bias": "bias", "activation": "σ"}
_CONV = "σ weight bias stride pad dilation"
_NORM = {"weight": "γ", "bias": "β", "activation": "λ"}
_STATISTICS = {**_NORM, "running_mean": "μ", "running_var": "σ²"}
_RUNNING = "λ β γ μ σ² ϵ momentum"
_NORM_LAYOUTS = (f"{_RUNNING} affine track_stats active chs", f"{_RUNNING} active", _RUNNING)
_GATES = {"weight_input": "Wi", "weight_hidden": "Wh", "bias": "b"}
_PROJECTIONS = {name: name for name in ("q_proj", "k_proj", "v_proj", "out_proj")}
_JOINED = {"connection": "connection", "layers": "layers"}

KINDS: dict[type, Kind] = {
    layers.Dense: _kind("Dense", "weight bias σ", **_AFFINE),
    layers.Bilinear: _kind("Bilinear", "weight bias σ", **_AFFINE),
    layers.Scale: _kind(
        "Scale Diagonal", "scale bias σ", "scale bias", **_AFFINE | {"weight": "scale"}
    ),
    layers.Conv: _kind("Conv DepthwiseConv", f"{_CONV} groups", _CONV, **_AFFINE),
    layers.CrossCor: _kind("CrossCor", _CONV, **_AFFINE),
    layers.ConvTranspose: _kind(
        "ConvTranspose",
        "σ weight bias stride pad outpad dilation groups",
        f"{_CONV} groups",
        _CONV,
        **_AFFINE,
    ),
    layers.Embedding: _kind("Embedding", "weight padding_idx", "weight", weight="weight"),
    layers.EmbeddingBag: _kind(
        "EmbeddingBag", "weight reduction", weight="weight", reduction="reduction"
    ),
    layers.BatchNorm: _kind("BatchNorm", *_NORM_LAYOUTS, **_STATISTICS),
    layers.InstanceNorm: _kind("InstanceNorm", *_NORM_LAYOUTS, **_STATISTICS),
    layers.GroupNorm: _kind("GroupNorm", *(f"G {names}" for names in _NORM_LAYOUTS), **_NORM),
    layers.LayerNorm: _kind(
        "LayerNorm",
        "λ diag ϵ size affine",
        "diag",
        weight="diag.scale",
        bias="diag.bias",
        activation="λ",
    ),
    layers.RNNCell: _kind("RNNCell", "σ Wi Wh bias", "σ Wi Wh b state0", **_GATES, activation="σ"),
    layers.LSTMCell: _kind("LSTMCell", "Wi Wh bias", "Wi Wh b state0", "Wi Wh b h c", **_GATES),
    layers.GRUCell: _kind("GRUCell", "Wi Wh b", "Wi Wh b state0", **_GATES),
    layers.GRUv3Cell: _kind(
        "GRUv3Cell", "Wi Wh b Wh_h̃", "Wi Wh b Wh_h̃ state0", **_GATES, weight_candidate="Wh_h̃"
    ),
    layers.Recurrence: _kind(
        "Recurrence RNN LSTM GRU GRUv3 Recur", "cell", "cell state", "cell init state", cell="cell"
    ),
    layers.MultiHeadAttention: _kind(
        "MultiHeadAttention", "nheads q_proj k_proj v_proj attn_drop out_proj", **_PROJECTIONS
    ),
    layers.WeightNorm: _kind("WeightNorm", "layer g which dims", layer="layer"),
    layers.Chain: _kind("Chain", "layers", layers="layers"),
    layers.Maxout: _kind("Maxout", "layers", layers="layers"),
    layers.Parallel: _kind("Parallel", "connection layers", **_JOINED),
    layers.PairwiseFusion: _kind("PairwiseFusion", "connection layers", **_JOINED),
    layers.SkipConnection: _kind(
        "SkipConnection", "layers connection", layer="layers", connection="connection"
    ),
    layers.MaxPool: _kind("MaxPool", "k pad stride"),
    layers.MeanPool: _kind("MeanPool", "k pad stride"),
    layers.AdaptiveMaxPool: _kind("AdaptiveMaxPool", "out"),
    layers.AdaptiveMeanPool: _kind("AdaptiveMeanPool", "out"),
    layers.GlobalMaxPool: _kind("GlobalMaxPool", ""),
    layers.GlobalMeanPool: _kind("GlobalMeanPool", ""),
    layers.Upsample: _kind("Upsample", "scale size"),
    layers.PixelShuffle: _kind("PixelShuffle", "r"),
    layers.Dropout: _kind("Dropout", "p dims active rng", "p dims active", "p dims"),
    layers.AlphaDropout: _kind("AlphaDropout", "p active rng", "p active", "p"),
}

_OWN = "write it as a layer of your own, with the fields of the Julia struct"
NOT_IN_FLUX: dict[type, str] = {
    layers.Stack: "load a Chain of its members, then build Stack(*chain)",
    layers.Ensemble: "load each member, then build the Ensemble",
    layers.SpectralNorm: "load the plain layer, then wrap it",
    layers.Bidirectional: _OWN,
    layers.RMSNorm: _OWN,
    layers.PReLU: _OWN,
}


def kind_of(layer: Any) -> Kind | None:
    """Flux's layer for one of ours, or for a subclass of it."""
    return next((KINDS[base] for base in type(layer).__mro__ if base in KINDS), None)


def not_in_flux(layer: Any) -> str | None:
    """For a layer of ours that Flux lacks, the complaint, with what to do instead."""
    fix = next((fix for kind, fix in NOT_IN_FLUX.items() if isinstance(layer, kind)), None)
    return fix and f"Flux has no {type(layer).__name__}; {fix}"
