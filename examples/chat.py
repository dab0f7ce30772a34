"""Chat with a small language model, whose answers appear as they are made.

python examples/chat.py
"""

import sys

import numpy as np
from transformers import AutoTokenizer, TextStreamer

import fluxlike as fl


def main(questions=sys.stdin, name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    """The conversation, with an answer to each question."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model, messages = fl.models.from_pretrained(name) | fl.gpu, []
    printer = TextStreamer(tokenizer, skip_special_tokens=True)  # it waits for whole words
    print("Ask something, and press Enter.")
    for question in questions:
        messages.append({"role": "user", "content": question.strip()})
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        prompt, answer = tokenizer.encode(text, add_special_tokens=False), []
        # The model's own end token stops it at the end of its turn.
        for token in fl.stream(model, prompt, 256, repetition_penalty=1.1):
            printer.put(np.array([token]))
            answer.append(token)
        printer.end()
        content = tokenizer.decode(answer, skip_special_tokens=True)
        messages.append({"role": "assistant", "content": content})
    return messages


if __name__ == "__main__":
    main()
