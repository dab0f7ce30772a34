import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlike as fl
from tests.helpers import assert_close

CLASS = [fl.crossentropy, fl.logitcrossentropy, fl.kldivergence, fl.focal_loss]
ALL = [
    getattr(fl, name) for name in fl.losses.__all__ if name not in ("accuracy", "label_smoothing")
]
P = np.array([[0.2, 0.5, 0.3], [0.6, 0.1, 0.3], [0.25, 0.25, 0.5], [0.1, 0.1, 0.8]], np.float32)
CLASSES = np.array([1, 0, 0, 2])
HOT = np.eye(3, dtype=np.float32)[CLASSES]


def name(loss):
    return loss.__name__


def test_there_are_fluxs_seventeen():
    assert len(ALL) == 17


@pytest.mark.parametrize("loss", CLASS, ids=name)
def test_every_kind_of_target_gives_one_answer(loss):
    weight = np.array([1.0, 2.0, 3.0])
    expected = loss(P, HOT, agg=None) * weight[CLASSES]
    for target in (
        HOT,
        HOT.astype(int),
        CLASSES,
        CLASSES.astype(np.uint8),
        fl.onehotbatch(CLASSES, 3),
    ):
        assert_close(loss(P, target, weight=weight, agg=None), expected)
    assert_close(loss(P.T, CLASSES, axis=0, weight=weight), expected.mean())


@pytest.mark.parametrize("loss", ALL, ids=name)
def test_masked_items_never_count_whatever_they_hold(loss):
    mask = np.array([True, False, True, True])
    p, target = (np.where(mask[:, None], x, np.nan) for x in (P, HOT))

    @jax.jit
    def results(mask):
        return jax.value_and_grad(loss)(p, target, mask=mask), jax.value_and_grad(loss)(
            P[[0, 2, 3]], HOT[[0, 2, 3]]
        )

    (value, grad), expected = jax.device_get(results(mask))
    assert_close((value, grad[mask]), expected)
    assert not grad[1].any()
    assert_close(results(np.zeros(4, bool))[0], (0, np.zeros((4, 3))), 0)


@pytest.mark.parametrize("loss", ALL, ids=name)
def test_no_loss_broadcasts_its_arguments(loss):
    with pytest.raises(fl.ShapeError, match=rf"^{loss.__name__}: .*\(4, 3\).*\(4, 1\)"):
        loss(P, CLASSES[:, None])


def test_a_mean_counts_kept_items_only():
    pair, mask = ([1.0, 3.0, 50.0], [0.0, 0.0, 0.0]), [True, True, False]
    assert [
        fl.mae(*pair, mask=mask, agg=agg).tolist() for agg in (jnp.mean, jnp.sum, jnp.max, None)
    ] == [2, 4, 3, [1, 3, 0]]
    with pytest.raises(TypeError, match="masked items"):
        fl.mae(*pair, mask=mask, agg=lambda x: x.mean())


@pytest.mark.parametrize("target", [[1.0, 0.0, 0.0], 0])
def test_a_logit_of_minus_infinity_is_harmless(target):
    value, grad = jax.value_and_grad(fl.logitcrossentropy)(jnp.array([0, 0, -jnp.inf]), target)
    assert_close((value, grad), (np.log(2), np.array([-0.5, 0.5, 0])))


@pytest.mark.parametrize(
    "loss", [fl.focal_loss, fl.binary_focal_loss, fl.binarycrossentropy], ids=name
)
@pytest.mark.parametrize("target", [[1.0, 0.0], [0.0, 1.0]])
def test_certain_predictions_give_finite_losses_and_gradients(loss, target):
    options = {"gamma": 0.5} if "focal" in loss.__name__ else {}
    value, grad = jax.jit(jax.value_and_grad(lambda p: loss(p, target, **options)))(
        jnp.array([1.0, 0.0])
    )
    assert np.isfinite(grad).all()
    assert float(value) == pytest.approx(
        0 if target[0] else -np.log(np.finfo(np.float32).eps), abs=1e-3
    )


@pytest.mark.parametrize("loss", [*CLASS, fl.accuracy], ids=name)
def test_a_bad_class_raises_or_under_jit_poisons_unless_masked(loss):
    bad = np.array([1, 0, -1, 2])
    with pytest.raises(ValueError, match="class -1 at position 2"):
        loss(P, bad)
    value, grad = jax.jit(jax.value_and_grad(loss))(P, bad)
    assert np.isnan(value)
    assert loss is fl.accuracy or np.isnan(grad).any()
    assert_close(jax.jit(lambda y: loss(P, y, mask=y >= 0))(bad), loss(P[bad >= 0], bad[bad >= 0]))


def test_targets_of_the_wrong_kind_are_refused():
    with pytest.raises(TypeError, match="must be an integer"):
        fl.logitcrossentropy(P, CLASSES * 1.0)
    with pytest.raises(ValueError, match="label 2 at position 3"):
        fl.logitbinarycrossentropy(P[:, 0], CLASSES)
    with pytest.raises(fl.ShapeError, match="binary"):
        fl.accuracy(P[:, :1], CLASSES)
    with pytest.raises(TypeError, match="onehotbatch"):
        fl.label_smoothing(CLASSES, 0.1)


def test_half_precision_predictions_are_summed_in_float32():
    loss = fl.mse(jnp.full(3, 300, jnp.float16), np.zeros(3))
    assert (loss.dtype, float(loss)) == (np.float32, 90000)


def test_accuracy_counts_hits_and_does_not_hide_nan():
    assert float(fl.accuracy(P, HOT)) == 0.75
    assert np.isnan(fl.accuracy(P * np.nan, CLASSES))


def test_integer_classes_are_not_mistaken_for_one_hot_values():
    with pytest.raises(ValueError, match="one-hot value 2"):
        fl.logitcrossentropy(P[0], [0, 1, 2])
