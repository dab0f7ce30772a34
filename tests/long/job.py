"""One process of the two-process job in `test_processes.py`, with two simulated devices."""

import io
import json
import os
import sys
from pathlib import Path

import jax
import numpy as np
import optax

import fluxlike as fl
from tests.samples.classifier import X, Y, loss

EPOCHS = 3


class Rows:
    def __init__(self):
        self.loaded = []

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        self.loaded.append(index)
        return X[index], Y[index]


class Terminal(io.StringIO):
    def isatty(self):
        return True


def loader(rows):
    return fl.DataLoader(rows, 20, shuffle=True)


def trainer(seed, devices):
    fl.seed(seed)
    model = fl.Chain(
        fl.Dense(4, 8, bias=False), fl.BatchNorm(8, fl.tanh), fl.Dropout(0.2), fl.Dense(8, 3)
    )
    return fl.Trainer(loss, model, optax.adam(0.01), devices=devices, shard_params=bool(devices))


def main(address, folder, mode, rank):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    run, rows = trainer(rank, jax.devices()), Rows()  # the seeds differ, and the first one's wins
    if mode == "resume":
        run.restore(folder / "run")
    report = {"resumed_at": run.steps, "rows": rows.loaded}

    def after_epoch(run, history):
        run.save(folder / "run")
        if mode == "die" and rank == 1:
            os.kill(os.getpid(), 9)

    sys.stderr = terminal = Terminal()
    try:
        callbacks = [after_epoch, fl.SaveBest(folder / "best")]
        run.fit(
            loader(rows),
            EPOCHS - len(run.history.get("loss", [])),
            validation=(X, Y),
            callbacks=callbacks,
        )
    finally:
        sys.stderr = sys.__stderr__
    try:
        run.fit([(X[:8], np.where(np.arange(8) == 5, 7, 0))])
    except fl.TrainingError as error:
        report["error"] = str(error)
    (folder / f"{rank}.json").write_text(
        json.dumps(report | {"bar": "epoch" in terminal.getvalue()})
    )


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3], int(sys.argv[4]))
