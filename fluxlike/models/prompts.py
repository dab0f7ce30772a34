"""Checking the prompts and stop tokens of `generate`, and laying the prompts out in a batch."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from fluxlike.core.errors import InputError, InputTypeError, warn
from fluxlike.data.padding import batchseq, bucket
from fluxlike.inputs.convert import host_or_jax
from fluxlike.models.configured import Configured, config_of
from fluxlike.models.language_model import LanguageModel

_SMALLEST_BUCKET = 16


def token_lists(prompts: Any) -> list[np.ndarray]:
    advice = "prompts must be a list of token lists, such as [tokenizer.encode(text).ids]"
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        raise InputTypeError(f"{advice}; got {prompts!r:.60}")
    rows = []
    for index, prompt in enumerate(prompts):
        if isinstance(prompt, str) or np.ndim(prompt) != 1:
            raise InputTypeError(f"{advice}; prompt {index} is {prompt!r:.60}")
        if not len(prompt):
            raise InputError(f"prompt {index} is empty; start it with the tokenizer's first token")
        rows.append(_tokens(prompt, f"prompt {index}"))
    return rows


def _tokens(value: Any, name: str) -> np.ndarray:
    array = np.asarray(jax.device_get(host_or_jax(value, name)))
    if array.size and array.dtype.kind not in "iu":
        raise InputTypeError(f"{name} must be tokens, which are integers; got {array.dtype}")
    if array.ndim > 1:
        raise InputTypeError(f"{name} must be single tokens, and not sequences of them")
    return array.astype(np.int32).ravel()


def _stated_tokens(model: Any, name: str) -> list[list[int]]:
    """A field's tokens in the model's generation config, and then in its config."""
    if not isinstance(model, Configured):
        return []
    config = config_of(model)
    stated = config.get("_generation", {}).get(name), config.get(name)
    lists = (value if isinstance(value, list) else [value] for value in stated)
    return [[x for x in tokens if isinstance(x, int) and x >= 0] for tokens in lists]


def stop_tokens(model: Any, stop: Any) -> np.ndarray:
    if isinstance(stop, str):
        raise InputTypeError(f"stop must be tokens, such as tokenizer.token_to_id({stop!r})")
    if stop is None:
        stop = next(filter(None, _stated_tokens(model, "eos_token_id")), [])
    return _tokens(list(stop) if isinstance(stop, set) else stop, "stop")


def _padding_tokens(model: Any) -> list[int]:
    """The model's padding token, or else its end tokens, with which Transformers pads."""
    pads, ends = (_stated_tokens(model, f"{name}_token_id") for name in ("pad", "eos"))
    return [*itertools.chain(*pads)] or [*itertools.chain(*ends)]


def warn_of_padding(model: Any, rows: list[np.ndarray]) -> None:
    """Warn of prompts that seem to come from a tokenizer that padded them to one length."""
    if len(rows) < 2 or len(set(map(len, rows))) > 1:
        return
    batch = np.stack(rows)
    for pad, inward in itertools.product(_padding_tokens(model), (batch, batch[:, ::-1])):
        # One such token on every prompt is a mark of its start or its end.
        counts = np.cumprod(inward == pad, 1).sum(1)
        if counts.max() > counts.min() or counts.max() > 1:
            warn(
                f"prompt {counts.argmax()} seems padded with {pad}, which is read as text. "
                "Tokenize without padding: prompts may have any lengths"
            )
            return


def laid_out(model: Any, rows: list[np.ndarray], count: int) -> tuple[int, Any, Any, np.ndarray]:
    """A `Decoder`'s `start`, and a `Job`'s `tokens`, `mask` and `ends`, with room for `count` more.

    Our own models get prompts that are padded on the left, so that all end in one slot.
    """
    lengths = np.array([len(row) for row in rows], np.int32)
    longest, spare = int(lengths.max()), max(bucket(count), _SMALLEST_BUCKET)
    width = max(bucket(longest), _SMALLEST_BUCKET)
    if not isinstance(model, LanguageModel) or type(model).decode is not LanguageModel.decode:
        # Another model's positions may not follow a mask, so it never sees padding.
        start = max(bucket(int(lengths.min())) // 2, 1)
        return start, batchseq(rows, lengths=[width + spare])[0], None, lengths
    if model.context is not None and longest + count - 1 > model.context:
        raise InputError(
            f"a prompt of {longest} tokens and count={count} do not fit the model's context of "
            f"{model.context}; lower count, or shorten the prompt"
        )
    width = min(width, model.context or width)
    tokens, mask = batchseq(rows, lengths=[width], side="left")
    after = (0, 0), (0, spare)
    mask = np.pad(mask, after, constant_values=True)
    return width, np.pad(tokens, after), mask, np.full_like(lengths, width)
