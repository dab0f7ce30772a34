"""`next_token_loss`: a language model's training loss, in the memory of a few of its logits."""

from typing import Any

import jax
import jax.numpy as jnp

from fluxlike.compiling.plain_calls import call_function, compiled
from fluxlike.core.errors import InputTypeError, ShapeError, TrainingError, public
from fluxlike.core.tree import is_layer
from fluxlike.inputs import value_checks
from fluxlike.kernels.head_loss import head_loss
from fluxlike.layers import Chain
from fluxlike.layers.positions import checked_documents
from fluxlike.metrics import counts
from fluxlike.models.language_model import LanguageModel, tied_head
from fluxlike.models.packing import kept_tokens, next_slots
from fluxlike.models.transformer import indices

_BY_HAND = "logitcrossentropy(model(tokens[:, :-1]), tokens[:, 1:])"


def _targets(tokens: Any, mask: Any, scored: Any, documents: Any) -> tuple[jax.Array, jax.Array]:
    """For each slot, the token that comes next, and whether its loss counts."""
    kept, scored = kept_tokens(mask, tokens.shape), kept_tokens(scored, tokens.shape, "scored")
    slots = next_slots(kept)

    def following(x: Any) -> jax.Array:
        return jnp.take_along_axis(jnp.asarray(x), slots, 1, mode="clip")

    counted = kept & (slots < tokens.shape[1]) & following(scored)
    if documents is not None:
        counted &= following(documents) == documents
    return following(tokens), counted


@compiled
def _mean_loss(layer: Any, x: jax.Array, targets: jax.Array, counted: jax.Array, tied: bool) -> Any:
    """`layer` is the output layer, or the embedding that is tied to it."""
    head = tied_head(layer.weight) if tied else layer.__call__
    vocab = len(layer.weight) if tied else jax.eval_shape(head, x).shape[-1]
    good = value_checks.in_range(targets, vocab, "next token", counted)
    total, losses = head_loss(head, x, targets.astype(jnp.int32), counted)
    mean = value_checks.nan_unless(total / jnp.maximum(counted.sum(), 1), good)
    return counts.marked(mean, losses, counted, is_sum=False)


@public
def next_token_loss(
    model: Any, tokens: Any, *, mask: Any = None, scored: Any = None, documents: Any = None
) -> jax.Array:
    """The mean cross-entropy of each token, given those before it in its document.

    It equals `logitcrossentropy(model(tokens[:, :-1]), tokens[:, 1:])`, but never holds all the
    `(N, T, vocab)` logits, in the gradient either. Its exponential is the perplexity. It is a
    built-in mean, so `accumulate`, the history and `evaluate` weigh each token alike.

    Args:
        model: A `gpt2` or a `llama`, also with adapters or quantised weights. Its output layer
            is given a few positions at a time.
        tokens: `(N, T)`, not shifted. The last is only predicted, so `T` may be the context plus 1.
        mask: Booleans, `(N, T)`, that are false at padding, which is neither read nor scored.
        scored: Booleans, `(N, T)`, that are true at the tokens to predict, such as those of an
            answer. The others are still read. None scores all.
        documents: An integer id for each token, `(N, T)`, if a row packs several texts. The first
            token of each follows nothing, and is not scored.

    Returns:
        A scalar, in at least float32. It is zero if no token counts.

    Examples:
        >>> model = fl.models.llama(vocab=50, dim=16, depth=1, heads=2)
        >>> round(float(fl.models.next_token_loss(model, [[1, 2, 3, 4]], documents=[[0, 0, 1, 1]])))
        4
    """
    if not isinstance(model, LanguageModel) or type(model).__call__ is not LanguageModel.__call__:
        raise InputTypeError(
            f"next_token_loss takes a gpt2 or a llama, then tokens; got a {type(model).__name__}. "
            f"For another model, use {_BY_HAND}"
        )
    tokens = indices(tokens, mask, None)
    if (length := tokens.shape[1]) < 2:
        raise ShapeError(f"a row needs two tokens for one to follow, got shape {tokens.shape}")
    mask = None if mask is None else kept_tokens(mask, tokens.shape)
    documents = None if documents is None else checked_documents(documents, tokens.shape)
    targets, counted = call_function(_targets, tokens, mask, scored, documents)
    # The last token predicts nothing. Kernels prefer an even length, so it may be read even so.
    if length % 2 or (model.context is not None and length > model.context):
        arrays = tokens, mask, documents, targets, counted
        tokens, mask, documents, targets, counted = jax.tree.map(lambda x: x[:, :-1], arrays)
    x, tied = model._features(tokens, mask, documents), model.output is None
    head = model.tokens if tied else model.output
    try:
        return _mean_loss(head if is_layer(head) else Chain(head), x, targets, counted, tied)
    except TrainingError as error:
        raise InputTypeError(
            "next_token_loss runs the output layer in a loop, where it cannot draw or update, as "
            f"Dropout does. Put it in testmode, or use {_BY_HAND}"
        ) from error
