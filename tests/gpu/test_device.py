"""What only a real GPU can show."""

import jax
import numpy as np
import pytest

import fluxlike as fl
from tests.helpers import assert_on, python


def test_implicit_reads_are_forbidden_and_explicit_ones_work(move):
    x = move([1.0, 2.0])
    with pytest.raises(RuntimeError, match="Disallowed"):
        np.asarray(x)
    assert fl.read(x).tolist() == [1.0, 2.0]
    with fl.allowscalar(True):
        assert float(x[0]) == 1.0


def test_the_demo_trains_on_the_gpu(move):
    from examples import digits

    model, accuracy = digits.main()
    assert_on(model, move)
    assert accuracy >= 0.97


def test_a_file_saved_on_the_gpu_loads_without_one(move, tmp_path):
    model = move(fl.Chain(fl.Dense(2, 3), fl.BatchNorm(3)))
    fl.save(tmp_path / "model", model)
    code = (
        "import fluxlike as fl, sys; print(fl.has_gpu(), fl.load(sys.argv[1])[0].weight.tolist())"
    )
    assert (
        python("-c", code, tmp_path / "model").strip()
        == f"False {fl.read(model[0].weight).tolist()}"
    )


def small_gpu():
    """The settings for a process that may use about 400 MB of the GPU."""
    share = 4e8 / (fl.gpu.device.memory_stats()["bytes_limit"] / 0.75)
    return {"JAX_PLATFORMS": None, "XLA_PYTHON_CLIENT_MEM_FRACTION": f"{share:.4f}"}


def test_a_move_that_does_not_fit_gives_the_sizes_and_keeps_the_source():
    code = """
import numpy as np, fluxlike as fl
source = [np.ones(2**26, np.float32) for _ in range(4)]
try:
    fl.gpu(source)
except fl.DeviceError as error:
    print(error, source[3].sum(), fl.read(fl.gpu(source[0])).sum())
"""
    printed = python("-c", code, env=small_gpu())
    assert "asked for 1.00 GiB" in printed
    assert "MiB is free" in printed
    assert printed.split()[-2:] == [str(np.float32(2**26))] * 2


def test_data_larger_than_the_gpu_trains():
    code = """
import numpy as np, optax, fluxlike as fl
x = np.ones((2**18, 1024), np.float32)
trainer = fl.Trainer(lambda m, x: (m(x) ** 2).mean(), fl.Dense(1024, 1) | fl.gpu, optax.sgd(1e-4))
first, second = trainer.fit(fl.DataLoader(x, 1024, shuffle=True), 2)["loss"]
print(x.nbytes > fl.gpu.device.memory_stats()["bytes_limit"], second < first)
"""
    assert python("-c", code, env=small_gpu()).split() == ["True", "True"]


def test_a_hidden_gpu_is_explained():
    code = "import fluxlike as fl; print(fl.backends()['gpu'].reason)"
    assert "JAX_PLATFORMS=cpu" in python("-c", code)
    assert "CUDA_VISIBLE_DEVICES" in python(
        "-c", code, env={"JAX_PLATFORMS": None, "CUDA_VISIBLE_DEVICES": ""}
    )


def test_the_self_check_passes_on_the_gpu():
    printed = python("-m", "fluxlike", env={"JAX_PLATFORMS": None})
    assert f"{jax.devices()[0]} ({jax.devices()[0].device_kind}): ok" in printed
