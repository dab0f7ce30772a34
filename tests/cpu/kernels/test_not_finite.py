"""Each tuned kernel puts inf and NaN where its plain form does, in its value and its gradient."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlike as fl
from fluxlike.kernels import conv, entropy, interpolation, norm, pool, recurrence, reduce
from fluxlike.kernels.attention import blocks, plain
from fluxlike.kernels.windows import Window
from fluxlike.layers import cells
from tests.helpers import assert_close, host, randn


def both(tuned, formula, *shapes, **settings):
    return partial(tuned, **settings), partial(formula, **settings), shapes


def convolution(form, channels, kernel, stride=1, pad=0, groups=1, spread=None, dilation=1):
    geometry = conv.Geometry((stride,), ((pad, pad),), (dilation,), groups, spread)
    shapes = (1, 9, channels), (kernel, channels // groups, channels)
    return both(form, conv.plain, *shapes, geometry=geometry)


def standardised(form, *arrays):
    return form(*arrays, (0,), 1e-3, jnp.tanh)[0]


def plain_group_moments(x, groups):
    found = reduce.plain_moments(x.reshape(*x.shape[:2], groups, -1), (1, 3))
    return [jnp.repeat(values[..., 0], x.shape[-1] // groups, -1) for values in found]


def recurrent(form, weight, x, h):
    return form(weight, None, (x, None, randn(3, 2, 1) > -0.5), (h, h))


def with_input_weight(in_the_loop, weight, weight_input, x, h):
    def project(x):
        return x @ weight_input, None

    mask = randn(3, 2, 1) > -0.5
    if in_the_loop:
        return recurrence.stepwise.recur(cells._lstm, weight, None, (project, x, mask), (h, h))
    return recurrence.plain(cells._lstm, 1, weight, None, (*project(x), mask), (h, h))


AT = np.array([0, 0, 0.25, 0.5, 1, 1.75, 3.5, 4])
PLACES = {"axis": 1, "below": AT.astype(int), "above": np.ceil(AT).astype(int), "share": AT % 1}
TILED, SLIDING = Window((2,), (2,), ((0, 0),)), Window((3,), (2,), ((1, 1),))
CLASSES = np.array([0, 2])
LOSSES = entropy.cross_entropy, entropy.plain
KERNELS = {
    "grouped": convolution(conv.cpu.correlate, 4, 3, pad=1, groups=2),
    "transposed": convolution(conv.cpu.correlate, 2, 3, pad=1, spread=(2,)),
    "grouped and transposed": convolution(conv.cpu.correlate, 2, 3, pad=1, groups=2, spread=(2,)),
    "strided": convolution(conv.cpu.correlate, 2, 3, stride=2, pad=1),
    "depthwise": convolution(conv.cpu.correlate, 2, 3, pad=1, groups=2),
    "patches": convolution(conv.forms.by_patches, 1, 3, stride=2, pad=1),
    "tiles": convolution(conv.forms.by_tiles, 2, 2, stride=2, pad=1),
    "folded": convolution(conv.forms.by_folding, 3, 7, stride=2, pad=3),
    "folded, with gaps": convolution(conv.forms.by_folding, 3, 2, stride=3),
    "lattices": convolution(conv.gpu.correlate, 2, 3, pad=3, dilation=3),
    "transposed for cuDNN": convolution(conv.gpu.correlate, 2, 3, pad=2, spread=(2,)),
    "interpolation": both(interpolation.interpolate, interpolation.plain, (1, 6, 1), **PLACES),
    "tiled maximum": both(pool.max_pool, pool.plain_max, (1, 5, 1), window=TILED),
    "sliding maximum": both(pool.max_pool, pool.plain_max, (1, 5, 1), window=SLIDING),
    "sliding mean": both(pool.mean_pool, pool.plain_mean, (1, 5, 1), window=SLIDING),
    "moments": both(reduce.moments, reduce.plain_moments, (4, 2), axes=(0,)),
    "group moments": both(reduce.group_moments, plain_group_moments, (1, 3, 4), groups=2),
    "standardising": both(
        *(partial(standardised, f) for f in (norm.standardise, norm.plain)), (4, 2), (1, 2), (1, 2)
    ),
    "cross-entropy": both(*LOSSES, (2, 3), classes=CLASSES),
    "smoothed cross-entropy": both(*LOSSES, (2, 3), classes=CLASSES, smoothing=0.1),
    "recurrence": (
        partial(recurrent, partial(recurrence.recur, cells._lstm)),
        partial(recurrent, partial(recurrence.plain, cells._lstm, 1)),
        [(1, 4), (3, 2, 4), (2, 1)],
    ),
    "recurrence, with its inputs multiplied in the loop": (
        partial(with_input_weight, True),
        partial(with_input_weight, False),
        [(1, 4), (2, 4), (3, 2, 2), (2, 1)],
    ),
    "attention in blocks": both(
        partial(blocks.attend, most_scores=1),
        plain.attend,
        *[(1, 4, 1, 2)] * 3,
        extras=plain.Extras(),
        causal=True,
    ),
}


def with_gradient(f):
    def run(args, cotangents):
        outputs, pullback = jax.vjp(lambda *xs: jax.tree.leaves(f(*xs)), *args)
        return outputs, pullback(cotangents)

    return jax.jit(run)


@pytest.mark.parametrize("name", KERNELS)
def test_one_bad_value_anywhere_gives_the_plain_forms_results(name, monkeypatch):
    monkeypatch.setattr(blocks, "_FEWEST_QUERIES", 2)
    tuned, formula, shapes = KERNELS[name]
    args = [randn(*shape, seed=i) for i, shape in enumerate(shapes)]
    cotangents = [randn(*y.shape, seed=9) for y in jax.tree.leaves(jax.eval_shape(formula, *args))]
    forms = with_gradient(tuned), with_gradient(formula)
    # XLA's own convolution multiplies an infinite weight by its padding only for some shapes.
    varied = args[:1] if formula.func is conv.plain else args
    for which, array in enumerate([*varied, *cotangents]):
        for place, good in np.ndenumerate(array.copy()):
            for bad in (np.inf, -np.inf, np.nan):
                array[place] = bad
                for a, b in zip(*(host(f(args, cotangents)) for f in forms), strict=True):
                    note = f"with {bad} at {place} of array {which}"
                    np.testing.assert_allclose(a, b, 1e-3, 1e-3, err_msg=note)
            array[place] = good


@pytest.mark.parametrize(("size", "stride"), [(2, 2), (2, 1), (40, 1)])
@pytest.mark.parametrize("place", [0, 1])
def test_a_maximums_gradient_goes_to_the_nan_that_it_gives(size, stride, place):
    x = np.ones((1, size, 1), np.float32)
    x[0, place] = np.nan
    gradient = jax.jit(jax.grad(lambda x: fl.MaxPool((size,), stride=stride)(x).sum()))
    assert_close(gradient(x), np.isnan(x))


def test_interpolation_keeps_an_infinite_value():
    y = fl.Upsample("linear", size=(5,))(np.array([0, 2, np.inf]).reshape(1, 3, 1))
    assert y.ravel().tolist() == [0, 1, 2, np.inf, np.inf]


def test_a_variance_that_overflows_is_infinite():
    assert reduce.moments(jnp.array([0, 1e30, 0]), (0,))[1] == np.inf


def test_a_mapped_convolution_keeps_an_infinite_value_in_its_group():
    tuned, formula, (shape, kernel) = KERNELS["grouped"]
    x, weight = randn(2, *shape), randn(*kernel)
    x[1, 0, 4, 0] = np.inf
    mapped = jax.jit(jax.vmap(tuned, (0, None)))
    np.testing.assert_allclose(mapped(x, weight)[:, 0], formula(x[:, 0], weight), 1e-4, 1e-4)
