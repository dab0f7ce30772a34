"""Folding each `BatchNorm` into the weights before it, for a model that stays in test mode."""

from typing import Any

import jax
import numpy as np

from fluxlike.core.layer import Layer, remake
from fluxlike.core.names import name_of
from fluxlike.core.tree import is_array
from fluxlike.core.walk import fields
from fluxlike.editing.rewrite import rewrite
from fluxlike.layers import BatchNorm, Chain, Conv, CrossCor, Dense, DepthwiseConv, identity

_LINEAR = (Dense, Conv, CrossCor, DepthwiseConv)  # the last axis of their weight is the output's
# Folded, the mean is taken off after the product is rounded, which loses a larger one's digits.
_LARGEST_SHIFT = 64


def folded(model: Any) -> Any:
    """A model with the same output when there is no mask.

    A user's layer or function may run part of a chain, and a layer with arrays of its own may
    compute its child's weight from them, so what is inside those stays as it is.
    """
    return rewrite(model, _folded_chain, whole=_is_closed)


def _is_closed(_: str, part: Any) -> bool:
    """Whether folding must leave a part, and all inside it, as it is."""
    if not isinstance(part, Layer):
        return not isinstance(part, tuple | list | dict)  # such as a partial, or a method
    return not name_of(type(part)) or any(map(is_array, part._children))


def _folded_chain(path: str, part: Any) -> Any:
    if type(part) is not Chain or _is_closed(path, part):
        return part
    items = list(part)
    for index in range(len(items) - 1):
        if _folds(*items[index : index + 2]):
            items[index : index + 2] = _joined(*items[index : index + 2]), identity
    named = isinstance(part.layers, dict)
    return remake(
        part, {"layers": dict(zip(part.layers, items, strict=True)) if named else (*items,)}
    )


def _folds(linear: Any, norm: Any) -> bool:
    return (
        type(linear) in _LINEAR
        and type(norm) is BatchNorm
        and linear.activation is identity
        and norm.running_mean is not None
        and norm.running_mean.shape == linear.weight.shape[-1:]  # which a stacked norm's is not
        and linear.weight.dtype == norm.running_mean.dtype == np.float32
        and (abs(_wide(norm.running_mean) * _gain(norm)) < _LARGEST_SHIFT).all()
    )


def _wide(array: Any, default: float = 0) -> Any:
    return default if array is None else np.asarray(jax.device_get(array), np.float64)


def _gain(norm: Any) -> np.ndarray:
    return _wide(norm.weight, 1) / np.sqrt(_wide(norm.running_var) + norm.eps)


def _joined(linear: Any, norm: Any) -> Layer:
    weight = _wide(linear.weight) * _gain(norm)
    bias = (_wide(linear.bias) - _wide(norm.running_mean)) * _gain(norm) + _wide(norm.bias)
    changes = {"weight": weight.astype(np.float32), "bias": bias.astype(np.float32)}
    return remake(linear, fields(linear) | changes | {"activation": norm.activation})
