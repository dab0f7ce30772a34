"""Early stopping, the best file, checkpoints and logs."""

import os
import signal

import jax.numpy as jnp
import numpy as np
import optax
import pytest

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
