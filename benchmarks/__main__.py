"""Time steps and calls beside PyTorch, Keras, Flax and Equinox, on the GPU if there is one."""

import argparse
import functools
import itertools
import json
import operator
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.machine import describe, gpu_name

OURS, TORCH, PEERS = (f"benchmarks.with_{name}:" for name in ("fluxlike", "torch", "jax_peers"))
STEP, FIT = {"fluxlike step": OURS + "step"}, {"fluxlike fit": OURS + "fit"}
EAGER, COMPILED = {"PyTorch eager": TORCH + "eager"}, {"PyTorch compiled": TORCH + "compiled"}
GRAPH = {"PyTorch CUDA graph": TORCH + "graph"}
CUDNN = {"PyTorch compiled, cuDNN's attention": TORCH + "compiled_with_cudnn"}
IN_16_BITS = GRAPH | {"PyTorch CUDA graph, float16": TORCH + "graph_in_float16"}
SMALL = {
    **FIT,
    **STEP,
    **EAGER,
    **COMPILED,
    "Keras, 50 steps a call": PEERS + "keras",
    "Flax NNX": PEERS + "flax",
    "Flax NNX, flattened once": PEERS + "flax_flattened",
    "Equinox": PEERS + "equinox",
    "Equinox, flattened once": PEERS + "equinox_flattened",
}
CALL = {"fluxlike model(x)": OURS + "call", "PyTorch eager": TORCH + "call"}
SWEEP = {"fluxlike sweep of 64": OURS + "sweep", "fluxlike fit of one": OURS + "one_of_a_sweep"}
LOOP = {
    "fluxlike trainstep": OURS + "trainstep",
    "fluxlike gradient, update": OURS + "loop",
    "fluxlike, with in_training": OURS + "loop_in_training",
    **EAGER,
}
PREDICT = {
    "fluxlike Predictor": OURS + "predictor",
    "fluxlike predict": OURS + "predict",
    "PyTorch eager": TORCH + "predict",
}
LANGUAGE, TRANSFORMERS = "benchmarks.language:", "benchmarks.with_transformers:"
GENERATE = {
    "fluxlike generate": LANGUAGE + "generate",
    "Transformers, static cache": TRANSFORMERS + "generate",
}
STREAM = {"fluxlike stream": LANGUAGE + "stream"}
IN_8_BITS = {"fluxlike generate, 8 bits": LANGUAGE + "generate_in_8_bits"}
FULL_FIT = {"fluxlike fit, no TF32": OURS + "full_fit"}
FULL_STEP = {"fluxlike step, no TF32": OURS + "full_step"}
FULL_CALL = {"fluxlike model(x), no TF32": OURS + "full_call"}
FULL_PREDICTOR = {"fluxlike Predictor, no TF32": OURS + "full_predictor"}
# The rows of one group are in memory at the same time. The large ones are spread for `--together`.
GROUPS = {
    "cpu": [
        {"mlp": SMALL},
        {"cnn": SMALL},
        {"call": CALL, "loop": LOOP, "predict": PREDICT},
        {"sweep": SWEEP},
        {"mobilenet": STEP | EAGER, "mobilenet_predict": PREDICT},
    ],
    "gpu": [
        {"resnet": STEP | COMPILED | EAGER},
        {"mlp": SMALL | GRAPH | FULL_FIT},
        {"cnn": SMALL | GRAPH | FULL_FIT},
        {
            "resnet": {
                "fluxlike fit, data on the host": OURS + "fit_from_the_host",
                "fluxlike step, trace_torch": OURS + "traced_step",
            }
        },
        {
            "lstm16": STEP | IN_16_BITS,
            "gru16": STEP | IN_16_BITS,
            "lstm": STEP | EAGER | GRAPH | FULL_STEP,
        },
        {
            "resnet_predict": PREDICT
            | {"PyTorch compiled, CUDA graphs": TORCH + "predict_compiled"},
            "resnet_call": CALL,
            "predict": PREDICT | {"PyTorch CUDA graph": TORCH + "predict_graph"} | FULL_PREDICTOR,
            "call": CALL | FULL_CALL,
        },
        {"vit": STEP | CUDNN | COMPILED},
        {"gpt2": STEP | CUDNN | EAGER, "attention": STEP | EAGER | FULL_STEP},
        {
            "gpt2_token": GENERATE | STREAM,
            "loop": LOOP,
            "sweep": SWEEP,
            "upload": {"fluxlike": OURS + "upload", "PyTorch": TORCH + "upload"},
            "read": {
                "fluxlike": OURS + "read",
                "PyTorch": TORCH + "read",
                "jax.device_get": OURS + "device_get",
            },
        },
        {"bert": STEP | CUDNN | COMPILED | EAGER},
        {
            "llama_lora": {
                "fluxlike step": LANGUAGE + "lora",
                "peft compiled": TRANSFORMERS + "lora",
            }
        },
        {"llama_token": GENERATE | STREAM | IN_8_BITS, "llama_rows": GENERATE | IN_8_BITS},
    ],
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    known = (f"{kind.upper()}: {' '.join(itertools.chain(*rows))}" for kind, rows in GROUPS.items())
    parser.add_argument("rows", nargs="*", help="; ".join(known))
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    parser.add_argument(
        "--jobs", type=int, default=1, help="contenders that compile at once; timings never overlap"
    )
    parser.add_argument(
        "--together",
        type=int,
        choices=(1, 2, 3),
        default=1,
        help="groups of rows that are in memory at once",
    )
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument(
        "--profile", action="store_true", help="show where fluxlike's time on the GPU goes"
    )
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    options = parser.parse_args()
    gpu = None if options.cpu else gpu_name()
    platform = "gpu" if gpu else "cpu"
    if unknown := set(options.rows).difference(*GROUPS[platform]):
        parser.error(f"there is no row {sorted(unknown)} on the {platform.upper()}")
    os.environ["JAX_PLATFORMS"] = "cpu"  # this process only makes the weights
    if gpu:
        os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "tensorfloat32"
    from benchmarks import measure, report

    print(describe(gpu), end="\n\n", flush=True)
    results = []
    with tempfile.TemporaryDirectory() as folder:
        groups, count = GROUPS[platform], options.together
        for start in range(0, len(groups), count):
            group = functools.reduce(operator.or_, groups[start : start + count])
            rows = {row: names for row, names in group.items() if row in (options.rows or group)}
            profiled = STEP if options.profile and gpu else ()
            results += measure.measure(
                rows,
                Path(folder),
                platform,
                jobs=options.jobs,
                repeats=options.repeats,
                profile=profiled,
            )
            if options.json:
                options.json.write_text(json.dumps(results))
    order = [result["row"] for result in results]
    results.sort(key=lambda result: order.index(result["row"]))
    print(report.table(results), end="\n\n")
    for result in results:
        if result.get("kernels"):
            print(report.profile(result))
    sys.exit("\n".join(measure.disagreements(results)) or None)


if __name__ == "__main__":
    main()
