"""The one way from a trace to an executable: from memory, from the disk, or by compiling it."""

import functools
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from fluxlike.compiling import disk
from fluxlike.compiling.conditions import (
    devices_of,
    is_debugging,
    kind_of,
    settings,
    sharding_of,
    type_of,
)
from fluxlike.compiling.identity import Identity
from fluxlike.compiling.recent import Recent
from fluxlike.runtime import target, tuning
from fluxlike.runtime.progress import wait_for

_PROGRAMS: Recent[Any] = Recent(512)
_HOLDING: Recent[Any] = Recent(8)  # those that keep a user's arrays or callbacks alive
# XLA compiles without Python's lock, so one program is traced while others are compiled.
_WORKERS = ThreadPoolExecutor(min(os.cpu_count() or 1, 4), "fluxlike-compile")
_OTHER_LIBRARY = re.compile(r'custom_call @(?!Sharding\b|"?__cudnn)')


class Program:
    """An executable. It is made on another thread, and its first call waits for that.

    If the thread gives None, as for an entry of the cache that does not load, `instead` is asked.
    """

    def __init__(
        self, future: Future, key: Any, instead: Callable[[], Future] | None = None
    ) -> None:
        self._future, self._key, self._started = future, key, time.monotonic()
        self._instead = instead
        self._run: Any = None
        future.add_done_callback(self._let_go)

    def _let_go(self, future: Future) -> None:
        if future.exception() or future.result() is not None:
            self._instead = None  # it holds the trace, and so the user's arrays

    def ready(self) -> Callable[..., Any]:
        try:
            while self._run is None:
                self._run = wait_for(self._future, "compiling", self._started)
                if self._run is None and (instead := self._instead):
                    self._future, self._instead = instead(), None
        except Exception:
            for table in (_PROGRAMS, _HOLDING):
                table.discard(self._key)  # memory may be free the next time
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


def _finished(executable: Any) -> Future:
    future: Future = Future()
    future.set_result(executable)
    return future


def _compiling(lowered: Any, options: tuning.Options, entry: disk.Entry | None) -> Future:
    if jax.process_count() > 1:  # all must compile in one order
        return _finished(_compile(lowered, options))
    future: Future = Future()

    def work() -> None:
        try:
            start, executable = time.monotonic(), _compile(lowered, options)
        except BaseException as error:
            future.set_exception(error)
            return
        future.set_result(executable)
        if entry and time.monotonic() - start > tuning.SECONDS_WORTH_KEEPING:
            entry.save(executable)

    _WORKERS.submit(work)
    return future


def _start(
    identity: Identity,
    lowered: Callable[[], tuple[Any, tuning.Options]],
    devices: list[jax.Device],
    key: Any,
) -> Program:
    if identity.embeds or identity.callbacks or not (folder := disk.folder()):
        return Program(_compiling(*lowered(), None), key)
    entry = disk.Entry(folder, identity.digest, devices)
    if (content := entry.read()) is None and _OTHER_LIBRARY.search(lowered()[0].as_text()):
        # Lowering is what loads a library such as LAPACK, and a call without that would crash. So
        # such a program has a name by which it is found only afterwards.
        entry = disk.Entry(folder, f"{identity.digest} lowered", devices)
        content = entry.read()
    if content is None:
        return Program(_compiling(*lowered(), entry), key)
    return Program(_WORKERS.submit(entry.load, content), key, lambda: _compiling(*lowered(), entry))


def _table(identity: Identity) -> Recent[Any]:
    return _HOLDING if identity.embeds or any(identity.callbacks) else _PROGRAMS


def program(
    identity: Identity | None,
    f: Callable[..., Any],
    *args: Any,
    options: tuning.Compiler = tuning.Compiler(),  # noqa: B008 (it cannot change)
    **jit: Any,
) -> Program:
    """`f`, compiled for arguments like these. It is traced only if its identity is new.

    Args:
        identity: If it is whole, it must decide all that `f` does. With None, nothing is shared.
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
        return Program(_finished(jitted), None)
    leaves = jax.tree.leaves(types)
    devices = devices_of(leaves)

    @functools.cache
    def lowered() -> tuple[Any, tuning.Options]:
        with target.tracing_for(devices[0]):
            traced = jitted.trace(*types)
            return traced.lower(), options.chosen(traced.jaxpr)

    # A whole identity decides the lowered program, so one that is found is not even lowered.
    text = "" if identity is None or identity.is_whole else lowered()[0].as_text()
    if identity is None or "callback" in text:  # which is only a number there
        return Program(_compiling(*lowered(), None), None)
    holds = Identity(text, embeds=any(isinstance(x, jax.Ref) for x in leaves))
    known = Identity.of(identity, holds, types, options, jit, settings())
    key = known, *map(sharding_of, leaves)  # a mesh prints without its devices
    return _table(known).get(key, lambda: _start(known, lowered, devices, key))


def transformable(identity: Identity, f: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """A `jit` of `f` that equal identities share, for a call under a JAX transform.

    An executable cannot be transformed, but JAX compiles each transform of one `jit` only once.
    """

    def make() -> Callable[..., Any]:
        traced = jax.make_jaxpr(f)(*args)  # which holds none of what `f` does
        run = jaxpr_as_fun(traced)
        return jax.jit(lambda *args: run(*jax.tree.leaves(args)))

    return _table(identity).get((identity, kind_of(args)), make)
