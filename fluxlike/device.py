"""Devices as functions: moving any structure to one, and reading it back."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from fluxlike.core.arrays import narrow
from fluxlike.core.errors import DeviceError, public, warn
from fluxlike.core.pass_state import under_transform
from fluxlike.core.tree import map_items
from fluxlike.inputs import checks
from fluxlike.inputs.convert import with_data_as_arrays
from fluxlike.runtime import transfer
from fluxlike.runtime.backends import Backend, backend, cudnn_works, free_bytes
from fluxlike.runtime.environment import in_notebook
from fluxlike.runtime.transfer import concrete

__all__ = [
    "allowscalar", "backends", "cpu", "cpu_device", "get_device", "gpu", "gpu_device", "has_cudnn",
    "has_gpu", "memory", "read", "read_async", "ready", "to_cpu", "to_gpu",
]  # fmt: skip

T = TypeVar("T")


class Stream:
    """A source of batches, which a mover redirects rather than copies."""

    def _sent_to(self, device: jax.Device) -> Any:
        raise NotImplementedError


def _redirected(node: Any, device: jax.Device) -> Any:
    if isinstance(node, Stream):
        return node._sent_to(device)
    return map_items(lambda _, item: _redirected(item, device), node)


@functools.cache
def _warn_once(message: str) -> None:
    warn(message)


@dataclasses.dataclass(frozen=True)
class Mover:
    """A function that moves a structure's arrays to one device: `mover(tree)`, or `tree | mover`.

    polars takes `|` for itself on a column, so call the mover on one.

    Args:
        tree: A model, an array, a `DataLoader`, or any structure of those. Outside a layer, a list
            of plain numbers, a PyTorch tensor, and a pandas or polars table or column count as
            arrays.

    Returns:
        The same structure with JAX arrays on the device. Ties are kept. Strings, scalars and
            functions stay as they are. A `DataLoader` moves its batches as they are used.
    """

    platform: str
    index: int = 0

    # These make NumPy and pandas leave `x | mover` to us.
    __array_ufunc__ = None
    __pandas_priority__ = 10_000

    @property
    def device(self) -> jax.Device:
        """The `jax.Device` that arrays go to."""
        found = backend(self.platform)
        if self.platform == "gpu" and not found.devices:
            _warn_once(f"there is no GPU, because {found.reason}. Using the CPU instead")
            return Mover("cpu").device
        if not found.devices:
            raise DeviceError(f"the CPU is not available to JAX, because {found.reason}")
        if self.index >= len(found.devices):
            raise DeviceError(
                f"there is no {self.platform.upper()} {self.index}: this process has "
                f"{len(found.devices)}, numbered from 0"
            )
        return found.devices[self.index]

    @public
    def __call__(self, tree: Any) -> Any:
        return move(tree, self.device)

    def __ror__(self, tree: Any) -> Any:
        return self(tree)

    def __repr__(self) -> str:
        return f"{self.platform}_device({self.index})" if self.index else self.platform


def move(tree: Any, device: jax.Device) -> Any:
    """Commit every array of a structure to a device."""
    arrays, form = concrete(_redirected(with_data_as_arrays(tree), device), "move", skip=(Stream,))
    if arrays and under_transform():
        raise DeviceError(
            "cannot move arrays under jit or another JAX transform, which decides by itself "
            "where they go. Move them before the transformed call"
        )
    for index, array in enumerate(arrays):
        if isinstance(array, np.ndarray) and array.dtype != np.float32:
            arrays[index] = narrow(array, form.paths[index] or "the array")
    try:
        return form.build(transfer.send(arrays, device))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not transfer.is_out_of_memory(error):
            raise
    # Outside the handler, the traceback no longer holds the arrays that did fit.
    free = free_bytes(device)
    raise DeviceError(
        f"{device} is out of memory: the move asked for {_size(sum(x.nbytes for x in arrays))} and "
        f"{_size(free)} is free. The source is unchanged. Move less at once; a DataLoader over "
        "host data sends one batch at a time"
    )


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


gpu = Mover("gpu")
"""The mover to the first GPU: `gpu(x)`, or `x | gpu`. With no GPU it warns once, and moves to the
CPU. `to_gpu` says what it takes and gives."""

cpu = Mover("cpu")
"""The mover to the CPU: `cpu(x)`, or `x | cpu`. `to_cpu` says what it takes and gives."""


def to_gpu(x: Any) -> Any:
    """The same as `gpu(x)` and `x | gpu`: move every array of a structure to the first GPU.

    With no GPU it warns once, and moves to the CPU.

    Args:
        x: A model, an array, a `DataLoader`, or any structure of those. Outside a layer, a list of
            plain numbers, a PyTorch tensor, and a pandas or polars table or column count as arrays.

    Returns:
        The same structure with JAX arrays on the GPU; `x` itself is unchanged. Ties are kept.
            Strings, scalars and functions stay as they are. A `DataLoader` moves its batches as
            they are used.

    Raises:
        DeviceError: The GPU has no room for the arrays.

    Examples:
        >>> model = fl.to_gpu(fl.Dense(2, 3))  # doctest: +SKIP
    """
    return gpu(x)


def to_cpu(x: Any) -> Any:
    """The same as `cpu(x)` and `x | cpu`: move every array of a structure to the CPU.

    Args:
        x: A model, an array, a `DataLoader`, or any structure of those; see `to_gpu`.

    Returns:
        The same structure with JAX arrays on the CPU. For NumPy arrays, use `read`.

    Examples:
        >>> fl.to_cpu({"x": [1.0, 2.0], "name": "a"})
        {'x': Array([1., 2.], dtype=float32), 'name': 'a'}
    """
    return cpu(x)


@public
def gpu_device(index: int = 0, *, force: bool = False) -> Mover:
    """The mover to one GPU.

    Args:
        index: Which of this process's GPUs, counted from 0.
        force: Whether having no GPU is an error. Otherwise there is one warning, and the mover goes
            to the CPU.

    Returns:
        A mover, which is used like `gpu`: `mover(x)` or `x | mover`. Its `.device` is the
            `jax.Device`.

    Raises:
        DeviceError: There are GPUs but not this one, or there is none and `force` is set.

    Examples:
        >>> model = fl.Dense(2, 3) | fl.gpu_device(1, force=True)  # doctest: +SKIP
    """
    mover = Mover("gpu", checks.integer("index", index, least=0))
    if force and not has_gpu():
        raise DeviceError(f"a GPU is required, and there is none, because {backend('gpu').reason}")
    mover.device  # noqa: B018 (fails or warns now, rather than at the first move)
    return mover


@public
def cpu_device(index: int = 0) -> Mover:
    """The mover to one CPU device.

    Args:
        index: Which CPU device, counted from 0. There is more than one only if JAX simulates them,
            however many cores the machine has.

    Returns:
        A mover, which is used like `cpu`: `mover(x)` or `x | mover`. Its `.device` is the
            `jax.Device`.

    Examples:
        >>> fl.cpu_device().device.platform
        'cpu'
    """
    mover = Mover("cpu", checks.integer("index", index, least=0))
    mover.device  # noqa: B018 (fails now, rather than at the first move)
    return mover


@public
def get_device(x: Any) -> jax.Device:
    """Where the arrays of a structure are.

    Args:
        x: A model, an array, or any structure of those. NumPy arrays are on the CPU.

    Returns:
        The one device that holds them all. Its `.platform` is `"cpu"` or `"gpu"`.

    Raises:
        DeviceError: There are no arrays, or they are on more than one device.

    Examples:
        >>> fl.get_device(fl.Dense(2, 3) | fl.cpu).platform
        'cpu'
    """
    arrays, form = concrete(with_data_as_arrays(x), "locate")
    homes: dict[jax.Device, int] = {}
    for index, array in enumerate(arrays):
        for device in array.devices() if isinstance(array, jax.Array) else [cpu.device]:
            homes.setdefault(device, index)
    if not homes:
        raise DeviceError(f"a {type(x).__name__} with no arrays in it has no device")
    if len(homes) > 1:
        places = ", ".join(f"{form.paths[i] or 'the array'} on {d}" for d, i in homes.items())
        raise DeviceError(
            f"there is more than one device: {places}. Move all to one with gpu or cpu"
        )
    return next(iter(homes))


def backends() -> dict[str, Backend]:
    """What this process can compute on.

    Returns:
        A dict that gives, for `"cpu"` and `"gpu"`, the `.devices`, or the `.reason` that there are
            none.

    Examples:
        >>> fl.backends()["cpu"].reason is None
        True
    """
    return {platform: backend(platform) for platform in ("cpu", "gpu")}


async def ready() -> dict[str, Backend]:
    """Start the back ends without blocking the event loop.

    Returns:
        What `backends` gives.

    Examples:
        >>> list(asyncio.run(fl.ready()))
        ['cpu', 'gpu']
    """
    return await asyncio.to_thread(backends)


def has_gpu() -> bool:
    """Look for a GPU.

    Returns:
        Whether JAX can use one. `backends` says why not.

    Examples:
        >>> fl.has_gpu() == bool(fl.backends()["gpu"].devices)
        True
    """
    return bool(backend("gpu").devices)


def has_cudnn() -> bool:
    """Look for cuDNN, NVIDIA's library of convolutions and other kernels.

    Returns:
        Whether there is a GPU on which it works.

    Examples:
        >>> fl.has_cudnn() <= fl.has_gpu()
        True
    """
    return cudnn_works()


def _blocks_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return not in_notebook()  # whose cells all run inside its loop, and are expected to block


@public
def read(x: T) -> T:
    """Fetch the arrays of a structure as NumPy's, waiting until they have been computed.

    Args:
        x: A model, an array, or any structure of those, on any devices.

    Returns:
        The same structure with read-only NumPy arrays in place of JAX's. A random key gives its raw
            words, as an array of uint32.

    Examples:
        >>> fl.read({"y": jnp.arange(2.0), "name": "a"})
        {'y': array([0., 1.], dtype=float32), 'name': 'a'}
    """
    if _blocks_a_loop():
        _warn_once("read blocks the running event loop; use `await read_async(x)` there")
    arrays, form = concrete(x, "read")
    return form.build(transfer.fetch(arrays))


async def read_async(x: T) -> T:
    """`read`, without blocking the event loop. It can be cancelled.

    Args:
        x: A model, an array, or any structure of those, on any devices.

    Returns:
        The same structure with read-only NumPy arrays in place of JAX's.

    Examples:
        >>> asyncio.run(fl.read_async(jnp.arange(2.0)))
        array([0., 1.], dtype=float32)
    """
    arrays, form = concrete(x, "read")
    cancelled = threading.Event()
    try:
        return form.build(await asyncio.to_thread(transfer.fetch, arrays, cancelled))
    finally:
        cancelled.set()


def allowscalar(allowed: bool) -> contextlib.AbstractContextManager[None]:
    """Allow or forbid implicit reads from a GPU, such as `float(x)` and `np.asarray(x)`.

    Each of those waits for the GPU, so forbidding them finds what slows a loop down.

    Args:
        allowed: False makes such a read an error from now on. `read` and `cpu` always work. It
            also overrides a transfer guard of JAX's that is around the call.

    Returns:
        A context manager, which can be ignored. In a `with`, it puts the earlier setting back when
            the block ends.

    Examples:
        >>> with fl.allowscalar(False):
        ...     fl.read(jnp.ones(2))
        array([1., 1.], dtype=float32)
    """
    setting = "jax_transfer_guard_device_to_host"
    level = "allow" if checks.flag("allowed", allowed) else "disallow"
    # JAX's own guard hides the process's setting from its thread, and overrides it there.
    with concurrent.futures.ThreadPoolExecutor(1) as other_thread:
        before = other_thread.submit(lambda: jax.config.values[setting]).result()
    jax.config.update(setting, level)
    guards = contextlib.ExitStack()
    if jax.config.values[setting] != level:
        guards.enter_context(jax.transfer_guard_device_to_host(level))

    @contextlib.contextmanager
    def block() -> Iterator[None]:
        with guards:
            try:
                yield
            finally:
                jax.config.update(setting, before)

    return block()


class Usage(NamedTuple):
    """The live arrays on one device, and their bytes."""

    arrays: int
    bytes: int


def memory() -> dict[jax.Device, Usage]:
    """Measure the arrays that are alive. Memory that JAX has only reserved does not count.

    Returns:
        A dict that gives, for each device, the count of `.arrays` and their `.bytes`.

    Examples:
        >>> x = np.ones(256, np.float32) | fl.cpu
        >>> fl.memory()[fl.get_device(x)].bytes >= 1024
        True
    """
    usage: dict[jax.Device, dict[int, int]] = {}
    for platform, found in backends().items():
        usage |= {device: {} for device in found.devices}
        for array in jax.live_arrays(platform) if found.devices else []:
            if array.sharding.memory_kind == "pinned_host":
                continue
            size = math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
            whole = len(array.sharding.device_set) == 1 and array.size
            for device in array.sharding.addressable_devices:
                # Two arrays may share one buffer, which then counts once.
                usage[device][array.unsafe_buffer_pointer() if whole else id(array)] = size
    return {device: Usage(len(sizes), sum(sizes.values())) for device, sizes in usage.items()}
