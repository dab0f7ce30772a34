"""One contender in a process of its own, which answers commands on its standard input."""

import collections
import importlib
import json
import math
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.tasks import Task


def timed(contender, count):
    """Seconds for one unit of work, in a run that is already under way."""
    contender.run(contender.granule)
    start = time.perf_counter()
    own = contender.run(count)
    return (own or time.perf_counter() - start) / count


def kernel_times(contender, count):
    """For each GPU kernel of a JAX contender, its launches and microseconds in one step."""
    import jax

    totals = collections.defaultdict(lambda: [0.0, 0.0])
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            contender.run(count)
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    lines = [line for plane in profile.planes if "GPU" in plane.name for line in plane.lines]
    for event in (event for line in lines if "Stream" in line.name for event in line.events):
        totals[event.name][0] += 1 / count
        totals[event.name][1] += event.duration_ns / 1e3 / count
    return totals


def main(entry, row, folder, platform):
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever libraries print is not a reply
    module, name = entry.split(":")
    contender = getattr(importlib.import_module(module), name)(
        Task(row, Path(folder), platform == "gpu")
    )

    def rounded(count):
        return (
            math.ceil(max(count, contender.fewest if platform == "gpu" else 4) / contender.granule)
            * contender.granule
        )

    checked = {"first": contender.check()} if contender.check else {}
    start = time.perf_counter()
    reply = {"first": contender.probe(), "startup": time.perf_counter() - start} | checked
    count = rounded(1)
    for _ in range(3):
        timed(contender, count)
    print(json.dumps(reply | {"parameters": contender.parameters}), file=replies)
    for command in map(str.strip, sys.stdin):
        if command == "calibrate":
            for _ in range(2):  # what a run costs besides its steps weighs most in a short one
                tried, count = count, rounded(0.25 / timed(contender, count))
                if count == tried:
                    break
            reply = count
        elif command == "time":
            reply = timed(contender, count)
        elif command == "profile":
            reply = kernel_times(contender, rounded(1))
        else:
            reply = {"peak": contender.peak_bytes(), "last": (contender.check or contender.probe)()}
        print(json.dumps(reply), file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
