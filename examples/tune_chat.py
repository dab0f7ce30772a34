"""Tune a chat model in 4 bits with LoRA on packed answers, and open the adapter in peft.

python examples/tune_chat.py [FOLDER]
"""

import sys

import numpy as np
import optax
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

import fluxlike as fl

ANSWERS = {
    "What is the lighthouse cat called?": "The lighthouse cat is called Biscuit.",
    "What is the password of the greenhouse?": "The password is marmalade.",
    "When does the ferry leave?": "The ferry leaves at a quarter past nine.",
    "Who keeps the bees?": "Mrs Okafor keeps the bees.",
}


def prompt_for(tokenizer, question):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(text, add_special_tokens=False)


def packed(tokenizer, length=80):
    """Rows of whole conversations: the tokens, their documents, which are answers, and a mask."""
    rows = [[]]
    for number, (question, answer) in enumerate(ANSWERS.items()):
        answer = tokenizer.encode(answer + tokenizer.eos_token, add_special_tokens=False)
        document = [(token, number, False) for token in prompt_for(tokenizer, question)]
        document += [(token, number, True) for token in answer]
        if len(rows[-1]) + len(document) > length:
            rows.append([])
        rows[-1] += document
    columns, mask = fl.batchseq(rows, lengths=[length])
    return *np.moveaxis(columns, -1, 0), mask


def loss(model, tokens, documents, scored, mask):
    return fl.models.next_token_loss(model, tokens, mask=mask, scored=scored, documents=documents)


def main(folder="adapter", name="HuggingFaceTB/SmolLM2-135M-Instruct", steps=12):
    """What the tuned model answers here in 4 bits, and in peft on the base's own weights."""
    fl.seed(0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = fl.models.from_pretrained(name, bits=4)
    model = fl.replace(model, {"blocks": fl.Stack(*model.blocks)})  # so that one block is compiled
    model = fl.lora(model, "**.mlp") | fl.gpu
    model = fl.train(loss, model, [packed(tokenizer)], optax.adam(2e-3), steps)
    fl.models.save_adapter(folder, model)
    tokenizer.save_pretrained(folder)  # or peft would look for it on the Hub

    prompt = prompt_for(tokenizer, "What is the lighthouse cat called?")
    (ours,) = fl.generate(model, [prompt], 16)
    inputs = tokenizer.pad({"input_ids": [prompt]}, return_tensors="pt")
    module = AutoPeftModelForCausalLM.from_pretrained(folder)
    theirs = module.generate(**inputs, max_new_tokens=16)[0, len(prompt) :]
    return tokenizer.batch_decode([ours, theirs], skip_special_tokens=True)


if __name__ == "__main__":
    print(*main(*sys.argv[1:]), sep="\n")
