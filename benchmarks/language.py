"""The rows of language models through fluxlike: generating, streaming and LoRA."""

import itertools

import jax.numpy as jnp
import numpy as np
import optax

import fluxlike as fl
from benchmarks.tasks import LEARNING_RATE, LORA, NEW_TOKENS, PROMPT, SAMPLING, Contender
from benchmarks.with_fluxlike import _count, _first_of_many, _mover, _peak


def _loaded(task):
    return fl.models.from_pretrained(task.pretrained, dtype=jnp.bfloat16) | _mover(task)


def _tokens(task, make, bits=None):
    """`make(model)` gives one row of new tokens."""
    model = _loaded(task)
    parameters = _count(model)
    model = fl.quantize(model, bits=bits) if bits else model

    def run(count):
        for _ in range(count // NEW_TOKENS):
            assert len(make(model)) == NEW_TOKENS

    def probe():
        run(NEW_TOKENS)
        return float(abs(fl.read(fl.predict(model, [PROMPT])).astype(np.float32)).mean())

    return Contender(parameters, probe, run, granule=NEW_TOKENS)


def generate(task, bits=None):
    prompts, options = task.prompts(), SAMPLING.get(task.row, {})
    return _tokens(task, lambda m: fl.generate(m, prompts, NEW_TOKENS, stop=(), **options)[0], bits)


def generate_in_8_bits(task):
    return generate(task, 8)


def stream(task):
    return _tokens(task, lambda model: list(fl.stream(model, PROMPT, NEW_TOKENS, stop=())))


def lora(task):
    model = fl.lora(_loaded(task), **LORA)
    trainer = fl.Trainer(fl.models.next_token_loss, model, optax.adam(LEARNING_RATE))
    batches = _mover(task)(task.texts())

    def run(steps):
        for tokens in itertools.islice(itertools.cycle(batches), steps):
            trainer.step(tokens)
        trainer.sync()

    return Contender(
        _count(model), lambda: _first_of_many(trainer, batches[0]), run, fewest=8, peak_bytes=_peak
    )
