"""Benchmark results as Markdown tables."""

import collections
import re
import statistics

# Kernels by what they do, told from the names that XLA, cuBLAS and cuDNN give them.
KINDS = {
    "attention": "sdpa|fmha|flash|compute_dot_do_o|convert_dq",
    "convolutions": "fprop|dgrad|wgrad|conv(?!ert)|cudnn",
    "matrix products": "gemm|nvjet|cutlass|splitK",
    "copies": "(?i)memcpy|memset",
    "reductions, with what is fused into them": "reduce",
    "elementwise and other fusions": "",
}


def duration(seconds):
    if seconds < 0.9995e-3:
        return f"{seconds * 1e6:.0f} us"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def table(results):
    """A line for each contender. The ratio is its time over that of the row's first."""
    lines = [
        "| Work | Contender | Median | Spread | Ratio | First step | Peak memory |",
        "|---|---|--:|--:|--:|--:|--:|",
    ]
    reference = {}
    for result in (result for result in results if "error" not in result):
        times = result["times"]
        median, (low, _, high) = statistics.median(times), statistics.quantiles(times)
        cells = [
            "" if result["row"] in reference else result["row"],
            result["name"],
            duration(median),
            f"{(high - low) / median:.0%}",
            f"{median / reference.setdefault(result['row'], median):.2f}",
            f"{result['startup']:.1f} s",
            f"{result['peak'] / 2**30:.2f} GiB" if result["peak"] else "",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def profile(result):
    """Where one contender's time on the GPU goes."""
    kinds = collections.defaultdict(lambda: [0.0, 0.0])
    for name, (launches, micros) in result["kernels"].items():
        kind = kinds[next(kind for kind, pattern in KINDS.items() if re.search(pattern, name))]
        kind[0] += launches
        kind[1] += micros / 1e6
    parts = sorted(kinds.items(), key=lambda item: -item[1][1])
    return f"{result['row']}, {result['name']}: " + "; ".join(
        f"{kind} {duration(seconds)} in {launches:.0f} launches"
        for kind, (launches, seconds) in parts
    )
