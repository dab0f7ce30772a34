"""Convolution on the CPU, where XLA is fast only at the ordinary kind with one or two axes.

Every other kind is made of that one, or of shifted products, and so are the gradients.
"""

import functools
import math
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fluxlike.core.arrays import at_least_f32
from fluxlike.kernels.conv.forms import (
    MOST_TAPS,
    Geometry,
    by_patches,
    padded,
    patches_of,
    plain,
    spread_out,
    taps,
)
from fluxlike.kernels.reverse_only import with_all_derivatives

_WIDE = 32  # channels. XLA's convolution of fewer than half as many wastes most of its time
_CACHED_VALUES = 1 << 19
_TINY = 8  # positions along an axis, each of which is compiled


def correlate(x: jax.Array, weight: jax.Array, geometry: Geometry) -> jax.Array:
    is_dense = geometry.groups == 1 == max(geometry.dilation + geometry.stride)
    is_tiny = all(n < min(k, _TINY) for n, k in zip(x.shape[1:-1], weight.shape, strict=False))
    if geometry.spread and is_dense and is_tiny:
        return _by_positions(x, weight, geometry)
    if max(geometry.spread or [1]) > 1:
        return _checked(_transposed, geometry)([x, weight], [])
    weight, geometry = _without_idle_taps(x, weight, geometry._replace(spread=None))
    if geometry.groups > 1 and not _is_depthwise(weight):
        return _checked(_by_groups, geometry)([x, weight], [])
    return _unspread(x, weight, geometry)


def _without_idle_taps(
    x: jax.Array, weight: jax.Array, geometry: Geometry
) -> tuple[jax.Array, Geometry]:
    """A kernel that is larger than its input has taps at its ends that meet only padding."""
    kept, pads = [], []
    for n, k, step, (low, high), gap in zip(
        x.shape[1:-1], weight.shape, *geometry[:3], strict=False
    ):
        last_start = (n + low + high - (k - 1) * gap - 1) // step * step - low
        first, stop = max(-(last_start // gap), 0), min((n - 1 + low) // gap + 1, k)
        first, stop = (first, stop) if first < stop else (0, k)
        kept.append(slice(first, stop))
        pads.append((low - first * gap, high - (k - stop) * gap))
    return weight[tuple(kept)], geometry._replace(pad=tuple(pads))


def _is_depthwise(weight: jax.Array) -> bool:
    """Whether each output reads one channel, at few enough taps to make each a slice."""
    return weight.shape[-2] == 1 and math.prod(weight.shape[:-2]) <= MOST_TAPS


def _transposed(x: jax.Array, weight: jax.Array, geometry: Geometry) -> jax.Array:
    if geometry.groups == 1 == max(geometry.dilation + geometry.stride):
        return _by_phases(x, weight, geometry)
    x, geometry = spread_out(x, geometry)
    return _unspread(x, weight, geometry)


def _unspread(x: jax.Array, weight: jax.Array, geometry: Geometry) -> jax.Array:
    kernel = weight.shape[:-2]
    if geometry.groups > 1:
        return (_depthwise if _is_depthwise(weight) else _by_groups)(x, weight, geometry)
    if math.prod(kernel) == 1:
        return by_patches(x, weight, geometry)
    if len(kernel) > 2:
        return _by_planes(x, weight, geometry)
    form = _by_shifts if _is_depthwise(weight) else _ordinary
    return _with_gradient(form, _weight_gradient, geometry)([x, weight], [])


def _ordinary(x: jax.Array, weight: jax.Array, geometry: Geometry) -> jax.Array:
    """XLA's own, which in JAX 0.10 reads outside the input if padding is negative.

    The gradient's padding is negative if this one's passes the kernel's reach.
    """
    kernel = weight.shape[:-2]
    is_small = math.prod(x.shape[1:-1]) < math.prod(kernel)
    if is_small and geometry.groups == 1 and not geometry.spread:
        # XLA would let the two change roles, which can take a hundred times as long.
        return by_patches(x, weight, geometry)
    axes = zip(geometry.pad, kernel, geometry.dilation, strict=True)
    if all(0 <= min(pad) <= max(pad) <= (k - 1) * d for pad, k, d in axes):
        return plain(x, weight, geometry)
    x, geometry = spread_out(x, geometry)
    return plain(padded(x, geometry.pad), weight, geometry._replace(pad=((0, 0),) * (x.ndim - 2)))


def _if_finite(y: jax.Array, otherwise: Callable[[], jax.Array]) -> jax.Array:
    """By a loop of one turn or none: `cond` would copy `y`, and under `vmap` go both ways."""
    start: tuple = ~jnp.isfinite(at_least_f32(y).sum()), y
    return lax.while_loop(lambda pair: pair[0], lambda _: (False, otherwise()), start)[1]


def _exact(x: jax.Array, weight: jax.Array, geometry: Geometry) -> jax.Array:
    """XLA's own, which in JAX 0.11 can crash the compiler on a spread axis with no padding."""
    axes = zip(geometry.spread or (), geometry.pad, weight.shape, strict=False)
    if any(step > 1 and size > 1 and not any(pad) for step, pad, size in axes):
        x, geometry = spread_out(x, geometry)
    return _ordinary(x, weight, geometry)


def _checked(form: Callable, geometry: Geometry) -> Callable:
    """A form that multiplies by zeros of its own, as a kernel of `([x, weight], [])`.

    Those zeros turn an infinite value into NaN in places that it should not reach. So a result
    that is not finite is made again, by XLA's own convolution.
    """

    tuned, exact = (functools.partial(f, geometry=geometry) for f in (form, _exact))

    def forward(inputs: list, _: list) -> jax.Array:
        return _if_finite(tuned(*inputs), lambda: exact(*inputs))

    def with_pullback(inputs: list, _: list) -> tuple:
        y, pullback = jax.vjp(tuned, *inputs)
        return _if_finite(y, lambda: exact(*inputs)), (inputs, pullback)

    def backward(residuals: tuple, dy: jax.Array) -> tuple:
        inputs, pullback = residuals
        dx, d_weight = pullback(dy)
        return [
            _if_finite(dx, lambda: jax.vjp(exact, *inputs)[1](dy)[0]),
            _if_finite(d_weight, lambda: jax.vjp(exact, *inputs)[1](dy)[1]),
        ], []

    kernel = jax.custom_vjp(forward)
    kernel.defvjp(with_pullback, backward)
    return with_all_derivatives(kernel, lambda inputs, _: exact(*inputs))


def _by_positions(x: jax.Array, weight: jax.Array, geometry: Geometry) -> jax.Array:
    """A transposed convolution of a tiny input: each position adds a whole kernel to the output."""
    rank, kernel = x.ndim - 2, weight.shape[:-2]
    matrix = jnp.moveaxis(weight, -2, 0).reshape(x.shape[-1], -1)
    rows = at_least_f32(x) @ at_least_f32(matrix)
    y = jnp.flip(rows.reshape(*x.shape[:-1], *kernel, -1), range(-1 - rank, -1))
    axes = zip(x.shape[1:-1], kernel, geometry.spread or (), geometry.pad, strict=True)
    for n, k, step, (low, high) in axes:
        # The input's first axis goes, and the kernel's becomes the output's.
        parts = []
        for i in range(n):
            edge = i * step + low - k + 1, (n - 1 - i) * step + high - k + 1, 0
            edges = [edge if axis == rank else (0, 0, 0) for axis in range(y.ndim - 1)]
            parts.append(lax.pad(y[:, i], jnp.zeros((), y.dtype), edges))
        y = functools.reduce(operator.add, parts)
    return y.astype(x.dtype)


def _by_phases(x: jax.Array, weight: jax.Array, geometry: Geometry) -> jax.Array:
    """A transposed convolution as an ordinary one, with channels for each place in a stride."""
    rank, spread = x.ndim - 2, geometry.spread or ()
    axes = list(zip(weight.shape[:-2], spread, geometry.pad, strict=True))
    weight = jnp.pad(weight, [*((-k % s, 0) for k, s, _ in axes), (0, 0), (0, 0)])
    kernel, phases = [-(-k // s) for k, s, _ in axes], range(1, 2 * rank, 2)
    pairs = [n for pair in zip(kernel, spread, strict=True) for n in pair]
    weight = jnp.flip(weight.reshape(*pairs, *weight.shape[-2:]), phases)
    weight = jnp.moveaxis(weight, phases, range(rank + 1, 2 * rank + 1))
    full = Geometry((1,) * rank, tuple((k - 1, k - 1) for k in kernel), (1,) * rank)
    y = correlate(x, weight.reshape(*kernel, x.shape[-1], -1), full)
    sizes = [n * s for n, s in zip(y.shape[1:-1], spread, strict=True)]
    y = y.reshape(*y.shape[:-1], *spread, -1)
    y = jnp.moveaxis(y, range(rank + 1, 2 * rank + 1), range(2, 2 * rank + 1, 2))
    edges = [(low - k + 1, high - k + 1 - -k % s) for k, s, (low, high) in axes]
    return padded(y.reshape(len(y), *sizes, -1), edges)


def _by_planes(x: jax.Array, weight: jax.Array, geometry: Geometry) -> jax.Array:
    """With one axis fewer: its positions join the batch, and its taps the channels."""
    stride, pad, dilation, _, _ = geometry
    rest = len(stride) - 1
    first = Geometry((stride[0], *[1] * rest), (pad[0], *[(0, 0)] * rest), dilation)
    planes = patches_of(x, (len(weight), *[1] * rest), first)
    weight = jnp.moveaxis(weight, 0, -3).reshape(*weight.shape[1:-2], -1, weight.shape[-1])
    y = correlate(
        planes.reshape(-1, *planes.shape[2:]), weight, Geometry(stride[1:], pad[1:], dilation[1:])
    )
    return y.reshape(len(x), -1, *y.shape[1:])


def _by_groups(x: jax.Array, weight: jax.Array, geometry: Geometry) -> jax.Array:
    """An ordinary convolution for each group. Narrow ones are joined, with zeros between them."""
    groups, (inputs, outputs) = geometry.groups, weight.shape[-2:]
    most = _WIDE // inputs if 2 * inputs < _WIDE else 1
    joined = max(n for n in range(1, most + 1) if groups % n == 0)
    of_input, of_output = np.arange(joined).repeat(inputs), np.arange(outputs) * groups // outputs
    weight = jnp.tile(weight, (joined, 1))
    is_own = jnp.broadcast_to(of_input[:, None] == of_output % joined, weight.shape)
    parts = (
        a.reshape(*a.shape[:-1], groups // joined, -1) for a in (x, jnp.where(is_own, weight, 0))
    )
    pairs = [jnp.moveaxis(a, -2, 0) for a in parts]
    y = lax.map(lambda pair: correlate(pair[0], pair[1], geometry._replace(groups=1)), pairs)
    return jnp.moveaxis(y, 0, -2).reshape(*y.shape[1:-1], -1)


def _depthwise(x: jax.Array, weight: jax.Array, geometry: Geometry) -> jax.Array:
    stride, pad, dilation, groups, _ = geometry
    if x.ndim == 3:  # the weight's gradient goes row by row, so a sequence must be one row
        row = Geometry((1, *stride), ((0, 0), *pad), (1, *dilation), groups)
        return _depthwise(x[:, None], weight[None], row)[:, 0]
    outputs = weight.shape[-1]
    kernel = _with_gradient(_by_shifts, _depthwise_gradient, geometry._replace(groups=outputs))
    return kernel([jnp.repeat(x, outputs // groups, -1), weight], [])


def _shifted(x: jax.Array, kernel: tuple[int, ...], geometry: Geometry) -> list[jax.Array]:
    # Without the barrier, XLA would move the padding into each slice.
    whole = lax.optimization_barrier(padded(x, geometry.pad))
    return taps(whole, kernel, geometry.stride, geometry.dilation)


def _by_shifts(x: jax.Array, weight: jax.Array, geometry: Geometry) -> jax.Array:
    """For outputs that each read one channel: their own, or the only one."""
    shifted = _shifted(at_least_f32(x), weight.shape[:-2], geometry)
    factors = at_least_f32(weight).reshape(len(shifted), *[1] * (x.ndim - 1), -1)
    return functools.reduce(operator.add, map(operator.mul, shifted, factors)).astype(x.dtype)


def _depthwise_gradient(
    x: jax.Array, dy: jax.Array, kernel: tuple[int, ...], geometry: Geometry
) -> jax.Array:
    """Row by row, into totals that stay in the cache."""
    (stride, pad, dilation, _, _), rows = geometry, dy.shape[1]
    x, span = padded(x, pad), (kernel[0] - 1) * dilation[0] + 1

    def add(index: jax.Array, totals: list) -> list:
        image, row = lax.div(index, rows), lax.rem(index, rows)
        met = lax.dynamic_slice_in_dim(x[image], row * stride[0], span)[:: dilation[0]]
        shifted = taps(met, kernel[1:], stride[1:], dilation[1:])
        return [total + a * dy[image, row][None] for total, a in zip(totals, shifted, strict=True)]

    start = [jnp.zeros((kernel[0], *dy.shape[2:]), dy.dtype)] * math.prod(kernel[1:])
    totals = lax.fori_loop(0, len(dy) * rows, add, start)
    return jnp.stack([total.sum(range(1, total.ndim - 1)) for total in totals], 1)


def _weight_gradient(
    x: jax.Array, dy: jax.Array, kernel: tuple[int, ...], geometry: Geometry
) -> jax.Array:
    """The gradient times the patches, for as many images or rows as keep those in the cache."""
    (images, rows, *others, outputs), width = dy.shape, math.prod(kernel) * x.shape[-1]
    most = max(_CACHED_VALUES // (math.prod(others) * width), 1)  # rows
    height = _largest_divisor(rows, most)
    if most < rows and height < most // 8:  # as for a prime number of them
        return _in_two_parts(x, dy, kernel, geometry, rows // most * most)
    count, bands = _largest_divisor(images, max(most // rows, 1)), rows // height
    x, dy = padded(x, geometry.pad), dy.reshape(images // count * bands, -1, outputs)
    span = (height - 1) * geometry.stride[0] + (kernel[0] - 1) * geometry.dilation[0] + 1

    def add(index: jax.Array, total: jax.Array) -> jax.Array:
        image, band = lax.div(index, bands), lax.rem(index, bands)
        part = lax.dynamic_slice_in_dim(x, image * count, count)
        part = lax.dynamic_slice_in_dim(part, band * height * geometry.stride[0], span, 1)
        shifted = taps(lax.optimization_barrier(part), kernel, geometry.stride, geometry.dilation)
        return total + dy[index].T @ jnp.concatenate(shifted, -1).reshape(-1, width)

    return lax.fori_loop(0, len(dy), add, jnp.zeros((outputs, width), dy.dtype)).T


def _largest_divisor(number: int, most: int) -> int:
    return max(n for n in range(1, min(most, number) + 1) if number % n == 0)


def _in_two_parts(
    x: jax.Array, dy: jax.Array, kernel: tuple[int, ...], geometry: Geometry, rows: int
) -> jax.Array:
    """The weight's gradient from so many rows of `dy`, plus that from the others."""
    x, bare = padded(x, geometry.pad), geometry._replace(pad=((0, 0),) * len(kernel))
    parts = (x, dy[:, :rows]), (x[:, rows * geometry.stride[0] :], dy[:, rows:])
    return jnp.add(*(_weight_gradient(*part, kernel, bare) for part in parts))


def _input_gradient(
    x: jax.Array, weight: jax.Array, dy: jax.Array, geometry: Geometry
) -> jax.Array:
    stride, pad, dilation, groups, _ = geometry
    axes = zip(x.shape[1:-1], dy.shape[1:-1], weight.shape[:-2], stride, pad, dilation, strict=True)
    full = tuple(((k - 1) * d - low, n + low - (m - 1) * s - 1) for n, m, k, s, (low, _), d in axes)
    flipped = jnp.flip(weight, range(x.ndim - 2))
    # Without the barrier, XLA folds these into the convolution, which is then slow inside a loop.
    flipped = lax.optimization_barrier(flipped if groups > 1 else flipped.swapaxes(-1, -2))
    return correlate(dy, flipped, Geometry((1,) * len(stride), full, dilation, groups, stride))


def _with_gradient(form: Callable, weight_gradient: Callable, geometry: Geometry) -> Callable:
    """`form` as a kernel of `([x, weight], [])`."""

    def forward(inputs: list, _: list) -> jax.Array:
        return form(*inputs, geometry)

    def backward(inputs: list, dy: jax.Array) -> tuple:
        x, weight = inputs
        total = weight_gradient(at_least_f32(x), at_least_f32(dy), weight.shape[:-2], geometry)
        d_weight = total.reshape(weight.shape).astype(weight.dtype)
        return [_input_gradient(x, weight, dy, geometry), d_weight], []

    kernel = jax.custom_vjp(forward)
    kernel.defvjp(lambda inputs, _: (forward(inputs, []), inputs), backward)
    return with_all_derivatives(kernel, forward)
