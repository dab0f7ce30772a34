"""The parts that transformers share: their block, and a language model's cache."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from fluxlike.compiling.plain_calls import call_function, compiled
from fluxlike.core.errors import InputTypeError, ShapeError
from fluxlike.core.layer import Layer
from fluxlike.core.walk import layers_in
from fluxlike.editing.replace import map_layers
from fluxlike.inputs import checks, masks, value_checks
from fluxlike.inputs.convert import host_or_jax
from fluxlike.kernels.precision import matmul
from fluxlike.layers import Chain, Dense, Embedding, Remat, Stack
from fluxlike.layers.attention import KVCache
from fluxlike.layers.initialisers import Init
from fluxlike.layers.positions import checked_documents
from fluxlike.layers.routing import takes
from fluxlike.models.packing import packed_positions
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


class LanguageModel(Layer):
    """A model from `(N, T)` tokens to `(N, T, vocab)` logits for each next token."""

    tokens: Embedding
    blocks: Any
    norm: Layer
    output: Any  # None if the embedding serves

    @property
    def context(self) -> int | None:
        """The most tokens in a row, if there is a limit."""
        return None

    def _start(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        """The blocks' input, from embedded tokens."""
        return x

    def _for_attention(self, positions: jax.Array, **given: Any) -> dict[str, Any]:
        """The blocks' keywords. With nothing `given`, the positions are 0, 1, 2, ..."""
        return {name: x for name, x in given.items() if x is not None}

    @compiled
    def __call__(self, tokens: Any, *, mask: Any = None, documents: Any = None) -> jax.Array:
        return self._logits(self._features(tokens, mask, documents))

    def _features(self, tokens: Any, mask: Any, documents: Any) -> jax.Array:
        """What the output layer reads, `(N, T, dim)`."""
        tokens = indices(tokens, mask, self.context if documents is None else None)
        x = self.tokens(tokens, mask=mask)
        if documents is None:
            positions = count_positions(mask, tokens.shape)
        else:
            _check_take_documents(self.blocks)
            documents = checked_documents(documents, tokens.shape)
            positions, good = call_function(packed_positions, documents, mask, self.context)
            x = value_checks.nan_unless(x, good)
        keywords = self._for_attention(positions, mask=mask, documents=documents)
        return self.norm(self.blocks(self._start(x, positions), **keywords))

    def cache(self, batch: int, length: int) -> list[KVCache]:
        """Empty caches for `decode`, with room for `length` tokens."""
        return [block.attention.cache(batch, length) for block in unwrapped(self.blocks)]

    def decode(
        self, tokens: Any, caches: list[KVCache], *, mask: Any = None, last: bool = False
    ) -> tuple[jax.Array, list[KVCache]]:
        """The logits for tokens that follow the cached ones, and the longer caches.

        Args:
            tokens: The `(N, T)` new tokens.
            caches: One for each block, from `cache` or from the last call.
            mask: `(N, room)`, for all the tokens that the caches have room for. It is false at
                padding.
            last: Whether to give only the last token's logits, `(N, 1, vocab)`.

        Returns:
            `(N, T, vocab)` logits, and new caches that also hold `tokens`.
        """
        tokens = indices(tokens, None, self.context)
        slots = caches[0].length + jnp.arange(tokens.shape[1])
        positions = count_positions(mask, caches[0].keys.shape[:2])
        if mask is None:
            x, here = self.tokens(tokens), slots[None]
        else:
            x = self.tokens(tokens, mask=jnp.take(masks.boolean(mask), slots, 1, mode="clip"))
            here = jnp.take(positions, slots, 1, mode="clip")
        x, longer = self._start(x, here), []
        for block, cache in zip(unwrapped(self.blocks), caches, strict=True):
            # All have one length. Saying so lets the blocks share what they compute from it.
            cache = cache._replace(length=caches[0].length)
            x, cache = block.decode(x, cache, **self._for_attention(positions, mask=mask))
            longer.append(cache)
        return self._logits(self.norm(x[:, -1:] if checks.flag("last", last) else x)), longer

    def _logits(self, x: jax.Array) -> jax.Array:
        if self.output is not None:
            return self.output(x)
        return call_function(tied_logits, x, self.tokens.weight)


def _check_take_documents(blocks: Any) -> None:
    """A container leaves a keyword out for a block that lacks it, which would then see all."""
    for index, block in enumerate(blocks if isinstance(blocks, Chain) else ()):
        if takes(block, "mask") and not takes(block, "documents"):
            raise InputTypeError(
                f"block {index} takes mask= but not documents=, so it would mix a packed row's "
                "documents. Name that keyword in its __call__, and pass it to its attention"
            )


def tied_head(table: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """A function that gives a table's logits, and after them minus infinity, up to a round width.

    Matrix units are fastest on widths that 128 divides, and 50,257 is odd.
    """
    padded = jnp.pad(table, ((0, -len(table) % 128), (0, 0)))
    is_token = jnp.arange(len(padded))[None, None] < len(table)
    return lambda x: jnp.where(is_token, matmul(x, padded.T), -jnp.inf)


def tied_logits(x: jax.Array, table: jax.Array) -> jax.Array:
    if x.shape[1] == 1:  # padding the table would take longer than the product
        return matmul(x, table.T)
    return matmul(x, jnp.pad(table, ((0, -len(table) % 128), (0, 0))).T)[..., : len(table)]


def unwrapped(model: Any) -> Any:
    """The same computation, without what only saves memory or compilation in training."""
    if not any(isinstance(layer, Remat | Stack) for layer in layers_in(model).values()):
        return model
    return map_layers(lambda x: x.layer if isinstance(x, Remat) else Chain(*x), model, Remat, Stack)
