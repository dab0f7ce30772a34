"""Exports give JAX's outputs in onnxruntime, and whatever cannot be exported says why."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from jax import lax

import fluxlike as fl
from fluxlike.interop.onnx import export_onnx, serialise
from fluxlike.interop.onnx.translate import RULES
from fluxlike.models import gpt2, resnet
from tests.helpers import assert_close, assert_equal, python, randn

IMAGES, SEQUENCES, ROWS = randn(3, 7, 6, 4), randn(3, 5, 4), randn(3, 6)
TOKENS = np.array([[1, 0, 6, 2, 2], [3, 5, 0, 4, 1], [6, 6, 2, 0, 3]], np.int32)
MASK = np.array([[1, 1, 1, 0, 0], [0, 1, 0, 1, 1], [1, 1, 1, 1, 1]], bool)


@pytest.fixture(scope="module", autouse=True)
def _quick_compiles():
    """Each program here runs once, so XLA's optimisations would only cost time."""
    before = jax.config.jax_optimization_level
    jax.config.update("jax_optimization_level", "O0")
    yield
    jax.config.update("jax_optimization_level", before)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def run(path, *inputs):
    session = onnxruntime.InferenceSession(path)
    names = [value.name for value in session.get_inputs()]
    return session.run(None, dict(zip(names, map(np.asarray, inputs), strict=True)))


def round_trip(path, model, *inputs, tol=1e-4, **keywords):
    """Export from one row, and compare with JAX on rows that the export has not seen."""
    first, first_keywords = jax.tree.map(lambda x: x[:1], (inputs, keywords))
    export_onnx(path, model, first, **first_keywords)
    onnx.checker.check_model(path, full_check=True)
    expected = jax.jit(lambda inputs, keywords: model(*inputs, **keywords))(inputs, keywords)
    actual = run(path, *jax.tree.leaves((inputs, keywords)))
    assert [y.dtype for y in actual] == [y.dtype for y in jax.tree.leaves(expected)]
    assert_close(actual, expected, tol)


def worn(model):
    """A model with no weight left at 0 or 1, where a lost bias or gain would go unnoticed."""
    rng = np.random.default_rng(0)
    return fl.fmap(lambda x: x + rng.uniform(0.05, 0.2, x.shape).astype(x.dtype), model)


def each(*layers):
    return fl.Parallel(lambda *ys: ys, *layers)


class Leaky(fl.Layer):
    """A cell of a user's own."""

    def __init__(self):
        self.dense = fl.Dense(4, 3, fl.tanh)

    def __call__(self, x, state=None):
        y = self.dense(x) + (0 if state is None else 0.5 * state)
        return y, y


def recurrent():
    return each(
        fl.RNN(4, 3),
        fl.LSTM(4, 3, return_state=True),
        fl.GRU(4, 3, hidden_bias=True),
        fl.GRUv3(4, 3),
        fl.Recurrence(Leaky()),
        fl.Bidirectional(fl.LSTM(4, 2), fl.GRU(4, 3)),
    )


def attention():
    return each(
        fl.MultiHeadAttention(4, heads=2, bias=True, dropout=0.5),
        fl.MultiHeadAttention(4, heads=2, kv_heads=1, rotary=True),
    )


def embeddings():
    bags = (fl.EmbeddingBag(7, 3, reduction=f) for f in (jnp.mean, jnp.sum, jnp.max))
    return each(fl.Embedding(7, 3, padding_idx=0), *bags)


LAYERS = {
    "basic": lambda: (
        each(fl.Dense(4, 3, fl.relu), fl.Scale(5, 4), fl.Bilinear(4, 4, 2), fl.PReLU(4)),
        SEQUENCES,
    ),
    "containers": lambda: (
        fl.Chain(
            fl.SkipConnection(fl.Dense(6, 6), jnp.add),
            fl.Maxout(fl.Dense(6, 5), fl.Dense(6, 5)),
            fl.Remat(fl.Chain(fl.Dense(5, 4, fl.gelu), fl.Dropout(0.5), fl.AlphaDropout(0.5))),
            fl.PairwiseFusion(jnp.multiply, fl.Dense(4, 4), fl.Dense(4, 2)),
        ),
        ROWS,
    ),
    "convolutions": lambda: (
        each(
            fl.Conv((3, 2), 4, 5, fl.relu, pad="same"),
            fl.Conv((2, 3), 4, 6, stride=(2, 1), pad=((0, 2), 1), dilation=(1, 2), groups=2),
            fl.CrossCor((3, 3), 4, 2, stride=2, bias=False),
            fl.DepthwiseConv((3, 3), 4, 8),
            fl.Chain(lambda x: x[:, 0], fl.Conv((3,), 4, 2)),
            fl.Chain(lambda x: x[..., None], fl.Conv((2, 3, 2), 1, 2, pad=1)),
        ),
        IMAGES,
    ),
    "transposed convolutions": lambda: (
        each(
            fl.ConvTranspose((3, 2), 4, 5),
            fl.ConvTranspose((4, 3), 4, 2, stride=2, pad="same"),
            fl.ConvTranspose((3, 3), 4, 6, stride=(2, 3), outpad=1, dilation=(2, 1), groups=2),
            fl.ConvTranspose((2, 2), 4, 2, stride=2, pad=3),
            fl.ConvTranspose((2, 2), 4, 2, pad=2),
            fl.Chain(lambda x: x[:, 0], fl.ConvTranspose((3,), 4, 2, stride=2)),
        ),
        IMAGES,
    ),
    "pools": lambda: (
        each(
            fl.MaxPool((2, 2)),
            fl.MaxPool((3, 2), stride=(2, 1), pad="same"),
            fl.MeanPool((2, 3)),
            fl.MeanPool((3, 3), stride=2, pad=1),
            fl.AdaptiveMaxPool((3, 4)),
            fl.AdaptiveMeanPool((2, 4)),
            fl.GlobalMaxPool(),
            fl.Chain(fl.GlobalMeanPool(), fl.flatten),
            fl.Chain(lambda x: x[:, 0], fl.MaxPool((3,), stride=1)),
            fl.Chain(lambda x: x[..., None], fl.MeanPool((2, 2, 3), stride=1)),
        ),
        IMAGES,
    ),
    "resizing": lambda: (
        each(
            fl.Upsample(scale=2),
            fl.Upsample(size=(9, 4)),
            fl.Upsample("bilinear", scale=1.5),
            fl.Upsample("bilinear", size=(10, 11), align_corners=False),
            fl.PixelShuffle(2),
        ),
        IMAGES,
    ),
    "norms": lambda: (
        each(
            fl.BatchNorm(4, fl.relu),
            fl.BatchNorm(4, track_stats=False),
            fl.InstanceNorm(4, affine=True),
            fl.InstanceNorm(4, track_stats=True),
            fl.GroupNorm(4, 2),
            fl.LayerNorm((6, 4)),
            fl.RMSNorm(4),
            fl.WeightNorm(fl.Conv((2, 2), 4, 3)),
            fl.SpectralNorm(fl.Dense(4, 3)),
            fl.normalise,
        ),
        IMAGES,
    ),
    "cells": lambda: (
        each(fl.RNNCell(6, 3), fl.LSTMCell(6, 3), fl.GRUCell(6, 3), fl.GRUv3Cell(6, 3)),
        ROWS,
    ),
    "recurrent": lambda: (recurrent(), SEQUENCES),
    "one step": lambda: (each(fl.LSTM(4, 3), fl.Recurrence(Leaky())), SEQUENCES[:, :1]),
    "attention": lambda: (attention(), SEQUENCES),
    "embeddings": lambda: (embeddings(), TOKENS),
    "one-hot": lambda: (
        each(fl.Dense(7, 3), fl.Embedding(7, 2), fl.LSTM(7, 2), fl.Conv((2,), 7, 2)),
        fl.OneHotArray(TOKENS, 7),
    ),
}
MASKED = {
    "recurrent": lambda: (recurrent(), SEQUENCES),
    "attention": lambda: (attention(), SEQUENCES),
    "embeddings": lambda: (embeddings(), TOKENS),
    "others": lambda: (
        each(
            fl.Chain(fl.Conv((3,), 4, 4, pad="same"), fl.BatchNorm(4), fl.GlobalMaxPool()),
            fl.Chain(fl.GroupNorm(4, 2), fl.InstanceNorm(4), fl.GlobalMeanPool()),
        ),
        SEQUENCES,
    ),
}
ACTIVATIONS = """celu elu gelu gelu_erf glu hardsigmoid hardswish hardtanh identity leakyrelu lisht
logcosh logsigmoid logsoftmax logsumexp mish relu relu6 selu sigmoid softmax softplus softshrink
softsign swish tanh tanhshrink trelu""".split()


@pytest.mark.parametrize("name", LAYERS)
def test_built_in_layers(path, name):
    model, x = LAYERS[name]()
    round_trip(path, worn(model), x)


@pytest.mark.parametrize("name", MASKED)
def test_a_mask_is_an_input(path, name):
    model, x = MASKED[name]()
    round_trip(path, worn(model), x, mask=MASK)


def test_no_built_in_layer_is_left_untested():
    def kinds(node):
        children = jax.tree.leaves(vars(node), is_leaf=lambda x: isinstance(x, fl.Layer))
        return {type(node)}.union(*(kinds(x) for x in children if isinstance(x, fl.Layer)))

    tested = set().union(*(kinds(build()[0]) for build in LAYERS.values()))
    public = (getattr(fl, name) for name in fl.__all__)
    assert {x for x in public if isinstance(x, type) and issubclass(x, fl.Layer)} - tested == {
        fl.Layer
    }


def test_activations(path):
    x = np.array([[0, 1e-6, -1e-6, 0.5, -1, 3], [-3, 6, 20, -20, 100, -100]], np.float32)
    round_trip(path, each(*(getattr(fl, name) for name in ACTIVATIONS)), x, tol=1e-5)


def test_resnet(path):
    round_trip(path, resnet(18, classes=5), randn(2, 32, 32, 3), tol=1e-3)


def test_gpt2_stores_its_tied_table_once(path):
    model = worn(gpt2(vocab=7, context=8, dim=8, depth=2, heads=2))
    round_trip(path, model, TOKENS, mask=MASK)
    tables = [t.name for t in onnx.load(path).graph.initializer if sorted(t.dims) == [7, 8]]
    assert tables == ["tokens.weight"]


def picks(x):
    """Indices that depend on the data: some negative, some repeated, some out of range."""
    return (x[:, :4] * 5).astype(int)


def windows(x, start, op, *args):
    return lax.reduce_window(x, start, op, *args)


FUNCTIONS = {
    "arithmetic": lambda x: [
        *(f(x) for f in (jnp.sin, jnp.cos, jnp.tan, jnp.sinh, jnp.cosh, jnp.arctan, jnp.arcsinh)),
        *(f(x) for f in (jnp.exp2, jnp.expm1, jnp.cbrt, jnp.sign, jnp.ceil, jnp.sinc, lax.erf)),
        *(f(jnp.abs(x) + 1) for f in (jnp.log2, jnp.log10, jnp.log1p, jnp.arccosh, lax.rsqrt)),
        *(f(jnp.tanh(x) / 2) for f in (jnp.arcsin, jnp.arccos, jnp.arctanh)),
        *(x**n for n in (0, 1, 2, 5, -3)),
        *(f(x, x[:, ::-1]) for f in (jnp.arctan2, jnp.hypot, jnp.fmod, jnp.mod, jnp.logaddexp)),
        *(f(jnp.floor(4 * x) / 2) for f in (jnp.round, lax.round, jnp.trunc)),
        *(2**x, x // 0.3, jnp.clip(x, -0.5, 0.2), lax.clamp(-0.5, x, 0.2)),
        jnp.nan_to_num(jnp.log(x), nan=7),
        jnp.isfinite(1 / jnp.floor(x)),
    ],
    "integers and booleans": lambda x: [
        *(picks(x) // 3, picks(x) % -3, picks(x) ** 2, picks(x) & 6, ~picks(x) | 1, -picks(x)),
        *((x > 0) ^ (x < 1), (x > 0) > (x > 1), jnp.maximum(x > 1, x < 0), x.astype(bool)),
        (jnp.abs(x) * 20).astype(jnp.uint8) * 9,
        picks(x).astype(jnp.int8) * 100,
        picks(x).astype(jnp.uint32) // 3,
        jnp.where(x > 0, x > 1, x < -1),
        lax.select_n(jnp.abs(picks(x)) % 3, x[:, :4], x[:, 1:5], x[:, 2:]),
        jax.nn.one_hot(picks(x), 4),
        fl.onecold(x, [5, 4, 3, 2, 1, 0]),
        fl.Dense(3, 2, init=fl.ones, key=jax.random.key(0))(fl.onehotbatch(picks(x) % 3, 3)),
    ],
    "layout": lambda x: [
        *(x.T, x[:, ::-2], x[:, 1:5:3], x[:, -1], x[..., None], x[:, :0], jnp.roll(x, 2, 1)),
        *(jnp.pad(x, ((0, 0), (2, 1)), mode) for mode in ("constant", "edge", "reflect", "wrap")),
        lax.pad(x, 9.0, [(0, 0, 0), (-2, 1, 2)]),
        *(jnp.tile(x, (1, 2)), jnp.repeat(x, 2, 1), jnp.stack([x, -x], 1), jnp.hstack([x, x])),
        *jnp.split(x, [1, 4], 1),
        *jnp.unstack(x, axis=1),
        jnp.triu(x[:, None] * x[..., None]),
        jnp.diagonal(x.reshape(-1, 2, 3), axis1=1, axis2=2),
        jax.image.resize(x, (x.shape[0], 9), "cubic"),
        lax.stop_gradient(jnp.array(x)) + jnp.zeros_like(x),
    ],
    "reductions": lambda x: [
        *(f(x, 1) for f in (jnp.sum, jnp.prod, jnp.min, jnp.std, jnp.median, jnp.argmin)),
        *(f(x, 1) for f in (jnp.cumsum, jnp.cumprod, lax.cummax, lax.cumlogsumexp, jnp.sort)),
        *(f(x, 1, reverse=True) for f in (lax.cumsum, lax.cummin)),
        *((x > 0).any(1), (x > -1).all(1), (x > 0).argmax(1), jnp.linalg.norm(x, axis=1)),
        *lax.top_k(x, 2),
        jnp.argsort(picks(x) // 4, 1, descending=True),
        jnp.lexsort([picks(x), picks(x) // 4]),
        windows(x, jnp.inf, lax.min, (1, 3), (1, 2), "SAME"),
        windows(x, 0.0, lax.add, (1, 2), (1, 1), ((0, 0), (3, 1)), (1, 2), (1, 3)),
        windows(picks(x), np.iinfo(np.int32).min, lax.max, (1, 2), (1, 1), "SAME"),
    ],
    "products": lambda x: [
        *(x @ x.T, x @ ROWS[0], ROWS[0] @ x.T, picks(x) @ picks(x).T, jax.vmap(jnp.outer)(x, x)),
        jnp.einsum("nab,cba->cn", x.reshape(-1, 2, 3), randn(4, 3, 2)),
        jnp.einsum("nab,nac->bnc", x.reshape(-1, 2, 3), x.reshape(-1, 2, 3)),
        jax.vmap(lambda row: jnp.convolve(row, ROWS[0, :3], "same"))(x),
        lax.conv_general_dilated(x[:, None], randn(2, 1, 3), (2,), [(-1, 2)], (2,)),
        jax.nn.dot_product_attention(*[x.reshape(-1, 3, 1, 2)] * 3, is_causal=True),
    ],
    "reading by index": lambda x: [
        x[:, np.array([4, 0, -1])],
        jnp.asarray(IMAGES)[picks(x) % 3, :, picks(x)],
        jnp.asarray(IMAGES)[1:, picks(x), 2],
        x[jnp.arange(x.shape[0]), x.argmax(1)],
        jnp.take(x[0], picks(x), fill_value=-7),
        jnp.take_along_axis(x, picks(x), 1, mode="clip"),
        lax.dynamic_slice_in_dim(x, picks(x)[0, 0], 3, 1),
        jax.vmap(lambda row, at: lax.dynamic_slice(row, at[:1], (2,)))(x, picks(x)),
        jnp.interp(x, jnp.arange(-1.0, 2), ROWS[0, :3]),
    ],
    "writing by index": lambda x: [
        *(x.at[:, 1].set(0), x.at[:, ::2].multiply(3), (x > 0).at[:, 1:3].set(True)),
        *(getattr(x.at[:, picks(x)[0]], op)(x[:, 2:]) for op in ("add", "subtract", "max", "min")),
        x.at[:, picks(x)[-1]].add(1, mode="clip"),
        jax.vmap(lambda row, at: row.at[at].add(1))(x, picks(x)),
        lax.dynamic_update_slice_in_dim(x, -x[:, :2], picks(x)[0, 1], 1),
    ],
    "the batch size": lambda x: [
        *(x - x.mean(0)[None], x / x.shape[0], x.ravel(), x[::2], x[::-1], x[-1], x[1:], x[:2]),
        *(jnp.concatenate([x, x]), jnp.eye(x.shape[0]), (x @ x.T).ravel(), x.sum()),
        *(jnp.sort(x, 0), x.cumsum(0), jnp.arange(x.shape[0] % 2 + 1)),
    ],
    "control flow": lambda x: [
        jax.jit(lambda a: jax.jit(jnp.sin)(a) * ROWS[:1])(x),
        *lax.scan(lambda c, a: (c / 2 + a + x[:, 0], c), x[:, 1], x.T, reverse=True),
        lax.scan(lambda c, a: (c / 2 + a, c), x[:, 1], x.T, reverse=True)[0],
        lax.scan(lambda c, _: (c * x, c), x, length=3)[1],
        lax.map(lambda row: row - row.max(), x),
        lax.fori_loop(0, 4, lambda i, c: c + x[:, i], x[:, 5]),
        *lax.while_loop(lambda c: c[1].sum() < 99, lambda c: (c[0] + 1, c[1] + x**2), (0, x)),
        *(lax.cond(sign * x[0, 0] > 0, jnp.sin, lambda a: a, x) for sign in (1, -1)),
        lax.map(lambda i: lax.switch(i, [jnp.sin, jnp.cos, jnp.abs], x), jnp.arange(-1, 4)),
        jax.grad(lambda a: (jnp.tanh(a) * a[:, ::-1]).sum())(x),
    ],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_of_jax_numpy(path, name):
    round_trip(path, FUNCTIONS[name], randn(4, 6))


def test_log1p_and_expm1_keep_tiny_values(path):
    x = np.array([[1e-12, -3e-8, 2e-5, -1e-3, 0.3]], np.float32)
    export_onnx(path, lambda x: (jnp.log1p(x), jnp.expm1(x)), x)
    np.testing.assert_allclose(run(path, x), [np.log1p(x), np.expm1(x)], rtol=2e-6)


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def test_the_default_platform_branch_is_exported(path):
    def model(x):
        return lax.platform_dependent(x, cpu=lambda x: x + x, default=lambda x: 2 * x)

    round_trip(path, model, ROWS)
    assert operators(path) == ["Mul", "Identity"]


def test_a_network_uses_the_operators_that_runtimes_tune(path):
    model = fl.Chain(
        fl.Conv((3, 3), 4, 4),
        fl.BatchNorm(4, fl.relu),
        fl.ConvTranspose((2, 2), 4, 2, stride=2),
        fl.MaxPool((3, 3), stride=2),
    )
    export_onnx(path, model, IMAGES)
    assert {"Conv", "Relu", "ConvTranspose", "MaxPool"} <= set(operators(path))
    assert not {"Expand", "Gather", "Shape"} & set(operators(path))


def test_weights_are_stored_under_their_paths(path):
    shared = fl.Dense(4, 4)
    model = fl.Chain(conv=fl.Conv((2, 2), 4, 4), norm=fl.BatchNorm(4), a=shared, b=shared)
    model = worn(model)
    export_onnx(path, model, IMAGES)
    tensors = {t.name: t for t in onnx.load(path).graph.initializer if t.name[0] != "/"}
    assert_equal({k: onnx.numpy_helper.to_array(t) for k, t in tensors.items()}, fl.state(model))
    assert list(tensors) == list(fl.state(model))


def signature(path):
    session = onnxruntime.InferenceSession(path)
    values = (*session.get_inputs(), *session.get_outputs())
    return [(value.name, value.type[7:-1], value.shape) for value in values]


def test_inputs_and_outputs_are_named_and_typed(path):
    def model(x, extras, *, scale, flip):
        y = extras["table"][extras["ids"]] * scale
        return {"sum": x.sum(1) * (-1 if flip else 1), "pair": (y, y > 0)}

    extras = {"ids": TOKENS.astype(np.int64), "table": randn(7)}
    export_onnx(path, model, (ROWS.astype(np.float64), extras), scale=np.array(2.0), flip=True)
    assert signature(path) == [
        ("input_0", "float", ["batch", 6]),
        ("input_1_ids", "int32", ["batch", 5]),
        ("input_1_table", "float", [7]),
        ("scale", "float", []),
        ("output_sum", "float", ["batch"]),
        ("output_pair_0", "float", ["batch", 5]),
        ("output_pair_1", "bool", ["batch", 5]),
    ]
    total, scaled, _ = run(path, ROWS, TOKENS, randn(7), np.float32(3))
    assert_close((total, scaled), (-ROWS.sum(1), 3 * randn(7)[TOKENS]))


def test_several_inputs(path):
    round_trip(path, fl.MultiHeadAttention(4, heads=2), SEQUENCES, randn(3, 2, 4))
    round_trip(path, fl.LSTM(4, 6, return_state=True), SEQUENCES, (ROWS, -ROWS))


def test_decoding_with_a_cache(path):
    class Step(fl.Layer):
        def __init__(self):
            self.gpt = worn(gpt2(vocab=7, context=8, dim=4, depth=1, heads=2))

        def __call__(self, tokens, caches):
            return self.gpt.decode(tokens, caches)

    step = Step()
    caches = step.gpt.cache(3, 6)
    export_onnx(path, step, (TOKENS[:, :1], caches))
    state = jax.tree.leaves(caches)
    for position in range(5):
        logits, *state = run(path, TOKENS[:, position, None], *state)
    assert_close(logits[:, 0], jax.jit(lambda m: m(TOKENS))(step.gpt)[:, -1], 1e-4)


def test_64_bit_mode(path):
    with jax.enable_x64(True):
        model = fl.f64(fl.Chain(fl.Embedding(7, 3), fl.Dense(3, 2, fl.softplus)))
        round_trip(path, model, TOKENS.astype(np.int64), tol=1e-12)


def test_one_array_given_twice_is_two_inputs(path):
    export_onnx(path, jnp.subtract, (ROWS, ROWS))
    assert_close(run(path, ROWS, -ROWS), 2 * ROWS)


def test_lists_and_bytes_are_inputs(path):
    export_onnx(path, fl.Dense(2, 1), [[1.0, 2.0]])
    assert signature(path) == [("input", "float", ["batch", 2]), ("output", "float", ["batch", 1])]
    round_trip(path, lambda x: x / 255, np.array([[0, 200], [255, 3]], np.uint8))
    assert signature(path)[0] == ("input", "uint8", ["batch", 2])


def test_a_weight_may_share_its_name_with_an_input(path):
    class Shift(fl.Layer):
        def __init__(self):
            self.input, self.unused = fl.param((1, 6), fl.ones), jax.random.key(0)

        def __call__(self, x):
            return x + self.input

    round_trip(path, Shift(), ROWS)
    assert [t.name for t in onnx.load(path).graph.initializer] == ["model.input"]


@pytest.mark.parametrize("half", [fl.f16, fl.bf16])
def test_half_precision_weights_stay_small_and_compute_in_float32(path, half):
    model = half(worn(fl.Chain(fl.Conv((2, 2), 4, 3, fl.gelu), fl.flatten, fl.Dense(90, 2))))
    export_onnx(path, model, IMAGES)
    weights = [t for t in onnx.load(path).graph.initializer if t.name in fl.state(model)]
    assert sum(len(t.raw_data) for t in weights) == sum(2 * p.size for p in fl.params(model))
    assert_close(run(path, IMAGES), fl.f32(model)(IMAGES), 1e-4)


def test_a_cast_to_half_precision_rounds(path):
    export_onnx(path, lambda x: jnp.tanh(x.astype(jnp.bfloat16)), ROWS)
    (y,) = run(path, ROWS)
    assert_close(y, np.tanh(ROWS), 1e-2)
    assert_equal(y, y.astype(jnp.bfloat16).astype(np.float32))


def test_an_index_out_of_range_gives_nan_as_under_jit(path):
    export_onnx(path, fl.Embedding(7, 2), TOKENS)
    assert np.isnan(run(path, TOKENS + 1)[0]).all()


def noisy(x):
    return x + jax.random.normal(jax.random.key(0), x.shape[1:])[None]


def in_a_loop(x):
    return lax.scan(lambda c, _: (lax.lgamma(c), None), x, length=2)[0]


@pytest.mark.parametrize(
    ("model", "example", "error", "words"),
    [
        (lambda x: jnp.fft.fft(x).real, ROWS, ValueError, r"`fft` at .*test_onnx.py:\d+"),
        (noisy, ROWS, ValueError, "`random_seed`"),
        (in_a_loop, ROWS, ValueError, "`lgamma`"),
        (lambda x: jnp.abs(x * 1j), ROWS, ValueError, "complex64"),
        (lambda x: lax.cummax(x, 0), ROWS, ValueError, "`cummax` along the batch axis"),
        (lambda x: x.reshape(len(x), 2, 3), ROWS, ValueError, r"x.shape\[0\] for len\(x\)"),
        (lambda x: x.reshape(3, 6), ROWS, ValueError, "needs a fixed batch size"),
        (fl.Dense(6, 2), ROWS[0], ValueError, "Give the example a batch axis"),
        (fl.Dense(5, 2), ROWS, fl.ShapeError, r"expected 5 features.*\(3, 6\)"),
        (fl.Embedding(3, 2), TOKENS, ValueError, "only NaN"),
        (lambda x: None, ROWS, ValueError, "returns no arrays"),
        (jnp.sin, (1, 6), TypeError, r"np.zeros\(shape\)"),
        (jnp.sin, ROWS[:0], fl.ShapeError, "empty batch"),
        (jnp.sin, ROWS * 1j, TypeError, "input is complex"),
        ("model", ROWS, TypeError, "model must be a function or a layer"),
    ],
)
def test_a_refusal_says_why_and_keeps_the_earlier_file(path, model, example, error, words):
    path.write_bytes(b"earlier")
    with pytest.raises(error, match=words):
        export_onnx(path, model, example)
    assert path.read_bytes() == b"earlier"
    assert list(path.parent.iterdir()) == [path]


def test_an_unsupported_operation_that_no_output_needs_is_ignored(path):
    round_trip(path, lambda x: (jnp.fft.fft(x), jax.debug.callback(lambda _: None, x), -x)[2], ROWS)


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (lambda g, x: g.op("Sin", x), r"on the example.*'output' differs.*at \(0, \d\) it is"),
        (lambda g, x: g.op("Sqrt", g.op("Neg", g.op("Abs", x))), "it is nan"),
        (lambda g, x: g.flip(g.op("Tanh", x), [0]), "on a batch of another size"),
        (lambda g, x: g.op("Reshape", g.op("Tanh", x), g.sizes([1, 6])), "cannot run|its shape"),
        (lambda g, x: g.op("NoSuchOperator", x), "onnxruntime cannot run"),
    ],
)
def test_a_wrong_translation_is_caught(path, monkeypatch, wrong, words):
    monkeypatch.setitem(RULES, "tanh", lambda graph, step, x: wrong(graph, x))
    path.write_bytes(b"earlier")
    with pytest.raises(RuntimeError, match=words):
        export_onnx(path, jnp.tanh, ROWS[:1])
    assert path.read_bytes() == b"earlier"


def test_an_example_of_zeros_still_checks_something(path, monkeypatch):
    monkeypatch.setitem(RULES, "tanh", lambda graph, step, x: graph.op("Sin", x))
    with pytest.raises(RuntimeError, match="differs"):
        export_onnx(path, jnp.tanh, np.zeros((1, 6)))


def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(path, monkeypatch):
    def full(_):
        raise OSError("no space left")

    path.write_bytes(b"earlier")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="no space left"):
        export_onnx(path, jnp.tanh, ROWS)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"earlier"]


def test_bad_paths(path):
    with pytest.raises(TypeError, match="the path comes first"):
        export_onnx(fl.Dense(6, 2), path, ROWS)
    with pytest.raises(IsADirectoryError, match="name a file"):
        export_onnx(path.parent, jnp.tanh, ROWS)
    with pytest.raises(FileNotFoundError, match="create it first"):
        export_onnx(path / "inside.onnx", jnp.tanh, ROWS)


def test_a_model_too_large_for_the_format(path, monkeypatch):
    monkeypatch.setattr(serialise, "MOST_BYTES", 40)
    with pytest.raises(ValueError, match=r"under 2 GiB. Export f16\(model\)"):
        export_onnx(path, fl.Dense(6, 2), ROWS)


@pytest.mark.parametrize("module", ["onnx", "onnxruntime"])
def test_a_missing_package_names_the_extra(path, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match="'onnx' extra"):
        export_onnx(path, jnp.tanh, ROWS)


def test_importing_loads_neither_package():
    code = "import sys, fluxlike.interop.onnx; print({'onnx', 'onnxruntime'} & {*sys.modules})"
    assert python("-c", code).strip() == "set()"
