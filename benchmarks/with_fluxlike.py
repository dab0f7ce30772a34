"""Each row through fluxlike's public API, with its checks on and no flags."""

import itertools
import json
import operator
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy

import fluxlike as fl
from benchmarks.tasks import (
    IN_BFLOAT16,
    LEARNING_RATE,
    MLPS,
    MOBILE_BLOCKS,
    ON_PHOTOS,
    PRETRAINED,
    RECURRENT,
    REGRESSIONS,
    Contender,
)


def mobilenet():
    def conv_norm(size, inputs, outputs, activation=fl.identity, **options):
        conv = fl.CrossCor((size, size), inputs, outputs, pad=size // 2, bias=False, **options)
        return [conv, fl.BatchNorm(outputs, activation)]

    layers, channels = conv_norm(3, 3, 16, fl.hardswish, stride=2), 16
    for size, wide, outputs, squeezed, hard, stride in MOBILE_BLOCKS:
        activation = fl.hardswish if hard else fl.relu
        body = conv_norm(1, channels, wide, activation) if wide != channels else []
        body += conv_norm(size, wide, wide, activation, stride=stride, groups=wide)
        if squeezed:
            gate = fl.Chain(
                fl.AdaptiveMeanPool((1, 1)),
                fl.CrossCor((1, 1), wide, squeezed, fl.relu),
                fl.CrossCor((1, 1), squeezed, wide, fl.hardsigmoid),
            )
            body.append(fl.SkipConnection(gate, operator.mul))
        block = fl.Chain(*body, *conv_norm(1, wide, outputs))
        skips = stride == 1 and outputs == channels
        layers.append(fl.SkipConnection(block, operator.add) if skips else block)
        channels = outputs
    return fl.Chain(
        *layers, *conv_norm(1, channels, 960, fl.hardswish), fl.GlobalMeanPool(), fl.flatten,
        fl.Dense(960, 1280, fl.hardswish), fl.Dense(1280, 1000),
    )  # fmt: skip


def build(row):
    fl.seed(0)
    if row in MLPS:
        return fl.Chain(fl.Dense(784, 256, fl.relu), fl.Dense(256, 256, fl.relu), fl.Dense(256, 10))
    if row == "cnn":
        return fl.Chain(
            fl.CrossCor((3, 3), 1, 32, fl.relu, pad=1), fl.MaxPool((2, 2)),
            fl.CrossCor((3, 3), 32, 64, fl.relu, pad=1), fl.MaxPool((2, 2)),
            fl.flatten, fl.Dense(7 * 7 * 64, 128, fl.relu), fl.Dense(128, 10),
        )  # fmt: skip
    if row == "sweep":
        return fl.Chain(fl.Dense(32, 128, fl.relu), fl.Dense(128, 128, fl.relu), fl.Dense(128, 1))
    if row in RECURRENT:
        layer = fl.GRU if row == "gru16" else fl.LSTM
        return fl.Chain(layer(512, 512), layer(512, 512))
    if row == "vit":
        return fl.models.vit(classes=1000)
    if row == "attention":
        return fl.MultiHeadAttention(768, heads=12, bias=True)
    if row == "bert":
        return fl.models.bert(classes=2)
    if row.startswith("mobilenet"):
        return mobilenet()
    return fl.models.gpt2() if row == "gpt2" else fl.models.resnet(50)


def _write_llama(folder, sizes):
    """Its blocks are equal and it repeats its random numbers, since making a billion takes long."""
    rng = np.random.default_rng(0)

    def init(key, shape, dtype):
        return np.resize((0.02 * rng.standard_normal(1_000_003)).astype(jnp.bfloat16), shape)

    with mock.patch("fluxlike.models.family.truncated_normal", lambda std: init):
        fl.models.save_pretrained(folder, fl.bf16(fl.models.llama(**sizes | {"depth": 1})))
    weights, config = folder / "model.safetensors", folder / "config.json"
    tensors = {
        name.replace("layers.0.", f"layers.{index}."): tensor
        for name, tensor in safetensors.numpy.load_file(weights).items()
        for index in range(sizes["depth"])
    }
    safetensors.numpy.save_file(tensors, weights, {"format": "pt"})
    deep = json.loads(config.read_text()) | {"num_hidden_layers": sizes["depth"]}
    config.write_text(json.dumps(deep))


def write_weights(row, folder):
    """Every trainable array by its path, or the files that Transformers reads."""
    if row in PRETRAINED:
        name, sizes = PRETRAINED[row]
        if name == "gpt2":
            fl.models.save_pretrained(folder / name, fl.bf16(build(name)))
        elif not (folder / name).exists():
            _write_llama(folder / name, sizes)
    elif row == "bert":
        fl.models.save_pretrained(folder / row, build(row))
    else:
        model = build(row)
        trained = set(map(id, fl.params(model)))
        arrays = {path: x for path, x in fl.state(model).items() if id(x) in trained}
        np.savez(folder / f"{row}.npz", **fl.read(arrays))


def _in_full_float32(contender):
    """The same contender with JAX's precision unset, as it is for a user who asks for nothing."""

    def made(task):
        jax.config.update("jax_default_matmul_precision", None)
        return contender(task)

    return made


def _mover(task):
    return fl.gpu_device(force=True) if task.on_gpu else fl.cpu


def _count(model):
    return sum(array.size for array in fl.params(model))


def _traced(task):
    """PyTorch's own model for the row, behind the change of layout that it needs."""
    from benchmarks import torch_models

    module = torch_models.with_weights(task)
    example = task.data()[0][:2].transpose(0, 3, 1, 2) / 255
    return fl.Chain(lambda x: x.transpose(0, 3, 1, 2), fl.trace_torch(module, example))


def _loss(row):
    def loss(model, x, y):
        if row == "gpt2":
            return fl.models.next_token_loss(model, jnp.concatenate([x, y[:, -1:]], 1))
        keywords = (
            {"mask": x > 0} if row == "bert" else {"causal": True} if row == "attention" else {}
        )
        output = model(x / 255 if row in ON_PHOTOS else x, **keywords)
        return (
            fl.mse(output, y) if row in (*REGRESSIONS, "sweep") else fl.logitcrossentropy(output, y)
        )

    return loss


def _trainer(task, traced=False):
    model = (_traced(task) if traced else build(task.row)) | _mover(task)
    half = jnp.bfloat16 if task.row in IN_BFLOAT16 else None
    return fl.Trainer(
        _loss(task.row), model, optax.adam(LEARNING_RATE), compute_dtype=half
    ), _count(model)


def _peak():
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)


def _first_of_many(trainer, batch):
    """The loss of the first step of a long run, which gets the programs that are fastest."""
    history = trainer.fit(
        [batch], steps=10**9, every=1, callbacks=[lambda *_: True], progress=False
    )
    return history["loss"][0]


def step(task, *, traced=False):
    trainer, count = _trainer(task, traced)
    batches = _mover(task)(task.batches(*task.data()))

    def run(steps):
        for batch in itertools.islice(itertools.cycle(batches), steps):
            trainer.step(*batch)
        trainer.sync()

    def check():
        return float(_loss(task.row)(fl.bf16(trainer.model), *batches[0]))

    return Contender(
        count,
        lambda: _first_of_many(trainer, batches[0]),
        run,
        fewest=16,
        peak_bytes=_peak,
        check=check if task.row == "bert" else None,
    )


def traced_step(task):
    return step(task, traced=True)


def fit(task, *, streamed=False):
    trainer, count = _trainer(task)
    data = task.data(batches=32)
    first = task.batches(*data)[0]
    loader = fl.DataLoader(data if streamed else _mover(task)(data), task.batch)

    def run(steps):
        trainer.fit(loader, steps // len(loader), progress=False)

    return Contender(count, lambda: _first_of_many(trainer, first), run, granule=len(loader))


def fit_from_the_host(task):
    return fit(task, streamed=True)


def _whole_runs(task, train):
    """`train(loss, model, data, steps)` is a new run each time, and its start is timed with it."""
    model, loss = build(task.row) | _mover(task), _loss(task.row)
    loader = fl.DataLoader(_mover(task)(task.data()), task.batch)
    batch = next(iter(loader))

    def run(steps):
        nonlocal model
        model = train(loss, model, loader, steps)

    def probe():
        run(len(loader))
        return float(loss(model, *batch))

    return Contender(_count(model), probe, run, granule=len(loader), fewest=20 * len(loader))


def sweep(task):
    """Each member has its own rate. The first is the one that is trained alone."""
    optimizers = [optax.adam(LEARNING_RATE * 1.03**index) for index in range(64)]

    def train(loss, model, data, steps):
        return fl.sweep(loss, [model] * 64, data, optimizers, steps=steps, progress=False)[0][0]

    return _whole_runs(task, train)


def one_of_a_sweep(task):
    def train(loss, model, data, steps):
        return fl.train(loss, model, data, optax.adam(LEARNING_RATE), steps=steps, progress=False)

    return _whole_runs(task, train)


def trainstep(task):
    model, loss = build(task.row) | _mover(task), _loss(task.row)
    opt = fl.setup(optax.adam(LEARNING_RATE), model)
    batches = _mover(task)(task.batches(*task.data()))

    def step(batch):
        nonlocal model, opt
        value, model, opt = fl.trainstep(loss, model, batch, opt)
        return value

    def run(steps):
        for batch in itertools.islice(itertools.cycle(batches), steps):
            step(batch)

    return Contender(_count(model), lambda: float(step(batches[0])), run, fewest=16)


def loop(task, *, training=False):
    """Flux's own loop, with no `jit`."""
    model = build(task.row) | _mover(task)
    opt = fl.setup(optax.adam(LEARNING_RATE), model)
    batches = _mover(task)(task.batches(*task.data()))

    def step(x, y):
        nonlocal model, opt

        def loss(model):
            return fl.logitcrossentropy(model(x), y)

        if training:
            (value, model), (grads,) = fl.withgradient(fl.in_training(loss), model)
        else:
            value, (grads,) = fl.withgradient(loss, model)
        opt, model = fl.update(opt, model, grads)
        return value

    def run(steps):
        for batch in itertools.islice(itertools.cycle(batches), steps):
            step(*batch)
        jax.block_until_ready(model)

    return Contender(_count(model), lambda: float(step(*batches[0])), run, fewest=16)


def loop_in_training(task):
    return loop(task, training=True)


def _requests(model, answer):
    """Requests one after another. `answer` waits for its result."""

    def run(count):
        for _ in range(count):
            answer()

    return Contender(_count(model), lambda: float(np.abs(answer()).sum()), run)


def call(task):
    model, x = _mover(task)((build(task.row), task.request()))
    return _requests(model, lambda: model(x).block_until_ready())


def predict(task):
    model, x = build(task.row) | _mover(task), task.request()
    return _requests(model, lambda: np.asarray(fl.predict(model, x)))


def predictor(task):
    model, x = build(task.row) | _mover(task), task.request()
    serve = fl.Predictor(model)
    return _requests(model, lambda: serve(x))


def _total(arrays):
    return float(sum(np.abs(array).sum(dtype=np.float64) for array in arrays))


def upload(task):
    arrays = list(task.weights().values())

    def run(count):
        for _ in range(count):
            jax.block_until_ready(fl.gpu(arrays))

    return Contender(sum(x.size for x in arrays), lambda: _total(fl.read(fl.gpu(arrays))), run)


def read(task, reader=fl.read):
    arrays = fl.gpu(list(task.weights().values()))
    copies = jax.jit(lambda xs: [jnp.copy(x) for x in xs])

    def run(count):
        # JAX remembers what it has fetched, so each read needs new arrays. They are not timed.
        fresh = jax.block_until_ready([copies(arrays) for _ in range(count)])
        start = time.perf_counter()
        for each in fresh:
            reader(each)
        return time.perf_counter() - start

    return Contender(sum(x.size for x in arrays), lambda: _total(reader(copies(arrays))), run)


def device_get(task):
    return read(task, jax.device_get)


full_fit, full_step, full_call, full_predictor = map(_in_full_float32, (fit, step, call, predictor))
