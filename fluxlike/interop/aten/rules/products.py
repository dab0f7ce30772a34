"""Matrix products, linear algebra and Fourier transforms."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fluxlike.interop.aten.rules.table import rule
from fluxlike.interop.aten.rules.types import factors, widened
from fluxlike.kernels import precision


@rule("mm bmm matmul")
def matmul(x: jax.Array, y: jax.Array) -> jax.Array:
    return precision.matmul(*factors(x, y))


def plus_bias(y: jax.Array, bias: jax.Array | None) -> jax.Array:
    return y if bias is None else y + precision.broadcast(bias.astype(y.dtype), y.shape)


@rule("linear")
def linear(x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
    return plus_bias(matmul(x, weight.T), bias)


@rule("addmm")
def scaled_product(bias: jax.Array, x: jax.Array, y: jax.Array, beta: Any, alpha: Any) -> jax.Array:
    product = matmul(x, y)
    product *= jnp.asarray(alpha, product.dtype)
    return plus_bias(product, None if beta == 0 else bias * jnp.asarray(beta, bias.dtype))


@rule("bilinear")
def bilinear(x: jax.Array, y: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
    return plus_bias(precision.einsum("...i,oij,...j->...o", *factors(x, weight, y)), bias)


rule("linalg_inv")(lambda x: jnp.linalg.inv(widened(x)))
rule("linalg_det")(lambda x: jnp.linalg.det(widened(x)))
rule("linalg_slogdet")(lambda x: list(jnp.linalg.slogdet(widened(x))))
rule("linalg_cholesky")(lambda x, upper: jnp.linalg.cholesky(widened(x), upper=upper))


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
