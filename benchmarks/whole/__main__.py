"""Time whole jobs beside eager PyTorch, on the GPU if there is one."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.machine import describe, gpu_name
from benchmarks.whole import measure
from benchmarks.whole.jobs import JOBS


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.whole", description=__doc__)
    parser.add_argument("names", nargs="*", help=" ".join(JOBS["gpu"]))
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    options = parser.parse_args()
    gpu = None if options.cpu else gpu_name()
    platform = "gpu" if gpu else "cpu"
    if unknown := set(options.names) - JOBS[platform].keys():
        parser.error(f"there is no job {sorted(unknown)} on the {platform.upper()}")
    print(describe(gpu), end="\n\n", flush=True)
    results = measure.measure(options.names or JOBS[platform], platform, options.repeats)
    if options.json:
        options.json.write_text(json.dumps(results))
    print(measure.table(results), end="\n\n")
    sys.exit("\n".join(measure.disagreements(results)) or None)


if __name__ == "__main__":
    main()
