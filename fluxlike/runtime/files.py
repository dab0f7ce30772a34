"""The one way to write a file: as a draft beside it, which takes its place in one rename.

So a failure or a kill leaves the earlier file whole.
"""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import safetensors.numpy


@contextlib.contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    """Hold the lock of a folder of drafts, and then remove both. A dead process holds none."""
    lock = folder.with_suffix(".lock")
    with filelock.FileLock(lock, timeout=0):
        try:
            yield
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(OSError):  # Windows removes it at its release
                lock.unlink()


@contextlib.contextmanager
def drafts(beside: Path) -> Iterator[Path]:
    """A hidden folder in `beside`, to write drafts in. Those of killed processes are removed."""
    beside.mkdir(parents=True, exist_ok=True)
    for other in beside.glob(".fluxlike-*.tmp"):
        with contextlib.suppress(OSError), _claimed(other):
            pass
    folder = beside / f".fluxlike-{secrets.token_hex(8)}.tmp"
    with _claimed(folder):
        folder.mkdir()
        yield folder


def publish(draft: Path, target: Path) -> None:
    """Put a draft in a file's place, with that file's permissions, or else a new one's."""
    with draft.open("r+b") as file:
        os.fsync(file.fileno())
    draft.chmod(target.stat().st_mode if target.is_file() else draft.parent.stat().st_mode & 0o666)
    draft.replace(target)
    with contextlib.suppress(OSError):  # not every system can flush a folder
        descriptor = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A draft to write, which is published as `path` when the block ends. Links are followed."""
    target = Path(path).resolve()
    with drafts(target.parent) as folder:
        yield folder / "draft"
        publish(folder / "draft", target)


def append(path: Path, content: bytes) -> None:
    """Add all of this to a file's end, or nothing."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as file:
            file.write(content)
    except OSError:
        os.truncate(path, size)
        raise


def write_tensors(draft: Path, tensors: dict[str, Any], metadata: dict[str, str]) -> None:
    """Write a safetensors file among the drafts."""
    try:
        safetensors.numpy.save_file(tensors, draft, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(
            f"could not write in {draft.parent.parent}, whose files are unchanged: {error}"
        ) from None
