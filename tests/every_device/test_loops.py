"""The laws of `trainstep` and `sweep`."""

import jax
import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.helpers import KEY, assert_close, assert_equal, assert_on, compilations
from tests.samples.classifier import X, Y, loss
from tests.samples.varied import OPTIMIZERS, varied


@pytest.mark.parametrize("kind", range(4))
def test_a_loop_of_trainstep_equals_a_plain_optax_loop(kind, move):
    start, optimizer = varied(kind) | move, OPTIMIZERS[kind % 3](0.05)
    before = fl.read(start)

    @jax.jit
    def plain(model, state, batch, key):
        flat, rebuild = fl.destructure(model)

        def at(flat):
            (value, metrics), after = fl.in_training(loss)(rebuild(flat), *batch, key=key)
            return value, (metrics, after)

        (value, (metrics, after)), grad = jax.value_and_grad(at, has_aux=True)(flat)
        updates, state = optimizer.update(grad, state, flat)
        return (value, metrics), fl.destructure(after)[1](flat + updates), state

    model, opt = start, fl.setup(optimizer, start)
    expected, state = start, optimizer.init(fl.destructure(start)[0])
    for step, batch in enumerate(fl.DataLoader(move((X[:40], Y[:40])), 8)):
        key = move(np.array([0, step], np.uint32))
        result, model, opt = fl.trainstep(loss, model, batch, opt, key=key)
        wanted, expected, state = plain(expected, state, batch, key)
        assert_close((result, model), (wanted, expected), 1e-4)
    assert_on((model, opt), move)
    assert_equal(start, before)


@pytest.mark.parametrize("kind", range(3))
def test_each_member_of_a_sweep_equals_its_own_trainer(kind, move):
    twice = varied(kind) | move
    models = [twice, twice, varied(kind, seed=1) | move]
    optimizers = [OPTIMIZERS[kind](rate) for rate in (0.05, 0.01, 0.03)]
    data, held_out = fl.DataLoader((X[:20], Y[:20]), 8, shuffle=True), (X[20:], Y[20:])
    results = fl.sweep(loss, models, data, optimizers, 2, validation=held_out, key=KEY)
    for start, optimizer, (model, history) in zip(models, optimizers, results, strict=True):
        trainer = fl.Trainer(loss, start, optimizer, key=KEY)
        expected = trainer.fit(data, 2, validation=held_out)
        assert list(history) == list(expected)
        assert_close((model, dict(history)), (trainer.model, dict(expected)), 1e-4)
        assert_on(model, move)


@pytest.mark.parametrize("long", [False, True])
def test_a_member_that_fails_stops_alone(move, long, monkeypatch):
    from fluxlike.runtime import tuning

    monkeypatch.setattr(tuning, "SECONDS_TO_REPAY", 0 if long else 1e9)
    tunings = tuning.Tuning(steps_a_dispatch=4), tuning.LONG._replace(steps_a_dispatch=4)
    monkeypatch.setattr(tuning, "tuning_for", lambda _, *, half, long: tunings[long])
    model, data = fl.Dense(4, 4) | move, fl.DataLoader(move((X[:32], X[:32])), 8)

    def error(model, x, y):
        return fl.mse(model(x), y)

    optimizers = [optax.sgd(0.1), optax.sgd(1e4)]
    with pytest.warns(UserWarning, match=r"member 1 stopped at step \d.*loss itself is inf"):
        results = fl.sweep(error, [model] * 2, data, optimizers, 3)
    good, bad = (fl.Trainer(error, model, optimizer) for optimizer in optimizers)
    good.fit(data, 3)
    with pytest.raises(fl.TrainingError):
        bad.fit(data, 3)
    assert [len(history["loss"]) for _, history in results] == [3, 1]
    for (found, history), trainer in zip(results, (good, bad), strict=True):
        assert_close((found, dict(history)), (trainer.model, dict(trainer.history)), 1e-3)


def test_new_rates_lambdas_and_folds_compile_nothing(move):
    model = fl.Dense(4, 3) | move
    opt, folds = fl.setup(optax.adam(0.1), model), fl.kfolds((X[:40], Y[:40]), 2)

    def run(rate, training, held_out):
        x, y = move(training)
        fl.trainstep(lambda m: loss(m, x, y), model, (), fl.adjust(opt, optax.adam(rate)))
        optimizers = [optax.adam(rate), optax.adam(rate / 3)]
        fl.sweep(loss, [model] * 2, [training], optimizers, validation=held_out)

    run(0.03, *folds[0])
    with compilations() as seen:
        run(0.02, *folds[1])
    assert seen == []
