"""Copies of any structure in another floating-point type."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.core.arrays import is_inexact
from fluxlike.core.errors import InputError, public
from fluxlike.core.paths import Form, flatten
from fluxlike.inputs.convert import with_data_as_arrays

T = TypeVar("T")


def cast_arrays(arrays: Sequence[Any], form: Form, dtype: Any) -> list[Any]:
    """The arrays in a floating-point type, as far as their layers allow."""
    half = jnp.dtype(dtype).itemsize < 4
    kept = {
        u.value.index for u in form.uses if half and u.owner is not None and u.owner.full_precision
    }

    def convert(index: int, array: Any) -> Any:
        if not is_inexact(array):
            return array
        if jnp.issubdtype(array.dtype, jnp.complexfloating):
            return array.astype(jnp.promote_types(dtype, jnp.complex64))
        return array.astype(jnp.float32 if index in kept else dtype)

    return [convert(index, array) for index, array in enumerate(arrays)]


def _cast(tree: T, dtype: Any) -> T:
    arrays, form = flatten(with_data_as_arrays(tree, lists=False))
    return form.build(cast_arrays(arrays, form, dtype))


def f16(model: T) -> T:
    """Cast the floating-point arrays of any structure to float16.

    Args:
        model: A model, an array, or any structure of those.

    Returns:
        The same structure with the new arrays. Integers stay as they are, and the arrays of
            `BatchNorm`, `InstanceNorm` and `GroupNorm` are kept in float32.

    Examples:
        >>> fl.f16(fl.Dense(2, 2)).weight.dtype
        dtype('float16')
    """
    return _cast(model, jnp.float16)


def bf16(model: T) -> T:
    """Cast the floating-point arrays of any structure to bfloat16.

    Args:
        model: A model, an array, or any structure of those.

    Returns:
        The same structure with the new arrays. Integers stay as they are, and the arrays of
            `BatchNorm`, `InstanceNorm` and `GroupNorm` are kept in float32.

    Examples:
        >>> fl.bf16(fl.BatchNorm(2)).weight.dtype
        dtype('float32')
    """
    return _cast(model, jnp.bfloat16)


def f32(model: T) -> T:
    """Cast the floating-point arrays of any structure to float32.

    Args:
        model: A model, an array, or any structure of those.

    Returns:
        The same structure with the new arrays. Integers stay as they are, and complex arrays become
            complex64.

    Examples:
        >>> fl.f32(np.ones(2)).dtype
        dtype('float32')
    """
    return _cast(model, jnp.float32)


@public
def f64(model: T) -> T:
    """Cast the floating-point arrays of any structure to float64.

    It needs JAX's 64-bit mode: `jax.config.update("jax_enable_x64", True)`.

    Args:
        model: A model, an array, or any structure of those.

    Returns:
        The same structure with the new arrays. Integers stay as they are, and complex arrays become
            complex128.

    Examples:
        >>> with jax.enable_x64():
        ...     fl.f64(fl.Dense(2, 2)).weight.dtype
        dtype('float64')
    """
    if jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
        raise InputError(
            "f64 needs JAX's 64-bit mode, without which every array is cut to 32 bits. "
            "Call jax.config.update('jax_enable_x64', True) first"
        )
    return _cast(model, jnp.float64)
