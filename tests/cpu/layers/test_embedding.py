import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.samples.tiny import classify


def test_the_padding_row_is_zero_and_gets_no_gradient():
    layer = fl.Embedding(3, 2, padding_idx=1)
    (grads,) = fl.gradient(lambda m: m([0, 1, 0]).sum(), layer)
    assert (layer(1).tolist(), grads.weight[:, 0].tolist()) == ([0, 0], [2, 0, 0])


def test_bags_may_be_ragged_or_empty():
    layer = fl.EmbeddingBag(3, 1, reduction=jnp.max, init=[[-1], [-2], [-3]])
    assert layer([[2, 1], [], [2]]).ravel().tolist() == [-2, 0, -3]


def test_byte_tokens_are_not_confused_with_a_padding_row_beyond_their_type():
    layer, tokens = fl.Embedding(257, 1, padding_idx=256), np.array([0, 255], np.uint8)
    for gradient in (fl.gradient, lambda f, m: jax.jit(lambda m: fl.gradient(f, m))(m)):
        (grads,) = gradient(lambda m: m(jnp.asarray(tokens)).sum() + m(tokens).sum(), layer)
        assert grads.weight[np.array([0, 255, 256]), 0].tolist() == [2, 2, 0]


def test_an_embedding_index_out_of_range():
    model, tokens = fl.Chain(fl.Embedding(5, 3)), np.array([[0, 1], [5, 2]])
    for attempt in (
        lambda: model(tokens),
        lambda: fl.predict(model, tokens),
        lambda: fl.train(classify, model, [(tokens, tokens % 3)], optax.sgd(0.1)),
    ):
        with pytest.raises(
            ValueError, match=r"layers\.0: Embedding\(5, 3\): index 5 at position \(1, 0\)"
        ):
            attempt()
    value, grads = jax.jit(jax.value_and_grad(lambda m, x: m(x).sum()))(model, tokens)
    assert np.isnan(value)
    assert np.isnan(grads[0].weight).any()
