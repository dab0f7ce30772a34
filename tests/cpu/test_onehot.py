import collections
import operator
import pickle
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import fluxlike as fl
from tests.helpers import assert_close, randn

INDICES = np.array([[0, 2, 1], [3, 3, 0]])
DENSE = np.eye(4, dtype=np.float32)[INDICES]


def test_onehot_is_a_module_and_a_function():
    from fluxlike.onehot import onehot

    assert (
        fl.onehot(1, 3).tolist()
        == onehot(1, 3).tolist()
        == fl.onehot.onehotbatch([1], 3)[0].tolist()
    )


@pytest.mark.parametrize(
    "labels",
    [
        ["b", "a", "c"],
        [30, -1, 7],
        [0.1, 0.3, 0.2],
        [(0, 1), (1, 0), None],
        [[1], [2], [3]],
        np.array(["x", "y", "z"]),
    ],
)
def test_any_labels_go_there_and_back(labels):
    xs = [labels[i] for i in (2, 0, 2)]
    hot = fl.onehotbatch(xs, labels)
    assert hot.indices.tolist() == [2, 0, 2]
    back = fl.onecold(hot, labels)
    assert back.tolist() == xs if back.dtype == object else np.allclose(back, xs)


def test_arrays_of_labels_are_matched_where_they_are_and_under_jit():
    for xs in (np.array([0.3, 0.1], np.float32), jnp.array([0.3, 0.1])):
        assert fl.onehotbatch(xs, [0.1, 0.3]).indices.tolist() == [1, 0]
    dense = jax.jit(lambda xs: fl.onehotbatch(xs, [7, 5]) + 0)(np.array([5, 6]))
    assert dense[0].tolist() == [0, 1]
    assert np.isnan(dense[1]).all()


def test_a_default_covers_unknown_labels():
    assert fl.onehotbatch(["a", "?"], ["a", "other"], default="other").indices.tolist() == [0, 1]
    assert fl.onehotbatch(np.array([9, 1]), 3, default=2).indices.tolist() == [2, 1]
    with pytest.raises(ValueError, match="default"):
        fl.onehot("a", "ab", default="c")


def test_onecold_refuses_nan_and_a_wrong_count():
    with pytest.raises(ValueError, match="NaN"):
        fl.onecold([0.1, np.nan, 0.9])
    with pytest.raises(fl.ShapeError, match="3 scores"):
        fl.onecold([0.1, 0.9], "abc")


@pytest.mark.parametrize("op", [operator.add, operator.sub, operator.mul, operator.eq, operator.lt])
def test_arithmetic_works_with_arrays_on_either_side(op):
    hot = fl.OneHotArray(INDICES, 4)
    for other in (1, DENSE[::-1], jnp.asarray(DENSE[::-1]), hot):
        assert_close(
            (op(hot, other), op(other, hot)),
            (op(DENSE, np.asarray(other)), op(np.asarray(other), DENSE)),
        )


@pytest.mark.parametrize(
    ("index", "stays"),
    [
        (1, True),
        (np.s_[:, 1:], True),
        (np.s_[0, 1, :], True),
        (np.s_[..., :], True),
        ([1, 0], True),
        (None, True),
        (INDICES > 1, True),
        (np.s_[..., 0], False),
        (np.s_[0, 1, 2], False),
        (np.s_[:, :, :2], False),
        (DENSE > 0, False),
    ],
)
def test_indexing_is_numpys(index, stays):
    part = fl.OneHotArray(INDICES, 4)[index]
    assert isinstance(part, fl.OneHotArray) == stays
    assert_close(np.asarray(part), DENSE[index])


def test_it_acts_as_an_array_and_stores_only_indices():
    hot = fl.OneHotArray(INDICES, 4)
    assert [leaf.shape for leaf in jax.tree.leaves(hot) if leaf.size] == [(2, 3, 2)]
    assert (hot.shape, len(hot), len(list(hot)), float(jnp.sum(hot))) == ((2, 3, 4), 2, 2, 6)
    assert_close((hot.mean(0), hot.T, hot.astype(int)), (DENSE.mean(0), DENSE.T, DENSE))
    assert_close(np.asarray(eval(repr(pickle.loads(pickle.dumps(hot))), vars(fl))), DENSE)
    with pytest.raises(IndexError):
        hot[2]


def test_a_product_is_a_look_up_with_the_dense_gradient():
    hot, layer = fl.OneHotArray(INDICES, 4), fl.Dense(4, 2)
    assert "dot_general" not in str(jax.make_jaxpr(layer)(hot))
    assert_close(
        *(fl.withgradient(lambda m, x=x: jnp.sin(m(x)).sum(), layer) for x in (hot, DENSE))
    )
    assert_close(randn(5, 3) @ hot[0], randn(5, 3) @ DENSE[0])


def test_a_vocabularys_ids_are_obeyed():
    ids = {"cat": 1, "dog": 0}
    assert fl.onehotbatch(["cat", "dog"], ids).indices.tolist() == [1, 0]
    assert fl.onecold([[0.9, 0.1]], ids).tolist() == ["dog"]
    for ordered in (dict.fromkeys(ids), collections.Counter(ids)):
        assert fl.onehotbatch(["cat", "dog"], ordered).indices.tolist() == [0, 1]
    for odd in ({"cat": 1, "dog": 2}, {1: "dog", 0: "cat"}):
        with pytest.raises(ValueError, match="its position, from 0 to 1"):
            fl.onecold([0.9, 0.1], odd)


def test_a_table_of_labels_gives_a_row_for_each_of_its_own():
    hot = fl.onehotbatch(pd.DataFrame([2, 1, 1, 0]), 3)
    assert hot.indices.tolist() == [[2], [1], [1], [0]]
    hidden = np.ma.masked_equal([1, -9], -9)
    assert fl.onehotbatch(hidden, 3, default=2).indices.tolist() == [1, 2]


@pytest.mark.parametrize("labels", [[20240102.0, 20240103.0], [3, 2**40], [1.0, 1 + 1e-10]])
def test_a_label_that_32_bits_would_change_comes_back_whole(labels):
    assert fl.onecold([[0.1, 0.9]], labels).tolist() == [labels[1]]
    assert fl.onehotbatch(np.array(labels), labels).indices.tolist() == [0, 1]
    with pytest.raises(TypeError, match="32 bits"):
        jax.jit(lambda y: fl.onecold(y, labels))(np.ones(2))


@pytest.mark.parametrize("xp", [np, jnp])
@pytest.mark.parametrize("labels", [1000, np.arange(1000.0), range(-500, 500)], ids=type)
def test_a_label_in_a_narrow_type_is_itself(xp, labels):
    for value, dtype in ((300, jnp.bfloat16), (255, np.uint8), (100, np.int8), (1, bool)):
        hot = fl.onehotbatch(xp.array([value], dtype), labels)
        assert fl.onecold(hot, labels).tolist() == [value]


def test_scores_are_compared_before_they_are_narrowed():
    assert int(fl.onecold(np.array([1e-60, 2e-60]))) == 1


def test_a_label_that_was_unknown_under_jit_never_becomes_a_known_one():
    hot = jax.jit(lambda xs: fl.onehotbatch(xs, 2))(np.array([1, 5]))
    for labels in ("ab", [7, 8], None):
        with pytest.raises(ValueError, match="position 1 was encoded from an unknown label"):
            fl.onecold(hot, labels)
    assert np.isnan([np.asarray(hot)[1, 0], hot[1, 0], hot.sum(0)[0], hot.sum()]).all()
    with pytest.raises(ValueError, match="5 at position 1 is not among"):
        fl.predict(lambda xs: fl.onecold(fl.onehotbatch(xs, 2)), np.array([1, 5]))


def test_an_embedding_of_dense_one_hot_rows_names_onecold():
    layer, rows = fl.Embedding(4, 2), fl.OneHotArray(INDICES, 4).reshape(-1, 4)
    with pytest.raises(TypeError, match="onecold"):
        layer(rows)
    assert_close(layer(fl.onecold(rows)), layer(INDICES.ravel()))


@given(st.data())
def test_any_index_and_reduction_is_the_dense_arrays(data):
    hot = fl.OneHotArray(INDICES, 4)
    arrays = npst.integer_array_indices(DENSE.shape[: data.draw(st.integers(1, 3))])
    for index in (
        data.draw(npst.basic_indices(DENSE.shape, allow_newaxis=True)),
        data.draw(arrays),
    ):
        assert_close(np.asarray(hot[index]), DENSE[index])
    axis = data.draw(st.none() | st.integers(-3, 2) | npst.valid_tuple_axes(3))
    assert_close((hot.sum(axis), np.mean(hot, axis=axis)), (DENSE.sum(axis), DENSE.mean(axis)))
    if not isinstance(axis, tuple):
        assert_close(hot.argmax(axis), DENSE.argmax(axis))
    assert_close(hot.sum(axis, keepdims=True), DENSE.sum(axis, keepdims=True))


def test_a_product_with_integers_is_in_floats_as_the_dense_one_is():
    assert (fl.OneHotArray([0], 1) @ np.array([200], np.uint8) * 2).tolist() == [400]


def test_a_large_array_costs_only_its_indices(monkeypatch):
    hot, order = fl.OneHotArray(np.arange(2000), 50_000), np.arange(2000)[::-1]
    monkeypatch.delattr(fl.OneHotArray, "dense")
    tracemalloc.start()
    picked = hot[order], hot[:, 3], hot[order, order], hot[order > 5], hot[..., :2], hot[[]]
    reduced = hot.sum(0), hot.mean(), hot.argmax(-1), hot.nbytes, hot.device
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6
    assert (picked[0].indices.tolist(), float(reduced[0].sum())) == (order.tolist(), 2000)


def test_an_unknown_or_repeated_label():
    with pytest.raises(ValueError, match="'bird' at position 1"):
        fl.onehotbatch(["cat", "bird"], ["cat", "dog"])
    with pytest.raises(ValueError, match="'cat' is repeated"):
        fl.onehotbatch(["cat"], ["cat", "dog", "cat"])


def test_labels_come_back_as_an_array_that_compares_item_by_item():
    names, a, b = ["cat", "dog"], [[1.0, 0], [1, 0]], [[1.0, 0], [0, 1]]
    assert np.mean(fl.onecold(a, names) == fl.onecold(b, names)) == 0.5
    assert fl.onecold(b[1], names) == "dog"


def test_onecold_of_one_score_a_row_names_the_binary_form():
    with pytest.raises(fl.ShapeError, match=r"y > 0\.5"):
        fl.onecold([[0.1], [0.9]])


def running_sum(scan):
    return lambda x: scan(lambda total, row: (total + row.sum(), total), 0.0, x)


SAME = {
    **{f"in_axes={a}": lambda x, a=a: fl.vmap(jnp.sum, a)(x) for a in range(-3, 3)},
    **{f"out_axes={a}": lambda x, a=a: fl.vmap(lambda y: y, 0, a)(x) for a in range(-3, 3)},
    "vmap of a dict": lambda x: fl.vmap(lambda d: d["x"].sum(), ({"x": -1},))({"x": x}),
    "vmap of a row": lambda x: fl.vmap(lambda y: y + 1)(x[0, 1]),
    "scan of a row": lambda x: running_sum(fl.scan)(x[0, 1]),
    "fmap": lambda x: fl.fmap(lambda y: 2 * y, {"x": x}),
    "fmap of two": lambda x: fl.fmap(operator.sub, [x], [DENSE[::-1]]),
    "fmap of rows": lambda x: fl.fmap(lambda y: y[:1], [x]),
    "jit": jax.jit(lambda x: x),
    "JAX's vmap": lambda x: jax.vmap(lambda y: y, 1)(x),
    "JAX's scan": running_sum(jax.lax.scan),
    "a flip of the last rows": lambda x: jax.tree.map(lambda y: jnp.flip(y, -2), x),
    "joining": lambda x: jax.tree.map(lambda *ys: jnp.concatenate(ys), x, x),
}
REFUSED = {
    "doubling": lambda x: jax.tree.map(lambda y: 2 * y, x),
    "a cast": lambda x: jax.tree.map(lambda y: y.astype(float), x),
    "a sum": lambda x: jax.tree.map(lambda y: y.sum(-1), x),
    "a transpose": lambda x: jax.tree.map(jnp.transpose, x),
    "in_axes": lambda x: jax.vmap(jnp.sum, -1)(x),
    "out_axes": lambda x: jax.vmap(lambda y: y, 0, -1)(x),
    "gradient": lambda x: fl.gradient(jnp.sum, x),
}
SPOILT = {  # these keep the type and the shape, so only the values show them
    "zeros": lambda x: jax.tree.map(jnp.zeros_like, x),
    "ones": lambda x: jax.tree.map(jnp.ones_like, x),
    "a flip": lambda x: jax.tree.map(jnp.flip, x),
    "a flip of the classes": lambda x: jax.tree.map(lambda y: jnp.flip(y, -1), x),
    "a roll": lambda x: jax.tree.map(lambda y: jnp.roll(y, 1, -1), x),
    "adding two": lambda x: jax.tree.map(jnp.add, x, x),
    "the larger of two": lambda x: jax.tree.map(jnp.maximum, x, x[::-1]),
    "the largest row": lambda x: jax.tree.map(lambda y: y.max(0), x),
    "sorting": lambda x: jax.tree.map(lambda y: jnp.sort(y, 0), x),
}


@pytest.mark.parametrize("f", SAME.values(), ids=SAME)
def test_a_tree_function_or_transform_gives_what_it_gives_for_the_dense_array(f):
    result = f(fl.OneHotArray(INDICES, 4))
    result = jax.tree.map(np.asarray, result, is_leaf=lambda x: isinstance(x, fl.OneHotArray))
    assert_close(result, f(jnp.asarray(DENSE)))


@pytest.mark.parametrize("f", REFUSED.values(), ids=REFUSED)
def test_one_that_would_compute_on_the_indices_is_refused(f):
    with pytest.raises((TypeError, ValueError), match=r"dense\(\)|inconsistent sizes"):
        f(fl.OneHotArray(INDICES, 4))


@pytest.mark.parametrize("f", SPOILT.values(), ids=SPOILT)
def test_or_its_result_is_refused_when_it_is_used(f):
    hot = fl.OneHotArray(INDICES, 4)
    for each in (hot, jax.device_get(hot)):
        with pytest.raises(TypeError, match=r"dense\(\)"):
            f(each).dense()
    assert np.isnan(jax.jit(lambda x: f(x).dense())(hot)).any()


def test_fmap_keeps_a_layers_one_hot_array_or_refuses():
    class Holder(fl.Layer):
        def __init__(self):
            self.classes = fl.OneHotArray(INDICES, 4)

    assert fl.fmap(lambda x: x[1], Holder()).classes.indices.tolist() == [3, 3, 0]
    with pytest.raises(TypeError, match="classes is a layer's one-hot array"):
        fl.fmap(lambda x: 2 * x, Holder())
