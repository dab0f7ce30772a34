from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fluxlike as fl
from tests.helpers import assert_close, assert_equal, trained
from tests.samples.blocks import Aux, Holder, X, shifted


class Hypernetwork(fl.Layer):
    def __init__(self):
        target = fl.Chain(fl.freeze(fl.Dense(3, 3)), fl.BatchNorm(3), fl.Dropout(0.5), Aux())
        flat, self.rebuild = fl.destructure(target)
        self.maker = fl.Dense(1, len(flat))

    def __call__(self, x):
        return self.rebuild(self.maker(jnp.ones(1)))(x)


def test_a_layer_can_hold_a_rebuild_whose_model_joins_the_pass(tmp_path):
    def loss(m, x):
        return m(x).sum() + fl.recorded(m, "aux")[0]

    model = Hypernetwork()
    assert len(fl.params(model)) == 2
    after = fl.train(loss, model, [X], optax.adamw(0.1))
    old, new = (m.rebuild(jnp.zeros(6)) for m in (model, after))
    assert_equal(new[0], old[0])
    assert_close(new[1].running_mean, 0.1 * old[0](X).mean(0))
    fl.save(tmp_path / "model", after)
    assert_equal(fl.load(tmp_path / "model", like=Hypernetwork())(X), after(X))


def test_a_rebuilt_model_gets_its_holders_mode_and_keywords_and_is_compared(tmp_path):
    class Holder(fl.Layer):
        def __init__(self, target):
            self.flat, self.rebuild = fl.destructure(target)

        def __call__(self, x, **keywords):
            return self.rebuild(self.flat)(x, **keywords)

    target = fl.Chain(fl.Dense(3, 3), fl.Dropout(0.5), shifted)
    assert_close(trained(fl.testmode(fl.Chain(Holder(target))), X, shift=1)[0], target(X) + 1)
    fl.save(tmp_path / "model", Holder(fl.Dense(3, 3, fl.relu)))
    with pytest.raises(fl.CheckpointError, match="builds another model"):
        fl.load(tmp_path / "model", like=Holder(fl.Dense(3, 3, fl.tanh)))


# None is a weakly typed float64.
KINDS = [None, "float8_e4m3fn", "bfloat16", "float16", "float32", "float64", "complex64"]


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
    with pytest.raises(TypeError, match="b holds numbers but is not an array"):
        fl.destructure({"a": w, "b": [1.0]})
    with pytest.raises(TypeError, match="real part"):
        fl.restructure(w, [1j])


def test_each_model_that_is_rebuilt_in_a_pass_has_the_latest_buffers():
    def thrice(flat, rebuild):
        for _ in range(3):
            rebuild(flat)(np.array([[0.0], [2.0]]))

    norm = fl.Chain(fl.BatchNorm(1))
    _, inside = fl.in_training(lambda m: thrice(*fl.destructure(m)))(norm)
    _, (flat, rebuild) = fl.in_training(lambda pair: thrice(*pair))(fl.destructure(norm))
    assert_close([m[0].running_mean[0] for m in (inside, rebuild(flat))], [0.271, 0.271])
