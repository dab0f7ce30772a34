"""Time each layer beside its twin in PyTorch, in training: forward, and with the gradient."""

import argparse
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np

from benchmarks.report import duration
from benchmarks.twins import GPU_FACTOR, TWINS

_READY = {}  # in each library's process: for each layer, its two calls and a wait for their result


def _input(twins, on_gpu):
    shape, rng = (twins.shape[0] * GPU_FACTOR**on_gpu, *twins.shape[1:]), np.random.default_rng(0)
    if twins.kind == "indices":
        return rng.integers(30000, size=shape)
    return rng.standard_normal(shape, np.float32)


def ours(twins, on_gpu):
    """Under `jit`, as in a training step. The gradient is of the input and the parameters."""
    import jax

    import fluxlike as fl

    move = fl.gpu if on_gpu else fl.cpu
    layer, x, key = move((eval(twins.ours, vars(fl)), _input(twins, on_gpu), jax.random.key(0)))

    @jax.jit
    def forward(layer, x, key):
        return jax.tree.leaves(fl.in_training(lambda m: m(x))(layer, key=key))[0]

    @jax.jit
    def both(layer, x, key, dy):
        y, back = jax.vjp(lambda m, x: forward(m, x, key), layer, x)
        return y, [g for g in jax.tree.leaves(back(dy)) if g.dtype == y.dtype]

    dy = forward(layer, x, key)
    both(layer, x, key, dy)
    # PyTorch's CPU calls wait. Ours would queue up, each with memory of its own to map.
    done = (lambda result: result) if on_gpu else jax.block_until_ready
    calls = (lambda: done(forward(layer, x, key))), (lambda: done(both(layer, x, key, dy)))
    return calls, jax.block_until_ready, dy.size


def theirs(twins, on_gpu):
    """Eager, with TF32, and channels last."""
    import torch

    from benchmarks import torch_models, with_torch

    names = vars(torch.nn) | vars(torch.nn.utils.parametrizations) | vars(torch_models)
    device = "cuda" if on_gpu else "cpu"
    module, x = eval(twins.theirs, names).to(device), torch.tensor(_input(twins, on_gpu)).to(device)
    if twins.kind == "images":
        x = x.movedim(-1, 1) if x.ndim > 3 else x.movedim(-1, 1).contiguous()
        module.to(memory_format=torch.channels_last_3d if x.ndim == 5 else torch.channels_last)
    sources = [*module.parameters(), *([x.requires_grad_()] if x.is_floating_point() else [])]
    forward = torch.no_grad()(lambda: module(x))
    dy = forward()
    calls = forward, lambda: torch.autograd.grad(module(x), sources, dy)
    calls[1]()
    return calls, lambda _: with_torch.wait(), dy.numel()


def _prepare(library, chosen, on_gpu, jobs):
    with ThreadPoolExecutor(jobs) as pool:
        _READY.update(zip(chosen, pool.map(lambda t: library(t, on_gpu), chosen), strict=True))
    return [_READY[twins][2] for twins in chosen]


def _seconds(twins):
    """Of one call of each kind: the median of five runs of about 20 ms."""
    calls, wait, _ = _READY[twins]

    def run(call, count):
        start = time.perf_counter()
        for _ in range(count):
            result = call()
        wait(result)
        return (time.perf_counter() - start) / count

    counts = [1 + int(0.02 / min(run(call, 1), run(call, 1))) for call in calls]
    pairs = zip(calls, counts, strict=True)
    return [statistics.median(run(*pair) for _ in range(5)) for pair in pairs]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("words", nargs="*", help="only the layers whose code has one of these")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--jobs", type=int, default=1, help="layers that compile at once")
    options = parser.parse_args()
    chosen = [t for t in TWINS if any(word in t.ours for word in options.words or [""])]
    os.environ["JAX_PLATFORMS"] = "cuda,cpu" if options.gpu else "cpu"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as jax_side, ProcessPoolExecutor(1, spawn) as torch_side:
        sizes = torch_side.submit(_prepare, theirs, chosen, options.gpu, 1)
        own_sizes = jax_side.submit(_prepare, ours, chosen, options.gpu, options.jobs)
        if own_sizes.result() != sizes.result():
            raise SystemExit(f"outputs differ in size: {own_sizes.result()}, {sizes.result()}")
        print("| Layer | Input | Forward | Ratio | With the gradient | Ratio |")
        print("|---|---|--:|--:|--:|--:|")
        for twins in chosen:
            times = [side.submit(_seconds, twins).result() for side in (jax_side, torch_side)]
            cells = (
                f"{duration(own)} | {other / own:.2f}" for own, other in zip(*times, strict=True)
            )
            print(f"| `{twins.ours}` | {twins.shape} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
