"""Sizes and prompts for small language models."""

import fluxlike as fl
from tests.helpers import randn

SIZES = {"vocab": 19, "context": 24, "dim": 16, "depth": 2, "heads": 2}
PROMPTS = [[3, 1, 4, 1, 5, 9, 2, 6, 5], [7], [2, 7, 1, 8]]


def worn(model):
    """With weights so large that each token depends on all before it."""
    arrays = fl.read(fl.state(model))
    changes = {path: x + randn(*x.shape, seed=i) / 2 for i, (path, x) in enumerate(arrays.items())}
    return fl.replace(model, changes)
