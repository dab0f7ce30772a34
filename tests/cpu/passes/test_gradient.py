"""`gradient` and `withgradient`."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import fluxlike as fl
from tests.helpers import KEY, assert_equal
from tests.samples.blocks import ROWS
from tests.samples.catalogue import Noisy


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


def test_an_integer_beside_floats_has_no_gradient():
    (grads,) = fl.gradient(
        lambda p: p["w"] * p["b"], {"w": 2.0, "b": 5, "shape": (np.int8(1), True)}
    )
    assert grads == {"w": 5, "b": None, "shape": (None, None)}


def test_a_column_has_a_gradient_as_an_array_does():
    dw, dx = fl.gradient(lambda w, column: w * column.sum(), 3.0, pd.Series([2.0]))
    assert (float(dw), dx.tolist()) == (2, [3])


def test_a_gradient_at_integers_alone_is_an_error():
    with pytest.raises(TypeError, match=r"5\.0 for 5"):
        fl.gradient(lambda x: x**2, 5)


@pytest.mark.parametrize(
    ("outer", "inner"), [(fl.identity,) * 2, (jax.jit, fl.identity), (fl.identity, jax.jit)]
)
def test_gradient_refuses_to_drop_the_buffers_that_a_pass_wrote(outer, inner):
    step = inner(fl.in_training(lambda m: m(ROWS).sum()))
    with pytest.raises(fl.TrainingError, match=r"changed running_mean.*withgradient"):
        outer(lambda m: fl.gradient(step, m))(fl.BatchNorm(3))
    for f, model in ((step, fl.testmode(fl.BatchNorm(3))), (lambda m: step(m)[0], fl.BatchNorm(3))):
        assert outer(lambda m, f=f: fl.gradient(f, m))(model)[0].bias.tolist() == [4, 4, 4]


def test_withgradient_takes_a_pass_whose_loss_has_extras():
    step = fl.in_training(lambda m: (m(ROWS).sum(), {"rows": 4}))
    ((_, extras), after), (grads,) = fl.withgradient(lambda m: step(m, key=KEY), Noisy(3))
    assert (extras, int(after.calls)) == ({"rows": 4}, 1)
    assert_equal(grads.inner.bias, np.full(3, 4, np.float32))
