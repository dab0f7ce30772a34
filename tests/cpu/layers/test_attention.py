import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlike as fl
from tests.helpers import assert_close, randn, trained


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


@pytest.mark.parametrize("mask", [np.tri(8, dtype=bool), ~np.tri(8, dtype=bool)])
def test_a_causal_mask_that_fits_as_padding_warns(mask):
    attention, x = fl.MultiHeadAttention(2, heads=1), randn(8, 8, 2)
    with pytest.warns(UserWarning, match="causal=True"):
        attention(x, mask=mask)
    assert attention(x, mask=mask[::-1]).shape == x.shape


def test_documents_keep_their_scores_apart_and_need_a_query_for_each_key():
    layer, x, ids = fl.MultiHeadAttention(4, heads=1), randn(3, 4), np.array([7, 7, -2])
    assert ((layer.scores(x, documents=ids)[0] > 0) == (ids[None] == ids[:, None])).all()
    with pytest.raises(fl.ShapeError, match="a query for each key"):
        layer(x[:2], x, documents=ids)


@pytest.mark.parametrize(
    ("name", "shape", "words"),
    [("bias", 4, "True or False"), ("out_bias", 4, "True or False"), ("init", (4, 4), "all four")],
)
def test_one_array_cannot_start_several_projections(name, shape, words):
    with pytest.raises(TypeError, match=f": {name} must be .*{words}"):
        fl.MultiHeadAttention(4, heads=2, **{name: np.zeros(shape)})


def test_a_mask_in_the_place_of_the_keys_is_named():
    with pytest.raises(fl.ShapeError, match="pass it as mask="):
        fl.MultiHeadAttention(4, heads=2)(randn(1, 3, 4), np.ones((1, 3), bool))
