"""A run with an average, logs and checkpoints."""

import csv

import numpy as np
import optax
from sklearn.metrics import roc_auc_score
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

import fluxlike as fl
from tests.helpers import KEY, randn

FEATURES = randn(20, 4)
LABELS = (FEATURES[:, 0] > 0).astype(np.int32)


def logged_loss(m, x, y):
    logits = m(x)
    return fl.logitcrossentropy(logits, y), {"auc": fl.Collect(roc_auc_score, y, logits[:, 1])}


def logged_network():
    fl.seed(0)
    return fl.Chain(fl.Dense(4, 8, bias=False), fl.BatchNorm(8), fl.Dropout(0.1), fl.Dense(8, 2))


def logged_trainer(model=None, **options):
    model = logged_network() if model is None else model
    return fl.Trainer(
        logged_loss, model, optax.adam(0.05), key=KEY, ema=0.5, grad_norm=True, **options
    )


def fit_logged(trainer, steps, *callbacks):
    data = fl.DataLoader((FEATURES, LABELS), 10, shuffle=True)
    return trainer.fit(
        data, steps=steps, every=3, validation=(FEATURES, LABELS), callbacks=callbacks
    )


def logs(folder):
    return fl.CSVLogger(folder / "log.csv"), fl.TensorBoard(folder), fl.Checkpoint(folder, keep=2)


def read_logs(folder):
    old = event_accumulator.EventAccumulator(str(folder)).Reload()
    served = plugin_event_accumulator.EventAccumulator(str(folder))
    served.Reload()
    scalars = [(event.step, event.value) for event in old.Scalars("val_loss")]
    assert [event.step for event in served.Tensors("val_loss")] == [step for step, _ in scalars]
    return list(csv.DictReader((folder / "log.csv").read_text().splitlines())), scalars
