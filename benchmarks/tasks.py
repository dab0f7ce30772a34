"""The work of each row: the same data and first weights for every library."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import numpy as np

LEARNING_RATE = 3e-4
BATCH = {"mlp": 128, "loop": 128, "cnn": 128, "lstm": 64, "resnet": 256, "mobilenet": 8}
BATCH |= {"gpt2": 16, "bert": 32, "attention": 2, "sweep": 128}
BATCH |= {"lstm16": 64, "gru16": 64, "vit": 128, "llama_lora": 4}
IN_BFLOAT16 = ("resnet", "gpt2", "bert", "vit", "lstm16", "gru16")
ON_PHOTOS = ("resnet", "mobilenet", "vit")  # of uint8
RECURRENT = ("lstm", "lstm16", "gru16")
REGRESSIONS = dict.fromkeys(RECURRENT, (256, 512)) | {"attention": (8192, 768)}  # a sample's shape
MLPS = ("mlp", "call", "loop", "predict")  # the rows that share that network
LLAMA = {"vocab": 128256, "dim": 2048, "depth": 16, "heads": 32, "kv_heads": 8, "hidden": 8192}
# The rows whose model is read from Transformers' files, with its family and sizes.
PRETRAINED = {"gpt2_token": ("gpt2", {})}
PRETRAINED |= dict.fromkeys(["llama_token", "llama_rows", "llama_lora"], ("llama", LLAMA))
# In generating, a unit is one token for each prompt, in calls that add `NEW_TOKENS`.
PROMPT, NEW_TOKENS = list(range(100, 132)), 128
SAMPLING = {"llama_rows": {"temperature": 1.0, "top_k": 50}}  # Transformers' defaults for a draw
LORA = {"rank": 16, "alpha": 32}  # on every linear layer of the blocks
# MobileNetV3-Large: each block's kernel size; its widened, output and squeezed channels; whether
# it has hardswish for ReLU; and its stride.
MOBILE_BLOCKS = [
    (3, 16, 16, 0, False, 1), (3, 64, 24, 0, False, 2), (3, 72, 24, 0, False, 1),
    (5, 72, 40, 24, False, 2), (5, 120, 40, 32, False, 1), (5, 120, 40, 32, False, 1),
    (3, 240, 80, 0, True, 2), (3, 200, 80, 0, True, 1), (3, 184, 80, 0, True, 1),
    (3, 184, 80, 0, True, 1), (3, 480, 112, 120, True, 1), (3, 672, 112, 168, True, 1),
    (5, 672, 160, 168, True, 2), (5, 960, 160, 240, True, 1), (5, 960, 160, 240, True, 1),
]  # fmt: skip


@dataclasses.dataclass
class Contender:
    """One library's way of doing a row's work."""

    parameters: int
    probe: Callable[[], float]  # a training step on the first batch, or a check value; it waits
    run: Callable[[int], float | None]  # that many units of work; it waits, and may time itself
    granule: int = 1  # `run` takes multiples of this
    fewest: int = 1
    peak_bytes: Callable[[], int] = lambda: 0
    check: Callable[[], float] | None = None  # the loss in test mode, if dropout blurs `probe`'s


@dataclasses.dataclass
class Task:
    row: str
    folder: Path
    on_gpu: bool

    @property
    def batch(self):
        return BATCH[self.row]

    def weights(self):
        """The first weights by fluxlike's paths and in its layout, in the order of its layers."""
        with np.load(self.folder / f"{self.row}.npz") as file:
            return dict(file)

    def data(self, batches=2):
        """Inputs and targets. The large rows have `batches` of them, and the small ones many."""
        rng = np.random.default_rng(0)
        if self.row in REGRESSIONS:
            x = rng.standard_normal((batches * self.batch, *REGRESSIONS[self.row]), np.float32)
            return x, np.tanh(x)
        if self.row == "gpt2":
            tokens = rng.integers(50257, size=(batches * self.batch, 1025), dtype=np.int32)
            return tokens[:, :-1].copy(), tokens[:, 1:].copy()
        if self.row == "bert":  # 0 is padding
            tokens = rng.integers(1, 30522, (batches * self.batch, 512), dtype=np.int32)
            tokens[np.arange(512) >= rng.integers(256, 513, (len(tokens), 1))] = 0
            return tokens, (np.arange(len(tokens)) % 8 == 0).astype(np.int32)
        if self.row in ON_PHOTOS:
            images = rng.integers(256, size=(batches * self.batch, 224, 224, 3), dtype=np.uint8)
            return images, rng.integers(10, size=len(images), dtype=np.int32)
        if self.row == "sweep":
            x = rng.standard_normal((self.batch * (500 if self.on_gpu else 50), 32), np.float32)
            return x, np.tanh(x[:, :1])
        count = self.batch * (500 if self.on_gpu else 50 if self.row in MLPS else 10)
        x = rng.standard_normal(
            (count, 784) if self.row in MLPS else (count, 28, 28, 1), np.float32
        )
        return x, x.reshape(count, -1)[:, 400:410].argmax(1).astype(np.int32)

    @property
    def pretrained(self):
        return self.folder / PRETRAINED[self.row][0]

    def prompts(self):
        """One, or 32 that are sampled."""
        return [[x + row for x in PROMPT] for row in range(32 if self.row in SAMPLING else 1)]

    def texts(self):
        """Two batches of 2,048 tokens a row."""
        shape = 2, self.batch, 2048
        return list(np.random.default_rng(0).integers(LLAMA["vocab"], size=shape, dtype=np.int32))

    def request(self):
        """One row, or one image."""
        shape = (1, 784) if self.row in MLPS else (1, 224, 224, 3)
        return np.random.default_rng(0).standard_normal(shape, np.float32)

    def batches(self, x, y):
        return [
            (x[i : i + self.batch], y[i : i + self.batch]) for i in range(0, len(x), self.batch)
        ]
