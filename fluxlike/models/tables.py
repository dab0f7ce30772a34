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


class Place(NamedTuple):
    """Our arrays that one tensor of a file holds, side by side along their last axis."""

    paths: list[str]
    shapes: list[tuple[int, ...]]
    axes: tuple[int, ...]  # for each axis of our arrays, the tensor's

    @property
    def joined_shape(self) -> tuple[int, ...]:
        """The shape of our arrays together."""
        first = self.shapes[0]
        return (*first[:-1], sum(shape[-1] for shape in self.shapes)) if first else ()

    @property
    def tensor_shape(self) -> tuple[int, ...]:
        return tuple(self.joined_shape[axis] for axis in np.argsort(self.axes))

    @property
    def layers(self) -> list[str]:
        """The paths of the layers that hold the arrays."""
        return [path.rpartition(".")[0] for path in self.paths]

    def tensor(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """The file's tensor, from our arrays."""
        joined = np.concatenate(arrays, -1) if arrays[1:] else arrays[0]
        return joined.transpose(np.argsort(self.axes))

    def split(self, joined: np.ndarray) -> list[np.ndarray]:
        """Each array's share of the last axis."""
        return np.split(joined, len(self.paths), -1) if self.paths[1:] else [joined]

    def read(self, tensor: Tensor, dtype: Any) -> list[jax.Array]:
        """Our arrays, from the file's tensor, which is read a few rows at a time."""
        joined = _aligned(self.joined_shape, dtype)
        for rows, piece in tensor.pieces():
            try:
                with np.errstate(over="raise"):
                    wide = piece.astype(np.promote_types(piece.dtype, np.float32), copy=False)
                    joined.transpose(np.argsort(self.axes))[rows] = wide
            except FloatingPointError:
                raise CheckpointError(
                    f"{tensor.key} has values too large for {joined.dtype}; use bfloat16"
                ) from None
        parts = map(np.ascontiguousarray, self.split(joined))
        return jax.block_until_ready([jax.device_put(part) for part in parts])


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

    def places(self, arrays: Sequence[Any], form: Form) -> dict[str, Place]:
        """For each key, without the prefix, what it holds."""
        places: dict[str, Place] = {}
        for array, use in zip(arrays, form.first_uses, strict=True):
            axes = tuple(range(array.ndim))
            key = self._key(use.path)
            if isinstance(use.owner, Dense) and (self.transposed or self.is_head(key)):
                axes = axes[::-1]
            elif isinstance(use.owner, CrossCor) and len(axes) > 1:
                axes = (*axes[2:], 1, 0)
            place = places.setdefault(key, Place([], [], axes))
            place.paths.append(use.path)
            place.shapes.append(array.shape)
        return places


def _renamed(path: str, names: Mapping[str, str]) -> str:
    name = next(name for name in names if f"{path}.".startswith(f"{name}."))
    return names[name] + path.removeprefix(name)
