"""Convolutions of drawn shapes and options, against loops in NumPy."""

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import fluxlike as fl
from tests.helpers import assert_close, randn
from tests.samples.windows import apply, geometries, windows


def same(kernel, dilation):
    return [(-(-(k - 1) * d // 2), (k - 1) * d // 2) for k, d in zip(kernel, dilation, strict=True)]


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
