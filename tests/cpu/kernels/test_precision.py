import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import fluxlike as fl
from fluxlike.kernels import precision
from tests.derivatives import errors, may_use_tf32
from tests.helpers import randn
from tests.samples.catalogue import build, every_layer, score


def test_gradient_adds_up_a_users_matrix_product_in_float32():
    def loss(weight, x):
        return fl.mse(jnp.einsum("ni,oij,nj->no", x, weight, x), np.full((len(x), 2), 2.0))

    gradient = jax.jit(lambda *inputs: fl.gradient(loss, *inputs)[0])
    inputs = fl.bf16((randn(2, 3, 3) / 4, randn(16_000, 3) + 0.5))
    assert max(errors([gradient(*inputs)], [gradient(*fl.f32(inputs))])) < 0.01


def products(jaxpr, platform="cpu"):
    """Each matrix product and convolution in a program, as it is compiled for a platform."""
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            yield equation
        inner = list(jaxprs_in_params(equation.params))
        if platforms := equation.params.get("branches_platforms"):
            inner = [
                next(p for p, on in zip(inner, platforms, strict=True) if not on or platform in on)
            ]
        for program in inner:
            yield from products(program, platform)


def precisions(f, *args):
    found = products(jax.make_jaxpr(f)(*args).jaxpr, "cuda")
    return {equation.params["precision"] for equation in found}


def value_and_gradient(layer, x):
    return layer(x), fl.gradient(score, layer, x)


HIGHEST, HIGH = ((level, level) for level in (jax.lax.Precision.HIGHEST, jax.lax.Precision.HIGH))


@every_layer
def test_only_convolutions_and_recurrence_leave_their_products_to_tf32(code):
    found = precisions(value_and_gradient, *build(code))
    assert found == {None} if may_use_tf32(code) else found <= {HIGHEST}


@pytest.mark.parametrize(
    ("layer", "shape", "expected"),
    [
        (lambda: fl.Conv((2,), 1, 2), (2, 3, 1), None),
        (lambda: fl.SpectralNorm(fl.Dense(3, 2)), (2, 3), HIGHEST),
        (lambda: fl.MultiHeadAttention(4, heads=2), (2, 3, 4), HIGHEST),
    ],
)
def test_a_users_precision_decides_and_16_bit_products_have_none(layer, shape, expected):
    layer, x = layer(), randn(*shape)
    assert precisions(value_and_gradient, layer, x) == {expected}
    with jax.default_matmul_precision("high"):
        assert precisions(value_and_gradient, layer, x) == {HIGH}
    if not isinstance(layer, fl.SpectralNorm):  # which works in float32
        assert precisions(value_and_gradient, *fl.bf16((layer, x))) == {None}


def test_complex_and_mixed_products_are_full_too():
    x = jnp.ones((2, 2))
    assert precisions(precision.matmul, x * 1j, x * 1j) == {HIGHEST}
    assert precisions(precision.matmul, fl.bf16(x), x) == {HIGHEST}
    with jax.default_matmul_precision("high"):
        assert precisions(precision.matmul, *fl.bf16((x, x))) == {None}


@pytest.mark.parametrize("default", [None, "cpu", "gpu"])
def test_bfloat16_products_are_widened_on_the_cpu_alone_beside_a_gpu(default, monkeypatch):
    monkeypatch.setattr(precision, "_CPU_SUMS_NARROWLY", True)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")

    def ours(x):
        return jax.grad(lambda x: precision.matmul(x, x).astype(jnp.float32).sum())(x)

    def users(x):
        return precision.with_wide_sums(lambda x: x @ x, x)

    for f in (ours, users):
        with jax.default_device(default):
            program = jax.make_jaxpr(f)(jax.ShapeDtypeStruct((2, 2), jnp.bfloat16))
        assert ("platform_index" in str(program)) == (default is None)
        for platform, dtype in (("cpu", jnp.float32), ("cuda", jnp.bfloat16)):
            if default in (None, platform.replace("cuda", "gpu")):
                found = products(program.jaxpr, platform)
                assert {equation.invars[0].aval.dtype for equation in found} == {jnp.dtype(dtype)}
