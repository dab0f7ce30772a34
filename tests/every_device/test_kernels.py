"""Each tuned kernel agrees with its plain form in value, gradient and second derivative."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlike as fl
from fluxlike.kernels import conv, entropy, interpolation, norm, pool, recurrence, reduce
from fluxlike.kernels.windows import Window
from fluxlike.layers import cells
from tests.derivatives import assert_agree, assert_near, derivatives
from tests.helpers import randn

pytestmark = pytest.mark.usefixtures("without_tf32")


@pytest.mark.parametrize(
    ("form", "geometry"),
    [
        (conv.forms.by_patches, conv.Geometry((2, 1), ((1, 1), (1, 0)), (1, 2))),
        (conv.cpu.correlate, conv.Geometry((1, 1), ((1, 1), (3, 0)), (1, 2))),
        (conv.forms.by_folding, conv.Geometry((2, 2), ((1, 1), (0, 2)), (1, 1))),
        (conv.forms.by_folding, conv.Geometry((2, 3), ((0, 0), (0, 0)), (1, 1))),
        (conv.forms.by_folding, conv.Geometry((4, 2), ((2, 0), (1, 0)), (1, 1))),
        (conv.forms.by_tiles, conv.Geometry((3, 2), ((1, 1), (0, 1)), (1, 1))),
        (conv.forms.by_lattices, conv.Geometry((1, 1), ((2, 1), (0, 3)), (2, 4))),
        (conv.gpu.correlate, conv.Geometry((1, 1), ((2, 2), (1, 0)), (2, 3))),
        (conv.gpu.correlate, conv.Geometry((2, 1), ((1, 1), (0, 1)), (1, 1))),
        (conv.gpu.correlate, conv.Geometry((1, 1), ((1, 2), (1, 0)), (1, 1), spread=(2, 3))),
    ],
)
def test_convolution(form, geometry, move, monkeypatch):
    monkeypatch.setattr(conv.cpu, "_CACHED_VALUES", 1000)  # one image at a time
    forms = (functools.partial(f, geometry=geometry) for f in (form, conv.plain))
    assert_agree(*forms, move((randn(2, 6, 6, 3), randn(3, 2, 3, 4) / 4)))


@pytest.mark.parametrize(("kernel", "stride"), [((7, 7), (2, 2)), ((5, 8), (3, 3))])
def test_folding_a_kernel_whose_blocks_overlap(kernel, stride, move):
    geometry = conv.Geometry(stride, ((3, 3), (3, 2)), (1, 1))
    forms = (functools.partial(f, geometry=geometry) for f in (conv.forms.by_folding, conv.plain))
    assert_agree(*forms, move((randn(2, 9, 8, 3), randn(*kernel, 3, 4) / 16)))


def test_interpolation(move):
    at = np.array([0, 0, 0.25, 0.5, 1, 1.75, 3.5, 4])
    places = {"axis": 1, "below": at.astype(int), "above": np.ceil(at).astype(int), "share": at % 1}
    forms = (
        functools.partial(f, **places) for f in (interpolation.interpolate, interpolation.plain)
    )
    assert_agree(*forms, move((randn(2, 6, 3),)))


@pytest.mark.parametrize(("axes", "activation"), [((0, 1), jax.nn.relu), ((1,), jnp.tanh)])
def test_standardising(axes, activation, move):
    forms = (
        lambda *xs, f=f: f(*xs, axes, 1e-3, activation)[0] for f in (norm.standardise, norm.plain)
    )
    assert_agree(*forms, move((randn(4, 5, 3) + 2, randn(1, 1, 3), randn(1, 1, 3, seed=1))))


@pytest.mark.parametrize(
    "window",
    [Window((2, 3), (2, 3), ((0, 0), (0, 0))), Window((3, 3), (2, 2), ((1, 1), (1, 0)))],
)
@pytest.mark.parametrize(
    "forms", [(pool.max_pool, pool.plain_max), (pool.mean_pool, pool.plain_mean)]
)
def test_pooling(window, forms, move):
    assert_agree(*(functools.partial(f, window=window) for f in forms), move((randn(2, 7, 6, 2),)))


def test_moments(move):
    forms = (functools.partial(f, axes=(0, 1)) for f in (reduce.moments, reduce.plain_moments))
    assert_agree(*forms, move((randn(4, 5, 3) + 2,)))


@pytest.mark.parametrize("offset", [0, 100])
def test_group_moments(offset, move):
    def plain(x):
        found = reduce.plain_moments(x.reshape(2, 5, 4, 2, 3), (1, 2, 4))
        return [jnp.repeat(values[..., 0], 3, -1) for values in found]

    x = randn(2, 5, 4, 6) + randn(6, seed=1)[None, None, None] + offset
    assert_agree(functools.partial(reduce.group_moments, groups=2), plain, move((x,)))


def test_cross_entropy(move):
    classes = np.array([[0, 4, 2], [1, 1, 3]])
    forms = (functools.partial(f, classes=classes) for f in (entropy.cross_entropy, entropy.plain))
    assert_agree(*forms, move((randn(2, 3, 5) * 3,)))


@pytest.mark.parametrize("gates", [cells._lstm, cells._gru_v3])
def test_recurrence(gates, move):
    lstm, mask = gates is cells._lstm, randn(11, 2, 1) > -1

    def call(form):
        return lambda w, extra, x, side, state: form(w, extra, (x, side, mask), state)

    width = 12 if lstm else 6
    extra, side = (None, None) if lstm else (randn(3, 3), randn(11, 2, 3))
    args = (
        randn(3, width) / 2,
        extra,
        randn(11, 2, width),
        side,
        (randn(2, 3), randn(2, 3, seed=1))[: 1 + lstm],
    )
    forms = (
        functools.partial(recurrence.recur, gates),
        functools.partial(recurrence.plain, gates, 1),
    )
    assert_agree(*map(call, forms), move(args))


@pytest.mark.parametrize("activation", [fl.gelu, fl.gelu_erf])
def test_activations_in_half_precision(activation, move):
    x = move(fl.bf16(randn(256) * 2))
    assert_near(derivatives(activation, x), derivatives(activation, fl.f32(x)))
