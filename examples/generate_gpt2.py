"""Continue a text with GPT-2, one token at a time, through its key-value cache.

python examples/generate_gpt2.py "The best thing about Julia is"
"""

import functools
import sys

import jax
import jax.numpy as jnp
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import fluxlike as fl


@functools.partial(jax.jit, static_argnames=("count", "temperature"))
def generate(model, prompt, key, *, count, temperature):
    """The `count` tokens that follow each row of `prompt`. Temperature 0 takes the likeliest."""

    def step(carry, key):
        logits, caches = carry
        token = (
            jax.random.categorical(key, logits / temperature) if temperature else logits.argmax(-1)
        )
        logits, caches = model.decode(token[:, None], caches)
        return (logits[:, -1], caches), token

    logits, caches = model.decode(prompt, model.cache(len(prompt), prompt.shape[1] + count))
    _, tokens = jax.lax.scan(step, (logits[:, -1], caches), jax.random.split(key, count))
    return tokens.T


def main(text="Alan Turing was", *, count=40, temperature=0.8, name="openai-community/gpt2"):
    """The text with `count` more tokens."""
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # needed from tokenizers 1.0 on
        tokenizer = tokenizer.compile()
    model = fl.models.gpt2(pretrained=name) | fl.gpu
    prompt = list(tokenizer.encode(text).ids)
    room = len(model.positions.weight) - count
    if not 0 < len(prompt) <= room:
        raise SystemExit(f"the text must have 1 to {room} tokens, but has {len(prompt)}")
    key = jax.random.key(0)
    tokens = generate(model, jnp.array([prompt]), key, count=count, temperature=temperature)
    return tokenizer.decode(prompt + tokens[0].tolist())


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
