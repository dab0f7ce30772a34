"""Files in checkpoint format 1, which every later release must open, and how they were made.

Never write them again: a later format gets a folder of its own.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fluxlike as fl

FOLDER = Path(__file__).parent


def values():
    arrays = [
        jnp.arange(3, dtype=jnp.bfloat16),
        np.array([1j]),
        jax.random.key(1),
        fl.onehotbatch([1], 2),
    ]
    return {1: arrays, "plain": (None, 1.5, float("inf"), "text", b"b", np.array(["a"]))}


def outputs(cases):
    """Each saved layer's output for the input that was saved with it."""
    return [layer(x) for layer, x in cases]


def loader():
    x = np.sin(np.arange(24.0)).reshape(12, 2)
    return fl.DataLoader((x, np.arange(12) % 2), 4, shuffle=True)


def trainer():
    model = fl.Chain(
        fl.Dense(2, 3, bias=False), fl.BatchNorm(3, fl.tanh), fl.Dropout(0.25), fl.Dense(3, 2)
    )
    return fl.Trainer(
        lambda m, x, y: fl.logitcrossentropy(m(x), y),
        fl.freeze(model, "layers.3.bias"),
        optax.adam(0.1),
    )


def write():
    from tests.samples.catalogue import LAYERS, build

    fl.seed(0)
    cases = [build(code) for code in LAYERS if "Noisy" not in code and "DropCell" not in code]
    cases.append(
        (fl.models.gpt2(vocab=5, context=3, dim=4, depth=1, heads=2), np.array([[1, 4]], np.int32))
    )
    cases.append(
        (
            fl.models.resnet_family.ResidualBlock(2, 4, stride=2, bottleneck=True),
            np.ones((1, 2, 2, 2), np.float32),
        )
    )
    run = trainer()
    run.fit(loader(), steps=4)
    run.save(FOLDER / "trainer.safetensors")
    run.fit(loader())
    fl.save(FOLDER / "model.safetensors", cases)
    fl.save(
        FOLDER / "values.safetensors",
        {"values": values(), "outputs": outputs(cases), "resumed": run.model},
    )
