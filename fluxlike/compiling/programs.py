"""The one way from a trace to an executable: from memory, from the disk, or by compiling it."""

import concurrent.futures
import hashlib
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from fluxlike.compiling import disk
from fluxlike.compiling.identity import Identity
from fluxlike.compiling.recent import Recent
from fluxlike.core.arrays import is_traced
from fluxlike.runtime import target, tuning
from fluxlike.runtime.progress import wait_for

_PROGRAMS: Recent[Any] = Recent(512)
# XLA compiles without Python's lock, so one program is traced while others are compiled.
_WORKERS = concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 4), "fluxlike-compile")
_config: Any = jax.config


def settings() -> tuple:
    """Those of JAX's settings that change what a trace computes, or where."""
    return (
        _config.jax_enable_x64,
        _config.jax_default_matmul_precision,
        _config.jax_default_device,
        _config.jax_numpy_dtype_promotion,
        _config.jax_numpy_rank_promotion,
        _config.jax_threefry_partitionable,
        jax.sharding.get_abstract_mesh(),
    )


def is_debugging() -> bool:
    """Whether the user has asked JAX to run operations one at a time."""
    return _config.jax_disable_jit or _config.jax_debug_nans or _config.jax_debug_infs


def place_of(x: Any) -> Any:
    """The sharding that an array, or a stand-in for one, is bound to, if any."""
    if isinstance(x, jax.ShapeDtypeStruct):
        return x.sharding
    return x.sharding if not is_traced(x) and getattr(x, "committed", False) else None


def type_of(x: Any, sharding: Any = None) -> Any:
    """A stand-in for an array, with all that a program depends on."""
    if isinstance(x, jax.Ref):
        return x
    found = x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x)
    place = sharding or place_of(x)
    return jax.ShapeDtypeStruct(found.shape, found.dtype, weak_type=found.weak_type, sharding=place)


def kind_of(args: Any) -> tuple:
    """A quick key for arguments that one trace and one program serve."""
    leaves, treedef = jax.tree.flatten(args)
    return treedef, settings(), *map(jax.typeof, leaves), *map(place_of, leaves)


def devices_of(leaves: Sequence[Any]) -> list[jax.Device]:
    """Where JAX computes with some arrays."""
    if (place := next(filter(None, map(place_of, leaves)), None)) is not None:
        return list(place.mesh.devices.flat if hasattr(place, "mesh") else place.device_set)
    if not jax.sharding.get_abstract_mesh().empty:
        return list(jax.sharding.get_mesh().devices.flat)
    return [target.default_device()]


class Program:
    """An executable. It is made on another thread, and its first call waits for that."""

    def __init__(self, future: concurrent.futures.Future, key: Any = None) -> None:
        self._future, self._key, self._started = future, key, time.monotonic()
        self._run: Any = None

    def ready(self) -> Callable[..., Any]:
        if self._run is None:
            try:
                self._run = wait_for(self._future, "compiling", self._started)
            except Exception:
                _PROGRAMS.discard(self._key)  # memory may be free the next time
                raise
        return self._run

    def direct(self) -> Callable[..., Any] | None:
        """After a first call, the executable with no Python around it for a signal to enter."""
        return getattr(self._run, "_call", None)

    def __call__(self, *args: Any) -> Any:
        return (self._run or self.ready())(*args)


def _compile(lowered: Any, options: tuning.Options) -> Any:
    try:
        return lowered.compile(dict(options))
    except (RuntimeError, ValueError):
        if (known := tuning.known_options(options)) == dict(options):
            raise
    return lowered.compile(known)


def _start(
    identity: Identity | None, jitted: Any, types: tuple, options: tuning.Compiler, key: Any
) -> Program:
    devices = devices_of(jax.tree.leaves(types))

    def entry(name: str) -> disk.Entry | None:
        is_shared = identity is not None and not (identity.embeds or identity.callbacks)
        folder = disk.folder() if is_shared else None
        return None if folder is None else disk.Entry(folder, f"{name} {options}", devices)

    def compiled(lowered: Any, chosen: tuning.Options, place: disk.Entry | None) -> None:
        try:
            start, executable = time.monotonic(), _compile(lowered, chosen)
        except BaseException as error:
            future.set_exception(error)
            return
        future.set_result(executable)
        if place and time.monotonic() - start > tuning.SECONDS_WORTH_KEEPING:
            place.save(executable)

    future: concurrent.futures.Future = concurrent.futures.Future()
    # A whole identity decides the lowered program, so one from the disk is not even lowered.
    place = entry(identity.digest) if identity and identity.is_whole else None
    if not (found := place and place.load()):
        with target.tracing_for(devices[0]):
            traced = jitted.trace(*types)
            lowered = traced.lower()
        if identity and not identity.is_whole and entry(""):
            place = entry(hashlib.sha256(lowered.as_text().encode()).hexdigest())
            found = place and place.load()
    if found:
        future.set_result(found)
    elif jax.process_count() > 1:  # all must compile in one order
        compiled(lowered, options.chosen(traced.jaxpr), None)
    else:
        _WORKERS.submit(compiled, lowered, options.chosen(traced.jaxpr), place)
    return Program(future, key)


def program(
    identity: Identity | None,
    f: Callable[..., Any],
    *args: Any,
    options: tuning.Compiler = tuning.Compiler(),  # noqa: B008 (it cannot change)
    **jit: Any,
) -> Program:
    """`f`, compiled for arguments like these. It is traced only if its identity is new.

    Args:
        identity: It must decide all that `f` does. With None, the program is shared with no other.
        f: Takes and gives arrays, in plain lists, tuples and dicts.
        args: Arrays, or stand-ins for them.
        options: For the compiler.
        jit: For `jax.jit`, such as what is donated.
    """
    types = jax.tree.map(type_of, args)

    def program(*args: Any) -> Any:
        with jax.numpy_dtype_promotion("standard"):  # the user's own code is already traced
            return f(*args)

    jitted = jax.jit(program, **jit)
    if is_debugging():
        future: concurrent.futures.Future = concurrent.futures.Future()
        future.set_result(jitted)
        return Program(future)
    if identity is None:
        return _start(None, jitted, types, options, None)
    if any(isinstance(x, jax.Ref) for x in jax.tree.leaves(types)):
        identity = Identity.of(identity, Identity("", embeds=True))
    places = [place_of(x) for x in jax.tree.leaves(types)]
    known = Identity.of(identity, types, jit, settings())
    key = known, options, *places  # a mesh prints without its devices
    return _PROGRAMS.get(key, lambda: _start(known, jitted, types, options, key))


def transformable(identity: Identity, f: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """`program`, for a call under a transform. JAX compiles each transform of one `jit` once."""

    def make() -> Callable[..., Any]:
        traced = jax.make_jaxpr(f)(*args)  # which holds none of what `f` does
        run = jaxpr_as_fun(traced)
        return jax.jit(lambda *args: run(*jax.tree.leaves(args)))

    return _PROGRAMS.get((identity, kind_of(args)), make)
