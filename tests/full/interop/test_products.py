"""Each matrix product of an imported model has the precision that our own layers' have."""

import re

import jax
import jax.numpy as jnp
import pytest

from fluxlike.interop.aten.rules.table import apply, as_tensor
from fluxlike.interop.torch.functions import TiedOutput
from fluxlike.kernels import precision


def rule(name, *arguments):
    return as_tensor(apply(name, list(arguments), None))


PRODUCTS = {
    "linear": lambda x: rule("linear", x, x, None),
    "bilinear": lambda x: rule("bilinear", x, x, jnp.stack([x, x]), None),
    "grouped": lambda x: rule("_grouped_mm", x, jnp.stack([x, x]), jnp.array([1, 4]), None, None),
    "distances": lambda x: rule("_euclidean_dist", x, x),
    "resizing": lambda x: rule("_upsample_bilinear2d_aa.vec", x[None, None], [2, 3], False, None),
    "tied": lambda x: TiedOutput(x, None)(x),
}


def precisions(f):
    """Those that the products of a function name, and how many each names."""
    with jax.numpy_rank_promotion("allow"):
        text = str(jax.make_jaxpr(f)(jnp.ones((4, 4))))
    assert "dot_general" in text
    return set(re.findall(r"Precision\.\w+", text)), text.count("Precision.") / text.count(
        "dot_general"
    )


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("setting", [None, "bfloat16"])
def test_a_product_has_the_precision_of_the_kernels(name, setting):
    with jax.default_matmul_precision(setting):
        expected = precisions(lambda x: precision.matmul(x, x))
        assert precisions(lambda x: PRODUCTS[name](x)) == expected
