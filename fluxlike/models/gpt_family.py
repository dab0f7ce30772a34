"""GPT-2: learned positions, causal blocks, and an output layer that is tied to the embedding."""

from typing import Any, ClassVar

import jax

from fluxlike.core.errors import CheckpointError, public
from fluxlike.interop.tensor_files import Tensor
from fluxlike.layers import Chain, Dense, Dropout, Embedding, LayerNorm, MultiHeadAttention, gelu
from fluxlike.layers.initialisers import Init
from fluxlike.models.config import Config
from fluxlike.models.configured import Configured, config_of
from fluxlike.models.family import Family, tie_output
from fluxlike.models.hub import Source
from fluxlike.models.language_model import LanguageModel
from fluxlike.models.tables import Table
from fluxlike.models.transformer import TransformerBlock

_DEFAULTS = {
    **{"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12},
    **{"layer_norm_epsilon": 1e-5, "embd_pdrop": 0.1, "attn_pdrop": 0.1, "resid_pdrop": 0.1},
}
_TABLE = Table(
    prefix="transformer",
    body={"tokens": "wte", "positions": "wpe", "norm": "ln_f"},
    blocks="h",
    block={
        "norm": "ln_1",
        **{f"attention.{part}_proj": "attn.c_attn" for part in "qkv"},
        "attention.out_proj": "attn.c_proj",
        **{"mlp.0": "ln_2", "mlp.1": "mlp.c_fc", "mlp.2": "mlp.c_proj"},
    },
    head={"output": "lm_head"},  # which only an adapter can add
    ignored=r"\.attn\.(masked_)?bias$",  # the causal mask
    transposed=False,
)


class GPT2(LanguageModel, Configured):
    """A GPT-2 language model; see `gpt2`."""

    def __init__(self, config: Config, *, init: Init) -> None:
        dim, eps = config.integer("n_embd"), config.real("layer_norm_epsilon")
        heads, dropout = config.integer("n_head"), config.rate("attn_pdrop")

        def block() -> TransformerBlock:
            return TransformerBlock(
                LayerNorm(dim, eps=eps),
                MultiHeadAttention(dim, heads=heads, bias=True, dropout=dropout, init=init),
                Chain(
                    LayerNorm(dim, eps=eps),
                    Dense(dim, 4 * dim, gelu, init=init),
                    Dense(4 * dim, dim, init=init),
                ),
                Dropout(config.rate("resid_pdrop")),
            )

        self.tokens = Embedding(config.integer("vocab_size"), dim, init=init)
        self.positions = Embedding(config.integer("n_positions"), dim, init=init)
        self.dropout = Dropout(config.rate("embd_pdrop"))
        self.blocks = Chain(*(block() for _ in range(config.integer("n_layer"))))
        self.norm = LayerNorm(dim, eps=eps)
        self.output, self._config = None, config.text()

    @property
    def context(self) -> int:
        return len(self.positions.weight)

    def _start(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        return self.dropout(x + self.positions(positions))


class GPT2Family(Family):
    """How GPT-2 is described in Transformers' files."""

    model, types, dropouts = GPT2, ("gpt2",), ("embd_pdrop", "attn_pdrop", "resid_pdrop")
    sizes: ClassVar = {
        **{"vocab": "vocab_size", "context": "n_positions", "dim": "n_embd"},
        **{"depth": "n_layer", "heads": "n_head"},
    }

    def settled(self, config: Config) -> Config:
        # Transformers reads the other families' names too, and prefers them.
        names = {Family.sizes[size]: own for size, own in self.sizes.items()}
        config = config.moved(**names).with_defaults(**_DEFAULTS)
        config.require(
            "a plain GPT-2",
            activation_function=["gelu_new", "gelu_pytorch_tanh", "gelu_fast", None],
            n_inner=[4 * config.integer("n_embd"), None],
            scale_attn_weights=[True, None],
            scale_attn_by_inverse_layer_idx=[False, None],
            add_cross_attention=[False, None],
            is_causal=[True, None],
            tie_word_embeddings=[True, None],
        )
        return config

    def table(self, config: Config) -> Table:
        return _TABLE

    def fitted(self, config: Config, tensors: dict[str, Tensor]) -> Config:
        if any(key.startswith(("score.", "classifier.", "qa_outputs.")) for key in tensors):
            raise config.refusal("architectures", "fluxlike has only GPT2LMHeadModel")
        if not tie_output(tensors, "wte.weight"):
            raise CheckpointError(
                f"{config.source} has an lm_head.weight that differs from its embedding, and "
                "GPT-2's is tied to it"
            )
        return config

    def describe(self, model: Any) -> Config:
        (vocab, dim), block = model.tokens.weight.shape, model.blocks[0]
        sizes = [vocab, model.context, dim, len(model.blocks), block.attention.heads]
        rates = [
            getattr(model.dropout, "p", 0),
            block.attention.dropout,
            getattr(block.dropout, "p", 0),
        ]
        fields = dict(zip([*self.sizes.values(), *self.dropouts], sizes + rates, strict=True))
        end = 50256 if vocab > 50256 else None
        config = config_of(model).with_defaults(bos_token_id=end, eos_token_id=end)
        return config.updated(
            **fields,
            model_type="gpt2",
            architectures=["GPT2LMHeadModel"],
            layer_norm_epsilon=getattr(model.norm, "eps", 0),
        )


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
    """GPT-2, a language model, with new or pretrained weights.

    Call it as `model(tokens, mask=None, documents=None)`. All are `(N, T)`. `mask` is false at
    padding, and `documents` has an id for each token of a row that packs several texts.
    `generate` continues a text, through the model's `cache` and `decode`.

    Args:
        vocab: The number of different tokens; by default 50,257.
        context: The most tokens in a row; by default 1,024.
        dim: The features of a token; by default 768.
        depth: The number of blocks; by default 12.
        heads: The number of attention heads; by default 12.
        dropout: The rate for embeddings, attention weights and each block's two results.
        pretrained: A Hugging Face name such as `"openai-community/gpt2"`, or a folder. Its config
            sets the sizes, and any that you give must agree. `from_pretrained` also keeps its
            dropout and its special tokens. None gives random weights.

    Returns:
        A model that gives `(N, T, vocab)` logits: at each position, those of the next token.

    Examples:
        >>> model = fl.models.gpt2(vocab=50, context=8, dim=16, depth=1, heads=2)
        >>> model([[1, 2, 3]]).shape
        (1, 3, 50)
    """
    sizes = {"vocab": vocab, "context": context, "dim": dim, "depth": depth, "heads": heads}
    return GPT2Family().create(pretrained, sizes, dropout, {})
