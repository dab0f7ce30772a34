"""Reading and writing at computed places. An index out of range is an error, as in PyTorch."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fluxlike.core.arrays import at_least_f32, is_fixed, is_inexact
from fluxlike.core.errors import ShapeError
from fluxlike.inputs import value_checks
from fluxlike.interop.aten.rules.table import rule
from fluxlike.interop.aten.rules.types import (
    along,
    common_type,
    converted,
    demand,
    gradient_only,
    nan_if_failed,
    widened,
)
from fluxlike.kernels.precision import copies, look_up


def _in_range(index: jax.Array, count: Any, *, from_end: bool = False) -> jax.Array | None:
    least, index = -count if from_end else 0, index.astype(int)
    if not is_fixed(count):  # NumPy, which checks known indices, cannot compare with it
        index += jnp.zeros((), int)
    return value_checks.require(
        lambda at: (at >= least) & (at < count),
        index,
        lambda value, _: f"index {value} is out of range for an axis of size {count}",
    )


@rule("_assert_async.msg")
def assertion(condition: jax.Array, message: str) -> None:
    demand(condition != 0, message)


@rule("embedding")
def embedding(
    table: jax.Array, index: jax.Array, padding: int, by_frequency: bool, sparse: bool
) -> jax.Array:
    good, rows = _in_range(index, table.shape[0]), look_up(table, index)
    still = lax.stop_gradient(rows)
    if by_frequency and is_inexact(table):
        counts = jnp.zeros(table.shape[0]).at[index].add(1)
        rows = still + (gradient_only(rows) / counts[index][..., None]).astype(rows.dtype)
    if padding >= 0:
        rows = jnp.where((index == padding)[..., None], still, rows)
    return nan_if_failed(rows, good)


@rule("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    table: jax.Array,
    index: jax.Array,
    offsets: jax.Array,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: jax.Array | None,
    has_last_offset: bool,
    padding: int,
) -> list[jax.Array]:
    """`mode` is 0 for the sum, 1 for the mean and 2 for the maximum."""
    rows = widened(embedding(table, index, -1, by_frequency, sparse))
    rows = rows if weights is None else rows * weights[:, None]
    count = offsets.shape[0] - has_last_offset
    good = demand(
        (offsets[:1] == 0).all() & (offsets[-1:] <= index.shape[0]).all(),
        "a bag's offsets must start at 0, and end within the indices",
    )
    bags = jnp.searchsorted(offsets, jnp.arange(index.shape[0]), side="right") - 1
    bags = jnp.where(index == padding, count, bags)  # a bag past the last one is dropped
    sizes = jax.ops.segment_sum(jnp.ones_like(bags), bags, count)[:, None]
    if mode == 2:
        # The first of the largest gets all of the gradient.
        still, order = lax.stop_gradient(rows), jnp.arange(index.shape[0])[:, None]
        is_best = (still == jax.ops.segment_max(still, bags, count)[bags]) | jnp.isnan(still)
        first = jax.ops.segment_min(jnp.where(is_best, order, index.shape[0]), bags, count)
        result = jnp.take_along_axis(rows, first, 0, mode="fill", fill_value=0)
    else:
        result = jax.ops.segment_sum(rows, bags, count) / (jnp.maximum(sizes, 1) if mode else 1)
    return [nan_if_failed(result.astype(table.dtype), good)]


@rule("index_select")
def index_select(x: jax.Array, dim: int, index: jax.Array) -> jax.Array:
    rows = jnp.atleast_1d(x)
    y = copies(lambda a, at: jnp.take(a, at, dim, mode="clip"), rows, index.ravel())
    return nan_if_failed(y if x.ndim else y.reshape(()), _in_range(index, rows.shape[dim]))


@rule("index.Tensor")
def index(x: jax.Array, indices: list[jax.Array | None]) -> jax.Array:
    if any(at is not None and at.dtype == bool for at in indices):
        raise ShapeError("the shape of x[mask] depends on the mask's values; use torch.where")
    return nan_if_failed(x[_key(indices)], *_all_in_range(x, indices))


def _key(indices: Sequence[jax.Array | None]) -> tuple:
    return tuple(slice(None) if at is None else at for at in indices)


def _all_in_range(x: jax.Array, indices: list[jax.Array | None]) -> list[jax.Array | None]:
    pairs = zip(indices, x.shape, strict=False)
    return [_in_range(at, count, from_end=True) for at, count in pairs if at is not None]


@jax.custom_jvp
def _set(x: jax.Array, indices: list[Any], values: jax.Array) -> jax.Array:
    return x.at[_key(indices)].set(values)


@_set.defjvp
def _set_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """All the values that are written to one place get its gradient, as `max_unpool2d` needs."""
    key, (dx, _, d_values) = _key(primals[1]), tangents
    is_written = jnp.zeros(dx.shape, bool).at[key].set(True)
    return _set(*primals), jnp.where(is_written, 0, dx).at[key].add(d_values)


def _written(method: str, x: jax.Array, indices: list[Any], values: jax.Array) -> jax.Array:
    """`x.at[indices].method(values)`, where None is a whole axis."""
    if method == "set" and is_inexact(x):
        return _set(x, indices, values)
    if method == "add" and x.dtype == bool:
        method = "max"
    start, values = (widened(x), widened(values)) if method == "add" else (x, values)
    return getattr(start.at[_key(indices)], method)(values).astype(x.dtype)


@rule("index_put")
def index_put(x: jax.Array, indices: list[Any], values: jax.Array, accumulate: bool) -> jax.Array:
    values, given = values.astype(x.dtype), [at for at in indices if at is not None]
    if not any(at.dtype == bool for at in given):
        y = _written("add" if accumulate else "set", x, indices, values)
        return nan_if_failed(y, *_all_in_range(x, indices))
    # `x[mask] = value` keeps its shapes if the value is the same at each place of the mask.
    axis = next(axis for axis, at in enumerate(indices) if at is not None)
    rest = x.ndim - axis - given[0].ndim
    split = max(values.ndim - rest - 1, 0)  # the values' axes before that for the mask's places
    if len(given) > 1 or (values.ndim > rest and values.shape[split] != 1):
        raise ShapeError("x[mask] = values needs one value for all places; use torch.where")
    if values.ndim > rest:
        before, after = values.shape[:split], values.shape[split + 1 :]
        values = values.reshape(before + (1,) * given[0].ndim + after)
    return jnp.where(along(axis, x.ndim, given[0]), x + values if accumulate else values, x)


@rule("masked_scatter")
def masked_scatter(x: jax.Array, mask: jax.Array, source: jax.Array) -> jax.Array:
    x, mask = jnp.broadcast_arrays(x, mask)
    if not source.size or not x.size:
        return x
    places = jnp.maximum(jnp.cumsum(mask.ravel()) - 1, 0).reshape(x.shape)
    y = jnp.where(mask, source.ravel()[places].astype(x.dtype), x)
    return nan_if_failed(y, _in_range(places, source.size))


def _corner(x: jax.Array, index: jax.Array, dim: int | None = None) -> jax.Array:
    """As much of `x` as `index` covers, and all of the axis `dim`."""
    return x[tuple(slice(None if axis == dim else n) for axis, n in enumerate(index.shape))]


@rule("gather")
def gather(x: jax.Array, dim: int, index: jax.Array, sparse: bool) -> jax.Array:
    if not index.size:
        return jnp.zeros(index.shape, x.dtype)
    x, at = jnp.atleast_1d(x, index)
    y = jnp.take_along_axis(_corner(x, at, dim % x.ndim), at, dim, mode="clip")
    return nan_if_failed(y.reshape(index.shape), _in_range(at, x.shape[dim]))


def _scatter(method: str, x: jax.Array, dim: int, index: jax.Array, source: Any) -> jax.Array:
    """`x.at[...].method(source)`, at the places that `gather` would read."""
    if not index.size:
        return x
    rows, index = jnp.atleast_1d(x, index)
    places = [along(axis, index.ndim, jnp.arange(n)) for axis, n in enumerate(index.shape)]
    places[dim] = index
    source = converted(source, x.dtype)
    source = _corner(source, index) if source.ndim else source
    y = _written(method, rows, places, source).reshape(x.shape)
    return nan_if_failed(y, _in_range(index, rows.shape[dim]))


rule("scatter.src scatter.value")(functools.partial(_scatter, "set"))
rule("scatter_add")(functools.partial(_scatter, "add"))


@rule("scatter_reduce.two")
def scatter_reduce(
    x: jax.Array, dim: int, index: jax.Array, source: jax.Array, how: str, include_self: bool
) -> jax.Array:
    counts = _scatter("add", jnp.zeros(x.shape, int), dim, index, 1)
    if how == "prod":
        start = x if include_self else jnp.where(counts, jnp.ones_like(x), x)
        return _scatter_product(start, dim, index, source)
    if how in ("amax", "amin"):
        # Any of the values for a place will do as the start.
        start, values = lax.stop_gradient((x, source))
        start = start if include_self else _scatter("set", start, dim, index, values)
        best = _scatter(how.removeprefix("a"), start, dim, index, values)
        return _shared_among_ties(best, x, counts, dim, index, source, include_self)
    start = x if include_self else jnp.where(counts, jnp.zeros_like(x), x)
    total = _scatter("add", start, dim, index, source)
    if how == "sum":
        return total
    counts = jnp.maximum(counts + include_self, 1)
    return (total / counts if is_inexact(x) else total // counts).astype(x.dtype)


@rule("scatter.reduce scatter.value_reduce")
def scatter_onto(x: jax.Array, dim: int, index: jax.Array, source: Any, how: str) -> jax.Array:
    source = source if getattr(source, "ndim", 0) else jnp.full(index.shape, source)
    return scatter_reduce(x, dim, index, source, "sum" if how == "add" else "prod", True)


@rule("index_reduce")
def index_reduce(
    x: jax.Array, dim: int, index: jax.Array, source: jax.Array, how: str, include_self: bool
) -> jax.Array:
    index = along(dim % x.ndim, x.ndim, index.ravel()) if x.ndim else index.reshape(())
    return scatter_reduce(x, dim, jnp.broadcast_to(index, source.shape), source, how, include_self)


def _shared_among_ties(
    best: jax.Array,
    x: jax.Array,
    counts: jax.Array,
    dim: int,
    index: jax.Array,
    source: jax.Array,
    include_self: bool,
) -> jax.Array:
    """`best`, with its gradient shared out among the values that equal it."""
    if not is_inexact(x) or not index.size:
        return best if index.size else x
    source = _corner(jnp.atleast_1d(source), jnp.atleast_1d(index)).reshape(index.shape)
    own, won = x == best, source == gather(best, dim, index, False)
    ties = _scatter("add", own.astype(x.dtype), dim, index, won)
    own &= include_self | (counts == 0)
    kept, added = jnp.where(own, gradient_only(x), 0), jnp.where(won, gradient_only(source), 0)
    return best + _scatter("add", kept, dim, index, added) / jnp.maximum(ties, 1)


def _scatter_product(x: jax.Array, dim: int, index: jax.Array, source: jax.Array) -> jax.Array:
    """One slice at a time, since JAX has no gradient for products that meet at one place."""
    if not index.size:
        return x
    index, source = jnp.atleast_1d(index, source)

    def multiply(total: jax.Array, pair: tuple) -> tuple:
        at, factor = (jnp.expand_dims(a, dim) for a in pair)
        return total * _scatter("set", jnp.ones_like(total), dim, at, factor), None

    slices = tuple(jnp.moveaxis(a, dim, 0) for a in (index, _corner(source, index)))
    good = _in_range(index, jnp.atleast_1d(x).shape[dim])
    return nan_if_failed(lax.scan(multiply, x, slices)[0], good)


@rule("searchsorted.Tensor searchsorted.Scalar")
def search(
    edges: jax.Array, values: Any, as_int32: bool, right: bool, side: str | None, order: Any
) -> jax.Array:
    dtype = common_type(edges, values)
    edges, values = edges.astype(dtype), converted(values, dtype)
    if order is not None:
        _in_range(order, edges.shape[-1])
        edges = jnp.take_along_axis(edges, order, -1)
    find = functools.partial(jnp.searchsorted, side=side or ("right" if right else "left"))
    for _ in edges.shape[:-1]:
        find = jax.vmap(find)
    return find(edges, values).astype(jnp.int32 if as_int32 else int)


@rule("bucketize.Tensor bucketize.Scalar")
def bucketize(values: Any, edges: jax.Array, as_int32: bool, right: bool) -> jax.Array:
    return search(edges, values, as_int32, right, None, None)


@rule("repeat_interleave.Tensor")
def repeated_places(counts: jax.Array, total: int | None) -> jax.Array:
    if total is None:
        raise ShapeError("repeat_interleave needs output_size= when its counts are a tensor")
    demand(
        (counts >= 0).all() & (counts.sum() == total),
        "repeat_interleave needs counts of at least 0, which add up to its output_size",
    )
    places = jnp.searchsorted(jnp.cumsum(counts), jnp.arange(total), side="right")
    return places.astype(counts.dtype)


@rule("histc")
def histogram(x: jax.Array, bins: int, low: Any, high: Any) -> jax.Array:
    values = lax.stop_gradient(at_least_f32(x)).ravel()
    good = None
    if low == high and x.size:
        low, high = values.min(), values.max()
        good = demand(jnp.isfinite(values), "histc needs finite values, or a min and a max")
    low, high = low - (low == high), high + (low == high)
    # XLA's division can fall just short of a whole number, so products decide at a bin's edge.
    scaled, width = (values - low) * bins, high - low
    nearest = jnp.round(scaled / width)
    places = jnp.minimum((nearest - (nearest * width > scaled)).astype(int), bins - 1)
    inside = (values >= low) & (values <= high)
    return nan_if_failed(
        jnp.zeros(bins, int).at[places].add(inside.astype(int)).astype(x.dtype), good
    )
