"""Our own kernel for LSTMs and GRUs in 16 bits: that it is used, and that it is right."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from fluxlike.kernels.recurrence import hopper, plain
from fluxlike.layers import cells
from fluxlike.runtime import tuning
from tests.derivatives import assert_near, derivatives
from tests.helpers import randn

pytestmark = pytest.mark.usefixtures("an_h100")
GATES = {"lstm": cells._lstm, "gru": cells._gru}


def arrays(kind, steps, rows, size):
    """The weight, the input, the side input and the state."""
    count, h = 4 if kind == "lstm" else 3, randn(rows, size)
    rest = (None, (h, -h)) if kind == "lstm" else (randn(steps, rows, size), (h,))
    return randn(size, count * size) / size**0.5, randn(steps, rows, count * size), *rest


def forms(kind, mask):
    def call(form, weight, x, side, state):
        return form(weight, None, (x, side, mask), state)

    own, formula = (
        functools.partial(hopper.recur, GATES[kind]),
        functools.partial(plain, GATES[kind], 1),
    )
    return functools.partial(call, own), functools.partial(call, formula)


@pytest.mark.parametrize(
    ("kind", "rows", "size", "masked", "convert"),
    [
        ("lstm", 20, 512, True, fl.bf16),
        ("lstm", 1, 448, False, fl.f16),
        ("gru", 256, 512, False, fl.bf16),
        ("gru", 5, 128, True, fl.f16),
    ],
)
def test_it_agrees_with_the_plain_form(kind, rows, size, masked, convert, move):
    args = convert(arrays(kind, 17, rows, size))
    own, formula = forms(kind, randn(17, rows, 1) > -0.7 if masked else None)
    assert_near(derivatives(own, *move(args)), derivatives(formula, *fl.f32(fl.cpu(args))))


@pytest.mark.parametrize("kind", GATES)
def test_inf_and_nan_go_where_they_do_in_the_plain_form(kind, move):
    def both(form, args, dy):
        (y, _), pullback = jax.vjp(lambda *xs: (form(*xs)[0], ()), *args)
        return jax.tree.leaves((y, pullback((dy, ()))))

    runs = [jax.jit(functools.partial(both, form)) for form in forms(kind, None)]
    given, structure = jax.tree.flatten((arrays(kind, 16, 3, 128), randn(16, 3, 128, seed=1)))
    for which, bad in itertools.product(range(1, len(given)), (np.inf, -np.inf, np.nan)):
        leaves = [x.astype(jnp.bfloat16) for x in given]
        leaves[which][(7, 1, 5)[-leaves[which].ndim :]] = bad
        found = (fl.read(fl.f32(run(*move(structure.unflatten(leaves))))) for run in runs)
        for a, b in zip(*found, strict=True):
            assert (np.isfinite(a) == np.isfinite(b)).all(), f"{bad} in array {which}"
            np.testing.assert_allclose(a[np.isfinite(b)], b[np.isfinite(b)], 0.1, 0.3)


@pytest.mark.parametrize(
    "build",
    [
        lambda: fl.Bidirectional(fl.LSTM(8, 128), fl.LSTM(8, 128)),
        lambda: fl.Ensemble(fl.GRU(8, 128), fl.GRU(8, 128)),
    ],
)
def test_a_layer_uses_it_with_a_mask_in_both_directions_and_under_a_map(build, move):
    mask = np.arange(24) < np.array([[24], [9], [0], [1]])
    model, x = fl.bf16((build(), np.where(mask[..., None], randn(4, 24, 8), np.nan)))

    @jax.jit
    def gradient(model, x):
        return jax.grad(lambda m: jnp.sin(m(x, mask=mask).astype(np.float32)).sum())(model)

    assert "mosaic_gpu" in gradient.lower(*move((model, x))).as_text()
    assert_near(gradient(*move((model, x))), gradient(*fl.f32(fl.cpu((model, x)))))


def test_a_long_run_and_a_short_one_learn_alike(move, monkeypatch):
    model, x = move((fl.LSTM(8, 128), randn(8, 32, 8)))

    def losses(seconds):
        monkeypatch.setattr(tuning, "SECONDS_TO_REPAY", seconds)
        trainer = fl.Trainer(
            lambda m, x: fl.mse(m(x), 0.5), model, optax.adam(0.01), compute_dtype=jnp.bfloat16
        )
        return trainer.fit([x], 5)["loss"]

    assert losses(0) == pytest.approx(losses(1e9), rel=0.03)
