"""GPT-2: a stack of causal transformer blocks, with its output layer tied to its embedding."""

from typing import Any

import jax
import jax.numpy as jnp

from fluxlike import masks
from fluxlike.core.errors import ShapeError, public
from fluxlike.core.layer import Layer
from fluxlike.init import Init, truncated_normal, zeros
from fluxlike.interop.torch.weights import load_torch
from fluxlike.layers import Chain, Dense, Dropout, Embedding, LayerNorm, MultiHeadAttention, gelu
from fluxlike.layers.attention import KVCache
from fluxlike.models.pretrained import Source, gpt2_sizes, gpt2_weights

_INIT = truncated_normal(std=0.02)


class TransformerBlock(Layer):
    """Causal attention and a two-layer network, each normalised first and added to its input."""

    def __init__(
        self, dim: int, *, heads: int, dropout: float, eps: float, init: Init = _INIT
    ) -> None:
        self.norm = LayerNorm(dim, eps=eps)
        self.attention = MultiHeadAttention(dim, heads=heads, bias=True, dropout=dropout, init=init)
        self.mlp = Chain(
            LayerNorm(dim, eps=eps),
            Dense(dim, 4 * dim, gelu, init=init),
            Dense(4 * dim, dim, init=init),
        )
        self.dropout = Dropout(dropout)

    def __call__(self, x: jax.Array, *, mask: Any = None) -> jax.Array:
        x = x + self.dropout(self.attention(self.norm(x), mask=mask, causal=True))
        return x + self.dropout(self.mlp(x))

    def decode(self, x: jax.Array, cache: KVCache) -> tuple[jax.Array, KVCache]:
        attended, cache = self.attention.decode(self.norm(x), cache)
        x = x + self.dropout(attended)
        return x + self.dropout(self.mlp(x)), cache


class GPT2(Layer):
    """From `(N, T)` tokens to `(N, T, vocab)` logits for each next token; see `gpt2`."""

    def __init__(
        self,
        *,
        vocab: int,
        context: int,
        dim: int,
        depth: int,
        heads: int,
        dropout: float,
        eps: float = 1e-5,
        init: Init = _INIT,
    ) -> None:
        self.tokens = Embedding(vocab, dim, init=init)
        self.positions = Embedding(context, dim, init=init)
        self.dropout = Dropout(dropout)
        self.blocks = Chain(
            *(
                TransformerBlock(dim, heads=heads, dropout=dropout, eps=eps, init=init)
                for _ in range(depth)
            )
        )
        self.norm = LayerNorm(dim, eps=eps)

    def __call__(self, tokens: Any, *, mask: Any = None) -> jax.Array:
        return self._logits(self.blocks(self._embed(tokens, 0, mask), mask=mask))

    def cache(self, batch: int, length: int) -> list[KVCache]:
        """Empty caches for `decode`, with room for `length` tokens."""
        return [block.attention.cache(batch, length) for block in self.blocks]

    def decode(self, tokens: Any, caches: list[KVCache]) -> tuple[jax.Array, list[KVCache]]:
        """The logits for tokens that follow the cached ones, and the longer caches."""
        x, longer = self._embed(tokens, caches[0].length), []
        for block, cache in zip(self.blocks, caches, strict=True):
            x, cache = block.decode(x, cache)
            longer.append(cache)
        return self._logits(x), longer

    def _embed(self, tokens: Any, start: Any, mask: Any = None) -> jax.Array:
        x, context = self.tokens(tokens, mask=mask), len(self.positions.weight)
        if x.ndim != 3 or x.shape[1] > context:
            raise ShapeError(
                f"expected (N, T) tokens with T at most {context}, got shape {x.shape[:-1]}"
            )
        positions = start + jnp.arange(x.shape[1])[None]
        if mask is not None and (kept := masks.leading(mask, x.shape[:2])).shape == x.shape[:2]:
            positions = jnp.where(kept, jnp.cumsum(kept, 1) - 1, positions)  # padding takes none
        return self.dropout(x + self.positions(positions))

    def _logits(self, x: jax.Array) -> jax.Array:
        # Matrix units are fastest on widths that 128 divides, and 50,257 is odd.
        vocab = len(self.tokens.weight)
        table = jnp.pad(self.tokens.weight, ((0, -vocab % 128), (0, 0)))
        return (self.norm(x) @ table.T)[..., :vocab]


@public
def gpt2(
    *,
    vocab: int | None = None,
    context: int | None = None,
    dim: int | None = None,
    depth: int | None = None,
    heads: int | None = None,
    dropout: float = 0.0,
    pretrained: Source | None = None,
) -> GPT2:
    """GPT-2. Its `cache` and `decode` run it one token at a time.

    The sizes default to the small model's: `vocab=50257`, `context=1024`, `dim=768`, `depth=12`
    and `heads=12`.

    Args:
        pretrained: A Hugging Face name such as `"openai-community/gpt2"`, or a folder. Its config
            sets the sizes, but not `dropout`.

    Examples:
        >>> model = fl.models.gpt2(vocab=50, context=8, dim=16, depth=1, heads=2)
        >>> model([[1, 2, 3]]).shape
        (1, 3, 50)
    """
    given = {"vocab": vocab, "context": context, "dim": dim, "depth": depth, "heads": heads}
    sizes = gpt2_sizes(pretrained, given)
    if pretrained is None:
        return GPT2(**sizes, dropout=dropout)
    return load_torch(GPT2(**sizes, dropout=dropout, init=zeros), gpt2_weights(pretrained))
