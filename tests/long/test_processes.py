"""Many processes give what one gives."""

import json
import os
import socket
import subprocess
import sys

import jax
import pytest

import fluxlike as fl
from tests.helpers import ROOT, assert_close
from tests.long import job
from tests.samples.classifier import X, Y


@pytest.fixture(autouse=True)
def _default_to_the_cpu():
    """The processes run on the CPU, and so does the run that they are compared with."""
    with jax.default_device(fl.cpu.device):
        yield


def launch(folder, *arguments):
    """Two processes of `job.py` on this machine."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = os.environ | {"JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "tests.long.job", address, folder, *arguments]
    return [subprocess.Popen([*command, str(rank)], cwd=ROOT, env=env) for rank in range(2)]


def finish(processes):
    try:
        return [process.wait(timeout=240) for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_two_processes_match_one_and_resume_after_one_is_killed(tmp_path):
    survivor, victim = launch(tmp_path, "die")
    try:
        assert finish([victim]) == [-9]
    finally:
        survivor.kill()  # as a scheduler would
        survivor.wait()
    assert finish(launch(tmp_path, "resume")) == [0, 0]

    alone = job.trainer(0, None)
    alone.fit(job.loader(job.Rows()), job.EPOCHS, validation=(X, Y))
    reports = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert [(r["resumed_at"], r["bar"]) for r in reports] == [(3, True), (3, False)]
    assert all("class 7 at position 5" in report["error"] for report in reports)
    # Each loads half of the two full batches, and all of the last, which four devices cannot share.
    assert [len(report["rows"]) for report in reports] == [2 * (10 + 10 + 6)] * 2
    assert set(reports[0]["rows"][:20]).isdisjoint(reports[1]["rows"][:20])
    restored = job.trainer(5, None).restore(tmp_path / "run")
    assert_close((restored.model, dict(restored.history)), (alone.model, dict(alone.history)), 1e-4)
    assert_close(fl.load(tmp_path / "best"), alone.model, 1e-4)
