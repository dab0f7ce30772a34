"""What is particular to each family of layers."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.jet import jet

import fluxlike as fl
from tests.checks.catalogue import NAMES, DropCell
from tests.helpers import KEY, assert_close, assert_equal, randn, trained


@pytest.mark.parametrize(
    "code",
    [
        "Dense(0, 2)",
        "Dense(2.0, 2)",
        "Dense(2, 2, 'relu')",
        "Dense(2, 2, bias=1)",
        "Scale()",
        "Bilinear(1, 2, -1)",
        "Embedding(3, 2, padding_idx=3)",
        "EmbeddingBag(3, 2, reduction='sum')",
        "PReLU(0)",
        "Chain([relu])",
        "Chain(Dense)",
        "Chain(relu, a=relu)",
        "Parallel(jnp.add)",
        "Maxout()",
        "SkipConnection(relu, '+')",
        "Remat(1)",
        "Conv((3,), 1, 1, pad='valid')",
        "Conv((3, 3), 1, 1, pad=(1, 1, 1))",
        "Conv((3,), 1, 1, pad=-1)",
        "DepthwiseConv((3,), 2, 3)",
        "ConvTranspose((3,), 1, 1, outpad=-1)",
        "MaxPool(2)",
        "MeanPool((2,), pad=2)",
        "AdaptiveMaxPool((0,))",
        "Upsample('cubic', scale=2)",
        "Upsample()",
        "Upsample('bilinear', size=(2,))",
        "Upsample(scale=0)",
        "PixelShuffle(0)",
        "BatchNorm(2, momentum=2)",
        "GroupNorm(4, 3)",
        "LayerNorm(2, eps=-1)",
        "RMSNorm(())",
        "WeightNorm(Dropout(0.1))",
        "SpectralNorm(Dense(2, 2), iterations=0)",
        "AlphaDropout(-0.1)",
        "LSTM(2, 0)",
        "Recurrence(3)",
        "Bidirectional(GRUCell(1, 1), GRU(1, 1))",
        "MultiHeadAttention(6, heads=4)",
        "MultiHeadAttention(8, heads=4, kv_heads=3)",
        "MultiHeadAttention(6, heads=2, rotary=True)",
    ],
)
def test_bad_arguments_are_refused_when_a_layer_is_built(code):
    with pytest.raises((ValueError, TypeError), match=f"^{code.partition('(')[0]}"):
        eval(code, NAMES)


@pytest.mark.filterwarnings("ignore:a float64 array reached")
def test_wide_or_integer_data_never_widens_a_model():
    block = fl.SkipConnection(fl.Dense(2, 2), jnp.add)
    with jax.enable_x64():
        for layer, x in itertools.product(
            (block, fl.LayerNorm(2), fl.BatchNorm(2)), (np.ones((1, 2)), [[1, 2]])
        ):
            assert layer(x).dtype == np.float32
    assert fl.bf16(block)(np.ones(2)).dtype == jnp.bfloat16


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


def test_from_layout_puts_each_axis_in_its_place():
    x = randn(2, 3, 4, 5)
    assert_equal(fl.from_layout(x.transpose(0, 3, 1, 2), "NCHW"), x)
    assert_equal(fl.from_layout(x.T.transpose(1, 2, 0, 3), "WHCN"), x)
    assert fl.from_layout(np.ones((4, 3, 2)), "FTN").shape == (2, 3, 4)
    with pytest.raises(fl.ShapeError, match="3 axes"):
        fl.from_layout(x, "NCH")


def test_the_padding_row_is_zero_and_gets_no_gradient():
    layer = fl.Embedding(3, 2, padding_idx=1)
    (grads,) = fl.gradient(lambda m: m([0, 1, 0]).sum(), layer)
    assert (layer(1).tolist(), grads.weight[:, 0].tolist()) == ([0, 0], [2, 0, 0])


def test_bags_may_be_ragged_or_empty():
    layer = fl.EmbeddingBag(3, 1, reduction=jnp.max, init=[[-1], [-2], [-3]])
    assert layer([[2, 1], [], [2]]).ravel().tolist() == [-2, 0, -3]


def test_a_ties_gradient_goes_to_its_first_element():
    x = np.array([0, 1, 1, 1], np.float32).reshape(1, 2, 2, 1)
    for pool in (fl.MaxPool((2, 2)), fl.MaxPool((2, 2), stride=1), fl.GlobalMaxPool()):
        assert jax.grad(lambda x, pool=pool: pool(x).sum())(x).ravel().tolist() == [0, 1, 0, 0]


def test_upsampling_to_size_one_is_finite():
    assert fl.Upsample("linear", size=(1,))([[[3.0], [5.0]]]).item() == 3


def test_batchnorm_keeps_its_precision_far_from_zero():
    assert_close(
        trained(fl.BatchNorm(1), np.array([[10000], [10001]], np.float32))[0], [[-1], [1]], 1e-3
    )


def test_rmsnorm_and_layernorm_over_several_axes_follow_their_formulas():
    x = randn(2, 3, 4)
    assert_close(fl.RMSNorm(4)(x), x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5))
    mean, variance = x.mean((1, 2), keepdims=True), x.var((1, 2), keepdims=True)
    assert_close(fl.LayerNorm((3, 4))(x), (x - mean) / np.sqrt(variance + 1e-5))


def test_weightnorm_starts_as_its_layer_and_ignores_the_weights_length():
    dense, x = fl.Dense(3, 2), randn(4, 3)
    layer = fl.WeightNorm(dense)
    assert_close(fl.replace(layer, {"layer.weight": 5 * dense.weight})(x), dense(x))
    (grads,) = fl.gradient(lambda m: m(x).sum(), fl.freeze(layer, "layer"))
    assert (bool(grads.gain.all()), bool(grads.layer.weight.any())) == (True, False)


def test_spectralnorm_follows_a_weight_that_changes():
    layer = fl.replace(
        fl.SpectralNorm(fl.Dense(4, 3), iterations=30), {"layer.weight": randn(4, 3)}
    )
    y, after = trained(layer, np.eye(4))
    assert np.linalg.norm(y, 2) == pytest.approx(1, abs=1e-3)
    assert_close(after(np.eye(4)), y)


def test_dropout_keeps_the_mean_and_shares_its_choice_along_other_axes():
    y = np.asarray(trained(fl.Dropout(0.25, axis=(0, -1)), np.ones((100, 3, 100)))[0])
    assert (y.mean(), (y == 0).mean()) == pytest.approx((1, 0.25), abs=0.02)
    assert (y == y[:, :1]).all()
    assert not trained(fl.Dropout(1), np.ones(5))[0].any()


def test_alphadropout_keeps_mean_and_variance():
    y = np.asarray(trained(fl.AlphaDropout(0.3), randn(50_000))[0])
    assert (y.mean(), y.var()) == pytest.approx((0, 1), abs=0.03)


@pytest.mark.parametrize(
    "code",
    [
        "LSTM(3, 2)",
        "GRUv3(3, 2)",
        "Recurrence(DropCell(3, 2))",
        "Bidirectional(GRU(3, 2), RNN(3, 1))",
        "Chain(SkipConnection(Remat(RNN(3, 3)), jnp.add), InstanceNorm(3), GroupNorm(3, 1))",
    ],
)
def test_padding_anywhere_never_changes_a_sequences_answer(code):
    layer, x = eval(code, NAMES), randn(3, 5, 3)
    mask = np.array([[0, 1, 1, 0, 1], [1, 1, 1, 0, 0], [0, 0, 0, 0, 0]], bool)
    y = np.asarray(
        jax.jit(lambda m, x: m(x, mask=mask))(layer, np.where(mask[..., None], x, np.nan))
    )
    assert_close(
        y[mask].reshape(2, 3, -1), jax.jit(lambda m, x: m(x))(layer, x[mask].reshape(2, 3, 3)), 1e-4
    )
    assert not y[~mask].any()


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


def test_a_masked_step_carries_the_state():
    layer, x = fl.LSTM(3, 2, return_state=True), randn(1, 4, 3)
    assert_close(layer(x, mask=[[1, 1, 0, 0]])[1], layer(x[:, :2])[1])


def test_recurrent_inputs_may_be_unbatched_or_one_hot_and_share_a_state():
    layer, hot, state = fl.GRU(3, 2), fl.onehotbatch([[0, 2, 1], [1, 1, 0]], 3), randn(2)
    y = layer(hot, state)
    assert_close(y, layer(np.asarray(hot), np.stack([state, state])))
    assert_close(y[1], layer(hot[1], state))
    assert_close(fl.Recurrence(DropCell(3, 2))(hot).shape, (2, 3, 2))
    with pytest.raises(fl.ShapeError, match="state of shape"):
        layer(hot, randn(3, 2))


def test_a_layer_equals_its_cell_run_by_hand():
    layer, x = fl.fmap(lambda p: p + 0.3, fl.GRU(3, 2, hidden_bias=True)), randn(2, 3, 3)
    state, outputs = None, []
    for step in range(3):
        y, state = layer.cell(x[:, step], state)
        outputs.append(y)
    assert_close(layer(x), np.stack(outputs, 1))


def test_a_query_with_every_key_masked_attends_to_nothing():
    layer, x, mask = (
        fl.MultiHeadAttention(4, heads=2),
        randn(2, 3, 4),
        np.array([[1, 1, 0], [0, 0, 0]], bool),
    )
    y, grads = jax.jit(
        lambda m: (m(x, mask=mask), fl.gradient(lambda m, x: m(x, mask=mask).sum(), m, x))
    )(layer)
    assert not y[1].any()
    assert all(np.isfinite(g).all() for g in jax.tree.leaves(grads))
    assert_close(layer.scores(x, mask=mask).sum(-1), np.broadcast_to([[[1]], [[0]]], (2, 2, 3)))
    with pytest.raises(TypeError, match="boolean"):
        layer(x, mask=np.where(mask, 0, -np.inf))
    with pytest.raises(fl.ShapeError, match=r"mask\[None, None\]"):
        layer(x, mask=np.tri(3, dtype=bool))


def test_grouped_heads_equal_repeated_ones_and_training_equals_test_mode():
    grouped, x = (
        fl.fmap(lambda p: p + 0.1, fl.MultiHeadAttention(8, heads=4, kv_heads=2, bias=True)),
        randn(2, 3, 8),
    )
    repeated = {
        path: jnp.repeat(p.reshape(*p.shape[:-1], 2, 2), 2, -2).reshape(*p.shape[:-1], 8)
        if path[0] in "kv"
        else p
        for path, p in fl.state(grouped).items()
    }
    assert_close(grouped(x), fl.replace(fl.MultiHeadAttention(8, heads=4, bias=True), repeated)(x))
    assert_close(trained(grouped, x)[0], grouped(x))


def test_rotary_scores_depend_on_distance_only():
    layer = fl.MultiHeadAttention(4, heads=1, rotary=True)
    logs = np.log(layer.scores(np.tile(randn(4), (5, 1)))[0])
    relative = logs - np.diag(logs)[:, None]
    assert_close(relative[1:, 1:], relative[:-1, :-1], 1e-4)
    assert np.abs(relative).max() > 0.01


def test_decoding_with_a_cache_equals_causal_attention():
    layer, x = fl.MultiHeadAttention(8, heads=2, kv_heads=1, rotary=True), randn(2, 4, 8)
    decode = jax.jit(lambda x, cache: layer.decode(x, cache))
    first, cache = decode(x[:, :2], layer.cache(2, 4))
    second, cache = decode(x[:, 2:], cache)
    assert_close(np.concatenate([first, second], 1), layer(x, causal=True))
    assert_close(second, layer(x[:, 2:], x, causal=True))
    assert np.isnan(decode(x[:, :2], cache)[0]).all()
    with pytest.raises(ValueError, match="cache is full"):
        layer.decode(x[:, :1], cache)


def test_autosize_fills_sizes_in_any_container_and_keeps_ties():
    twice = fl.Dense(..., ...)
    lazy = fl.Chain(
        fl.Conv((3,), ..., 4), fl.BatchNorm(...), fl.Remat(fl.LSTM(..., 5)), twice, twice
    )
    assert "LSTM(..., 5)" in repr(lazy)
    with pytest.raises(ValueError, match=r"layers\.0: Conv.*autosize"):
        lazy(np.ones((1, 6, 2)))
    model = fl.autosize((1, 6, 2), lazy)
    assert fl.outputsize(model, (7, 6, 2)) == (7, 4, 5)
    assert model[3].weight is model[4].weight
    assert fl.autosize([(1, 2), (1, 3)], fl.Bilinear(..., ..., 4)).weight.shape == (4, 2, 3)


def test_a_summary_lists_outputs_parameters_and_memory():
    model = fl.freeze(
        fl.Chain(fl.Embedding(100, 8), fl.Chain(fl.GRU(8, 4), fl.BatchNorm(4))), "layers.0"
    )
    assert [line.split("  ")[0] for line in fl.summary(model, (2, 5)).splitlines()][1:] == [
        "layers.0",
        "layers.1",
        "layers.1.layers.0",
        "layers.1.layers.1",
        "Total",
        "164 trainable, 800 frozen, 8 in buffers",
    ]
    assert fl.summary(model, (2, 5)).splitlines()[1].split()[-6:] == [
        "(2,",
        "5,",
        "8)",
        "800",
        "3.1",
        "KiB",
    ]


def test_a_tuple_of_outputs_is_not_mistaken_for_an_array():
    with pytest.raises(TypeError, match=r"layers\.1: Dense.*tuple of 2"):
        fl.Chain(fl.GRUCell(2, 3), fl.Dense(3, 1))(randn(4, 2))


def test_a_norm_never_ignores_a_mask_that_does_not_fit():
    with pytest.raises(fl.ShapeError, match="leading axes"):
        trained(fl.BatchNorm(2), randn(2, 3, 2), mask=np.ones((2, 3, 1), bool))


def test_a_cell_with_layers_in_its_activation_trains_also_in_a_new_recurrence():
    cell = fl.RNNCell(3, 2, fl.Chain(fl.BatchNorm(2), fl.Dropout(0.5)))
    _, after = fl.in_training(lambda m: fl.Recurrence(m)(randn(4, 3, 3)))(cell, key=KEY)
    assert after.activation[0].running_mean.all()


def test_byte_tokens_are_not_confused_with_a_padding_row_beyond_their_type():
    layer, tokens = fl.Embedding(257, 1, padding_idx=256), np.array([0, 255], np.uint8)
    for gradient in (fl.gradient, lambda f, m: jax.jit(lambda m: fl.gradient(f, m))(m)):
        (grads,) = gradient(lambda m: m(jnp.asarray(tokens)).sum() + m(tokens).sum(), layer)
        assert grads.weight[np.array([0, 255, 256]), 0].tolist() == [2, 2, 0]


@pytest.mark.parametrize(
    ("code", "shape"),
    [
        ("normalise", (4,)),
        ("LayerNorm(4)", (4,)),
        ("RMSNorm(4)", (4,)),
        ("BatchNorm(1, track_stats=False)", (4, 1)),
        ("InstanceNorm(1)", (1, 4, 1)),
        ("GroupNorm(4, 1)", (1, 4)),
    ],
)
def test_a_norm_of_complex_values_uses_their_modulus(code, shape):
    x = np.array([1, 1j, -1, -1j]).reshape(shape)
    assert_close(eval(code, NAMES)(x), x, 1e-4)


def test_complex_values_elsewhere_in_norms():
    with pytest.raises(TypeError, match="track_stats=False"):
        fl.BatchNorm(1)(np.array([[1], [1j]]))
    dense = fl.Dense(2, 2, init=jnp.array([[3, 0], [4j, 1j]]))
    assert_close(fl.WeightNorm(dense).gain, [[5, 1]])
    assert np.linalg.norm(fl.SpectralNorm(dense).unwrap().weight, 2) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("code", "shape"),
    [("GroupNorm(2, 2)", (2, 1, 2)), ("LayerNorm(1)", (3, 1)), ("normalise", (3, 1))],
)
def test_a_norm_over_one_value_is_a_warning(code, shape):
    with pytest.warns(UserWarning, match="one value at a time"):
        eval(code, NAMES)(randn(*shape))


def test_a_mask_that_leaves_a_norm_one_value_is_a_warning():
    with pytest.warns(UserWarning, match="one value a channel"):
        trained(fl.BatchNorm(2), randn(3, 2), mask=[True, False, False])


def test_activations_follow_their_formulas_for_any_parameter():
    x = np.array([-2.0, 0.5, 200.0])
    assert_close(fl.celu(x, -1.0), [-np.expm1(2), 0.5, 200])
    assert_close(jax.grad(lambda x: fl.celu(x, 0.5).sum())(x), [np.exp(-4), 1, 1])
    with pytest.raises(ValueError, match="threshold must be at least 0"):
        fl.softshrink(x, -1.0)


def test_taylor_series_pass_through_gelu():
    series = (np.float32(0.3),), ([np.float32(1), np.float32(0)],)
    assert_close(jet(fl.gelu, *series), jet(jax.nn.gelu, *series))


def test_attention_takes_keys_and_values_of_other_widths():
    layer = fl.MultiHeadAttention(4, heads=2, kdim=3, vdim=5)
    q, k, v = randn(2, 3, 4), randn(2, 6, 3), randn(2, 6, 5)
    values = np.asarray(layer.v_proj(v)).reshape(2, 6, 2, 2)
    mixed = np.einsum("nhts,nshd->nthd", layer.scores(q, k), values).reshape(2, 3, 4)
    assert_close(trained(layer, q, k, v)[0], layer.out_proj(mixed))
    with pytest.raises(fl.ShapeError, match=r"^k_proj: Dense\(3, 4.*got 4"):
        trained(layer, q)


def test_a_bias_is_added_to_the_scores_and_has_a_gradient():
    layer, x, bias = fl.MultiHeadAttention(4, heads=2), randn(2, 3, 4), randn(2, 3, 3)
    assert_close(layer.scores(x, bias=bias), fl.softmax(np.log(layer.scores(x)) + bias))
    assert jax.grad(lambda b: layer(x, bias=b).sum())(bias).all()
    assert_close(layer(x, bias=np.where(np.tri(3), 0, -np.inf)), layer(x, causal=True))
    assert not layer(x, bias=-np.inf).any()
    assert_close(layer.decode(x, layer.cache(2, 3), bias=bias)[0], layer(x, causal=True, bias=bias))
    with pytest.raises(fl.ShapeError, match=r"broadcasts to \(2, 2, 3, 3\)"):
        layer(x, bias=np.ones((3, 3, 3)))
    with pytest.raises(TypeError, match="mask="):
        layer(x, bias=bias > 0)


@pytest.mark.parametrize(
    "code",
    [
        "RNNCell(3, 2)",
        "bf16(LSTMCell(3, 2))",
        "GRUv3(3, 2)",
        "WeightNorm(GRUCell(3, 2), which='weight_input')",
        "Bidirectional(LSTM(3, 2), Remat(GRU(3, 4)))",
    ],
)
def test_initial_states_are_those_that_a_layer_starts_from(code):
    layer = eval(code, NAMES)
    x = randn(5, 3) if "Cell" in code else randn(5, 2, 3)
    for batch in (None, 5):
        assert_equal(layer(x, fl.initialstates(layer, batch)), layer(x))
    if "Cell" in code:
        assert_equal(fl.initialstates(layer, 5), jax.tree.map(jnp.zeros_like, layer(x)[1]))
    with pytest.raises(TypeError, match="state=None"):
        fl.initialstates(fl.Recurrence(DropCell(3, 2)))


def test_attention_with_every_option_is_its_formula():
    layer = fl.MultiHeadAttention(
        3, heads=2, head_dim=4, rotary=True, rotary_scale=[2, 5], window=3, qk_norm=0.1, scale=0.7
    )
    x, positions = randn(1, 4, 3), np.array([0, 1, 2, 4])
    q, k, v = (np.reshape(p(x), (4, 2, 4)) for p in (layer.q_proj, layer.k_proj, layer.v_proj))
    turns = np.exp(1j * positions[:, None, None] * np.array([1 / 2, 1e-2 / 5]))
    q, k = (y / np.sqrt(np.square(y).mean(-1, keepdims=True) + 0.1) for y in (q, k))
    q, k = ((y[..., :2] + 1j * y[..., 2:]) * turns for y in (q, k))
    distances = positions[:, None] - positions[None]
    weights = np.exp(0.7 * np.einsum("thd,shd->hts", q, k.conj()).real) * (abs(distances) < 3)
    for causal, kept in ((False, weights), (True, weights * (distances >= 0))):
        mixed = np.einsum("hts,shd->thd", kept / kept.sum(-1, keepdims=True), v)
        expected = layer.out_proj(mixed.reshape(1, 4, 8))
        assert_close(layer(x, causal=causal, positions=positions.astype(np.uint8)), expected)
    assert_close(layer.decode(x, layer.cache(1, 4), positions=positions)[0], expected)
    with pytest.raises(TypeError, match="rotary=True"):
        fl.MultiHeadAttention(3, heads=1)(x, positions=positions)
