import os

import pytest

import fluxlike as fl

# XLA would time many kernels for each product and convolution. Workers that do so on one GPU hold
# each other up, until a test of ten seconds takes minutes.
os.environ["XLA_FLAGS"] = f"--xla_gpu_autotune_level=0 {os.environ.get('XLA_FLAGS', '')}"


def _need(request, available, reason):
    if not available:
        (pytest.fail if request.config.getoption("--require-gpu") else pytest.skip)(reason)


@pytest.fixture(autouse=True)
def move(request):
    """The mover to the GPU. Implicit reads from it are forbidden during the test."""
    _need(request, fl.has_gpu(), f"no GPU: {fl.backends()['gpu'].reason}")
    with fl.allowscalar(False):
        yield fl.gpu


@pytest.fixture
def cudnn(request):
    _need(request, fl.has_cudnn(), "no cuDNN")
