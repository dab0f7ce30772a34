"""Sizes and prompts for small language models."""

import numpy as np

import fluxlike as fl
from tests.helpers import randn

SIZES = {"vocab": 19, "context": 24, "dim": 16, "depth": 2, "heads": 2}
PROMPTS = [[3, 1, 4, 1, 5, 9, 2, 6, 5], [7], [2, 7, 1, 8]]
# Packed rows, with padding before, within, between and after their documents.
TOKENS = np.random.default_rng(0).integers(19, size=(3, 9))
DOCUMENTS = np.array(
    [[0, 0, 0, 1, 1, 1, 1, 2, 2], [5, 7, 7, 0, 7, 5, 5, 5, 7], [3, 3, 3, 9] + [1] * 5]
)
MASK = np.array([[1] * 9, [0, 1, 1, 0, 1, 1, 1, 1, 0], [1, 1, 1, 0, 1, 1, 0, 0, 0]], bool)
SCORED = np.array([[1, 0, 1, 1, 0, 1, 1, 1, 1], [1] * 9, [0, 1, 0, 1, 1, 1, 1, 1, 1]], bool)


def unpacked(array, mask=MASK, documents=DOCUMENTS):
    """Each document in a row of its own, padded on the right, and the mask for that."""
    rows = zip(array, mask, documents, strict=True)
    return fl.batchseq(
        [x[kept & (ids == i)] for x, kept, ids in rows for i in dict.fromkeys(ids[kept])]
    )


def unpacked_loss(model):
    """The loss of the packed rows, from all the logits of a causal pass with no keywords."""
    tokens, scored = unpacked(TOKENS)[0], unpacked(SCORED)[0]
    return fl.logitcrossentropy(model(tokens[:, :-1]), tokens[:, 1:], mask=scored[:, 1:])


def worn(model):
    """With weights so large that each token depends on all before it."""
    arrays = fl.read(fl.state(model))
    changes = {path: x + randn(*x.shape, seed=i) / 2 for i, (path, x) in enumerate(arrays.items())}
    return fl.replace(model, changes)
