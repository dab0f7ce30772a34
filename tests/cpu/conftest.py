import pytest

from tests.devices import on_cpu


@pytest.fixture(autouse=True)
def move(request):
    with on_cpu(request) as mover:
        yield mover
