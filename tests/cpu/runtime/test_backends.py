import pytest

from fluxlike.runtime import backends
from tests.helpers import python


@pytest.mark.parametrize(
    ("platforms", "driver", "plugin", "reason"),
    [
        ("cpu", "nvidia", "cuda", "JAX_PLATFORMS=cpu"),
        (None, None, None, "no NVIDIA driver"),
        (None, "nvidia", None, "CUDA plug-in is missing"),
        ("cuda,cpu", "nvidia", "cuda", "could not start it: the cause"),
        (None, "amd", None, "ROCm plug-in is missing"),
        (None, "amd", "rocm", "ROCm plug-in: the cause"),
        (None, None, "tpu", "is a TPU"),
    ],
)
def test_a_missing_gpu_has_a_reason(platforms, driver, plugin, reason, monkeypatch):
    monkeypatch.setattr(backends, "_allowed", lambda: platforms)
    monkeypatch.setattr(backends, "_has_driver", lambda: driver == "nvidia")
    monkeypatch.setattr(backends, "_has_amd_driver", lambda: driver == "amd")
    monkeypatch.setattr(backends, "_has_plugin", lambda kind: kind == plugin)
    monkeypatch.setattr(backends, "_default_platform", lambda: "tpu" if plugin == "tpu" else "cpu")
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
