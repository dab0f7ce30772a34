"""Turning what users pass into arrays, without changing a value in silence."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.core.errors import DeviceError, claim, warn
from fluxlike.core.tree import map_items, split


def is_inexact(array: Any) -> bool:
    """Whether an array holds floating-point or complex numbers."""
    return jnp.issubdtype(array.dtype, jnp.inexact)


def is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def is_traced(*arrays: Any) -> bool:
    return any(isinstance(array, jax.core.Tracer) for array in arrays)


def narrow(array: np.ndarray, name: str = "an array") -> np.ndarray:
    """Apply JAX's 64-to-32-bit rule on the host, refusing integers that would wrap."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    if dtype == array.dtype:
        return array
    if dtype.kind in "iu" and array.size:
        for value in (int(array.min()), int(array.max())):
            if not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
                raise IntegerOverflow(
                    f"{name} holds {value}, which would overflow JAX's {dtype}. Renumber the "
                    "values, or turn on 64-bit mode: jax.config.update('jax_enable_x64', True)"
                )
    return array.astype(dtype)


class IntegerOverflow(OverflowError, ValueError):
    """A 64-bit integer does not fit the 32 bits that JAX would keep."""


def host_or_jax(value: Any, name: str = "the input") -> Any:
    """A JAX array as it is, and anything else as a NumPy array of a type that JAX keeps."""
    if isinstance(value, jax.Array):
        return value
    if hasattr(value, "__jax_array__"):
        return value.__jax_array__()
    if isinstance(value, tuple) and any(
        isinstance(x, tuple) or getattr(x, "ndim", 0) for x in value
    ):
        raise TypeError(
            f"{name} must be one array, got a tuple of {len(value)}. Pick one item, with "
            "`lambda out: out[0]` in a Chain, or stack them"
        )
    if isinstance(value, list | tuple) and any(
        isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)
    ):
        return jnp.asarray(value)
    array = np.asarray(value)
    if array.dtype.kind in "OUSTMm":
        raise TypeError(f"{name} must be an array of numbers, got {value!r:.60}")
    return narrow(array, name)


def as_array(value: Any, name: str = "the input") -> jax.Array:
    return jnp.asarray(host_or_jax(value, name))


def as_float(value: Any, dtype: Any = None) -> jax.Array:
    """A layer's input in `dtype`, or with no `dtype` in its own floating-point type."""
    array = host_or_jax(value)
    if array.dtype == np.uint8 and dtype is not None:
        warn(
            "a uint8 array reached a floating-point layer, which reads it as 0 to 255. "
            "Images usually need scaling first: x / 255"
        )
    if dtype is None:
        dtype = array.dtype if is_inexact(array) else jnp.float32
    elif array.dtype.kind == "c":
        dtype = jnp.promote_types(dtype, jnp.complex64)
    return jnp.asarray(array).astype(dtype)


def at_least_f32(array: jax.Array) -> jax.Array:
    """Half-precision and integer values widened for sums."""
    wide = is_inexact(array) and array.dtype.itemsize >= 4
    return array if wide else array.astype(jnp.float32)


def committed_devices(tree: Any) -> set[jax.Device]:
    """The devices that the concrete arrays in a pytree are bound to."""
    leaves = [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array) and not is_traced(x)]
    return {device for leaf in leaves if leaf.committed for device in leaf.devices()}


def mover_name(device: jax.Device) -> str:
    """The code for the mover to a device."""
    kind = "cpu" if device.platform == "cpu" else "gpu"
    index = jax.local_devices(backend=device.platform).index(device)
    return f"fl.{kind}_device({index})" if index else f"fl.{kind}"


def different_devices(**trees: Any) -> DeviceError | None:
    """The error to raise if two named trees are bound to different devices."""
    (first, here), (second, there) = ((k, committed_devices(x)) for k, x in trees.items())
    if len(here | there) < 2:
        return None
    target = min(
        here or there, key=lambda device: (device.process_index != jax.process_index(), device.id)
    )
    places = [" and ".join(sorted(map(str, side))) or "the host" for side in (here, there)]
    clash = DeviceError(
        f"the {first} is on {places[0]} but the {second} is on {places[1]}. "
        f"Put both on one device with its mover, for example `x | {mover_name(target)}`"
    )
    return claim(clash)


def device_clash(error: Exception, **trees: Any) -> DeviceError | None:
    """A better error, if JAX raised this one because two named trees are on different devices."""
    return different_devices(**trees) if "incompatible devices" in str(error) else None


def lists_to_arrays(tree: Any, *, floats: bool = False) -> Any:
    """Outside layers, turn lists of plain numbers, and with `floats` lone ones too, into arrays."""
    with contextlib.suppress(RecursionError):
        return _listed(tree, floats, {})
    split(tree)  # names the cycle
    raise ValueError("the structure is nested too deeply")


def _all_numbers(node: Any) -> bool:
    if isinstance(node, list):
        return bool(node) and all(map(_all_numbers, node))
    return isinstance(node, int | float | complex | np.number | np.bool_)


def _listed(node: Any, floats: bool, made: dict[int, np.ndarray]) -> Any:
    if floats and isinstance(node, float | complex | np.inexact):
        return np.asarray(node)
    if isinstance(node, list) and _all_numbers(node):
        with contextlib.suppress(ValueError):  # a ragged list is a list of arrays
            made.setdefault(id(node), np.asarray(node))
        if id(node) in made:
            if made[id(node)].dtype == object:
                raise IntegerOverflow(f"{node!r:.60} holds an integer that overflows 64 bits")
            return made[id(node)]
    return node if callable(node) else map_items(lambda _, item: _listed(item, floats, made), node)
