"""Arrays of any type as tensors that safetensors can hold, and back."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.core.arrays import is_key
from fluxlike.core.errors import CheckpointError, InputTypeError
from fluxlike.runtime import transfer

_NATIVE = """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64
    complex64""".split()
# Any other type is stored as its bytes, on one more axis.
_AS_BYTES = """complex128 int2 uint2 int4 uint4 float4_e2m1fn float8_e3m4 float8_e4m3 float8_e4m3fn
    float8_e4m3fnuz float8_e4m3b11fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu""".split()
_KEYS = {"key<fry>": "threefry2x32", "key<rbg>": "rbg", "key<urbg>": "unsafe_rbg"}
_KEYS |= {"key<fry4>": "threefry4x32", "key<phx2>": "philox2x32", "key<phx4>": "philox4x32"}


def type_name(array: Any) -> str:
    return str(array.dtype) if is_key(array) else array.dtype.name


def to_tensors(
    arrays: Sequence[Any], paths: Sequence[str]
) -> tuple[dict[str, np.ndarray], list[dict]]:
    """Tensors by name, and a table that says what each array was."""
    tensors: dict[str, np.ndarray] = {}
    table = []
    for path, array, host in zip(paths, arrays, transfer.fetch(arrays), strict=True):
        name, kind = path or "value", type_name(array)
        if kind not in (*_NATIVE, *_AS_BYTES, *_KEYS):
            raise InputTypeError(f"cannot save {name}: a checkpoint cannot hold {kind}")
        if np.ma.is_masked(array):
            raise InputTypeError(
                f"cannot save {name}, a masked array: save its data and its mask apart"
            )
        while name in tensors or name == "__metadata__":  # dict keys such as 1 and "1"
            name += "_"
        host = np.asarray(
            host, host.dtype.newbyteorder("<") if host.dtype.byteorder == ">" else None, order="C"
        )
        tensors[name] = host[..., None].view(np.uint8) if kind in _AS_BYTES else host
        table.append(
            {
                "name": name,
                "dtype": kind,
                "shape": list(array.shape),
                "numpy": isinstance(array, np.ndarray),
            }
        )
    return tensors, table


def from_tensor(entry: dict[str, Any], tensors: dict[str, dict[str, Any]], like: Any = None) -> Any:
    """An array from its row in the table, on the device of `like` if that has one."""
    kind, data = entry["dtype"], tensors[entry["name"]]["data"]
    sharding = like.sharding if isinstance(like, jax.Array) and like.committed else None
    if kind in _KEYS:
        words: Any = np.frombuffer(data, np.uint32).reshape(tensors[entry["name"]]["shape"])
        return jax.device_put(jax.random.wrap_key_data(words, impl=_KEYS[kind]), sharding)
    if kind not in (*_NATIVE, *_AS_BYTES):
        raise CheckpointError(f"it is corrupt: {entry['name']} has the unknown type {kind!r}")
    array = np.frombuffer(data, getattr(jnp, kind)).reshape(entry["shape"])
    if entry["numpy"] if like is None else isinstance(like, np.ndarray):
        return array
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        raise CheckpointError(
            f"{entry['name']} is {kind}, which JAX would cut to 32 bits. Call "
            "jax.config.update('jax_enable_x64', True) first"
        )
    return jax.device_put(array, sharding)
