"""What a real project asks of a trainer: averages, logs, whole-data metrics, state and meshes."""

import csv
import gc
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.metrics import roc_auc_score
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

import fluxlike as fl
from tests.checks.catalogue import build, score
from tests.helpers import KEY, assert_close, assert_equal, randn

X = randn(20, 4)
Y = (X[:, 0] > 0).astype(np.int32)
ONE = np.ones((1, 1), np.float32)


def total(m, x):
    return m(x).sum()


def dense():
    return fl.Dense(1, 1, init=fl.ones)


def loss(m, x, y):
    logits = m(x)
    return fl.logitcrossentropy(logits, y), {"auc": fl.Collect(roc_auc_score, y, logits[:, 1])}


def network():
    fl.seed(0)
    return fl.Chain(fl.Dense(4, 8, bias=False), fl.BatchNorm(8), fl.Dropout(0.1), fl.Dense(8, 2))


def make(model=None, **options):
    model = network() if model is None else model
    return fl.Trainer(loss, model, optax.adam(0.05), key=KEY, ema=0.5, grad_norm=True, **options)


def fit(trainer, steps, *callbacks):
    data = fl.DataLoader((X, Y), 10, shuffle=True)
    return trainer.fit(data, steps=steps, every=3, validation=(X, Y), callbacks=callbacks)


def logs(folder):
    return fl.CSVLogger(folder / "log.csv"), fl.TensorBoard(folder), fl.Checkpoint(folder, keep=2)


def read_logs(folder):
    old = event_accumulator.EventAccumulator(str(folder)).Reload()
    served = plugin_event_accumulator.EventAccumulator(str(folder))
    served.Reload()
    scalars = [(event.step, event.value) for event in old.Scalars("val_loss")]
    assert [event.step for event in served.Tensors("val_loss")] == [step for step, _ in scalars]
    return list(csv.DictReader((folder / "log.csv").read_text().splitlines())), scalars


def test_entries_come_each_n_steps_and_at_the_end_and_use_the_average(tmp_path):
    def extra(trainer, history):
        history.setdefault("=depth", []).append(-trainer.steps)

    trainer = make(accumulate=2)
    best = fl.SaveBest(tmp_path / "best", monitor="=depth", mode="min")
    history = fit(trainer, 7, extra, best, *logs(tmp_path))
    assert history == trainer.history
    assert (history["step"], history["=depth"]) == ([3, 6, 7], [-3, -6, -7])
    assert history["val_auc"][-1] == roc_auc_score(Y, trainer.ema_model(X)[:, 1])
    assert_equal(fl.load(tmp_path / "best"), trainer.ema_model)
    rows, scalars = read_logs(tmp_path)
    assert [(row["step"], row["'=depth"]) for row in rows] == [
        ("3", "-3"),
        ("6", "-6"),
        ("7", "-7"),
    ]
    assert_close(np.array(scalars), np.array([history["step"], history["val_loss"]]).T)
    assert sorted(path.name[12:14] for path in tmp_path.glob("step-*")) == ["06", "07"]


@pytest.mark.parametrize("how", ["steps", "SIGTERM", "kill"])
def test_a_stopped_run_resumes_to_the_same_weights_history_and_logs(how, tmp_path):
    whole, stopped, folder = make(), make(), tmp_path / "stopped"
    fit(whole, 9, *logs(tmp_path / "whole"))
    if how == "steps":
        fit(stopped, 5, *logs(folder))
    elif how == "kill":  # the logs run ahead of the last checkpoint
        fit(stopped, 3, *logs(folder)), fit(stopped, 6, *logs(folder)[:2])
    else:
        with pytest.raises(SystemExit, match="143"):
            fit(stopped, 9, lambda *_: os.kill(os.getpid(), signal.SIGTERM), *logs(folder))
    resumed = make().restore(folder)
    fit(resumed, 9 - resumed.steps, *logs(folder))
    assert resumed.history == whole.history
    assert_equal((resumed.model, resumed.ema_model), (whole.model, whole.ema_model))
    assert read_logs(folder) == read_logs(tmp_path / "whole")


def test_a_damaged_checkpoint_is_passed_over_and_a_failed_write_loses_no_run(tmp_path):
    trainer = fl.Trainer(total, dense(), optax.sgd(1.0))
    with pytest.raises(fl.CheckpointError, match="no whole"):
        trainer.restore(tmp_path)
    trainer.fit([ONE], 2, callbacks=[fl.Checkpoint(tmp_path)])
    max(tmp_path.glob("step-*")).write_bytes(b"cut short")
    with pytest.warns(UserWarning, match="damaged"):
        assert trainer.restore(tmp_path).steps == 1
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="could not write") as caught:
        trainer.fit([ONE], callbacks=logs(tmp_path / "file"))
    assert (len(caught), trainer.steps) == (3, 2)


def test_metrics_and_a_new_optimiser_or_loss_take_effect():
    trainer = fl.Trainer(
        lambda m, x: (total(m, x), {"x": x}), dense(), optax.adam(1), grad_norm=True
    )
    trainer.step(3 * ONE)
    assert_close(trainer.metrics, {"grad_norm": 10**0.5, "x": 3})
    moments = trainer.opt_state[0]
    trainer.optimizer = optax.chain(optax.clip(9), optax.adam(lambda step: 10.0 * step))
    assert_equal(trainer.opt_state[1][0], moments)
    trainer.step(3 * ONE)
    assert trainer.model.bias.item() == pytest.approx(-11, rel=1e-4)
    with pytest.warns(UserWarning, match=r"ScaleByAdamState.mu"):
        trainer.optimizer = optax.inject_hyperparams(optax.sgd)(5.0)
    trainer.optimizer, trainer.loss = (
        optax.inject_hyperparams(optax.sgd)(1.0),
        lambda m, x: -total(m, x),
    )
    trainer.step(ONE)
    assert trainer.model.bias.item() == pytest.approx(-10, rel=1e-4)


def test_by_path_gives_rates_and_masks_and_refuses_an_idle_glob():
    model = fl.freeze(fl.Chain(body=dense(), head=dense(), still=dense()), "layers.still")
    decay = optax.add_decayed_weights(1.0, fl.by_path({"**.bias": False}, default=True))
    groups = {"slow": optax.sgd(0.1), "fast": optax.chain(decay, optax.sgd(1.0))}
    labels = fl.by_path({"layers.body": "slow", "layers.still": "slow", "**": "fast"})
    trained = fl.train(total, model, [ONE], optax.partition(groups, labels))
    assert_close(np.concatenate(fl.params(trained), None), [0.9, -0.1, -1, -1])
    assert len(fl.params(model, "**.bias")) == 2
    with pytest.raises(ValueError, match=r"'layers.haed' matches nothing"):
        fl.Trainer(total, model, optax.adamw(1, mask=fl.by_path({"layers.haed": True}, False)))


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_carry_passes_between_batches_and_starts_anew_each_epoch(accumulate, tmp_path):
    def step(m, state, x):
        y, state = m(x, state)
        return jnp.square(y).mean(), state

    model, x = fl.LSTM(1, 2, return_state=True), randn(2, 6, 1)
    start, batches = fl.initialstates(model, 2), [x[:, :3], x[:, 3:]]
    expected = float(jnp.square(model(x)[0]).mean())

    def new():
        return fl.Trainer(step, model, optax.sgd(0), carry=start, accumulate=accumulate)

    trainer = new()
    trainer.fit(batches, steps=3)
    trainer.save(tmp_path / "run")
    trainer = new().restore(tmp_path / "run")
    assert_close(trainer.carry, model(batches[0])[1])
    trainer.fit(batches, validation=batches)
    found = [*trainer.history["loss"], *trainer.history["val_loss"]]
    assert [*found, fl.evaluate(step, model, batches, carry=start)] == pytest.approx([expected] * 4)
    trainer.carry = start
    assert_equal(trainer.carry, start)


def test_batchseq_pads_on_either_side_to_few_lengths():
    array, mask = fl.batchseq([[1, 2, 3], []], -1, lengths=[8, 2, 5], side="left")
    assert (array.tolist(), mask.sum()) == ([[-1, -1, 1, 2, 3], [-1] * 5], 3)
    assert fl.batchseq([randn(5, 2), randn(2, 2)])[0].shape == (2, 8, 2)
    with pytest.raises(ValueError, match="3 items, more than"):
        fl.batchseq([[1, 2, 3]], lengths=[2])


def test_frozen_half_arrays_stay_half_and_predict_takes_keywords_and_a_loader():
    model = fl.freeze(fl.bf16(dense()), "weight")
    trained = fl.train(total, model, [ONE], optax.sgd(0.1), compute_dtype=jnp.bfloat16)
    assert [x.dtype for x in jax.tree.leaves(trained)] == [jnp.bfloat16, jnp.float32]
    attention, x = fl.MultiHeadAttention(4, heads=2), randn(4, 3, 4)
    options = {"mask": randn(4, 3) > -1, "causal": True}
    assert_close(fl.predict(attention, fl.DataLoader(x, 2), **options), attention(x, **options))


SPECS = {"layers.0.weight": jax.P(None, "model"), "layers.3.weight": jax.P("model")}


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_run_on_a_mesh_equals_one_device_and_keeps_its_layout(kind, tmp_path):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (getattr(jax.sharding.AxisType, kind),) * 2)
    plain, split = make(), make(fl.shard(network(), mesh, SPECS))
    fit(plain, 4), fit(split, 2)
    split.save(tmp_path / "run")
    with jax.set_mesh(mesh):
        split = make(fl.shard(network(), mesh, SPECS)).restore(tmp_path / "run")
        fit(split, 2)
        model = split.ema_model
    assert_close((split.model, dict(split.history)), (plain.model, dict(plain.history)), 1e-4)
    assert_close(fl.predict(model, X), fl.predict(plain.ema_model, X), 1e-4)
    assert_close(*(fl.evaluate(loss, m, (X, Y)) for m in (model, plain.ema_model)), 1e-4)
    for weight in (model[0].weight, split.model[0].weight, split.opt_state[0].nu[0].weight):
        assert (weight.sharding.mesh, weight.addressable_data(0).shape) == (mesh, (4, 4))


def test_no_device_ever_holds_a_sharded_model_whole(tmp_path, monkeypatch):
    mesh, size = jax.make_mesh((4,), ("model",)), 512 * 512 * 4
    host = fl.read(fl.Dense(512, 512, bias=False))
    largest, put = [], jax.device_put

    def held(x):
        return np.prod(x.sharding.shard_shape(x.shape)) * x.itemsize

    def watched(*args, **options):
        result = put(*args, **options)
        largest.extend(map(held, jax.tree.leaves(result)))
        return result

    monkeypatch.setattr(jax, "device_put", watched)
    gc.collect()
    before = fl.memory()
    model = fl.shard(host, mesh, {"weight": jax.P(None, "model")})
    trainer = fl.Trainer(total, model, optax.adam(0.1), ema=0.5)
    trainer.fit(
        [randn(2, 512)], callbacks=[fl.Checkpoint(tmp_path), fl.SaveBest(tmp_path / "best")]
    )
    snapshot = trainer.restore(tmp_path).model
    assert max(largest) == size / 4 == held(snapshot.weight)
    gc.collect()
    # Each has a quarter of the model, its snapshot, the weights, two moments and the average.
    grown = [
        usage.bytes - before[device].bytes
        for device, usage in fl.memory().items()
        if device.platform == "cpu"
    ]
    assert max(grown) < 6.5 * size / 4


def test_a_layout_that_cannot_be_is_refused():
    mesh = jax.make_mesh((4,), ("model",))
    for specs, words in (
        ({"weight": jax.P("model")}, "3 does not divide"),
        ({"weight": jax.P("data")}, "no axis 'data'"),
        ({"wieght": jax.P()}, "matches nothing"),
    ):
        with pytest.raises(ValueError, match=words):
            fl.shard(fl.Dense(3, 4), mesh, specs)


@pytest.mark.parametrize(
    "code",
    [
        "Conv((3, 2), 2, 3, tanh, pad='same')",
        "MaxPool((2, 2))",
        "BatchNorm(2)",
        "LSTM(3, 2, return_state=True)",
        "Embedding(5, 2)",
    ],
)
def test_layers_work_on_explicit_axes(code):
    layer, x = build(code)
    gradient = jax.jit(lambda m, x: fl.withgradient(lambda m: score(m, x), m))
    expected = gradient(layer, x)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))):
        actual = gradient(jax.device_put(layer, jax.P()), jax.device_put(x, jax.P("data")))
    assert_close(actual, expected, 1e-4)
