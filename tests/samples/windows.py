"""Random geometries, and sliding windows written as plain loops."""

import jax
import numpy as np
from hypothesis import strategies as st


@st.composite
def geometries(draw):
    """For each axis: the kernel, stride, dilation, padding and input size."""
    axes = []
    for _ in range(draw(st.integers(1, 3))):
        kernel, stride, dilation = (draw(st.integers(1, 3)) for _ in range(3))
        pad = tuple(draw(st.integers(0, kernel - 1)) for _ in range(2))
        axes.append(
            (kernel, stride, dilation, pad, (kernel - 1) * dilation + draw(st.integers(1, 4)))
        )
    return tuple(zip(*axes, strict=True))


def windows(x, kernel, stride, dilation, pad, fill):
    """`(N, *output, *kernel, C)`, one element at a time."""
    x = np.pad(x, ((0, 0), *pad, (0, 0)), constant_values=fill)
    size = [
        (n - (k - 1) * d - 1) // s + 1
        for n, k, s, d in zip(x.shape[1:-1], kernel, stride, dilation, strict=True)
    ]
    found = np.empty((len(x), *size, *kernel, x.shape[-1]))
    for place in np.ndindex(*size):
        for offset in np.ndindex(*kernel):
            found[:, *place, *offset] = x[
                :, *(np.multiply(place, stride) + np.multiply(offset, dilation))
            ]
    return found


@jax.jit
def apply(layer, x):
    return layer(x)
