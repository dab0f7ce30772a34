"""Common mistakes, and what the user gets for each."""

import copy
import functools
import inspect
import traceback

import jax
import numpy as np
import optax
import pytest

import fluxlike as fl
from fluxlike import device
from fluxlike.runtime.backends import Backend, backend
from tests.helpers import assert_equal, randn

X = randn(9, 2)


def classify(model, x, y):
    return fl.logitcrossentropy(model(x), y)


def test_sizes_that_do_not_chain():
    with pytest.raises(
        fl.ShapeError, match=r"^layers\.2: Dense\(4, 1\): expected 4 .* got 3"
    ) as caught:
        fl.Chain(fl.Dense(2, 3), fl.relu, fl.Dense(4, 1))(X)
    assert [frame.filename for frame in traceback.extract_tb(caught.tb)] == [__file__]


@pytest.mark.parametrize(
    ("shape", "guess"),
    [
        ((2, 3, 8, 8), r'NCHW order: use from_layout\(x, "NCHW"\)'),
        ((8, 8, 3, 2), r'WHCN order: use from_layout\(x, "WHCN"\)'),
        ((8, 8, 3), r"unbatched.*x\[None\]"),
        ((3, 8, 8), r'unbatched.*"CHW"'),
    ],
)
def test_an_image_in_another_layout(shape, guess):
    with pytest.raises(fl.ShapeError, match=guess):
        fl.Conv((3, 3), 3, 4)(np.ones(shape))


def test_a_loss_of_a_column_and_a_vector():
    with pytest.raises(fl.ShapeError, match=r"\(9, 1\).*\(9,\)"):
        fl.mse(X[:, :1], X[:, 0])


@pytest.mark.parametrize("label", [3, -1])
def test_a_class_out_of_range(label):
    labels, model = np.where(np.arange(9) == 7, label, 0), fl.Dense(2, 3)
    for attempt in (
        lambda: classify(model, X, labels),
        lambda: fl.train(classify, model, [(X, labels)], optax.sgd(0.1)),
        lambda: fl.evaluate(classify, model, (X, labels)),
    ):
        with pytest.raises(ValueError, match=f"class {label} at position 7"):
            attempt()


def test_an_embedding_index_out_of_range():
    model, tokens = fl.Chain(fl.Embedding(5, 3)), np.array([[0, 1], [5, 2]])
    for attempt in (
        lambda: model(tokens),
        lambda: fl.predict(model, tokens),
        lambda: fl.train(classify, model, [(tokens, tokens % 3)], optax.sgd(0.1)),
    ):
        with pytest.raises(
            ValueError, match=r"layers\.0: Embedding\(5, 3\): index 5 at position \(1, 0\)"
        ):
            attempt()
    value, grads = jax.jit(jax.value_and_grad(lambda m, x: m(x).sum()))(model, tokens)
    assert np.isnan(value)
    assert np.isnan(grads[0].weight).any()


def test_an_unknown_or_repeated_label():
    with pytest.raises(ValueError, match="'bird' at position 1"):
        fl.onehotbatch(["cat", "bird"], ["cat", "dog"])
    with pytest.raises(ValueError, match="'cat' is repeated"):
        fl.onehotbatch(["cat"], ["cat", "dog", "cat"])


def test_an_unscaled_image():
    with pytest.warns(UserWarning, match="x / 255"):
        assert (
            fl.Conv((1, 1), 1, 1, init=fl.ones)(np.full((1, 1, 1, 1), 200, np.uint8)).item() == 200
        )


def test_a_model_and_an_input_on_different_devices(move):
    with pytest.raises(fl.DeviceError, match=r"cpu:1 .* cpu:0.*fl\.cpu_device\(1\)"):
        move(fl.Dense(2, 2))(fl.cpu(X))


def test_a_loss_that_turns_nan():
    model = fl.Chain(fl.Dense(2, 2, init=fl.ones), jax.numpy.log, fl.Dense(2, 1))
    trainer = fl.Trainer(lambda m, x: m(x).mean(), model, optax.sgd(1e-3))
    trainer.step(abs(X))
    good = trainer.model
    with pytest.raises(
        fl.TrainingError, match=r"step 2: layers\.1: jnp\.log is the first layer"
    ) as caught:
        trainer.fit([-abs(X), abs(X)])
    assert_equal(trainer.model, good)
    assert [frame.filename for frame in traceback.extract_tb(caught.tb)] == [__file__]


def test_batchnorm_on_one_value_a_channel():
    trainer, reference = (
        fl.Trainer(lambda m, x: m(x).sum(), fl.BatchNorm(2), optax.sgd(0.1)) for _ in range(2)
    )
    with pytest.raises(fl.ShapeError, match=r"more than one value.*partial=False"):
        trainer.fit(fl.DataLoader(X, 4))
    reference.fit(fl.DataLoader(X, 4, partial=False))
    assert_equal(trainer.model, reference.model)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: fl.Dropout(1.5), "between 0 and 1"),
        (lambda: fl.Conv((3,), 1, 1, stride=0), "stride must be at least 1"),
        (lambda: fl.Conv((3,), 4, 6, groups=4), "groups must divide"),
        (lambda: fl.Conv(3, 1, 1), r"such as \(3, 3\)"),
    ],
)
def test_arguments_that_make_no_sense(build, words):
    with pytest.raises((ValueError, TypeError), match=words):
        build()


@pytest.fixture
def saved(tmp_path):
    fl.save(tmp_path / "model", fl.Chain(fl.Dense(2, 3), fl.Dense(3, 1)))
    return tmp_path / "model"


def test_a_checkpoint_truncated_anywhere(saved):
    content = saved.read_bytes()
    for length in range(len(content)):
        saved.write_bytes(content[:length])
        with pytest.raises(fl.CheckpointError, match="it is truncated"):
            fl.load(saved)


@pytest.mark.parametrize("bits", [0x01, 0x02, 0x20, 0xFF])
def test_one_flipped_byte_anywhere_in_a_checkpoint(saved, bits):
    content = saved.read_bytes()
    for at in range(len(content)):
        saved.write_bytes(content[:at] + bytes([content[at] ^ bits]) + content[at + 1 :])
        with pytest.raises(fl.CheckpointError, match=r"(is|or) corrupt"):
            fl.load(saved)


@pytest.mark.parametrize(
    ("sizes", "paths"),
    [
        ((2, 4, 1), ["0.weight", "0.bias", "1.weight"]),
        ((2, 3), ["1", "1.weight", "1.bias"]),
        ((2, 3, 1, 1), ["2", "2.weight", "2.bias"]),
    ],
)
def test_a_checkpoint_of_another_model(saved, sizes, paths):
    with pytest.raises(fl.CheckpointError) as caught:
        fl.load(saved, like=fl.Chain(*map(fl.Dense, sizes, sizes[1:])))
    assert [line.split(":")[0] for line in str(caught.value).splitlines()[1:]] == [
        f"  layers.{p}" for p in paths
    ]


@pytest.mark.parametrize("softmax", [fl.softmax, jax.nn.softmax])
def test_a_softmax_before_a_logit_loss(softmax):
    with pytest.warns(UserWarning, match="use crossentropy"):
        fl.train(
            classify, fl.Chain(fl.Dense(2, 3), softmax), [(X, np.zeros(9, int))], optax.sgd(0.1)
        )
    with pytest.warns(UserWarning, match="use binarycrossentropy"):
        fl.logitbinarycrossentropy(fl.Dense(2, 2, fl.sigmoid)(X), X > 0)


def test_a_gpu_that_is_not_there(monkeypatch):
    missing = Backend(reason="this test hides it")
    monkeypatch.setattr(device, "backend", lambda name: missing if name == "gpu" else backend(name))
    with pytest.warns(UserWarning, match="no GPU, because this test hides it") as record:
        moved = [X | fl.gpu, fl.to_gpu(X), fl.gpu_device()(X)]
    assert len(record) == 1
    assert fl.get_device(moved).platform == "cpu"
    with pytest.raises(fl.DeviceError, match="this test hides it"):
        fl.gpu_device(force=True)


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda: fl.Linear, "is Dense"),
        (lambda: fl.Conv((3,), 1, 1, padding=1), "^Conv: .*Did you mean pad="),
        (lambda: fl.MultiHeadAttention(8, 2), r"It takes \(dim, heads="),
        (lambda: fl.Dense(1, 1).parameters(), r"fluxlike\.params"),
        (lambda: fl.mse(X, X, mask=np.full(9, -10000)), "negative numbers"),
        (lambda: fl.load("file", like=fl.Dense), "built model"),
        (lambda: fl.replace(fl.Dense(1, 1), fl.Dense(1, 1)), r"state\(other\)"),
    ],
)
def test_habits_from_pytorch_get_a_pointer(attempt, words):
    with pytest.raises((AttributeError, TypeError, ValueError), match=words):
        attempt()


def test_help_shows_a_layers_own_signature():
    assert list(inspect.signature(fl.Dense).parameters)[:2] == ["in_features", "out_features"]


def test_giving_a_frozen_target_the_trained_network_warns():
    model = fl.Chain(net=fl.Dense(2, 2), target=fl.freeze(fl.Dense(2, 2)))
    with pytest.warns(UserWarning, match="layers.target was frozen"):
        fl.replace(model, {"layers.target": model["net"]})
    synced = fl.replace(model, {"layers.target": fl.freeze(copy.deepcopy(model["net"]))})
    assert list(fl.state(synced, trainable=True)) == ["layers.net.weight", "layers.net.bias"]
    assert len(fl.params(fl.replace(model, {"layers.target": fl.Dense(2, 2)}))) == 4


@pytest.mark.parametrize("mask", [np.tri(8, dtype=bool), ~np.tri(8, dtype=bool)])
def test_a_causal_mask_that_fits_as_padding_warns(mask):
    attention, x = fl.MultiHeadAttention(2, heads=1), randn(8, 8, 2)
    with pytest.warns(UserWarning, match="causal=True"):
        attention(x, mask=mask)
    assert attention(x, mask=mask[::-1]).shape == x.shape


@pytest.mark.parametrize(
    ("loss", "fix"),
    [(lambda m, x: m[0](x).detach(), "stop_gradient"), (lambda m, x: m.rng(), "ask a layer")],
)
def test_a_missing_method_in_a_loss_names_what_to_use(loss, fix):
    with pytest.raises(AttributeError, match=fix):
        fl.train(loss, (fl.Dense(2, 2),), [randn(3, 2)], optax.sgd(0.1))


@pytest.mark.parametrize("run", [fl.predict, lambda f, x: fl.Predictor(f)(x)])
def test_serving_a_function_that_hides_its_model_names_the_ways_that_work(run):
    model, x = fl.Dense(2, 3), randn(4, 2)
    with pytest.raises(TypeError, match=r"functools.partial\(f, model\)"):
        run(lambda x: model(x).argmax(-1), x)
    classes = run(functools.partial(lambda m, x: m(x).argmax(-1), model), x)
    assert classes.tolist() == model(x).argmax(-1).tolist()
