import jax.numpy as jnp
import numpy as np
import pytest

import fluxlike as fl
from tests.helpers import assert_close, randn
from tests.samples.blocks import shifted


class HandsOn(fl.Layer):
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, x, **keywords):
        return self.inner(x, **keywords)


@pytest.mark.parametrize(
    "container",
    [
        lambda f: fl.Chain(jnp.abs, f, HandsOn(jnp.abs)),
        lambda f: fl.SkipConnection(f, lambda y, x: y),
        lambda f: fl.Parallel(jnp.maximum, f, jnp.abs),
        lambda f: fl.Maxout(jnp.abs, f),
        lambda f: fl.Chain(fl.PairwiseFusion(jnp.add, jnp.abs, f), lambda ys: ys[1]),
        lambda f: fl.Chain(HandsOn(fl.Remat(f))),
        lambda f: fl.Stack(fl.Chain(f)),
        lambda f: fl.Ensemble(fl.Chain(f)),
    ],
)
def test_every_container_hands_a_keyword_to_the_layers_that_name_it(container):
    model = container(shifted)
    assert (model(jnp.zeros((1, 1)), shift=3) == 3).all()
    with pytest.raises(TypeError, match="shfit="):
        model(jnp.zeros((1, 1)), shfit=3)


def test_keywords_reach_cells_and_masks_reach_attention_in_a_wrapper():
    rnn = fl.Recurrence(lambda x, state, shift=0: (x + shift, 0))
    assert (fl.Bidirectional(rnn, rnn)(jnp.zeros((1, 3, 1)), shift=2) == 2).all()
    attention, x = fl.MultiHeadAttention(4, heads=2), randn(1, 3, 4)
    options = {"mask": np.array([[False, True, True]]), "causal": True}
    assert_close(fl.Chain(HandsOn(attention))(x, **options), attention(x, **options))
