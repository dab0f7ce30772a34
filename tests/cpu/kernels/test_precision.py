import jax
import jax.numpy as jnp
import numpy as np

import fluxlike as fl
from tests.derivatives import errors
from tests.helpers import randn


def test_gradient_adds_up_a_users_matrix_product_in_float32():
    def loss(weight, x):
        return fl.mse(jnp.einsum("ni,oij,nj->no", x, weight, x), np.full((len(x), 2), 2.0))

    gradient = jax.jit(lambda *inputs: fl.gradient(loss, *inputs)[0])
    inputs = fl.bf16((randn(2, 3, 3) / 4, randn(16_000, 3) + 0.5))
    assert max(errors([gradient(*inputs)], [gradient(*fl.f32(inputs))])) < 0.01
