"""Small tools for all tests."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

import fluxlike as fl

ROOT = Path(__file__).parent.parent
KEY = np.array([0, 7], np.uint32)


def randn(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def host(tree):
    """The leaves of a pytree in NumPy, read explicitly."""
    return [np.asarray(leaf) for leaf in jax.device_get(jax.tree.leaves(tree))]


def assert_close(actual, expected, tol=1e-5):
    """Two pytrees have equal shapes and finite, close values. A list of numbers is an array."""
    if isinstance(expected, list) and isinstance(actual, jax.Array | np.ndarray):
        expected = np.array(expected)
    for a, b in zip(host(actual), host(expected), strict=True):
        assert a.shape == b.shape
        wide = np.complex128 if a.dtype.kind == "c" else np.float64
        np.testing.assert_allclose(a.astype(wide), b.astype(wide), tol, tol, equal_nan=False)


def assert_equal(actual, expected):
    """Two pytrees hold the same bits."""
    for a, b in zip(host(actual), host(expected), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def assert_on(tree, move):
    assert fl.get_device(tree) == move.device


def trained(model, *args, key=KEY, **kwargs):
    """The output of one training pass, and the model after it."""
    return fl.in_training(lambda m: m(*args, **kwargs))(model, key=key)


def python(*args, env=None, **options):
    """Run a new Python process in the repository, and give what it printed."""
    env = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"} | (env or {})
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        capture_output=True,
        text=True,
        timeout=600,
        env={name: value for name, value in env.items() if value is not None},
        **{"cwd": ROOT} | options,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextlib.contextmanager
def compilations():
    """Collects one entry for each program that XLA compiles."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
