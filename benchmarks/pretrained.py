"""Published models beside Transformers: the difference in outputs, and the memory for loading.

python -m benchmarks.pretrained [NAME ...]
"""

import multiprocessing
import sys
from pathlib import Path

import jax
import numpy as np

import fluxlike as fl
from benchmarks.scaling import resident

NAMES = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "FacebookAI/roberta-base",
    "google-bert/bert-base-uncased",
    "dslim/bert-base-NER",
    "google/vit-base-patch16-224",
    "facebook/dinov2-small",
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]
TEXTS = [
    "It rained in Lisbon.",
    "The film was a good deal better than Anna had been led to expect.",
]


def loading_peak(folder):
    """How far the peak of a new process grows, in sizes of the model."""
    fl.Dense(1, 1).weight.block_until_ready()
    before = resident()
    model = fl.models.from_pretrained(folder)
    return (resident("VmHWM") - before) / sum(x.nbytes for x in jax.tree.leaves(model))


def difference(name):
    """The largest, and the largest output. Our rows are padded on the left, and theirs not."""
    import torch
    import transformers

    model, config = fl.models.from_pretrained(name), transformers.AutoConfig.from_pretrained(name)
    kind = config.architectures[0]
    module = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
    module = (module.base_model if "MaskedLM" in kind else module).requires_grad_(False)
    if hasattr(config, "image_size"):
        images = np.random.default_rng(0).standard_normal((2, 224, 224, 3), np.float32)
        ours, theirs = fl.predict(model, images), module(torch.tensor(images).movedim(3, 1))[0]
    else:
        rows = transformers.AutoTokenizer.from_pretrained(name)(TEXTS)["input_ids"]
        tokens, mask = fl.batchseq(rows, side="left")
        ours = fl.read(fl.predict(model, tokens, mask=mask))
        ours = ours[mask] if ours.ndim == 3 else ours
        theirs = torch.cat([module(torch.tensor([row]))[0].flatten(0, -2) for row in rows])
    return np.abs(fl.read(ours) - theirs.numpy()).max(), theirs.abs().max().item()


def main(names):
    from huggingface_hub import hf_hub_download

    print("| Model | Largest difference | Largest output | Peak memory |\n|---|--:|--:|--:|")
    for name in names:
        gap, largest = difference(name)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            peak = pool.apply(loading_peak, [Path(hf_hub_download(name, "config.json")).parent])
        print(f"| `{name}` | {gap:.1e} | {largest:.0f} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or NAMES)
