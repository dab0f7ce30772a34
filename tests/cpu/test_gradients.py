"""`gradient`, `destructure`, `setup` and `update`."""

from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fluxlike as fl
from tests.checks.catalogue import Noisy
from tests.cpu.test_layer import Holder
from tests.helpers import KEY, assert_close, assert_equal, randn

# None is a weakly typed float64.
KINDS = [None, "float8_e4m3fn", "bfloat16", "float16", "float32", "float64", "complex64"]


def test_each_argument_gets_its_own_kind_of_gradient():
    def f(x, n, name, tree, model):
        return x * n + tree["w"].sum() * tree["k"][0] + model(np.ones(2)).sum()

    tree = {"w": [1.0, 2.0], "k": np.array([5]), "f": len}
    dx, dn, dname, dtree, dmodel = fl.gradient(f, 2.0, 3, "a", tree, fl.freeze(Noisy(2), "gain"))
    assert (float(dx), dn, dname, dtree["w"].tolist(), dtree["k"]) == (3, None, None, [5, 5], None)
    assert (int(dmodel.calls), float(dmodel.gain), dmodel.inner.bias.tolist()) == (0, 0, [1, 1])


def test_a_complex_gradient_points_uphill():
    assert complex(fl.gradient(lambda z: jnp.abs(z) ** 2, 1 + 2j)[0]) == pytest.approx(2 + 4j)


def test_extras_come_back_whole_and_gradients_nest():
    (loss, extras), _ = fl.withgradient(lambda x: (x**2, {"twice": 2 * x, "name": "a"}), 3.0)
    assert (float(loss), float(extras["twice"]), extras["name"]) == (9, 6, "a")
    assert float(fl.gradient(lambda x: fl.gradient(lambda y: y**3, x)[0], 2.0)[0]) == 12
    with pytest.raises(fl.ShapeError, match="one number"):
        fl.gradient(lambda x: x, [1.0, 2.0])


@pytest.mark.parametrize("holder", [Holder, dict])
def test_a_shared_array_is_flat_once_and_sums_its_gradients(holder):
    w = jnp.array([1.0, 2.0])
    flat, rebuild = fl.destructure(holder(a=w, b=w, u=jnp.array([3.0])))

    def loss(flat):
        parts = rebuild(flat) if holder is dict else vars(rebuild(flat))
        return 2 * parts["a"].sum() + 5 * parts["b"].sum()

    assert jax.grad(loss)(flat).tolist() == [7, 7, 0]


def test_buffers_stay_out_of_the_vector_and_survive_the_rebuild():
    flat, rebuild = fl.destructure(fl.replace(fl.BatchNorm(2), {"running_mean": [5, 5]}))
    assert (len(flat), rebuild(flat).running_mean.tolist()) == (4, [5, 5])
    with pytest.raises(fl.ShapeError, match="4 parameters"):
        rebuild(np.ones(5))


def test_the_hessian_goes_through_the_rebuild():
    flat, rebuild = fl.destructure(Holder(w=np.array([1.0, 2.0])))
    assert jax.hessian(lambda p: (rebuild(p).w ** 3).sum())(flat).tolist() == [[6, 0], [0, 12]]


def test_each_leaf_gets_its_type_back():
    model = Holder(a=jnp.ones(1, jnp.bfloat16), b=jnp.array([1j]), c=jnp.ones(2), n=jnp.arange(2))
    assert_equal(fl.restructure(model, fl.destructure(model)[0]), model)
    assert fl.destructure(fl.Dropout(0.1))[0].shape == (0,)


def test_buffers_and_frozen_arrays_are_untouched_by_weight_decay_and_have_no_state():
    model = fl.freeze(fl.Chain(fl.Dense(2, 2), fl.BatchNorm(2), Noisy(2)), "layers.0")
    opt = fl.setup(optax.adamw(0.1, weight_decay=0.5), model)
    _, stepped = fl.update(opt, model, jax.tree.map(jnp.ones_like, model))
    still = [path for path, x in fl.state(stepped).items() if (x == fl.state(model)[path]).all()]
    assert still == [
        "layers.0.weight",
        "layers.0.bias",
        "layers.1.running_mean",
        "layers.1.running_var",
        "layers.2.calls",
    ]
    assert len(jax.tree.leaves(opt)) == 1 + 2 * len(fl.params(model))


def test_a_step_by_hand_works_under_jit():
    model, x = fl.Chain(fl.Dense(2, 2), fl.BatchNorm(2), fl.Dropout(0.1)), randn(8, 2)

    @jax.jit
    def step(opt, model):
        loss = fl.in_training(lambda m: fl.mse(m(x), x))
        (value, model), (grads,) = fl.withgradient(lambda m: loss(m, key=KEY), model)
        return value, *fl.update(opt, model, grads)

    opt, values = fl.setup(optax.adam(0.05), model), []
    for _ in range(20):
        value, opt, model = step(opt, model)
        values.append(float(value))
    assert values[-1] < values[0] / 2
    assert step._cache_size() == 1


def test_a_tie_outside_layers_gets_the_sum_of_its_gradients_even_under_jit():
    w = jnp.ones(1)
    model = {"a": w, "b": w}

    def step(opt, model):
        return fl.update(
            opt, model, *fl.gradient(lambda m: (2 * m["a"] + 5 * m["b"]).sum(), model)
        )[1]

    for f in (step, jax.jit(step)):
        assert_close(f(fl.setup(optax.sgd(1.0), model), model), [np.array([-6.0])] * 2)


def test_extras_reach_a_line_search():
    model, x = fl.freeze(fl.Dense(1, 1, init=fl.ones), "bias"), np.array([[1.0], [2.0]])

    def loss(m):
        return fl.mse(m(x), 3 * x)

    @jax.jit
    def step(opt, model):
        value, (grads,) = fl.withgradient(loss, model)
        return fl.update(opt, model, grads, value=value, grad=grads, value_fn=loss)

    state = fl.setup(optax.lbfgs(), model), model
    assert_close(step(*step(*state))[1].weight, [[3.0]], 1e-3)


def test_update_refuses_a_tuple_of_gradients_and_a_changed_model():
    model = fl.Dense(1, 1)
    opt = fl.setup(optax.sgd(0.1), model)
    with pytest.raises(fl.ShapeError, match=r"\(grads,\) = gradient"):
        fl.update(opt, model, (model,))
    with pytest.raises(ValueError, match="setup again"):
        fl.update(opt, fl.freeze(model, "bias"), model)


def test_an_integer_beside_floats_has_no_gradient():
    (grads,) = fl.gradient(
        lambda p: p["w"] * p["b"], {"w": 2.0, "b": 5, "shape": (np.int8(1), True)}
    )
    assert grads == {"w": 5, "b": None, "shape": (None, None)}


def test_a_table_reaches_the_function_as_it_is_with_a_warning():
    with pytest.warns(UserWarning, match="no gradient"):
        grads = fl.gradient(lambda w, table: w * table["a"].sum(), 1.0, pd.DataFrame({"a": [2.0]}))
    assert grads == (2, None)


@given(st.lists(st.sampled_from(KINDS), min_size=1, max_size=4), st.floats(-100, 100))
def test_destructure_and_back_is_exact_for_any_mix_of_types(kinds, value):
    with jax.enable_x64():
        model = [
            jnp.array(value + 0.1) if kind is None else jnp.full(2, value, kind) for kind in kinds
        ]
        flat, rebuild = fl.destructure(model)
        assert_equal(rebuild(flat), model)


def test_a_vector_that_its_gradients_would_not_line_up_with_is_a_warning():
    w, b = jnp.ones(1), jnp.full(1, 2.0)
    with pytest.warns(UserWarning, match="not sorted"):
        assert fl.destructure({"w": w, "b": b})[0].tolist() == [1, 2]
    for quiet in ({"b": b, "w": w, "a": "text"}, Holder(p={"w": w, "b": b}), OrderedDict(w=w, b=b)):
        flat, _ = fl.destructure(quiet)
        doubled = jax.tree.map(lambda x: 2 * x, quiet)
        assert_close(fl.destructure(doubled)[0], 2 * flat)
    with pytest.warns(UserWarning, match="b holds numbers but is not an array"):
        fl.destructure({"a": w, "b": [1.0]})
    with pytest.warns(UserWarning, match="imaginary part"):
        fl.restructure(w, [1j])
