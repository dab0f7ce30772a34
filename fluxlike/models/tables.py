"""Key tables: where Transformers' files keep each array of a model, for reading and writing."""

import dataclasses
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fluxlike.core.errors import CheckpointError
from fluxlike.core.paths import Form
from fluxlike.interop.tensor_files import Tensor
from fluxlike.layers import CrossCor, Dense

_ALIGNMENT = 64  # of memory that JAX's CPU device takes over without a copy


class Entry(NamedTuple):
    """The arrays that one tensor holds, side by side along their last axis."""

    indices: list[int]
    axes: tuple[int, ...]  # the tensor's axis for each of the arrays'

    def joined(self, arrays: Sequence[Any]) -> tuple[int, ...]:
        shapes = [arrays[index].shape for index in self.indices]
        return *shapes[0][:-1], sum(shape[-1] for shape in shapes)

    def shape(self, arrays: Sequence[Any]) -> tuple[int, ...]:
        """Of the tensor."""
        return tuple(self.joined(arrays)[axis] for axis in np.argsort(self.axes))

    def read(self, tensor: Tensor, shapes: Sequence[Any], dtype: Any) -> list[jax.Array]:
        whole = _aligned(self.joined(shapes), dtype)
        for rows, piece in tensor.pieces():
            try:
                with np.errstate(over="raise"):
                    wide = piece.astype(np.promote_types(piece.dtype, np.float32), copy=False)
                    whole.transpose(np.argsort(self.axes))[rows] = wide
            except FloatingPointError:
                raise CheckpointError(
                    f"{tensor.key} has values too large for {whole.dtype}; use bfloat16"
                ) from None
        parts = np.split(whole, len(self.indices), -1)
        return jax.block_until_ready([jax.device_put(np.ascontiguousarray(x)) for x in parts])

    def tensor(self, arrays: Sequence[np.ndarray], dtype: Any) -> np.ndarray:
        whole = np.concatenate([arrays[index] for index in self.indices], -1)
        return np.asarray(whole.transpose(np.argsort(self.axes)), dtype, order="C")


def _aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


@dataclasses.dataclass(frozen=True)
class Table:
    """A map from our paths, without the `layers` that containers add, to Transformers' keys.

    A name stands for all that is beneath it. Several that have one key share its tensor.
    """

    prefix: str  # of the body's keys, in a file that has a head
    body: Mapping[str, str]
    blocks: str  # the key of the numbered blocks
    block: Mapping[str, str]
    head: Mapping[str, str]
    ignored: str  # a pattern for the keys that hold nothing for this model
    # For a pattern in a key that some files have, the usual text.
    spellings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    transposed: bool = True  # whether the body's matrices are (out, in), as a head's are

    def spelled(self, key: str) -> str | None:
        """A file's key as this table has it, or None if it holds nothing for this model."""
        key = key.removeprefix(f"{self.prefix}.")
        for pattern, new in self.spellings.items():
            key = re.sub(pattern, new, key)
        return None if re.search(self.ignored, key) else key

    def by_key(self, tensors: Iterable[Tensor]) -> dict[str, Tensor]:
        """A file's tensors under this table's spelling of their keys."""
        found: dict[str, Tensor] = {}
        for tensor in tensors:
            key = self.spelled(tensor.key)
            if key and (other := found.setdefault(key, tensor)) is not tensor:
                raise CheckpointError(
                    f"{other.key} in {other.path} and {tensor.key} in {tensor.path} are the same "
                    "weights, so one of them is spare"
                )
        return found

    def is_head(self, key: str) -> bool:
        return key.startswith(tuple(f"{name}." for name in self.head.values()))

    def in_full(self, key: str, has_head: bool) -> str:
        """A key as the file of a model with a head, or with none, has it."""
        return f"{self.prefix}.{key}" if has_head and not self.is_head(key) else key

    def _key(self, path: str) -> str:
        path = path.replace("layers.", "")
        if found := re.fullmatch(r"blocks\.(\d+)\.(.*)", path):
            return f"{self.blocks}.{found[1]}.{_renamed(found[2], self.block)}"
        return _renamed(path, {**self.body, **self.head})

    def entries(self, arrays: Sequence[Any], form: Form) -> dict[str, Entry]:
        """For each key, without the prefix, what it holds."""
        entries: dict[str, Entry] = {}
        for index, use in enumerate(form.first_uses):
            axes = tuple(range(arrays[index].ndim))
            key = self._key(use.path)
            if isinstance(use.owner, Dense) and (self.transposed or self.is_head(key)):
                axes = axes[::-1]
            elif isinstance(use.owner, CrossCor) and len(axes) > 1:
                axes = (*axes[2:], 1, 0)
            entries.setdefault(key, Entry([], axes)).indices.append(index)
        return entries


def _renamed(path: str, names: Mapping[str, str]) -> str:
    name = next(name for name in names if f"{path}.".startswith(f"{name}."))
    return names[name] + path.removeprefix(name)
