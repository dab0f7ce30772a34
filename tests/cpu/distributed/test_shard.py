import gc

import jax
import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.helpers import assert_close, randn
from tests.samples.catalogue import build, score
from tests.samples.logged_run import (
    FEATURES,
    LABELS,
    fit_logged,
    logged_loss,
    logged_network,
    logged_trainer,
)
from tests.samples.tiny import total

SPECS = {"layers.0.weight": jax.P(None, "model"), "layers.3.weight": jax.P("model")}


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_run_on_a_mesh_equals_one_device_and_keeps_its_layout(kind, tmp_path):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (getattr(jax.sharding.AxisType, kind),) * 2)
    plain, split = logged_trainer(), logged_trainer(fl.shard(logged_network(), mesh, SPECS))
    fit_logged(plain, 4), fit_logged(split, 2)
    split.save(tmp_path / "run")
    with jax.set_mesh(mesh):
        split = logged_trainer(fl.shard(logged_network(), mesh, SPECS)).restore(tmp_path / "run")
        fit_logged(split, 2)
        model = split.ema_model
    assert_close((split.model, dict(split.history)), (plain.model, dict(plain.history)), 1e-4)
    assert_close(fl.predict(model, FEATURES), fl.predict(plain.ema_model, FEATURES), 1e-4)
    assert_close(
        *(fl.evaluate(logged_loss, m, (FEATURES, LABELS)) for m in (model, plain.ema_model)), 1e-4
    )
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
