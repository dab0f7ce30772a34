"""Each row in PyTorch: TF32, fused Adam, channels last, and eager, compiled or as a CUDA graph."""

import itertools

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.tasks import LEARNING_RATE, MLPS, Contender

torch.set_float32_matmul_precision("high")
torch.backends.cudnn.benchmark = True
torch.set_flush_denormal(True)  # as XLA does


class ChannelsLastFlatten(nn.Module):
    def forward(self, x):
        return x.permute(0, 2, 3, 1).flatten(1)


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


def conv_norm(size, inputs, outputs, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


def resnet():
    layers, channels = [*conv_norm(7, 3, 64, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for stage, count in enumerate((3, 4, 6, 3)):
        for index in range(count):
            layers.append(Bottleneck(channels, 256 << stage, 2 if stage and not index else 1))
            channels = 256 << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = (
            nn.LayerNorm(768),
            nn.Linear(768, 3 * 768),
            nn.Linear(768, 768),
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(768), nn.Linear(768, 3072), nn.GELU("tanh"), nn.Linear(3072, 768)
        )

    def forward(self, x):
        q, k, v = (
            t.unflatten(-1, (12, 64)).transpose(1, 2) for t in self.qkv(self.norm(x)).chunk(3, -1)
        )
        x = x + self.out(
            F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )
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
    if row == "lstm":
        model = nn.LSTM(512, 512, 2, batch_first=True)
        for second_bias in (model.bias_hh_l0, model.bias_hh_l1):
            second_bias.requires_grad_(False).zero_()
        return model
    return GPT2() if row == "gpt2" else resnet()


def with_weights(task):
    model, arrays, weights = build(task.row), [], task.weights()
    for path, array in weights.items():
        if ".q_proj." in path:
            array = np.concatenate(
                [weights[path.replace("q_proj", f"{x}_proj")] for x in "qkv"], -1
            )
        if ".k_proj." not in path and ".v_proj." not in path:
            is_table = path.startswith(("tokens", "positions"))
            arrays.append(
                array if is_table else array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T
            )
    trained = [p for p in model.parameters() if p.requires_grad]
    with torch.no_grad():
        for parameter, array in zip(trained, arrays, strict=True):
            parameter.copy_(torch.tensor(array))
    return model


def _model(task):
    device = "cuda" if task.on_gpu else "cpu"
    return with_weights(task).to(device, memory_format=torch.channels_last)


def _wait():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _training(task, *, compiled=False, graph=False):
    model = _model(task)
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.Adam(trained, LEARNING_RATE, fused=True, capturable=graph)
    device, half = trained[0].device, task.row in ("resnet", "gpt2")

    def placed(array):
        tensor = torch.tensor(array, device=device)
        return (
            tensor.long()
            if array.dtype == np.int32
            else tensor.permute(0, 3, 1, 2)
            if array.ndim == 4
            else tensor
        )

    batches = [(placed(x), placed(y)) for x, y in task.batches(*task.data())]

    def loss(x, y):
        with torch.autocast(device.type, torch.bfloat16, enabled=half):
            output = model(x / 255 if task.row == "resnet" else x)
            if task.row == "lstm":
                return F.mse_loss(output[0], y)
            return F.cross_entropy(output.flatten(0, -2), y.flatten())

    objective = torch.compile(loss) if compiled else loss

    def step(x, y):
        optimizer.zero_grad()
        value = objective(x, y)
        value.backward()
        optimizer.step()
        return value.detach()

    step = _captured(step, batches[0]) if graph else step

    def run(steps):
        for batch in itertools.islice(itertools.cycle(batches), steps):
            step(*batch)
        _wait()

    peak = torch.cuda.max_memory_allocated if task.on_gpu else lambda: 0
    count = sum(p.numel() for p in trained)
    return Contender(count, lambda: step(*batches[0]).item(), run, fewest=16, peak_bytes=peak)


def _captured(function, example):
    """`function` as a CUDA graph. Its first call runs it, a few times, and captures it."""
    inputs, graph, outputs = [x.clone() for x in example], torch.cuda.CUDAGraph(), []

    def replay(*values):
        for place, value in zip(inputs, values, strict=True):
            place.copy_(value)
        if outputs:
            graph.replay()
            return outputs[0]
        _wait()
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [function(*inputs) for _ in range(3)]
        _wait()
        with torch.cuda.graph(graph):
            outputs.append(function(*inputs))
        return results[0]

    return replay


def eager(task):
    return _training(task)


def compiled(task):
    return _training(task, compiled=True)


def graph(task):
    return _training(task, graph=True)


def _serving(task):
    """The model in test mode, its device, and a request on the host."""
    model, x = _model(task).eval().requires_grad_(False), torch.from_numpy(task.request())
    return model, next(model.parameters()).device, x.permute(0, 3, 1, 2) if x.ndim == 4 else x


def _requests(model, answer):
    """Requests one after another. `answer` waits for its result."""

    @torch.inference_mode()
    def run(count):
        for _ in range(count):
            answer()

    probe = torch.inference_mode()(lambda: float(abs(answer()).sum()))
    return Contender(sum(p.numel() for p in model.parameters()), probe, run)


def call(task):
    model, device, x = _serving(task)
    x = x.to(device)

    def answer():
        y = model(x)
        _wait()
        return y

    return _requests(model, answer)


def predict(task):
    model, device, x = _serving(task)
    return _requests(model, lambda: model(x.to(device)).cpu().numpy())


def predict_graph(task):
    model, device, x = _serving(task)
    with torch.inference_mode():
        forward = _captured(model, [x.to(device)])
    return _requests(model, lambda: forward(x).cpu().numpy())


def predict_compiled(task):
    model, device, x = _serving(task)
    forward = torch.compile(model, mode="reduce-overhead")
    return _requests(model, lambda: forward(x.to(device)).cpu().numpy())


def _transfer(tensors, copy):
    def run(count):
        for _ in range(count):
            copy()
            _wait()

    total = lambda: sum(torch.as_tensor(x).double().abs().sum().item() for x in copy())  # noqa: E731
    return Contender(sum(x.numel() for x in tensors), total, run)


def upload(task):
    tensors = [torch.from_numpy(x) for x in task.weights().values()]
    return _transfer(tensors, lambda: [x.to("cuda", non_blocking=True) for x in tensors])


def read(task):
    tensors = [torch.from_numpy(x).cuda() for x in task.weights().values()]
    return _transfer(tensors, lambda: [x.cpu().numpy() for x in tensors])
