"""Folding each `BatchNorm` into the weights before it, for a model that stays in test mode."""

from typing import Any

import jax
import numpy as np

from fluxlike.core.layer import Layer, remake
from fluxlike.core.names import name_of
from fluxlike.core.tree import is_array, map_items
from fluxlike.core.walk import fields
from fluxlike.layers import BatchNorm, Chain, Conv, CrossCor, Dense, DepthwiseConv, identity

_LINEAR = (Dense, Conv, CrossCor, DepthwiseConv)  # the last axis of their weight is the output's


def folded(node: Any) -> Any:
    """A model with the same output when there is no mask. It is `node` if nothing folds.

    A user's layer may run part of a chain, and a layer with arrays of its own may compute its
    child's weight from them, so what is inside those stays as it is.
    """
    if not isinstance(node, Layer):
        return map_items(lambda _, item: folded(item), node)
    if not name_of(type(node)) or any(map(is_array, node._children)):
        return node
    old = fields(node)
    new = folded(old)
    if type(node) is Chain:
        layers = new["layers"]
        items = list(layers.values() if isinstance(layers, dict) else layers)
        pairs = [index for index in range(len(items) - 1) if _folds(*items[index : index + 2])]
        for index in pairs:
            items[index : index + 2] = _joined(*items[index : index + 2]), identity
        if pairs:
            named = isinstance(layers, dict)
            new = {"layers": dict(zip(layers, items, strict=True)) if named else tuple(items)}
    return node if new is old else remake(node, new)


def _folds(linear: Any, norm: Any) -> bool:
    return (
        type(linear) in _LINEAR
        and type(norm) is BatchNorm
        and linear.activation is identity
        and norm.running_mean is not None
        and norm.running_mean.shape == linear.weight.shape[-1:]  # which a stacked norm's is not
        and linear.weight.dtype == norm.running_mean.dtype == np.float32
    )


def _joined(linear: Any, norm: Any) -> Layer:
    def wide(array: Any, default: float = 0) -> Any:
        return default if array is None else np.asarray(jax.device_get(array), np.float64)

    gain = wide(norm.weight, 1) / np.sqrt(wide(norm.running_var) + norm.eps)
    weight = wide(linear.weight) * gain
    bias = (wide(linear.bias) - wide(norm.running_mean)) * gain + wide(norm.bias)
    changes = {"weight": weight.astype(np.float32), "bias": bias.astype(np.float32)}
    return remake(linear, fields(linear) | changes | {"activation": norm.activation})
