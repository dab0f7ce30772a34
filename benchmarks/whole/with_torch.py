"""Each job in eager PyTorch, with its defaults, fused Adam, and all the data on the device."""

import torch
import torch._dynamo  # an optimiser would import it, and imports are not timed
import torch.nn.functional as F
from torch import nn

from benchmarks.whole.jobs import FOLDS, PREDICTED, RATE_FACTORS, VOCABULARY

torch.set_flush_denormal(True)  # as XLA does


class LastStep(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0][:, -1]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 768))
        self.out = nn.Linear(256, 256)
        self.mlp = nn.Sequential(
            nn.LayerNorm(256), nn.Linear(256, 1024), nn.GELU("tanh"), nn.Linear(1024, 256)
        )

    def forward(self, x):
        q, k, v = (t.unflatten(-1, (4, 64)).transpose(1, 2) for t in self.qkv(x).chunk(3, -1))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(VOCABULARY, 256))
        self.positions = nn.Parameter(0.02 * torch.randn(128, 256))
        self.blocks = nn.Sequential(*(Block() for _ in range(6)), nn.LayerNorm(256))

    def forward(self, x):
        return F.linear(self.blocks(F.embedding(x, self.tokens) + self.positions), self.tokens)


def conv_norm(size, inputs, outputs, stride=1, bias=False):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=bias), nn.BatchNorm2d(outputs)


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            *conv_norm(3, inputs, outputs, stride), nn.ReLU(True), *conv_norm(3, outputs, outputs)
        )
        self.shortcut = nn.Sequential(*(conv_norm(1, inputs, outputs, 2) if stride > 1 else ()))

    def forward(self, x):
        return F.relu(self.body(x) + self.shortcut(x), inplace=True)


def build(name):
    if name == "mlp":
        return nn.Sequential(
            nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
        )
    if name == "cnn":
        return nn.Sequential(
            *conv_norm(3, 1, 32, bias=True), nn.ReLU(), nn.MaxPool2d(2),
            *conv_norm(3, 32, 64, bias=True), nn.ReLU(), nn.MaxPool2d(2),
            nn.Flatten(), nn.Dropout(0.25), nn.Linear(7 * 7 * 64, 10),
        )  # fmt: skip
    if name == "folds":
        return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3))
    if name == "lstm":
        return nn.Sequential(LastStep(32, 256, batch_first=True), nn.Linear(256, 10))
    if name == "gpt":
        return GPT()
    widths = 64, 64, 64, 128, 128, 256, 256, 512, 512
    return nn.Sequential(
        *conv_norm(7, 3, 64, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1),
        *map(Residual, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10),
    )  # fmt: skip


def start(platform, spans):
    (torch.ones(1, device="cuda" if platform == "gpu" else "cpu") + 1).item()


def cross_validate(job, x, y, rate):
    """Each row's held-out scores, at the rate that is best over all folds."""
    folds = torch.arange(job.rows).numpy() * FOLDS // job.rows

    def held_out(rate, fold):
        kept = folds != fold
        return _train_and_predict("folds", job, x[kept], y[kept], x[~kept], rate, "cpu")

    scores = [torch.cat([held_out(rate * n, k) for k in range(FOLDS)]) for n in RATE_FACTORS]
    return max(scores, key=lambda own: (classes(own) == y).sum())


def run(name, job, x, y, rate, platform):
    if name == "folds":
        return cross_validate(job, x, y, rate)
    return _train_and_predict(name, job, x, y, None, rate, platform)


def _train_and_predict(name, job, x, y, held_out, rate, platform):
    device = "cuda" if platform == "gpu" else "cpu"
    model = build(name).to(device)
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
    x, y = torch.from_numpy(x).to(device), torch.from_numpy(y).to(device).long()
    x = x.permute(0, 3, 1, 2) if x.ndim == 4 else x
    for _ in range(job.epochs):
        for rows in torch.randperm(len(x), device=device).split(job.batch):
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=name == "gpt"):
                loss = F.cross_entropy(model(x[rows]).flatten(0, -2), y[rows].flatten())
            loss.backward()
            optimizer.step()
    with torch.no_grad():
        scores = model.eval()(x[:PREDICTED] if held_out is None else torch.from_numpy(held_out))
    if platform == "gpu":
        torch.cuda.synchronize()
    return scores


def classes(scores):
    return scores.argmax(-1).cpu().numpy()
