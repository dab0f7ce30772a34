import pytest

import fluxlike as fl
from tests.devices import need, on_gpu


@pytest.fixture(autouse=True)
def move(request):
    with on_gpu(request) as mover:
        yield mover


@pytest.fixture
def cudnn(request):
    need(request, fl.has_cudnn(), "no cuDNN")
