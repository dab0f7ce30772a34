"""The container: a safetensors file with a version and a checksum, written atomically."""

import contextlib
import hashlib
import json
import os
from typing import Any, BinaryIO

import numpy as np
import safetensors

from fluxlike.core.errors import CheckpointError
from fluxlike.runtime import files

VERSION = 3
MAX_HEADER_BYTES = 32 << 20
# About the bytes that Python needs for what each of JSON's marks stands for.
_COSTS = {b"{": 200, b"[": 80, b'"': 30, b",": 16}
_MOST_PARSED_BYTES = 256 << 20
_BLANK = b"0" * 64
# Quotes inside JSON strings are escaped, so only the real entry can match this.
_CHECKSUM = b'"fluxlike_sha256":"'
_BLOCK = 1 << 24
_OTHER_KINDS = {
    b"PK\x03\x04": "a zip archive, such as torch.save or np.savez writes",
    b"\x89HDF": "an HDF5 file",
    b"\x93NUMPY": "a NumPy .npy file",
}


def _is_crowded(text: bytes) -> bool:
    """Whether JSON holds so many values that parsing it could use up the memory."""
    return sum(cost * text.count(mark) for mark, cost in _COSTS.items()) > _MOST_PARSED_BYTES


def parsed(text: str | bytes) -> Any:
    """The value of a header's JSON."""
    if _is_crowded(text.encode(errors="replace") if isinstance(text, str) else text):
        raise CheckpointError(
            "it is corrupt: its header has too many values, or is nested too deeply"
        )
    return json.loads(text)


def _sign(file: BinaryIO) -> None:
    """Fill in the checksum: the SHA-256 of the whole file with zeros in its place."""
    length = int.from_bytes(file.read(8), "little")
    if length > MAX_HEADER_BYTES:
        raise CheckpointError(
            f"the structure needs a header of {length:,} bytes, and the limit is "
            f"{MAX_HEADER_BYTES:,}. Store long lists as arrays"
        )
    if _is_crowded(header := file.read(length)):
        raise CheckpointError(
            "the structure has too many values for a header. Store long lists as arrays"
        )
    at = 8 + header.index(_CHECKSUM + _BLANK) + len(_CHECKSUM)
    file.seek(0)
    digest = hashlib.sha256()
    while block := file.read(_BLOCK):
        digest.update(block)
    file.seek(at)
    file.write(digest.hexdigest().encode())


def write(path: str | os.PathLike[str], tensors: dict[str, np.ndarray], structure: Any) -> None:
    metadata = {
        "fluxlike_version": str(VERSION),
        "fluxlike_structure": json.dumps(structure, separators=(",", ":"), allow_nan=False),
        "fluxlike_sha256": _BLANK.decode(),
    }
    with files.replacing(path) as draft:
        files.write_tensors(draft, tensors, metadata)
        with draft.open("r+b") as file:
            _sign(file)


def _header(file: BinaryIO, size: int) -> tuple[bytes, dict[str, Any]]:
    """The file's start, up to its tensors, and that header parsed."""
    start = file.read(9)
    length = int.from_bytes(start[:8], "little")
    if len(start) < 9:
        raise CheckpointError(f"it is truncated: it has only {size} bytes")
    if start[8:] != b"{":
        kinds = [kind for magic, kind in _OTHER_KINDS.items() if start.startswith(magic)]
        raise CheckpointError(
            f"it is not a fluxlike checkpoint, but {kinds[0]}"
            if kinds
            else "it is not a fluxlike checkpoint, or is corrupt: it has no safetensors header"
        )
    if length > MAX_HEADER_BYTES:
        raise CheckpointError(
            f"it is corrupt: its header has {length:,} bytes; the limit is {MAX_HEADER_BYTES:,}"
        )
    if 8 + length > size:
        raise CheckpointError(
            f"it is truncated or corrupt: it ends after {size:,} bytes, in its header"
        )
    file.seek(0)
    raw = file.read(8 + length)
    try:
        return raw, parsed(raw[8:])
    except CheckpointError:
        raise
    except (ValueError, RecursionError):
        raise CheckpointError(
            "it is corrupt: its header is not valid JSON, or is nested too deeply"
        ) from None


def _check_version(raw: bytes, metadata: Any) -> None:
    if b"fluxlike_" not in raw:
        raise CheckpointError(
            "it is safetensors, but not a fluxlike checkpoint. For PyTorch weights, use load_torch"
        )
    version = metadata.get("fluxlike_version") if isinstance(metadata, dict) else None
    if (
        not isinstance(version, str)
        or not version.isdecimal()
        or len(version) > 6
        or not int(version)
    ):
        raise CheckpointError("it is corrupt: it has no valid format version")
    if int(version) > VERSION:
        raise CheckpointError(
            f"it has the newer format {version}, and this fluxlike reads up to {VERSION}. Upgrade "
            "fluxlike; if no newer one wrote the file, it is corrupt"
        )


def read(path: str | os.PathLike[str]) -> tuple[dict[str, dict[str, Any]], str, int]:
    """A verified file's tensors (each a `dtype`, `shape` and `data`), structure and format."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        raw, header = _header(file, size)
        metadata = header.pop("__metadata__", None)
        _check_version(raw, metadata)
        with contextlib.suppress(LookupError, TypeError):  # the checksum reports a damaged header
            expected = len(raw) + max(
                (entry["data_offsets"][1] for entry in header.values()), default=0
            )
            if size > expected:
                raise CheckpointError(
                    f"it is corrupt: it has {size:,} bytes, but its header lists {expected:,}"
                )
            if size < expected:
                raise CheckpointError(
                    f"it is truncated or corrupt: it has {size:,} of {expected:,} bytes"
                )
        file.seek(0)
        content = file.read()
    at = raw.find(_CHECKSUM) + len(_CHECKSUM)
    digest = hashlib.sha256(content[:at] + _BLANK)
    digest.update(memoryview(content)[at + len(_BLANK) :])
    if digest.hexdigest().encode() != content[at : at + len(_BLANK)]:
        raise CheckpointError("it is corrupt: its checksum does not match. Use another copy")
    try:
        tensors, version = dict(safetensors.deserialize(content)), metadata["fluxlike_version"]
        return tensors, metadata["fluxlike_structure"], int(version)
    except (safetensors.SafetensorError, KeyError) as error:
        raise CheckpointError(f"it is corrupt: {error}") from None
