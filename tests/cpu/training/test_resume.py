import itertools
import os
import signal

import numpy as np
import optax
import pytest

import fluxlike as fl
from fluxlike.compiling.programs import Program
from tests.helpers import assert_equal, python
from tests.samples.classifier import X, Y, make, network, shuffled
from tests.samples.tiny import Shuffled, counter, dense, total


@pytest.mark.parametrize(
    ("saved", "other", "words"),
    [
        (*map(optax.inject_hyperparams(optax.sgd), (1.0, 0.1)), "learning_rate=1"),
        (optax.adam(0.1), optax.adamax(0.1), "scale_by_adamax"),
    ],
)
def test_restoring_into_another_optimiser_warns(saved, other, words, tmp_path):
    fl.Trainer(total, dense(), saved).save(tmp_path / "run")
    fl.Trainer(total, dense(), saved).restore(tmp_path / "run")
    with pytest.warns(UserWarning, match=words):
        fl.Trainer(total, dense(), other).restore(tmp_path / "run")


def test_a_save_from_a_signal_handler_knows_its_place(tmp_path):
    class Signalling(Shuffled):
        def __iter__(self):
            for index, batch in enumerate(np.eye(4)[:, None]):
                if index == 2:
                    os.kill(os.getpid(), signal.SIGTERM)
                yield batch

    trainer = counter()
    before = signal.signal(signal.SIGTERM, lambda *_: trainer.save(tmp_path / "run"))
    try:
        history = trainer.fit(Signalling())
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        resumed = counter().restore(tmp_path / "run")
        assert (resumed.fit(Signalling()), resumed.steps) == (history, 4)
    finally:
        signal.signal(signal.SIGTERM, before)


@pytest.fixture
def ctrl_c():
    """Python's usual handler, which a job started in the background does not get."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_at_the_worst_moment_leaves_a_trainer_that_resumes(tmp_path, monkeypatch):
    whole, stopped = make(), make()
    whole.fit(shuffled(), 2)
    call, calls = Program.__call__, itertools.count(1)

    def interrupted(program, *args):
        result = call(program, *args)  # the old buffers are gone, and the new ones not yet stored
        if next(calls) == 7:
            os.kill(os.getpid(), signal.SIGINT)
        return result

    monkeypatch.setattr(Program, "__call__", interrupted)
    monkeypatch.setattr(Program, "direct", lambda _: None)
    with pytest.raises(KeyboardInterrupt):
        stopped.fit(shuffled(), 2)
    stopped.save(tmp_path / "run")
    resumed = make(key=None).restore(tmp_path / "run")
    resumed.fit(shuffled())
    assert resumed.history == whole.history
    assert_equal(resumed.model, whole.model)


def test_a_run_resumes_bit_for_bit_in_a_new_process_in_mid_epoch(tmp_path):
    code = """
import sys, numpy as np, optax, fluxlike as fl
from tests.samples.classifier import X, Y, loss, network
noisy = lambda batch, rng: (batch[0] + rng.normal(size=batch[0].shape), batch[1])
model = network()
fl.seed(int(sys.argv[2]))
data = fl.DataLoader((X, Y), 8, shuffle=True, partial=False, transform=noisy)
trainer = fl.Trainer(loss, model, optax.adam(optax.cosine_decay_schedule(0.1, 20)))
if sys.argv[2] == "1":
    trainer.fit(data, steps=7)
    trainer.save(sys.argv[1])
else:
    trainer.restore(sys.argv[1])
trainer.fit(data, 2)
print(trainer.history, [np.asarray(x).tobytes() for x in fl.state(trainer.model).values()])
"""
    assert python("-c", code, tmp_path / "run", 1) == python("-c", code, tmp_path / "run", 2)


def test_restore_brings_frozen_flags_and_refuses_what_does_not_fit(tmp_path):
    frozen, other = (
        make(fl.freeze(network(), "layers.0")),
        make(optimizer=optax.sgd(0.1, momentum=0.9)),
    )
    frozen.save(tmp_path / "run")
    assert len(fl.params(make().restore(tmp_path / "run").model)) == 4
    with pytest.raises(
        fl.CheckpointError, match=r"optimizer\.0\.trace.*\n(.*\n)*.*optimizer\.0\.count"
    ):
        other.restore(tmp_path / "run")
    assert len(fl.params(other.model)) == 5
    fl.save(tmp_path / "model", network())
    with pytest.raises(fl.CheckpointError, match=r"trainer\.model = "):
        other.restore(tmp_path / "model")


def test_saving_after_a_failed_step_warns_and_keeps_the_error(tmp_path):
    trainer = make()
    trainer.step(X, Y + 3)
    with pytest.warns(UserWarning, match="step 1 failed"):
        trainer.save(tmp_path / "run")
    with pytest.raises(fl.TrainingError, match="class 3"):
        trainer.sync()
    assert np.isfinite(trainer.restore(tmp_path / "run").step(X, Y))
