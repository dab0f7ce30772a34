"""Sums, extremes and orders along axes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fluxlike.core.arrays import is_inexact
from fluxlike.interop.aten.rules.table import rule
from fluxlike.interop.aten.rules.types import (
    also_for_scalars,
    axes_of,
    common_type,
    converted,
    demand,
    gradient_only,
    nan_if_failed,
    no_gradient_at,
    widened,
)
from fluxlike.kernels.precision import matmul
from fluxlike.kernels.reduce import squared


def _summed_type(x: jax.Array, dtype: Any) -> Any:
    return dtype or (x.dtype if is_inexact(x) else int)


def _total(
    reduce: Callable[..., jax.Array], x: jax.Array, dim: Any, keepdim: bool, dtype: Any
) -> jax.Array:
    x = converted(x, _summed_type(x, dtype))
    return reduce(widened(x), axes_of(x, dim), keepdims=keepdim).astype(x.dtype)


rule("sum.dim_IntList")(functools.partial(_total, jnp.sum))
rule("mean.dim")(functools.partial(_total, jnp.mean))
rule("prod.dim_int")(functools.partial(_total, jnp.prod))
rule("mean")(lambda x, dtype: _total(jnp.mean, x, None, False, dtype))
rule("prod")(lambda x, dtype: _total(jnp.prod, x, None, False, dtype))
rule("amax")(lambda x, dim, keepdim: x.max(axes_of(x, dim), keepdims=keepdim))
rule("amin")(lambda x, dim, keepdim: x.min(axes_of(x, dim), keepdims=keepdim))
rule("max")(lambda x: x.max())
rule("min")(lambda x: x.min())


@rule("any any.dim any.dims")
def any_true(x: jax.Array, dim: Any = None, keepdim: bool = False) -> jax.Array:
    found = x.any(() if dim == [] else axes_of(x, dim), keepdims=keepdim)
    return found.astype(x.dtype) if x.dtype == jnp.uint8 else found


@rule("logsumexp")
def logsumexp(x: jax.Array, dim: Any, keepdim: bool) -> jax.Array:
    return _total(jax.nn.logsumexp, x, dim, keepdim, x.dtype if is_inexact(x) else jnp.float32)


def _running(function: Callable[..., Any], x: jax.Array, dim: int, dtype: Any = None) -> jax.Array:
    x = converted(x, _summed_type(x, dtype))
    return function(widened(x), dim % x.ndim).astype(x.dtype)


rule("cumsum")(also_for_scalars(functools.partial(_running, jnp.cumsum)))
rule("cumprod")(also_for_scalars(functools.partial(_running, jnp.cumprod)))


@rule("logcumsumexp")
@also_for_scalars
def running_logsumexp(x: jax.Array, dim: int) -> jax.Array:
    return _running(lax.cumlogsumexp, no_gradient_at(x == -jnp.inf, x), dim)


def _softmax(function: Callable[..., Any], x: jax.Array, dim: int, to_float: bool) -> jax.Array:
    y = function(widened(x), dim) if x.size else x
    return y if to_float else y.astype(x.dtype)


rule("_softmax")(also_for_scalars(functools.partial(_softmax, jax.nn.softmax)))
rule("_log_softmax")(also_for_scalars(functools.partial(_softmax, jax.nn.log_softmax)))


@rule("_safe_softmax")
@also_for_scalars
def softmax_or_zeros(x: jax.Array, dim: int, dtype: Any) -> jax.Array:
    """Zeros where all the values are minus infinity."""
    x = x.astype(dtype or x.dtype)
    is_empty = (x == -jnp.inf).all(dim, keepdims=True)
    return jnp.where(is_empty, 0, _softmax(jax.nn.softmax, jnp.where(is_empty, 0, x), dim, False))


def root(x: jax.Array, degree: float = 2) -> jax.Array:
    """A root whose gradient at zero is zero, as in PyTorch's norms and distances."""
    positive = jnp.where(x == 0, 1, x)
    y = jnp.sqrt(positive) if degree == 2 else positive ** (1 / degree)
    return jnp.where(x == 0, 0 if degree > 0 else jnp.inf, y)


@rule("var_mean.correction")
def variance_and_mean(x: jax.Array, dim: Any, correction: Any, keepdim: bool) -> list[jax.Array]:
    axes, wide = axes_of(x, dim), widened(x)
    count = math.prod(x.shape[axis] for axis in axes)
    freedom = jnp.maximum(jnp.asarray(count) - (1 if correction is None else correction), 0)
    squares = squared(wide - wide.mean(axes, keepdims=True)).sum(axes, keepdims=keepdim)
    variance = (squares / freedom).astype(x.real.dtype)
    return [variance, wide.mean(axes, keepdims=keepdim).astype(x.dtype)]


rule("var.correction")(lambda *arguments: variance_and_mean(*arguments)[0])


@rule("std_mean.correction")
def deviation_and_mean(x: jax.Array, *options: Any) -> list[jax.Array]:
    variance, mean = variance_and_mean(widened(x), *options)
    return [root(variance).astype(x.real.dtype), mean.astype(x.dtype)]


rule("std.correction")(lambda *arguments: deviation_and_mean(*arguments)[0])


@rule("linalg_vector_norm")
def norm(x: jax.Array, order: float, dim: Any, keepdim: bool, dtype: Any) -> jax.Array:
    x, axes = x.astype(dtype or x.dtype), axes_of(x, dim)
    is_zero = x == 0
    size = jnp.abs(jnp.where(is_zero, 1, widened(x)))  # so that zeros get no gradient
    if math.isinf(order):
        extreme = jnp.max if order > 0 else jnp.min
        y = extreme(jnp.where(is_zero, 0, size), axes, keepdims=keepdim)
    else:
        powers = size ** (int(order) if order == int(order) else order)
        y = jnp.where(is_zero, math.inf if order < 0 else 0, powers).sum(axes, keepdims=keepdim)
        y = y if order in (0, 1) else root(y, order)
    return y.astype(x.real.dtype)


def _lengths(steps: jax.Array, order: float) -> jax.Array:
    """Along the last axis. Unlike in `norm`, each of the largest steps gets the whole gradient."""
    if order != math.inf:
        return norm(steps, order, -1, False, None)
    sizes = jnp.abs(no_gradient_at(steps == 0, steps))
    largest = lax.stop_gradient(sizes).max(-1, initial=0)
    return largest + jnp.where(sizes == largest[..., None], gradient_only(sizes), 0).sum(-1)


@rule("_cdist_forward")
def distances(x: jax.Array, y: jax.Array, order: float, mode: int | None) -> jax.Array:
    return _lengths(x[..., :, None, :] - y[..., None, :, :], order)


@rule("_euclidean_dist")
def euclidean_distances(x: jax.Array, y: jax.Array) -> jax.Array:
    """By a matrix product, which needs no room for every pair's difference."""
    a, b = widened(x), widened(y)
    squares = squared(a).sum(-1)[..., :, None] + squared(b).sum(-1)[..., None, :]
    squares -= 2 * matmul(a, b.mT)
    return root(jnp.where(squares < 0, 0, squares)).astype(x.dtype)


@rule("dist")
def distance(x: jax.Array, y: jax.Array, order: float) -> jax.Array:
    dtype = common_type(x, y)
    return norm(x.astype(dtype) - y.astype(dtype), order, None, False, None)


@rule("_pdist_forward")
def distances_within(x: jax.Array, order: float) -> jax.Array:
    first, second = jnp.triu_indices(len(x), 1)
    return _lengths(x[first] - x[second], order)


def _place(find: Callable[..., jax.Array], x: jax.Array, dim: Any, keepdim: bool) -> jax.Array:
    return find(x, dim if x.ndim else None, keepdims=keepdim)


def _picked(x: jax.Array, places: jax.Array, dim: int, keepdim: bool = True) -> list[jax.Array]:
    """Values and their places. Only those places get a gradient, also where others tie."""
    results = [jnp.take_along_axis(x, places, dim), places.astype(int)]
    return results if keepdim else [y.squeeze(dim) for y in results]


def _extreme(find: Callable[..., Any], x: jax.Array, dim: int, keepdim: bool) -> list[jax.Array]:
    return _picked(x, find(x, dim, keepdims=True), dim, keepdim)


rule("argmax")(functools.partial(_place, jnp.argmax))
rule("argmin")(functools.partial(_place, jnp.argmin))
rule("max.dim")(also_for_scalars(functools.partial(_extreme, jnp.argmax)))
rule("min.dim")(also_for_scalars(functools.partial(_extreme, jnp.argmin)))


@rule("sort")
@also_for_scalars
def sort(x: jax.Array, dim: int, descending: bool) -> list[jax.Array]:
    return _picked(x, jnp.argsort(x, dim, descending=descending), dim)


rule("sort.stable")(lambda x, stable, dim, descending: sort(x, dim, descending))


@rule("topk")
@also_for_scalars
def top(x: jax.Array, count: int, dim: int, largest: bool, ordered: bool) -> list[jax.Array]:
    if not largest:
        return [lax.slice_in_dim(y, 0, count, axis=dim) for y in sort(x, dim, False)]
    keys = lax.stop_gradient(x)
    if is_inexact(x):  # a NaN whose sign bit is set would rank lowest
        keys = jnp.where(jnp.isnan(keys), jnp.nan, keys)
    places = lax.top_k(jnp.moveaxis(keys, dim, -1), count)[1]
    return _picked(x, jnp.moveaxis(places, -1, dim), dim)


@rule("kthvalue")
@also_for_scalars
def kth(x: jax.Array, k: int, dim: int, keepdim: bool) -> list[jax.Array]:
    return _picked(x, lax.slice_in_dim(jnp.argsort(x, dim), k - 1, k, axis=dim), dim, keepdim)


@rule("median.dim")
@also_for_scalars
def median(x: jax.Array, dim: int, keepdim: bool) -> list[jax.Array]:
    """The lower of two middle values, or the first NaN."""
    middle, is_nan = kth(x, (x.shape[dim] + 1) // 2, dim, True)[1], jnp.isnan(x)
    places = jnp.where(is_nan.any(dim, keepdims=True), is_nan.argmax(dim, keepdims=True), middle)
    return _picked(x, places, dim, keepdim)


@rule("median")
def median_of_all(x: jax.Array) -> jax.Array:
    """Its gradient is shared among the values that equal it."""
    if not x.size:
        return jnp.full((), jnp.nan).astype(x.dtype)
    middle = median(lax.stop_gradient(x).ravel(), 0, False)[0]
    if not is_inexact(x):
        return middle
    return jnp.where(x > middle, -jnp.inf, x).max()


def _running_extreme(function: Callable[..., Any], x: jax.Array, dim: int) -> list[jax.Array]:
    dim, values = dim % x.ndim, lax.stop_gradient(x.astype(int) if x.dtype == bool else x)
    is_record = (values == function(values, dim)) | jnp.isnan(values)
    order = lax.broadcasted_iota(int, x.shape, dim)
    return _picked(x, lax.cummax(jnp.where(is_record, order, 0), dim), dim)


rule("cummax")(also_for_scalars(functools.partial(_running_extreme, lax.cummax)))
rule("cummin")(also_for_scalars(functools.partial(_running_extreme, lax.cummin)))


@jax.custom_jvp
def _cross_entropy(p: jax.Array, target: jax.Array) -> jax.Array:
    return (target - 1) * jnp.maximum(jnp.log1p(-p), -100) - target * jnp.maximum(jnp.log(p), -100)


@_cross_entropy.defjvp
def _cross_entropy_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """PyTorch's gradient, which stays finite for a probability of 0 or 1."""
    (p, target), (dp, d_target) = primals, tangents
    slope = (p - target) / jnp.maximum(p * (1 - p), 1e-12)
    odds = jnp.maximum(jnp.log(p), -100) - jnp.maximum(jnp.log1p(-p), -100)
    return _cross_entropy(p, target), slope * dp - odds * d_target


@rule("binary_cross_entropy")
def binary_cross_entropy(
    p: jax.Array, target: jax.Array, weight: jax.Array | None, reduction: int
) -> jax.Array:
    """`reduction` is 0 for none, 1 for the mean and 2 for the sum."""
    good = demand(
        (p >= 0) & (p <= 1) & (target >= 0) & (target <= 1),
        "binary_cross_entropy takes values from 0 to 1. For logits, use its with_logits form",
    )
    losses = nan_if_failed(_cross_entropy(widened(p), target.astype(widened(p).dtype)), good)
    losses = losses if weight is None else losses * weight
    return (losses.mean() if reduction == 1 else losses.sum() if reduction else losses).astype(
        p.dtype
    )
