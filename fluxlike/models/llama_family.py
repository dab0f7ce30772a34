"""Llama and its relatives: rotary positions, RMS norms and gated networks."""

from typing import Any

import jax

from fluxlike.core.errors import InputError, public
from fluxlike.inputs import checks
from fluxlike.interop.tensor_files import Tensor
from fluxlike.layers import Chain, Dense, Dropout, Embedding, MultiHeadAttention, RMSNorm
from fluxlike.layers.initialisers import Init
from fluxlike.models import rotary
from fluxlike.models.config import Config
from fluxlike.models.configured import Configured, config_of
from fluxlike.models.family import Family, tie_output
from fluxlike.models.hub import Source
from fluxlike.models.language_model import LanguageModel
from fluxlike.models.tables import Table
from fluxlike.models.transformer import GatedMLP, TransformerBlock

_DEFAULTS = {
    **{"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008},
    **{"num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048},
    **{"hidden_act": "silu", "rms_norm_eps": 1e-6, "attention_dropout": 0.0},
}
_QWEN = {
    **{"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768},
    **{"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28},
}
_OWN_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {
        **{"intermediate_size": 14336, "max_position_embeddings": 131072},
        **{"num_key_value_heads": 8, "sliding_window": 4096},
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
_TABLE = Table(
    prefix="model",
    body={"tokens": "embed_tokens", "norm": "norm"},
    blocks="layers",
    block={
        "norm": "input_layernorm",
        "attention.out_proj": "self_attn.o_proj",
        "attention": "self_attn",
        "mlp.0": "post_attention_layernorm",
        **{f"mlp.1.{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    },
    head={"output": "lm_head"},
    ignored=r"rotary_emb\.inv_freq$",
)


def _windows(config: Config) -> list[int | None]:
    """For each block, how many positions it sees, or None for all."""
    kind, depth = config.get("model_type"), config.integer("num_hidden_layers")
    if kind == "llama":
        return [None] * depth
    slides = config.get("sliding_window") is not None
    slides &= kind == "mistral" or config.flag("use_sliding_window")
    window = config.integer("sliding_window") if slides else None
    if (kinds := config.get("layer_types")) is None:
        first = 0 if kind == "mistral" else config.integer("max_window_layers", least=0)
        return [window if index >= first else None for index in range(depth)]
    known = ["full_attention", "sliding_attention"] if slides else ["full_attention"]
    if not isinstance(kinds, list) or len(kinds) != depth or any(x not in known for x in kinds):
        raise config.refusal("layer_types", f"each of {depth} layers needs one of {known}")
    return [window if x == "sliding_attention" else None for x in kinds]


class Llama(LanguageModel, Configured):
    """A Llama-like language model; see `llama`."""

    def __init__(self, config: Config, *, init: Init) -> None:
        kind, eps = config.get("model_type"), config.real("rms_norm_eps")
        vocab, dim = config.integer("vocab_size"), config.integer("hidden_size")
        heads = config.integer("num_attention_heads")
        features = config.integer("head_dim", dim // heads)
        bias = kind in ("llama", "qwen3") and config.flag("attention_bias")

        def block(window: int | None) -> TransformerBlock:
            attention = MultiHeadAttention(
                dim,
                heads=heads,
                kv_heads=config.integer("num_key_value_heads", heads),
                head_dim=features,
                bias=bias or kind == "qwen2",
                out_bias=bias,
                dropout=config.rate("attention_dropout"),
                window=window,
                qk_norm=eps if kind == "qwen3" else None,
                init=init,
                **rotary.attention_options(config, features),
            )
            mlp = GatedMLP(
                dim,
                config.integer("intermediate_size"),
                config.activation("hidden_act"),
                bias=kind == "llama" and config.flag("mlp_bias"),
                init=init,
            )
            return TransformerBlock(
                RMSNorm(dim, eps=eps), attention, Chain(RMSNorm(dim, eps=eps), mlp), Dropout(0.0)
            )

        self.tokens = Embedding(vocab, dim, padding_idx=config.padding(), init=init)
        self.blocks = Chain(*map(block, _windows(config)))
        self.norm = RMSNorm(dim, eps=eps)
        tied = config.flag("tie_word_embeddings")
        self.output = None if tied else Dense(dim, vocab, bias=False, init=init)
        self._config = config.text()

    def _for_attention(self, positions: jax.Array, **given: Any) -> dict[str, Any]:
        keywords = super()._for_attention(positions, **given)
        # With neither a mask nor documents they are 0, 1, 2, ..., which attention assumes.
        return keywords | {"positions": positions} if keywords else keywords


class LlamaFamily(Family):
    """How Llama and its relatives are described in Transformers' files."""

    model, types, dropouts = Llama, tuple(_OWN_DEFAULTS), ("attention_dropout",)

    def settled(self, config: Config) -> Config:
        kind = config.get("model_type")
        task = config.task(kind.title(), ("ForCausalLM", "Model"))
        if task == "Model" and not config.flag("tie_word_embeddings"):
            raise config.refusal("architectures", "such a checkpoint has no layer for the logits")
        config.require("a causal language model", is_causal=[True, None])
        config = config.with_defaults(**_DEFAULTS | _OWN_DEFAULTS[kind])
        return rotary.with_both_spellings(config).updated(
            architectures=[f"{kind.title()}ForCausalLM"],
            num_key_value_heads=config.get(
                "num_key_value_heads", config.get("num_attention_heads")
            ),
        )

    def table(self, config: Config) -> Table:
        return _TABLE

    def fitted(self, config: Config, tensors: dict[str, Tensor]) -> Config:
        if config.flag("tie_word_embeddings") and not tie_output(tensors, "embed_tokens.weight"):
            return config.updated(tie_word_embeddings=False)  # as Transformers does
        return config

    def describe(self, model: Any) -> Config:
        config = config_of(model)
        if config.get("layer_types") or config.get("use_sliding_window"):
            slides = [getattr(block.attention, "_window", None) for block in model.blocks]
            kinds = ["sliding_attention" if window else "full_attention" for window in slides]
            config = config.updated(layer_types=kinds)
        return config.updated(
            vocab_size=len(model.tokens.weight),
            num_hidden_layers=len(model.blocks),
            tie_word_embeddings=model.output is None,
        )


@public
def llama(
    *,
    vocab: int | None = None,
    context: int | None = None,
    dim: int | None = None,
    depth: int | None = None,
    heads: int | None = None,
    kv_heads: int | None = None,
    hidden: int | None = None,
    dropout: float | None = None,
    pretrained: Source | None = None,
) -> Llama:
    """Llama, a language model, with new or pretrained weights.

    Call it as `model(tokens, mask=None, documents=None)`. All are `(N, T)`. `mask` is false at
    padding, and `documents` has an id for each token of a row that packs several texts.
    `generate` continues a text, through the model's `cache` and `decode`.

    Args:
        vocab: The number of different tokens; by default 32,000.
        context: The length that its config states; by default 2,048. Longer rows still run.
        dim: The features of a token; by default 768.
        depth: The number of blocks; by default 12.
        heads: The number of attention heads; by default 12.
        kv_heads: The number of heads for keys and values; by default `heads`.
        hidden: The features inside each gated network; by default `8 * dim // 3`.
        dropout: The rate for attention weights; by default the pretrained model's, or 0.
        pretrained: The Hugging Face name or the folder of a Llama 2 or 3, SmolLM2, Qwen 2 or 3, or
            Mistral. Its config sets the sizes, and any that you give must agree. None gives random
            weights, and an output layer that is tied to the embedding.

    Returns:
        A model that gives `(N, T, vocab)` logits: at each position, those of the next token.

    Examples:
        >>> model = fl.models.llama(vocab=50, dim=16, depth=1, heads=4, kv_heads=2)
        >>> model([[1, 2, 3]]).shape
        (1, 3, 50)
    """
    sizes = {"vocab": vocab, "context": context, "dim": dim, "depth": depth, "heads": heads}
    sizes |= {"kv_heads": kv_heads, "hidden": hidden}
    width = 768 if dim is None else checks.integer("dim", dim)
    if pretrained is None and width % checks.integer("heads", heads or 12):
        raise InputError(f"heads must divide dim; got dim={width}, heads={heads or 12}")
    fresh = {"hidden_size": width, "intermediate_size": 8 * width // 3, "tie_word_embeddings": True}
    fresh |= {"num_hidden_layers": 12, "num_attention_heads": 12}
    return LlamaFamily().create(pretrained, sizes, dropout, fresh)
