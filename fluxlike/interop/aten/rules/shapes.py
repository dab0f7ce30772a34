"""Making tensors, and moving their values about."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fluxlike.core.arrays import is_fixed
from fluxlike.core.errors import ShapeError
from fluxlike.interop.aten.rules.table import rule
from fluxlike.interop.aten.rules.types import (
    HUGE,
    along,
    axes_of,
    common_type,
    converted,
    saturated,
)
from fluxlike.kernels.precision import broadcast

Size = Sequence[Any]

rule("view _unsafe_view")(lambda x, size: x.reshape(size))
rule("permute")(lambda x, dims: x.transpose(dims))
rule("unsqueeze")(lambda x, dim: jnp.expand_dims(x, dim))
rule("flip")(lambda x, dims: jnp.flip(x, axes_of(x, dims)) if dims else x)
rule("repeat")(lambda x, repeats: jnp.tile(x, tuple(repeats)))
rule("diagonal")(lambda x, offset, first, second: jnp.diagonal(x, offset, first, second))
rule("tril")(lambda x, diagonal: jnp.tril(x, diagonal))
rule("triu")(lambda x, diagonal: jnp.triu(x, diagonal))
rule("view_as_real")(lambda x: jnp.stack([x.real, x.imag], -1))
rule("view_as_complex")(lambda x: jax.lax.complex(*jnp.unstack(x.astype(float), axis=-1)))


@rule("full")
def full(size: Size, value: Any, dtype: Any) -> jax.Array:
    dtype = dtype or common_type(value)
    return jnp.full(tuple(size), saturated(value, dtype), dtype)


rule("empty.memory_format")(lambda size, dtype: full(size, 0.0, dtype))
rule("empty_strided empty_permuted")(lambda size, _, dtype: full(size, 0.0, dtype))
rule("scalar_tensor")(lambda value, dtype: full((), value, dtype or jnp.float32))
rule("full_like")(lambda x, value, dtype: full(x.shape, value, dtype or x.dtype))
rule("fill.Scalar")(lambda x, value: full(x.shape, value, x.dtype))


def _whole(number: Any) -> Any:
    if isinstance(number, float) and not number.is_integer():
        raise ShapeError(f"arange over a free size needs whole numbers, got {number}")
    return int(number) if isinstance(number, float) else number


@rule("arange.start_step")
def arange(start: Any, end: Any, step: Any, dtype: Any) -> jax.Array:
    dtype = dtype or common_type(start, end, step)
    if not is_fixed(start, end):  # a free size can be counted only in whole numbers
        start, end, step = (_whole(number) for number in (start, end, step))
    elif jnp.issubdtype(dtype, jnp.integer) and is_fixed(step) and int(step):
        start, end, step = int(start), int(end), int(step)
    exact = common_type(start, end, step)
    if jnp.issubdtype(exact, jnp.integer):
        count = jax.core.max_dim(-((start - end) // step), 0)
    else:
        count, exact = max(math.ceil((end - start) / step), 0), float
    values = jnp.asarray(start, exact) + jnp.asarray(step, exact) * jnp.arange(count, dtype=exact)
    return values.astype(dtype)


def _triangle_places(
    find: Callable[..., Any], rows: int, columns: int, offset: int, dtype: Any
) -> jax.Array:
    return jnp.asarray(np.stack(find(rows, offset, columns)), dtype or int)


rule("tril_indices")(functools.partial(_triangle_places, np.tril_indices))
rule("triu_indices")(functools.partial(_triangle_places, np.triu_indices))


@rule("expand")
def expand(x: jax.Array, size: Size, implicit: bool) -> jax.Array:
    new = len(size) - x.ndim
    return broadcast(x, tuple(x.shape[i - new] if n == -1 else n for i, n in enumerate(size)))


@rule("copy")
def copy(x: jax.Array, source: Any) -> jax.Array:
    source = converted(source, x.dtype)
    return broadcast(source.reshape(source.shape[max(source.ndim - x.ndim, 0) :]), x.shape)


@rule("squeeze.dim squeeze.dims")
def squeeze(x: jax.Array, dims: Any) -> jax.Array:
    return x.squeeze([axis for axis in axes_of(x, dims) if x.shape[axis] == 1 and dims != []])


@rule("cat")
def concatenate(tensors: list[jax.Array], dim: int) -> jax.Array:
    dtype = common_type(*tensors)
    kept = [x for x in tensors if x.shape != (0,)] or tensors  # an empty vector joins any shape
    return jnp.concatenate([x.astype(dtype) for x in kept], dim)


@rule("split_with_sizes")
def split(x: jax.Array, sizes: Size, dim: int) -> list[jax.Array]:
    return list(lax.split(x, sizes, dim % x.ndim))


def _at(x: jax.Array, dim: int, index: Any) -> tuple:
    return (slice(None),) * (dim % x.ndim) + (index,)


def _span(start: Any, end: Any, step: Any) -> slice:
    is_open = isinstance(end, int) and end >= HUGE
    return slice(start, None if is_open else end, step)


def _inside(x: jax.Array, dim: int, index: Any) -> Any:
    if not -x.shape[dim] <= index < x.shape[dim]:
        raise ShapeError(f"index {index} is out of range for axis {dim} of shape {x.shape}")
    return index + x.shape[dim] if index < 0 else index


@rule("slice.Tensor")
def part(x: jax.Array, dim: int, start: Any, end: Any, step: Any) -> jax.Array:
    return x[_at(x, dim, _span(start, end, step))]


@rule("slice_scatter")
def with_part(x: jax.Array, new: jax.Array, dim: int, start: Any, end: Any, step: Any) -> jax.Array:
    return x.at[_at(x, dim, _span(start, end, step))].set(converted(new, x.dtype))


@rule("select.int")
def item(x: jax.Array, dim: int, index: Any) -> jax.Array:
    index = _inside(x, dim, index)
    return lax.slice_in_dim(x, index, index + 1, axis=dim).squeeze(dim)


@rule("select_scatter")
def with_item(x: jax.Array, new: jax.Array, dim: int, index: Any) -> jax.Array:
    index = _inside(x, dim, index)
    return with_part(x, jnp.expand_dims(new, dim), dim, index, index + 1, 1)


@rule("diagonal_scatter")
def with_diagonal(x: jax.Array, new: jax.Array, offset: int, first: int, second: int) -> jax.Array:
    places = jnp.diagonal(jnp.arange(x.size).reshape(x.shape), offset, first, second)
    return x.ravel().at[places].set(converted(new, x.dtype)).reshape(x.shape)


@rule("roll")
def roll(x: jax.Array, shifts: Size, dims: Sequence[int]) -> jax.Array:
    return jnp.roll(x, tuple(shifts), tuple(dims)) if dims else jnp.roll(x, shifts[0])


@rule("unfold")
def windows(x: jax.Array, dim: int, size: int, step: int) -> jax.Array:
    if not x.ndim:
        return x[None][:size]
    dim %= x.ndim
    starts = step * jnp.arange((x.shape[dim] - size) // step + 1)
    return jnp.moveaxis(jnp.take(x, starts[:, None] + jnp.arange(size), dim), dim + 1, -1)


def _strided_places(x: jax.Array, size: Size, strides: Size, offset: Any) -> jax.Array:
    """For a tensor that fills its memory in row-major order."""
    offset = offset or 0
    if (
        0 not in size
        and offset + sum((n - 1) * s for n, s in zip(size, strides, strict=True)) >= x.size
    ):
        raise ShapeError("as_strided reads memory beyond its tensor; pass it a clone")
    places = jnp.full(tuple(size), offset)
    for axis, (count, stride) in enumerate(zip(size, strides, strict=True)):
        places += along(axis, len(size), stride * jnp.arange(count))
    return places


@rule("as_strided")
def strided(x: jax.Array, size: Size, strides: Size, offset: Any) -> jax.Array:
    return x.ravel()[_strided_places(x, size, strides, offset)]


@rule("as_strided_scatter")
def with_strided(x: jax.Array, new: jax.Array, size: Size, strides: Size, offset: Any) -> jax.Array:
    places = _strided_places(x, size, strides, offset)
    return x.ravel().at[places].set(converted(new, x.dtype)).reshape(x.shape)


def _edges(x: jax.Array, pad: Size) -> list[tuple[Any, Any]]:
    """The padding before and after each axis. PyTorch lists it from the last axis."""
    pairs = list(zip(pad[::2], pad[1::2], strict=True))
    return [(0, 0)] * (x.ndim - len(pairs)) + pairs[::-1]


@rule("constant_pad_nd")
def pad_with_constant(x: jax.Array, pad: Size, value: Any) -> jax.Array:
    return lax.pad(x, full((), value, x.dtype), [(*edge, 0) for edge in _edges(x, pad)])


def _pad_from_inside(mode: Any, x: jax.Array, pad: Size) -> jax.Array:
    edges = _edges(x, pad)
    more = [[jax.core.max_dim(n, 0) for n in edge] for edge in edges]
    less = [(jax.core.min_dim(low, 0), jax.core.min_dim(high, 0), 0) for low, high in edges]
    return lax.pad(jnp.pad(x, more, mode), jnp.zeros((), x.dtype), less)


@rule("reflection_pad1d reflection_pad2d reflection_pad3d")
def pad_by_reflection(x: jax.Array, pad: Size) -> jax.Array:
    return _pad_from_inside("reflect", x, pad)


@rule("replication_pad1d replication_pad2d replication_pad3d")
def pad_by_replication(x: jax.Array, pad: Size) -> jax.Array:
    return _pad_from_inside("edge", x, pad)
