"""Each of the CPU's forms of convolution agrees with XLA's own, in value and in derivatives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlike as fl
from fluxlike.kernels import conv
from tests.derivatives import assert_agree, assert_near, derivatives
from tests.helpers import KEY, assert_close, randn


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    ("groups", "inputs", "outputs"), [(1, 1, 3), (1, 3, 2), (3, 1, 1), (2, 1, 2), (6, 8, 3)]
)
def test_drawn_geometries(rank, is_transposed, groups, inputs, outputs, monkeypatch):
    rng = np.random.default_rng([rank, is_transposed, groups, inputs])

    def draw(least, most):
        return tuple(rng.integers(least, most + 1, rank).tolist())

    monkeypatch.setattr(conv.cpu, "_CACHED_VALUES", int(rng.choice([1, 1 << 19])))
    stride, spread = ((1,) * rank, draw(2, 3)) if is_transposed else (draw(1, 3), None)
    pad = tuple(zip(draw(-1, 3), draw(0, 3), strict=True))
    geometry = conv.Geometry(stride, pad, draw(1, rng.integers(1, 3)), groups, spread)
    x, weight = randn(2, *draw(6, 7), groups * inputs), randn(*draw(2, 3), inputs, groups * outputs)
    forms = (functools.partial(f, geometry=geometry) for f in (conv.cpu.correlate, conv.plain))
    assert_agree(*forms, (x / 4, weight / 4), tol=1e-3)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("stride", [1, (2, 3)])
def test_a_transposed_convolutions_padding_crops_its_output(groups, stride):
    def layer(pad):
        return fl.ConvTranspose((2, 2), 4, 2, stride=stride, pad=pad, groups=groups, key=KEY)

    x = randn(3, 7, 7, 4)
    assert_agree(layer(((2, 0), (2, 3))), lambda x: layer(0)(x)[:, 2:, 2:-3], (x,))


def test_padding_beyond_the_kernels_reach_is_zeros_around_the_input():
    def layer(pad):
        return fl.Conv((2, 2), 4, 2, pad=pad, key=KEY)

    pad, x = ((2, 0), (2, 2)), randn(3, 7, 7, 4)
    assert_agree(layer(pad), lambda x: layer(0)(jnp.pad(x, ((0, 0), *pad, (0, 0)))), (x,))


def test_a_depthwise_gradient_is_summed_in_float32():
    form = functools.partial(
        conv.correlate, geometry=conv.Geometry((1, 1), ((1, 1),) * 2, (1, 1), 2)
    )
    args = fl.bf16((abs(randn(8, 64, 64, 2)), abs(randn(3, 3, 1, 2)) / 8))
    assert_near(derivatives(form, *args)[:2], derivatives(form, *fl.f32(args))[:2])


@pytest.mark.parametrize("groups", [1, 2])
def test_a_kernel_larger_than_its_output_has_a_gradient(groups):
    """JAX 0.11 cannot compile this gradient of XLA's own convolution."""
    pad, x = ((2, 0), (1, 1)), randn(2, 6, 6, 4)

    def gradient(pad, pad_first):
        layer = fl.Conv((3, 2), 4, 4, stride=(4, 2), pad=pad, groups=groups, key=KEY)
        return jax.jit(jax.grad(lambda x: layer(jnp.pad(x, ((0, 0), *pad_first, (0, 0)))).sum()))(x)

    assert_close(gradient(pad, [(0, 0)] * 2), gradient(0, pad))


@pytest.mark.parametrize("seed", range(12))
def test_inputs_smaller_than_their_kernel(seed):
    rng = np.random.default_rng(seed)
    sizes, kernel, stride, dilation = (rng.integers(1, n, 2) for n in (4, 7, 4, 3))
    spare = np.maximum((kernel - 1) * dilation + 1 - sizes, 0) + rng.integers(0, 3, 2)
    lows, groups = rng.integers(0, spare + 1), int(rng.choice([1, 1, 2, 4]))
    pad = tuple(zip(lows.tolist(), (spare - lows).tolist(), strict=True))
    geometry = conv.Geometry(tuple(stride.tolist()), pad, tuple(dilation.tolist()), groups)

    def formula(x, weight):
        return conv.plain(conv.forms.padded(x, pad), weight, geometry._replace(pad=((0, 0),) * 2))

    x, weight = randn(2, *sizes, 4), randn(*kernel, 4 // groups, 4) / 4
    assert_agree(functools.partial(conv.cpu.correlate, geometry=geometry), formula, (x, weight))


@pytest.mark.parametrize("seed", range(9))
def test_a_transposed_convolution_of_a_tiny_input(seed):
    rng, rank = np.random.default_rng(seed), 1 + seed % 3
    sizes, spread = rng.integers(1, 4, (2, rank))
    kernel = sizes + rng.integers(1, 3, rank)
    spare = np.maximum(kernel - (sizes - 1) * spread - 1, 0) + rng.integers(0, 7, rank)
    lows = rng.integers(-1, spare + 2)
    pad, ones = tuple(zip(lows.tolist(), (spare - lows).tolist(), strict=True)), (1,) * rank
    geometry = conv.Geometry(ones, pad, ones, 1, tuple(spread.tolist()))

    def formula(x, weight):
        whole = conv.forms.padded(conv.forms.spread_out(x, geometry)[0], pad)
        return conv.plain(whole, weight, conv.Geometry(ones, ((0, 0),) * rank, ones))

    x, weight = randn(2, *sizes, 3), randn(*kernel, 3, 2) / 4
    tuned = functools.partial(conv.cpu.correlate, geometry=geometry)
    assert_agree(tuned, formula, (x, weight))
    x[0, *(sizes // 2), 1] = np.inf
    assert (np.isfinite(tuned(x, weight)) == np.isfinite(formula(x, weight))).all()


@pytest.mark.parametrize("rows", [74, 73])
def test_a_large_images_gradient_goes_in_bands_also_for_a_prime_number_of_rows(rows, monkeypatch):
    monkeypatch.setattr(conv.cpu, "_CACHED_VALUES", 2000)
    geometry = conv.Geometry((2, 1), ((1, 1), (0, 1)), (1, 1))
    forms = (functools.partial(f, geometry=geometry) for f in (conv.cpu.correlate, conv.plain))
    assert_agree(*forms, (randn(2, 2 * rows, 5, 2) / 4, randn(3, 2, 2, 3) / 4), tol=1e-3)
