import operator
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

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
    assert back == xs if isinstance(back, list) else np.allclose(back, xs)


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
    assert [leaf.shape for leaf in jax.tree.leaves(hot)] == [(2, 3)]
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
