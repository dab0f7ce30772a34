"""Reading and writing at positions that are data, and sorting."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fluxlike.core.arrays import is_fixed
from fluxlike.interop.onnx.graph import BOOL, INT32, INT64, Graph, Value
from fluxlike.interop.onnx.translate import Step, inline, rule

_SCATTERS = {"scatter": "none"} | {f"scatter-{op}": op for op in ("add", "mul", "min", "max")}


def _window(graph: Graph, x: Value, starts: dict[int, Value], sizes: Sequence[Any]) -> Value:
    """A slice of `sizes` from scalar `starts`, each moved back until the slice fits."""
    moving = {axis: start for axis, start in starts.items() if sizes[axis] != x.shape[axis]}
    lows, highs = [0] * x.ndim, list(sizes)
    for axis, start in list(moving.items()):
        last = x.shape[axis] - sizes[axis]
        if start.known is not None and is_fixed(last):
            lows[axis] = min(max(start.known.item(), 0), last)
            highs[axis] += lows[axis]
            del moving[axis]
        else:
            highs[axis] = x.shape[axis]
    x = graph.slice(x, lows, highs)
    if not moving:
        return x
    low = graph.concat([graph.reshape(graph.cast(s, INT64), (1,)) for s in moving.values()], 0)
    low = graph.op("Max", low, graph.sizes([0]))
    low = graph.op("Min", low, graph.sizes(x.shape[axis] - sizes[axis] for axis in moving))
    high = graph.op("Add", low, graph.sizes(sizes[axis] for axis in moving))
    return graph.op("Slice", x, low, high, graph.sizes(moving), shape=sizes)


@rule("dynamic_slice")
def _dynamic_slice(graph: Graph, step: Step, x: Value, *starts: Value) -> Value:
    return _window(graph, x, dict(enumerate(starts)), step.shape)


def _take(graph: Graph, step: Step, x: Value, indices: Value) -> Value:
    """XLA's gather with its starts clamped, as one look-up along the indexed axes merged."""
    numbers, sizes = step.params["dimension_numbers"], step.params["slice_sizes"]
    mapped, paired = numbers.start_index_map, numbers.operand_batching_dims
    indexed, lookups = sorted((*mapped, *paired)), indices.shape[:-1]
    dropped = (*numbers.collapsed_slice_dims, *paired)
    windows = [axis for axis in indexed if axis not in dropped]
    shape = (*lookups, *(sizes[axis] for axis in windows))

    def positions(indices: jax.Array) -> jax.Array:
        flat: Any = None
        for axis in indexed:
            if axis in paired:
                along = numbers.start_indices_batching_dims[paired.index(axis)]
                here = lax.broadcasted_iota(indices.dtype, shape, along)
            else:
                start = lax.index_in_dim(indices, mapped.index(axis), indices.ndim - 1, False)
                start = jnp.clip(start, 0, x.shape[axis] - sizes[axis])
                here = lax.broadcast_in_dim(start, shape, range(len(lookups)))
            if axis in windows:
                here += lax.broadcasted_iota(here.dtype, shape, len(lookups) + windows.index(axis))
            flat = here if flat is None else flat * x.shape[axis] + here
        return flat

    ends = [x.shape[axis] if axis in indexed else sizes[axis] for axis in range(x.ndim)]
    before = list(range(indexed[0]))
    after = [axis for axis in range(indexed[0], x.ndim) if axis not in indexed]
    outer, inner = ([sizes[axis] for axis in axes] for axes in (before, after))
    table = graph.transpose(graph.slice(x, [0] * x.ndim, ends), before + indexed + after)
    table = graph.reshape(table, (*outer, math.prod(x.shape[axis] for axis in indexed), *inner))
    (flat,) = inline(graph, positions, indices)
    found = graph.op("Gather", table, flat, shape=(*outer, *shape, *inner), axis=len(before))

    # Each axis is labelled by the operand's axis, or by a negative number for a look-up axis.
    lookup_labels = range(-len(lookups), 0)
    labels = [a for a in (*before, *lookup_labels, *windows, *after) if a not in dropped]
    found = graph.reshape(found, [sizes[a] if a >= 0 else lookups[a] for a in labels])
    offsets, rest = iter(sorted(a for a in labels if a >= 0)), iter(lookup_labels)
    wanted = [next(offsets if a in numbers.offset_dims else rest) for a in range(len(labels))]
    return graph.transpose(found, map(labels.index, wanted))


@rule("gather")
def _gather(graph: Graph, step: Step, x: Value, indices: Value) -> Value:
    numbers, sizes = step.params["dimension_numbers"], step.params["slice_sizes"]
    mapped = numbers.start_index_map
    if 0 in step.shape:
        return graph.expand(graph.constant(0, step.dtype), step.shape)
    if indices.ndim == 1:  # how JAX writes a plain slice when a size is symbolic
        starts = {axis: _item(graph, indices, i) for i, axis in enumerate(mapped)}
        found = graph.reshape(_window(graph, x, starts, sizes), step.shape)
    elif mapped or numbers.operand_batching_dims:
        found = _take(graph, step, x, indices)
    else:
        raise NotImplementedError("with no indexed axis")
    if step.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP or not mapped:
        return found

    def fill(found: jax.Array, indices: jax.Array) -> jax.Array:
        last = jnp.stack([jnp.asarray(x.shape[axis] - sizes[axis]) for axis in mapped])
        inside = ((indices >= 0) & (indices <= last)).all(-1)
        filler = np.asarray(step.params["fill_value"]).astype(found.dtype)
        return jnp.where(jnp.expand_dims(inside, numbers.offset_dims), found, filler)

    return inline(graph, fill, found, indices)[0]


def _item(graph: Graph, vector: Value, index: int) -> Value:
    if vector.compact:
        return vector.compact
    if vector.known is not None:
        return graph.constant(vector.known[index], vector.dtype)
    return graph.slice(vector, [index], [index + 1])


def _write(
    graph: Graph, x: Value, new: Value, how: str, read: Callable[..., Any], *indices: Value
) -> Value:
    """Write `new` at the places that `read(x, *indices)` would read.

    Reading from an array of flat positions finds them. One spare item at the end takes the writes
    that are out of range.
    """
    size = math.prod(x.shape)
    numbered = graph.reshape(graph.arange(size, INT32), x.shape)
    (places,) = inline(graph, read, numbered, *indices)
    places = graph.reshape(places, (math.prod(places.shape),))
    dtype = INT32 if x.dtype == BOOL else x.dtype
    flat, new = (graph.reshape(graph.cast(v, dtype), (math.prod(v.shape),)) for v in (x, new))
    written = graph.op("ScatterElements", graph.pad(flat, [(0, 1)]), places, new, reduction=how)
    return graph.cast(graph.reshape(graph.slice(written, [0], [size]), x.shape), x.dtype)


@rule("dynamic_update_slice")
def _dynamic_update_slice(graph: Graph, step: Step, x: Value, new: Value, *starts: Value) -> Value:
    def read(x: jax.Array, *starts: jax.Array) -> jax.Array:
        return lax.dynamic_slice(x, starts, new.shape, allow_negative_indices=False)

    return _write(graph, x, new, "none", read, *starts)


@rule(*_SCATTERS, "scatter-sub")
def _scatter(graph: Graph, step: Step, x: Value, indices: Value, new: Value) -> Value:
    numbers = step.params["dimension_numbers"]
    if step.name == "scatter" and step.params["update_jaxpr"] is not None:
        raise NotImplementedError("with a function to apply")
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    widths = (new.shape[axis] for axis in numbers.update_window_dims)
    clips = step.params["mode"] == lax.GatherScatterMode.CLIP
    read = functools.partial(
        lax.gather,
        dimension_numbers=lax.GatherDimensionNumbers(*numbers),  # its fields mirror a scatter's
        slice_sizes=[1 if axis in single else next(widths) for axis in range(x.ndim)],
        mode="clip" if clips else "fill",
        fill_value=-1,
    )
    if step.name == "scatter-sub":
        new = graph.op("Neg", new)
    written = _write(graph, x, new, _SCATTERS.get(step.name, "add"), read, indices)
    return graph.wrap(written, step.exact_dtype)


def _ranked(graph: Graph, x: Value, count: Any, axis: int, *, largest: bool) -> list[Value]:
    """The first `count` values in order, and their indices. Ties keep their order."""
    keys = graph.cast(x, INT32) if x.dtype == BOOL else x
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    like = [Value("", shape, keys.dtype), Value("", shape, INT64)]
    return graph.several("TopK", [keys, graph.sizes([count])], like, axis=axis, largest=largest)


@rule("top_k")
def _top_k(graph: Graph, step: Step, x: Value) -> list[Value]:
    found = _ranked(graph, x, step.params["k"], step.params["axis"], largest=True)
    return [graph.cast(v, result.dtype) for v, result in zip(found, step.results, strict=True)]


@rule("sort")
def _sort(graph: Graph, step: Step, *xs: Value) -> Sequence[Value]:
    axis = step.params["dimension"]
    for key in reversed(range(step.params["num_keys"])):  # stable passes, the main key last
        _, order = _ranked(graph, xs[key], xs[key].shape[axis], axis, largest=False)
        xs = tuple(graph.op("GatherElements", x, order, axis=axis) for x in xs)
    return xs
