"""Rounding a weight to integers of 8 or 4 bits. The formulas take NumPy's arrays or JAX's."""

import functools
from typing import Any

import jax
import numpy as np

from fluxlike.core.arrays import at_least_f32, is_traced
from fluxlike.core.errors import InputError
from fluxlike.inputs import checks
from fluxlike.kernels.meshes import on_any_mesh

GROUP = 32
# A 4-bit scale is tried for each of these levels of its group's largest weight. Past -8 or 7 that
# weight is clipped, but the others get finer steps.
_TRIED_LEVELS = np.array([*range(-40, -25), *range(26, 37)], np.float32) / 4
_VALUES_A_BLOCK = 1 << 16  # so that a block stays in the CPU's cache while the levels are tried


def checked_bits(bits: Any, group: Any = GROUP) -> tuple[int, int]:
    bits, group = checks.integers(bits=bits, group=group)
    if bits not in (8, 4):
        raise InputError(f"bits must be 8 or 4, got {bits}")
    if bits == 8 and group != GROUP:
        raise InputError("8 bits have one scale for each output; leave group out, or pass bits=4")
    if group % 2:
        raise InputError(f"group must be even, as two weights share a byte; got {group}")
    return bits, group


def _levels(weight: Any, scale: Any, bits: int) -> Any:
    xp, half = weight.__array_namespace__(), 2 ** (bits - 1)
    return (weight / xp.where(scale == 0, 1, scale)).round().clip(-half, half - 1)


def _best_scale(groups: Any) -> Any:
    """For `(groups, inputs, outputs)` weights, the scale that leaves the least squared error."""
    xp = groups.__array_namespace__()
    high, low = groups.max(1, keepdims=True), groups.min(1, keepdims=True)
    extreme = xp.where(high > -low, high, low)

    def attempt(best: tuple, level: Any) -> tuple:
        levels = _levels(groups, extreme / level, 4)
        overlap, size = ((levels * x).sum(1, keepdims=True) for x in (groups, levels))
        scale = overlap / xp.maximum(size, 1)  # that of least squares, for these levels
        explained = scale * overlap
        return xp.where(explained > best[1], scale, best[0]), xp.fmax(explained, best[1])

    first = extreme / -8, xp.zeros_like(extreme)
    if xp is np:
        return functools.reduce(attempt, _TRIED_LEVELS, first)[0]
    return jax.lax.scan(lambda best, x: (attempt(best, x), None), first, _TRIED_LEVELS)[0][0]


def _rounded(weight: Any, bits: int, group: int) -> tuple[Any, Any]:
    wide, outputs = at_least_f32(weight), weight.shape[1]
    if bits == 8:
        scale = (abs(wide).max(0, keepdims=True) / 127).astype(weight.dtype)
        return _levels(wide, at_least_f32(scale), 8).astype(np.int8).T, scale.T
    groups = wide.reshape(-1, group, outputs)
    scale = _best_scale(groups).astype(weight.dtype)
    pairs = (_levels(groups, at_least_f32(scale), 4) + 8).astype(np.uint8).reshape(-1, 2, outputs)
    return (pairs[:, 0] + 16 * pairs[:, 1]).T, scale[:, 0].T


_compiled = jax.jit(on_any_mesh(None)(_rounded), static_argnums=(1, 2))


def rounded(weight: jax.Array, bits: int, group: int) -> tuple[jax.Array, jax.Array]:
    """A `QuantizedDense`'s `integers` and `scale`, for an `(inputs, outputs)` weight."""
    if is_traced(weight) or [device.platform for device in weight.devices()] != ["cpu"]:
        return _compiled(weight, bits, group)
    # NumPy is as fast here, and XLA's compiler would take more memory than a small model saves.
    host = np.asarray(jax.device_get(weight))
    blocks = np.array_split(host, min(-(-host.size // _VALUES_A_BLOCK), host.shape[1]), 1)
    with np.errstate(all="ignore"):  # a weight that is not finite gives a scale that is not
        parts = [_rounded(np.ascontiguousarray(block), bits, group) for block in blocks]
    arrays = tuple(np.ascontiguousarray(np.vstack(column)) for column in zip(*parts, strict=True))
    return jax.device_put(arrays, weight.sharding if weight.committed else None)
