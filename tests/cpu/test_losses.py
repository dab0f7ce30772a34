import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.helpers import assert_close
from tests.samples.blocks import POINTS
from tests.samples.tiny import classify

CLASS = [fl.crossentropy, fl.logitcrossentropy, fl.kldivergence, fl.focal_loss]
ALL = [
    getattr(fl, name)
    for name in fl.losses.__all__
    if name not in ("accuracy", "label_smoothing", "masked_mean")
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
    labels = 2 * HOT - 1 if "hinge" in loss.__name__ else HOT
    p, target = (np.where(mask[:, None], x, np.nan) for x in (P, labels))

    @jax.jit
    def results(mask):
        return jax.value_and_grad(loss)(p, target, mask=mask), jax.value_and_grad(loss)(
            P[[0, 2, 3]], labels[[0, 2, 3]]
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
    with pytest.raises(ValueError, match="onehotbatch"):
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


@pytest.mark.parametrize("weight", [None, [1.0, 2.0, 3.0]])
@pytest.mark.parametrize("target", [CLASSES, HOT], ids=["classes", "one-hot"])
def test_smoothing_equals_a_smoothed_target(target, weight):
    def results(loss, x):
        return [
            jax.value_and_grad(loss)(x, target, weight=weight, label_smoothing=0.3),
            jax.value_and_grad(loss)(x, fl.label_smoothing(HOT, 0.3), weight=weight),
        ]

    assert_close(*results(fl.logitcrossentropy, 3 * P))
    assert_close(*results(fl.crossentropy, P))
    with pytest.raises(ValueError, match="label_smoothing must be between 0 and 1"):
        fl.crossentropy(P, target, label_smoothing=2)


@pytest.mark.parametrize("loss", [fl.dice_coeff_loss, fl.tversky_loss], ids=name)
def test_overlaps_take_classes_and_give_a_loss_for_each_class_or_sample(loss):
    assert_close(loss(P, CLASSES), loss(P, HOT))
    by_class = np.array([loss(P[:, c], HOT[:, c]) for c in range(3)])
    by_sample = np.array([loss(p, t) for p, t in zip(P, HOT, strict=True)])
    assert_close(loss(P, CLASSES, axis=0, agg=None), by_class)
    assert_close(loss(P, fl.onehotbatch(CLASSES, 3), axis=(-1,)), by_sample.mean())
    kept, padded = np.array([True, False, True, True]), np.array([1, -1, 0, 2])
    for axis in (None, 0, 1):
        assert_close(loss(P, padded, mask=kept, axis=axis), loss(P[kept], HOT[kept], axis=axis))
    with pytest.raises(ValueError, match="class -1 at position 1"):
        loss(P, padded)


def test_a_one_hot_target_has_its_classes_last_whatever_the_axis():
    logits, classes = np.arange(9.0).reshape(1, 3, 3) ** 1.5, np.array([[0, 0, 1]])
    for loss in (fl.logitcrossentropy, fl.accuracy):
        assert loss(logits, fl.onehotbatch(classes, 3), axis=1) == loss(logits, classes, axis=1)
    with pytest.raises(fl.ShapeError, match="last axis"):
        fl.label_smoothing(fl.onehotbatch(classes, 3), 0.1, axis=1)


BINARY = [
    fl.binarycrossentropy,
    fl.logitbinarycrossentropy,
    fl.binary_focal_loss,
    fl.dice_coeff_loss,
    fl.tversky_loss,
    fl.siamese_contrastive_loss,
]


@pytest.mark.parametrize("loss", BINARY, ids=name)
def test_a_float_label_out_of_range_is_the_error_of_an_integer_one(loss):
    with pytest.raises(ValueError, match="label 2 at position 1 is out of range"):
        loss([0.5, 0.5], [1.0, 2.0])
    assert np.isnan(jax.jit(loss)(np.full(2, 0.5), np.array([1.0, -1.0])))
    assert loss([0.5, 0.5], [1.0, 2.0], mask=[True, False]) == loss([0.5], [1.0])
    with pytest.warns(UserWarning, match="target has values outside 0 to 1"):
        loss([0.5, 0.5], [1.2, 0.0])


@pytest.mark.parametrize("loss", CLASS + BINARY[:-1], ids=name)
def test_logits_for_probabilities_are_an_error_unless_they_may_be_weights(loss):
    if "logit" in loss.__name__:
        assert np.isfinite(loss([[3.0, -2.0]], [[1.0, 0.0]]))
        return
    with pytest.raises(ValueError, match="For logits"):
        loss([[0.5, -2.0]], [[1.0, 0.0]])
    is_complemented = "binary" in loss.__name__ or "focal" in loss.__name__
    outcome, kind = (pytest.raises, ValueError) if is_complemented else (pytest.warns, UserWarning)
    with outcome(kind, match="For logits"):
        loss([[3.0, 2.0]], [[1.0, 0.0]])


def test_a_trainer_warns_of_logits_too():
    trainer = fl.Trainer(lambda m, x: fl.crossentropy(m(x), [0]), fl.Scale(2), optax.sgd(0.1))
    with pytest.warns(UserWarning, match="use logitcrossentropy"):
        trainer.step(np.array([[3.0, 2.0]]))
        trainer.sync()


@pytest.mark.parametrize("loss", [fl.hinge_loss, fl.squared_hinge_loss], ids=name)
@pytest.mark.parametrize("labels", [[0, 1], [False, True], [1.0, 2.0]])
def test_a_hinge_loss_refuses_labels_that_are_not_signs(loss, labels):
    with pytest.raises(ValueError, match="-1 and 1"):
        loss([-5, 5], labels)
    assert np.isnan(jax.jit(loss)(np.ones(2), np.array(labels)))


def test_label_smoothing_of_one_score_a_row_names_the_binary_form():
    with pytest.raises(fl.ShapeError, match="axis=None"):
        fl.label_smoothing([[0.0], [1.0]], 0.2)


@pytest.mark.parametrize(
    "labels", [[1, 0, 0, 1], [1.0, 0.0, 0.0, 1.0], [0.0] * 4, [1.0, -1, -1, 1]]
)
def test_accuracy_refuses_one_score_a_row(labels):
    scores = np.array([5.0, -5, -5, 6])
    with pytest.raises(ValueError, match="one score a row"):
        fl.accuracy(scores, labels)
    assert np.isnan(jax.jit(fl.accuracy)(scores, np.array(labels)))


def test_a_target_that_is_no_distribution_is_a_warning():
    for target in ([1.0, 0.0, 1.0], [0.0, 1.0, 2.0]):
        with pytest.warns(UserWarning, match="neither one-hot nor probabilities"):
            fl.logitcrossentropy([1.0, 2.0, 3.0], target)
    with pytest.raises(ValueError, match="onehotbatch"):
        fl.label_smoothing([0.0, 1.0, 2.0], 0.1)


def test_a_nan_among_the_other_probabilities_is_not_hidden():
    assert np.isnan(fl.crossentropy([[0.5, np.nan]], [0]))


def test_a_loss_of_a_column_and_a_vector():
    with pytest.raises(fl.ShapeError, match=r"\(9, 1\).*\(9,\)"):
        fl.mse(POINTS[:, :1], POINTS[:, 0])


@pytest.mark.parametrize("label", [3, -1])
def test_a_class_out_of_range(label):
    labels, model = np.where(np.arange(9) == 7, label, 0), fl.Dense(2, 3)
    for attempt in (
        lambda: classify(model, POINTS, labels),
        lambda: fl.train(classify, model, [(POINTS, labels)], optax.sgd(0.1)),
        lambda: fl.evaluate(classify, model, (POINTS, labels)),
    ):
        with pytest.raises(ValueError, match=f"class {label} at position 7"):
            attempt()


@pytest.mark.parametrize("softmax", [fl.softmax, jax.nn.softmax])
def test_a_softmax_before_a_logit_loss(softmax):
    with pytest.warns(UserWarning, match="use crossentropy"):
        fl.train(
            classify,
            fl.Chain(fl.Dense(2, 3), softmax),
            [(POINTS, np.zeros(9, int))],
            optax.sgd(0.1),
        )
    with pytest.warns(UserWarning, match="use binarycrossentropy"):
        fl.logitbinarycrossentropy(fl.Dense(2, 2, fl.sigmoid)(POINTS), POINTS > 0)


@pytest.mark.parametrize("wrap", [lambda f: fl.Remat(f()), lambda f: fl.Stack(f(), f())])
def test_a_softmax_inside_a_transform_is_seen_by_a_logit_loss(wrap):
    model = wrap(lambda: fl.Dense(2, 2, fl.softmax))
    with pytest.warns(UserWarning, match="use crossentropy"):
        jax.eval_shape(classify, model, POINTS, np.zeros(9, int))


@pytest.mark.parametrize(
    ("loss", "target", "shape"),
    [
        (fl.mse, 0.5, (2, 3)),
        (fl.logitbinarycrossentropy, 1, (2, 3)),
        (fl.logitcrossentropy, 2, (2,)),
    ],
)
def test_one_number_is_the_target_of_every_item(loss, target, shape):
    scores = np.arange(6.0).reshape(2, 3)
    assert (
        loss(scores, target)
        == jax.jit(loss)(scores, target)
        == loss(scores, np.full(shape, target))
    )
