"""Each row's model in PyTorch, with fluxlike's first weights."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.tasks import MLPS, MOBILE_BLOCKS, RECURRENT


class ChannelsLastFlatten(nn.Module):
    def forward(self, x):
        return x.permute(0, 2, 3, 1).flatten(1)


class Own(nn.Module):
    """A formula with parameters of these shapes."""

    def __init__(self, formula, *shapes):
        super().__init__()
        self.formula, self.arrays = formula, nn.ParameterList(map(torch.ones, shapes))

    def forward(self, x):
        return self.formula(x, *self.arrays.parameters())  # torch.compile cannot unpack the list


class Call(nn.Module):
    """A module's first output, when it is given `count` copies of one input."""

    def __init__(self, module, count=1, **keywords):
        super().__init__()
        self.module, self.count, self.keywords = module, count, keywords

    def forward(self, x):
        y = self.module(*[x] * self.count, **self.keywords)
        return y[0] if isinstance(y, tuple) else y


class Bottleneck(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        width = outputs // 4
        self.body = nn.Sequential(
            *conv_norm(1, inputs, width), nn.ReLU(inplace=True),
            *conv_norm(3, width, width, stride), nn.ReLU(inplace=True),
            *conv_norm(1, width, outputs),
        )  # fmt: skip
        self.shortcut = nn.Sequential(
            *(conv_norm(1, inputs, outputs, stride) if inputs != outputs else [])
        )

    def forward(self, x):
        return F.relu(self.body(x) + self.shortcut(x), inplace=True)


def conv_norm(size, inputs, outputs, stride=1, groups=1):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return conv, nn.BatchNorm2d(outputs)


def resnet():
    layers, channels = [*conv_norm(7, 3, 64, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for stage, count in enumerate((3, 4, 6, 3)):
        for index in range(count):
            layers.append(Bottleneck(channels, 256 << stage, 2 if stage and not index else 1))
            channels = 256 << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


class Skip(nn.Sequential):
    def __init__(self, connection, *layers):
        super().__init__(*layers)
        self.connection = connection

    def forward(self, x):
        return self.connection(super().forward(x), x)


def mobilenet():
    layers, channels = [*conv_norm(3, 3, 16, 2), nn.Hardswish(inplace=True)], 16
    for size, wide, outputs, squeezed, hard, stride in MOBILE_BLOCKS:
        activation = (nn.Hardswish if hard else nn.ReLU)(inplace=True)
        body = [*conv_norm(1, channels, wide), activation] if wide != channels else []
        body += [*conv_norm(size, wide, wide, stride, wide), activation]
        if squeezed:
            gate = nn.Conv2d(wide, squeezed, 1), nn.ReLU(), nn.Conv2d(squeezed, wide, 1)
            body.append(Skip(torch.mul, nn.AdaptiveAvgPool2d(1), *gate, nn.Hardsigmoid()))
        body += conv_norm(1, wide, outputs)
        layers += [Skip(torch.add, *body)] if stride == 1 and outputs == channels else body
        channels = outputs
    return nn.Sequential(
        *layers, *conv_norm(1, channels, 960), nn.Hardswish(inplace=True),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(),
        nn.Linear(960, 1280), nn.Hardswish(inplace=True), nn.Linear(1280, 1000),
    )  # fmt: skip


class Attention(nn.Module):
    def __init__(self, causal=True):
        super().__init__()
        self.causal = causal
        self.qkv, self.out = nn.Linear(768, 3 * 768), nn.Linear(768, 768)

    def forward(self, x):
        q, k, v = (t.unflatten(-1, (12, 64)).transpose(1, 2) for t in self.qkv(x).chunk(3, -1))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        return self.out(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, causal=True, gelu="tanh", eps=1e-5):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(768, eps), Attention(causal)
        self.mlp = nn.Sequential(
            nn.LayerNorm(768, eps), nn.Linear(768, 3072), nn.GELU(gelu), nn.Linear(3072, 768)
        )

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.mlp(x)


class GPT2(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(50257, 768), nn.Embedding(1024, 768)
        self.blocks = nn.Sequential(*(Block() for _ in range(12)), nn.LayerNorm(768))

    def forward(self, tokens):
        x = self.blocks(self.tokens(tokens) + self.positions.weight)
        # The same padding of the output layer's width as fluxlike's model has.
        return F.linear(x, F.pad(self.tokens.weight, (0, 0, 0, -50257 % 128)))[..., :50257]


def vit():
    def tokens(x, first, positions):
        return (
            torch.cat([first.expand(len(x), -1, -1), x.flatten(2).transpose(1, 2)], 1) + positions
        )

    return nn.Sequential(
        nn.Conv2d(3, 768, 16, 16), Own(tokens, (1, 1, 768), (1, 197, 768)),
        *(Block(False, "none", 1e-12) for _ in range(12)),
        Own(lambda x: x[:, 0]), nn.LayerNorm(768, 1e-12), nn.Linear(768, 1000),
    )  # fmt: skip


def build(row):
    if row in MLPS:
        return nn.Sequential(
            nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
        )
    if row == "cnn":
        return nn.Sequential(
            nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2),
            nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2),
            ChannelsLastFlatten(), nn.Linear(7 * 7 * 64, 128), nn.ReLU(), nn.Linear(128, 10),
        )  # fmt: skip
    if row in RECURRENT:
        model = (nn.GRU if row == "gru16" else nn.LSTM)(512, 512, 2, batch_first=True)
        for second_bias in (model.bias_hh_l0, model.bias_hh_l1):
            second_bias.requires_grad_(False).zero_()
        return model
    makers = {"gpt2": GPT2, "attention": Attention, "resnet": resnet, "mobilenet": mobilenet}
    return (makers | {"vit": vit})[row.partition("_")[0]]()


def with_weights(task):
    if task.row == "bert":
        from transformers import BertForSequenceClassification

        return BertForSequenceClassification.from_pretrained(task.folder / "bert").train()
    model, arrays, weights = build(task.row), [], task.weights()
    for path, array in weights.items():
        if "q_proj." in path:
            array = np.concatenate(
                [weights[path.replace("q_proj", f"{x}_proj")] for x in "qkv"], -1
            )
        if "k_proj." not in path and "v_proj." not in path:
            is_table = path.startswith(("tokens", "positions", "class_token"))
            arrays.append(
                array if is_table else array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T
            )
    trained = [p for p in model.parameters() if p.requires_grad]
    with torch.no_grad():
        for parameter, array in zip(trained, arrays, strict=True):
            parameter.copy_(torch.tensor(array))
    return model
