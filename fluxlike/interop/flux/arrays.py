"""Turning Flux's arrays into ours."""

from typing import Any

import numpy as np

from fluxlike import layers
from fluxlike.interop.feature_order import CONVOLUTIONS
from fluxlike.interop.flux.kinds import KINDS, kind_of
from fluxlike.interop.flux.records import Record
from fluxlike.layers.cells import Cell


def axes(layer: Any, rank: int, *, is_image: bool) -> tuple[int, ...]:
    """For each axis of a layer's array, the axis of Flux's that it is.

    As a rule they are reversed, as the data's are. `is_image` says that the layer is known to get
    an image, whose channels are last here.
    """
    reverse = tuple(range(rank))[::-1]
    if isinstance(layer, layers.Bilinear):
        return reverse[::-1]
    if isinstance(layer, CONVOLUTIONS) and rank > 2:
        return (*reverse[2:], rank - 2, rank - 1)
    if isinstance(layer, layers.Scale | layers.LayerNorm) and (is_image or rank > 2):
        return (*reverse[1:], rank - 1)
    return reverse


def unwrapped(value: Any) -> Any:
    """The matrix that Julia's lazy `transpose` or `adjoint` stands for, or else the value."""
    if isinstance(value, Record) and len(value.fields) == 1:
        ((name, parent),) = value.fields.items()
        is_lazy = name == "parent" or value.kind[-1:] in (("Transpose",), ("Adjoint",))
        if is_lazy and isinstance(parent, np.ndarray) and parent.ndim == 2:
            return parent.T
    return value


def column(state: Any) -> Any:
    """An initial state, which Flux kept as one column or a pair of those, as vectors."""
    if isinstance(state, Record):
        return Record.of(
            x.ravel() if isinstance(x, np.ndarray) else x for x in state.fields.values()
        )
    return state.ravel() if isinstance(state, np.ndarray) else state


def hidden_weight(cell: Any, weight: Any) -> Any:
    """A cell's `Wh`, without the last third that a GRUv3 of Flux's may have and never reads."""
    is_matrix = isinstance(weight, np.ndarray) and weight.ndim == 2
    if isinstance(cell, layers.GRUv3Cell) and is_matrix and len(weight) == 3 * weight.shape[1]:
        return weight[: 2 * weight.shape[1]]
    return weight


def _cell(cell: Cell, fields: dict[str, Any]) -> None:
    if "bias" in fields:
        fields["b"] = fields.pop("bias")
    if "c" in fields:
        fields["state0"] = Record.of([fields.pop("h", None), fields.pop("c")])
    fields["state0"] = column(fields.get("state0"))
    if "Wh" in fields:
        fields["Wh"] = hidden_weight(cell, fields["Wh"])


def _padding(fields: dict[str, Any]) -> None:
    """Flux gives zeros for the padding token whatever its vector is, and ours gives the vector."""
    index, table = fields.get("padding_idx"), unwrapped(fields.get("weight"))
    if isinstance(index, int) and isinstance(table, np.ndarray) and table.ndim == 2:
        fields["weight"] = np.where(np.arange(table.shape[1]) == index - 1, 0, table)


def _weight_norm(wrapper: layers.WeightNorm, fields: dict[str, Any]) -> None:
    """Put the weight that Flux computes into the inner layer, since our gains have other axes."""
    kind = kind_of(wrapper.layer)
    inner: Any = fields.get("layer")
    named = kind.fields(inner) if kind else dict(getattr(inner, "fields", {}))
    gain, which = fields.get("g"), str(fields.get("which"))
    weight = unwrapped((named or {}).get(which))
    if named is None or not isinstance(gain, np.ndarray) or not isinstance(weight, np.ndarray):
        return  # and the gain is reported as unused
    if gain.ndim != weight.ndim or gain.dtype.kind != "f":
        return
    if any(n not in (1, m) for n, m in zip(gain.shape, weight.shape, strict=True)):
        return
    summed = tuple(axis for axis, size in enumerate(gain.shape) if size == 1)
    squares = np.square(weight, dtype=np.float64).sum(summed, keepdims=True)
    named[which] = gain * (weight / np.sqrt(squares + np.finfo(gain.dtype).eps))
    fields["layer"] = Record.of(named.values(), inner.kind) if inner.kind else Record(named)
    del fields["g"]


def prepared(layer: Any, record: Record, fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of any form of a Flux layer, as the `parts` of its `Kind` expect them."""
    fields = dict(fields)
    if isinstance(layer, Cell):
        _cell(layer, fields)
    elif isinstance(layer, layers.Recurrence):  # where the last sequence ended; `reset!` drops it
        fields = {"cell": fields.get("cell")}
    elif isinstance(layer, layers.Embedding):
        _padding(fields)
    elif isinstance(layer, layers.WeightNorm):
        _weight_norm(layer, fields)
    elif isinstance(layer, layers.LayerNorm):
        if (scale := KINDS[layers.Scale].fields(fields.get("diag"))) is not None:
            del fields["diag"]
            fields |= {f"diag.{name}": value for name, value in scale.items()}
    elif record.kind[-1:] == ("DepthwiseConv",):
        weight = fields["weight"]  # (*kernel, multiplier, channels), until it became a Conv
        if isinstance(weight, np.ndarray) and weight.ndim > 2:
            fields["weight"] = weight.reshape(*weight.shape[:-2], 1, -1, order="F")
            fields["groups"] = weight.shape[-1]
    return fields
