import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.metrics import roc_auc_score

import fluxlike as fl
from tests.helpers import assert_close, assert_equal
from tests.samples.logged_run import FEATURES, LABELS, fit_logged, logged_trainer, logs, read_logs
from tests.samples.tiny import ONE, Shuffled, counter, dense, total


def test_entries_come_each_n_steps_and_at_the_end_and_use_the_average(tmp_path):
    def extra(trainer, history):
        history.setdefault("=depth", []).append(-trainer.steps)

    trainer = logged_trainer(accumulate=2)
    best = fl.SaveBest(tmp_path / "best", monitor="=depth", mode="min")
    history = fit_logged(trainer, 7, extra, best, *logs(tmp_path))
    assert history == trainer.history
    assert (history["step"], history["=depth"]) == ([3, 6, 7], [-3, -6, -7])
    assert history["val_auc"][-1] == roc_auc_score(LABELS, trainer.ema_model(FEATURES)[:, 1])
    assert_equal(fl.load(tmp_path / "best"), trainer.ema_model)
    rows, scalars = read_logs(tmp_path)
    assert [(row["step"], row["'=depth"]) for row in rows] == [
        ("3", "-3"),
        ("6", "-6"),
        ("7", "-7"),
    ]
    assert_close(np.array(scalars), np.array([history["step"], history["val_loss"]]).T)
    assert sorted(path.name[12:14] for path in tmp_path.glob("step-*")) == ["06", "07"]


def test_other_data_starts_an_epoch_and_a_shuffled_iterable_gives_each_item_once():
    trainer = counter()
    trainer.fit(fl.DataLoader(np.zeros((4, 4))), steps=3)
    trainer.fit(fl.DataLoader(np.eye(4)))
    data = Shuffled()
    for _ in range(12):
        trainer.fit(data, steps=1)
    assert trainer.model.weight.ravel().tolist() == [4] * 4


def test_a_loader_sees_items_that_are_added_and_a_subclass_is_obeyed():
    class Scaled(fl.DataLoader):
        def __iter__(self):
            return (x / 4 for x in super().__iter__())

    items = [1.0, 1.0]
    data = Scaled(items, 2)
    items += [5.0] * 6
    assert (len(data), fl.evaluate(lambda m, x: x.mean(), dense(), data)) == (4, 1)
    trainer = fl.Trainer(lambda m, x: (m(x[:, None]) * 0).mean() + x.mean(), dense(), optax.sgd(0))
    assert trainer.fit(data)["loss"] == [1]


def test_a_generator_keeps_the_batches_after_a_bad_one():
    trainer = counter()
    data = (np.eye(4)[:1] * (np.nan if index == 3 else 1) for index in range(50))
    with pytest.raises(fl.TrainingError, match="step 4"):
        trainer.fit(data)
    trainer.fit(data)
    assert trainer.model.weight[0].item() == 49


def test_a_fit_in_which_every_step_is_skipped_warns():
    with pytest.warns(UserWarning, match="all 3 steps were skipped"):
        fl.train(total, dense(), [ONE * 100], optax.sgd(0.1), 3, compute_dtype=jnp.float16)
