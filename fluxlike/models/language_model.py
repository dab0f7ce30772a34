"""What GPT-2 and Llama share: the forward pass, decoding with a cache, and a tied output."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fluxlike.compiling.plain_calls import call_function, compiled
from fluxlike.core.errors import InputTypeError
from fluxlike.core.layer import Layer
from fluxlike.inputs import checks, masks, value_checks
from fluxlike.kernels.precision import einsum, matmul
from fluxlike.layers import Chain, Embedding
from fluxlike.layers.attention import KVCache
from fluxlike.layers.positions import checked_documents
from fluxlike.layers.routing import takes
from fluxlike.models.packing import packed_positions
from fluxlike.models.transformer import count_positions, indices, unwrapped
from fluxlike.runtime import target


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
        """The blocks' keywords: those `given` that are set. Rotary attention adds `positions`."""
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


def _padded(table: jax.Array) -> jax.Array:
    """With rows of zeros up to a multiple of 128, the widths that matrix units are fastest on."""
    return jnp.pad(table, ((0, -len(table) % 128), (0, 0)))


def tied_head(table: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """A function that gives the logits of a `_padded` table, with minus infinity at the padding."""
    padded = _padded(table)
    is_token = jnp.arange(len(padded))[None, None] < len(table)
    return lambda x: jnp.where(is_token, matmul(x, padded.T), -jnp.inf)


def tied_logits(x: jax.Array, table: jax.Array) -> jax.Array:
    if x.shape[1] != 1:
        return matmul(x, _padded(table).T)[..., : len(table)]
    # For one token, padding the table would take longer than the product. So would transposing
    # it, which XLA's CPU code does anew for each token.
    if target.platform() == "cpu":
        return einsum("ntd,vd->ntv", x, table)
    return matmul(x, table.T)
