"""`generate` and `stream`: continuing texts."""

import inspect
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from fluxlike.compiling import conditions
from fluxlike.compiling.functions import Compiled, for_model
from fluxlike.core.errors import BadValue, InputError, InputTypeError, public
from fluxlike.core.layer import Layer
from fluxlike.core.pass_state import under_transform
from fluxlike.distributed.placement import without_mesh
from fluxlike.inference.predict import placement_of
from fluxlike.inputs import checks
from fluxlike.models.decoding import BAD_EDIT, Decoder, Job, Process, Progress, Stage
from fluxlike.models.prompts import laid_out, stop_tokens, token_lists, warn_of_padding
from fluxlike.runtime import tuning
from fluxlike.runtime.seeding import raw_key


class _Request(NamedTuple):
    """Checked prompts and options, as the programs take them."""

    model: Any
    rows: list[np.ndarray]
    decoder: Decoder
    job: Job

    def program(self, method: Any, *args: Any) -> Compiled:
        options = tuning.Compiler(self.decoder.decoding.options)
        return for_model(Stage(method, self.decoder), self.model, *args, options=options)

    def progress(self, packed: jax.Array) -> list[Progress]:
        rows = zip(jax.device_get(packed), self.job.ends.tolist(), strict=True)
        return [Progress.of(row, end, self.job.tokens.shape[1]) for row, end in rows]

    def check(self, found: list[Progress]) -> None:
        """Raise the reason, if a row had no logits to choose by."""
        if not (faults := {row.fault for row in found} - {0}):
            return
        if faults == {BAD_EDIT}:
            raise InputError(
                "process gave NaN or infinity, or ruled out every token of a row. Leave each row "
                "one finite logit, such as a stop token's"
            )
        for index, row in enumerate(self.rows):
            try:
                with without_mesh():  # this names a token out of range
                    self.model.decode(row[None], self.model.cache(1, len(row)))
            except BadValue as error:
                raise InputError(f"prompt {index} is refused when run alone: {error}") from None
        raise InputError(
            "the logits are not finite: the weights hold NaN, float16 overflowed, or the text "
            "is longer than the model allows"
        )


def _request(
    model: Any,
    rows: list[np.ndarray],
    count: int,
    *,
    temperature: float,
    top_k: int | None,
    top_p: float | None,
    stop: Any,
    repetition_penalty: float,
    process: Process | None,
    logprobs: bool,
    key: jax.Array | None,
) -> _Request | None:
    """Check the options of `generate`. The result is None if no token is asked for."""
    count, stops = checks.integer("count", count, least=0), stop_tokens(model, stop)
    samples = bool(np.float32(checks.real("temperature", temperature, 0, 1e30)) > 1e-30)
    top_k = None if top_k is None else checks.integer("top_k", top_k)
    share = 1.0 if top_p is None else checks.real("top_p", top_p, 0, 1)
    if not samples and (top_k not in (None, 1) or share < 1):
        raise InputError(
            "top_k and top_p limit a draw, and temperature=0 takes the likeliest token without "
            "one. To sample, pass temperature=1; otherwise leave them out"
        )
    if not 1e-6 <= (penalty := checks.real("repetition_penalty", repetition_penalty)) <= 1e6:
        raise InputError(
            f"repetition_penalty is a factor, such as 1.2, and 1 is none; got {penalty}"
        )
    process = None if process is None else checks.function("process", process)
    logprobs = checks.flag("logprobs", logprobs)
    if not rows or not count:
        return None
    warn_of_padding(model, rows)
    start, tokens, mask, ends = laid_out(model, rows, count)
    job = Job(
        tokens=tokens,
        mask=mask,
        ends=ends,
        count=np.int32(count),
        stop=stops,
        temperature=np.float32(temperature),
        top_p=np.float32(share),
        penalty=None if penalty == 1 else np.float32(penalty),
        key_data=raw_key(key) if samples else np.zeros(2, np.uint32),
    )
    decoding = tuning.decoding_for(jax.tree.leaves(model))
    top_k, nucleus = top_k if samples else None, samples and share < 1
    decoder = Decoder(start, samples, top_k, nucleus, process, logprobs, decoding)
    if place := placement_of(model):
        with without_mesh():
            model = place.inward(model)
    return _Request(model, rows, decoder, job)


def _check_call(name: str, model: Any) -> None:
    if not (isinstance(model, Layer) and hasattr(model, "cache") and hasattr(model, "decode")):
        raise InputTypeError(
            f"{name} needs a layer with cache(batch, length) and decode(tokens, cache), such as a "
            f"gpt2 or a llama; got a {type(model).__name__}"
        )
    if under_transform():
        raise InputTypeError(
            f"{name} gives Python's numbers, and compiles itself; call it outside jit or vmap"
        )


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
    repetition_penalty: float = 1,
    process: Process | None = None,
    logprobs: bool = False,
    key: jax.Array | None = None,
) -> Any:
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
        stop: A token, or several. A row ends with the first of them that comes. None means a
            pretrained model's own end tokens, and `()` never stops.
        repetition_penalty: Above 1, makes less likely each token that a row has, in its prompt too.
            It divides a positive logit and multiplies a negative one, as in Transformers.
        process: A JAX function `process(logits, tokens, mask)` that gives new `(N, vocab)` logits,
            after the penalty and before the temperature. Minus infinity rules a token out.
            `tokens` and `mask` are `(N, room)`, and `mask` marks each row's tokens so far.
        logprobs: Whether to give each new token's log-probability too. It is the model's own,
            before the penalty, `process`, `temperature`, `top_k` and `top_p`.
        key: A JAX random key for the draws. None draws from the stream that `seed` sets.

    Returns:
        For each prompt, a list of its new tokens, without the prompt. A stop token is included.
        With `logprobs`, a pair of those rows and a list of scores for each.

    Examples:
        >>> model = fl.models.llama(vocab=50, dim=16, depth=1, heads=2)
        >>> [len(row) for row in fl.generate(model, [[1, 2, 3], [4]], 5)]
        [5, 5]
    """
    _check_call("generate", model)
    rows = token_lists(prompts)
    request = _request(
        model,
        rows,
        count,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        stop=stop,
        repetition_penalty=repetition_penalty,
        process=process,
        logprobs=logprobs,
        key=key,
    )
    found = [Progress([], [], True, 0) for _ in rows]
    if request:
        with without_mesh():
            found = request.progress(
                request.program(Decoder.whole, request.job)(request.model, request.job)
            )
        request.check(found)
    tokens = [row.tokens for row in found]
    return (tokens, [row.scores for row in found]) if logprobs else tokens


def _runs(request: _Request) -> Iterator[jax.Array]:
    """The progress after each run of steps. Asking for one starts it, and does not wait."""
    (model, _, decoder, job), further = request, dict[tuple, Compiled]()
    with without_mesh():
        packed, state, rest = request.program(Decoder.first, job)(model, job)
    yield packed
    weights = jax.tree.leaves(model)  # a program takes only leaves, so one walk serves all runs
    for _ in range(decoder.start + 1, job.ends[0] + job.count, decoder.decoding.steps_a_run):
        with without_mesh():
            if (kind := conditions.kind_of(state)) not in further:  # a mesh may lay it out anew
                further[kind] = request.program(Decoder.further, state, rest)
            packed, state = further[kind](weights, state, rest)
        yield packed


def _streamed(request: _Request) -> Iterator[Any]:
    runs, given = _runs(request), 0
    # The device works on the next run while this one is read. The first token does not wait for it.
    started = [next(runs)]
    while started:
        (found,) = request.progress(started.pop(0))
        new = zip(found.tokens, found.scores, strict=True) if found.scores else found.tokens
        yield from itertools.islice(new, given, None)
        request.check([found])
        if found.done:
            return
        given = len(found.tokens)
        started += itertools.islice(runs, 2 - len(started))


@public
def stream(model: Any, prompt: Any, count: int, **options: Any) -> Iterator[Any]:
    """Continue one prompt, and yield each new token as it comes.

    The tokens are those that `generate` gives for this prompt alone, with the same options and key.
    Work ends soon after you stop asking.

    Args:
        model: A language model, as for `generate`.
        prompt: One list of tokens.
        count: The most new tokens.
        **options: Any of `generate`'s, such as `temperature`, `stop` and `key`.

    Returns:
        An iterator of tokens. With `logprobs`, it gives `(token, score)` pairs.

    Examples:
        >>> model = fl.models.llama(vocab=50, dim=16, depth=1, heads=2)
        >>> list(fl.stream(model, [1, 2, 3], 5)) == fl.generate(model, [[1, 2, 3]], 5)[0]
        True
    """
    _check_call("stream", model)
    is_series = isinstance(prompt, Collection) and not isinstance(prompt, str | Mapping)
    if not is_series or (len(prompt) and np.ndim(next(iter(prompt)))):
        raise InputTypeError(
            "stream takes one prompt as a list of tokens, such as tokenizer.encode(text); got "
            f"{prompt!r:.60}. For several prompts, use generate"
        )
    defaults = inspect.unwrap(generate).__kwdefaults__
    if unknown := options.keys() - defaults.keys():
        raise InputTypeError(
            f"stream has no option {min(unknown)}=; it takes {', '.join(defaults)}"
        )
    request = _request(model, token_lists([prompt]), count, **defaults | options)
    return _streamed(request) if request else iter(())
