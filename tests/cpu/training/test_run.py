"""A run's state goes where it belongs, and nowhere else."""

import concurrent.futures
import itertools
import tempfile

import jax
import numpy as np
import optax
import pytest
from hypothesis import settings, stateful
from hypothesis import strategies as st

import fluxlike as fl
from tests.helpers import KEY, assert_close
from tests.samples.tiny import ONE, X, counter, dense, total

BATCHES = [X[i : i + 4] for i in (0, 4, 8)]


def loss(m, x):
    return fl.mse(m(x), x[:, :1] ** 2)


class Machine(stateful.RuleBasedStateMachine):
    """Any sequence of calls equals a loop in which each array has an Adam of its own."""

    ADAM, DECAY = optax.adam(0.1), 0.5

    def __init__(self):
        super().__init__()
        self.model = fl.Dense(2, 1, key=KEY)
        self.states = {name: self.ADAM.init(x) for name, x in fl.state(self.model).items()}
        self.average, self.position = fl.state(self.model), 0
        self.trainer, self.folder = self.new(), tempfile.TemporaryDirectory()

    def new(self):
        return fl.Trainer(loss, fl.Dense(2, 1, key=KEY), self.ADAM, ema=self.DECAY)

    def teardown(self):
        self.folder.cleanup()

    def advance(self, x):
        grads, weights = fl.state(jax.grad(loss)(self.model, x)), fl.state(self.model)
        for name, state in self.states.items():
            update, self.states[name] = self.ADAM.update(grads[name], state)
            weights[name] += update
        self.model = fl.replace(self.model, weights)
        self.average |= {n: self.DECAY * (self.average[n] + weights[n]) for n in self.states}

    def advance_in_order(self, count):
        for _ in range(count):
            self.advance(BATCHES[self.position])
            self.position = (self.position + 1) % 3

    @stateful.rule()
    def step(self):
        self.trainer.step(BATCHES[0])
        self.advance(BATCHES[0])

    @stateful.rule(steps=st.integers(1, 4), every=st.sampled_from([None, 2]))
    def fit(self, steps, every):
        self.trainer.fit(BATCHES, steps=steps, every=every)
        self.advance_in_order(steps)

    @stateful.rule()
    def interrupt(self):
        def once(trainer, history):
            raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            self.trainer.fit(BATCHES, steps=9, every=1, callbacks=[once])
        self.advance_in_order(1)

    @stateful.rule()
    def fail(self):
        self.trainer.step(BATCHES[0] * np.nan)
        with pytest.raises(fl.TrainingError):
            self.trainer.sync()

    @stateful.rule()
    def save_and_restore(self):
        self.trainer.save(f"{self.folder.name}/run")
        self.trainer = self.new().restore(f"{self.folder.name}/run")

    @stateful.rule()
    def assign(self):
        self.trainer.model = fl.fmap(lambda x: x / 2, self.trainer.model)
        self.model = fl.fmap(lambda x: x / 2, self.model)
        self.average = fl.state(self.model)

    @stateful.rule()
    def freeze_or_thaw(self):
        frozen = "bias" not in self.states
        self.trainer.model = (fl.thaw if frozen else fl.freeze)(self.trainer.model, "bias")
        if frozen:
            self.states["bias"] = self.ADAM.init(self.model.bias)
        else:
            del self.states["bias"]

    @stateful.rule()
    def reset(self):
        self.trainer.reset("weight")
        self.states["weight"] = self.ADAM.init(self.model.weight)
        self.average["weight"] = self.model.weight

    @stateful.invariant()
    def agrees(self):
        assert_close(self.trainer.model, self.model, 1e-4)
        assert_close(self.trainer.ema_model, fl.replace(self.model, self.average), 1e-4)


TestAnySequence = Machine.TestCase
TestAnySequence.settings = settings(max_examples=6, stateful_step_count=10)


def test_a_thawed_array_starts_as_in_a_new_run_while_the_schedule_goes_on():
    rate = optax.piecewise_constant_schedule(0.02, {200: 0.5})
    trainer = fl.Trainer(total, fl.freeze(dense(), "bias"), optax.adam(rate))
    trainer.fit([ONE], 300)
    trainer.model = fl.thaw(trainer.model)
    trainer.fit([ONE], 10)
    assert trainer.model.bias.item() == pytest.approx(-0.1, rel=1e-3)


def test_assigned_weights_are_not_pulled_back_to_a_copy_in_the_state():
    trainer = fl.Trainer(total, dense(), optax.contrib.schedule_free_adamw(1e-3))
    trainer.step(ONE)
    trainer.model = fl.fmap(lambda x: x * 0 + 5, trainer.model)
    trainer.fit([ONE], 50)
    assert trainer.model.weight.item() == pytest.approx(4.97, abs=0.03)


def test_another_thread_gets_snapshots_during_a_fit():
    trainer = counter()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        fit = pool.submit(trainer.fit, itertools.repeat(np.eye(4)[:1]), steps=3000)
        seen = [
            trainer.model.weight[0].item()
            for _ in itertools.takewhile(lambda _: not fit.done(), itertools.count())
        ]
    assert seen == sorted(seen)
    assert fit.result()


def test_a_frozen_array_keeps_its_average_through_a_file_and_a_thaw(tmp_path):
    def new(model):
        return fl.Trainer(total, model, optax.sgd(1.0), ema=0.5)

    trainer = new(dense())
    trainer.step(ONE)
    trainer.model = fl.freeze(trainer.model, "bias")
    trainer.step(ONE)
    trainer.save(tmp_path / "run")
    trainer = new(trainer.model).restore(tmp_path / "run")
    assert (trainer.model.bias.item(), trainer.ema_model.bias.item()) == (-1, -0.5)
    trainer.model = fl.thaw(trainer.model)
    trainer.step(ONE)
    assert trainer.ema_model.bias.item() == -1.25


def test_a_carry_that_starts_as_an_integer_takes_the_type_that_the_loss_gives(tmp_path):
    def new():
        return fl.Trainer(
            lambda m, c, x: (total(m, x), 0.5 * c + 0.5), dense(), optax.sgd(0), carry=0
        )

    stepped, fitted, assigned = new(), new(), new()
    for _ in range(3):
        stepped.step(ONE)
    fitted.fit(fl.DataLoader(np.ones((5, 1)), 2), 2)
    fitted.save(tmp_path / "run")
    assigned.carry = 0.875
    for trainer in (stepped, fitted, assigned, new().restore(tmp_path / "run")):
        assert trainer.carry == 0.875
