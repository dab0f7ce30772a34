import gc

import jax
import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.helpers import assert_close, randn
from tests.samples.catalogue import NAMES, build, score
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


def test_a_sharded_model_is_called_differentiated_measured_and_flattened():
    mesh, x = jax.make_mesh((1, 4), ("data", "model")), randn(8, 3)
    whole = fl.Chain(fl.Dense(3, 64, fl.relu), fl.Dense(64, 2))
    specs = {"layers.0.weight": jax.P(None, "model"), "layers.1.weight": jax.P("model")}
    split = fl.shard(whole, mesh, specs)

    def results(model):
        flat, rebuild = fl.destructure(model)
        by_vector = fl.gradient(lambda flat: rebuild(flat)(x).sum(), flat)
        (grads,) = fl.gradient(lambda m: fl.mse(m(x), x[:, :2]), model)
        return grads, model(x), flat, rebuild(2 * flat)(x), by_vector

    found = results(split)
    assert_close(found, results(whole), 1e-4)
    assert found[0][1].weight.sharding.is_equivalent_to(jax.NamedSharding(mesh, jax.P("model")), 2)
    assert fl.outputsize(split, (8, 3)) == (8, 2)


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize(
    "code",
    [
        "Chain(Bilinear(4, 4, 4), PReLU(4), LayerNorm(4), SpectralNorm(Dense(4, 2)))",
        "Chain(MultiHeadAttention(4, heads=2, kv_heads=1), Conv((2,), 4, 2), BatchNorm(2))",
    ],
)
def test_layers_work_with_every_array_split(code, axis):
    mesh, layer, x = jax.make_mesh((2, 2), ("data", "model")), eval(code, NAMES), randn(2, 4, 4)
    specs = {
        path: jax.P(*[None] * (axis % array.ndim), "model")
        for path, array in fl.state(layer).items()
    }
    gradient = jax.jit(lambda m, x: fl.withgradient(lambda m: score(m, x), m))
    rows = jax.device_put(x, jax.NamedSharding(mesh, jax.P("data")))
    assert_close(gradient(fl.shard(layer, mesh, specs), rows), gradient(layer, x), 1e-3)


def test_a_convolution_may_be_split_within_its_groups():
    mesh, x = jax.make_mesh((2, 2), ("data", "model")), randn(2, 4, 4)
    layer = fl.Chain(fl.Conv((2,), 4, 4, groups=2), fl.ConvTranspose((2,), 4, 4, groups=2))
    specs = {"layers.0.weight": jax.P(None, "model"), "layers.1.weight": jax.P(None, "model")}
    assert_close(fl.shard(layer, mesh, specs)(x), layer(x))
