"""Compiling a plain call changes nothing that a program can see."""

import functools
import gc
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlike as fl
from fluxlike.compiling.plain_calls import compiled
from fluxlike.core.names import KNOWN
from fluxlike.runtime import transfer
from tests.helpers import KEY, assert_close, assert_equal, compilations, randn, trained
from tests.samples.blocks import ROWS


def messages(f, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        f(*args)
    assert {warning.filename for warning in caught} <= {__file__}
    return [str(warning.message) for warning in caught]


def test_a_users_code_runs_at_every_call_and_sees_values():
    seen = []

    def note(x):
        seen.append(float(x.sum()))
        return x

    class Noting(fl.Dense):
        def __call__(self, x):
            return note(super().__call__(x))

    model = fl.Chain(fl.Chain(note), fl.Dense(3, 3, note), Noting(3, 3))
    for _ in range(2):
        fl.mse(model(ROWS), ROWS, agg=note)
    assert len(seen) == 8


def test_built_in_parts_of_a_users_model_and_equal_blocks_of_a_long_chain_share_programs():
    def block():
        return fl.Chain(fl.Dense(7, 11, fl.tanh), fl.Dense(11, 7))

    x = jax.device_put(randn(5, 7))
    with compilations() as seen:
        fl.Chain(block(), lambda x: x, block())(x)
        fl.Chain(*(block() for _ in range(17)))(x)
    assert len(seen) == 1


def test_models_that_differ_in_one_thing_do_not_share_a_program():
    dense, x = fl.Dense(3, 3), jnp.asarray(ROWS)
    for second in (
        dense,
        fl.Dense(3, 3),
        fl.relu,
        fl.tanh,
        fl.LayerNorm(3),
        fl.LayerNorm(3, eps=1),
    ):
        assert_close(fl.Chain(dense, second)(x), second(dense(x)))
    dropout = fl.Chain(fl.Dropout(1.0), dense)
    assert_close(trained(dropout, x)[0], np.zeros((4, 3)))
    assert_close(trained(fl.testmode(dropout), x)[0], dense(x))


def test_a_number_on_a_schedule_stops_compiling():
    x = jnp.asarray(randn(19))
    for step in range(12):
        with compilations() as seen:
            y = fl.leakyrelu(x, step / 16)
        assert_close(y, np.where(x > 0, x, step / 16 * np.asarray(x)))
    assert not seen


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: fl.Chain(fl.Dense(3, 2))(np.ones((4, 3), np.uint8)), "a uint8 array"),
        (lambda: fl.crossentropy(abs(ROWS) + 1, np.zeros(4, int)), "above 1"),
        (
            lambda: fl.logitcrossentropy(fl.Dense(3, 3, fl.softmax)(ROWS), ROWS.argmax(1)),
            "of softmax",
        ),
        (
            lambda: fl.logitcrossentropy(fl.Dropout(0.5)(fl.softmax(ROWS)), ROWS.argmax(1)),
            "of softmax",
        ),
    ],
)
def test_a_warning_comes_once_at_every_call_and_points_at_the_users_line(call, words):
    fl.logitcrossentropy(jnp.asarray(ROWS), ROWS.argmax(1))
    for _ in range(2):
        assert [words in message for message in messages(call)] == [True]


def test_each_model_warns_once_of_test_mode_though_they_share_a_program():
    for _ in range(2):
        model = fl.Chain(fl.Dense(3, 3), fl.Chain(fl.BatchNorm(3)))
        assert messages(model, ROWS) == []
        found = [messages(fl.gradient, lambda m: m(ROWS).sum(), model) for _ in range(2)]
        assert [[text[:27] for text in texts] for texts in found] == [
            ["BatchNorm runs in test mode"],
            [],
        ]


def test_a_call_that_warns_of_its_values_draws_and_writes_only_once():
    model = fl.Chain(fl.Dropout(0.5), fl.BatchNorm(3))
    mask = np.array([[1, 0, 0], [1, 1, 0], [1, 1, 1], [0, 0, 0]], bool)

    def twice(mask):
        return fl.in_training(lambda m: (m(ROWS, mask=mask), m(ROWS, mask=mask)))(model, key=KEY)

    with pytest.warns(UserWarning, match="its input's own shape"):
        assert_close(twice(mask), twice(mask.any(1)))


def test_a_numpy_input_can_be_overwritten_as_soon_as_the_call_returns():
    model, memory = fl.Dense(512, 512), np.ones(512 * 512 + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4  # JAX shares memory that is aligned
    x = memory[start : start + 512 * 512].reshape(512, 512)
    expected = jax.block_until_ready(model(x))
    outputs = [model(x) for _ in range(4)]
    x[:] = 0
    assert_equal(outputs, [expected] * 4)


def test_jaxs_settings_reach_a_call_that_was_compiled_without_them():
    model, x = fl.Dense(3, 2), np.ones((1, 3))
    model(x), model(x * np.nan)
    with jax.enable_x64():
        with pytest.warns(UserWarning, match="a float64 array reached"):
            model(x)
        assert fl.f64(model)(x).dtype == np.float64
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        model(x * np.nan)


def test_programs_keep_no_model_alive():
    model = fl.Chain(fl.Dense(3, 17), fl.BatchNorm(17))
    fl.withgradient(fl.in_training(lambda m: m(ROWS).sum()), model), model(ROWS)
    held = [weakref.ref(item) for item in (model, *jax.tree.leaves(model))]
    del model
    gc.collect()
    assert not any(ref() is not None for ref in held)


def test_a_called_model_is_freed_without_the_cycle_collector():
    first, model = (fl.Chain(fl.Dense(3, 19), fl.BatchNorm(19)) for _ in range(2))
    first(ROWS)  # compiling leaves cycles of its own
    gc.disable()
    try:
        assert_equal(model(ROWS), model(ROWS))
        held = [weakref.ref(item) for item in (model, *jax.tree.leaves(model))]
        del model
        assert not any(ref() is not None for ref in held)
    finally:
        gc.enable()


def test_flags_and_results_can_be_read_through_pinned_memory(monkeypatch):
    monkeypatch.setattr(transfer, "packs", lambda _: True)
    move = fl.cpu_device(3)
    model = move(fl.Embedding(3, 2))
    try:
        transfer.result_place.cache_clear()
        assert transfer.result_place(move.device).memory_kind == "pinned_host"
        assert [transfer.fetch_flag(move(np.array(x))) for x in (True, False)] == [True, False]
        assert_close(fl.Predictor(model)(np.array([2])), model.weight[2:])
        with pytest.raises(ValueError, match="index 3"):
            fl.Predictor(model)(np.array([3]))
    finally:
        transfer.result_place.cache_clear()


def test_a_partial_of_a_layer_runs_in_a_chain():
    attention = fl.MultiHeadAttention(3, heads=1)
    model = fl.Chain(functools.partial(attention, causal=True))
    assert_close(model(ROWS[None]), attention(ROWS[None], causal=True))


def test_a_patch_of_a_built_in_class_is_seen_while_it_lasts(monkeypatch):
    model = fl.Chain(fl.Dense(3, 5), fl.Dense(5, 2))
    expected = model(ROWS)
    with monkeypatch.context() as patch:
        patch.setattr(fl.Dense, "__call__", lambda self, x: x + 1)
        assert_close((model(ROWS), model(ROWS[:2])), (ROWS + 2, ROWS[:2] + 2))
    assert_close(model(ROWS[:2]), expected[:2])


@pytest.mark.parametrize("layer", [fl.Dropout(0.5), fl.flatten])
def test_an_output_does_not_share_a_numpy_inputs_memory(layer):
    memory = np.ones(64, np.float32)
    outputs = [layer(memory[None, start : start + 32]) for start in range(16)]  # one is aligned
    memory[:] = 7
    assert np.unique(outputs) == [1]


def test_every_built_in_layer_has_its_plain_calls_compiled():
    mark = compiled(print).__code__
    layers = [x for x in KNOWN.values() if isinstance(x, type) and issubclass(x, fl.Layer)]
    calls = {x.__name__: vars(x)["__call__"] for x in layers if "__call__" in vars(x)}
    plain = {name for name, call in calls.items() if call.__wrapped__.__code__ is not mark}
    assert plain == {"TorchPart", "Unsized", "_Watched"}  # these compute nothing themselves
