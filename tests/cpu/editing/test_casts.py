import jax
import pytest

import fluxlike as fl
from tests.samples.catalogue import Noisy


def test_casts_keep_norms_and_integers():
    model = fl.Chain(Noisy(2), fl.BatchNorm(2), fl.GroupNorm(2, 1), fl.LayerNorm(2))
    kinds = [x.dtype.name for x in jax.tree.leaves(fl.f16(model))]
    assert kinds == ["float16"] * 3 + ["int32"] + ["float32"] * 6 + ["float16"] * 2
    with pytest.raises(ValueError, match="jax_enable_x64"):
        fl.f64(model)
