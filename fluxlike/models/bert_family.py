"""BERT and its relatives: text encoders whose norms follow the sums, and their classifiers."""

from typing import Any

import jax
import jax.numpy as jnp

from fluxlike.compiling.plain_calls import compiled
from fluxlike.core.errors import InputTypeError, ShapeError, public
from fluxlike.inputs import checks, masks
from fluxlike.inputs.convert import host_or_jax
from fluxlike.interop.tensor_files import Tensor
from fluxlike.layers import (
    Chain,
    Dense,
    Dropout,
    Embedding,
    LayerNorm,
    MultiHeadAttention,
    relu,
    tanh,
)
from fluxlike.layers.initialisers import Init
from fluxlike.models.config import Config
from fluxlike.models.configured import Configured, config_of
from fluxlike.models.family import Family
from fluxlike.models.hub import Source
from fluxlike.models.tables import Table
from fluxlike.models.transformer import TransformerBlock, count_positions, indices

_NAMES = {
    "bert": "Bert",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
    "distilbert": "DistilBert",
}
_ROW, _TOKEN = "ForSequenceClassification", "ForTokenClassification"
_ANSWER = "ForQuestionAnswering"
_HEADS = _ROW, _TOKEN, _ANSWER
# The heads of pre-training are left out.
_TASKS = "Model", *_HEADS, "ForMaskedLM", "ForPreTraining", "ForNextSentencePrediction"
_DEFAULTS = {
    **{"vocab_size": 30522, "max_position_embeddings": 512, "type_vocab_size": 2},
    **{"hidden_size": 768, "intermediate_size": 3072, "hidden_act": "gelu"},
    **{"num_hidden_layers": 12, "num_attention_heads": 12, "layer_norm_eps": 1e-12},
    **{"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1, "pad_token_id": 0},
    "classifier_dropout": None,
}
_OWN_DEFAULTS: dict[str, dict[str, Any]] = {
    "roberta": {"vocab_size": 50265, "pad_token_id": 1},
    "xlm-roberta": {"pad_token_id": 1},
    "distilbert": {"num_hidden_layers": 6, "classifier_dropout": 0.2},
}
# DistilBERT's own names. Transformers also reads BERT's for the first three, and prefers them.
_DISTIL_SIZES = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
}
_DISTIL_FIELDS = {
    **{"hidden_dim": "intermediate_size", "activation": "hidden_act"},
    **{"dropout": "hidden_dropout_prob", "attention_dropout": "attention_probs_dropout_prob"},
    "seq_classif_dropout": "classifier_dropout",
}
_BODY = {
    **{"tokens": "embeddings.word_embeddings", "positions": "embeddings.position_embeddings"},
    **{"segments": "embeddings.token_type_embeddings", "norm": "embeddings.LayerNorm"},
    **{"pooler": "pooler.dense", "head.pooler": "pooler.dense"},
}
_BLOCK = {
    **{f"attention.{part[0]}_proj": f"attention.self.{part}" for part in ("query", "key", "value")},
    **{"attention.out_proj": "attention.output.dense", "norm": "attention.output.LayerNorm"},
    **{"mlp.0": "intermediate.dense", "mlp.1": "output.dense", "last_norm": "output.LayerNorm"},
}
_DISTIL_BLOCK = {
    **{f"attention.{part}_proj": f"attention.{part}_lin" for part in ("q", "k", "v", "out")},
    **{"norm": "sa_layer_norm", "last_norm": "output_layer_norm"},
    **{"mlp.0": "ffn.lin1", "mlp.1": "ffn.lin2"},
}


def _task(config: Config) -> str:
    return config.task(_NAMES[config.get("model_type")], _TASKS)


def _head(config: Config, init: Init) -> Chain:
    kind, dim = config.get("model_type"), config.integer("hidden_size")
    rate, layers = config.rate("hidden_dropout_prob"), dict[str, Any]()
    if _task(config) == _ANSWER:
        rate = config.rate("qa_dropout", 0.1) if kind == "distilbert" else 0.0
    elif kind != "distilbert" or _task(config) == _ROW:
        rate = config.rate("classifier_dropout", rate)
    if _task(config) == _ROW:
        layers |= {"first_dropout": Dropout(rate)} if "roberta" in kind else {}
        layers["pooler"] = Dense(dim, dim, relu if kind == "distilbert" else tanh, init=init)
    return Chain(
        **layers, dropout=Dropout(rate), classifier=Dense(dim, config.classes(), init=init)
    )


class Bert(Configured):
    """A BERT-like encoder; see `bert`."""

    def __init__(self, config: Config, *, init: Init) -> None:
        kind, eps = config.get("model_type"), config.real("layer_norm_eps")
        dim, hidden = config.integer("hidden_size"), config.integer("intermediate_size")
        rate, distilled = config.rate("hidden_dropout_prob"), kind == "distilbert"

        def block() -> TransformerBlock:
            attention = MultiHeadAttention(
                dim,
                heads=config.integer("num_attention_heads"),
                bias=True,
                dropout=config.rate("attention_probs_dropout_prob"),
                init=init,
            )
            mlp = Chain(
                Dense(dim, hidden, config.activation("hidden_act"), init=init),
                Dense(hidden, dim, init=init),
                *([Dropout(rate)] if distilled else []),  # DistilBERT has none after its attention
            )
            norm, last = LayerNorm(dim, eps=eps), LayerNorm(dim, eps=eps)
            dropout = Dropout(0.0 if distilled else rate)
            return TransformerBlock(norm, attention, mlp, dropout, causal=False, last_norm=last)

        # RoBERTa gives its padding token that position, and the other tokens those after it.
        skipped = config.integer("pad_token_id", least=0) if "roberta" in kind else None
        vocab, context = config.integer("vocab_size"), config.integer("max_position_embeddings")
        self.tokens = Embedding(vocab, dim, padding_idx=config.padding(), init=init)
        self.positions = Embedding(context, dim, padding_idx=skipped, init=init)
        self.segments = (
            None if distilled else Embedding(config.integer("type_vocab_size"), dim, init=init)
        )
        self.norm, self.dropout = LayerNorm(dim, eps=eps), Dropout(rate)
        self.blocks = Chain(*(block() for _ in range(config.integer("num_hidden_layers"))))
        self.pooler = Dense(dim, dim, tanh, init=init) if config.flag("_pooler") else None
        self.head = _head(config, init) if _task(config) in _HEADS else None
        self.per_token = _task(config) != _ROW
        self._config = config.text()

    @compiled
    def __call__(self, tokens: Any, *, mask: Any = None, segments: Any = None) -> jax.Array:
        skipped = self.positions.padding_idx
        first = 0 if skipped is None else skipped + 1
        tokens = indices(tokens, mask, len(self.positions.weight) - first)
        positions = count_positions(mask, tokens.shape)
        if skipped is not None:
            counted = (tokens != skipped) & (True if mask is None else masks.boolean(mask))
            positions = skipped + jnp.cumsum(counted, 1) * counted
        x = self.tokens(tokens, mask=mask) + self._segments(segments, tokens.shape, mask)
        x = self.blocks(self.dropout(self.norm(x + self.positions(positions))), mask=mask)
        if not self.per_token and mask is not None:
            first_kept = masks.boolean(mask).argmax(1)  # padding may come before it
            x = jnp.take_along_axis(x, first_kept[:, None, None], 1, mode="clip")
        x = x if self.per_token else x[:, 0]
        return x if self.head is None else self.head(x)

    def _segments(self, segments: Any, shape: tuple[int, ...], mask: Any) -> Any:
        if segments is None:
            return 0 if self.segments is None else self.segments(jnp.zeros((1, 1), int))
        if self.segments is None:
            raise InputTypeError("DistilBERT has no segments; leave segments= out")
        if (segments := host_or_jax(segments, "segments", mask)).shape != shape:
            raise ShapeError(f"expected segments of shape {shape}, got {segments.shape}")
        return self.segments(segments, mask=mask)


class BertFamily(Family):
    """How BERT and its relatives are described in Transformers' files."""

    model, types = Bert, tuple(_NAMES)
    dropouts = (
        "hidden_dropout_prob",
        "attention_probs_dropout_prob",
        "classifier_dropout",
        "qa_dropout",
    )

    def settled(self, config: Config) -> Config:
        kind = config.get("model_type")
        config.require("a plain encoder", is_causal=[False, None])
        if kind == "distilbert":
            sizes = {new: config.get(old) for old, new in _DISTIL_SIZES.items() if config.get(old)}
            config = config.without(*_DISTIL_FIELDS.values(), "layer_norm_eps", *_DISTIL_SIZES)
            config = config.moved(**_DISTIL_FIELDS).with_defaults(**sizes)
        else:
            config.require(
                "a plain encoder",
                is_decoder=[False, None],
                add_cross_attention=[False, None],
                position_embedding_type=["absolute", None],
            )
        task = _task(config) if _task(config) in _HEADS else "Model"
        config = config.updated(architectures=[_NAMES[kind] + task])
        return config.with_defaults(**_DEFAULTS | _OWN_DEFAULTS.get(kind, {}))

    def classifier(self, config: Config, per_token: bool | None) -> str:
        per_token = _task(config) == _TOKEN if per_token is None else per_token
        return _NAMES[config.get("model_type")] + (_TOKEN if per_token else _ROW)

    def _with_head(
        self, config: Config, classes: Any = None, per_token: Any = None, answers: bool = False
    ) -> Config:
        if not answers:
            return super()._with_head(config, classes, per_token)
        if _task(config) == _ANSWER:
            return config
        architectures = [_NAMES[config.get("model_type")] + _ANSWER]
        return config.with_classes(2).updated(architectures=architectures)

    def table(self, config: Config) -> Table:
        kind = config.get("model_type")
        head = {"head.classifier": "qa_outputs" if _task(config) == _ANSWER else "classifier"}
        if kind == "distilbert":
            head["head.pooler"] = "pre_classifier"
        elif kind != "bert" and _task(config) == _ROW:
            head = {"head.pooler": "classifier.dense", "head.classifier": "classifier.out_proj"}
        ignored = r"^(cls|lm_head|vocab_\w+)\.|^embeddings\.(position|token_type)_ids$"
        if _task(config) in (_TOKEN, _ANSWER) or (kind != "bert" and _task(config) == _ROW):
            ignored += r"|^pooler\."  # older files have one that their head never reads
        return Table(
            prefix=kind.removeprefix("xlm-"),
            body=_BODY,
            blocks="transformer.layer" if kind == "distilbert" else "encoder.layer",
            block=_DISTIL_BLOCK if kind == "distilbert" else _BLOCK,
            head=head,
            ignored=ignored,
            spellings={
                r"LayerNorm\.gamma$": "LayerNorm.weight",
                r"LayerNorm\.beta$": "LayerNorm.bias",
            },
        )

    def fitted(self, config: Config, tensors: dict[str, Tensor]) -> Config:
        return config.updated(_pooler=_task(config) == "Model" and "pooler.dense.weight" in tensors)

    def describe(self, model: Any) -> Config:
        config = config_of(model).updated(
            vocab_size=len(model.tokens.weight),
            max_position_embeddings=len(model.positions.weight),
            num_hidden_layers=len(model.blocks),
        )
        if config.get("model_type") == "distilbert":
            names = _DISTIL_SIZES | _DISTIL_FIELDS
            config = config.updated(**{own: config.get(common) for own, common in names.items()})
        return config


@public
def bert(
    *,
    vocab: int | None = None,
    context: int | None = None,
    dim: int | None = None,
    depth: int | None = None,
    heads: int | None = None,
    hidden: int | None = None,
    dropout: float | None = None,
    classes: int | None = None,
    per_token: bool | None = None,
    pretrained: Source | None = None,
) -> Bert:
    """BERT, an encoder of text, with new or pretrained weights.

    Call it as `model(tokens, mask=None, segments=None)`. All three are `(N, T)`. `mask` is false at
    padding, and `segments` says which sentence each token is in.

    Args:
        vocab: The number of different tokens; by default 30,522.
        context: The most tokens in a row; by default 512.
        dim: The features of a token; by default 768.
        depth: The number of blocks; by default 12.
        heads: The number of attention heads; by default 12.
        hidden: The features inside each block's network; by default `4 * dim`.
        dropout: The rate of every dropout; by default the pretrained model's, or 0.1.
        classes: Makes a classifier with this many outputs. Its last layer is new, unless the
            pretrained one has as many. None leaves the model with the head it has, if any.
        per_token: Whether that classifier labels each token, and not the whole row. By default it
            does so only if the pretrained one does.
        pretrained: The Hugging Face name or the folder of a BERT, RoBERTa, XLM-RoBERTa, DistilBERT
            or MiniLM. Its config sets the sizes, and any that you give must agree. None gives
            random weights.

    Returns:
        A model that gives `(N, T, dim)` features. A classifier gives `(N, classes)` logits instead,
        from each row's first token that is not padding, or `(N, T, classes)` with `per_token`.
        A checkpoint for question answering gives `(N, T, 2)`: for each token, the logits that the
        answer starts there and that it ends there.

    Examples:
        >>> model = fl.models.bert(vocab=50, dim=16, depth=1, heads=2, classes=3)
        >>> tokens, mask = fl.batchseq([[1, 2, 3], [4]])
        >>> model(tokens, mask=mask).shape
        (2, 3)
    """
    sizes = {"vocab": vocab, "context": context, "dim": dim, "depth": depth, "heads": heads}
    fresh = {} if dim is None else {"intermediate_size": 4 * checks.integer("dim", dim)}
    return BertFamily().create(
        pretrained, sizes | {"hidden": hidden}, dropout, fresh, classes=classes, per_token=per_token
    )
