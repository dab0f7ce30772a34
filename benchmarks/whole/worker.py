"""One run of one job, which starts when a line comes on the standard input."""

import importlib
import itertools
import json
import sys
import time

from benchmarks.whole.jobs import JOBS, PREDICTED, data

PHASES = "tracing", "loading", "compiling", "running"


def split(spans, start, end):
    """Seconds by phase. Phases overlap, and a moment goes to the first in `PHASES` that has it."""
    spans, seconds = [*spans, ("running", start, end)], dict.fromkeys(PHASES, 0.0)
    edges = sorted({min(max(edge, start), end) for _, *own in spans for edge in own})
    for a, b in itertools.pairwise(edges):
        now = {phase for phase, first, last in spans if first <= a and b <= last}
        seconds[min(now, key=PHASES.index)] += b - a
    return seconds


def main(library, name, rate, platform):
    module, spans = importlib.import_module(f"benchmarks.whole.with_{library}"), []
    job = JOBS[platform][name]
    x, y = data(name, job)
    module.start(platform, spans)
    print("ready", flush=True)
    sys.stdin.readline()
    start = time.time()
    scores = module.run(name, job, x, y, float(rate), platform)
    end = time.time()
    accuracy = float((module.classes(scores) == y[:PREDICTED]).mean())
    print(json.dumps({"seconds": end - start, "accuracy": accuracy} | split(spans, start, end)))


if __name__ == "__main__":
    main(*sys.argv[1:])
