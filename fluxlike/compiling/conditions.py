"""What a program depends on beside its trace: JAX's settings, and its arrays' types and places."""

from collections.abc import Sequence
from typing import Any

import jax

from fluxlike.core.arrays import is_traced
from fluxlike.runtime import target

_config: Any = jax.config


def settings() -> tuple:
    """Those of JAX's settings that change what a trace computes, or where."""
    return (
        _config.jax_enable_x64,
        _config.jax_default_matmul_precision,
        _config.jax_default_device,
        _config.jax_numpy_dtype_promotion,
        _config.jax_numpy_rank_promotion,
        _config.jax_threefry_partitionable,
        jax.sharding.get_abstract_mesh(),
    )


def is_debugging() -> bool:
    """Whether the user has asked JAX to run operations one at a time."""
    return _config.jax_disable_jit or _config.jax_debug_nans or _config.jax_debug_infs


def sharding_of(x: Any) -> Any:
    """The sharding that an array, or a stand-in for one, is bound to, if any."""
    if isinstance(x, jax.ShapeDtypeStruct):
        return x.sharding
    return x.sharding if not is_traced(x) and getattr(x, "committed", False) else None


def type_of(x: Any, sharding: Any = None) -> Any:
    """A stand-in for an array, with all that a program depends on."""
    if isinstance(x, jax.Ref):
        return x
    found = x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x)
    place = sharding or sharding_of(x)
    return jax.ShapeDtypeStruct(found.shape, found.dtype, weak_type=found.weak_type, sharding=place)


def kind_of(args: Any) -> tuple:
    """A quick key for arguments that one trace and one program serve."""
    leaves, treedef = jax.tree.flatten(args)
    return treedef, settings(), *map(jax.typeof, leaves), *map(sharding_of, leaves)


def devices_of(leaves: Sequence[Any]) -> list[jax.Device]:
    """Where JAX computes with some arrays."""
    if (place := next(filter(None, map(sharding_of, leaves)), None)) is not None:
        return list(place.mesh.devices.flat if hasattr(place, "mesh") else place.device_set)
    if not jax.sharding.get_abstract_mesh().empty:
        return list(jax.sharding.get_mesh().devices.flat)
    return [target.default_device()]
