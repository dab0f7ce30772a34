"""The training pass: mode, keys and buffers, also under transforms."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.helpers import KEY, assert_close, assert_equal, randn, trained
from tests.samples.blocks import ROWS, Aux, X, both, network
from tests.samples.catalogue import DropCell, Noisy


def test_a_pass_is_pure_and_returns_the_new_buffers():
    model = network()
    before = fl.read(model)
    (a, after), (b, _) = trained(model, X), trained(model, X)
    assert_equal((a, model), (b, before))
    assert jax.tree.structure(after) == jax.tree.structure(model)
    assert (int(after[3].calls), after.training) == (1, False)
    assert not np.allclose(a, trained(model, X, key=jax.random.key(1))[0])


def test_a_cached_jit_sees_the_mode():
    flag = jax.jit(lambda m: jnp.array(m.training))
    model = fl.Dense(1, 1)
    assert [bool(x) for x in (flag(model), fl.in_training(flag)(model)[0], flag(model))] == [
        False,
        True,
        False,
    ]


def test_every_use_and_every_derived_copy_sees_the_latest_buffers():
    def f(m):
        early = fl.bf16(m)
        m(X), early(X), m[:1](X), jax.tree.map(jnp.copy, m)(X)
        return m[1].calls

    noisy = Noisy(3)
    seen, after = fl.in_training(f)(fl.Chain(noisy, noisy), key=KEY)
    assert (int(seen), int(after[0].calls)) == (7, 7)


def test_two_calls_draw_two_masks():
    a, b = fl.in_training(lambda m: (m(jnp.ones(64)), m(jnp.ones(64))))(fl.Dropout(0.5), key=KEY)[0]
    assert (a != b).any()


def test_any_structure_of_layers_can_be_the_model():
    models = {"norm": fl.BatchNorm(3), "name": "pair", "more": [Noisy(3)]}
    _, after = fl.in_training(lambda m: m["more"][0](m["norm"](X)))(models, key=KEY)
    assert_close(after["norm"].running_mean, 0.1 * X.mean(0))
    assert (after["name"], int(after["more"][0].calls)) == ("pair", 1)


@pytest.mark.parametrize("still", [fl.freeze, fl.testmode])
def test_a_frozen_batchnorm_uses_its_running_statistics_and_keeps_them(still):
    model = still(fl.replace(fl.BatchNorm(3), {"running_mean": [1, 2, 3]}))
    y, after = trained(model, X)
    assert_equal((y, after), (model(X), model))


def test_testmode_can_be_undone():
    model = fl.testmode(fl.testmode(network()), "layers.3", on=False)
    assert fl.in_training(lambda m: [layer.training for layer in m])(model)[0] == [
        False,
        False,
        False,
        True,
    ]


def test_a_missing_key_and_a_missing_pass_are_errors():
    with pytest.raises(fl.TrainingError, match=r"layers\.2: Dropout.*key="):
        trained(network(), X, key=None)
    with pytest.raises(fl.TrainingError, match="needs a pass"):
        network().rng()
    with pytest.raises(fl.TrainingError, match="only in training"):
        Noisy(3).update(calls=1)


@pytest.mark.parametrize(
    ("change", "error"),
    [({"gain": 1.0}, ValueError), ({"calls": [1, 2]}, fl.ShapeError), ({"calls": 0.5}, TypeError)],
)
def test_update_takes_only_buffers_of_the_same_shape_and_kind(change, error):
    with pytest.raises(error, match=next(iter(change))):
        fl.in_training(lambda m: m.update(**change))(Noisy(3))


TRANSFORMS = {
    "jit": lambda f, x: jax.jit(f)(x),
    "vmap": lambda f, x: jax.vmap(f)(x[None]),
    "checkpoint": lambda f, x: jax.checkpoint(f)(x),
    "scan": lambda f, x: jax.lax.map(f, x[None]),
    "grad": lambda f, x: jax.grad(lambda x: f(x).sum())(x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("layer", [fl.Dropout(0.5), fl.BatchNorm(3)], ids=["rng", "update"])
def test_keys_and_updates_are_refused_under_the_users_own_transform(name, layer):
    with pytest.raises(fl.TrainingError, match=r"Remat, Recurrence or fluxlike\.gradient"):
        fl.in_training(lambda m: TRANSFORMS[name](lambda x: m(x), X))(layer, key=KEY)


def test_remat_changes_no_value_gradient_or_buffer():
    def step(model):
        return fl.withgradient(
            lambda m: fl.in_training(lambda m: (m(X) * m(X)).sum())(m, key=KEY), model
        )

    model = network()
    assert "remat" in str(jax.make_jaxpr(step)(fl.Remat(model))).replace("checkpoint", "remat")
    assert_close(jax.jit(step)(fl.Remat(model)), jax.jit(step)(model), 1e-4)


def test_gradient_works_inside_a_pass():
    def penalty(m):
        (dx,) = fl.gradient(lambda x: m(x).sum(), X)
        return jnp.square(dx).sum()

    step = jax.jit(
        lambda model: fl.withgradient(lambda m: fl.in_training(penalty)(m, key=KEY), model)
    )
    (_, after), (grads,) = step(network())
    assert int(after[3].calls) == 1
    assert grads[0].weight.any()


def test_a_users_cell_draws_a_mask_and_updates_buffers_at_every_step():
    class Counting(DropCell):
        def __init__(self):
            super().__init__(3, 32)
            self.noisy = Noisy(3)

        def __call__(self, x, state=None):
            return super().__call__(self.noisy(x), state)

    y, after = trained(fl.Recurrence(Counting()), randn(1, 5, 3))
    assert len({tuple(row) for row in (np.asarray(y[0]) == 0).tolist()}) == 5
    assert int(after.cell.noisy.calls) == 5


def test_a_nested_pass_under_scan_is_adopted_with_update():
    class Repeat(fl.Layer):
        def __init__(self):
            self.child = Noisy(3)

        def __call__(self, x):
            def step(child, key):
                return fl.in_training(lambda m: m(x))(child, key=key)[::-1]

            child, ys = jax.lax.scan(step, self.child, jax.random.split(self.rng(), 3))
            self.update(child=child)
            return ys

    assert int(fl.in_training(lambda m: (m(X), m(X)))(Repeat(), key=KEY)[1].child.calls) == 6


def test_a_layer_held_as_a_buffer_is_never_trained_and_can_be_updated():
    class Averaged(fl.Layer):
        buffers = ("teacher",)

        def __init__(self):
            self.student, self.teacher = fl.Dense(3, 1), fl.Dense(3, 1)

        def __call__(self, x):
            self.update(teacher=fl.fmap(lambda a, b: (a + b) / 2, self.teacher, self.student))
            return self.teacher(x)

    model = Averaged()
    y, after = trained(model, X)
    assert len(fl.params(model)) == 2
    assert_close(after.teacher.weight, (model.teacher.weight + model.student.weight) / 2)
    assert_close(y, after.teacher(X))


def test_input_gradients_of_a_trained_model_are_equal_and_change_nothing():
    _, model = trained(network(), X)
    before = fl.read(model)
    assert_equal(*(fl.gradient(lambda x: model(x).sum(), X) for _ in range(2)))
    assert_equal(model, before)


def test_a_copy_that_outlives_its_pass_is_a_plain_model_with_the_latest_buffers():
    noisy, leaked = Noisy(3), []
    model = fl.Chain(noisy, noisy)
    _, after = fl.in_training(lambda m: (leaked.append(m), m(X)))(model, key=KEY)
    assert jax.tree.structure(leaked[0]) == jax.tree.structure(model)
    assert_equal(leaked[0], after)
    assert (int(leaked[0][1].calls), leaked[0].training) == (2, False)
    _, other = fl.in_training(lambda m: leaked[0](m(X)))(Noisy(3), key=KEY)
    assert int(other.calls) == 1


def test_a_worker_threads_write_arrives_or_is_an_error():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        step = fl.in_training(lambda m: pool.submit(m, X).result())
        assert int(step(Noisy(3), key=KEY)[1].calls) == 1
        with pytest.raises((fl.TrainingError, jax.errors.UnexpectedTracerError)):
            jax.jit(step)(Noisy(3), key=KEY)


def test_recorded_gives_the_values_beneath_a_part_in_order():
    def f(m):
        m(jnp.zeros(1))
        return [fl.recorded(part, "aux") for part in (m, m[1:], m[0])]

    model = fl.Chain(Aux(), fl.Remat(Aux()), fl.Stack(Aux(), Aux()))
    for g in both(fl.in_training(f)):
        found = jax.tree.map(np.ndarray.tolist, fl.read(g(model)[0]))
        assert found == [[0, 1, [2, 3]], [1, [2, 3]], [0]]
    assert_close(model(np.zeros(1)), [4])


def test_a_recurrence_records_all_steps_as_one_entry_also_in_evaluate():
    def f(m, x):
        m(x, jnp.zeros(()))
        (steps,) = fl.recorded(m, "aux")
        return steps @ jnp.arange(3.0)

    assert fl.evaluate(f, fl.Recurrence(Aux()), (np.arange(3.0).reshape(1, 3, 1),)) == 5


def test_a_recorded_value_that_cannot_arrive_is_an_error():
    with pytest.raises(fl.TrainingError, match="needs the model's pass"):
        fl.recorded(Aux(), "aux")
    for f in (lambda m: jax.vmap(m)(X), jax.jit(lambda m: fl.recorded(m, "aux"))):
        with pytest.raises(fl.TrainingError, match=r"fluxlike\.vmap, fluxlike\.scan"):
            fl.in_training(f)(Aux())


def test_two_values_for_one_buffer_are_refused():
    class Cell(fl.Layer):
        buffers = ("state",)

        def __init__(self):
            self.state = (jnp.zeros(3),) * 2

    with pytest.raises(ValueError, match=r"two values for state.0 and state.1"):
        fl.in_training(lambda m: m.update(state=(ROWS[0], ROWS[1])))(Cell())


class Sampler(fl.Layer):
    def __call__(self, x):
        return x + jax.random.normal(self.rng(), x.shape)


def test_the_advice_for_a_random_layer_in_the_batch_works():
    def step(f):
        trainer = fl.Trainer(lambda m, t, x: fl.mse(m(x), f(m, t, x)), fl.Dense(3, 3), optax.sgd(0))
        return [float(trainer.step(Sampler(), ROWS)) for _ in range(2)]

    with pytest.raises(fl.TrainingError, match=r"predict\(layer, x, key=model.rng\(\)\)"):
        step(lambda m, layer, x: layer(x))
    assert len(set(step(lambda m, layer, x: fl.predict(layer, x, key=m.rng())))) == 2


def test_the_advice_for_mapping_over_sibling_blocks_works():
    class Mean(fl.Layer):
        def __init__(self, combine):
            self.a, self.b, self.combine = fl.Dense(3, 3), fl.Dense(3, 3), combine

        def __call__(self, x):
            return self.combine(jnp.add, self.a, self.b)(x)

    with pytest.raises(ValueError, match=r"(?s)fmap.*Stack"):
        fl.predict(Mean(jax.tree.map), ROWS)
    model = Mean(fl.fmap)
    assert_close(fl.predict(model, ROWS), model(ROWS))


def test_recorded_warns_of_a_name_that_nothing_recorded():
    def misspelt(model):
        fl.record(model, penalty=1.0)
        return fl.recorded(model, "penality")

    with pytest.warns(UserWarning, match="'penality' .* has penalty"):
        fl.in_training(misspelt)(fl.Scale(1))
