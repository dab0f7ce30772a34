"""Time steps and calls beside PyTorch, Keras, Flax and Equinox, on the GPU if there is one."""

import argparse
import itertools
import json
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
# The rows of one group are in memory at the same time.
GROUPS = {
    "cpu": [
        {"mlp": SMALL},
        {"cnn": SMALL},
        {"call": CALL, "loop": LOOP, "predict": PREDICT},
        {"sweep": SWEEP},
        {"mobilenet": STEP | EAGER, "mobilenet_predict": PREDICT},
    ],
    "gpu": [
        {
            "mlp": SMALL | GRAPH,
            "cnn": SMALL | GRAPH,
            "lstm": STEP | EAGER | GRAPH,
            "predict": PREDICT | {"PyTorch CUDA graph": TORCH + "predict_graph"},
            "upload": {"fluxlike": OURS + "upload", "PyTorch": TORCH + "upload"},
            "read": {
                "fluxlike": OURS + "read",
                "PyTorch": TORCH + "read",
                "jax.device_get": OURS + "device_get",
            },
        },
        {
            "call": CALL,
            "loop": LOOP,
            "sweep": SWEEP,
            "resnet_call": CALL,
            "resnet_predict": PREDICT
            | {"PyTorch compiled, CUDA graphs": TORCH + "predict_compiled"},
        },
        {"gpt2": STEP | CUDNN | EAGER, "attention": STEP | EAGER},
        {"lstm16": STEP | IN_16_BITS, "gru16": STEP | IN_16_BITS, "vit": STEP | CUDNN | COMPILED},
        {"bert": STEP | CUDNN | COMPILED | EAGER},
        {"gpt2_token": GENERATE | STREAM, "llama_token": GENERATE | STREAM | IN_8_BITS},
        {"llama_rows": GENERATE | IN_8_BITS},
        {
            "llama_lora": {
                "fluxlike step": LANGUAGE + "lora",
                "peft compiled": TRANSFORMERS + "lora",
            }
        },
        {
            "resnet": STEP
            | {"fluxlike fit, data on the host": OURS + "fit_from_the_host"}
            | COMPILED
            | EAGER
        },
        {"resnet": {"fluxlike step, trace_torch": OURS + "traced_step"}},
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
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument(
        "--profile", action="store_true", help="show where fluxlike's time on the GPU goes"
    )
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    parser.add_argument("--no-tf32", action="store_true", help="leave JAX's precision unset")
    options = parser.parse_args()
    gpu = None if options.cpu else gpu_name()
    platform = "gpu" if gpu else "cpu"
    if unknown := set(options.rows).difference(*GROUPS[platform]):
        parser.error(f"there is no row {sorted(unknown)} on the {platform.upper()}")
    os.environ["JAX_PLATFORMS"] = "cpu"  # this process only makes the weights
    if gpu and not options.no_tf32:
        os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "tensorfloat32"
    from benchmarks import measure, report

    print(describe(gpu), end="\n\n", flush=True)
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for group in GROUPS[platform]:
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
    print(report.table(results), end="\n\n")
    for result in results:
        if result.get("kernels"):
            print(report.profile(result))
    sys.exit("\n".join(measure.disagreements(results)) or None)


if __name__ == "__main__":
    main()
