"""The layers that add a change of low rank to another layer's weight."""

from typing import Any

import jax
import jax.numpy as jnp

from fluxlike.compiling.plain_calls import compiled
from fluxlike.core.arrays import at_least_f32, is_traced
from fluxlike.core.layer import Layer, remake
from fluxlike.core.walk import fields, layers_in
from fluxlike.interop.aten.layer import AdaptedPart
from fluxlike.kernels.precision import matmul
from fluxlike.layers import Dropout
from fluxlike.layers.basic import activate, input_of, plus_bias
from fluxlike.layers.initialisers import Init, kaiming_uniform, param, zeros
from fluxlike.models.quantized import QuantizedDense

_DOWN = kaiming_uniform(gain=3**-0.5)  # uniform within 1 / sqrt(inputs), as in peft


def _beside(array: jax.Array, weight: Any) -> jax.Array:
    """The array on the weight's device. On a mesh, each device gets all of it."""
    if is_traced(array, weight) or not getattr(weight, "committed", False):
        return array
    mesh = getattr(weight.sharding, "mesh", None)
    return jax.device_put(array, jax.NamedSharding(mesh, jax.P()) if mesh else weight.sharding)


class Adapter(Layer):
    """A linear `layer`, with the change `scale * down @ up` to its weight."""

    def __init__(
        self,
        layer: Any,
        *,
        rank: int,
        alpha: float,
        dropout: float = 0,
        init: tuple[Init, Init] = (_DOWN, zeros),
        key: Any = None,
    ) -> None:
        self.layer = layer
        (inputs, outputs), stored = self.shape, self.stored
        dtype = jnp.promote_types(stored.dtype, jnp.float32)
        self.down = _beside(param((inputs, rank), init[0], key=key, dtype=dtype), stored)
        self.up = _beside(param((rank, outputs), init[1], dtype=dtype), stored)
        self.scale = alpha / rank
        self.dropout = Dropout(dropout) if dropout else None

    @property
    def shape(self) -> tuple[int, ...]:
        """The layer's inputs and outputs."""
        return (self.layer if isinstance(self.layer, QuantizedDense) else self.layer.weight).shape

    @property
    def stored(self) -> jax.Array:
        """An array of the layer's, in the type that it computes in."""
        return self.layer.scale if isinstance(self.layer, QuantizedDense) else self.layer.weight

    def _difference(self) -> jax.Array:
        return self.scale * jnp.matmul(self.down, self.up, precision="highest")

    @property
    def weight(self) -> jax.Array:
        """The layer's weight plus the change, for code that reads it and does not call us."""
        return (at_least_f32(self.layer.weight) + self._difference()).astype(self.stored.dtype)

    @property
    def bias(self) -> jax.Array | None:
        return self.layer.bias

    def change(self, x: Any) -> jax.Array:
        """What it adds to the layer's product with `x`."""
        down, up = (array.astype(self.stored.dtype) for array in (self.down, self.up))
        x = x if self.dropout is None else self.dropout(x)
        return matmul(self.scale * matmul(x, down), up)

    def merged(self) -> Layer:
        """The layer with the change in its weight. A quantised one becomes a `Dense`."""
        if isinstance(self.layer, QuantizedDense):
            return self.layer.dense(self.weight)
        return remake(self.layer, fields(self.layer) | {"weight": self.weight})


class LoRA(Adapter):
    """A `Dense`, plain or quantised, whose weight is `layer.weight + alpha / rank * down @ up`."""

    @compiled
    def __call__(self, x: Any) -> jax.Array:
        if isinstance(layer := self.layer, QuantizedDense):
            y = layer.product(x := layer.input(x))
        else:
            y = matmul(x := input_of(layer.weight, x), layer.weight)
        return activate(layer.activation, plus_bias(y + self.change(x), layer.bias))


class TorchLoRA(Adapter, AdaptedPart):
    """The same for a linear layer of a traced module, whose weight may be `(outputs, inputs)`."""

    def __init__(self, layer: Any, *, transposed: bool, **options: Any) -> None:
        self.transposed = transposed
        super().__init__(layer, **options)

    @property
    def shape(self) -> tuple[int, ...]:
        return super().shape[::-1] if self.transposed else super().shape

    def _difference(self) -> jax.Array:
        return super()._difference().T if self.transposed else super()._difference()


def adapters_in(model: Any) -> dict[str, Adapter]:
    """A model's adapters, by their paths."""
    return {path: layer for path, layer in layers_in(model).items() if isinstance(layer, Adapter)}
