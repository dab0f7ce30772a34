"""Start-up, and the parts of reading that need no second device."""

import asyncio
import sys
import types

import jax
import pytest

import fluxlike as fl
from fluxlike import device
from fluxlike.core.arrays import moving_code
from fluxlike.runtime import transfer
from fluxlike.runtime.backends import Backend, backend
from tests.samples.blocks import POINTS


def test_a_device_that_does_not_exist_is_an_error():
    with pytest.raises(fl.DeviceError, match="no CPU 4: this process has 4"):
        fl.cpu_device(4)


def test_a_read_that_blocks_a_loop_warns_once_except_in_a_notebook(monkeypatch):
    async def main():
        return fl.read(fl.read({"a": "text"}))

    device._warn_once.cache_clear()
    with monkeypatch.context() as patch:
        shell = types.SimpleNamespace(kernel=None)
        patch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
        asyncio.run(main())
    with pytest.warns(UserWarning, match="read_async") as record:
        assert asyncio.run(main()) == {"a": "text"}
    assert len(record) == 1


def test_a_ticker_keeps_going_while_a_slow_result_is_awaited():
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 300, lambda _, y: jax.numpy.tanh(y @ x), x))

    async def main():
        result, ticks = slow(jax.numpy.eye(512)), 0
        task = asyncio.ensure_future(fl.read_async(result))
        while not task.done():
            await asyncio.sleep(0.001)
            ticks += not result.is_ready()  # a read that blocked the loop would leave none
        return ticks, task.result().shape

    ticks, shape = asyncio.run(main())
    assert ticks > 1
    assert shape == (512, 512)


def test_allowscalar_works_bare_and_as_a_block():
    def setting():
        return jax.config.jax_transfer_guard_device_to_host

    before = setting()
    with fl.allowscalar(True):
        fl.allowscalar(False)
        assert setting() == "disallow"
    assert setting() == before


@pytest.mark.parametrize(("allowed", "level"), [(True, "allow"), (False, "disallow")])
def test_allowscalar_inside_jaxs_own_guard_is_obeyed_and_leaves_nothing(allowed, level):
    before = jax.config.jax_transfer_guard_device_to_host
    with jax.transfer_guard_device_to_host("disallow"):
        with fl.allowscalar(allowed):
            assert jax.config.jax_transfer_guard_device_to_host == level
        assert jax.config.jax_transfer_guard_device_to_host == "disallow"
    assert jax.config.jax_transfer_guard_device_to_host == before


def test_a_device_without_pinned_memory_is_read_directly(move, monkeypatch):
    arrays = move([[float(i)] for i in range(3)] + [[3.0, 4.0]])
    monkeypatch.setattr(transfer, "packs", lambda device: True)
    monkeypatch.setattr(transfer, "_has_pinned_memory", lambda device: False)
    monkeypatch.setattr(jax, "device_put", None)
    assert [x.tolist() for x in fl.read(arrays)] == [[0], [1], [2], [3, 4]]


def test_advice_for_a_tpu_names_no_mover(monkeypatch):
    tpu = types.SimpleNamespace(platform="tpu")
    monkeypatch.setattr(jax, "local_devices", lambda backend: [tpu])
    assert moving_code(tpu) == "jax.device_put(x, jax.local_devices(backend='tpu')[0])"


def test_a_full_device_gives_the_size_asked(move, monkeypatch):
    def full(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr(jax, "device_put", full)
    with pytest.raises(fl.DeviceError, match=r"asked for 2\.0 MiB and .* is free"):
        move([0.0] * 2**19)


def test_a_model_and_an_input_on_different_devices(move):
    with pytest.raises(fl.DeviceError, match=r"cpu:1 .* cpu:0.*fl\.cpu_device\(1\)"):
        move(fl.Dense(2, 2))(fl.cpu(POINTS))


def test_a_gpu_that_is_not_there(monkeypatch):
    missing = Backend(reason="this test hides it")
    monkeypatch.setattr(device, "backend", lambda name: missing if name == "gpu" else backend(name))
    with pytest.warns(UserWarning, match="no GPU, because this test hides it") as record:
        moved = [POINTS | fl.gpu, fl.to_gpu(POINTS), fl.gpu_device()(POINTS)]
    assert len(record) == 1
    assert fl.get_device(moved).platform == "cpu"
    with pytest.raises(fl.DeviceError, match="this test hides it"):
        fl.gpu_device(force=True)
