"""Splitting a model's arrays over a mesh of devices."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fluxlike.core.errors import InputError, InputTypeError, ShapeError, public
from fluxlike.core.paths import matches, matching
from fluxlike.distributed.placement import Placement, without_mesh
from fluxlike.runtime.transfer import concrete

T = TypeVar("T")


@public
def shard(model: T, mesh: Mesh, specs: Mapping[str, PartitionSpec]) -> T:
    """Split a model's arrays over several devices, so that none holds all of it.

    `Trainer`, `predict`, `evaluate`, `save` and `restore` keep that layout, for the optimiser's
    state too, and split batches over the mesh's axis `"data"`, if it has one.

    Args:
        model: A layer, or any structure of layers and arrays.
        mesh: A grid of devices with named axes, such as `jax.make_mesh((2, 2), ("data", "model"))`.
        specs: A `jax.P` for each glob, as in `freeze`. It names, for each axis of an array, the
            mesh's axis to split it over, or None to leave it whole. The first glob that matches
            wins. Other arrays are on every device whole.

    Returns:
        A copy of the model on the mesh. Its arrays keep their shapes and values.

    Examples:
        >>> mesh = jax.make_mesh((1, 1), ("data", "model"))
        >>> model = fl.shard(fl.Dense(4, 8), mesh, {"weight": jax.P(None, "model")})
        >>> model.weight.sharding.spec == jax.P(None, "model")
        True
    """
    if not isinstance(mesh, Mesh) or not isinstance(specs, Mapping):
        raise InputTypeError("expected shard(model, mesh, {glob: PartitionSpec}), with a jax Mesh")
    arrays, form = concrete(model, "shard")
    specs = dict(zip(form.counted(specs), specs.values(), strict=True))
    matching(list(specs), [use.path for use in form.uses])
    chosen: dict[int, PartitionSpec] = {}
    for glob, spec in specs.items():
        for use in form.uses:
            if use.value.index not in chosen and matches(glob, use.path):
                _check_spec(use.path, arrays[use.value.index].shape, spec, mesh)
                chosen[use.value.index] = spec
    place = Placement(tuple(mesh.devices.flat))
    with without_mesh():
        return form.build(
            place.put(place.agree(x), NamedSharding(mesh, chosen.get(index, PartitionSpec())))
            for index, x in enumerate(arrays)
        )


def _check_spec(path: str, shape: tuple[int, ...], spec: Any, mesh: Mesh) -> None:
    if not isinstance(spec, PartitionSpec):
        raise InputTypeError(
            f"expected a PartitionSpec for {path}, such as jax.P(None, 'model'); got {spec!r:.60}"
        )
    if len(spec) > len(shape):
        raise ShapeError(f"{path} has shape {shape}, too few axes for {spec}; narrow the glob")
    for size, entry in zip(shape, spec, strict=False):
        names = entry if isinstance(entry, tuple) else [entry] * (entry is not None)
        if unknown := [name for name in names if name not in mesh.shape]:
            raise InputError(f"the mesh has no axis {unknown[0]!r}, only {list(mesh.shape)}")
        if size % (count := math.prod(mesh.shape[name] for name in names)):
            raise ShapeError(
                f"{path} has shape {shape}, and {size} does not divide among the {count} devices "
                f"of {entry!r}. Split another axis, or change that size"
            )
