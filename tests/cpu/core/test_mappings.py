import gc
import weakref

import numpy as np
import optax
import pytest

import fluxlike as fl
from fluxlike.core.paths import flatten
from tests.helpers import assert_equal
from tests.samples.mappings import KINDS, Encoded, Mirrored, Pairs

X = np.arange(12, dtype=np.float32).reshape(6, 2)
Y = np.arange(6, dtype=np.float32)
MODEL = fl.Scale(2, bias=False)
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def loss(model, batch):
    return (model(batch["x"]).sum(-1) * batch["y"]).mean()


def first(batch):
    return batch["x"]


def saved(data, like):
    fl.save("data.safetensors", data)
    return fl.load("data.safetensors", like=like)


def rebuilt(data):
    flat, rebuild = fl.destructure(data)
    return rebuild(2 * flat)


KEEP_THE_TYPE = {
    "mover": fl.cpu,
    "read": lambda data: fl.read(fl.cpu(data)),
    "cast": fl.f16,
    "fmap": lambda data: fl.fmap(np.add, data, data),
    "replace": lambda data: fl.replace(data, {"y": -Y}),
    "load with like": lambda data: saved(data, fl.fmap(np.zeros_like, data)),
    "gradient": lambda data: fl.gradient(lambda d: (d["x"].sum(-1) * d["y"]).sum(), data)[0],
    "destructure": rebuilt,
}
OTHERS = {
    "state": fl.state,
    "load": lambda data: saved(data, None),
    "DataLoader": lambda data: list(fl.DataLoader(data, 4)),
    "items of a data set": lambda data: list(fl.DataLoader([data, data], 2)),
    "splitobs": lambda data: fl.splitobs(data, 4),
    "train": lambda data: fl.train(loss, MODEL, [data], optax.sgd(0.1)),
    "evaluate": lambda data: fl.evaluate(loss, MODEL, data),
    "predict": lambda data: [fl.predict(first, data, batchsize=n) for n in (None, 3)],
    "Predictor": lambda data: fl.Predictor(first)(data),
}


@pytest.mark.parametrize("name", [*KEEP_THE_TYPE, *OTHERS])
def test_every_entry_point_takes_every_mapping_as_it_takes_a_dict(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    entry = (KEEP_THE_TYPE | OTHERS)[name]
    expected = entry({"x": X, "y": Y})
    for label, kind in KINDS.items():
        data = kind({"x": X, "y": Y})
        result = entry(data)
        assert name in OTHERS or type(result) is type(data), label
        assert_equal(dict(result) if name in KEEP_THE_TYPE else result, expected)
        assert [*map(id, data.values())] == [id(X), id(Y)], label


@every_kind
def test_lists_in_a_mapping_move_and_its_order_stays(kind, move):
    moved = move(kind({"tokens": [[1, 2], [3, 4]], "a": "text"}))
    assert (list(moved), moved["tokens"].devices()) == (["tokens", "a"], {move.device})


def test_a_moved_mappings_attributes_follow_its_items_or_stay():
    mirrored, encoded = fl.cpu((Mirrored("first", x=X), Encoded({"x": X})))
    assert mirrored.x is mirrored["x"] is encoded.x is not X
    assert (mirrored.name, encoded.offsets) == ("first", [(0, 1)])
    assert fl.cpu(KINDS["defaultdict"]({"x": X}))["new"] == []


@every_kind
def test_a_form_does_not_keep_a_mappings_arrays_alive(kind):
    array = np.ones(2)
    form, alive = flatten(kind({"x": array}))[1], weakref.ref(array)
    del array
    gc.collect(1)
    assert (alive(), form.paths) == (None, ["x"])


@every_kind
def test_a_layer_may_hold_layers_in_any_mapping(kind):
    class Holder(fl.Layer):
        def __init__(self):
            self.parts = kind({"b": MODEL, "a": X})

    assert list(fl.state(fl.bf16(Holder()))) == ["parts.b.weight", "parts.a"]


def test_a_mapping_that_cannot_be_made_again_or_hides_an_array_is_refused(tmp_path):
    class Named(Pairs):
        def __init__(self, name, items):
            super().__init__(items)

    np.savez(tmp_path / "data.npz", x=X)
    with np.load(tmp_path / "data.npz") as archive:
        for data in (Named("first", {"x": X}), archive):
            with pytest.raises(TypeError, match=r"Pass dict\(x\)"):
                fl.cpu(data)
    with pytest.raises(fl.DeviceError, match="cannot reach"):
        fl.cpu(Mirrored(Y, x=X))
