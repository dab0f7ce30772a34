"""The jobs: their sizes, and data that can be learnt."""

from typing import NamedTuple

import numpy as np

VOCABULARY = 8192
PREDICTED = 1000  # rows
FOLDS, RATE_FACTORS = 5, (1, 3, 10, 30, 100, 300)  # of the cross-validation on iris


class Job(NamedTuple):
    shape: tuple[int, ...]  # of one item
    rows: int
    batch: int
    epochs: int


JOBS = {
    "gpu": {
        "mlp": Job((784,), 60_000, 128, 5),
        "cnn": Job((28, 28, 1), 60_000, 128, 2),
        "lstm": Job((100, 32), 20_000, 64, 2),
        "gpt": Job((128,), 32_000, 64, 2),
        "resnet": Job((32, 32, 3), 50_000, 256, 2),
    },
    "cpu": {
        "mlp": Job((784,), 60_000, 128, 5),
        "cnn": Job((28, 28, 1), 20_000, 128, 1),
        "lstm": Job((100, 32), 10_000, 64, 1),
        "folds": Job((4,), 150, 32, 20),
    },
}


def data(name, job):
    """Each class is a pattern with noise. In a text, each token follows from the one before."""
    rng = np.random.default_rng(0)
    if name == "folds":
        from sklearn.datasets import load_iris

        (x, y), order = load_iris(return_X_y=True), rng.permutation(job.rows)
        return x[order].astype(np.float32), y[order].astype(np.int32)
    if name == "gpt":
        starts = rng.integers(0, VOCABULARY, (job.rows, 1), np.int32)
        tokens = (starts + np.arange(job.shape[0] + 1, dtype=np.int32)) % VOCABULARY
        return tokens[:, :-1].copy(), tokens[:, 1:].copy()
    y = rng.integers(0, 10, job.rows, np.int32)
    patterns = rng.random((10, *job.shape), np.float32)
    return patterns[y] + rng.random((job.rows, *job.shape), np.float32) - 1, y
