"""cuDNN's fused attention: that it is used, and that it is right."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlike as fl
from fluxlike.kernels import attention
from fluxlike.kernels.attention import blocks, plain
from fluxlike.kernels.attention import cudnn as by_cudnn
from tests.derivatives import assert_near, derivatives
from tests.helpers import assert_close, assert_on, randn

pytestmark = pytest.mark.usefixtures("cudnn")
PADDED = np.arange(16) < np.array([[16], [5], [0]])


def is_fused(f, *args):
    return "cudnn$fmha" in jax.jit(f).lower(*args).as_text()


@pytest.mark.parametrize(
    ("queries", "kv_heads", "mask", "causal"),
    [
        (16, 4, None, False),
        (16, 2, None, True),
        (15, 4, None, False),
        (8, 4, None, True),
        (16, 4, PADDED[:, None, None], True),
        (16, 2, PADDED[:, None, None, ::-1], False),
        (16, 1, randn(1, 4, 16, 16) > 0, False),
        (16, 4, randn(1, 1, 16, 16) > 0, False),
    ],
)
def test_the_fused_kernel_agrees_with_the_plain_form(queries, kv_heads, mask, causal, move):
    shapes = [(3, queries, 4, 16), (3, 16, kv_heads, 16), (3, 16, kv_heads, 16)]
    args = move(fl.bf16([randn(*shape, seed=i) for i, shape in enumerate(shapes)]))
    tuned = functools.partial(attention.attend, mask=mask, causal=causal)
    formula = functools.partial(plain.attend, extras=plain.Extras(mask), causal=causal)
    assert is_fused(tuned, *args)
    assert_near(derivatives(tuned, *args), derivatives(formula, *fl.f32(args)))


@pytest.mark.parametrize("most_scores", [blocks.MOST_SCORES, 1])
def test_packed_rows_are_fused_whole_or_in_blocks(most_scores, monkeypatch, move):
    monkeypatch.setattr(blocks, "MOST_SCORES", most_scores)
    ids = np.arange(300) // np.array([[70], [211]])
    extras = plain.Extras(bands=(plain.Band.of(ids, ids, 1),))
    shapes = [(2, 300, 4, 16), (2, 300, 2, 16), (2, 300, 2, 16)]
    args = move(fl.bf16([randn(*shape, seed=i) for i, shape in enumerate(shapes)]))
    tuned = functools.partial(by_cudnn.attend_in_bands, extras=extras, causal=True)
    formula = functools.partial(plain.attend, extras=extras, causal=True)
    assert is_fused(lambda *qkv: attention.attend(*qkv, None, True, bands=extras.bands), *args)
    assert_near(derivatives(tuned, *args), derivatives(formula, *fl.f32(args)))


def test_a_layer_is_fused_with_no_flag_in_its_gradient_too(move):
    layer, x = move(fl.bf16((fl.MultiHeadAttention(32, heads=2), randn(3, 16, 32))))

    def gradient(layer, x):
        return fl.gradient(lambda m: m(x, causal=True).astype(jnp.float32).sum(), layer)

    assert "cudnn$fmhaSoftmaxBackward" in jax.jit(gradient).lower(layer, x).as_text()
    assert not is_fused(gradient, *fl.f32((layer, x)))
    assert_near(gradient(layer, x), gradient(*fl.f32((layer, x))))
    assert_near(jax.vmap(layer)(x[:, None]), fl.f32(layer)(x)[:, None])
    assert_close(layer(x, mask=PADDED)[2], np.zeros((16, 32)), 0)


@pytest.mark.parametrize("heads", [2, 8])
def test_odd_lengths_narrow_heads_and_the_cpu_all_work(heads, move):
    layer, x = move(fl.bf16((fl.MultiHeadAttention(32, heads=heads), randn(3, 15, 32))))
    assert is_fused(lambda layer, x: layer(x), layer, x) == (heads == 2)
    assert_near(layer(x, causal=True), fl.f32(layer)(x, causal=True))
    assert_near(layer(x, mask=PADDED[:, :15]), fl.f32(layer)(x, mask=PADDED[:, :15]))
    assert_on(fl.cpu(layer)(fl.cpu(x)), fl.cpu)
