"""The programs that generate tokens: all of them in one loop, or a few at each call."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.core.errors import ShapeError
from fluxlike.core.paths import flatten, substitute
from fluxlike.kernels.largest import top_k
from fluxlike.layers import Dense
from fluxlike.models.quantized import QuantizedDense
from fluxlike.runtime import tuning
from fluxlike.runtime.seeding import checked_key

_ROUNDING = 1e-6  # of a float32 sum of probabilities, which may fall just short of `top_p`
BAD_MODEL, BAD_EDIT = 1, 2  # why a row had no logits to choose by

Process = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


class Job(NamedTuple):
    """The arguments of a generating program: all that can change without a new compilation."""

    tokens: Any  # (N, room): the prompts, and after them the new tokens
    mask: Any  # (N, room), or None if every prompt starts in the first slot
    ends: Any  # (N,): where each prompt ends
    count: Any
    stop: Any
    temperature: Any
    top_p: Any
    penalty: Any  # or None
    key_data: Any


class _State(NamedTuple):
    """What the loop carries from one token to the next."""

    at: Any  # the slot of the next token
    tokens: Any
    scores: Any  # (N, room), or None if they are not asked for
    caches: Any
    made: Any  # (N,): how many new tokens each row has
    done: Any
    fault: Any  # (N,): 0, `BAD_MODEL` or `BAD_EDIT`

    def packed(self) -> jax.Array:
        """A `Progress` as one array, since each read from a GPU has a fixed cost."""
        parts = [self.made, self.done.astype(jnp.int32), self.fault, self.tokens]
        if self.scores is not None:
            parts.append(jax.lax.bitcast_convert_type(self.scores, jnp.int32))
        return jnp.column_stack(parts)


class Progress(NamedTuple):
    """A row's new tokens so far, on the host."""

    tokens: list[int]
    scores: list[float]
    done: bool
    fault: int

    @classmethod
    def of(cls, packed: np.ndarray, end: int, room: int) -> "Progress":
        (made, done, fault), rest = packed[:3].tolist(), packed[3:]
        new = slice(end, end + made)
        scores = rest[room:][new].copy().view(np.float32)
        return cls(rest[new].tolist(), scores.tolist(), bool(done), fault)


def _penalised(logits: jax.Array, tokens: jax.Array, mask: jax.Array, penalty: Any) -> jax.Array:
    """Each token that a row already has is made less likely, as in Transformers."""
    rows, vocab = jnp.arange(len(logits))[:, None], logits.shape[1]
    seen = jnp.zeros(logits.shape, bool).at[rows, jnp.where(mask, tokens, vocab)]
    lowered = jnp.where(logits < 0, logits * penalty, logits / penalty)
    return jnp.where(seen.set(True, mode="drop"), lowered, logits)


def _are_usable(logits: jax.Array) -> jax.Array:
    """Whether each row can be chosen from: it has no NaN or plus infinity, and a finite logit."""
    return (logits < jnp.inf).all(-1) & (logits > -jnp.inf).any(-1)


@dataclasses.dataclass(frozen=True)
class Decoder:
    """How tokens are chosen. It reads `start` slots at once, and then one at a time."""

    start: int
    samples: bool
    top_k: int | None
    nucleus: bool
    process: Process | None
    logprobs: bool
    decoding: tuning.Decoding

    def whole(self, model: Any, job: Job) -> jax.Array:
        """The packed progress after the last token: the whole of `generate`."""
        state, copies = self._begin(model, job)
        return jax.lax.while_loop(
            lambda state: ~state.done.all(),
            lambda state: self._steps(self.decoding.steps_a_check, model, copies, job, state),
            state,
        ).packed()

    def first(self, model: Any, job: Job) -> tuple:
        """The start of `stream`: the packed progress, the state, and `further`'s `rest`."""
        state, copies = self._begin(model, job)
        return state.packed(), state, (copies, job)

    def further(self, model: Any, state: _State, rest: tuple[dict, Job]) -> tuple:
        """The packed progress and the state, a few tokens later."""
        state = self._steps(self.decoding.steps_a_run, model, *rest, state)
        return state.packed(), state

    def _begin(self, model: Any, job: Job) -> tuple[_State, dict[int, jax.Array]]:
        batch, room = job.tokens.shape
        state = _State(
            at=jnp.int32(self.start),
            tokens=job.tokens,
            scores=jnp.zeros((batch, room), jnp.float32) if self.logprobs else None,
            caches=model.cache(batch, room),
            made=jnp.zeros(batch, jnp.int32),
            done=jnp.zeros(batch, bool),
            fault=jnp.zeros(batch, jnp.int32),
        )
        state = self._advance(model, job, state, self.start)
        return state, _transposed(model, self.decoding.transposed_size if batch == 1 else 0)

    def _steps(self, count: int, model: Any, copies: dict, job: Job, state: _State) -> _State:
        def step(_: Any, state: _State) -> _State:
            return self._advance(_in_loop(model, copies, state.at), job, state, 1)

        return jax.lax.fori_loop(0, count, step, state)

    def _advance(self, model: Any, job: Job, state: _State, length: int) -> _State:
        """Read the `length` slots before `state.at`, and choose the token for that slot."""
        fed = jax.lax.dynamic_slice_in_dim(state.tokens, state.at - length, length, 1)
        options = {} if job.mask is None else {"mask": job.mask, "last": True}
        logits, caches = model.decode(fed, state.caches, **options)
        if jnp.ndim(logits) != 3:
            raise ShapeError(f"decode must give (N, T, vocab) logits, got {jnp.shape(logits)}")
        logits = logits[:, -1].astype(jnp.promote_types(logits.dtype, jnp.float32))
        edited = self._edited(logits, job, state)
        key = jax.random.fold_in(checked_key(job.key_data), state.at)
        token = self._choose(edited, job, key).astype(jnp.int32)

        writes = (state.at >= job.ends) & ~state.done
        fault = jnp.where(state.done | _are_usable(logits), state.fault, BAD_MODEL)
        if edited is not logits:
            fault = jnp.where(writes & (fault == 0) & ~_are_usable(edited), BAD_EDIT, fault)
        writes &= fault == 0

        def written(array: jax.Array, new: jax.Array) -> jax.Array:
            old = jax.lax.dynamic_index_in_dim(array, state.at, 1, keepdims=False)
            new = jnp.where(writes, new.astype(old.dtype), old)
            return jax.lax.dynamic_update_index_in_dim(array, new, state.at, 1)

        scores, made = None, state.made + writes
        if self.logprobs:
            own = jnp.take_along_axis(jax.nn.log_softmax(logits), token[:, None], 1)
            scores = written(state.scores, own[:, 0])
        stops = writes & (token[:, None] == job.stop[None]).any(1)
        done = state.done | stops | (fault > 0) | (made == job.count)
        return _State(state.at + 1, written(state.tokens, token), scores, caches, made, done, fault)

    def _edited(self, logits: jax.Array, job: Job, state: _State) -> jax.Array:
        known = jnp.arange(state.tokens.shape[1])[None] < state.at
        known = (
            jnp.broadcast_to(known, state.tokens.shape) if job.mask is None else known & job.mask
        )
        if job.penalty is not None:
            logits = _penalised(logits, state.tokens, known, job.penalty)
        if self.process is None:
            return logits
        edited = self.process(logits, state.tokens, known)
        if (shape := getattr(edited, "shape", edited)) != logits.shape or edited.dtype == bool:
            raise ShapeError(
                f"process must return logits of the shape that it gets, {logits.shape}; got "
                f"{shape!r:.60}. To rule tokens out, return jnp.where(allowed, logits, -jnp.inf)"
            )
        return jnp.asarray(edited, logits.dtype)

    def _choose(self, logits: jax.Array, job: Job, key: jax.Array) -> jax.Array:
        if not self.samples:
            return logits.argmax(-1)
        logits = (logits - logits.max(-1, keepdims=True)) / job.temperature
        if self.top_k is None and not self.nucleus:
            return jax.random.categorical(key, logits)
        vocab = logits.shape[-1]
        logits, tokens = top_k(logits, min(self.top_k or vocab, vocab))
        if self.nucleus:
            shares = jax.nn.softmax(logits)
            needed = shares.cumsum(-1) - shares < job.top_p - _ROUNDING
            logits = jnp.where(needed.at[:, 0].set(True), logits, -jnp.inf)
        return jnp.take_along_axis(tokens, jax.random.categorical(key, logits)[:, None], 1)[:, 0]


@dataclasses.dataclass(frozen=True)
class Stage:
    """One of a decoder's methods, as a function that is equal for equal decoders."""

    method: Callable[..., Any]
    decoder: Decoder

    @property
    def is_built_in(self) -> bool:
        return self.decoder.process is None

    def __call__(self, *args: Any) -> Any:
        return self.method(self.decoder, *args)


def _transposed(model: Any, size: int) -> dict[int, jax.Array]:
    """Transposed copies of the weights below `size`, by their index."""
    arrays, form = flatten(model)
    return {
        index: jax.lax.optimization_barrier(array.T)  # or XLA would cancel the two transposes
        for index, (array, use) in enumerate(zip(arrays, form.first_uses, strict=True))
        if isinstance(use.owner, Dense) and array.ndim == 2 and array.size < size
    }


def _in_loop(model: Any, copies: dict[int, jax.Array], step: jax.Array) -> Any:
    """The model for one step, whose weights are read from their transposed `copies`, if any.

    Quantised weights are made to depend on the step. Otherwise XLA would widen them all before the
    loop, and keep them wide.
    """
    arrays, form = flatten(model)
    narrow = [
        index
        for index, use in enumerate(form.first_uses)
        if isinstance(use.owner, QuantizedDense) and arrays[index].dtype.itemsize == 1
    ]
    arrays = substitute(arrays, narrow, [_dependent_on(arrays[index], step) for index in narrow])
    return form.build(substitute(arrays, copies, [copy.T for copy in copies.values()]))


def _dependent_on(array: jax.Array, step: jax.Array) -> jax.Array:
    return jax.lax.optimization_barrier((array, step))[0]
