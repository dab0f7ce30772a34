import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlike as fl
from tests.helpers import KEY, assert_close, assert_equal, compilations, host

SHAPE = (3, 3, 40, 80)  # 360 in, 720 out


@pytest.mark.parametrize(
    ("init", "std"),
    [
        (fl.glorot_uniform, (2 / 1080) ** 0.5),
        (fl.glorot_normal(gain=2), 2 * (2 / 1080) ** 0.5),
        (fl.kaiming_uniform, (2 / 360) ** 0.5),
        (fl.kaiming_normal, (2 / 360) ** 0.5),
        (fl.lecun_normal, (1 / 360) ** 0.5),
        (fl.truncated_normal, 0.8796),
        (fl.orthogonal, (1 / 360) ** 0.5),
    ],
    ids=repr,
)
@pytest.mark.parametrize("keyed", [False, True])
def test_initialisers_have_their_deviation(init, std, keyed):
    (values,) = host(fl.param(SHAPE, init, key=jax.random.key(0) if keyed else None))
    assert values.dtype == np.float32
    assert values.std() == pytest.approx(std, rel=0.02)
    assert abs(values.mean()) < 0.03 * std


@pytest.mark.parametrize("shape", [(5, 3), (3, 5)])
def test_orthogonal_weights_are_orthonormal(shape):
    (w,) = host(fl.param(shape, fl.orthogonal))
    assert_close(w.T @ w if shape[0] > 3 else w @ w.T, np.eye(3))


def test_identity_init_passes_the_input_through_a_convolution():
    x = np.arange(24.0).reshape(1, 3, 4, 2)
    assert_close(fl.Conv((3, 3), 2, 2, pad="same", init=fl.identity_init)(x), x)
    assert fl.param((2, 2), fl.identity_init(shift=1)).tolist() == [[0, 1], [1, 0]]


def test_a_seed_gives_the_same_weights_on_every_machine():
    fl.seed(42)
    assert_close(fl.Dense(2, 1).weight.ravel(), [0.09153128, 0.67013717], 1e-7)


def test_building_compiles_nothing():
    with compilations() as seen:
        fl.Chain(
            fl.Dense(17, 13), fl.LSTM(13, 11), fl.BatchNorm(11), fl.Embedding(19, 7), fl.PReLU(23)
        )
    assert seen == []


def test_a_key_makes_a_constructor_pure_and_mappable():
    keys = jax.random.split(jax.random.key(0), 2)
    stacked = jax.vmap(lambda key: fl.GRUv3(2, 3, key=key))(keys)
    assert_close(jax.tree.map(lambda x: x[1], stacked), fl.GRUv3(2, 3, key=keys[1]))
    with pytest.raises(ValueError, match="Pass key="):
        jax.jit(lambda: fl.Dense(2, 2))()
    with pytest.raises(TypeError, match="random key"):
        fl.Dense(2, 2, key=0)


def test_jaxs_initialisers_work_and_an_array_makes_a_tie():
    dense = fl.Dense(2, 3, init=jax.nn.initializers.constant(7))
    assert_equal(dense.weight, jnp.full((2, 3), 7.0))
    assert len(fl.params(fl.Parallel(jnp.add, dense, fl.Dense(2, 3, init=dense.weight)))) == 3
    with pytest.raises(fl.ShapeError, match="init must give"):
        fl.Dense(3, 2, init=dense.weight)


@pytest.mark.parametrize("key", [None, KEY], ids=["stream", "key"])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_truncated_normal_far_in_its_tail_stays_near_its_bound(key, sign):
    lo, hi = sorted([0.1 * sign, sign])
    x = sign * np.asarray(fl.param(2000, fl.truncated_normal(std=0.01, lo=lo, hi=hi), key=key))
    assert (x.min(), x.mean()) == pytest.approx((0.1, 0.10098), abs=1e-4)
    with pytest.raises(ValueError, match="100 deviations"):
        fl.param(2, fl.truncated_normal(std=0.001, lo=lo, hi=hi), key=key)


def test_an_array_as_init_keeps_its_imaginary_part_and_its_64_bits():
    assert fl.Dense(1, 1, init=np.array([[1j]]))([1.0]).tolist() == [1j]
    with jax.enable_x64():
        assert fl.Dense(1, 1, init=np.array([[0.1]]))(np.ones(1)).tolist() == [0.1]
        assert fl.Dense(1, 1, init=[[0.1]]).weight.dtype == np.float32
