"""The text classifier through a SIGTERM, on a mesh and in two processes, and a carried state."""

import csv
import os
import signal
import socket
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
import torch

import fluxlike as fl
from examples import text_classifier
from tests.helpers import ROOT, assert_close, assert_equal, randn

pytestmark = pytest.mark.filterwarnings("ignore:there is no GPU")
STEPS, EVERY = 100, 25
JOB = f"""
import sys, jax
from examples import text_classifier
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
text_classifier.main(sys.argv[3], {STEPS}, {EVERY}, jax.make_mesh((2, 2), ("model", "data")))
"""


def outcome(folder):
    rows = list(csv.reader((folder / "log.csv").read_text().splitlines()))
    return np.array(rows[1:], float), fl.load(folder / "best.safetensors")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert text_classifier.main(folder, STEPS, EVERY).history["val_auc"][-1] > 0.55
    return outcome(folder)


def test_it_survives_a_sigterm(unbroken, tmp_path):
    code = f"""
import os, signal, sys, threading
import tests.conftest  # the same settings, and so the same arithmetic
from examples import text_classifier
soon = lambda *_: threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGTERM)).start()
text_classifier.main(sys.argv[1], {STEPS}, {EVERY}, callbacks=[soon])
"""
    stopped = subprocess.run([sys.executable, "-c", code, tmp_path], cwd=ROOT, timeout=300)
    assert stopped.returncode == 128 + signal.SIGTERM
    text_classifier.main(tmp_path, STEPS, EVERY)
    assert_equal(outcome(tmp_path), unbroken)


def test_it_gives_the_same_on_a_mesh(unbroken, tmp_path):
    text_classifier.main(tmp_path, STEPS, EVERY, jax.make_mesh((2, 2), ("data", "model")))
    assert_close(outcome(tmp_path), unbroken, 1e-3)


def test_it_gives_the_same_in_two_processes(unbroken, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {k: v for k, v in os.environ.items() if "proxy" not in k.lower()} | {
        "JAX_PLATFORMS": "cpu"
    }
    commands = [[sys.executable, "-c", JOB, address, str(rank), tmp_path] for rank in range(2)]
    jobs = [subprocess.Popen(command, cwd=ROOT, env=env) for command in commands]
    try:
        assert [job.wait(200) for job in jobs] == [0, 0]
    finally:
        for job in jobs:
            job.kill()
    assert_close(outcome(tmp_path), unbroken, 1e-3)


def test_a_stateful_lstm_follows_pytorchs_losses():
    torch.manual_seed(0)
    module, x = torch.nn.LSTM(2, 3, bias=False, batch_first=True), randn(4, 20, 2)
    model = fl.replace(fl.from_torch(module), {"return_state": True})
    batches = [x[:, start : start + 5] for start in range(0, 20, 5)]

    def loss(model, state, x):
        y, state = model(x, state)
        return fl.mse(y[..., :2], x), state

    trainer = fl.Trainer(loss, model, optax.adam(0.05), carry=fl.initialstates(model, 4))
    optimizer, expected = torch.optim.Adam(module.parameters(), 0.05), []
    for _ in range(3):
        state = None
        for batch in map(torch.tensor, batches):
            y, state = module(batch, state)
            value, state = (y[..., :2] - batch).square().mean(), [s.detach() for s in state]
            optimizer.zero_grad(), value.backward(), optimizer.step()
            expected.append(value.item())
    assert trainer.fit(batches, 3, every=1)["loss"] == pytest.approx(expected, rel=1e-4)
