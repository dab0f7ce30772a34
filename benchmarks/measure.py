"""Running a row's contenders side by side, and checking that they compute the same thing."""

import json
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from benchmarks import with_fluxlike
from benchmarks.tasks import BATCH


class Worker:
    def __init__(self, row, name, entry, folder, platform):
        self.row, self.name, self.entry = row, name, entry
        self.log = folder / f"{row} {name}.log"
        env = os.environ | {
            "JAX_PLATFORMS": "cuda,cpu" if platform == "gpu" else "cpu",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.25",  # a row's contenders share the GPU
            # Every library compiles from nothing.
            "FLUXLIKE_CACHE": "0",
            "TORCHINDUCTOR_CACHE_DIR": str(folder / f"inductor-{row}"),
            "TRITON_CACHE_DIR": str(folder / f"triton-{row}"),
        }
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.worker", entry, row, str(folder), platform],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                bufsize=1,
                env=env,
            )
        self.result = {"row": row, "name": name, "times": []}
        self.result |= self.ask(None) or {}

    def ask(self, command):
        if "error" in self.result:
            return None
        if command:
            print(command, file=self.process.stdin)
        if line := self.process.stdout.readline():
            return json.loads(line)
        self.result["error"] = self.log.read_text()[-1500:]
        return None


def measure(rows, folder, platform, *, jobs=1, repeats=7, profile=()):
    """Results for `{row: {name: entry}}`. Contenders are timed in turns, one at a time."""
    with ThreadPoolExecutor(jobs) as pool:
        starting = []
        for row, contenders in rows.items():
            with_fluxlike.write_weights(row, folder)
            starting += [pool.submit(Worker, row, *x, folder, platform) for x in contenders.items()]
    workers = [future.result() for future in starting]
    for worker in workers:
        worker.ask("calibrate")
    for _ in range(repeats):
        for worker in workers:
            worker.result["times"].append(worker.ask("time"))
    for worker in workers:
        worker.result |= worker.ask("finish") or {}
        if worker.name in profile:
            worker.result["kernels"] = worker.ask("profile")
        worker.process.kill()
        worker.process.communicate()
    return [worker.result for worker in workers]


def disagreements(results):
    """Why a row's comparison cannot be trusted, if it cannot."""
    for result in results:
        ours = next(other for other in results if other["row"] == result["row"])
        label = f"{result['row']}, {result['name']}"
        if "error" in result:
            yield f"{label} failed:\n{result['error']}"
        elif "error" in ours:
            continue
        elif result["parameters"] != ours["parameters"]:
            yield f"{label} has {result['parameters']} parameters, not {ours['parameters']}"
        elif not math.isclose(
            result["first"], ours["first"], rel_tol=1e-2 if "resnet" in result["row"] else 2e-3
        ):
            yield f"{label} starts at {result['first']}, not {ours['first']}"
        elif result["row"] in BATCH and not result["last"] < result["first"]:
            yield f"{label} did not learn: its loss went from {result['first']} to {result['last']}"
