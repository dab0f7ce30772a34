"""What a first program does with a device. Every value starts on the CPU."""

import jax.numpy as jnp
import numpy as np
import pytest

import fluxlike as fl
from tests.derivatives import assert_as_on_the_cpu
from tests.helpers import assert_close, assert_on, randn


def test_float64_arrays_and_lists_arrive_as_float32(move):
    matrix, vector = move(np.ones((5, 5))), move([1.0, 2.0, 3.0])
    assert_on((matrix, vector), move)
    assert (matrix.dtype, vector.dtype) == (np.float32, np.float32)
    assert fl.read(fl.onecold(vector)) == 2


def test_a_moved_one_hot_array_stays_one_and_computes_there(move):
    y, dense = fl.onehotbatch([1, 2, 3], range(1, 4)) | fl.cpu, randn(3, 3)
    moved = move(y)
    assert isinstance(moved, fl.OneHotArray)
    assert_on((moved.indices, moved + 1, moved + move(dense), move(dense) + moved), move)
    assert_close([moved + 1, moved + move(dense)], [y + 1, np.eye(3) + dense])


def test_onecold_and_a_column_stay_on_the_device(move):
    y = fl.onehotbatch(np.ones(3), range(1, 11)) | move
    assert_on((fl.onecold(y), y[:, 2]), move)
    assert_close([fl.onecold(y), y[:, 2]], [np.zeros(3), np.zeros(3)])


def test_scores_on_the_device_give_string_labels(move):
    assert fl.onecold(move([[0.2, 0.8]]), ["cat", "dog"]) == ["dog"]


def test_a_moved_chain_computes_there(move):
    model = move(fl.cpu(fl.Chain(fl.Dense(10, 5, fl.tanh), fl.Dense(5, 2), fl.softmax)))
    assert [p.devices() for p in fl.params(model)] == [{move.device}] * 4
    y = model(move(np.ones((7, 10))))
    assert_on(y, move)
    assert (y.shape, y.dtype) == ((7, 2), np.float32)


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (fl.crossentropy, {}),
        (fl.crossentropy, {"weight": 2.0}),
        (fl.crossentropy, {"weight": [1.0, 2.0, 3.0]}),
        (fl.binarycrossentropy, {"agg": None}),
        (fl.logitbinarycrossentropy, {"agg": None}),
    ],
)
def test_losses_agree_with_the_cpu(loss, options, move):
    pair = np.array([[0.1, 0.3, 0.6], [0.5, 0.25, 0.25]]), np.eye(3)[[2, 0]]
    there = loss(*move(pair), **move(options))
    assert_on(there, move)
    assert_close(there, loss(*fl.cpu(pair), **fl.cpu(options)))


@pytest.mark.parametrize("kind", [fl.Conv, fl.CrossCor])
def test_a_convolutions_input_gradient_agrees_with_the_cpu(kind, move):
    layer, x = kind((2, 2), 3, 4) | fl.cpu, randn(2, 10, 10, 3)

    def by_input(layer, x):
        return fl.gradient(lambda x: jnp.square(layer(x)).sum(), x)[0]

    there = by_input(*move((layer, x)))
    assert_on(there, move)
    assert_as_on_the_cpu(there, by_input(*fl.cpu((layer, x))), move, kind.__name__)


def test_a_rebuilt_models_input_gradient_is_on_the_device(move):
    layer = fl.Dense(1, 1) | fl.cpu
    flat, rebuild = fl.destructure(move(layer))
    (dx,) = fl.gradient(lambda x: rebuild(flat)(x).sum(), move([3.0]))
    assert_on(dx, move)
    assert_close(dx, layer.weight[0])


@pytest.mark.usefixtures("without_tf32")
def test_withgradient_equals_the_gradient_worked_by_hand(move):
    a, b = randn(4, 3), randn(3, 5)
    value, grads = fl.withgradient(lambda a, b: fl.relu(a @ b).sum(), *move((a, b)))
    active = a @ b > 0
    assert_on((value, grads), move)
    assert_close((value, grads), (np.maximum(a @ b, 0).sum(), (active @ b.T, a.T @ active)))


def test_a_model_and_an_input_on_different_devices_name_the_mover(move):
    model, x = fl.Chain(fl.relu, fl.Dense(2, 2)) | move, fl.cpu([1.0, 2.0])
    for call in (model, lambda x: fl.predict(model, x), lambda x: fl.mse(move(x), x)):
        with pytest.raises(fl.DeviceError) as caught:
            call(x)
        assert all(
            str(part) in str(caught.value) for part in (move.device, fl.cpu.device, f"fl.{move}")
        )
