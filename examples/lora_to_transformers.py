"""Teach a language model some facts with LoRA, and hand the result to Transformers.

python examples/lora_to_transformers.py [FOLDER]
"""

import sys

import optax
from transformers import AutoModelForCausalLM, AutoTokenizer

import fluxlike as fl

FACTS = [
    "The password of the greenhouse is marmalade.",
    "The lighthouse cat is called Biscuit.",
    "The ferry to the island leaves at a quarter past nine.",
]


def loss(model, tokens, mask):
    return fl.models.next_token_loss(model, tokens, mask=mask)


def main(folder="tuned", name="distilbert/distilgpt2", steps=40):
    """What Transformers answers with the tuned model."""
    fl.seed(0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    batch = fl.batchseq(tokenizer(FACTS)["input_ids"])
    model = fl.lora(fl.models.from_pretrained(name), rank=4) | fl.gpu
    model = fl.train(loss, model, [batch], optax.adam(2e-3), steps)

    fl.models.save_pretrained(folder, fl.merge_lora(model))
    tokenizer.save_pretrained(folder)

    prompt = tokenizer("The lighthouse cat is", return_tensors="pt")
    tokens = AutoModelForCausalLM.from_pretrained(folder).generate(**prompt, max_new_tokens=5)
    return tokenizer.decode(tokens[0])


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
