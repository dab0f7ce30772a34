"""What the benchmarks run on."""

import importlib.metadata
import os
import subprocess


def gpu_name():
    try:
        found = subprocess.run(
            ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"],
            capture_output=True,
            text=True,
        )
    except FileNotFoundError:
        return None
    return found.stdout.splitlines()[0] if found.returncode == 0 else None


def versions():
    wanted = ("jax", "optax", "torch", "transformers", "keras", "flax", "equinox")
    found = {d.name.lower(): d.version for d in importlib.metadata.distributions()}
    return ", ".join(f"{name} {found.get(name, 'missing')}" for name in wanted)


def describe(gpu):
    return f"{gpu or 'No GPU'}, {os.cpu_count()} CPU cores; {versions()}"
