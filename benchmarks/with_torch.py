"""Each row in PyTorch: TF32, fused Adam, channels last, and eager, compiled or as a CUDA graph."""

import contextlib
import itertools

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.tasks import (
    IN_BFLOAT16,
    LEARNING_RATE,
    ON_PHOTOS,
    RECURRENT,
    REGRESSIONS,
    Contender,
)
from benchmarks.torch_models import with_weights

torch.set_float32_matmul_precision("high")
torch.backends.cudnn.benchmark = True
torch.set_flush_denormal(True)  # as XLA does


def _model(task):
    device = "cuda" if task.on_gpu else "cpu"
    return with_weights(task).to(device, memory_format=torch.channels_last)


def wait():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _training(task, *, compiled=False, graph=False, cudnn=False, dtype=torch.bfloat16):
    model = _model(task)
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.Adam(trained, LEARNING_RATE, fused=True, capturable=graph)
    device, half = trained[0].device, task.row in IN_BFLOAT16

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
        with torch.autocast(device.type, dtype, enabled=half):
            if task.row == "bert":
                return F.cross_entropy(model(x, attention_mask=x > 0).logits, y)
            output = model(x / 255 if task.row in ON_PHOTOS else x)
            if task.row in REGRESSIONS:
                return F.mse_loss(output[0] if task.row in RECURRENT else output, y)
            return F.cross_entropy(output.flatten(0, -2), y.flatten())

    objective = torch.compile(loss) if compiled else loss

    def step(x, y):
        optimizer.zero_grad()
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if cudnn else contextlib.nullcontext():
            value = objective(x, y)
        (value * 2**15 if dtype == torch.float16 else value).backward()  # Adam ignores the scale
        optimizer.step()
        return value.detach()

    step = _captured(step, batches[0]) if graph else step

    def run(steps):
        for batch in itertools.islice(itertools.cycle(batches), steps):
            step(*batch)
        wait()

    @torch.no_grad()
    def check():
        model.eval()
        value = loss(*batches[0]).item()
        model.train()
        return value

    peak = torch.cuda.max_memory_allocated if task.on_gpu else lambda: 0
    count = sum(p.numel() for p in trained)
    return Contender(
        count,
        lambda: step(*batches[0]).item(),
        run,
        fewest=16,
        peak_bytes=peak,
        check=check if task.row == "bert" else None,
    )


def _captured(function, example):
    """`function` as a CUDA graph. Its first call runs it, a few times, and captures it."""
    inputs, graph, outputs = [x.clone() for x in example], torch.cuda.CUDAGraph(), []

    def replay(*values):
        for place, value in zip(inputs, values, strict=True):
            place.copy_(value)
        if outputs:
            graph.replay()
            return outputs[0]
        wait()
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [function(*inputs) for _ in range(3)]
        wait()
        with torch.cuda.graph(graph):
            outputs.append(function(*inputs))
        return results[0]

    return replay


def eager(task):
    return _training(task)


def compiled(task):
    return _training(task, compiled=True)


def compiled_with_cudnn(task):
    return _training(task, compiled=True, cudnn=True)


def graph(task):
    return _training(task, graph=True)


def graph_in_float16(task):
    return _training(task, graph=True, dtype=torch.float16)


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
        wait()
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
            wait()

    total = lambda: sum(torch.as_tensor(x).double().abs().sum().item() for x in copy())  # noqa: E731
    return Contender(sum(x.numel() for x in tensors), total, run)


def upload(task):
    tensors = [torch.from_numpy(x) for x in task.weights().values()]
    return _transfer(tensors, lambda: [x.to("cuda", non_blocking=True) for x in tensors])


def read(task):
    tensors = [torch.from_numpy(x).cuda() for x in task.weights().values()]

    def copy():
        copies = [x.to("cpu", non_blocking=True) for x in tensors]  # to pinned memory
        wait()
        return [x.numpy() for x in copies]

    return _transfer(tensors, copy)
