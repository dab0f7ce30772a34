"""Plain calls and `Predictor` give what Python gives, operation by operation, on any device."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.helpers import KEY, assert_close, assert_equal, assert_on, compilations, randn

pytestmark = pytest.mark.usefixtures("without_tf32")


@contextlib.contextmanager
def _as_python():
    # With no jit, JAX itself reads from the device which platform's convolution to run.
    with jax.disable_jit(), fl.allowscalar(True):
        yield


def _network():
    norm = fl.replace(
        fl.BatchNorm(4, fl.relu),
        {
            **{name: randn(4, seed=i) for i, name in enumerate(["weight", "bias", "running_mean"])},
            "running_var": 0.5 + randn(4) ** 2,
        },
    )
    conv = fl.replace(fl.Conv((2,), 3, 4, pad="same"), {"bias": randn(4, seed=7)})
    return fl.Chain(conv, norm, fl.Dropout(0.5), fl.Dense(4, 3))


def test_a_plain_call_is_one_program_for_all_models_built_alike(move):
    one, other, x = move((_network(), _network(), randn(2, 13, 3)))
    with compilations() as seen:
        outputs = one(x), other(x)
    assert len(seen) == 1
    assert_on(outputs, move)
    with _as_python():
        assert_close(outputs, (one(x), other(x)))


def test_fluxs_loop_has_the_masks_statistics_and_gradients_of_python(move):
    model, x, y = move((_network(), randn(2, 5, 3), np.arange(10).reshape(2, 5) % 3))

    def loss(m):
        return fl.logitcrossentropy(m(m(x)), y) + jax.random.uniform(m.rng())

    def step():
        (value, new), (grads,) = fl.withgradient(lambda m: fl.in_training(loss)(m, key=KEY), model)
        return value, fl.update(fl.setup(optax.sgd(1.0), model), new, grads)[1]

    compiled = step()
    assert_on(compiled, move)
    with _as_python():
        assert_close(compiled, step())


def test_a_bad_index_is_named_after_good_ones_were_compiled(move):
    model = move(fl.Chain(fl.Chain(fl.Embedding(3, 2)), fl.Dense(2, 2)))
    for call in (model, fl.Predictor(model), lambda x: fl.gradient(lambda m: m(x).sum(), model)):
        call(np.array([0, 2]))
        with pytest.raises(ValueError, match=r"^layers.0.layers.0: .*index 3 at position 1"):
            call(np.array([0, 3]))
        with pytest.raises(OverflowError, match="holds 4294967296"):
            call(np.array([0, 2**32]))


def test_a_predictor_gives_the_models_output_in_numpy_with_and_without_a_mask(move):
    model, x = move(_network()), randn(2, 5, 3)
    predictor, mask = fl.Predictor(model), np.arange(5) < np.array([[3], [5]])
    for keywords in ({}, {"mask": mask}, {"mask": move(~mask)}):
        y = predictor(x.astype(np.float64), **keywords)
        assert (type(y), y.dtype, y.flags.writeable) == (np.ndarray, np.float32, True)
        assert_close(y, model(x, **keywords))


def test_threads_share_a_predictors_program_and_get_their_own_answers(move):
    model, inputs = move(fl.Dense(3, 2)), list(randn(32, 1, 3))
    fl.Predictor(model)(inputs[0])
    predictor = fl.Predictor(model)
    with compilations() as seen, ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(predictor, inputs))
    assert len(seen) <= 1
    assert_equal(outputs, list(map(predictor, inputs)))
    assert_close(np.concatenate(outputs), model(np.concatenate(inputs)))
