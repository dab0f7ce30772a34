"""The trainer: agreement with plain loops, its options, the guard and the history."""

import functools
import io
import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.helpers import KEY, assert_close, assert_equal, compilations, randn
from tests.samples.classifier import X, Y, loss, make, network, shuffled
from tests.samples.tiny import ONE, dense, total


def decays(params):
    return jax.tree.map(lambda p: p.ndim > 1, params)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(
            optax.clip_by_global_norm(0.1),
            optax.adamw(optax.linear_schedule(0.1, 0, 4), weight_decay=1, mask=decays),
        ),
        optax.lars(0.5),
        optax.contrib.muon(0.05),
        optax.lbfgs(),
        optax.chain(optax.sgd(3.0), optax.contrib.reduce_on_plateau(patience=1, rtol=0.5)),
        optax.MultiSteps(optax.inject_hyperparams(optax.sgd)(0.1), 2),
    ],
    ids=["adamw", "lars", "muon", "lbfgs", "plateau", "multisteps"],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning:optax")
def test_any_optimiser_gives_what_a_plain_optax_loop_gives(optimizer):
    model = fl.Chain(fl.Dense(4, 5, fl.tanh), fl.Dense(5, 3))

    @jax.jit
    def step(model, state):
        def value_fn(m):
            return loss(m, X, Y)[0]

        value, grads = jax.value_and_grad(value_fn)(model)
        extras = {"value": value, "grad": grads, "value_fn": value_fn}
        updates, state = optax.with_extra_args_support(optimizer).update(
            grads, state, model, **extras
        )
        return optax.apply_updates(model, updates), state

    with jax.numpy_rank_promotion("allow"):
        expected = functools.reduce(
            lambda pair, _: step(*pair), range(4), (model, optimizer.init(model))
        )[0]
        assert_close(fl.train(loss, model, [(X, Y)], optimizer, 4), expected, 1e-4)


def test_fit_gives_what_step_gives_and_leaves_models_and_snapshots_alone():
    model = network()
    before, by_fit, by_step = fl.read(model), make(model), make(model)
    history = by_fit.fit(fl.DataLoader((X, Y), 20, shuffle=True, seed=3))
    snapshot = by_step.model
    losses = [by_step.step(*batch) for batch in fl.DataLoader((X, Y), 20, shuffle=True, seed=3)]
    assert_equal(by_fit.model, by_step.model)
    assert history["loss"] == pytest.approx([np.average(losses, weights=[20, 20, 6])])
    assert_equal((model, snapshot), (before, before))


def test_each_step_has_its_own_dropout_mask_and_a_seed_repeats_them():
    def masks():
        fl.seed(5)
        model = fl.Chain(fl.Scale(20), fl.Dropout(0.5))
        trainer = fl.Trainer(lambda m, x: m(x).sum(), model, optax.sgd(0.0))
        return [float(trainer.step(2.0 ** np.arange(20))) for _ in range(2)]

    first, second = masks()
    assert first != second
    assert masks() == [first, second]


def test_any_structure_trains_and_a_batch_may_be_a_dict_or_be_reused():
    model = {"layer": fl.Dense(4, 3), "scale": np.ones(()), "name": "pair"}
    trainer = fl.Trainer(
        lambda m, b: fl.logitcrossentropy(m["scale"] * m["layer"](b["x"]), b["y"]),
        model,
        optax.sgd(0.1),
    )
    x = X.copy()
    first = trainer.step({"x": x, "y": fl.onehotbatch(Y, 3)})
    x[:] = np.nan
    assert_close(first, fl.logitcrossentropy(model["layer"](X), Y))
    assert (trainer.model["name"], float(trainer.model["scale"]) < 1) == ("pair", True)
    with pytest.raises(TypeError, match="only arrays of numbers"):
        trainer.step({"x": ["text"]})


def test_validation_runs_in_test_mode_and_a_loss_may_draw_keys_there():
    trainer = make()
    history = trainer.fit(shuffled(), validation=(X, Y))
    assert history["val_loss"] == pytest.approx([float(loss(trainer.model, X, Y)[0])])

    def noise(m, x):
        return jax.random.uniform(m.rng())

    values = [fl.evaluate(noise, trainer.model, [X], key=key) for key in (KEY, KEY, None)]
    assert values[0] == values[1] != values[2]


def test_a_failed_step_changes_nothing_halts_the_rest_and_raises_once():
    trainer, reference = make(), make()
    trainer.step(X, Y), reference.step(X, Y)
    bad = np.where(np.arange(46)[:, None] == 3, np.inf, X)
    with pytest.raises(
        fl.TrainingError, match=r"step 2: input 0 of the batch holds inf at position \(3, 0\)"
    ):
        assert np.isnan(trainer.step(bad, Y))
        assert_equal(trainer.model, reference.model)
        for _ in range(100_000):
            assert np.isnan(trainer.step(X, Y))
    trainer.sync()
    assert_equal(trainer.step(X, Y), reference.step(X, Y))


def test_skipped_steps_are_counted_and_left_out_of_the_history():
    model = fl.testmode(network(), "layers.2")
    trainer, reference = make(model, on_nonfinite="skip"), make(model)
    history = trainer.fit([(X, Y), (X * np.nan, Y), (X, Y)])
    assert (trainer.steps, trainer.skipped, history) == (3, 1, reference.fit([(X, Y)] * 2))
    assert_equal(trainer.model, reference.model)


def test_loss_scaling_saves_small_gradients_and_backs_off_from_large_ones():
    def change(factor):
        model = fl.Dense(1, 1, bias=False, init=fl.zeros)
        f = lambda m, x: m(x).astype(jnp.float32).sum() * factor  # noqa: E731
        return fl.train(
            f, model, [np.ones(1)], optax.sgd(1 / factor), 10, compute_dtype=jnp.float16
        ).weight.item()

    assert change(1e-8) == pytest.approx(-10, rel=1e-2)
    assert change(8.0) == -7  # 8 times 2**15, 2**14 and 2**13 overflow


def test_thawing_keeps_the_optimisers_state_and_count():
    trainer = make(fl.freeze(network(), "layers.0"))
    trainer.fit([(X, Y)], 3)
    assert_equal(trainer.model[0], network()[0])
    before = trainer._engine.copy("optimizer")[0]
    trainer.model = fl.thaw(trainer.model)
    after = trainer._engine.copy("optimizer")[0]
    assert_equal((after.count, after.mu[3]), (before.count, before.mu[3]))
    trainer.step(X, Y)
    assert trainer.steps == 4
    assert (trainer.model[0].weight != network()[0].weight).all()


def test_assigning_a_model_of_the_same_form_compiles_nothing():
    trainer = make()
    for _ in range(2):
        with compilations() as seen:
            trainer.model = trainer.model
            trainer.step(X, Y)
    assert seen == []


@pytest.mark.parametrize("data", [shuffled, lambda: list(fl.DataLoader((X, Y), 8, partial=False))])
def test_the_next_fit_goes_on_from_where_steps_stopped(data):
    whole, pieces = make(), make()
    history = whole.fit(data(), 3)
    assert len(pieces.fit(data(), steps=7)["loss"]) == 2
    pieces.fit(data(), 5, steps=3), pieces.fit(data())
    assert (pieces.steps, pieces.history) == (15, history)
    assert_equal(pieces.model, whole.model)


def test_a_generator_loses_no_batch_and_cannot_last_two_epochs():
    trainer, counter = make(), itertools.count()
    trainer.fit(((X, Y) for _ in counter), steps=3)
    assert next(counter) == 3
    with pytest.raises(fl.TrainingError, match="ran dry"):
        trainer.fit(iter([(X, Y)]), 2)
    with pytest.raises(TypeError, match="DataLoader"):
        trainer.fit((X, Y))


def test_the_bar_shows_in_a_terminal_and_is_quiet_in_logs(monkeypatch, capsys):
    trainer = make()
    trainer.fit(shuffled())
    assert capsys.readouterr() == ("", "")
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    trainer.fit(shuffled(), 2)
    assert all(
        part in terminal.getvalue().split("\r")[-1]
        for part in ("epoch 2/2", "10/10", "step", "cpu", "loss")
    )


def test_a_plot_has_a_panel_a_metric(tmp_path):
    figure = fl.History(loss=[2, 1], val_loss=[3, 2], accuracy=[0, 1]).plot(tmp_path / "plot.png")
    assert [(panel.get_title(), len(panel.lines)) for panel in figure.axes] == [
        ("loss", 2),
        ("accuracy", 1),
    ]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "options",
    [
        {"accumulate": 0},
        {"on_nonfinite": "ignore"},
        {"compute_dtype": int},
        {"shard_params": True},
        {"devices": [0]},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        make(**options)


def test_a_schedule_that_is_not_finite_never_reaches_the_model():
    trainer = make(optimizer=optax.sgd(lambda step: 0.1 / jnp.sqrt(step)))
    with pytest.raises(fl.TrainingError, match="schedule"):
        trainer.fit([(X, Y)])
    assert_equal(trainer.model, network())


def test_a_python_number_in_a_model_warns_that_it_is_not_trained():
    with pytest.warns(UserWarning, match="b is a Python number"):
        fl.setup(optax.sgd(0.1), {"w": np.ones(1), "b": 0.0})


def test_an_epoch_that_steps_happened_to_finish_is_not_counted_again():
    class Unsized:
        def __iter__(self):
            return iter([(X, Y)] * 3)

    trainer = make()
    trainer.fit(Unsized(), steps=3), trainer.fit(Unsized())
    assert (trainer.steps, len(trainer.history["loss"])) == (6, 2)


def test_training_that_would_do_nothing_is_refused_and_half_weights_warn():
    model = fl.Dense(4, 3)
    with pytest.raises(ValueError, match="does not depend on the trainable arrays"):
        fl.train(lambda m, x, y: loss(model, x, y), model, [(X, Y)], optax.sgd(0.1))
    with pytest.warns(UserWarning, match="compute_dtype"):
        make(fl.bf16(model))


def test_metrics_and_a_new_optimiser_or_loss_take_effect():
    trainer = fl.Trainer(
        lambda m, x: (total(m, x), {"x": x}), dense(), optax.adam(1), grad_norm=True
    )
    trainer.step(3 * ONE)
    assert_close(trainer.metrics, {"grad_norm": 10**0.5, "x": 3})
    moments = trainer.opt_state[0]
    trainer.optimizer = optax.chain(optax.clip(9), optax.adam(lambda step: 10.0 * step))
    assert_equal(trainer.opt_state[1][0], moments)
    trainer.step(3 * ONE)
    assert trainer.model.bias.item() == pytest.approx(-11, rel=1e-4)
    with pytest.warns(UserWarning, match=r"ScaleByAdamState.mu"):
        trainer.optimizer = optax.inject_hyperparams(optax.sgd)(5.0)
    trainer.optimizer, trainer.loss = (
        optax.inject_hyperparams(optax.sgd)(1.0),
        lambda m, x: -total(m, x),
    )
    trainer.step(ONE)
    assert trainer.model.bias.item() == pytest.approx(-10, rel=1e-4)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_carry_passes_between_batches_and_starts_anew_each_epoch(accumulate, tmp_path):
    def step(m, state, x):
        y, state = m(x, state)
        return jnp.square(y).mean(), state

    model, x = fl.LSTM(1, 2, return_state=True), randn(2, 6, 1)
    start, batches = fl.initialstates(model, 2), [x[:, :3], x[:, 3:]]
    expected = float(jnp.square(model(x)[0]).mean())

    def new():
        return fl.Trainer(step, model, optax.sgd(0), carry=start, accumulate=accumulate)

    trainer = new()
    trainer.fit(batches, steps=3)
    trainer.save(tmp_path / "run")
    trainer = new().restore(tmp_path / "run")
    assert_close(trainer.carry, model(batches[0])[1])
    trainer.fit(batches, validation=batches)
    found = [*trainer.history["loss"], *trainer.history["val_loss"]]
    assert [*found, fl.evaluate(step, model, batches, carry=start)] == pytest.approx([expected] * 4)
    trainer.carry = start
    assert_equal(trainer.carry, start)


def test_frozen_half_arrays_stay_half_and_predict_takes_keywords_and_a_loader():
    model = fl.freeze(fl.bf16(dense()), "weight")
    trained = fl.train(total, model, [ONE], optax.sgd(0.1), compute_dtype=jnp.bfloat16)
    assert [x.dtype for x in jax.tree.leaves(trained)] == [jnp.bfloat16, jnp.float32]
    attention, x = fl.MultiHeadAttention(4, heads=2), randn(4, 3, 4)
    options = {"mask": randn(4, 3) > -1, "causal": True}
    assert_close(fl.predict(attention, fl.DataLoader(x, 2), **options), attention(x, **options))
