"""Convolutions and pools of drawn shapes and options, against loops in NumPy."""

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import fluxlike as fl
from tests.helpers import assert_close, randn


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


def same(kernel, dilation):
    return [(-(-(k - 1) * d // 2), (k - 1) * d // 2) for k, d in zip(kernel, dilation, strict=True)]


@jax.jit
def apply(layer, x):
    return layer(x)


@given(
    geometries(),
    st.sampled_from([fl.Conv, fl.CrossCor]),
    st.integers(1, 2),
    st.integers(1, 2),
    st.booleans(),
)
def test_convolutions_match_a_loop(geometry, kind, groups, width, use_same):
    kernel, stride, dilation, pad, size = geometry
    options = {
        "stride": stride,
        "dilation": dilation,
        "groups": groups,
        "pad": "same" if use_same else pad,
    }
    layer = kind(kernel, groups * width, groups * 2, **options)
    x, rank = randn(2, *size, groups * width), len(kernel)
    weight = (
        np.flip(layer.weight, tuple(range(rank))) if kind is fl.Conv else np.asarray(layer.weight)
    )
    patches = windows(x, kernel, stride, dilation, same(kernel, dilation) if use_same else pad, 0)
    pairs = zip(np.split(patches, groups, -1), np.split(weight, groups, -1), strict=True)
    assert_close(
        apply(layer, x), np.concatenate([np.tensordot(p, w, rank + 1) for p, w in pairs], -1), 1e-4
    )


@given(geometries(), st.integers(1, 2))
def test_a_transposed_convolution_is_the_exact_adjoint(geometry, groups):
    kernel, stride, dilation, pad, size = geometry
    options = {"stride": stride, "dilation": dilation, "groups": groups, "pad": pad, "bias": False}
    outpad = [(n + sum(p) - (k - 1) * d - 1) % s for k, s, d, p, n in zip(*geometry, strict=True)]
    conv = fl.Conv(kernel, 2 * groups, 3 * groups, **options)
    adjoint = fl.ConvTranspose(
        kernel, 3 * groups, 2 * groups, outpad=outpad, init=conv.weight, **options
    )
    x = randn(2, *size, 2 * groups)
    y = randn(*fl.outputsize(conv, x.shape))
    assert_close(*jax.jit(lambda x, y: (adjoint(y), jax.vjp(conv, x)[1](y)[0]))(x, y), 1e-4)


@given(geometries(), st.booleans())
def test_pools_match_a_loop(geometry, tiled):
    window, stride, _, pad, size = geometry
    stride, pad = (window, [(0, 0)] * len(window)) if tiled else (stride, pad)
    x, axes = randn(2, *size, 2), tuple(range(-len(window) - 1, -1))
    both = fl.Parallel(
        lambda *ys: ys,
        *(kind(window, stride=stride, pad=pad) for kind in (fl.MaxPool, fl.MeanPool)),
    )
    largest, mean = (
        windows(x, window, stride, [1] * len(window), pad, fill) for fill in (-np.inf, 0)
    )
    assert_close(apply(both, x), (largest.max(axes), mean.mean(axes)))
