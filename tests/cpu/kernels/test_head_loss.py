"""An output layer with its loss, in chunks."""

import jax.numpy as jnp
import numpy as np
import pytest

from fluxlike.kernels import entropy
from fluxlike.kernels.head_loss import head_loss
from tests.derivatives import assert_agree
from tests.helpers import randn


@pytest.mark.parametrize("plain", [False, True])
def test_chunks_agree_with_the_whole(plain):
    classes, kept = np.arange(14).reshape(2, 7) % 5, randn(2, 7) > -0.5

    def chunked(x, weight):
        return head_loss(lambda x: jnp.tanh(x @ weight), x, classes, kept, plain=plain)[0]

    def whole(x, weight):
        return (entropy.plain(jnp.tanh(x @ weight), classes) * kept).sum()

    assert_agree(chunked, whole, (randn(2, 7, 3), randn(3, 5)))
