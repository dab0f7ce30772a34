"""How far gradients in mixed precision are from float32's, beside PyTorch's autocast.

Each row is the largest relative error, by norm, among a model's parameters. Both libraries start
from the same weights, and compare with their own float32 gradient. Then a small transformer learns
Python's own manual, byte by byte, in float32 and in bfloat16.
"""

import argparse
from pydoc_data.topics import topics

import jax
import numpy as np
import optax
import torch
from torch import nn

import fluxlike as fl

RNG = np.random.default_rng(0)
TOKENS = (np.minimum(RNG.zipf(1.2, (64, 257)), 1000) - 1).astype(np.int32)
IMAGES = RNG.standard_normal((32, 32, 32, 3), np.float32)
SCALE = 2.0**10  # float16's gradients underflow without a loss scale


class LastOutput(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


def cases():
    """For each row: our model, its twin in PyTorch, the input, and the classes."""
    tokens = TOKENS[:, :-1], TOKENS[:, 1:]
    yield (
        "Language model: Embedding, LayerNorm, two Dense",
        fl.Chain(
            fl.Embedding(1000, 64),
            fl.LayerNorm(64),
            fl.Dense(64, 128, fl.gelu),
            fl.Dense(128, 1000),
        ),
        nn.Sequential(
            nn.Embedding(1000, 64),
            nn.LayerNorm(64),
            nn.Linear(64, 128),
            nn.GELU("tanh"),
            nn.Linear(128, 1000),
        ),
        *tokens,
    )
    yield (
        "Language model: Embedding, LSTM, Dense",
        fl.Chain(fl.Embedding(1000, 32), fl.LSTM(32, 64), fl.Dense(64, 1000)),
        nn.Sequential(
            nn.Embedding(1000, 32), LastOutput(32, 64, batch_first=True), nn.Linear(64, 1000)
        ),
        *tokens,
    )
    yield (
        "Segmentation: CrossCor, BatchNorm, PReLU, CrossCor",
        fl.Chain(
            fl.CrossCor((3, 3), 3, 16, pad=1, bias=False),
            fl.BatchNorm(16),
            fl.PReLU(16),
            fl.CrossCor((3, 3), 16, 3, pad=1),
        ),
        nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1, bias=False),
            nn.BatchNorm2d(16),
            nn.PReLU(16),
            nn.Conv2d(16, 3, 3, padding=1),
        ),
        IMAGES,
        (IMAGES + np.array([1, 0, -1])).argmax(-1),
    )


def ours(model, x, y, dtype):
    """A `Trainer`'s gradient, read from a step so long that the weights' rounding is nothing."""
    trainer = fl.Trainer(
        lambda m, x, y: fl.logitcrossentropy(m(x), y), model, optax.sgd(1e6), compute_dtype=dtype
    )
    while trainer.steps == trainer.skipped:  # float16 skips steps until it has a loss scale
        trainer.step(x, y)
    before, after = fl.read((fl.state(model), fl.state(trainer.model)))
    return {path: before[path] - after[path] for path in before if "running" not in path}


def theirs(module, x, y, dtype, device):
    x, y = torch.as_tensor(x, device=device), torch.as_tensor(y, device=device).long()
    module.zero_grad()
    with torch.autocast(device, dtype, enabled=dtype is not None):
        logits = module(x.movedim(-1, 1)) if x.ndim == 4 else module(x).movedim(-1, 1)
    (SCALE * nn.functional.cross_entropy(logits.float(), y)).backward()
    return {name: p.grad.cpu().numpy() for name, p in module.named_parameters()}


def worst(half, full):
    errors = {p: np.linalg.norm(half[p] - g) / np.linalg.norm(g) for p, g in full.items()}
    path = max(errors, key=errors.get)
    return f"{errors[path]:.2%} ({path.removeprefix('layers.')})"


def curve(move, dtype, steps):
    """The mean training loss in each tenth of a run."""
    text = np.frombuffer("".join(topics.values()).encode(), np.uint8).astype(np.int32)
    windows = np.lib.stride_tricks.sliding_window_view(text, 257)
    fl.seed(0)
    trainer = fl.Trainer(
        lambda m, x: fl.logitcrossentropy(m(x[:, :-1]), x[:, 1:]),
        move(fl.models.gpt2(vocab=256, context=256, dim=128, depth=2, heads=4)),
        optax.adam(1e-3),
        compute_dtype=dtype,
    )
    starts = np.random.default_rng(0).integers(len(windows), size=(steps, 64))
    losses = fl.read([trainer.step(windows[rows]) for rows in starts])
    return np.reshape(losses, (10, -1)).mean(1)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.precision", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    on_gpu = not parser.parse_args().cpu and fl.has_gpu()
    move, device = (fl.gpu, "cuda") if on_gpu else (fl.cpu, "cpu")
    jax.config.update("jax_default_matmul_precision", "highest")
    torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(0)
    print("| Model | Type | fluxlike | PyTorch |\n|---|---|--:|--:|")
    for name, model, module, x, y in cases():
        model, module = move(fl.load_torch(model, module.state_dict())), module.to(device)
        full = ours(model, x, y, None), theirs(module, x, y, None, device)
        for kind in ("bfloat16", "float16"):
            mine = worst(ours(model, x, y, kind), full[0])
            try:
                peer = worst(theirs(module, x, y, getattr(torch, kind), device), full[1])
            except RuntimeError:
                peer = "not supported"
            print(f"| {name} | {kind} | {mine} | {peer} |", flush=True)
    for kind in ("float32", "bfloat16") if on_gpu else ():
        print(f"Loss in {kind}:", *(f"{loss:.3f}" for loss in curve(move, kind, 1000)))


if __name__ == "__main__":
    main()
