"""Kernels on arrays that lie on a mesh of devices."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from fluxlike.core.tree import is_array


def is_split(x: Any) -> bool:
    """Whether an array's type says that it is split."""
    return isinstance(x, jax.Array) and any(jax.typeof(x).sharding.spec)


def _is_explicit(x: Any) -> bool:
    """Whether an array is on a mesh whose layouts JAX checks, and asks to be told."""
    return isinstance(x, jax.Array) and bool(jax.typeof(x).sharding.mesh.explicit_axes)


def whole(x: Any) -> Any:
    """An array that its type says is split, whole on each device of its mesh."""
    if not is_split(x):
        return x
    return jax.sharding.reshard(x, NamedSharding(jax.typeof(x).sharding.mesh, PartitionSpec()))


def unsplit(x: jax.Array, count: int) -> jax.Array:
    """Keep XLA from splitting the first `count` axes of an array that is on a mesh's Auto axes."""
    mesh = jax.typeof(x).sharding.mesh
    if not mesh.auto_axes or mesh.size == 1:
        return x
    spec = PartitionSpec(*[None] * count, *[PartitionSpec.UNCONSTRAINED] * (x.ndim - count))
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))


def on_any_mesh(rows: int | None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Leave a kernel's inner layout to XLA, since JAX asks to be told that of many operations.

    An output is whole, except that its first axis is split as that of the argument at `rows`, if
    there is one and it is as long.
    """

    def decorate(kernel: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(kernel)
        def run(*args: Any, **options: Any) -> Any:
            treedef: Any
            leaves, treedef = jax.tree.flatten((args, options), _is_setting)
            if (explicit := next(filter(_is_explicit, leaves), None)) is None:
                return kernel(*args, **options)

            def on_arrays(arrays: dict) -> Any:
                given, named = treedef.unflatten(arrays.get(i, x) for i, x in enumerate(leaves))
                return kernel(*given, **named)

            mesh = jax.typeof(explicit).sharding.mesh
            arrays = {index: x for index, x in enumerate(leaves) if is_array(x)}
            lead: Any = None if rows is None else next(iter(jax.tree.leaves(args[rows])), None)

            def layout(output: Any) -> NamedSharding:
                follows = is_split(lead) and output.shape[:1] == lead.shape[:1]
                first = tuple(jax.typeof(lead).sharding.spec)[:1] if follows else ()
                return NamedSharding(mesh, PartitionSpec(*first))

            all_whole = NamedSharding(mesh, PartitionSpec())
            outputs = jax.sharding.auto_axes(on_arrays, out_sharding=all_whole)
            if not is_split(lead):
                return outputs(arrays)
            layouts = jax.tree.map(layout, jax.eval_shape(outputs, arrays))
            return jax.sharding.auto_axes(on_arrays, out_sharding=layouts)(arrays)

        return run

    return decorate


def _is_setting(x: Any) -> bool:
    """Whether `x` is a named tuple, such as a geometry, which stays in one piece."""
    return hasattr(x, "_fields")


def on_each_device(kernel: Callable[..., jax.Array], *args: Any) -> jax.Array:
    """Run a kernel that XLA cannot split, on each device's own rows of a batch.

    Each array's first axis is the batch, or of size 1. The rows are shared out over the mesh's axis
    "data" or "devices" if that divides them. If not, each device computes them all.
    """
    arrays = jax.tree.leaves(args)
    meshes = (jax.typeof(x).sharding.mesh for x in arrays)
    if (mesh := next((m for m in meshes if m.size > 1 and m.auto_axes), None)) is None:
        return kernel(*args)
    batch = len(arrays[0])
    names = [name for name in ("data", "devices") if name in mesh.auto_axes]
    split = PartitionSpec(*[name for name in names if batch % mesh.shape[name] == 0][:1])
    return jax.shard_map(
        kernel,
        mesh=mesh,
        in_specs=jax.tree.map(lambda x: split if len(x) == batch else PartitionSpec(), args),
        out_specs=split,
        axis_names=set(mesh.auto_axes),
        check_vma=False,  # cuDNN's operations do not say which axes their results vary over
    )(*args)
