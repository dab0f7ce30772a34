"""Start-up, and the parts of reading that need no second device."""

import asyncio
import sys
import types

import jax
import pytest

import fluxlike as fl
from fluxlike import device
from fluxlike.runtime import backends
from tests.helpers import python


@pytest.mark.parametrize(
    ("platforms", "driver", "plugin", "reason"),
    [
        ("cpu", True, True, "JAX_PLATFORMS=cpu"),
        (None, False, False, "no NVIDIA driver"),
        (None, True, False, "plug-in is missing"),
        ("cuda,cpu", True, True, "could not start it: the cause"),
    ],
)
def test_a_missing_gpu_has_a_reason(platforms, driver, plugin, reason, monkeypatch):
    monkeypatch.setattr(backends, "_allowed", lambda: platforms)
    monkeypatch.setattr(backends, "_has_driver", lambda: driver)
    monkeypatch.setattr(backends, "_has_plugin", lambda: plugin)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert reason in backends._why_not("gpu", RuntimeError("the cause"))


def test_first_use_from_many_threads_and_tasks_sees_whole_back_ends():
    code = """
import asyncio, threading, jax, fluxlike as fl
real, threads = jax.local_devices, []
jax.local_devices = lambda **k: threads.append(threading.current_thread()) or real(**k)

async def main():
    moves = [asyncio.to_thread(fl.cpu, [1.0]) for _ in range(4)]
    return await asyncio.gather(*(fl.ready() for _ in range(4)), *moves)

results = asyncio.run(main())
assert all(found == results[0] and found["cpu"].devices for found in results[:4])
print(len(threads), threading.main_thread() in threads, [x.tolist() for x in results[4:]])
"""
    assert python("-c", code).strip() == f"2 False {[[1.0]] * 4}"


def test_the_self_check_prints_versions_and_devices():
    printed = python("-m", "fluxlike")
    assert f"jax {jax.__version__}" in printed
    assert "(cpu): ok" in printed
    assert "gpu: unavailable, because it is hidden by JAX_PLATFORMS=cpu" in printed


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


def test_a_full_device_gives_the_size_asked(move, monkeypatch):
    def full(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr(jax, "device_put", full)
    with pytest.raises(fl.DeviceError, match=r"asked for 2\.0 MiB and .* is free"):
        move([0.0] * 2**19)
