"""Cross-correlation of `(N, *spatial, C)` inputs with `(*kernel, C/groups, out)` weights."""

import functools

import jax

from fluxlike.kernels.conv import cpu, gpu
from fluxlike.kernels.conv.forms import Geometry, plain, spread_out, taps
from fluxlike.kernels.meshes import on_any_mesh, unsplit
from fluxlike.runtime import target

__all__ = ["Geometry", "correlate", "taps"]


def _elsewhere(x: jax.Array, weight: jax.Array, geometry: Geometry) -> jax.Array:
    if geometry.spread and geometry.groups > 1:
        # XLA gives a GPU's library a wrong gradient problem for this pair.
        x, geometry = spread_out(x, geometry)
    return plain(x, weight, geometry)


@functools.partial(jax.jit, static_argnums=2)
@on_any_mesh(0)
def correlate(x: jax.Array, weight: jax.Array, geometry: Geometry) -> jax.Array:
    """The fastest form on the platform."""
    if jax.export.is_symbolic_dim(x.size) or not x.size:  # there is no size to choose by
        return plain(x, weight, geometry)
    # With a window or a group split over devices, XLA gives a wrong gradient or crashes.
    weight = unsplit(weight, weight.ndim - (2 if geometry.groups == 1 else 0))
    forms = {"cpu": cpu.correlate, "cuda": gpu.correlate, "default": _elsewhere}
    return target.by_platform(
        x, weight, **{k: functools.partial(f, geometry=geometry) for k, f in forms.items()}
    )
