"""Running the jobs one at a time, and their table."""

import json
import os
import subprocess
import sys
import tempfile

from benchmarks.whole.worker import PHASES

# The second run finds the first one's cache, and has another learning rate.
RUNS = {"PyTorch": ("torch", 1e-3), "first": ("fluxlike", 1e-3), "second": ("fluxlike", 7e-4)}


def _start(name, library, rate, platform, cache):
    env = os.environ | {
        "JAX_PLATFORMS": "cuda,cpu" if platform == "gpu" else "cpu",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # the processes that wait share the GPU
        "FLUXLIKE_CACHE": f"{cache}/{name}",
    }
    env.pop("JAX_COMPILATION_CACHE_DIR", None)
    command = [sys.executable, "-m", "benchmarks.whole.worker", library, name, str(rate), platform]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=env)


def _round(names, platform):
    """All processes import and start their device together, and then wait for their turn."""
    with tempfile.TemporaryDirectory() as cache:
        workers = {
            (name, run): _start(name, *RUNS[run], platform, cache) for name in names for run in RUNS
        }
        for worker in workers.values():
            worker.stdout.readline()
        return {key: json.loads(x.communicate("go\n")[0]) for key, x in workers.items()}


def measure(names, platform, repeats):
    """For each job and run, the repeat with the median time."""
    rounds = [_round(names, platform) for _ in range(repeats)]

    def median(key):
        found = sorted((each[key] for each in rounds), key=lambda result: result["seconds"])
        return found[len(found) // 2] | {"all": [result["seconds"] for result in found]}

    return {name: {run: median((name, run)) for run in RUNS} for name in names}


def table(results):
    """The ratio is PyTorch's time over ours."""
    names = ["Job", "Run", "Time", "Ratio", *map(str.capitalize, PHASES)]
    lines = [f"| {' | '.join(names)} |", "|---|---|" + "--:|" * (len(names) - 2)]
    for name, runs in results.items():
        for run, result in runs.items():
            ratio = runs["PyTorch"]["seconds"] / result["seconds"]
            ours = [f"{ratio:.2f}", *(f"{result[phase]:.1f}" for phase in PHASES)]
            first, rest = (name, [""] * len(ours)) if run == "PyTorch" else ("", ours)
            lines.append(
                f"| {' | '.join([first, run, format(result['seconds'], '.1f') + ' s', *rest])} |"
            )
    return "\n".join(lines)


def disagreements(results):
    for name, runs in results.items():
        for run, result in runs.items():
            if result["accuracy"] < 0.9:
                yield f"{name}, {run} did not learn: its accuracy is {result['accuracy']:.0%}"
