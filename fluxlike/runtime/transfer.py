"""Copying many arrays between the host and devices at the speed of the link."""

import functools
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.core import hidden
from fluxlike.core.arrays import is_key, is_traced
from fluxlike.core.errors import DeviceError
from fluxlike.core.paths import Form, flatten
from fluxlike.core.tree import statics
from fluxlike.inputs.convert import holds_numbers, is_foreign

STAGE_BYTES = 256 << 20  # the most that one packed read holds on the device
PINNED_BYTES = 1 << 30  # the most page-locked memory that results may keep alive
_SMALL_BYTES = 1 << 19
_FEWEST_PACKED = 4  # fewer arrays do not repay the compilation of their packing
_pinned: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
_pinned_lock = threading.Lock()


def packs(device: jax.Device) -> bool:
    """Whether reads from a device go through one pinned buffer. The CPU needs no copy at all."""
    return device.platform != "cpu"


@functools.cache
def _joining(place: jax.sharding.Sharding) -> Callable[[list[jax.Array]], jax.Array]:
    return jax.jit(lambda arrays: jnp.concatenate(arrays, None), out_shardings=place)


def _stages(arrays: Sequence[jax.Array], indices: list[int]) -> Iterator[list[int]]:
    stage: list[int] = []
    size, width = 0, arrays[indices[0]].dtype.itemsize
    for index in indices:
        own = width * math.prod(arrays[index].shape)
        if stage and size + own > STAGE_BYTES:
            yield stage
            stage, size = [], 0
        stage.append(index)
        size += own
    yield stage


def _has_pinned_memory(device: jax.Device) -> bool:
    return any(memory.kind == "pinned_host" for memory in device.addressable_memories())


def _through_pinned(array: jax.Array) -> np.ndarray:
    if not all(map(_has_pinned_memory, array.devices())):
        return _alone(array)
    host = jax.device_get(jax.device_put(array, array.sharding.with_memory_kind("pinned_host")))
    with _pinned_lock:
        fits = sum(held.nbytes for held in _pinned.values()) + host.nbytes <= PINNED_BYTES
        if fits:
            _pinned[id(host)] = host
    return host if fits else host.copy()


def _fetch_stage(arrays: list[jax.Array], device: jax.Device) -> list[np.ndarray]:
    if len(arrays) < _FEWEST_PACKED:
        return [
            _through_pinned(x) if 1 << 20 <= x.nbytes <= STAGE_BYTES else _alone(x) for x in arrays
        ]
    try:
        joined = _joining(result_place(device))(arrays)
        shapes = [x.shape for x in arrays]  # while the copy is under way
        edges = itertools.pairwise([0, *itertools.accumulate(map(math.prod, shapes))])
        flat = _through_pinned(joined)
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return [_alone(array) for array in arrays]  # a full GPU must still be readable
    return [flat[a:b].reshape(shape) for shape, (a, b) in zip(shapes, edges, strict=True)]


def _alone(array: jax.Array) -> np.ndarray:
    return np.asarray(jax.device_get(array))


@functools.cache
def result_place(device: jax.Device) -> jax.sharding.Sharding:
    """Where a program should put results that the host is waiting for.

    From a GPU, that is page-locked memory, which is read several times sooner.
    """
    own = jax.sharding.make_single_device_sharding(device)
    if not (packs(device) and _has_pinned_memory(device)):
        return own
    try:
        pinned = own.with_memory_kind("pinned_host")
        with jax.core.eval_context():
            trial = jax.jit(jnp.logical_not, out_shardings=pinned)(jax.device_put(False, device))
        return pinned if jax.device_get(trial) else own
    except (RuntimeError, ValueError):
        return own


_FLAGS, _FLAGS_TO_REPAY = itertools.count(), 100  # before a program is compiled to fetch them


@functools.cache
def _negation(device: jax.Device) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(jnp.logical_not, out_shardings=result_place(device))


def fetch_flag(flag: jax.Array) -> bool:
    """One boolean, as soon as it can be had."""
    device, *others = flag.devices()
    if others or not packs(device) or next(_FLAGS) < _FLAGS_TO_REPAY:
        return bool(jax.device_get(flag))
    with jax.core.eval_context():  # under `gradient`, a call would take JAX's slow path
        return not jax.device_get(_negation(device)(flag))


def is_out_of_memory(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()


def fetch(arrays: Sequence[Any], cancelled: threading.Event | None = None) -> list[np.ndarray]:
    """Arrays as NumPy, random keys as their raw words. Gives up between stages if `cancelled`."""
    found = list(arrays)
    groups: dict[tuple, list[int]] = {}
    for index, array in enumerate(arrays):
        if not isinstance(array, np.ndarray):
            groups.setdefault((array.sharding, array.dtype), []).append(index)
    for (sharding, _), indices in groups.items():
        for index in indices if is_key(arrays[indices[0]]) else ():
            found[index] = jax.random.key_data(arrays[index])
        device, *others = sharding.device_set
        for stage in _stages(found, indices):
            if cancelled is not None and cancelled.is_set():
                return []
            own = [found[index] for index in stage]
            hosts = map(_alone, own) if others or not packs(device) else _fetch_stage(own, device)
            for index, host in zip(stage, hosts, strict=True):
                found[index] = host
    return found


@functools.partial(jax.jit, static_argnums=1)
def _pieces(flat: jax.Array, shapes: tuple[tuple[int, ...], ...]) -> list[jax.Array]:
    parts = jax.lax.split(flat, [math.prod(shape) for shape in shapes])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


@functools.lru_cache(maxsize=64)
def _uses(shapes: tuple[tuple[int, ...], ...]) -> Iterator[int]:
    return itertools.count()


def _put(arrays: list[Any], device: jax.Device) -> list[jax.Array]:
    """Each copy has a fixed cost, so small arrays that are sent again and again go as one.

    Splitting them on the device needs a compilation, which a single move would not repay.
    """
    small = [
        index
        for index, x in enumerate(arrays)
        if isinstance(x, np.ndarray) and x.dtype == np.float32 and x.nbytes <= _SMALL_BYTES
    ]
    shapes = tuple(arrays[index].shape for index in small)
    fits = sum(arrays[index].nbytes for index in small) <= STAGE_BYTES
    if not (packs(device) and len(small) >= 16 and fits and next(_uses(shapes)) >= 2):
        return jax.device_put(arrays, device)
    large = sorted(set(range(len(arrays))) - set(small))
    moved = dict(
        zip(large, jax.device_put([arrays[index] for index in large], device), strict=True)
    )
    flat = jax.device_put(np.concatenate([arrays[index] for index in small], axis=None), device)
    moved |= zip(small, _pieces(flat, shapes), strict=True)
    return [moved[index] for index in range(len(arrays))]


def send(arrays: Sequence[Any], device: jax.Device) -> list[jax.Array]:
    """Arrays committed to a device, in one batch. What is there already is not copied."""
    sources = list(arrays)
    if device.platform == "cpu":
        # JAX's own copy from a GPU to the CPU device is many times slower than a read.
        remote = [
            index
            for index, array in enumerate(sources)
            if isinstance(array, jax.Array)
            and not is_key(array)
            and any(map(packs, array.devices()))
        ]
        for index, host in zip(remote, fetch([sources[i] for i in remote]), strict=True):
            sources[index] = host
        # The CPU device would share a NumPy array's memory, and see later changes to it.
        sources = [
            x.copy() if isinstance(given, np.ndarray) else x
            for x, given in zip(sources, arrays, strict=True)
        ]
    moved = _put(sources, device)
    # Waiting here reports a full device at the move, and frees the caller to reuse its memory.
    jax.block_until_ready([y for x, y in zip(arrays, moved, strict=True) if _travels(x, device)])
    return moved


def _travels(array: Any, device: jax.Device) -> bool:
    return not isinstance(array, jax.Array) or array.devices() != {device}


def concrete(
    tree: Any,
    action: str,
    *,
    error: type[Exception] = DeviceError,
    skip: tuple[type, ...] = (),
    split: bool = False,
) -> tuple[list[Any], Form]:
    """`flatten`, if every array is in reach and has its values here, or may be `split`."""
    arrays, form = flatten(tree)
    skeleton = form.outside.skeleton
    # A column of names holds arrays too, but only for its own bookkeeping.
    names = [x for _, x in statics(skeleton) if is_foreign(x) and not holds_numbers(x)]
    if problem := hidden.unreachable_array(skeleton, (*skip, *map(type, names))):
        raise error(f"cannot {action} everything: {problem}")
    if is_traced(*arrays):
        raise error(
            f"cannot {action} arrays under jit or another JAX transform, where they have no "
            "values or device of their own. Do it before or after the transformed call"
        )
    for index, x in enumerate([] if split else arrays):
        if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
            raise error(f"cannot {action} {form.paths[index]}: other processes hold parts of it")
    return arrays, form
