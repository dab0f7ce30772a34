"""Matrix products and convolutions."""

import math

import numpy as np

from fluxlike.core.arrays import is_fixed
from fluxlike.interop.onnx.graph import BOOL, INT32, Graph, Value
from fluxlike.interop.onnx.translate import Step, rule


def _grouped(graph: Graph, x: Value, leading: list[int], *groups: list[int]) -> Value:
    """`x` with the `leading` axes first, and then each group of axes merged into one."""
    merged = [math.prod(x.shape[axis] for axis in group) for group in groups]
    moved = graph.transpose(x, [axis for axes in (leading, *groups) for axis in axes])
    return graph.reshape(moved, (*moved.shape[: len(leading)], *merged))


@rule("dot_general")
def _dot(graph: Graph, step: Step, x: Value, y: Value) -> Value:
    summed, paired = step.params["dimension_numbers"]
    x_summed, y_summed, x_paired, y_paired = map(list, (*summed, *paired))
    x_free = [axis for axis in range(x.ndim) if axis not in x_summed + x_paired]
    y_free = [axis for axis in range(y.ndim) if axis not in y_summed + y_paired]
    x, y = (graph.cast(v, INT32 if step.dtype == BOOL else step.dtype) for v in (x, y))
    if x_paired:
        x = _grouped(graph, x, x_paired, x_free, x_summed)
    else:  # MatMul takes any number of leading axes on the left
        x = _grouped(graph, x, x_free[:-1], x_free[-1:], x_summed)
    y = _grouped(graph, y, y_paired, y_summed, y_free)
    product = graph.op("MatMul", x, y, shape=(*x.shape[:-1], y.shape[-1]))
    return graph.wrap(graph.reshape(product, step.shape), step.exact_dtype)


@rule("conv_general_dilated")
def _convolution(graph: Graph, step: Step, x: Value, weight: Value) -> Value:
    params = step.params
    x_order, weight_order, out_order = params["dimension_numbers"]
    if params["batch_group_count"] != 1 or step.dtype.kind != "f":
        raise NotImplementedError("with batch groups or integer values")
    x = graph.transpose(graph.cast(x, step.dtype), x_order)
    weight = graph.transpose(graph.cast(weight, step.dtype), weight_order)
    pairs, spread, stride = params["padding"], params["lhs_dilation"], params["window_strides"]
    if not is_fixed(*stride, *spread, *params["rhs_dilation"], params["feature_group_count"]):
        raise NotImplementedError("with a stride, a dilation or groups that depend on a free size")
    fixed = is_fixed(*weight.shape, *(amount for pair in pairs for amount in pair))
    shape = [step.shape[axis] for axis in out_order]
    shared = {"dilations": params["rhs_dilation"], "group": params["feature_group_count"]}
    if fixed and max(spread) > 1 and max(stride) == 1:
        y = _transposed(graph, x, weight, pairs, shape, strides=spread, **shared)
    else:
        x = graph.spread(x, [0, 0, *(factor - 1 for factor in spread)])
        # Conv's own padding is a constant, and cannot cut.
        own = [[max(n, 0) if is_fixed(n) else 0 for n in pair] for pair in pairs]
        rest = [(low - a, high - b) for (low, high), (a, b) in zip(pairs, own, strict=True)]
        x, pads = graph.pad(x, [(0, 0), (0, 0), *rest]), np.transpose(own).ravel()
        y = graph.op("Conv", x, weight, shape=shape, pads=pads, strides=stride, **shared)
    return graph.transpose(y, np.argsort(out_order))


def _transposed(
    graph: Graph, x: Value, weight: Value, pairs: tuple, shape: list, **attributes: int | tuple
) -> Value:
    """A convolution of a spread input as ConvTranspose, which does not multiply the gaps."""
    groups = attributes["group"]
    outputs, inputs, *kernel = weight.shape
    weight = graph.reshape(weight, (groups, outputs // groups, inputs, math.prod(kernel)))
    weight = graph.transpose(weight, (0, 2, 1, 3))
    weight = graph.reshape(weight, (groups * inputs, outputs // groups, *kernel))
    weight = graph.flip(weight, range(2, weight.ndim))
    # ConvTranspose pads by the kernel's reach on each side, less what its `pads` cut off.
    reach = (np.array(kernel) - 1) * attributes["dilations"]
    excess = np.array(pairs) - reach[:, None]
    zeros = [[0, 0], [0, 0], *np.maximum(excess, 0).tolist()]
    inner = [n - sum(pair) for n, pair in zip(shape, zeros, strict=True)]
    pads = np.maximum(-excess, 0).T.ravel()
    y = graph.op("ConvTranspose", x, weight, shape=inner, pads=pads, **attributes)
    return graph.pad(y, zeros)
