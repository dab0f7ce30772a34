import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlike as fl
from fluxlike.kernels.recurrence import stepwise
from fluxlike.layers import recurrent
from tests.derivatives import derivatives
from tests.helpers import KEY, assert_close, assert_equal, randn
from tests.samples.catalogue import NAMES, DropCell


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


@pytest.mark.parametrize("kind", [fl.LSTM, fl.GRUv3])
def test_multiplying_inputs_inside_the_loop_changes_no_value_or_derivative(kind, monkeypatch):
    layer, x, mask = kind(3, 2), randn(2, 5, 3), randn(2, 5) > -0.5
    monkeypatch.setattr(stepwise, "_FEWEST_GATES", 1)
    assert stepwise.is_quicker(layer.cell.weight_hidden, jnp.zeros((5, 2, 3)))

    def run(cell, x):
        return recurrent._run_built_in(cell, x.swapaxes(0, 1), None, mask.T)

    inside = derivatives(run, layer.cell, x)
    monkeypatch.setattr(stepwise, "is_quicker", lambda *_: False)
    assert_close(inside, derivatives(run, layer.cell, x), 1e-4)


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


def test_a_cell_with_layers_in_its_activation_trains_also_in_a_new_recurrence():
    cell = fl.RNNCell(3, 2, fl.Chain(fl.BatchNorm(2), fl.Dropout(0.5)))
    _, after = fl.in_training(lambda m: fl.Recurrence(m)(randn(4, 3, 3)))(cell, key=KEY)
    assert after.activation[0].running_mean.all()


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


@pytest.mark.parametrize("kind", [fl.GRU, fl.LSTM])
def test_a_mask_is_not_taken_for_a_state_of_its_shape(kind):
    with pytest.raises(TypeError, match="Pass a mask as mask="):
        kind(2, 4)(randn(1, 4, 2), np.ones((1, 4), bool))
