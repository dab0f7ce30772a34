"""`generate`: continuing texts in one compiled loop."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.compiling.functions import for_model
from fluxlike.core.errors import BadValue, InputError, InputTypeError, ShapeError, public, warn
from fluxlike.core.layer import Layer
from fluxlike.core.pass_state import under_transform
from fluxlike.core.paths import flatten, substitute
from fluxlike.data.padding import batchseq, bucket
from fluxlike.distributed.placement import without_mesh
from fluxlike.inference.predict import placement_of
from fluxlike.inputs import checks
from fluxlike.inputs.convert import host_or_jax
from fluxlike.layers import Dense
from fluxlike.models.family import Configured, config_of
from fluxlike.models.transformer import LanguageModel
from fluxlike.runtime import tuning
from fluxlike.runtime.seeding import checked_key, raw_key

_SMALLEST_BUCKET = 16
_ROUNDING = 1e-6  # of a float32 sum of probabilities, which may fall just short of `top_p`


class _Job(NamedTuple):
    """The arguments of a generating program: all that can change without a new compilation."""

    tokens: Any  # (N, room): the prompts, and after them the new tokens
    mask: Any  # (N, room), or None if every prompt starts in the first slot
    ends: Any  # (N,): where each prompt ends
    count: Any
    stop: Any
    temperature: Any
    top_p: Any
    key_data: Any


class _State(NamedTuple):
    """What the loop carries from one token to the next."""

    at: Any  # the slot of the next token
    tokens: Any
    caches: Any
    made: Any  # (N,): how many new tokens each row has
    done: Any
    broken: Any  # (N,): whether a row's logits were not finite


@dataclasses.dataclass(frozen=True)
class _Loop:
    """The program that generates. It reads `start` slots at once, and then one at a time."""

    start: int
    samples: bool
    top_k: int | None
    nucleus: bool
    decoding: tuning.Decoding

    def __call__(self, model: Any, job: _Job) -> jax.Array:
        batch, room = job.tokens.shape
        no_rows = jnp.zeros(batch, bool)
        state = _State(
            at=jnp.int32(self.start),
            tokens=job.tokens,
            caches=model.cache(batch, room),
            made=jnp.zeros(batch, jnp.int32),
            done=no_rows,
            broken=no_rows,
        )
        state = self._advance(model, job, state, self.start)
        in_loop = _stored_transposed(model, self.decoding.transposed_size if batch == 1 else 0)

        def step(_: Any, state: _State) -> _State:
            return self._advance(in_loop(), job, state, 1)

        state = jax.lax.while_loop(
            lambda state: ~state.done.all(),
            lambda state: jax.lax.fori_loop(0, self.decoding.steps_a_check, step, state),
            state,
        )
        # One array, since each read from a GPU has a fixed cost. A row starts with its count of
        # new tokens, or with -1 if its logits were not finite.
        return jnp.column_stack([jnp.where(state.broken, -1, state.made), state.tokens])

    def _advance(self, model: Any, job: _Job, state: _State, length: int) -> _State:
        fed = jax.lax.dynamic_slice_in_dim(state.tokens, state.at - length, length, 1)
        options = {} if job.mask is None else {"mask": job.mask, "last": True}
        logits, caches = model.decode(fed, state.caches, **options)
        if jnp.ndim(logits) != 3:
            raise ShapeError(f"decode must give (N, T, vocab) logits, got {jnp.shape(logits)}")
        logits = logits[:, -1].astype(jnp.promote_types(logits.dtype, jnp.float32))
        key = jax.random.fold_in(checked_key(job.key_data), state.at)
        writes = (state.at >= job.ends) & ~state.done
        old = jax.lax.dynamic_index_in_dim(state.tokens, state.at, 1, keepdims=False)
        token = jnp.where(writes, self._choose(logits, job, key).astype(jnp.int32), old)
        made = state.made + writes
        # Minus infinity only rules a token out.
        broken = state.broken | (~state.done & ~(logits < jnp.inf).all(-1))
        stops = writes & (token[:, None] == job.stop[None]).any(1)
        tokens = jax.lax.dynamic_update_index_in_dim(state.tokens, token, state.at, 1)
        done = state.done | stops | broken | (made == job.count)
        return _State(state.at + 1, tokens, caches, made, done, broken)

    def _choose(self, logits: jax.Array, job: _Job, key: jax.Array) -> jax.Array:
        if not self.samples:
            return logits.argmax(-1)
        logits = (logits - logits.max(-1, keepdims=True)) / job.temperature
        if self.top_k is None and not self.nucleus:
            return jax.random.categorical(key, logits)
        vocab = logits.shape[-1]
        logits, tokens = jax.lax.top_k(logits, min(self.top_k or vocab, vocab))
        if self.nucleus:
            shares = jax.nn.softmax(logits)
            needed = shares.cumsum(-1) - shares < job.top_p - _ROUNDING
            logits = jnp.where(needed.at[:, 0].set(True), logits, -jnp.inf)
        return jnp.take_along_axis(tokens, jax.random.categorical(key, logits)[:, None], 1)[:, 0]


def _stored_transposed(model: Any, size: int) -> Callable[[], Any]:
    """A function that gives the model again, from transposed copies of its weights below `size`."""
    arrays, form = flatten(model)
    copies = {
        index: jax.lax.optimization_barrier(array.T)  # or XLA would cancel the two transposes
        for index, (array, use) in enumerate(zip(arrays, form.first_uses, strict=True))
        if isinstance(use.owner, Dense) and array.ndim == 2 and array.size < size
    }
    return lambda: form.build(substitute(arrays, copies, [x.T for x in copies.values()]))


def _token_lists(prompts: Any) -> list[np.ndarray]:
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


def _padding_tokens(model: Configured) -> list[int]:
    """The model's padding token, or else its end tokens, with which Transformers pads."""
    config = config_of(model)
    for name in ("pad_token_id", "eos_token_id"):
        stated = [config.get(name), config.get("_generation", {}).get(name)]
        tokens = [x for value in stated for x in (value if isinstance(value, list) else [value])]
        if tokens := [x for x in tokens if isinstance(x, int) and x >= 0]:
            return tokens
    return []


def _warn_of_padding(model: Any, rows: list[np.ndarray]) -> None:
    if not isinstance(model, Configured) or len(rows) < 2 or len(set(map(len, rows))) > 1:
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


def _layout(model: Any, rows: list[np.ndarray], count: int) -> tuple[int, Any, Any, np.ndarray]:
    """How many slots to read at once, and a job's tokens, mask and ends."""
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


@public
def generate(
    model: Any,
    prompts: Iterable[Any],
    count: int,
    *,
    temperature: float = 0,
    top_k: int | None = None,
    top_p: float | None = None,
    stop: int | Iterable[int] | None = None,
    key: jax.Array | None = None,
) -> list[list[int]]:
    """Continue prompts with a language model, one token at a time.

    It is compiled once for each number of prompts, and for each power of two that the longest
    prompt and `count` reach. At temperature 0 a row is the same alone or in a batch, unless
    rounding decides between two tokens.

    Args:
        model: A `gpt2`, a `llama`, or any layer whose `cache(batch, length)` gives a state and
            whose `decode(tokens, state)` gives `(N, T, vocab)` logits and the next state.
        prompts: Lists of tokens, of any lengths and without padding.
        count: The most new tokens for a prompt.
        temperature: Divides the logits before a token is drawn. At 0 the likeliest is taken, and
            `top_k` or `top_p` is an error.
        top_k: Draws from only this many of the likeliest tokens. None keeps them all.
        top_p: Draws from only the fewest of the likeliest tokens that together have this share of
            the probability. It applies after `temperature` and `top_k`. None keeps them all.
        stop: A token, or several. A row ends with the first of them that comes. With None, every
            row gets `count` tokens.
        key: A JAX random key for the draws. None draws from the stream that `seed` sets.

    Returns:
        For each prompt, a list of its new tokens, without the prompt. A stop token is included.

    Examples:
        >>> model = fl.models.llama(vocab=50, dim=16, depth=1, heads=2)
        >>> [len(row) for row in fl.generate(model, [[1, 2, 3], [4]], 5)]
        [5, 5]
    """
    if not (isinstance(model, Layer) and hasattr(model, "cache") and hasattr(model, "decode")):
        raise InputTypeError(
            "generate needs a layer with cache(batch, length) and decode(tokens, cache), such as a "
            f"gpt2 or a llama; got a {type(model).__name__}"
        )
    if under_transform():
        raise InputTypeError(
            "generate gives lists, and compiles itself; call it outside jit or vmap"
        )
    rows, count = _token_lists(prompts), checks.integer("count", count, least=0)
    samples = bool(np.float32(checks.real("temperature", temperature, 0, 1e30)) > 1e-30)
    top_k = None if top_k is None else checks.integer("top_k", top_k)
    share = 1.0 if top_p is None else checks.real("top_p", top_p, 0, 1)
    if not samples and (top_k not in (None, 1) or share < 1):
        raise InputError(
            "top_k and top_p limit a draw, and temperature=0 takes the likeliest token without "
            "one. To sample, pass temperature=1; otherwise leave them out"
        )
    if isinstance(stop, str):
        raise InputTypeError(f"stop must be tokens, such as tokenizer.token_to_id({stop!r})")
    stops = _tokens([] if stop is None else list(stop) if isinstance(stop, set) else stop, "stop")
    if not rows or not count:
        return [[] for _ in rows]
    _warn_of_padding(model, rows)
    start, tokens, mask, ends = _layout(model, rows, count)
    key_data = raw_key(key) if samples else np.zeros(2, np.uint32)
    numbers = np.int32(count), stops, np.float32(temperature), np.float32(share)
    job, place = _Job(tokens, mask, ends, *numbers, key_data), placement_of(model)
    decoding = tuning.decoding_for(jax.tree.leaves(model))
    loop = _Loop(start, samples, top_k if samples else None, samples and share < 1, decoding)
    with without_mesh():
        model = place.inward(model) if place else model
        run = for_model(loop, model, job, options=tuning.Compiler(decoding.options))
        result = jax.device_get(run(model, job))
        if (result[:, 0] < 0).any():
            for index, row in enumerate(rows):
                try:
                    model.decode(row[None], model.cache(1, len(row)))  # names a token out of range
                except BadValue as error:
                    raise InputError(f"prompt {index} is refused when run alone: {error}") from None
            raise InputError(
                "the logits are not finite: the weights hold NaN, float16 overflowed, or the text "
                "is longer than the model allows"
            )
    pairs = zip(result, ends, strict=True)
    return [row[1 + end : 1 + end + row[0]].tolist() for row, end in pairs]
