"""Early stopping, the best file, checkpoints and logs."""

import contextlib
import csv
import datetime
import os
import signal

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from tensorboard.backend.event_processing import event_accumulator

import fluxlike as fl
from tests.helpers import assert_equal
from tests.samples.logged_run import fit_logged, logged_trainer, logs, read_logs
from tests.samples.tiny import ONE, dense, total


@pytest.mark.parametrize("how", ["steps", "SIGTERM", "kill"])
def test_a_stopped_run_resumes_to_the_same_weights_history_and_logs(how, tmp_path):
    whole, stopped, folder = logged_trainer(), logged_trainer(), tmp_path / "stopped"
    fit_logged(whole, 9, *logs(tmp_path / "whole"))
    if how == "steps":
        fit_logged(stopped, 5, *logs(folder))
    elif how == "kill":  # the logs run ahead of the last checkpoint
        fit_logged(stopped, 3, *logs(folder)), fit_logged(stopped, 6, *logs(folder)[:2])
    else:
        with pytest.raises(SystemExit, match="143"):
            fit_logged(stopped, 9, lambda *_: os.kill(os.getpid(), signal.SIGTERM), *logs(folder))
    resumed = logged_trainer().restore(folder)
    fit_logged(resumed, 9 - resumed.steps, *logs(folder))
    assert resumed.history == whole.history
    assert_equal((resumed.model, resumed.ema_model), (whole.model, whole.ema_model))
    assert read_logs(folder) == read_logs(tmp_path / "whole")


def test_a_damaged_checkpoint_is_passed_over_and_a_failed_write_loses_no_run(tmp_path):
    trainer = fl.Trainer(total, dense(), optax.sgd(1.0))
    with pytest.raises(fl.CheckpointError, match="no whole"):
        trainer.restore(tmp_path)
    trainer.fit([ONE], 2, callbacks=[fl.Checkpoint(tmp_path)])
    max(tmp_path.glob("step-*")).write_bytes(b"cut short")
    with pytest.warns(UserWarning, match="damaged"):
        assert trainer.restore(tmp_path).steps == 1
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="could not write") as caught:
        trainer.fit([ONE], callbacks=logs(tmp_path / "file"))
    assert (len(caught), trainer.steps) == (3, 2)


def test_the_best_file_outlives_a_new_batch_size_and_an_unfinished_epoch_counts(tmp_path):
    def best(trainer, size, **length):
        data = fl.DataLoader(np.ones((4, 1)), size)
        trainer.fit(data, **length, callbacks=[fl.SaveBest(tmp_path / "best")])
        return fl.load(tmp_path / "best").bias.item()

    trainer = fl.Trainer(lambda m, x: m(x).mean(), dense(), optax.sgd(1.0))
    assert best(trainer, 1, steps=2) == -2
    trainer.model = fl.replace(trainer.model, {"bias": [50]})
    assert best(trainer, 2, epochs=1) == -2


def test_early_stopping_has_its_full_patience_for_an_assigned_model():
    def clip(trainer, history):
        trainer.model = trainer.model

    trainer = fl.Trainer(total, dense(), optax.sgd(0))
    for _ in range(2):
        assert len(trainer.fit([ONE], 20, callbacks=[clip, fl.EarlyStopping(3)])["loss"]) == 4
        trainer.model = dense()
    trainer.fit([ONE], 5)
    trainer.loss = lambda m, x: total(m, x) + 1
    assert trainer.since("loss") == len(trainer.history["loss"])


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


def test_only_true_stops_and_new_data_starts_early_stopping_afresh():
    trainer = fl.Trainer(lambda m, x: fl.mse(m(x), x), fl.Dense(1, 1), optax.sgd(1e-3))
    assert len(trainer.fit([np.zeros(1)], 3, callbacks=[lambda *_: jnp.ones(())])["loss"]) == 3
    assert len(trainer.fit([np.ones(1)] * 2, 5, callbacks=[fl.EarlyStopping(1)])["loss"]) == 5


def rows_of(path):
    limit = csv.field_size_limit(1 << 30)
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    csv.field_size_limit(limit)
    return rows


def adding(values):
    """A callback that logs these values, each at its step."""

    def add(trainer, history):
        if trainer.steps in values:
            history.setdefault("extra", []).append(values[trainer.steps])

    return add


@contextlib.contextmanager
def disk_that_takes(size):
    """No file can grow past this size."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("order", [1, -1])
def test_a_log_holds_only_what_was_logged_at_its_own_step_and_as_text(order, tmp_path):
    logged = {1: 1.5, 4: jnp.float32(-4), 5: "=1+1", 6: "x" * 140_000, 7: datetime.date(2020, 1, 2)}
    logged |= {8: "\ud800,\n", 9: 10**400, 10: {"a": object}}
    trainer = fl.Trainer(total, dense(), optax.sgd(0))
    for epochs in (10, 1):  # the second reads the file again
        callbacks = [adding(logged), *logs(tmp_path)][::order]
        trainer.fit([ONE], epochs, validation=[ONE], callbacks=callbacks)
    assert [row["extra"] for row in rows_of(tmp_path / "log.csv")] == [
        *("1.5", "", "", "-4.0", "'=1+1", "x" * 140_000, "2020-01-02", "\\ud800,\n"),
        *(str(10**400), str(logged[10]), ""),
    ]
    events = event_accumulator.EventAccumulator(str(tmp_path)).Reload()
    assert [(x.step, x.value) for x in events.Scalars("extra")] == [(1, 1.5), (4, -4)]
    assert [x.step for x in events.Scalars("loss")] == list(range(1, 12))


def test_a_full_disk_cuts_no_row_and_loses_neither_the_run_nor_the_entry(tmp_path):
    trainer, path = fl.Trainer(total, dense(), optax.sgd(1.0)), tmp_path / "log.csv"
    callbacks = [adding({1: 1, 2: 7.5e-06}), fl.CSVLogger(path), fl.SaveBest(tmp_path / "best")]
    trainer.fit([ONE], callbacks=callbacks)
    before = path.read_bytes()
    full = disk_that_takes(len(before) + len("2,-1.0,7.5"))
    with pytest.warns(UserWarning, match="could not write") as caught, full:
        trainer.fit([ONE], callbacks=callbacks)
    assert (len(caught), path.read_bytes()) == (2, before)
    trainer.model = fl.replace(dense(), {"bias": [-0.5]})  # it beats the file, but not the history
    trainer.fit([ONE], callbacks=callbacks)
    assert [row["extra"] for row in rows_of(path)] == ["1", "7.5e-06", ""]
    assert fl.load(tmp_path / "best").bias.tolist() == [-1.5]


@pytest.mark.parametrize("every", [None, 1])
def test_a_metric_named_step_and_every_earlier_log_are_kept(every, tmp_path):
    for run in range(3):
        trainer = fl.Trainer(lambda m, x: (total(m, x), {"step": x}), dense(), optax.sgd(0))
        trainer.fit([run * ONE], every=every, callbacks=[fl.CSVLogger(tmp_path / "log")])
    found = [rows_of(tmp_path / name)[0] for name in ("log.old", "log.old.2", "log")]
    assert [(row["step"], float(row["step (metric)"])) for row in found] == [
        ("1", n) for n in range(3)
    ]


def test_other_validation_arrays_start_afresh_and_other_batches_of_them_do_not():
    trainer, x = fl.Trainer(total, dense(), optax.sgd(0)), np.arange(4.0)[:, None]
    starts = []
    for held_out in ((x,), fl.DataLoader(x[::-1], 3), [x[:2], x[2:]], (x + 1,)):
        trainer.fit([ONE], validation=held_out)
        starts.append(trainer.since("val_loss"))
    assert starts == [0, 0, 0, 3]


def test_a_run_that_was_ended_where_early_stopping_stopped_it_stays_stopped(tmp_path):
    def run(patience, *more):
        trainer = fl.Trainer(total, dense(), optax.sgd(0))
        if not more:
            trainer.restore(tmp_path)
        callbacks = [*more, fl.EarlyStopping(patience), fl.Checkpoint(tmp_path)]
        trainer.fit([ONE], 9, callbacks=callbacks)
        return trainer.steps

    with pytest.raises(SystemExit):
        run(2, lambda t, _: t.steps == 3 and os.kill(os.getpid(), signal.SIGTERM))
    assert (run(2), run(4)) == (3, 5)
