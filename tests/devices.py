"""What a test's `move` is on each platform, and the settings that go with it."""

import contextlib
import gc
import os

import jax
import pytest

import fluxlike as fl

# Tracing makes so many objects that collecting them at Python's usual rate is a twentieth of a run.
gc.set_threshold(100_000)
# XLA would time many kernels for each product and convolution. Workers that do so on one GPU hold
# each other up, until a test of ten seconds takes minutes.
_FLAGS = ["--xla_gpu_autotune_level=0"]
# JAX 0.10's older code generator compiles these programs in half the time. Later ones lack it.
if jax.__version_info__ < (0, 11):
    _FLAGS.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join([*_FLAGS, os.environ.get("XLA_FLAGS", "")])


def need(request, available, reason):
    if not available:
        (pytest.fail if request.config.getoption("--require-gpu") else pytest.skip)(reason)


@contextlib.contextmanager
def on_cpu(request):
    """The mover to a simulated device. The default is another, also on a machine with a GPU."""
    # Programs here are tiny and run once, so optimising them would be most of the suite's time.
    settings = {"jax_default_device": fl.cpu.device, "jax_disable_most_optimizations": True}
    before = {name: jax.config.values[name] for name in settings}
    for name, value in settings.items():
        jax.config.update(name, value)
    yield fl.cpu_device(1)
    for name, value in before.items():
        jax.config.update(name, value)


@contextlib.contextmanager
def on_gpu(request):
    """The mover to the GPU. Implicit reads from it are forbidden meanwhile."""
    need(request, fl.has_gpu(), f"no GPU: {fl.backends()['gpu'].reason}")
    with fl.allowscalar(False):
        yield fl.gpu
