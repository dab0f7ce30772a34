"""The trainer: agreement with plain loops, the guard, history, callbacks and resuming."""

import functools
import io
import itertools
import os
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.checks.training import X, Y, loss, network
from tests.helpers import KEY, assert_close, assert_equal, compilations, python


def make(model=None, optimizer=None, **options):
    model = network() if model is None else model
    return fl.Trainer(loss, model, optimizer or optax.adam(0.01), **{"key": KEY} | options)


def shuffled():
    return fl.DataLoader((X, Y), 8, shuffle=True, partial=False)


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


def test_means_weigh_batches_by_size_and_pairs_are_summed_first():
    def measured(m, x, y):
        return m(x).sum() * 0 + y.mean(), {"positive": ((x[:, 0] * y).sum(), y.sum())}

    data = fl.DataLoader((np.arange(5.0)[:, None], np.array([1.0, 0, 0, 1, 1])), 4)
    history = fl.Trainer(measured, fl.Dense(1, 1), optax.sgd(0.1)).fit(data, 2, validation=data)
    assert list(history) == ["loss", "positive", "val_loss", "val_positive"]
    assert_close(np.array(list(history.values())), np.array([[0.6] * 2, [7 / 3] * 2] * 2))


def test_a_short_last_batch_counts_for_its_size_in_accuracy():
    data = fl.DataLoader((np.eye(2)[[0, 0, 0, 0, 1]], np.zeros(5, int)), 4)
    assert fl.evaluate(lambda m, x, y: {"accuracy": fl.accuracy(m(x), y)}, fl.Chain(), data) == {
        "accuracy": 0.8
    }


def test_validation_runs_in_test_mode_and_a_loss_may_draw_keys_there():
    trainer = make()
    history = trainer.fit(shuffled(), validation=(X, Y))
    assert history["val_loss"] == pytest.approx([float(loss(trainer.model, X, Y)[0])])

    def noise(m, x):
        return jax.random.uniform(m.rng())

    values = [fl.evaluate(noise, trainer.model, [X], key=key) for key in (KEY, KEY, None)]
    assert values[0] == values[1] != values[2]


def test_evaluate_and_predict_compile_once_a_shape():
    model, data = network(), fl.DataLoader((X, Y), 23)
    fl.evaluate(loss, model, data), fl.predict(model, X)
    other = fl.fmap(jnp.square, model)
    with compilations() as seen:
        fl.evaluate(loss, other, data), fl.predict(other, X.astype(np.float64))
    assert seen == []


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


@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (
            lambda m, x: jnp.sqrt(jnp.square(m(x) * 0).sum()),
            "the loss is 0, but the gradient of weight, bias",
        ),
        (lambda m, x: jnp.log(-jnp.square(m(x)).sum()), "the loss itself is nan"),
    ],
)
def test_the_replay_tells_a_bad_gradient_from_a_bad_loss(f, cause):
    with pytest.raises(fl.TrainingError, match=cause):
        fl.train(f, fl.Dense(4, 1), [X], optax.sgd(0.1))


def test_the_replay_finds_a_bad_label_in_an_accumulated_part():
    with pytest.raises(fl.TrainingError, match=r"class 7 .* item 30 of the data"):
        make(accumulate=2).fit(fl.DataLoader((X, np.where(np.arange(46) == 30, 7, Y)), 16))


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


def test_callbacks_stop_early_and_keep_the_best(tmp_path):
    def measured(m, x):
        return m(x).sum(), {"distance": jnp.abs(m.bias[0] + 3)}

    trainer, seen = fl.Trainer(measured, fl.Dense(1, 1), optax.sgd(1.0)), []
    watch = {"monitor": "val_distance", "mode": "min"}
    callbacks = [
        fl.EarlyStopping(2, **watch),
        fl.SaveBest(tmp_path / "best", **watch),
        lambda t, h: seen.append(t.steps),
    ]
    history = trainer.fit([np.ones(1)], 50, validation=[np.ones(1)], callbacks=callbacks)
    assert (history["val_distance"], seen) == ([2, 1, 0, 1, 2], [1, 2, 3, 4, 5])
    assert fl.load(tmp_path / "best").bias.tolist() == [-3]
    with pytest.raises(ValueError, match="no 'val_acc' to monitor"):
        trainer.fit([np.ones(1)], callbacks=[fl.EarlyStopping(monitor="val_acc", mode="max")])
    with pytest.raises(ValueError, match="mode="):
        fl.EarlyStopping(monitor="accuracy")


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


@pytest.fixture
def ctrl_c():
    """Python's usual handler, which a job started in the background does not get."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_at_the_worst_moment_leaves_a_trainer_that_resumes(tmp_path, monkeypatch):
    whole, stopped = make(), make()
    whole.fit(shuffled(), 2)
    program, calls = stopped._engine._one, itertools.count(1)

    def interrupted(*args):
        result = program(*args)  # the old buffers are gone, and the new ones not yet stored
        if next(calls) == 7:
            os.kill(os.getpid(), signal.SIGINT)
        return result

    monkeypatch.setattr(stopped._engine, "_one", interrupted)
    with pytest.raises(KeyboardInterrupt):
        stopped.fit(shuffled(), 2)
    stopped.save(tmp_path / "run")
    resumed = make(key=None).restore(tmp_path / "run")
    resumed.fit(shuffled())
    assert resumed.history == whole.history
    assert_equal(resumed.model, whole.model)


def test_a_run_resumes_bit_for_bit_in_a_new_process_in_mid_epoch(tmp_path):
    code = """
import sys, numpy as np, optax, fluxlike as fl
from tests.checks.training import X, Y, loss, network
noisy = lambda batch, rng: (batch[0] + rng.normal(size=batch[0].shape), batch[1])
model = network()
fl.seed(int(sys.argv[2]))
data = fl.DataLoader((X, Y), 8, shuffle=True, partial=False, transform=noisy)
trainer = fl.Trainer(loss, model, optax.adam(optax.cosine_decay_schedule(0.1, 20)))
if sys.argv[2] == "1":
    trainer.fit(data, steps=7)
    trainer.save(sys.argv[1])
else:
    trainer.restore(sys.argv[1])
trainer.fit(data, 2)
print(trainer.history, [np.asarray(x).tobytes() for x in fl.state(trainer.model).values()])
"""
    assert python("-c", code, tmp_path / "run", 1) == python("-c", code, tmp_path / "run", 2)


def test_restore_brings_frozen_flags_and_refuses_what_does_not_fit(tmp_path):
    frozen, other = (
        make(fl.freeze(network(), "layers.0")),
        make(optimizer=optax.sgd(0.1, momentum=0.9)),
    )
    frozen.save(tmp_path / "run")
    assert len(fl.params(make().restore(tmp_path / "run").model)) == 4
    with pytest.raises(
        fl.CheckpointError, match=r"optimizer\.0\.trace.*\n(.*\n)*.*optimizer\.0\.count"
    ):
        other.restore(tmp_path / "run")
    assert len(fl.params(other.model)) == 5
    fl.save(tmp_path / "model", network())
    with pytest.raises(fl.CheckpointError, match=r"trainer\.model = "):
        other.restore(tmp_path / "model")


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


def test_a_bad_index_is_found_even_behind_an_argmax():
    model, tokens = fl.Chain(fl.Embedding(3, 2), lambda x: x.argmax(-1)), np.uint16([1, 7])
    for attempt in (
        lambda: fl.predict(model, tokens),
        lambda: fl.evaluate(lambda m, x: m(x).mean(), model, [tokens]),
        lambda: fl.train(
            lambda m, x: m(x).mean() + m[0].weight.sum(), model, [tokens], optax.sgd(0.1)
        ),
    ):
        with pytest.raises(ValueError, match="index 7"):
            attempt()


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


def test_only_true_stops_and_new_data_starts_early_stopping_afresh():
    trainer = fl.Trainer(lambda m, x: fl.mse(m(x), x), fl.Dense(1, 1), optax.sgd(1e-3))
    assert len(trainer.fit([np.zeros(1)], 3, callbacks=[lambda *_: jnp.ones(())])["loss"]) == 3
    assert len(trainer.fit([np.ones(1)] * 2, 5, callbacks=[fl.EarlyStopping(1)])["loss"]) == 5


def test_a_batchs_size_is_not_taken_from_an_odd_array_beside_the_rows():
    batches = [{"classes": np.ones(3), "x": np.full((n, 1), n)} for n in (6, 2)]
    assert fl.evaluate(lambda m, batch: batch["x"].mean(), fl.Chain(), batches) == 5


def test_an_outside_value_that_changes_is_followed_with_a_warning():
    target = fl.Dense(1, 1, init=fl.ones)

    def distance(m, x):
        return (m(x) * 0 + target(x)).sum()

    trainer, x = fl.Trainer(distance, target, optax.sgd(0.1)), np.ones(1)
    assert (trainer.step(x), fl.evaluate(distance, target, [x])) == (1, 1)
    target = fl.Dense(1, 1, init=[[5.0]])
    with pytest.warns(UserWarning, match="reads 'target' from outside"):
        assert trainer.step(x) == 5
    assert (trainer.step(x), fl.evaluate(distance, target, [x])) == (5, 5)
    target = fl.Dense(1, 1, init=[[7.0]])
    with pytest.warns(UserWarning, match="reads 'target' from outside"):
        assert trainer.fit([x], validation=[x]) == {"loss": [7], "val_loss": [7]}


def test_training_that_would_do_nothing_warns():
    model = fl.Dense(4, 3)
    with pytest.warns(UserWarning, match="does not depend on the parameters"):
        fl.train(lambda m, x, y: loss(model, x, y), model, [(X, Y)], optax.sgd(0.1))
    with pytest.warns(UserWarning, match="compute_dtype"):
        make(fl.bf16(model))


def test_saving_after_a_failed_step_warns_and_keeps_the_error(tmp_path):
    trainer = make()
    trainer.step(X, Y + 3)
    with pytest.warns(UserWarning, match="step 1 failed"):
        trainer.save(tmp_path / "run")
    with pytest.raises(fl.TrainingError, match="class 3"):
        trainer.sync()
    assert np.isfinite(trainer.restore(tmp_path / "run").step(X, Y))


def test_a_loss_that_cannot_be_called_or_compiled_is_explained():
    with pytest.raises(TypeError, match=r"loss\(model, \*batch\), here with a batch of 1 part"):
        make().step((X, Y))
    with pytest.raises(TypeError) as caught:
        fl.train(lambda m, x: m(x).sum().item(), fl.Dense(4, 1), [X], optax.sgd(0.1))
    assert any("The loss is compiled" in note for note in caught.value.__notes__)
