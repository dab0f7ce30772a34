"""Layers that drop random parts of their input in training, and do nothing in test mode."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.compiling.plain_calls import compiled
from fluxlike.core.errors import ShapeError
from fluxlike.core.layer import Layer
from fluxlike.inputs import checks
from fluxlike.inputs.convert import as_float
from fluxlike.kernels import dropping
from fluxlike.passes.mode_warning import training_or_warn

_SELU_FLOOR = -1.7580993408473766  # the limit of selu at minus infinity
_MOST_AXES = 64  # NumPy's limit; the input's own rank is not known until the call


class _Dropout(Layer):
    """A layer that draws which values to drop; a subclass says what becomes of them."""

    def __init__(self, p: float, *, axis: int | Sequence[int] | None = None) -> None:
        self.p = checks.real("the probability p", p, 0, 1)
        axes = axis if isinstance(axis, Sequence | None) else [axis]
        self.axis = (
            None
            if axes is None
            else tuple(checks.integer("axis", a, least=-_MOST_AXES) for a in axes)
        )

    def _drop(self, x: jax.Array, kept: jax.Array) -> jax.Array:
        raise NotImplementedError

    @compiled
    def __call__(self, x: Any) -> jax.Array:
        """Drop values in training, with new random choices at each call.

        Args:
            x: An array of any shape that has the layer's `axis`.

        Returns:
            An array of the same shape. In test mode its values are those of `x`.
        """
        x = as_float(x)
        axes = range(x.ndim) if self.axis is None else np.atleast_1d(self.axis).tolist()
        if not all(-x.ndim <= axis < x.ndim for axis in axes):
            raise ShapeError(f"axis={self.axis} does not fit an input of shape {x.shape}")
        if checks.real("the probability p", self.p, 0, 1) == 0 or not training_or_warn(self):
            return x
        shape = [n if i in axes or i - x.ndim in axes else 1 for i, n in enumerate(x.shape)]
        kept = dropping.kept(self.rng(), self.p, shape)
        return self._drop(x, kept) if self.p < 1 else jnp.where(kept, x, 0)


class Dropout(_Dropout):
    """In training, zeroes each value with probability `p`, and divides the rest by `1 - p`.

    Args:
        p: The probability of dropping a value.
        axis: The axis or axes along which the choice varies; it is shared along the others. So
            `(0, -1)` drops whole channels of each sample. None chooses for each value alone.

    Examples:
        >>> y, _ = fl.in_training(lambda m: m(jnp.ones(99)))(fl.Dropout(0.5), key=jax.random.key(0))
        >>> sorted(set(y.tolist()))
        [0.0, 2.0]
    """

    def _drop(self, x: jax.Array, kept: jax.Array) -> jax.Array:
        return jnp.where(kept, x / (1 - self.p), 0)


class AlphaDropout(_Dropout):
    """Dropout for `selu` networks, which keeps zero mean and unit variance.

    Args:
        p: The probability of dropping a value.
        axis: The axis or axes along which the choice varies; it is shared along the others. So
            `(0, -1)` drops whole channels of each sample. None chooses for each value alone.

    Examples:
        >>> fl.AlphaDropout(0.5)(jnp.ones(2)).tolist()
        [1.0, 1.0]
    """

    def _drop(self, x: jax.Array, kept: jax.Array) -> jax.Array:
        scale = ((1 - self.p) * (1 + self.p * _SELU_FLOOR**2)) ** -0.5
        return scale * (jnp.where(kept, x, _SELU_FLOOR) - self.p * _SELU_FLOOR)
