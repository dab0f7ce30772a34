"""Checks that every layer in the catalogue must pass."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlike as fl
from tests.checks.catalogue import LAYERS, NAMES, build, every_layer, score
from tests.helpers import assert_close, assert_equal, randn, trained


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
