"""Save a model and its optimiser's state with orbax, and restore both. They are plain pytrees."""

import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp

import fluxlike as fl

ADAM = optax.adam(1e-2)


def start():
    shared = fl.Dense(4, 4, fl.relu)
    model = fl.Chain(shared, fl.BatchNorm(4), shared, fl.Dense(4, 1))
    return {"model": model, "opt": fl.setup(ADAM, model)}


@jax.jit
def step(run, x, y):
    loss = fl.in_training(lambda m: fl.mse(m(x), y))
    (_, model), (grads,) = fl.withgradient(loss, run["model"])
    opt, model = fl.update(run["opt"], model, grads)
    return {"model": model, "opt": opt}


def main(folder):
    """A run after two steps, and the same run when it is saved and restored between them."""
    x = np.random.default_rng(0).standard_normal((16, 4), np.float32)
    y = x.sum(1, keepdims=True)
    run, path = step(start(), x, y), Path(folder).resolve() / "run"
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, run)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(path, start())  # a new run gives the structure
    return step(run, x, y), step(restored, x, y)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        same = jax.tree.all(jax.tree.map(np.array_equal, *main(folder)))
    print("the restored run is identical:", same)
