"""How fluxlike's own costs grow: `python -m benchmarks.scaling`, on Linux."""

import gc
import multiprocessing
import re
import resource
import time
from pathlib import Path

import numpy as np
import optax

import fluxlike as fl


def resident(field="VmRSS"):
    """Bytes of this process: now, or with `"VmHWM"` at its peak."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def trainer():
    model = fl.Chain(fl.Dense(256, 64), fl.BatchNorm(64, fl.relu), fl.Dropout(0.1), fl.Dense(64, 2))
    return fl.Trainer(lambda m, x, y: fl.logitcrossentropy(m(x), y), model, optax.adam(1e-3))


def loader(rows):
    x = np.random.default_rng(0).standard_normal((rows, 256), np.float32)
    return fl.DataLoader((x, (x[:, 0] > 0).astype(np.int32)), 64, shuffle=True)


def building():
    fl.backends()
    start = time.perf_counter()
    fl.Chain(*(fl.Dense(100 + i, 101 + i) for i in range(100)))
    return f"Building 100 Dense layers of different sizes: {time.perf_counter() - start:.2f} s"


def compiling(container, depth):
    blocks = fl.models.gpt2(vocab=8, context=8, dim=128, depth=depth, heads=4, dropout=0.1).blocks
    run = fl.Trainer(lambda m, x: fl.mse(m(x), x), container(*blocks), optax.adam(1e-3))
    start = time.perf_counter()
    run.step(np.ones((1, 8, 128), np.float32))
    run.sync()
    seconds = time.perf_counter() - start
    return f"First step of a {container.__name__} of {depth} transformer blocks: {seconds:.1f} s"


def _edits(size):
    layers = fl.Chain(*(fl.Dense(1, 1) for _ in range(size)))
    new = {f"layers.{index}": fl.Dense(1, 1) for index in range(size)}
    return lambda: fl.replace(layers, new)


def _rebuilding(size):
    flat, rebuild = fl.destructure([np.ones(2, np.float32) for _ in range(size)])
    return lambda: rebuild(flat)


def _stopping(size):
    run = fl.Trainer(lambda m, x: m(x).sum(), fl.Dense(1, 1), optax.sgd(1e-3))
    run.fit([np.ones(1)])
    return lambda: run.fit([np.ones(1)], size, callbacks=[fl.EarlyStopping()])


def growth(name, prepare, size):
    times = []
    for count in (size, 10 * size):
        work, start = prepare(count), time.perf_counter()
        work()
        times.append(f"{count:,} in {time.perf_counter() - start:.2f} s")
    return f"{name}: {', '.join(times)}"


def long_run():
    run, data, lines = trainer(), loader(6400), []
    for steps in (1000, 5000, 5000):
        run.fit(data, steps=steps, progress=False)
        gc.collect()
        arrays, size = map(sum, zip(*fl.memory().values(), strict=True))
        lines.append(
            f"After {run.steps:,} steps: {resident() / 2**20:.1f} MiB resident, "
            f"{arrays} live arrays of {size:,} bytes"
        )
    return "\n".join(lines)


def epoch(rows):
    run = trainer()
    run.fit(loader(640), progress=False)
    before, data, start = resident(), loader(rows), time.perf_counter()
    run.fit(data, progress=False)
    seconds, grown = (
        time.perf_counter() - start,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before,
    )
    return f"One epoch of {rows:,} rows ({rows / 1024:.0f} MiB): {seconds:.2f} s, " + (
        f"peak memory {grown / 2**20:.0f} MiB above the start"
    )


if __name__ == "__main__":
    depths = [(compiling, kind, depth) for kind in (fl.Stack, fl.Chain) for depth in (4, 48)]
    tenfold = [
        (growth, "Layers replaced", _edits, 100),
        (growth, "Arrays rebuilt from a vector", _rebuilding, 300),
        (growth, "Epochs with EarlyStopping", _stopping, 1000),
    ]
    for measure, *args in [
        (building,),
        *depths,
        *tenfold,
        (long_run,),
        (epoch, 64_000),
        (epoch, 640_000),
    ]:
        with multiprocessing.get_context("spawn").Pool(1) as pool:  # each from a new process
            print(pool.apply(measure, args), flush=True)
