"""Cross-correlation of `(N, *spatial, C)` inputs with `(*kernel, C/groups, out)` weights."""

import functools
import math

import jax
from jax import lax

from fluxlike.kernels.conv import cpu
from fluxlike.kernels.conv.forms import Geometry, by_folding, by_patches, plain, spread_out, taps
from fluxlike.kernels.meshes import on_any_mesh

__all__ = ["Geometry", "correlate", "taps"]

_MOST_PATCH_VALUES = 1 << 28


def _on_gpu(x: jax.Array, weight: jax.Array, geometry: Geometry) -> jax.Array:
    count, channels = math.prod(weight.shape[:-2]), x.shape[-1]
    if geometry.groups > 1 or geometry.spread or count > cpu.MOST_TAPS:
        return plain(x, weight, geometry)
    if channels == 1 and x.size * count <= _MOST_PATCH_VALUES:
        return by_patches(x, weight, geometry)
    foldable = channels <= 4 and min(geometry.stride) > 1 and max(geometry.dilation) == 1
    return (by_folding if foldable else plain)(x, weight, geometry)


@functools.partial(jax.jit, static_argnums=2)
@on_any_mesh(0)
def correlate(x: jax.Array, weight: jax.Array, geometry: Geometry) -> jax.Array:
    """The fastest form on the platform."""
    if jax.export.is_symbolic_dim(x.size) or not x.size:  # there is no size to choose by
        return plain(x, weight, geometry)
    if geometry.spread and geometry.groups > 1:
        # XLA gives cuDNN a wrong gradient problem for this pair.
        x, geometry = spread_out(x, geometry)
    forms = {"cpu": cpu.correlate, "cuda": _on_gpu, "default": plain}
    return lax.platform_dependent(
        x, weight, **{k: functools.partial(f, geometry=geometry) for k, f in forms.items()}
    )
