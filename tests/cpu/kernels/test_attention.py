"""The forms of attention, with stand-ins for cuDNN's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fluxlike.kernels import attention, dropping
from fluxlike.kernels.attention import blocks, cudnn, plain
from fluxlike.kernels.meshes import on_any_mesh
from tests.derivatives import assert_agree
from tests.helpers import assert_close, randn

WITH_GAPS = np.array([[True, False, True], [False, False, False]])[:, None, None]


@pytest.mark.parametrize(
    ("queries", "keys", "mask", "causal"),
    [
        (3, 3, None, True),
        (3, 5, None, False),
        (3, 4, None, True),
        (4, 3, WITH_GAPS, False),
        (3, 3, WITH_GAPS, True),
    ],
)
def test_fitting_to_cudnn_changes_nothing(queries, keys, mask, causal):
    args = randn(2, queries, 2, 4), randn(2, keys, 1, 4), randn(2, keys, 1, 4, seed=1)
    fused = functools.partial(cudnn.attend, mask=mask, causal=causal, implementation="xla")
    reference = functools.partial(plain.attend, extras=plain.Extras(mask), causal=causal)
    with jax.numpy_rank_promotion("allow"):
        assert_agree(fused, reference, args)


def _with_one_derivative(attend):
    """Like cuDNN's, it has a gradient, and neither that nor its value can be differentiated."""

    def opaque(x):
        return jax.pure_callback(lambda x: x, x, x)

    def stand_in(*qkv, mask, key_value_seq_lengths, **options):
        def value(qkv, mask):
            return attend(*qkv, mask=mask, **options)

        def gradient(given, dy):
            return *jax.tree.map(
                opaque, jax.vjp(lambda x: value(x, given[1]), given[0])[1](dy)
            ), None

        kernel = jax.custom_vjp(lambda *given: opaque(value(*given)))
        kernel.defvjp(lambda *given: (opaque(value(*given)), given), gradient)
        return kernel(qkv, mask)

    return stand_in


def test_bands_reach_cudnn_a_block_at_a_time(monkeypatch):
    stand_in = _with_one_derivative(jax.nn.dot_product_attention)
    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    monkeypatch.setattr(blocks, "MOST_SCORES", 1)
    monkeypatch.setattr(blocks, "_FEWEST_QUERIES", 4)
    monkeypatch.setattr(blocks, "_SECTIONS", 1)
    ids, positions = np.array([[0, 0, 0, 1, 1, 1, 1]]), np.arange(7)[None]
    mask = (ids == ids.T) & (positions.T - positions < 3)
    extras = plain.Extras(
        bands=(plain.Band.of(ids, ids, 1), plain.Band.of(positions, positions, 3))
    )
    fused = functools.partial(cudnn.attend_in_bands, extras=extras, implementation="xla")
    dense = functools.partial(plain.attend, extras=plain.Extras(mask[None, None]))
    args = randn(2, 7, 2, 4), randn(2, 7, 1, 4), randn(2, 7, 1, 4, seed=1)
    with jax.numpy_rank_promotion("allow"):
        assert_agree(*(functools.partial(f, causal=True) for f in (fused, dense)), args)


@pytest.mark.parametrize(
    ("axes", "kind", "batch", "rows", "mask"),
    [
        ({"devices": 4}, "Auto", 4, 1, (4, 1, 1, 4)),
        ({"devices": 4}, "Auto", 3, 3, (3, 1, 1, 4)),
        ({"data": 2, "model": 2}, "Auto", 4, 2, (1, 1, 4, 4)),
        ({"data": 2, "model": 2}, "Explicit", 4, 2, (4, 1, 4, 4)),
    ],
)
def test_on_a_mesh_cudnn_gets_each_devices_own_rows_of_everything(
    axes, kind, batch, rows, mask, monkeypatch
):
    mesh = jax.make_mesh([*axes.values()], [*axes], (jax.sharding.AxisType[kind],) * len(axes))
    seen, kernel, mask = set(), jax.nn.dot_product_attention, randn(*mask) > -0.5

    def stand_in(*qkv, key_value_seq_lengths, implementation, **options):
        assert not jax.sharding.get_abstract_mesh().auto_axes
        seen.update(len(x) for x in (*qkv, key_value_seq_lengths) if x is not None)
        with jax.numpy_rank_promotion("allow"):
            return kernel(*qkv, key_value_seq_lengths=key_value_seq_lengths, **options)

    def results(attend, kv):
        def total(q, kv):
            return jnp.sin(attend(q, kv, 2 * kv, mask)).sum()

        # The queries are the same for each row, and the keys have fewer heads than devices.
        return jax.jit(jax.value_and_grad(total, (0, 1)))(randn(1, 4, 2, 8).repeat(batch, 0), kv)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    kv = randn(batch, 4, 1, 8)
    layout = jax.NamedSharding(mesh, jax.P(*[*axes][: rows < batch]))
    fused = on_any_mesh(0)(functools.partial(cudnn.attend, causal=False))
    expected = results(lambda q, k, v, mask: plain.attend(q, k, v, plain.Extras(mask), False), kv)
    assert_close(results(fused, jax.device_put(kv, layout)), expected, 1e-4)
    assert seen == {rows}


@pytest.mark.parametrize(("queries", "keys", "causal"), [(9, 7, True), (7, 9, False)])
def test_blocks_agree_with_the_whole(queries, keys, causal, monkeypatch):
    monkeypatch.setattr(blocks, "_FEWEST_QUERIES", 2)
    monkeypatch.setattr(blocks, "_SECTIONS", 2)
    words = dropping.words(jax.random.key(0), (2, 2, queries, 1), (2, 2, 1, keys))
    mask = randn(2, 1, 1, keys) > -1

    def call(form, **options):
        return lambda q, k, v, bias: form(
            q, k, v, plain.Extras(mask, bias, *words), causal, 0.25, **options
        )

    shapes = (2, queries, 2, 4), (2, keys, 1, 4), (2, keys, 1, 3), (1, 2, queries, keys)
    args = [randn(*shape, seed=i) for i, shape in enumerate(shapes)]
    assert_agree(call(blocks.attend, most_scores=1), call(plain.attend), args)


def test_long_attention_never_holds_all_its_scores():
    x = jax.ShapeDtypeStruct((2, 8192, 12, 64), np.float32)
    gradient = jax.grad(lambda x: attention.attend(x, x, x, None, False).sum())
    scratch = jax.jit(gradient).lower(x).compile().memory_analysis().temp_size_in_bytes
    assert scratch < 3 << 30
