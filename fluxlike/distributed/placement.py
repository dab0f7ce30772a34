"""Where a trainer's arrays live: on one device, or across a mesh of them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import (
    AxisType,
    Mesh,
    NamedSharding,
    PartitionSpec,
    Sharding,
    make_single_device_sharding,
)

from fluxlike.core.arrays import is_key
from fluxlike.core.errors import DeviceError, InputTypeError
from fluxlike.core.pass_state import under_transform
from fluxlike.core.tree import is_layer
from fluxlike.device import Mover, cpu, get_device


@dataclasses.dataclass(frozen=True)
class Placement:
    """A run's devices. Batches are split over them, and with `shard_params` so is the state."""

    devices: tuple[jax.Device, ...]
    shard_params: bool = False
    chosen: bool = False  # the user named the devices, so data goes there from wherever it is
    mesh: Mesh | None = None  # the user's own, on which arrays keep the layout that they have

    @classmethod
    def around(cls, arrays: Sequence[Any]) -> "Placement":
        """Where JAX itself would compute with these arrays."""
        held = [array for array in arrays if isinstance(array, jax.Array)]
        bound = [array for array in held if array.committed]
        meshes = [x.sharding.mesh for x in bound if isinstance(x.sharding, NamedSharding)]
        mesh: Any = next(iter(meshes), None if bound else jax.sharding.get_mesh())
        if mesh is not None and not mesh.empty and (mesh.size > 1 or mesh.explicit_axes):
            ours = mesh.axis_names == ("devices",) and not mesh.explicit_axes
            return cls(tuple(mesh.devices.flat), True, True, None if ours else mesh)
        return cls((get_device(bound or held[:1] or jax.numpy.zeros(())),))

    @classmethod
    def on(cls, devices: Any, shard_params: bool) -> "Placement":
        listed = (
            [d.device if isinstance(d, Mover) else d for d in devices]
            if isinstance(devices, Sequence)
            else []
        )
        if not listed or not all(isinstance(d, jax.Device) for d in listed):
            raise InputTypeError(
                f"devices must be a list of jax.Device, such as jax.devices(); got {devices!r:.60}"
            )
        if len(set(listed)) < len(listed) or len({device.platform for device in listed}) > 1:
            raise DeviceError(f"devices must be distinct and of one platform, got {listed}")
        owners = {device.process_index for device in listed}
        if owners != {jax.process_index()} and len(owners) < jax.process_count():
            raise DeviceError(
                "devices must be this process's own, or include some of every process"
            )
        return cls(tuple(listed), shard_params, True)

    @functools.cached_property
    def local(self) -> jax.Device:
        return next(d for d in self.devices if d.process_index == jax.process_index())

    @functools.cached_property
    def spans_processes(self) -> bool:
        return len({device.process_index for device in self.devices}) > 1

    @property
    def leads(self) -> bool:
        """Whether this is the process that draws the bar and writes files."""
        return not self.spans_processes or jax.process_index() == 0

    @functools.cached_property
    def _mesh(self) -> Mesh:
        """With axes of the Auto type, on which XLA's partitioner adds the communication."""
        if self.mesh is None:
            return Mesh(np.array(self.devices), ("devices",))
        return Mesh(
            self.mesh.devices, self.mesh.axis_names, (AxisType.Auto,) * self.mesh.devices.ndim
        )

    def _split(self, axis: int | None, over: str = "devices") -> Sharding:
        if len(self.devices) == 1:
            return make_single_device_sharding(self.local)
        return NamedSharding(
            self._mesh, PartitionSpec(*([] if axis is None else [*[None] * axis, over]))
        )

    @functools.cached_property
    def replicated(self) -> Sharding:
        return self._split(None)

    def for_state(self, shape: tuple[int, ...], like: Any = None) -> Sharding:
        """The layout of an array, or of state that belongs to the array `like`.

        On the user's mesh it is that array's. Otherwise the longest axis that divides evenly is
        split, if arrays are split at all.
        """
        if self.mesh is not None:
            own = getattr(like, "sharding", None)
            extra = len(shape) - np.ndim(like)  # a history of the array has more axes
            if (
                not isinstance(own, NamedSharding)
                or extra < 0
                or shape[extra:] != like.shape
                or len(self.devices) == 1
            ):
                return self.replicated
            return NamedSharding(self._mesh, PartitionSpec(*[None] * extra, *own.spec))
        even = [axis for axis, size in enumerate(shape) if size and size % len(self.devices) == 0]
        return self._split(max(even, key=shape.__getitem__) if self.shard_params and even else None)

    def for_batch(self, shape: tuple[int, ...]) -> Sharding:
        """A batch that does not divide goes whole to every device: padding would change results."""
        over = "devices" if self.mesh is None else "data"
        divides = shape and over in self._mesh.shape and shape[0] % self._mesh.shape[over] == 0
        return self._split(0 if divides else None, over)

    def inward(self, arrays: Any) -> Any:
        """Arrays from the user's mesh, on the copy of it that our programs use."""
        if self.mesh is None:
            return arrays
        return jax.tree.map(lambda x: self.put(x, self.for_state(x.shape, x)), arrays)

    def outward(self, arrays: Any) -> Any:
        """Undo `inward`."""
        if self.mesh is None or self.mesh == self._mesh:
            return arrays
        mesh = self.mesh
        return jax.tree.map(
            lambda x: jax.device_put(
                x, NamedSharding(mesh, getattr(x.sharding, "spec", PartitionSpec()))
            ),
            arrays,
        )

    def share(self, size: int) -> np.ndarray | None:
        """The rows of a batch that this process needs, if that is not all of them."""
        if not self.spans_processes or self.for_batch((size,)) == self.replicated:
            return None
        rows = self.for_batch((size,)).addressable_devices_indices_map((size,)).values()
        return np.unique(np.concatenate([np.arange(size)[index] for index in rows]))

    def put(self, array: Any, sharding: Sharding) -> jax.Array:
        """An array of which every process holds the whole."""
        if not self.spans_processes or getattr(array, "sharding", None) == sharding:
            return jax.device_put(array, sharding)
        if isinstance(array, jax.Array) and not array.is_fully_addressable:
            return jax.device_put(array, sharding)
        if is_key(array):
            return jax.random.wrap_key_data(
                self.put(jax.random.key_data(array), self.replicated),
                impl=jax.random.key_impl(array),
            )
        whole = np.asarray(jax.device_get(array))
        return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)

    def put_batch(self, batch: Any, size: int | None = None) -> Any:
        """A batch on the devices. With `size`, it is this process's share of that many rows."""

        def one(x: Any) -> jax.Array:
            if is_layer(x):
                return jax.tree.map(lambda a: self.put(a, self.for_state(a.shape, a)), x)
            if size is None:
                return self.put(
                    x if hasattr(x, "dtype") else np.asarray(x), self.for_batch(np.shape(x))
                )
            shape = (size, *x.shape[1:])
            return jax.make_array_from_process_local_data(
                self.for_batch(shape), jax.device_get(x), shape
            )

        return jax.tree.map(one, batch, is_leaf=is_layer)

    def agree(self, tree: Any) -> Any:
        """The first process's arrays, so that a job that was not seeded still trains one model."""
        if not self.spans_processes:
            return tree
        first = multihost_utils.broadcast_one_to_all

        def one(x: Any) -> Any:
            shared = is_key(x) or not getattr(x, "is_fully_addressable", True)
            return x if shared else np.asarray(first(jax.device_get(x)), x.dtype)

        return jax.tree.map(one, tree)

    def readable(self, tree: Any) -> Any:
        """Arrays for code that is not compiled. They stay split, if this process sees all parts."""
        return tree if self.mesh is not None and not self.spans_processes else self.gather(tree)

    def gather(self, tree: Any) -> Any:
        """Whole arrays on this process's first device. Every process must call it."""
        if len(self.devices) == 1:
            return tree

        def one(array: jax.Array) -> jax.Array:
            if not array.is_fully_addressable:
                whole = (
                    array
                    if array.is_fully_replicated
                    else jax.jit(_same, out_shardings=self.replicated)(array)
                )
                array = whole.addressable_data(0)
            return jax.device_put(array, self.local)

        return jax.tree.map(one, tree)

    def to_host(self, tree: Any) -> Any:
        """Arrays that this process can read, without room for all of them on one device."""
        if not self.spans_processes:
            return tree
        return jax.tree.map(lambda x: cpu(self.gather(x)) if isinstance(x, jax.Array) else x, tree)

    def anyone(self, flag: bool) -> bool:
        """Wait for all processes, and say whether the flag is true in any."""
        if not self.spans_processes:
            return flag
        return bool(multihost_utils.process_allgather(np.array(flag)).any())

    def lead(self, action: Callable[[], Any]) -> bool:
        """Do something in the first process, while the others wait and share its outcome."""
        try:
            result = self.leads and bool(action())
        except BaseException:
            self.anyone(True)
            raise
        if self.anyone(False):
            raise OSError("the first process could not write the file; its own error says why")
        return self.anyone(result)

    def __str__(self) -> str:
        kind = self.local.device_kind
        return kind if len(self.devices) == 1 else f"{len(self.devices)} x {kind}"


def _same(x: jax.Array) -> jax.Array:
    return x


@contextlib.contextmanager
def without_mesh() -> Iterator[None]:
    """Leave a mesh that `jax.set_mesh` has set: our programs name their own."""
    plain = jax.sharding.get_abstract_mesh().empty or under_transform()
    with contextlib.nullcontext() if plain else jax.set_mesh(None):
        yield
