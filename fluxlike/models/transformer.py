"""The parts that transformers share: their block, and reading tokens and their positions."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from fluxlike.compiling.plain_calls import compiled
from fluxlike.core.errors import InputTypeError, ShapeError
from fluxlike.core.layer import Layer
from fluxlike.core.walk import layers_in
from fluxlike.editing.replace import map_layers
from fluxlike.inputs import masks
from fluxlike.inputs.convert import host_or_jax
from fluxlike.layers import Chain, Dense, Remat, Stack
from fluxlike.layers.attention import KVCache
from fluxlike.layers.initialisers import Init
from fluxlike.onehot import OneHotArray
from fluxlike.passes.transforms import checkpointed


class TransformerBlock(Layer):
    """A transformer's block: attention and then `mlp`, each added to its input after `dropout`.

    `norm` comes before the attention, and `mlp` starts with its own. With a `last_norm`, the two
    norms come after the two sums instead, as in BERT. `gain` scales what attention gives.
    """

    def __init__(
        self,
        norm: Layer,
        attention: Any,
        mlp: Layer,
        dropout: Layer,
        *,
        causal: bool = True,
        last_norm: Layer | None = None,
        gain: Layer | None = None,
    ) -> None:
        self.norm, self.attention, self.mlp, self.dropout = norm, attention, mlp, dropout
        self.causal, self.last_norm, self.gain = causal, last_norm, gain

    @compiled
    def __call__(self, x: jax.Array, *, mask: Any = None, **keywords: Any) -> jax.Array:
        y = self.norm(x) if self.last_norm is None else x
        return self._finish(x, self.attention(y, mask=mask, causal=self.causal, **keywords))

    def decode(self, x: jax.Array, cache: KVCache, **keywords: Any) -> tuple[jax.Array, KVCache]:
        attended, cache = self.attention.decode(self.norm(x), cache, **keywords)
        return self._finish(x, attended), cache

    def _finish(self, x: jax.Array, attended: jax.Array) -> jax.Array:
        x = x + self.dropout(attended if self.gain is None else self.gain(attended))
        if self.last_norm is None:
            return x + self.dropout(self._fed_forward(x))
        x = self.norm(x)
        return self.last_norm(x + self.dropout(self.mlp(x)))

    def _fed_forward(self, x: jax.Array) -> jax.Array:
        """A gated network's gradient makes its norm and its gate again, which saves much memory."""
        is_gated = isinstance(self.mlp, Chain) and any(isinstance(x, GatedMLP) for x in self.mlp)
        if is_gated and self.training:
            return checkpointed(lambda: self.mlp(x), policy=_is_a_product)
        return self.mlp(x)


def _is_a_product(primitive: Any, *_: Any, **__: Any) -> bool:
    """Of matrices, or its sum with a bias or with an adapter's change."""
    return primitive.name in ("dot_general", "add")


class GatedMLP(Layer):
    """A feed-forward part with a gate: `down(activation(gate(x)) * up(x))`."""

    def __init__(
        self, dim: int, hidden: int, activation: Callable[..., Any], *, bias: bool, init: Init
    ) -> None:
        self.gate = Dense(dim, hidden, activation, bias=bias, init=init)
        self.up = Dense(dim, hidden, bias=bias, init=init)
        self.down = Dense(hidden, dim, bias=bias, init=init)

    @compiled
    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(self.gate(x) * self.up(x))


def indices(tokens: Any, mask: Any, context: int | None) -> Any:
    """`(N, T)` tokens as an array of their numbers."""
    if isinstance(tokens, Mapping):
        raise InputTypeError(
            "expected (N, T) tokens. From a tokenizer's result, pass input_ids, and attention_mask "
            "as mask="
        )
    tokens = tokens.indices if isinstance(tokens, OneHotArray) else host_or_jax(tokens, mask=mask)
    if tokens.ndim != 2 or (context is not None and tokens.shape[1] > context):
        limit = "" if context is None else f" with T at most {context}"
        raise ShapeError(f"expected (N, T) tokens{limit}, got shape {tokens.shape}")
    return tokens


def count_positions(mask: Any, shape: tuple[int, ...]) -> jax.Array:
    """The position of each of `(N, T)` tokens. Padding takes none from the others."""
    steps = jnp.arange(shape[1])[None]
    if mask is None:
        return steps
    if (mask := masks.boolean(mask)).shape != shape:
        raise ShapeError(f"expected a mask of shape {shape}, got {mask.shape}")
    return jnp.where(mask, jnp.cumsum(mask, 1) - 1, steps)


def unwrapped(model: Any) -> Any:
    """The same computation, with no `Remat` around a layer and a `Chain` for each `Stack`."""
    if not any(isinstance(layer, Remat | Stack) for layer in layers_in(model).values()):
        return model
    return map_layers(lambda x: x.layer if isinstance(x, Remat) else Chain(*x), model, Remat, Stack)
