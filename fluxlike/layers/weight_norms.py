"""Wrappers that compute another layer's weight before each call."""

from typing import Any

import jax
import jax.numpy as jnp
from numpy.lib.array_utils import normalize_axis_index

from fluxlike.compiling.plain_calls import compiled
from fluxlike.core.arrays import at_least_f32
from fluxlike.core.errors import InputTypeError
from fluxlike.core.layer import Layer
from fluxlike.core.paths import exact_path, flatten, unknown_path
from fluxlike.editing.freeze import thaw
from fluxlike.editing.replace import replace
from fluxlike.inputs import checks
from fluxlike.kernels.meshes import on_any_mesh
from fluxlike.kernels.precision import matmul
from fluxlike.kernels.reduce import squared
from fluxlike.layers.initialisers import normal, param
from fluxlike.layers.routing import run

_FIRST_STEPS = 15  # of power iteration, so that a new `SpectralNorm` is close before any training


def _norm(x: jax.Array, axes: Any = None) -> jax.Array:
    """The Euclidean norm, kept away from zero so that it can divide and be differentiated."""
    return jnp.sqrt(squared(x).sum(axes, keepdims=True) + 1e-24)


class _Reparametrised(Layer):
    """A wrapper that computes its layer's weight before each call."""

    def __init__(self, layer: Layer, which: str, axis: int) -> None:
        if not isinstance(layer, Layer):
            raise InputTypeError(f"expected a layer with a weight, got {layer!r:.60}")
        self.layer, self.which = layer, exact_path(flatten(layer)[1], which)
        self.axis = normalize_axis_index(axis, self._stored()[0].ndim)

    def _stored(self) -> tuple[jax.Array, bool]:
        """The wrapped layer's own array, and whether it is frozen."""
        arrays, form = flatten(self.layer)
        for use in form.uses:
            if use.path == self.which:
                array = at_least_f32(jnp.asarray(arrays[use.value.index]))
                return jax.lax.stop_gradient(array) if use.frozen else array, use.frozen
        raise unknown_path(self.which, form.paths)

    def _weight(self, stored: jax.Array) -> jax.Array:
        raise NotImplementedError

    def unwrap(self) -> Any:
        """Take the wrapper off, as for inference.

        Returns:
            The plain layer, with the weight that this wrapper gives it.
        """
        stored, frozen = self._stored()
        layer = thaw(self.layer, self.which) if frozen else self.layer
        return replace(layer, {self.which: self._weight(stored)})

    @compiled
    def __call__(self, *inputs: Any, mask: Any = None, **options: Any) -> Any:
        """Compute the weight, and call the wrapped layer with it.

        Args:
            *inputs: The layer's inputs.
            mask: Handed to the layer if it takes `mask`.
            **options: All are handed to the layer.

        Returns:
            The layer's output.
        """
        return run(self, "layer", self.unwrap(), *inputs, mask=mask, **options)


class WeightNorm(_Reparametrised):
    """Trains the length and direction of a layer's weight apart: `gain * v / norm(v)`.

    At first it computes what the layer did.

    Args:
        layer: The layer to wrap.
        which: The weight's path in the layer, such as `"cell.weight_hidden"` in a `GRU`.
        axis: The weight's axis that has one gain for each index. The last is a `Dense`'s or a
            `Conv`'s outputs, as in PyTorch, but a `ConvTranspose`'s inputs. (Flux's
            `WeightNorm(Conv)` takes the norm along the outputs instead, with a gain for each other
            index.)

    Examples:
        >>> fl.WeightNorm(fl.Dense(3, 2)).gain.shape
        (1, 2)
    """

    def __init__(self, layer: Layer, *, which: str = "weight", axis: int = -1) -> None:
        super().__init__(layer, which, axis)
        self.gain = self._length(self._stored()[0])

    def _length(self, weight: jax.Array) -> jax.Array:
        return _norm(weight, tuple(axis for axis in range(weight.ndim) if axis != self.axis))

    def _weight(self, stored: jax.Array) -> jax.Array:
        return self.gain * stored / self._length(stored)


class SpectralNorm(_Reparametrised):
    """Divides a layer's weight by its largest singular value.

    The singular vector is a buffer, which each training call improves. Test mode uses it as it is,
    so a weight that `replace` puts in is not divided by its own value until training has caught up.
    To do that at once, wrap the new layer in a new `SpectralNorm`.

    Args:
        layer: The layer to wrap.
        which: The weight's path in the layer, such as `"cell.weight_hidden"` in a `GRU`.
        axis: The weight is read as a matrix, with this axis as its columns and all others as rows.
        iterations: The steps of power iteration in each training call.
        key: A JAX random key for the first singular vector. None draws from the stream that `seed`
            sets.

    Examples:
        >>> layer = fl.SpectralNorm(fl.Dense(2, 2, init=[[4.0, 0.0], [0.0, 1.0]]))
        >>> [round(y, 3) for y in layer(jnp.ones(2)).tolist()]
        [1.0, 0.25]
    """

    buffers = ("vector",)
    full_precision = True

    def __init__(
        self,
        layer: Layer,
        *,
        which: str = "weight",
        axis: int = -1,
        iterations: int = 1,
        key: jax.Array | None = None,
    ) -> None:
        super().__init__(layer, which, axis)
        self.iterations = checks.integer("iterations", iterations)
        matrix = self._matrix(self._stored()[0])
        self.vector = _power_steps(matrix, param(matrix.shape[1], normal, key=key), _FIRST_STEPS)

    def _matrix(self, weight: jax.Array) -> jax.Array:
        return jnp.moveaxis(weight, self.axis, -1).reshape(-1, weight.shape[self.axis])

    def _weight(self, stored: jax.Array) -> jax.Array:
        matrix = self._matrix(stored)
        if self.training:
            self.update(vector=_power_steps(matrix, self.vector, self.iterations))
        return stored / _norm(matmul(matrix, self.vector))[0]


@on_any_mesh(None)
def _power_steps(matrix: jax.Array, vector: jax.Array, count: int) -> jax.Array:
    for _ in range(count):
        left = matmul(matrix, vector)
        new = matmul(left / _norm(left), matrix.conj())
        vector = jnp.where(jnp.any(new != 0), new / _norm(new), vector)  # a zero weight keeps it
    return vector
