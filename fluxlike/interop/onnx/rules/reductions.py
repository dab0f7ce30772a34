"""Reductions over whole axes, running ones, and those over sliding windows."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from fluxlike.core.arrays import is_fixed
from fluxlike.interop.onnx.graph import BOOL, FLOAT32, INT32, INT64, Graph, Value
from fluxlike.interop.onnx.translate import Step, inline, rule

_REDUCTIONS = {
    "reduce_and": "ReduceMin",
    "reduce_max": "ReduceMax",
    "reduce_min": "ReduceMin",
    "reduce_or": "ReduceMax",
    "reduce_prod": "ReduceProd",
    "reduce_sum": "ReduceSum",
}
_RUNNING = {"reduce_prod": (lax.cumprod, 1), "reduce_sum": (lax.cumsum, 0)}
_COMBINE: dict[str, Callable[..., jax.Array]] = {
    "logsumexp": jnp.logaddexp,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "prod": jnp.multiply,
    "sum": jnp.add,
}


def _numeric(graph: Graph, x: Value) -> Value:
    return graph.cast(x, INT32) if x.dtype == BOOL else x


def _by_running(name: str, axes: Sequence[int], x: jax.Array) -> jax.Array:
    """The last of the running totals, which wrap. onnxruntime's own saturate, or lose digits."""
    running, neutral = _RUNNING[name]
    for axis in sorted(axes, reverse=True):
        edges = [(int(other == axis), 0, 0) for other in range(x.ndim)]  # in case it is empty
        totals = running(lax.pad(x, x.dtype.type(neutral), edges), axis)
        x = lax.index_in_dim(totals, x.shape[axis], axis, keepdims=False)
    return x


@rule(*_REDUCTIONS)
def _reduce(graph: Graph, step: Step, x: Value) -> Value:
    if step.name in ("reduce_and", "reduce_or") and x.dtype != BOOL:
        raise NotImplementedError("on the bits of integers")
    if not step.params["axes"]:
        return x
    if step.name in _RUNNING and x.dtype.kind == "i":
        wrapping = functools.partial(_by_running, step.name, step.params["axes"])
        return graph.convert(inline(graph, wrapping, x)[0], step.exact_dtype)
    axes = graph.sizes(step.params["axes"])
    y = graph.op(_REDUCTIONS[step.name], _numeric(graph, x), axes, shape=step.shape, keepdims=0)
    if step.name in ("reduce_max", "reduce_min") and x.dtype.kind == "f":
        # Runtimes may pass over a NaN. A sum of magnitudes is NaN only if one of them is.
        total = graph.op("ReduceL1", x, axes, shape=step.shape, keepdims=0)
        (y,) = inline(graph, lambda y, total: jnp.where(total == total, y, total), y, total)
    return graph.convert(y, step.exact_dtype)


@rule("argmax", "argmin")
def _position(graph: Graph, step: Step, x: Value) -> Value:
    kind, (axis,) = "ArgMax" if step.name == "argmax" else "ArgMin", step.params["axes"]
    found = graph.op(kind, _numeric(graph, x), shape=step.shape, dtype=INT64, axis=axis, keepdims=0)
    found = graph.cast(found, step.dtype)

    def or_first_nan(found: jax.Array, x: jax.Array) -> jax.Array:
        first = jnp.argmax(x != x, axis).astype(found.dtype)
        return jnp.where((x != x).any(axis), first, found)

    return inline(graph, or_first_nan, found, x)[0] if x.dtype.kind == "f" else found


@rule("cumsum")
def _cumulative_sum(graph: Graph, step: Step, x: Value) -> Value:
    axis = graph.constant(step.params["axis"], INT64)
    total = graph.op("CumSum", x, axis, reverse=step.params["reverse"])
    return graph.convert(total, step.exact_dtype)


@rule("cumlogsumexp", "cummax", "cummin", "cumprod")
def _cumulative(graph: Graph, step: Step, x: Value) -> Value:
    axis, kind = step.params["axis"], step.name.removeprefix("cum")
    length, combine = x.shape[axis], _COMBINE[kind]
    flipped = [axis] if step.params["reverse"] else []

    def by_steps(x: jax.Array) -> jax.Array:
        def advance(total: jax.Array, item: jax.Array) -> tuple[jax.Array, jax.Array]:
            return (combine(total, item),) * 2

        items = jnp.moveaxis(x, axis, 0)
        start = jnp.full(items.shape[1:], _neutral(kind, x.dtype), x.dtype)
        return jnp.moveaxis(lax.scan(advance, start, items)[1], 0, axis)

    def by_doubling(x: jax.Array) -> jax.Array:
        for shift in (1 << power for power in range(max(int(length) - 1, 0).bit_length())):
            done, rest = jnp.split(x, [shift], axis)
            earlier = lax.slice_in_dim(x, 0, length - shift, axis=axis)
            x = jnp.concatenate([done, combine(earlier, rest)], axis)
        return x

    (y,) = inline(graph, by_doubling if is_fixed(length) else by_steps, graph.flip(x, flipped))
    return graph.convert(graph.flip(y, flipped), step.exact_dtype)


@rule("reduce_window_max", "reduce_window_min", "reduce_window_sum")
def _reduce_window(graph: Graph, step: Step, x: Value) -> Value:
    params, kind = step.params, step.name.removeprefix("reduce_window_")
    sizes, strides, pairs = params["window_dimensions"], params["window_strides"], params["padding"]
    still = [axis for axis in range(x.ndim) if _is_still(sizes[axis], strides[axis], pairs[axis])]
    is_pool = (
        kind != "min"
        and x.dtype == FLOAT32
        and 3 <= x.ndim <= 5
        and len(still) >= 2
        and is_fixed(*sizes, *strides)
        and {*params["base_dilation"], *params["window_dilation"]} == {1}
    )
    if not is_pool:
        return graph.convert(_by_axes(graph, step, x, kind), step.exact_dtype)
    # Any two axes that the window leaves alone serve as ONNX's batch and channels.
    outer = [still[0], still[-1] if still[-1] == x.ndim - 1 else still[1]]
    inner = [axis for axis in range(x.ndim) if axis not in outer]
    order = outer + inner
    if not all(is_fixed(n) and 0 <= n < sizes[axis] for axis in inner for n in pairs[axis]):
        x = graph.pad(x, pairs, graph.constant(_neutral(kind, x.dtype), x.dtype))
        pairs = [(0, 0)] * x.ndim
    pool = functools.partial(
        graph.op,
        shape=[step.shape[axis] for axis in order],
        kernel_shape=[sizes[axis] for axis in inner],
        strides=[strides[axis] for axis in inner],
        pads=np.transpose([pairs[axis] for axis in inner]).ravel(),
    )
    if kind == "max":
        y = pool("MaxPool", graph.transpose(x, order))
    else:
        y = pool("AveragePool", graph.transpose(x, order), count_include_pad=1)
        y = graph.op("Mul", y, graph.constant(math.prod(sizes), y.dtype))
    return graph.transpose(y, np.argsort(order))


def _is_still(size: Any, stride: Any, pair: Any) -> bool:
    return (size, stride, *pair) == (1, 1, 0, 0)


def _neutral(kind: str, dtype: np.dtype) -> Any:
    if kind in ("sum", "prod") or dtype == BOOL:
        return kind in ("min", "prod")
    if dtype.kind == "f":
        return np.inf if kind == "min" else -np.inf
    return np.iinfo(dtype).max if kind == "min" else np.iinfo(dtype).min


def _by_axes(graph: Graph, step: Step, x: Value, kind: str) -> Value:
    """Any window, one axis after another: from a slice for each offset, or else by look-up."""
    params, fill = step.params, graph.constant(_neutral(kind, x.dtype), x.dtype)
    x = graph.spread(x, [factor - 1 for factor in params["base_dilation"]], fill)
    axes = (params[name] for name in ("window_dimensions", "window_strides", "window_dilation"))

    def reduce(x: jax.Array) -> jax.Array:
        for axis, (size, stride, dilation) in enumerate(zip(*axes, strict=True)):
            if not is_fixed(size, stride):
                starts = jnp.arange(step.shape[axis])[:, None] * stride
                windows = jnp.take(x, starts + jnp.arange(size) * dilation, axis, mode="clip")
                x = getattr(jnp, kind)(windows, axis + 1).astype(x.dtype)
                continue
            span = (step.shape[axis] - 1) * stride + 1
            offsets = range(0, size * dilation, dilation)
            taps = (lax.slice_in_dim(x, at, at + span, stride, axis) for at in offsets)
            x = functools.reduce(_COMBINE[kind], taps)
        return x

    return inline(graph, reduce, graph.pad(x, params["padding"], fill))[0]


@rule("reduce_window")
def _fold_window(graph: Graph, step: Step, *operands: Value) -> list[Value]:
    """Windows under any function, such as one that finds each maximum with its position."""
    params, count = step.params, len(step.results)
    sizes, dilations = params["window_dimensions"], params["window_dilation"]
    if not is_fixed(*sizes, *params["window_strides"]):
        raise NotImplementedError("with your own function, on a window of a free size")
    combine = jaxpr_as_fun(ClosedJaxpr(params["jaxpr"], params["consts"]))
    for _ in step.shape:
        combine = jax.vmap(combine)
    types = [var.aval.dtype for var in params["jaxpr"].outvars]

    def fold(*operands: jax.Array) -> list[jax.Array]:
        xs, starts = operands[:count], operands[count:]
        totals = [jnp.full(step.shape, x, dtype) for x, dtype in zip(starts, types, strict=True)]
        for place in itertools.product(*map(range, sizes)):
            items = (tap(x, place).astype(dtype) for x, dtype in zip(xs, types, strict=True))
            totals = combine(*totals, *items)
        return totals

    def tap(x: jax.Array, place: tuple[int, ...]) -> jax.Array:
        for axis, stride in enumerate(params["window_strides"]):
            at = place[axis] * dilations[axis]
            x = lax.slice_in_dim(x, at, at + (step.shape[axis] - 1) * stride + 1, stride, axis)
        return x

    gaps, starts = [factor - 1 for factor in params["base_dilation"]], operands[count:]
    padded = [
        graph.pad(graph.spread(x, gaps, start), params["padding"], start)
        for x, start in zip(operands[:count], starts, strict=True)
    ]
    return inline(graph, fold, *padded, *starts)
