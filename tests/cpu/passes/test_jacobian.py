import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.helpers import KEY, assert_close, randn, trained


def test_a_jacobian_has_the_outputs_axes_first_for_arrays_and_models():
    model, x = fl.freeze(fl.Dense(3, 2, fl.tanh), "bias"), randn(4, 3)
    by_model, by_x, by_count = fl.jacobian(lambda m, x, n: n * m(x), model, x, 2)
    assert_close((by_model, by_x), jax.jacobian(lambda m, x: 2 * m(x), (0, 1))(model, x))
    assert by_model.bias.shape == (4, 2, 2) and by_count is None


def test_a_hessian_is_the_second_derivatives():
    model, x = fl.Chain(fl.Dense(3, 4, fl.tanh), fl.LayerNorm(4), fl.Dense(4, 1)), randn(2, 3)
    f = lambda x: jnp.square(model(x)).sum()  # noqa: E731
    assert_close(jax.jit(lambda x: fl.hessian(f, x))(x), jax.jit(jax.hessian(f))(x), 1e-4)
    assert fl.hessian(lambda x: x**3, 2.0) == 12


@pytest.mark.parametrize("second", [False, True])
def test_in_a_pass_it_sees_one_draw_and_keeps_the_buffers(second):
    model, x = fl.Chain(fl.BatchNorm(2), fl.Dropout(0.5), fl.Dense(2, 1, fl.tanh)), randn(4, 2)

    def ours(model):
        f = lambda x: model(x).sum()  # noqa: E731
        return jnp.square(fl.hessian(f, x) if second else fl.jacobian(f, x)[0]).sum()

    def theirs(model):
        derivative = jax.hessian if second else jax.jacobian
        return jnp.square(derivative(lambda x: trained(model, x)[0].sum())(x)).sum()

    value, new, _ = fl.trainstep(ours, model, (), fl.setup(optax.sgd(1.0), model), key=KEY)
    wanted, grads = jax.jit(jax.value_and_grad(theirs))(model)
    assert_close((value, new[2].weight), (wanted, model[2].weight - grads[2].weight), 1e-3)
    assert_close(new[0].running_mean, 0.1 * x.mean(0))


def test_what_has_no_such_derivative_is_refused():
    with pytest.raises(TypeError, match="one real array"):
        fl.jacobian(lambda x: (x, x), 1.0)
    with pytest.raises(TypeError, match="destructure"):
        fl.hessian(lambda m: m(np.ones(1)).sum(), fl.Dense(1, 1))
    with pytest.raises(ValueError, match="one number"):
        fl.hessian(lambda x: x, np.ones(2))


def test_a_gradient_prints_its_norms_and_a_model_does_not():
    model = fl.Chain(fl.Dense(2, 1))
    (grads,) = fl.gradient(lambda m: m["net"]([2.0, 2.0]).sum(), {"net": model})
    assert "# |d weight| = 2.83, |d bias| = 1\n" in repr(grads["net"])
    assert repr(grads["net"]).endswith("# gradient of norm 3")
    assert "parameters" in repr(jax.tree.map(jnp.subtract, grads["net"], model))
