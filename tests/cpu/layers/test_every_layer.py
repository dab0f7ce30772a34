"""Checks that every layer in the catalogue must pass."""

import copy
import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlike as fl
from tests.helpers import assert_close, assert_equal, randn, trained
from tests.samples.catalogue import LAYERS, NAMES, build, every_layer, score


def test_the_catalogue_has_every_public_layer():
    public = {name for name, value in vars(fl.layers).items() if isinstance(value, type)}
    assert [name for name in public if not any(f"{name}(" in code for code in LAYERS)] == []


@every_layer
def test_derivatives_match_finite_differences_in_float64(code):
    """Plain `jit`, `vmap`, `grad` and `jvp`, to second order, in parameters and input."""
    layer, x = build(code)
    with jax.enable_x64():
        point, rebuild = fl.destructure(fl.f64((layer, x)))
        direction, step = randn(len(point)).astype(np.float64), 1e-6

        def f(flat):
            return score(*rebuild(flat))

        @jax.jit
        @jax.vmap
        def measured(flat):
            return jax.jvp(jax.value_and_grad(f), (flat,), (direction,))

        points = np.asarray(point) + np.outer([0, step, -step], direction)
        (values, grads), (slopes, curves) = jax.device_get(measured(points))
    assert np.abs(grads[0]).max() > 0
    difference = (values[1] - values[2]) / (2 * step)
    assert_close([grads[0] @ direction, slopes[0]], [difference, difference], 1e-6)
    assert_close(curves[0], (grads[1] - grads[2]) / (2 * step), 1e-5)


@every_layer
def test_a_layer_computes_in_bfloat16(code):
    layer, x = build(code)

    @jax.jit
    def both(layer, x):
        half = fl.bf16((layer, x))
        grads = jax.grad(score, allow_int=True)(*half)
        return layer(x), half[0](half[1]), trained(*half)[0], fl.params(grads), fl.params(half[0])

    full, half, in_training, grads, params = both(layer, x)
    assert {y.dtype for y in jax.tree.leaves((half, in_training))} == {np.dtype(jnp.bfloat16)}
    assert [g.dtype for g in grads] == [p.dtype for p in params]
    assert_close(half, full, 0.08)


@every_layer
def test_a_layer_survives_copies_files_and_printing(code, tmp_path):
    layer, x = build(code)
    flat, rebuild = fl.destructure(layer)
    own = "Noisy" in code or "DropCell" in code
    fl.save(tmp_path / "layer", layer)
    loaded = fl.load(tmp_path / "layer", like=build(code)[0] if own else None)
    for twin in (
        copy.deepcopy(layer),
        pickle.loads(pickle.dumps(layer)),
        jax.jit(lambda re: re(flat))(rebuild),
        loaded,
    ):
        assert jax.tree.structure(twin) == jax.tree.structure(layer)
        assert_equal(twin, layer)
        assert repr(twin) == repr(layer)
    assert fl.outputsize(eval(repr(layer), NAMES), x) == fl.outputsize(layer, x)


@every_layer
def test_a_wrong_input_is_an_error_that_names_the_layer(code):
    layer, x = build(code)
    with pytest.raises(TypeError, match=r"^layers\.1[.:]"):
        fl.Chain(fl.identity, layer)("text")
    if "Dropout(" not in code:
        with pytest.raises((fl.ShapeError, TypeError), match=r"^layers\.0[.:]"):
            fl.Chain(layer)(np.ones(7, np.float32) if x.dtype.kind == "f" else x / 2)


@pytest.mark.parametrize(
    "code",
    [
        "Dense(0, 2)",
        "Dense(2.0, 2)",
        "Dense(2, 2, 'relu')",
        "Dense(2, 2, bias=1)",
        "Scale()",
        "Bilinear(1, 2, -1)",
        "Embedding(3, 2, padding_idx=3)",
        "EmbeddingBag(3, 2, reduction='sum')",
        "PReLU(0)",
        "Chain([relu])",
        "Chain(Dense)",
        "Chain(relu, a=relu)",
        "Parallel(jnp.add)",
        "Maxout()",
        "SkipConnection(relu, '+')",
        "Remat(1)",
        "Conv((3,), 1, 1, pad='valid')",
        "Conv((3, 3), 1, 1, pad=(1, 1, 1))",
        "Conv((3,), 1, 1, pad=-1)",
        "DepthwiseConv((3,), 2, 3)",
        "ConvTranspose((3,), 1, 1, outpad=-1)",
        "MaxPool(2)",
        "MeanPool((2,), pad=2)",
        "AdaptiveMaxPool((0,))",
        "Upsample('cubic', scale=2)",
        "Upsample()",
        "Upsample('bilinear', size=(2,))",
        "Upsample(scale=0)",
        "PixelShuffle(0)",
        "BatchNorm(2, momentum=2)",
        "GroupNorm(4, 3)",
        "LayerNorm(2, eps=-1)",
        "RMSNorm(())",
        "WeightNorm(Dropout(0.1))",
        "SpectralNorm(Dense(2, 2), iterations=0)",
        "AlphaDropout(-0.1)",
        "LSTM(2, 0)",
        "Recurrence(3)",
        "Bidirectional(GRUCell(1, 1), GRU(1, 1))",
        "MultiHeadAttention(6, heads=4)",
        "MultiHeadAttention(8, heads=4, kv_heads=3)",
        "MultiHeadAttention(6, heads=2, rotary=True)",
    ],
)
def test_bad_arguments_are_refused_when_a_layer_is_built(code):
    with pytest.raises((ValueError, TypeError), match=f"^{code.partition('(')[0]}"):
        eval(code, NAMES)


@pytest.mark.filterwarnings("ignore:a float64 array reached")
def test_wide_or_integer_data_never_widens_a_model():
    block = fl.SkipConnection(fl.Dense(2, 2), jnp.add)
    with jax.enable_x64():
        for layer, x in itertools.product(
            (block, fl.LayerNorm(2), fl.BatchNorm(2)), (np.ones((1, 2)), [[1, 2]])
        ):
            assert layer(x).dtype == np.float32
    assert fl.bf16(block)(np.ones(2)).dtype == jnp.bfloat16
