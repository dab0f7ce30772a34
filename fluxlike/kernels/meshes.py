"""Kernels on arrays that are split over a mesh's Explicit axes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from fluxlike.core.tree import is_array


def is_split(x: Any) -> bool:
    """Whether an array's type says that it is split."""
    return isinstance(x, jax.Array) and any(jax.typeof(x).sharding.spec)


def on_any_mesh(rows: int | None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Leave a kernel's inner layout to XLA, since JAX asks to be told that of many operations.

    The output's first axis is split as that of the argument at `rows`, or with None not at all.
    """

    def decorate(kernel: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(kernel)
        def run(*args: Any, **options: Any) -> Any:
            treedef: Any
            leaves, treedef = jax.tree.flatten(args, lambda x: hasattr(x, "_fields"))
            if (split := next(filter(is_split, leaves), None)) is None:
                return kernel(*args, **options)

            def on_arrays(arrays: dict) -> Any:
                given = treedef.unflatten(arrays.get(i, x) for i, x in enumerate(leaves))
                return kernel(*given, **options)

            first = () if rows is None else tuple(jax.typeof(args[rows]).sharding.spec)[:1]
            layout = NamedSharding(jax.typeof(split).sharding.mesh, PartitionSpec(*first))
            arrays = {index: x for index, x in enumerate(leaves) if is_array(x)}
            return jax.sharding.auto_axes(on_arrays, out_sharding=layout)(arrays)

        return run

    return decorate
