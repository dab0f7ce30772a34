import jax
import jax.numpy as jnp
import pytest

import fluxlike as fl
from tests.helpers import randn


def test_a_tie_frozen_on_one_side_is_an_error():
    dense = fl.Dense(2, 2)
    with pytest.raises(ValueError, match=r"layers\.0\.weight and layers\.1\.weight .* one side"):
        fl.Chain(dense, fl.freeze(dense))


def test_globs_match_whole_segments_and_all_beneath():
    model = fl.Chain(*(fl.Dense(1, 1) for _ in range(11)))
    assert len(fl.params(fl.freeze(model, "layers.1"))) == 20
    assert (
        len(fl.params(fl.freeze(model, "layers.*.bias")))
        == len(fl.params(fl.freeze(model, "**.bias")))
        == 11
    )
    assert len(fl.params(fl.thaw(fl.freeze(model), "layers.1*"))) == 4
    for edit in (fl.freeze, fl.thaw, fl.testmode):
        with pytest.raises(ValueError, match="'layer' matches nothing"):
            edit(model, "layer")


def test_plain_grad_gives_frozen_arrays_and_buffers_zero():
    model = fl.freeze(fl.Chain(fl.Dense(2, 2), fl.BatchNorm(2)), "layers.0.weight")
    grads = fl.state(jax.grad(lambda m: jnp.square(m(randn(3, 2))).sum())(model))
    assert [path for path, g in grads.items() if g.any()] == [
        "layers.0.bias",
        "layers.1.weight",
        "layers.1.bias",
    ]
