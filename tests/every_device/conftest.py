import pytest

from tests.devices import on_cpu, on_gpu


def pytest_generate_tests(metafunc):
    metafunc.parametrize("move", metafunc.config.platforms or ["cpu", "gpu"], indirect=True)


@pytest.fixture(autouse=True)
def move(request):
    with {"cpu": on_cpu, "gpu": on_gpu}[request.param](request) as mover:
        yield mover
