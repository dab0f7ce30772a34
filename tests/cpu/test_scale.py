"""Many devices and many processes give what one gives."""

import gc
import json
import os
import socket
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.checks.training import X, Y, loss, network
from tests.cpu import job
from tests.helpers import KEY, ROOT, assert_close, assert_equal


def run(**options):
    trainer = fl.Trainer(loss, network(), optax.adam(0.01), key=KEY, **options)
    data = fl.DataLoader((X, Y), 20, shuffle=True)  # the last batch has 6 rows
    return trainer, dict(trainer.fit(data, 2, validation=data))


@pytest.mark.parametrize(
    "options", [{}, {"shard_params": True}, {"shard_params": True, "accumulate": 2}], ids=str
)
def test_four_devices_match_one(options):
    one, expected = run(accumulate=options.get("accumulate", 1))
    four, history = run(devices=jax.devices("cpu"), **options)
    assert_close((four.model, history), (one.model, expected), 1e-4)
    assert_close(four.step(*fl.cpu((X[:8], Y[:8]))), one.step(X[:8], Y[:8]), 1e-4)
    assert_close(fl.predict(four.model, X), fl.cpu(four.model)(X))
    assert_close(fl.evaluate(loss, four.model, (X, Y)), loss(one.model, X, Y), 1e-4)


def test_each_device_holds_a_quarter_of_the_batch_the_parameters_and_their_state():
    def held():
        gc.collect()
        return np.array([fl.memory()[device].bytes for device in jax.devices("cpu")])

    model, before = fl.read(fl.Dense(256, 256)), held()
    trainer = fl.Trainer(
        lambda m, x: m(x).mean(),
        model,
        optax.adam(0.01),
        devices=jax.devices("cpu"),
        shard_params=True,
    )
    trainer.step(np.ones((8, 256)))
    (batch,) = trainer._engine._sent[-1].data.arguments
    assert [shard.data.shape for shard in batch.addressable_shards] == [(2, 256)] * 4
    assert held() - before == pytest.approx([3 * 4 * (256 * 257) / 4] * 4, rel=0.05)


def test_a_checkpoint_restores_on_any_number_of_devices(tmp_path):
    four, _ = run(devices=jax.devices("cpu"), shard_params=True)
    four.save(tmp_path / "run")
    two = fl.Trainer(loss, network(), optax.adam(0.01), devices=jax.devices("cpu")[2:]).restore(
        tmp_path / "run"
    )
    assert_equal(two.model, four.model)
    assert_close(two.step(X[:8], Y[:8]), four.step(X[:8], Y[:8]), 1e-4)
    with pytest.raises(fl.TrainingError, match="class 3 at position 0"):
        four.fit([(X[:8], Y[:8] + 3)])


def launch(folder, *arguments):
    """Two processes of `job.py` on this machine."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = os.environ | {"JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "tests.cpu.job", address, folder, *arguments]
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
