"""`vmap` and `scan`, in a pass and outside one."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.helpers import KEY, assert_equal, randn
from tests.samples.blocks import X
from tests.samples.catalogue import Noisy


def test_outside_a_pass_the_transforms_are_jaxs():
    def program(vmap, scan):
        inner = vmap(lambda a, b: a * b, (1, None), 1)
        return jax.make_jaxpr(lambda x: scan(lambda c, a: (c, inner(a, c)), 2.0, x, reverse=True))

    x = randn(2, 3, 4)
    ours, theirs = program(fl.vmap, fl.scan)(x), program(jax.vmap, jax.lax.scan)(x)
    assert str(ours.eqns[-1]) == str(*theirs.eqns)


def test_an_integer_buffer_that_varies_under_vmap_is_refused():
    def f(m):
        fl.vmap(lambda n: m.update(calls=n))(jnp.arange(2))

    with pytest.raises(fl.TrainingError, match="has no average"):
        fl.in_training(f)(Noisy(3))


def test_an_edit_in_mid_pass_survives_a_scan_and_a_gradient_takes_no_write():
    def f(m):
        edited = fl.replace(m, {"calls": 10})
        fl.scan(lambda _, x: (None, edited(x)), None, randn(3, 2, 3))
        (grads,) = fl.gradient(lambda m: m(X).sum(), m)
        doubled = jax.tree.map(lambda g: 2 * g, grads)
        m(X)
        return m.calls, grads.calls, doubled.calls, jax.tree.map(jnp.add, m, grads).calls

    assert [*map(int, fl.in_training(f)(Noisy(3), key=KEY)[0])] == [15, 0, 0, 15]


class LookUp(fl.Layer):
    """An argmax, which would hide a NaN, of an embedding under a transform."""

    def __init__(self, how):
        self.table, self.how = fl.Embedding(3, 2), how

    def __call__(self, x):
        return WAYS[self.how](self.table, x).argmax(-1)


WAYS = {
    "Remat": lambda f, x: fl.Remat(f)(x),
    "fl.vmap": lambda f, x: fl.vmap(f)(x),
    "fl.scan": lambda f, x: fl.scan(lambda _, i: (None, f(i)), None, x)[1],
    "jit": lambda f, x: jax.jit(f)(x),
    "jax.vmap": lambda f, x: jax.vmap(f)(x),
    "jax.lax.map": lambda f, x: jax.lax.map(f, x),
    "while_loop": lambda f, x: jax.lax.while_loop(
        lambda y: (y == 0).all(), lambda _: jax.lax.stop_gradient(f)(x), jnp.zeros((2, 2))
    ),
}


@pytest.mark.parametrize("how", WAYS)
def test_a_check_on_values_arrives_through_any_transform(how):
    model, good, bad = LookUp(how), np.array([0, 2]), np.array([0, 7])
    assert_equal(fl.predict(model, good), model.table(good).argmax(-1))
    with pytest.raises(ValueError, match="out of range"):
        fl.predict(model, bad)
    with pytest.raises(fl.TrainingError, match="out of range"):
        fl.train(lambda m, x: m(x).sum() + m.table.weight.sum(), model, [bad], optax.sgd(0.1))
    assert (jax.jit(lambda x: fl.predict(model, x, key=KEY))(bad) < 0).all()
    assert jnp.isnan(jax.jit(fl.in_training(lambda m, x: 1.0 * m(x).sum()))(model, bad)[0])


def test_host_randomness_is_found_beside_a_check_under_a_transform():
    def loss(m, x):
        return jax.vmap(m)(x).sum() * np.random.default_rng().random()

    with pytest.raises(ValueError, match="other values each time"):
        fl.train(loss, fl.Embedding(3, 2), [np.array([0, 2])], optax.sgd(0.1))
