"""What 8 and 4 bits cost a language model in perplexity, and what they save while it loads.

python -m benchmarks.quantised [TEXT_FILE ...]
"""

import math
import multiprocessing
import pydoc_data.topics
import sys
from importlib import resources
from pathlib import Path

import jax
import numpy as np
from huggingface_hub import hf_hub_download

import fluxlike as fl
from benchmarks.scaling import resident

NAME, ROWS, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 512


def installed_texts():
    """English that needs no download."""
    descriptions = sorted(resources.files("sklearn.datasets.descr").iterdir())
    return {
        "Python's language reference": "\n".join(pydoc_data.topics.topics.values()),
        "scikit-learn's notes on its data sets": "\n".join(
            path.read_text() for path in descriptions if path.suffix == ".rst"
        ),
    }


def loading(folder, bits):
    """In a new process: the bytes of the model, and how far the peak grows while it loads."""
    fl.Dense(1, 1).weight.block_until_ready()
    before = resident()
    model = fl.models.from_pretrained(folder, bits=bits)
    return sum(x.nbytes for x in jax.tree.leaves(model)), resident("VmHWM") - before


def perplexity(model, rows):
    return math.exp(fl.evaluate(fl.models.next_token_loss, model, fl.DataLoader(rows, 2)))


def main(files):
    from transformers import AutoTokenizer  # and not in the process that is measured

    texts = {Path(file).name: Path(file).read_text() for file in files} or installed_texts()
    tokenizer, rows = AutoTokenizer.from_pretrained(NAME), {}
    for name, text in texts.items():
        tokens = tokenizer(text, verbose=False)["input_ids"]
        whole = np.array(tokens[: len(tokens) // LENGTH * LENGTH]).reshape(-1, LENGTH)
        rows[name] = whole[:: max(len(whole) // ROWS, 1)][:ROWS]  # spread over the text
    hf_hub_download(NAME, "model.safetensors")
    folder, exact = Path(hf_hub_download(NAME, "config.json")).parent, {}
    print(f"| Weights | Model | Growth while loading | {' | '.join(rows)} |")
    print("|---|" + "--:|" * (2 + len(rows)))
    for bits in (None, 8, 4):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            cells = [f"{size / 2**20:.0f} MiB" for size in pool.apply(loading, [folder, bits])]
        model = fl.models.from_pretrained(folder, bits=bits)
        for name, tokens in rows.items():
            found = perplexity(model, tokens)
            change = found / exact.setdefault(name, found) - 1
            cells.append(f"{found:.2f}, {change:+.1%}" if bits else f"{found:.2f}")
        print(f"| {f'{bits} bits' if bits else 'float32'} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
