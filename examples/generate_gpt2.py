"""Continue a text with GPT-2, or with another pretrained language model.

python examples/generate_gpt2.py "The best thing about Julia is"
"""

import sys

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import fluxlike as fl


def main(text="Alan Turing was", *, count=40, temperature=0.8, name="openai-community/gpt2"):
    """The text with up to `count` more tokens."""
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # needed from tokenizers 1.0 on
        tokenizer = tokenizer.compile()
    model = fl.models.from_pretrained(name) | fl.gpu
    prompt = list(tokenizer.encode(text).ids)
    (tokens,) = fl.generate(model, [prompt], count, temperature=temperature)
    return tokenizer.decode(prompt + tokens)


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
