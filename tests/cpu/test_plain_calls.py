"""Compiling a plain call changes nothing that a program can see."""

import copy
import functools
import gc
import types
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlike as fl
from fluxlike.inference.fold_norms import folded
from fluxlike.runtime import transfer
from tests.checks.plain_calls import *
from tests.helpers import KEY, assert_close, assert_equal, compilations, randn, trained

X = randn(4, 3)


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
        fl.mse(model(X), X, agg=note)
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
    dense, x = fl.Dense(3, 3), jnp.asarray(X)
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
        (lambda: fl.binarycrossentropy(X, X > 0), "outside 0 to 1"),
        (lambda: fl.logitcrossentropy(fl.Dense(3, 3, fl.softmax)(X), X.argmax(1)), "of softmax"),
        (
            lambda: fl.logitcrossentropy(fl.Dropout(0.5)(fl.softmax(X)), X.argmax(1)),
            "of softmax",
        ),
    ],
)
def test_a_warning_comes_once_at_every_call_and_points_at_the_users_line(call, words):
    fl.logitcrossentropy(jnp.asarray(X), X.argmax(1))
    for _ in range(2):
        assert [words in message for message in messages(call)] == [True]


def test_each_model_warns_once_of_test_mode_though_they_share_a_program():
    for _ in range(2):
        model = fl.Chain(fl.Dense(3, 3), fl.Chain(fl.BatchNorm(3)))
        assert messages(model, X) == []
        found = [messages(fl.gradient, lambda m: m(X).sum(), model) for _ in range(2)]
        assert [[text[:27] for text in texts] for texts in found] == [
            ["BatchNorm runs in test mode"],
            [],
        ]


def test_a_call_that_warns_of_its_values_draws_and_writes_only_once():
    model, lengths = fl.Chain(fl.Dropout(0.5), fl.BatchNorm(3)), np.array([2, 1, 1, 0])

    def twice(mask):
        return fl.in_training(lambda m: (m(X, mask=mask), m(X, mask=mask)))(model, key=KEY)

    with pytest.warns(UserWarning, match="integers other than 0 and 1"):
        assert_close(twice(lengths), twice(lengths > 0))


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
    fl.gradient(fl.in_training(lambda m: m(X).sum()), model), model(X)
    held = [weakref.ref(item) for item in (model, *jax.tree.leaves(model))]
    del model
    gc.collect()
    assert not any(ref() is not None for ref in held)


def test_a_called_model_is_freed_without_the_cycle_collector():
    first, model = (fl.Chain(fl.Dense(3, 19), fl.BatchNorm(19)) for _ in range(2))
    first(X)  # compiling leaves cycles of its own
    gc.disable()
    try:
        assert_equal(model(X), model(X))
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


def test_a_predictor_is_a_snapshot_and_takes_several_inputs_and_settings():
    weight = np.ones((3, 2), np.float32)
    predictor = fl.Predictor(fl.fmap(lambda _: weight, fl.Dense(3, 2, bias=False)))
    weight[:] = 0
    assert copy.deepcopy(predictor)([[1, 2, 3]]).tolist() == [[6, 6]]
    attention, q, k = fl.MultiHeadAttention(4, heads=2), randn(1, 3, 4), randn(1, 3, 4, seed=1)
    predictor = fl.Predictor(attention)
    for causal in (False, True):
        assert_close(predictor((q, k), causal=causal), attention(q, k, causal=causal))


def test_a_predictor_draws_anew_at_each_call_unless_it_is_given_a_key():
    class Noise(fl.Layer):
        def __call__(self, x):
            return jax.random.normal(self.rng(), x.shape)

    predictor = fl.Predictor(Noise())
    assert (predictor(X) != predictor(X)).all()
    assert_equal(predictor(X, key=KEY), predictor(X, key=KEY))


def test_a_predictor_folds_only_the_norms_that_it_can_and_keeps_their_errors():
    class Half(fl.Layer):
        def __init__(self, chain):
            self.chain = chain

        def __call__(self, x):
            return self.chain[0](x)

    def pair(*activation):
        norm = fl.replace(fl.BatchNorm(3), {"running_mean": [1, 2, 3], "running_var": [4, 5, 6]})
        return fl.Chain(a=fl.Dense(3, 3, *activation), b=norm)

    model = fl.Chain(pair(), pair(fl.relu), Half(pair()), fl.Stack(pair(), pair()))
    assert_close(fl.Predictor(model)(X), model(X))
    assert len(jax.tree.leaves(model)) - len(jax.tree.leaves(folded(model))) == 4
    with pytest.raises(fl.ShapeError, match=r"layers.b: BatchNorm.*at least 2 axes"):
        fl.Predictor(pair())(X[0])


def test_a_predictor_takes_large_and_sharded_models(monkeypatch):
    monkeypatch.setattr("fluxlike.inference.predictor._CONSTANT_BYTES", 0)
    model, mesh = fl.Dense(3, 4), jax.make_mesh((4,), ("model",))
    for placed in (model, fl.shard(model, mesh, {"weight": jax.P(None, "model")})):
        y = fl.Predictor(placed)(X)
        assert type(y) is np.ndarray
        assert_close(y, model(X))


def test_a_partial_of_a_layer_runs_in_a_chain():
    attention = fl.MultiHeadAttention(3, heads=1)
    model = fl.Chain(functools.partial(attention, causal=True))
    assert_close(model(X[None]), attention(X[None], causal=True))


def test_a_patch_of_a_built_in_class_is_seen_while_it_lasts(monkeypatch):
    model = fl.Chain(fl.Dense(3, 5), fl.Dense(5, 2))
    expected = model(X)
    with monkeypatch.context() as patch:
        patch.setattr(fl.Dense, "__call__", lambda self, x: x + 1)
        assert_close((model(X), model(X[:2])), (X + 2, X[:2] + 2))
    assert_close(model(X[:2]), expected[:2])


@pytest.mark.parametrize("layer", [fl.Dropout(0.5), fl.flatten])
def test_an_output_does_not_share_a_numpy_inputs_memory(layer):
    memory = np.ones(64, np.float32)
    outputs = [layer(memory[None, start : start + 32]) for start in range(16)]  # one is aligned
    memory[:] = 7
    assert np.unique(outputs) == [1]


def test_a_predictor_refuses_a_keyword_that_could_change_unseen():
    predictor = fl.Predictor(lambda x, options: x * options["scale"])
    assert_close([predictor(X, options={"scale": n}) for n in (1, 5)], [X, 5 * X])
    with pytest.raises(TypeError, match="when a SimpleNamespace changes"):
        predictor(X, options=types.SimpleNamespace(scale=1))
