"""The stream that new weights, and keys that were not given, come from."""

import threading
from typing import Any

import jax
import numpy as np

from fluxlike.core.arrays import is_key
from fluxlike.core.errors import InputError, InputTypeError, public
from fluxlike.core.pass_state import under_transform
from fluxlike.inputs.checks import integer

_lock = threading.Lock()
_stream = np.random.PCG64()


@public
def seed(n: int) -> None:
    """Restart the stream that gives new weights, shuffles and training keys.

    Until it is called, the stream starts from the operating system's entropy.

    Args:
        n: Any integer from 0 up. The same one gives the same stream. NumPy's and Python's own
            generators are left alone.

    Examples:
        >>> fl.seed(1); a = fl.Dense(2, 2)
        >>> fl.seed(1); b = fl.Dense(2, 2)
        >>> bool((a.weight == b.weight).all())
        True
    """
    global _stream
    _stream = np.random.PCG64(integer("the seed", n, least=0))


def next_raw_key() -> np.ndarray:
    """Two random 32-bit words from the stream: a raw JAX key."""
    if under_transform():
        raise InputError(
            "random values are needed under a JAX transform, where the global stream would give "
            "the same ones at every call. Pass key=, or do this outside the transform"
        )
    with _lock:
        return np.array(divmod(int(_stream.random_raw()), 2**32), np.uint32)


def next_generator() -> np.random.Generator:
    """An independent host generator from the stream."""
    return np.random.Generator(np.random.PCG64(next_raw_key()))


def next_key() -> jax.Array:
    """A JAX key from the stream."""
    return checked_key(jax.device_put(next_raw_key()))


def raw_key(key: Any) -> Any:
    """The raw form of a key, or with None of a new one from the stream."""
    if key is None:
        return next_raw_key()
    words = jax.random.key_data(checked_key(key))
    return words if words.shape == (2,) else jax.random.bits(key, (2,), np.uint32)


def checked_key(key: Any) -> jax.Array:
    """A typed key, from a typed or a raw one."""
    if hasattr(key, "dtype") and key.dtype == np.uint32 and key.shape == (2,):
        return jax.random.wrap_key_data(key, impl="threefry2x32")
    if not hasattr(key, "dtype") or not is_key(key) or key.shape:
        raise InputTypeError(
            f"key must be one JAX random key, such as jax.random.key(0); got {key!r:.60}"
        )
    return key


def split_key(key: jax.Array | None, count: int) -> list[Any]:
    """Keys for several parameters, or as many Nones if they come from the stream."""
    return [None] * count if key is None else list(jax.random.split(checked_key(key), count))
