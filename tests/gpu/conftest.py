import pytest

import fluxlike as fl
from fluxlike.runtime.backends import runs_our_kernels
from tests.devices import need, on_gpu


@pytest.fixture(autouse=True)
def move(request):
    with on_gpu(request) as mover:
        yield mover


@pytest.fixture
def cudnn(request):
    need(request, fl.has_cudnn(), "no cuDNN")


@pytest.fixture
def an_h100(move):
    if not runs_our_kernels():
        pytest.skip("our kernels are for one GPU of compute capability 9.0")
