import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from fluxlike.core.names import BATCH_STATISTICS
from tests.helpers import assert_close, assert_equal, randn, trained
from tests.samples.blocks import POINTS
from tests.samples.catalogue import NAMES


def test_batchnorm_keeps_its_precision_far_from_zero():
    assert_close(
        trained(fl.BatchNorm(1), np.array([[10000], [10001]], np.float32))[0], [[-1], [1]], 1e-3
    )


def test_rmsnorm_and_layernorm_over_several_axes_follow_their_formulas():
    x = randn(2, 3, 4)
    assert_close(fl.RMSNorm(4)(x), x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5))
    mean, variance = x.mean((1, 2), keepdims=True), x.var((1, 2), keepdims=True)
    assert_close(fl.LayerNorm((3, 4))(x), (x - mean) / np.sqrt(variance + 1e-5))


def test_a_norm_never_ignores_a_mask_that_does_not_fit():
    with pytest.raises(fl.ShapeError, match="leading axes"):
        trained(fl.BatchNorm(2), randn(2, 3, 2), mask=np.ones((2, 3, 1), bool))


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
def test_a_norm_over_one_value_is_an_error(code, shape):
    with pytest.raises(fl.ShapeError, match="one value at a time"):
        eval(code, NAMES)(randn(*shape))


@pytest.mark.parametrize(
    ("code", "mask", "what"),
    [
        ("BatchNorm(1)", [[0, 0, 0], [0, 1, 0]], "batch"),
        ("InstanceNorm(1)", [[1, 1, 0], [0, 1, 0]], "row"),
        ("GroupNorm(1, 1)", [[0, 0, 0], [0, 1, 0]], "row"),
        ("LayerNorm((3, 1))", [[1, 1, 1], [0, 1, 0]], "row"),
    ],
)
def test_a_mask_that_leaves_a_norm_one_value_is_an_error(code, mask, what):
    layer, x, mask = eval(code, NAMES), randn(2, 3, 1), np.array(mask, bool)
    words = "position 1.*such a row" if what == "row" else "such a batch"
    with pytest.raises(ValueError, match=f"leaves one value.*{words}"):
        trained(layer, x, mask=mask)
    assert np.isnan(jax.jit(lambda mask: trained(layer, x, mask=mask)[0])(mask)).any()


def test_a_trainer_refuses_a_batch_whose_mask_leaves_batchnorm_one_value():
    trainer = fl.Trainer(lambda m, x, mask: m(x, mask=mask).sum(), fl.BatchNorm(2), optax.sgd(0.1))
    with pytest.raises(fl.TrainingError, match="leaves one value"):
        trainer.fit([(randn(3, 2), np.array([True, False, False]))])


@pytest.mark.parametrize("mask", [None, np.array([True, True, False])])
def test_a_trace_marks_a_batchs_statistics_but_not_a_users_activation(mask):
    def scopes(layer, x, training=True):
        def f(m, x):
            return trained(m, x, mask=mask) if training else m(x, mask=mask)

        program = jax.make_jaxpr(f)(layer, x)
        return program, [BATCH_STATISTICS in str(e.source_info.name_stack) for e in program.eqns]

    program, marked = scopes(fl.BatchNorm(2, lambda x: jax.lax.sin(x)), randn(3, 2))
    pairs = list(zip(program.eqns, marked, strict=True))
    assert [inside for e, inside in pairs if e.primitive.name == "sin"] == [False]
    unmarked = {e.params.get("name", e.primitive.name) for e, inside in pairs if not inside}
    assert not unmarked & {"reduce_sum", "rsqrt", "div", "_standardise", "_blend"}
    assert any(marked)
    assert not any(scopes(fl.BatchNorm(2), randn(3, 2), training=False)[1])
    assert not any(scopes(fl.InstanceNorm(2), randn(3, 4, 2))[1])


def test_batchnorm_on_one_value_a_channel():
    trainer, reference = (
        fl.Trainer(lambda m, x: m(x).sum(), fl.BatchNorm(2), optax.sgd(0.1)) for _ in range(2)
    )
    with pytest.raises(fl.ShapeError, match=r"more than one value.*partial=False"):
        trainer.fit(fl.DataLoader(POINTS, 4))
    reference.fit(fl.DataLoader(POINTS, 4, partial=False))
    assert_equal(trainer.model, reference.model)
