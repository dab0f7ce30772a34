"""Matrix products, linear algebra and Fourier transforms."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy import linalg

from fluxlike.core.errors import ShapeError
from fluxlike.interop.aten.rules.table import rule
from fluxlike.interop.aten.rules.types import (
    converted,
    demand,
    factors,
    gradient_only,
    nan_if_failed,
    widened,
)
from fluxlike.kernels import precision


@rule("mm bmm matmul")
def matmul(x: jax.Array, y: jax.Array) -> jax.Array:
    return precision.matmul(*factors(x, y))


def plus_bias(y: jax.Array, bias: jax.Array | None) -> jax.Array:
    return y if bias is None else y + precision.broadcast(bias.astype(y.dtype), y.shape)


@rule("linear")
def linear(x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
    return plus_bias(matmul(x, weight.T), bias)


@rule("addmm addmv")
def scaled_product(bias: jax.Array, x: jax.Array, y: jax.Array, beta: Any, alpha: Any) -> jax.Array:
    product = matmul(x, y)
    product = product if alpha == 1 else product * converted(alpha, product.dtype)
    return plus_bias(product, None if beta == 0 else bias * converted(beta, bias.dtype))


@rule("addbmm")
def scaled_sum_of_products(bias: jax.Array, x: jax.Array, y: jax.Array, *scales: Any) -> jax.Array:
    inner = y.shape[0] * y.shape[1]
    x, y = x.swapaxes(0, 1).reshape(x.shape[1], inner), y.reshape(inner, y.shape[2])
    return scaled_product(bias, x, y, *scales)


@rule("_grouped_mm")
def grouped_product(
    x: jax.Array, weights: jax.Array, ends: jax.Array | None, bias: jax.Array | None, dtype: Any
) -> jax.Array:
    """Each run of rows times its own matrix, as in a mixture of experts."""
    if weights.ndim != 3 or bias is not None or (x.ndim == 3 and ends is not None):
        raise ShapeError("grouped_mm is traced only with groups of rows, and with no bias")
    if ends is None:
        return matmul(x, weights).astype(dtype or x.dtype)
    x, weights = factors(x, weights)
    by_groups = functools.partial(jax.lax.ragged_dot, group_sizes=jnp.diff(ends, prepend=0))
    return precision.product(by_groups, x, weights).astype(dtype or x.dtype)


@rule("bilinear")
def bilinear(x: jax.Array, y: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
    return plus_bias(precision.einsum("...i,oij,...j->...o", *factors(x, weight, y)), bias)


rule("linalg_det")(lambda x: jnp.linalg.det(widened(x)) if x.size else x.prod((-2, -1)))
rule("linalg_slogdet")(lambda x: list(jnp.linalg.slogdet(widened(x))))


def _invertible(x: jax.Array) -> jax.Array | None:
    """PyTorch's test, which is that no pivot is exactly zero."""
    pivots = jnp.diagonal(jax.lax.linalg.lu(jax.lax.stop_gradient(x))[0], 0, -2, -1)
    return demand(pivots != 0, "a matrix is singular. Add a small multiple of the identity")


@rule("linalg_inv")
def inverse(x: jax.Array) -> jax.Array:
    return nan_if_failed(jnp.linalg.inv(widened(x)), _invertible(widened(x)))


@rule("linalg_cholesky")
def cholesky(x: jax.Array, upper: bool) -> jax.Array:
    """PyTorch reads one triangle, and yet shares the gradient between the two, as JAX does."""
    x = widened(x.mT.conj() if upper else x)
    is_read = jnp.tri(x.shape[-1], dtype=bool)
    mirrored = jax.lax.stop_gradient(jnp.where(is_read, x, x.mT.conj()))
    factor = jnp.linalg.cholesky(mirrored + gradient_only(x))
    good = demand(
        jnp.diagonal(factor, 0, -2, -1).real > 0,
        "cholesky needs a positive definite matrix. Add a small multiple of the identity",
    )
    return nan_if_failed(factor.mT.conj() if upper else factor, good)


@rule("linalg_solve")
def solve(a: jax.Array, b: jax.Array, left: bool) -> jax.Array:
    a, b = widened(a), widened(b)
    b = nan_if_failed(b, _invertible(a))
    if b.ndim == 1 or b.shape == a.shape[:-1]:  # vectors
        return jnp.linalg.solve(a, b[..., None])[..., 0]
    return jnp.linalg.solve(a, b) if left else jnp.linalg.solve(a.mT, b.mT).mT


@rule("linalg_solve_triangular")
def solve_triangular(a: jax.Array, b: jax.Array, upper: bool, left: bool, unit: bool) -> jax.Array:
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (jnp.broadcast_to(widened(x), batch + x.shape[-2:]) for x in (a, b))
    return jax.lax.linalg.triangular_solve(
        a, b, left_side=left, lower=not upper, unit_diagonal=unit
    )


@rule("linalg_matrix_exp")
def matrix_exponential(x: jax.Array) -> jax.Array:
    return linalg.expm(widened(x)).astype(x.dtype) if x.size else x


def _fourier_scale(normalization: int, count: Any) -> Any:
    """PyTorch's code is 0 for no division, 1 for one by the count's root, and 2 by the count."""
    return count ** (-normalization / 2)


def _transformed(x: jax.Array, dims: Sequence[int], forward: bool) -> jax.Array:
    """The transform along each axis, with no division either way."""
    for dim in dims:
        x = jnp.fft.fft(x, axis=dim) if forward else jnp.fft.ifft(x, axis=dim, norm="forward")
    return x


@rule("_fft_c2c")
def fourier(x: jax.Array, dims: Sequence[int], normalization: int, forward: bool) -> jax.Array:
    count = math.prod(x.shape[dim] for dim in dims)
    return _transformed(x, dims, forward) * _fourier_scale(normalization, count)


@rule("_fft_r2c")
def fourier_of_real(x: jax.Array, dims: Sequence[int], normalization: int, half: bool) -> jax.Array:
    count = math.prod(x.shape[dim] for dim in dims)
    y = (jnp.fft.rfft if half else jnp.fft.fft)(widened(x), axis=dims[-1])
    return _transformed(y, dims[:-1], True) * _fourier_scale(normalization, count)


@rule("_fft_c2r")
def fourier_to_real(x: jax.Array, dims: Sequence[int], normalization: int, last: int) -> jax.Array:
    count = last * math.prod(x.shape[dim] for dim in dims[:-1])
    y = jnp.fft.irfft(_transformed(x, dims[:-1], False), last, dims[-1], norm="forward")
    return y * _fourier_scale(normalization, count)
