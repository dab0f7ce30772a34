"""A run's state goes where it belongs, and nowhere else."""

import concurrent.futures
import functools
import itertools
import os
import signal
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import settings, stateful
from hypothesis import strategies as st

import fluxlike as fl
from tests.helpers import KEY, assert_close, assert_equal, python, randn

ONE = np.ones((1, 1), np.float32)
X = randn(12, 2)
BATCHES = [X[i : i + 4] for i in (0, 4, 8)]


def total(m, x):
    return m(x).sum()


def loss(m, x):
    return fl.mse(m(x), x[:, :1] ** 2)


def dense():
    return fl.Dense(1, 1, init=fl.ones)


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
        self.average = {n: self.DECAY * (self.average[n] + weights[n]) for n in self.states}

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
        self.average = {name: fl.state(self.model)[name] for name in self.states}

    @stateful.rule()
    def freeze_or_thaw(self):
        frozen = "bias" not in self.states
        self.trainer.model = (fl.thaw if frozen else fl.freeze)(self.trainer.model, "bias")
        if frozen:
            self.states["bias"], self.average["bias"] = (
                self.ADAM.init(self.model.bias),
                self.model.bias,
            )
        else:
            del self.states["bias"], self.average["bias"]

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


def test_the_best_file_outlives_a_new_batch_size_and_an_unfinished_epoch_counts(tmp_path):
    def best(trainer, size, **length):
        data = fl.DataLoader(np.ones((4, 1)), size)
        trainer.fit(data, **length, callbacks=[fl.SaveBest(tmp_path / "best")])
        return fl.load(tmp_path / "best").bias.item()

    trainer = fl.Trainer(lambda m, x: m(x).mean(), dense(), optax.sgd(1.0))
    assert best(trainer, 1, steps=2) == -2
    trainer.model = fl.replace(trainer.model, {"bias": [50]})
    assert best(trainer, 2, epochs=1) == -2


def test_early_stopping_has_its_full_patience_for_an_assigned_model():
    def clip(trainer, history):
        trainer.model = trainer.model

    trainer = fl.Trainer(total, dense(), optax.sgd(0))
    for _ in range(2):
        assert len(trainer.fit([ONE], 20, callbacks=[clip, fl.EarlyStopping(3)])["loss"]) == 4
        trainer.model = dense()
    trainer.fit([ONE], 5)
    trainer.loss = lambda m, x: total(m, x) + 1
    assert trainer.since("loss") == len(trainer.history["loss"])


class Shuffled:
    """Each batch moves its own weight, in a new order each epoch."""

    def __len__(self):
        return 4

    def __iter__(self):
        return iter(np.eye(4)[np.random.permutation(4), None])


def counter():
    return fl.Trainer(total, fl.Dense(4, 1, init=fl.zeros, bias=False), optax.sgd(-1.0))


def test_other_data_starts_an_epoch_and_a_shuffled_iterable_gives_each_item_once():
    trainer = counter()
    trainer.fit(fl.DataLoader(np.zeros((4, 4))), steps=3)
    trainer.fit(fl.DataLoader(np.eye(4)))
    data = Shuffled()
    for _ in range(12):
        trainer.fit(data, steps=1)
    assert trainer.model.weight.ravel().tolist() == [4] * 4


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


def test_a_loader_sees_items_that_are_added_and_a_subclass_is_obeyed():
    class Scaled(fl.DataLoader):
        def __iter__(self):
            return (x / 4 for x in super().__iter__())

    items = [1.0, 1.0]
    data = Scaled(items, 2)
    items += [5.0] * 6
    assert (len(data), fl.evaluate(lambda m, x: x.mean(), dense(), data)) == (4, 1)
    trainer = fl.Trainer(lambda m, x: (m(x[:, None]) * 0).mean() + x.mean(), dense(), optax.sgd(0))
    assert trainer.fit(data)["loss"] == [1]


def test_a_generator_keeps_the_batches_after_a_bad_one():
    trainer = counter()
    data = (np.eye(4)[:1] * (np.nan if index == 3 else 1) for index in range(50))
    with pytest.raises(fl.TrainingError, match="step 4"):
        trainer.fit(data)
    trainer.fit(data)
    assert trainer.model.weight[0].item() == 49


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


@pytest.mark.parametrize("size", [1, 1 << 17])
def test_a_step_that_would_spoil_a_weight_or_its_state_changes_nothing(size):
    model = {"small": jnp.ones(()), "w": jnp.ones(size)}
    broken = optax.partition({0: optax.sgd(0.1), 1: optax.sgd(np.inf)}, {"small": 0, "w": 1})
    for optimizer, x in ((optax.adam(0.1), 1e22), (broken, 1.0)):
        trainer = fl.Trainer(lambda m, x: m["small"] + m["w"][-1] * x, model, optimizer)
        before = trainer.opt_state
        trainer.step(np.float32(x))
        with pytest.raises(fl.TrainingError, match=r"too large to square|learning rate"):
            trainer.sync()
        assert_equal((trainer.model, trainer.opt_state), (model, before))


def test_a_fit_in_which_every_step_is_skipped_warns():
    with pytest.warns(UserWarning, match="all 3 steps were skipped"):
        fl.train(total, dense(), [ONE * 100], optax.sgd(0.1), 3, compute_dtype=jnp.float16)


def _optimisers():
    """Every optimiser that optax exports and that needs only a rate, and some wrappers."""
    for module in (optax, optax.contrib):
        for name in sorted(
            set(dir(module)) - {"lbfgs", "dpsgd", "optimistic_adam", "schedule_free", "sophia"}
        ):
            code = getattr(getattr(module, name), "__code__", None)
            if (
                code
                and "learning_rate" in code.co_varnames[:1]
                and not name.startswith(("scale_by", "_"))
            ):
                keyed = {"key": 0} if "key" in code.co_varnames[: code.co_argcount] else {}
                yield pytest.param(functools.partial(getattr(module, name), 0.01, **keyed), id=name)
    plateau = optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau(patience=1))
    yield pytest.param(lambda: optax.MultiSteps(plateau, 2), id="MultiSteps")
    yield pytest.param(lambda: optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01)), id="sam")


@pytest.mark.parametrize("build", list(_optimisers()))
def test_every_optimiser_equals_a_plain_loop(build):
    optimizer, params = build(), {"w": jnp.asarray(randn(2, 2))}

    def f(p, x):
        return jnp.square(x @ p["w"] - 1).mean()

    @jax.jit
    def plain(params, state):
        value, grads = jax.value_and_grad(f)(params, X)
        try:
            updates, state = optimizer.update(grads, state, params, value=value)
        except TypeError:
            updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    trainer, state = fl.Trainer(f, params, optimizer), optimizer.init(params)
    for _ in range(3):
        trainer.step(X)
        params, state = plain(params, state)
    assert_close(trainer.model, params, 1e-4)


def test_zero_nans_works_and_lookahead_says_why_not():
    optimizer = optax.chain(optax.zero_nans(), optax.sgd(0.1))
    trained = fl.train(lambda w, x: jnp.sqrt(w**2).sum(), jnp.arange(2.0), [ONE], optimizer)
    assert_close(trained, [0, 0.9])
    with pytest.raises(TypeError, match="LookaheadParams"):
        fl.Trainer(total, dense(), optax.lookahead(optax.sgd(0.1), 2, 0.5))


def test_labels_and_masks_may_have_the_models_shape():
    model = fl.Chain(dense())
    labels = jax.tree.map(lambda x: "moves" if x.ndim == 2 else "stays", model)
    optimizer = optax.partition({"moves": optax.sgd(1.0), "stays": optax.set_to_zero()}, labels)
    assert_close(fl.train(total, model, [ONE], optimizer), (0 * ONE, np.zeros(1)))
    shared = jnp.ones(1)
    tied = {"a": shared, "b": shared, "c": jnp.ones(1)}
    decay = optax.add_decayed_weights(-0.5, {"a": True, "b": True, "c": False})
    trained = fl.train(lambda m, x: 0 * (m["a"] + m["c"]).sum(), tied, [ONE], decay)
    assert {name: x.item() for name, x in trained.items()} == {"a": 0.5, "b": 0.5, "c": 1}


def test_a_step_with_a_large_array_prints_nothing():
    code = """
import os, numpy as np, optax, fluxlike as fl
os.dup2(1, 2)
model = fl.Chain(fl.Dense(2, 2048, fl.tanh), fl.Dense(2048, 2))
fl.train(lambda m, x: fl.mse(m(x), x), model, [np.ones((4096, 2))], optax.sgd(0.1))
"""
    assert python("-c", code) == ""
