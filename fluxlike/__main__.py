"""`python -m fluxlike`: versions, devices, and a small self-check on each."""

import importlib.metadata
import platform
import sys

import jax
import numpy as np
import optax

import fluxlike as fl
from fluxlike.device import move


def _check(device: jax.Device) -> None:
    """Move a small network there, train it until it fits, and read it back."""
    fl.seed(0)
    x = np.random.default_rng(0).standard_normal((8, 4, 4, 2))
    model = move(fl.Chain(fl.Conv((3, 3), 2, 8, fl.tanh), fl.flatten, fl.Dense(32, 2)), device)
    labels = np.arange(8) % 2
    trainer = fl.Trainer(lambda m, x, y: fl.logitcrossentropy(m(x), y), model, optax.adam(0.05))
    trainer.fit([(x, labels)], 30, progress=False)
    scores = fl.predict(trainer.model, x)
    if fl.get_device(scores) != device or (fl.read(scores).argmax(-1) != labels).any():
        raise RuntimeError("a small network did not learn there")


def main() -> int:
    print(f"fluxlike {fl.__version__}, Python {platform.python_version()}")
    print(
        ", ".join(
            f"{name} {importlib.metadata.version(name)}"
            for name in ("jax", "jaxlib", "optax", "numpy")
        )
    )
    passed = []
    for name, backend in fl.backends().items():
        if not backend.devices:
            print(f"{name}: unavailable, because {backend.reason}")
        for device in backend.devices:
            try:
                _check(device)
                verdict = "ok"
            except Exception as error:
                verdict = f"FAILED: {error}"
            print(f"{device} ({device.device_kind}): {verdict}")
            passed.append(verdict == "ok")
    if fl.has_gpu():
        print(f"cuDNN: {'ok' if fl.has_cudnn() else 'unavailable'}")
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
