"""cuDNN's attention, which never stores the scores. It has no dropout and no bias."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from fluxlike.core.arrays import is_fixed
from fluxlike.kernels.attention import blocks, plain
from fluxlike.kernels.meshes import on_each_device
from fluxlike.kernels.reverse_only import with_all_derivatives
from fluxlike.runtime.backends import backend, cudnn_works


def _even(x: jax.Array, axis: int) -> jax.Array:
    return jnp.pad(x, [(0, size % 2 if i == axis else 0) for i, size in enumerate(x.shape)])


def _kernel(qkv: list, given: dict[str, jax.Array], causal: bool, implementation: Any) -> jax.Array:
    """`given` may hold a dense `mask`, or each row's number of keys as `lengths`."""

    def kernel(qkv: list, given: dict) -> jax.Array:
        return jax.nn.dot_product_attention(
            qkv[0],
            qkv[1],
            qkv[2],
            mask=given.get("mask"),
            key_value_seq_lengths=given.get("lengths"),
            is_causal=causal,
            implementation=implementation,
        )

    def formula(qkv: list, given: dict) -> jax.Array:
        mask = given.get("mask")
        if "lengths" in given:
            mask = (jnp.arange(qkv[1].shape[1])[None] < given["lengths"][:, None])[:, None, None]
        return plain.attend(qkv[0], qkv[1], qkv[2], plain.Extras(mask), causal)

    return with_all_derivatives(functools.partial(on_each_device, kernel), formula)(qkv, given)


def _by_lengths(qkv: list, mask: jax.Array, implementation: Any) -> jax.Array:
    """With a mask `(N, S)`. Moving each row's keys to its front costs less than a dense mask."""
    order = jnp.argsort(~mask, axis=1, stable=True)
    moved = jax.vmap(lambda x, at: x.at[at].get(unique_indices=True, mode="promise_in_bounds"))
    k, v = (moved(jnp.where(mask[..., None, None], x, 0), order) for x in qkv[1:])
    # A row with no keys gets one whose value is zero.
    lengths = jnp.maximum(mask.sum(1, dtype=jnp.int32), 1)
    return _kernel([qkv[0], k, v], {"lengths": lengths}, False, implementation)


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: jax.Array | None,
    causal: bool,
    implementation: Any = "cudnn",
) -> jax.Array:
    (batch, queries, _, _), keys = q.shape, k.shape[1]
    if mask is not None or queries != keys:
        mask, causal = plain.allowed(q, k, mask, causal), False
    # Its gradient takes only even lengths. A causal query never sees a key added at the end.
    qkv = [_even(x, 1) for x in (q, k, v)]
    if mask is None and (causal or keys % 2 == 0):
        return _kernel(qkv, {}, causal, implementation)[:, :queries]
    if mask is None:
        lengths = jnp.full(batch, keys, jnp.int32)
        return _kernel(qkv, {"lengths": lengths}, False, implementation)[:, :queries]
    if mask.shape[1:3] == (1, 1):
        of_keys = jnp.broadcast_to(mask[:, 0, 0], (batch, keys))
        return _by_lengths(qkv, _even(of_keys, 1), implementation)[:, :queries]
    mask = _even(_even(jnp.broadcast_to(mask, (*mask.shape[:2], queries, keys)), 2), 3)
    # The kernel gives a query with no keys the mean of all values; it must get zero.
    some = mask.any(-1, keepdims=True)
    y = _kernel(qkv, {"mask": mask | ~some}, False, implementation)
    return jnp.where(some.transpose(0, 2, 1, 3), y, 0)[:, :queries]


def attend_in_bands(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    extras: plain.Extras,
    causal: bool,
    implementation: Any = "cudnn",
) -> jax.Array:
    """Bands are a dense mask to cuDNN, so long rows go in blocks. All heads share that mask."""

    def form(q: jax.Array, k: jax.Array, v: jax.Array, part: Any, causal: bool, _: float) -> Any:
        return attend(q, k, v, plain.narrowed(part.mask, part.bands), causal, implementation)

    most = blocks.MOST_SCORES * q.shape[2]
    return blocks.attend(q, k, v, extras, causal, most_scores=most, form=form)


def takes(q: jax.Array, k: jax.Array) -> bool:
    """Whether cuDNN takes this type and shape, on a GPU that this process has."""
    queries, keys, width = q.shape[1], k.shape[1], q.shape[-1]
    if q.dtype not in (jnp.float16, jnp.bfloat16) or not is_fixed(queries, keys, width):
        return False
    if width % 8 or min(queries, keys) < 2 or not cudnn_works():
        return False
    generation = float(backend("gpu").devices[0].compute_capability)
    return generation >= 8 and width <= (256 if int(generation) == 9 else 128)
