import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.helpers import assert_close, compilations, randn
from tests.samples.tiny import ONE, one


def test_randomness_on_the_host_is_refused():
    def mixup(m, x):
        return m(x * np.random.beta(1, 1)).sum()

    for run in (
        lambda: fl.Trainer(mixup, one(), optax.sgd(0.1)).step(ONE),
        lambda: fl.evaluate(mixup, one(), [ONE]),
        lambda: fl.predict(lambda x: mixup(jnp.abs, x), ONE),
        lambda: fl.Predictor(lambda x: mixup(jnp.abs, x))(ONE),
    ):
        with pytest.raises(ValueError, match=r"model\.rng\(\)"):
            run()


def test_predict_lets_go_of_a_dropped_model():
    def used():
        table = np.ones(1 << 19, np.float32)
        fl.predict(fl.Chain(one(), lambda x: (x[0] * table).sum()), ONE)
        return weakref.ref(table)

    table = used()
    gc.collect()
    assert table() is None


def test_a_fourth_compilation_names_what_changed():
    model = one()
    trainer = fl.Trainer(lambda m, x: m(x).sum(), model, optax.sgd(0))
    for run in (trainer.step, lambda x: fl.predict(model, x)):
        with pytest.warns(UserWarning, match=r"fourth time.*\[3,1\].*\[4,1\]") as caught:
            for rows in range(1, 6):
                run(np.ones((rows, 1)))
        assert len(caught) == 1


OPTIMISERS = {
    "sgd": lambda rate: optax.sgd(rate, momentum=9 * rate),
    "adamw": lambda rate: optax.chain(optax.clip(rate), optax.adamw(rate, weight_decay=2 * rate)),
    "schedule": lambda rate: optax.adam(optax.cosine_decay_schedule(rate, 7)),
    "in a cond": lambda rate: optax.apply_if_finite(optax.sgd(rate), 3),
    "muon": lambda rate: optax.contrib.muon(rate),
}


@pytest.mark.parametrize("name", OPTIMISERS)
def test_another_model_fold_or_rate_compiles_nothing_and_takes_optaxs_own_step(name):
    def loss(m, x):
        return fl.mse(m(x), x)

    def trained(rate, rows):
        model, x = fl.Dense(2, 2), randn(rows, 2)
        return model, x, fl.train(loss, model, fl.DataLoader(x, 4), OPTIMISERS[name](rate), steps=1)

    trained(0.011, 8)
    with compilations() as seen:
        model, x, found = trained(0.037, 12)
    assert not seen
    optimizer = OPTIMISERS[name](0.037)

    @jax.jit
    def step(model):
        updates, _ = optimizer.update(jax.grad(loss)(model, x[:4]), optimizer.init(model), model)
        return optax.apply_updates(model, updates)

    assert_close(found, step(model))


def test_an_annealed_weight_compiles_once_more_and_then_never():
    weight = 0.5
    trainer = fl.Trainer(lambda m, x: weight * jnp.cos(m(x) - 1).sum(), one(), optax.sgd(0))
    for weight in (0.5, 0.25):
        assert trainer.step(ONE) == weight
    with compilations() as seen:
        for weight in (0.125, 2.0, 0.5):
            assert trainer.step(ONE) == weight
    assert not seen


def test_loops_outside_jit_compile_once():
    class Cell(fl.Layer):
        def __init__(self):
            self.inner = fl.Dense(1, 1)

        def __call__(self, x, state=None):
            y = self.inner(x) + (0 if state is None else state)
            return y, y

    def run(x):
        fl.scan(lambda c, y: (c + y * x[0], c), x[0], x)
        fl.gradient(lambda m: m(x).sum(), fl.Recurrence(Cell()))
        return fl.Recurrence(Cell())(x)

    run(jnp.ones((4, 1)))
    x = jnp.asarray(randn(4, 1))
    with compilations() as seen:
        run(x)
    assert not seen


def test_update_compiles_a_line_search_once_and_lets_go_of_a_dropped_optimiser():
    def step(opt, w, target):
        def loss(w):
            return ((w - target) ** 2).sum()

        value, (grads,) = fl.withgradient(loss, w)
        return fl.update(opt, w, grads, value=value, value_fn=loss)

    w, targets = jnp.zeros(2), [jnp.ones(2), jnp.array([3.0, 3])]
    opt = fl.setup(optax.lbfgs(), w)
    step(*step(opt, w, targets[0]), targets[0])
    with compilations() as seen:
        opt, w = step(*step(opt, w, targets[1]), targets[1])
    assert not seen
    assert_close(w, targets[1], 1e-3)
    optimizer = optax.adam(0.1)
    fl.update(fl.setup(optimizer, w), w, w)
    alive = weakref.ref(optimizer.update)
    del optimizer
    gc.collect()
    assert alive() is None


def test_programs_that_differ_only_in_a_derivative_or_a_callback_are_not_shared():
    def step_with(slope, seen):
        f = jax.custom_jvp(lambda x: x)
        f.defjvp(lambda x, dx: (x[0], slope * dx[0]))
        fl.predict(lambda x: jax.debug.callback(lambda y: seen.append(y.item()), x) or x, ONE)
        return fl.train(lambda m, x: f(m(x)).sum(), one(), [ONE], optax.sgd(1.0)).weight.item()

    first, second = [], []
    assert (step_with(2, first), step_with(3, second)) == (-1, -2)
    jax.effects_barrier()
    assert first == second == [1]


def on_the_host(slope):
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, g: (jax.pure_callback(lambda y: slope * y, g, g),))
    return f


def told_of_zeros(slope):
    def rule(primals, tangents):
        is_fixed = isinstance(tangents[1], jax.custom_derivatives.SymbolicZero)
        return primals[0], (slope if is_fixed else 1) * tangents[0]

    f = jax.custom_jvp(lambda x, y: x)
    f.defjvp(rule, symbolic_zeros=True)
    return lambda x: f(x, jnp.ones(()))


def closing_over_its_input(slope):
    def outer(x):
        factor, f = slope * jnp.sign(jax.lax.stop_gradient(x)), jax.custom_vjp(lambda x: x)
        f.defvjp(lambda x: (x, None), lambda _, g: (factor * g,))
        return f(x)

    return outer


def solving(slope):
    def root(x):
        solve = lambda f, _: slope * jax.lax.stop_gradient(x)  # noqa: E731
        return jax.lax.custom_root(lambda y: y - slope * x, x, solve, lambda _, y: y)

    return root


@pytest.mark.parametrize("make", [on_the_host, told_of_zeros, closing_over_its_input, solving])
def test_a_derivative_that_the_trace_does_not_show_is_still_its_own(make):
    def trained(f):
        return fl.train(lambda m, x: f(m(x)).sum(), one(), [ONE], optax.sgd(1.0)).weight.item()

    assert [trained(make(slope)) for slope in (2.0, 3.0)] == [-1, -2]


def test_settings_inside_jaxs_own_operations_tell_programs_apart():
    def place(side):
        return fl.predict(lambda x: jnp.searchsorted(x, x, side=side), np.arange(2.0)).tolist()

    assert (place("left"), place("right")) == ([0, 1], [1, 2])


def test_a_replaced_callback_is_followed_by_the_next_fit():
    def loss(m, x):
        jax.debug.callback(log.append, x)
        return m(jax.pure_callback(np.negative, x, x)).sum()

    trainer, logs = fl.Trainer(loss, one(), optax.sgd(0)), ([], [])
    for log in logs:  # noqa: B007 (the loss reads it)
        assert trainer.fit([ONE] * 3)["loss"] == [-1]
    jax.effects_barrier()
    assert [len(log) for log in logs] == [3, 3]


def test_a_float_in_a_block_in_64_bits_may_change():
    def shifted(x, by):
        with jax.enable_x64(True):
            return (x.astype(jnp.float64) + by).astype(jnp.float32)

    assert [fl.predict(functools.partial(shifted, by=by), ONE) for by in (1.0, 2.0)] == [2, 3]
