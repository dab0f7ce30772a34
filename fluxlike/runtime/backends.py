"""Starting JAX's back ends once, and explaining the ones that are missing."""

import ctypes
import dataclasses
import functools
import importlib.metadata
import os
import threading

import jax
import jax.numpy as jnp

_START = threading.RLock()


@dataclasses.dataclass(frozen=True)
class Backend:
    """A platform's devices in this process, or the `reason` that it has none."""

    devices: tuple[jax.Device, ...] = ()
    reason: str | None = None


def _has_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    return True


def _has_amd_driver() -> bool:
    return os.path.exists("/dev/kfd")


def _has_plugin(kind: str) -> bool:
    return any(kind in entry.name for entry in importlib.metadata.entry_points(group="jax_plugins"))


def _default_platform() -> str | None:
    try:
        return jax.default_backend()
    except (RuntimeError, AssertionError):
        return None


def _allowed() -> str | None:
    return jax.config.values["jax_platforms"]


def _why_not(platform: str, error: Exception) -> str:
    allowed = _allowed()
    names = {"cuda", "rocm", "gpu"} if platform == "gpu" else {platform}
    if allowed and names.isdisjoint(allowed.split(",")):
        return f"it is hidden by JAX_PLATFORMS={allowed}"
    if platform == "gpu":
        if (other := _default_platform()) not in (None, "cpu", *names):
            return (
                f"the accelerator here is a {str(other).upper()}. Arrays go there unless they are "
                "moved, so leave out fl.gpu"
            )
        if not _has_driver():
            if _has_plugin("rocm"):
                return f"JAX could not start its ROCm plug-in: {error}"
            if _has_amd_driver():
                return "AMD's driver is here, but JAX's ROCm plug-in is missing; install that"
            return "no NVIDIA driver was found, and none of AMD's"
        if not _has_plugin("cuda"):
            return "JAX's CUDA plug-in is missing; install fluxlike's 'cuda' extra"
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
            return f"it is hidden by CUDA_VISIBLE_DEVICES={visible}"
    return f"JAX could not start it: {error}"


@functools.cache
def _started(platform: str) -> Backend:
    try:
        return Backend(tuple(jax.local_devices(backend=platform)))
    except (RuntimeError, AssertionError) as error:  # JAX asserts when no platform is left
        return Backend(reason=_why_not(platform, error))


def backend(platform: str) -> Backend:
    """A platform's back end. A second thread waits here until the first has started it."""
    with _START:
        return _started(platform)


def free_bytes(device: jax.Device) -> int:
    """The memory that a device has left, or 0 if it does not say, as a CPU does not."""
    stats = device.memory_stats() or {}
    return stats.get("bytes_limit", 0) - stats.get("bytes_in_use", 0)


@functools.cache
def _cudnn_runs(device: jax.Device) -> bool:
    if "cuda" not in device.client.platform_version.lower():
        return False
    x = jax.ShapeDtypeStruct(
        (1, 8, 8, 8), jnp.float32, sharding=jax.sharding.make_single_device_sharding(device)
    )
    try:
        with jax.core.eval_context():
            jax.jit(lambda a: jax.lax.conv(a, a, (1, 1), "SAME")).lower(x).compile()
    except RuntimeError:
        return False
    return True


def cudnn_works() -> bool:
    """Whether a convolution compiles on a CUDA device, which it does only through cuDNN."""
    with _START:
        return any(map(_cudnn_runs, backend("gpu").devices[:1]))


def builds_our_kernels() -> bool:
    """Whether our own kernels are known to build with this JAX. Mosaic's API still changes."""
    return (0, 11) <= jax.__version_info__ < (0, 13)


def runs_our_kernels() -> bool:
    """Whether the process has one GPU, like the H100. XLA could not split a kernel."""
    devices = backend("gpu").devices
    is_alone = len(devices) == 1 and jax.process_count() == 1
    return (
        builds_our_kernels()
        and is_alone
        and getattr(devices[0], "compute_capability", None) == "9.0"
    )
