import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlike as fl
from tests.helpers import assert_close, assert_equal, randn


def test_chains_index_slice_and_iterate():
    chain = fl.Chain(first=fl.Dense(2, 3), act=fl.relu, last=fl.Dense(3, 1))
    assert (len(chain), chain[1], chain["act"], list(chain)[-1]) == (3, fl.relu, fl.relu, chain[-1])
    assert list(fl.state(chain[1:])) == ["layers.last.weight", "layers.last.bias"]
    assert_equal(chain[2:](chain[:2](np.ones(2))), fl.activations(chain, np.ones(2))[-1])
    with pytest.raises(KeyError, match="first"):
        chain["frist"]
    with pytest.raises(IndexError):
        chain[3]


def test_parallel_pairs_inputs_with_layers():
    assert float(fl.Parallel(jnp.subtract, jnp.square)((3.0, 2.0))) == 5
    with pytest.raises(fl.ShapeError, match="got 3"):
        fl.Parallel(jnp.add, fl.relu, fl.relu)(1.0, 2.0, 3.0)


def test_padding_never_changes_a_classifiers_loss_gradient_or_statistics():
    model = fl.Chain(
        fl.Embedding(5, 4),
        fl.Conv((3,), 4, 4, pad="same"),
        fl.BatchNorm(4),
        fl.MultiHeadAttention(4, heads=2),
        fl.GlobalMeanPool(),
        fl.flatten,
        fl.BatchNorm(4),
        fl.Dense(4, 2),
    )

    @jax.jit
    def step(model, x):
        loss = fl.in_training(lambda m: fl.logitcrossentropy(m(x, mask=x >= 0), [0, 1, 1]))
        return fl.withgradient(loss, model)

    x = np.array([[1, 2, 3], [4, 0, -1], [2, -1, -1]])
    assert_close(step(model, np.pad(x, ((0, 0), (0, 2)), constant_values=-1)), step(model, x), 1e-4)


def test_a_tuple_of_outputs_is_not_mistaken_for_an_array():
    with pytest.raises(TypeError, match=r"layers\.1: Dense.*tuple of 2"):
        fl.Chain(fl.GRUCell(2, 3), fl.Dense(3, 1))(randn(4, 2))


def test_branches_that_do_not_fit_name_their_connection_and_shapes():
    model = fl.Chain(fl.SkipConnection(fl.Dense(2, 3), jnp.add))
    with pytest.raises(fl.ShapeError, match=r"layers.0.connection: add: .*\(1, 3\) and \(1, 2\)"):
        model(randn(1, 2))
