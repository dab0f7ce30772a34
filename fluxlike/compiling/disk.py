"""Keeping executables from one process to the next. Any failure here costs only a compilation."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import pickle
import platform
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable

from fluxlike.runtime import files

MOST_BYTES = 2 << 30
_SUFFIX = ".program"
_LIBRARIES = """jax jaxlib jax-cuda12-pjrt jax-cuda13-pjrt nvidia-cudnn-cu12 nvidia-cudnn-cu13
    optax""".split()
_IMPORTED = time.time()


def _is_private(path: Path) -> bool:
    """Whether only this user can have written it. An executable is code, and so is a pickle."""
    status = path.stat()
    return os.name == "nt" or (status.st_uid == os.getuid() and not status.st_mode & 0o022)


def folder() -> Path | None:
    """The cache, if there is to be one and it is safe to use."""
    chosen, config = os.environ.get("FLUXLIKE_CACHE"), jax.config.values
    uses_jaxs = config["jax_compilation_cache_dir"] and config["jax_enable_compilation_cache"]
    # The processes of one job compile together, so none may skip a compilation.
    if chosen == "0" or uses_jaxs or jax.process_count() > 1 or _software() is None:
        return None
    with contextlib.suppress(OSError, RuntimeError):  # the second is for a user with no home
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fluxlike")
        path = Path(chosen or home).expanduser().resolve()
        path.mkdir(0o700, parents=True, exist_ok=True)
        return path if _is_private(path) else None
    return None


@functools.cache
def _software() -> str | None:
    """A digest of the code that makes programs, unless ours has changed since it was imported."""
    digest = hashlib.sha256(platform.python_version().encode())
    sources = sorted(Path(__file__).parent.parent.rglob("*.py"))
    for source in sources:
        digest.update(source.read_bytes())
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            digest.update(f"{name} {importlib.metadata.version(name)}".encode())
    now = time.time()
    is_current = sources and not any(_IMPORTED < x.stat().st_mtime <= now for x in sources)
    return digest.hexdigest() if is_current else None


class Entry:
    """One program's place in the cache, for this software, these settings and these devices."""

    def __init__(self, folder: Path, program: str, devices: Sequence[jax.Device]) -> None:
        hardware = [(x.id, x.device_kind, x.client.platform_version) for x in devices]
        # The CPU's code is for this very processor, and a home folder may be on many machines.
        host = platform.node() if devices[0].platform == "cpu" else platform.machine()
        flags = os.environ.get("XLA_FLAGS"), sorted(jax.config.values.items())
        key = repr((program, _software(), hardware, host, flags))
        self._path = folder / f"{hashlib.sha256(key.encode()).hexdigest()}{_SUFFIX}"
        self._devices = list(devices)

    def _checksum(self, content: bytes) -> bytes:
        """A digest of the content and the file's name, so that a renamed entry is refused."""
        return hashlib.sha256(self._path.name.encode() + content).digest()

    def read(self) -> bytes | None:
        """What `load` takes, if there is an entry that is whole and can be trusted."""
        with contextlib.suppress(OSError):
            stored = self._path.read_bytes() if _is_private(self._path) else b""
            if stored[:32] == self._checksum(stored[32:]):
                with contextlib.suppress(OSError):
                    self._path.touch()  # the entries that were used last are kept longest
                return stored[32:]
        return None

    def load(self, content: bytes) -> Any:
        """The executable, or None if this machine cannot use it."""
        start, devices = time.time(), self._devices
        try:
            code, inputs, outputs = pickle.loads(content)
            executable = serialize_executable.deserialize_and_load(
                code, inputs, outputs, devices[0].client, devices
            )
        except Exception:
            return None
        jax.monitoring.record_event_time_span("/fluxlike/load", start, time.time())
        return executable

    def save(self, executable: Any) -> None:
        with contextlib.suppress(Exception):  # a full disk, or a program that XLA cannot write
            content = pickle.dumps(serialize_executable.serialize(executable))
            if len(content) > MOST_BYTES // 2:
                return
            _make_room(self._path.parent, len(content) + 32)
            with files.drafts(self._path.parent) as drafts:
                drafts.chmod(0o700)  # the file gets its permissions from that
                (drafts / "draft").write_bytes(self._checksum(content) + content)
                self._path.unlink(missing_ok=True)
                files.publish(drafts / "draft", self._path)


def _make_room(folder: Path, size: int) -> None:
    """Remove the entries that were used longest ago. Other processes may be doing the same."""
    entries = []
    for path in folder.glob(f"{'[0-9a-f]' * 64}{_SUFFIX}"):
        with contextlib.suppress(OSError):
            entries.append(((status := path.stat()).st_mtime, status.st_size, path))
    for _, own, path in sorted(entries, reverse=True):
        if (size := size + own) > MOST_BYTES:
            path.unlink(missing_ok=True)
