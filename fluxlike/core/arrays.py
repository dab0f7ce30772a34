"""Small questions about arrays: their types, and where they are."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.core.errors import DeviceError, IntegerOverflow


def is_inexact(array: Any) -> bool:
    """Whether an array holds floating-point or complex numbers."""
    return jnp.issubdtype(array.dtype, jnp.inexact)


def is_half(array: Any) -> bool:
    """Whether an array holds floating-point numbers that are narrower than float32."""
    return is_inexact(array) and array.dtype.itemsize < 4


def is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def is_traced(*arrays: Any) -> bool:
    return any(isinstance(array, jax.core.Tracer) for array in arrays)


def total_bytes(tree: Any) -> int:
    """The memory that the arrays in a pytree take. They may be stand-ins."""
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def narrow(array: np.ndarray, name: str = "an array") -> np.ndarray:
    """Apply JAX's 64-to-32-bit rule on the host, refusing integers that would wrap."""
    native = np.float64 if array.dtype == np.longdouble else array.dtype.newbyteorder("=")
    dtype = jax.dtypes.canonicalize_dtype(native)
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


def at_least_f32(array: jax.Array) -> jax.Array:
    """Half-precision and integer values widened for sums."""
    wide = is_inexact(array) and array.dtype.itemsize >= 4
    return array if wide else array.astype(jnp.float32)


def committed_devices(tree: Any) -> set[jax.Device]:
    """The devices that the concrete arrays in a pytree are bound to."""
    leaves = [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array) and not is_traced(x)]
    return {device for leaf in leaves if leaf.committed for device in leaf.devices()}


def moving_code(device: jax.Device) -> str:
    """The code that puts `x` on a device. Only CPUs and GPUs have movers."""
    index = jax.local_devices(backend=device.platform).index(device)
    if device.platform not in ("cpu", "gpu", "cuda", "rocm"):
        return f"jax.device_put(x, jax.local_devices(backend={device.platform!r})[{index}])"
    kind = "cpu" if device.platform == "cpu" else "gpu"
    return f"x | fl.{kind}_device({index})" if index else f"x | fl.{kind}"


def different_devices(**trees: Any) -> DeviceError | None:
    """The error to raise if two named trees are bound to different devices."""
    (first, here), (second, there) = ((k, committed_devices(x)) for k, x in trees.items())
    if len(here | there) < 2:
        return None
    target = min(
        here or there, key=lambda device: (device.process_index != jax.process_index(), device.id)
    )
    places = [" and ".join(sorted(map(str, side))) or "the host" for side in (here, there)]
    return DeviceError(
        f"the {first} is on {places[0]} but the {second} is on {places[1]}. "
        f"Put both on one device, for example with `{moving_code(target)}`"
    )


def device_clash(error: Exception, **trees: Any) -> DeviceError | None:
    """A better error, if JAX raised this one because two named trees are on different devices."""
    return different_devices(**trees) if "incompatible devices" in str(error) else None


def is_fixed(*sizes: Any) -> bool:
    """Whether all the sizes are numbers. While a model is exported, its free sizes are symbols."""
    return not any(map(jax.export.is_symbolic_dim, sizes))
