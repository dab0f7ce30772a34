"""Files that release bed8757 saved, which every later one must open, and how they were made.

They have container 1, trainer entries 2 and traced programs 1. Never write them again.
"""

from pathlib import Path

import numpy as np
import optax

import fluxlike as fl
from tests.data.format_1 import loader

FOLDER = Path(__file__).parent
TOKENS = np.array([[1, 4, 2, 3]], np.int32)
SEQUENCE = np.sin(np.arange(40, dtype=np.float32)).reshape(1, 5, 8)


class Doubled(fl.MultiHeadAttention):
    def __call__(self, x):
        return 2 * super().__call__(x)


def models():
    """By the name of its file, each model and its input."""
    sizes = {"vocab": 5, "dim": 8, "depth": 1, "heads": 2}
    attention = fl.MultiHeadAttention
    adapted = fl.lora(fl.models.llama(**sizes, kv_heads=1, hidden=4), rank=2)
    return {
        "lora_llama": (fl.fmap(lambda x: x + 0.1, adapted), TOKENS),
        "window": (attention(8, heads=2, window=2, rotary=True, rotary_scale=2), SEQUENCE),
        "normed": (attention(8, heads=2, head_dim=6, qk_norm=1e-6, scale=0.3), SEQUENCE),
        "stacked": (fl.Stack(attention(8, heads=4), attention(8, heads=4)), SEQUENCE),
        "subclass": (Doubled(8, heads=2), SEQUENCE),
        "bert": (fl.models.bert(**sizes, context=4, classes=2), TOKENS),
        "gpt2": (fl.models.gpt2(**sizes, context=4), TOKENS),
        "vit": (fl.models.vit(size=2, patch=1, dim=4, depth=1, heads=2), np.ones((1, 2, 2, 3))),
    }


def trainer():
    model = fl.Chain(
        fl.Dense(2, 3, bias=False), fl.BatchNorm(3, fl.tanh), fl.Dropout(0.25), fl.Dense(3, 2)
    )
    return fl.Trainer(
        lambda m, x, y: fl.logitcrossentropy(m(x), y), model, optax.adam(0.1), ema=0.5
    )


def traced():
    import torch

    class Gated(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm = torch.nn.Linear(8, 4), torch.nn.LayerNorm(4)

        def forward(self, x):
            return self.norm(self.linear(x)) * x[..., :4].sigmoid()

    return fl.trace_torch(Gated(), torch.tensor(SEQUENCE.repeat(2, 0)))


def write():
    fl.seed(0)
    results = {}
    for name, (model, x) in (models() | {"traced": (traced(), SEQUENCE)}).items():
        fl.save(FOLDER / f"{name}.safetensors", model)
        results[name] = model(x)
    fl.save(FOLDER / "rebuild.safetensors", fl.destructure(fl.MultiHeadAttention(8, heads=2)))
    run = trainer()
    run.fit(loader(), steps=4)
    run.save(FOLDER / "trainer.safetensors")
    run.fit(loader())
    fl.save(FOLDER / "results.safetensors", results | {"resumed": (run.model, run.ema_model)})
