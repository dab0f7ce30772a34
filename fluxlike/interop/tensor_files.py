"""Reading the safetensors files that other libraries write, a piece at a time."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from fluxlike.core.errors import CheckpointError

_VALUES_A_READ = 1 << 20


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        start = file.read(9)
    if start[8:] != b"{" and start.startswith((b"PK", b"\x80")):
        raise CheckpointError(
            f"{path} is a pickle, which only PyTorch reads; "
            "pass torch.load(path, weights_only=True) to load_torch instead of the path"
        )
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise CheckpointError(
            f"{path} is truncated, or is not a safetensors file ({error}); fetch it again"
        ) from None


class Tensor(NamedTuple):
    """A tensor that is still in its file."""

    path: Path
    key: str
    shape: tuple[int, ...]
    kind: str  # safetensors' name for its type

    def _quantised(self) -> CheckpointError:
        return CheckpointError(
            f"{self.path} holds {self.key} as {self.kind}. Such weights come with scales of "
            "their own; convert the model to bfloat16 or float32 in PyTorch first"
        )

    def read(self) -> np.ndarray:
        """All of it, in any type that NumPy has."""
        if self.kind.startswith(("F8_", "F6_", "F4")):
            raise self._quantised()
        with _opened(self.path) as file:
            return file.get_tensor(self.key)

    def pieces(self) -> Iterator[tuple[slice, np.ndarray]]:
        """A weight's rows, a few at a time. An open file would keep all that was read in memory."""
        if self.kind not in ("F16", "BF16", "F32", "F64"):
            raise self._quantised()
        step = max(_VALUES_A_READ // math.prod(self.shape[1:]), 1)
        for start in range(0, self.shape[0], step):
            rows = slice(start, min(start + step, self.shape[0]))
            with _opened(self.path) as file:
                piece = file.get_slice(self.key)[rows]
            yield rows, piece

    def equals(self, other: "Tensor") -> bool:
        pairs = zip(self.pieces(), other.pieces(), strict=True)
        return self.shape == other.shape and all((a == b).all() for (_, a), (_, b) in pairs)


def tensors_in(path: Path) -> list[Tensor]:
    """What a file's header lists."""
    with _opened(path) as file:
        entries = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        return [Tensor(path, k, tuple(x.get_shape()), x.get_dtype()) for k, x in entries.items()]
