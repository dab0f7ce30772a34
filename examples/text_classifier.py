"""A small transformer that tells real sentences from shuffled ones, trained as a project would be.

The text is Python's own manual. Stop it with SIGTERM and start it again, and it goes on. Watch it
with `tensorboard --logdir FOLDER`.
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.metrics import roc_auc_score

import fluxlike as fl

LENGTH, WIDTH = 32, 32


def examples():
    """Lines as bytes, of which every other one has its letters shuffled."""
    lines = sorted({line.strip() for text in topics.values() for line in text.splitlines()})
    rng = np.random.default_rng(0)
    rows = [np.frombuffer(line.encode()[: rng.integers(8, LENGTH)], np.uint8) for line in lines]
    rows = [row for row in rows if len(set(row)) > 5]
    return [(rng.permutation(row) if i % 2 else row, i % 2) for i, row in enumerate(rows)]


def padded(batch, rng):
    rows, labels = batch
    return *fl.batchseq(rows, lengths=[LENGTH]), labels


def block():
    attention = fl.MultiHeadAttention(WIDTH, heads=4, rotary=True, dropout=0.05)
    network = fl.Chain(fl.LayerNorm(WIDTH), fl.Dense(WIDTH, 64, fl.gelu), fl.Dense(64, WIDTH))
    return fl.Chain(
        attention=fl.SkipConnection(fl.Chain(fl.LayerNorm(WIDTH), attention), jnp.add),
        network=fl.SkipConnection(network, jnp.add),
    )


def loss(model, tokens, mask, labels):
    logits = model(tokens, mask=mask).reshape(len(tokens), 2)
    auc = fl.Collect(roc_auc_score, labels, logits[:, 1] - logits[:, 0])
    return fl.logitcrossentropy(logits, labels), {"auc": auc}


def main(folder="text_classifier", steps=600, every=100, mesh=None, callbacks=()):
    fl.seed(0)
    folder, (training, held_out) = Path(folder), fl.splitobs(examples(), 0.9, shuffle=True)
    model = fl.Chain(
        fl.Embedding(256, WIDTH),
        fl.Stack(block(), block()),
        fl.GlobalMeanPool(),
        fl.Dense(WIDTH, 2),
    )
    columns = {"**.network.**.layers.1.weight": jax.P(None, None, "model")}
    model = fl.gpu(model) if mesh is None else fl.shard(model, mesh, columns)
    decays = fl.by_path({"**.bias": False}, default=True)
    trainer = fl.Trainer(loss, model, optax.adamw(3e-3, mask=decays), ema=0.9, grad_norm=True)
    if list(folder.glob("step-*")):
        trainer.restore(folder)
    trainer.fit(
        fl.DataLoader(training, 64, shuffle=True, partial=False, transform=padded),
        steps=int(steps) - trainer.steps,
        every=int(every),
        validation=fl.DataLoader(held_out, len(held_out), transform=padded),
        callbacks=[
            *callbacks,
            fl.CSVLogger(folder / "log.csv"),
            fl.TensorBoard(folder),
            fl.SaveBest(folder / "best.safetensors", monitor="val_auc", mode="max"),
            fl.Checkpoint(folder, keep=2),
        ],
    )
    print(f"Held-out AUC after {trainer.steps} steps: {trainer.history['val_auc'][-1]:.3f}")
    return trainer


if __name__ == "__main__":
    main(*sys.argv[1:])
