"""The stream that new weights, and keys that were not given, come from."""

import threading
from typing import Any

import jax
import numpy as np

from fluxlike.core.arrays import is_key
from fluxlike.core.checks import integer
from fluxlike.core.errors import public
from fluxlike.core.passes import under_transform

_lock = threading.Lock()
_stream = np.random.SeedSequence()


@public
def seed(n: int) -> None:
    """Restart the stream that gives new weights, shuffles and training keys.

    Until it is called, the stream starts from the operating system's entropy.

    Example:
        >>> fl.seed(1); a = fl.Dense(2, 2)
        >>> fl.seed(1); b = fl.Dense(2, 2)
        >>> bool((a.weight == b.weight).all())
        True
    """
    global _stream
    _stream = np.random.SeedSequence(integer("the seed", n, least=0))


def next_generator() -> np.random.Generator:
    """An independent host generator from the stream."""
    if under_transform():
        raise ValueError(
            "random values are needed under a JAX transform, where the global stream would give "
            "the same ones at every call. Pass key=, or do this outside the transform"
        )
    with _lock:
        return np.random.Generator(np.random.PCG64(_stream.spawn(1)[0]))


def next_key() -> jax.Array:
    """A JAX key from the stream."""
    words = next_generator().integers(2**32, size=2, dtype=np.uint32)
    return jax.random.wrap_key_data(jax.device_put(words), impl="threefry2x32")


def checked_key(key: Any) -> jax.Array:
    """A typed key, from a typed or a raw one."""
    if hasattr(key, "dtype") and key.dtype == np.uint32 and key.shape == (2,):
        return jax.random.wrap_key_data(key, impl="threefry2x32")
    if not hasattr(key, "dtype") or not is_key(key) or key.shape:
        raise TypeError(
            f"key must be one JAX random key, such as jax.random.key(0); got {key!r:.60}"
        )
    return key


def split_key(key: jax.Array | None, count: int) -> list[Any]:
    """Keys for several parameters, or as many Nones if they come from the stream."""
    return [None] * count if key is None else list(jax.random.split(checked_key(key), count))
