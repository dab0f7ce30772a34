"""Training on a device, on its own tuned path and on the other platform's."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from fluxlike.runtime import tuning
from tests.helpers import KEY, assert_close, assert_equal, assert_on, compilations
from tests.samples.classifier import X, Y, loss, network


@pytest.fixture(params=["short", "long"])
def many_steps(request, monkeypatch):
    """A GPU's two ways on any device: five steps a dispatch, and in a long run packed buffers."""
    is_long = request.param == "long"
    monkeypatch.setattr(tuning, "SECONDS_TO_REPAY", 0 if is_long else 1e9)
    tunings = tuning.Tuning(steps_a_dispatch=5), tuning.LONG._replace(steps_a_dispatch=5)
    monkeypatch.setattr(tuning, "tuning_for", lambda _, *, half, long: tunings[long])
    return is_long


def test_many_steps_a_dispatch_give_what_single_steps_on_the_cpu_give(move, many_steps):
    plain = fl.Trainer(loss, network() | fl.cpu, optax.adam(0.01), key=KEY)
    expected = plain.fit(fl.DataLoader((X, Y), 4, shuffle=True, transform=lambda x, _: x), 2)
    trainer = fl.Trainer(loss, network() | move, optax.adam(0.01), key=KEY)
    history = trainer.fit(fl.DataLoader(move((X, Y)), 4, shuffle=True), 2)
    assert trainer._engine.joining(move((X[:4], Y[:4])), None) == (5, many_steps)
    assert (len(trainer._engine._store.buffers) == 2) == many_steps  # floats, and integers
    assert_on(trainer.model, move)
    assert_close((trainer.model, dict(history)), (plain.model, dict(expected)), 1e-3)


@pytest.mark.parametrize("on_device", [True, False])
def test_a_bad_label_inside_a_dispatch_is_found_and_halts_the_rest(move, many_steps, on_device):
    data = X, np.where(np.arange(46) == 21, 3, Y)
    trainer, reference = (
        fl.Trainer(loss, network() | move, optax.adam(0.01), key=KEY) for _ in range(2)
    )
    with pytest.raises(fl.TrainingError, match=r"step 6: .*class 3 at position 1 .*item 21 "):
        trainer.fit(fl.DataLoader(move(data) if on_device else data, 4))
    reference.fit(fl.DataLoader((X, Y), 4, transform=lambda batch, _: batch), steps=5)
    assert trainer.steps == 5
    assert_close(trainer.model, reference.model, 1e-4)


@pytest.mark.usefixtures("many_steps")
def test_batch_sizes_whose_parts_are_alike_do_not_share_a_loop(move):
    for size in (10, 11):
        trainer = fl.Trainer(
            lambda w, x: (w * x).mean(), move(np.zeros(1)), optax.sgd(1.0), accumulate=3
        )
        trainer.fit(fl.DataLoader(move(np.arange(110.0)), size), steps=5)
        assert_close(trainer.model, [-np.arange(5 * size).sum() / size])


def test_batches_of_one_shape_compile_once(move):
    trainer = fl.Trainer(loss, network() | move, optax.adam(0.01))
    batches = [(X, Y), move((X, Y)), (jnp.asarray(X), Y.tolist()), (X.astype(np.float64), Y)]
    trainer.step(*batches[0])
    with compilations() as seen:
        for batch in batches[1:]:
            trainer.step(*batch)
    assert not seen


def test_a_batch_on_another_device_names_the_mover(move):
    trainer = fl.Trainer(loss, network() | move, optax.adam(0.01))
    with pytest.raises(fl.DeviceError, match=rf"fl\.{move.platform}"):
        trainer.step(*fl.cpu((X, Y)))
    assert np.isfinite(fl.read(trainer.step(X, Y)))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_computes_in_that_type_and_keeps_float32_weights(move, dtype):
    seen = []

    def watched(model, x, y):
        seen.append(model(x).dtype)
        return loss(model, x, y)

    full = fl.train(loss, fl.testmode(network(), "layers.2") | move, [(X, Y)], optax.sgd(0.5), 10)
    half = fl.train(
        watched,
        fl.testmode(network(), "layers.2") | move,
        [(X, Y)],
        optax.sgd(0.5),
        10,
        compute_dtype=dtype,
    )
    assert set(seen) == {jnp.dtype(dtype)}
    assert {x.dtype for x in jax.tree.leaves(half)} == {np.dtype(np.float32)}
    assert_close(fl.params(half), fl.params(full), 0.05)


def test_accumulated_parts_give_the_whole_batchs_step(move):
    model = fl.Chain(fl.Dense(4, 8, fl.tanh), fl.Dense(8, 3)) | move
    whole, parts = (fl.Trainer(loss, model, optax.sgd(0.5), accumulate=n) for n in (1, 4))
    histories = [dict(trainer.fit([(X, Y), (X[:3], Y[:3])])) for trainer in (whole, parts)]
    assert_close((parts.model, histories[1]), (whole.model, histories[0]))


def test_a_run_saved_on_one_device_goes_on_on_another(move, many_steps, tmp_path):
    there, here = (
        fl.Trainer(loss, network() | mover, optax.adam(0.01)) for mover in (move, fl.cpu)
    )
    data = fl.DataLoader((X, Y), 4, shuffle=True)
    there.fit(data, steps=5)
    there.save(tmp_path / "run")
    here.restore(tmp_path / "run")
    assert_equal(here.model, there.model)
    assert_close(dict(here.fit(data)), dict(there.fit(data)), 1e-3)
    assert_on(here.model, fl.cpu)
    assert_on(fl.load(tmp_path / "run", like=there.model), move)


def test_evaluate_and_predict_run_where_the_model_is(move):
    model = network() | move
    scores = fl.predict(model, X, batchsize=20)
    assert_on(scores, move)
    assert_close(scores, fl.cpu(model)(X))
    assert_close(fl.evaluate(loss, model, fl.DataLoader((X, Y), 20)), loss(model, X, Y))


@pytest.mark.usefixtures("many_steps")
def test_a_change_between_two_fits_is_followed_from_the_first_step(move):
    rates = {(0, index): 1.0 for index in range(999)}  # out of the cheap check's sight
    trainer = fl.Trainer(
        lambda w, x: rates[0, 5] * (w * x).sum(), move(np.zeros(1)), optax.sgd(1.0)
    )
    data = fl.DataLoader(move(np.ones(10)))
    trainer.fit(data), trainer.fit(data)
    rates[0, 5] = 10.0
    trainer.fit(data)
    assert (fl.read(trainer.model).tolist(), trainer.steps) == ([-120], 30)


def test_an_average_a_carry_and_collected_rows_run_on_the_device(move, many_steps, tmp_path):
    def step(w, count, x):
        return ((w * x).sum(), {"top": fl.Collect(np.max, x * count)}), count + 1

    def new():
        return fl.Trainer(step, move(np.zeros(1)), optax.sgd(1.0), ema=0.5, carry=1, grad_norm=True)

    data = fl.DataLoader(move(np.ones(10)))
    new().fit(data, steps=7, callbacks=[fl.Checkpoint(tmp_path)])
    trainer = new().restore(tmp_path)
    assert trainer.fit(data) == {"loss": [-4.5], "grad_norm": [1], "top": [10]}
    assert_on((trainer.ema_model, trainer.carry, trainer.metrics), move)
    assert_close(trainer.ema_model, [-9 - 0.5**10])
