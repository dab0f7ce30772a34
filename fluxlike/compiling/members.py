"""One program for several models alike, whose arrays are stacked along a first axis."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.core.arrays import is_key


def stacked(trees: Sequence[Any]) -> Any:
    """The members' arrays side by side. On the host, that compiles nothing."""

    def stack(*arrays: Any) -> Any:
        return jnp.stack(arrays) if is_key(arrays[0]) else np.stack(jax.device_get(arrays))

    return jax.tree.map(stack, *trees)


def member_of(tree: Any, index: int) -> Any:
    """One member's arrays, where the stack is."""

    def pick(x: Any) -> Any:
        if is_key(x) or isinstance(x, np.ndarray):
            return x[index]
        return jax.device_put(jax.device_get(x)[index].copy(), x.sharding)

    return jax.tree.map(pick, tree)


def member_types(types: Any) -> Any:
    return jax.tree.map(lambda x: x.update(shape=x.shape[1:]), types)


def for_each(f: Callable[[Any], Any], stack: Any) -> Any:
    """`vmap(f)(stack)`. A lone member runs as it would outside a stack, with its own kernels."""
    if len(jax.tree.leaves(stack)[0]) > 1:
        return jax.vmap(f)(stack)
    return jax.tree.map(lambda x: jnp.asarray(x)[None], f(jax.tree.map(lambda x: x[0], stack)))
