"""The steps of a converted PyTorch model that no layer of ours takes.

Checkpoints store these functions' names and keywords.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fluxlike.compiling.plain_calls import compiled
from fluxlike.core.errors import ShapeError
from fluxlike.core.layer import Layer
from fluxlike.core.names import named
from fluxlike.inputs.convert import as_array, as_float
from fluxlike.kernels.precision import matmul
from fluxlike.layers.basic import input_of, plus_bias
from fluxlike.layers.image_checks import Pairs, check_image


@named
def channels_first(x: Any, *, min_ndim: int = 3) -> jax.Array:
    """Move the last axis behind the batch, as PyTorch has it, if there are `min_ndim` axes."""
    x = as_array(x)
    return jnp.moveaxis(x, -1, 1) if x.ndim >= min_ndim else x


@named
def channels_last(x: Any) -> jax.Array:
    """Undo `channels_first`."""
    return jnp.moveaxis(as_array(x), 1, -1)


@named
def reshape_axes(x: Any, *, first: int, last: int, shape: tuple[int, ...]) -> jax.Array:
    """Give the axes from `first` to `last` a new shape, in which one size may be -1."""
    x = as_array(x)
    start, stop = range(x.ndim)[first], range(x.ndim)[last] + 1
    size = math.prod(x.shape[start:stop])
    # With a -1 in it, the shape's product is minus that of the other sizes.
    sizes = [size // -math.prod(shape) if n == -1 else n for n in shape]
    if math.prod(sizes) != size:
        raise ShapeError(f"cannot give axes {first} to {last} of {x.shape} the shape {shape}")
    return x.reshape(*x.shape[:start], *sizes, *x.shape[stop:])


@named
def pad_image(x: Any, *, pad: Pairs, mode: str = "constant", value: float = 0.0) -> jax.Array:
    """`jnp.pad` on the spatial axes."""
    x = as_float(x)
    check_image(x, len(pad))
    options: dict[str, Any] = {"constant_values": value} if mode == "constant" else {}
    return jnp.pad(x, ((0, 0), *pad, (0, 0)), mode, **options)


@named
def torch_adaptive_pool(
    x: Any, *, size: tuple[int | None, ...], reduction: Callable[..., Any]
) -> jax.Array:
    """Pool with PyTorch's windows, from `floor(i * n / size)` to `ceil((i + 1) * n / size)`."""
    x = as_float(x)
    check_image(x, len(size))
    for axis, count in enumerate(size, 1):
        n = x.shape[axis]
        if count is not None and count != n:
            ends = [(i * n // count, ((i + 1) * n + count - 1) // count) for i in range(count)]
            windows = [jax.lax.slice_in_dim(x, low, high, axis=axis) for low, high in ends]
            x = jnp.stack([reduction(window, axis=axis) for window in windows], axis)
    return x


@named
def torch_pixel_shuffle(x: Any, *, factor: int, inverse: bool = False) -> jax.Array:
    """`PixelShuffle` or its inverse, with the last spatial offset varying fastest."""
    x = as_float(x)
    check_image(x, 2)
    n, h, w, c = x.shape
    if h % factor or w % factor if inverse else c % factor**2:
        what = f"a height and width that {factor}" if inverse else f"channels that {factor**2}"
        raise ShapeError(f"expected {what} divides, got shape {x.shape}")
    if inverse:
        x = x.reshape(n, h // factor, factor, w // factor, factor, c).transpose(0, 1, 3, 5, 2, 4)
        return x.reshape(n, h // factor, w // factor, c * factor**2)
    x = x.reshape(n, h, w, c // factor**2, factor, factor).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(n, h * factor, w * factor, c // factor**2)


class TiedOutput(Layer):
    """`x @ weight.T + bias`: a `Dense` whose weight is an embedding's table."""

    def __init__(self, weight: jax.Array, bias: jax.Array | None) -> None:
        self.weight, self.bias = weight, bias

    @compiled
    def __call__(self, x: Any) -> jax.Array:
        return plus_bias(matmul(input_of(self.weight.T, x), self.weight.T), self.bias)
