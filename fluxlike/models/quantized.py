"""A `Dense` whose weight is kept as integers of 8 or 4 bits."""

from typing import Any

import jax

from fluxlike.compiling.plain_calls import compiled
from fluxlike.core.layer import Layer
from fluxlike.editing.replace import replace
from fluxlike.inputs import checks
from fluxlike.inputs.convert import as_float
from fluxlike.kernels import quantized
from fluxlike.layers import Dense
from fluxlike.layers.activation_functions import Activation, identity
from fluxlike.layers.basic import activate, plus_bias
from fluxlike.models.rounding import GROUP, rounded


class QuantizedDense(Layer):
    """A `Dense` whose weight is `integers * scale`; see `quantize`.

    It is made from the layer `init`, and computes in the type of `scale`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        activation: Activation = identity,
        *,
        bits: int,
        group: int = GROUP,
        init: Dense,
    ) -> None:
        self.shape, self.bits, self.group = (in_features, out_features), bits, group
        self.integers, self.scale = rounded(init.weight, bits, group)
        self.bias, self.activation = init.bias, activation

    @property
    def weight(self) -> jax.Array:
        """The wide weight, which is computed at each read."""
        return quantized.widened(self.integers, self.scale).T

    def dense(self, weight: Any = None) -> Dense:
        """The same layer with a wide weight: its own, or this one."""
        weight = self.weight if weight is None else weight
        layer = Dense(*self.shape, self.activation, bias=self.bias is not None, init=weight)
        return layer if self.bias is None else replace(layer, {"bias": self.bias})

    def input(self, x: Any) -> jax.Array:
        """`x`, checked, in the type that the layer computes in."""
        x = as_float(x, self.scale.dtype)
        checks.features(x, self.shape[:1])
        return x

    def product(self, x: jax.Array) -> jax.Array:
        return quantized.product(x, self.integers, self.scale)

    @compiled
    def __call__(self, x: Any) -> jax.Array:
        return activate(self.activation, plus_bias(self.product(self.input(x)), self.bias))
