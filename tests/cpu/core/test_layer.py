"""Layers as pytrees: their leaves, paths and ties."""

import abc
import copy
import dataclasses
import functools
import inspect
import pickle
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.helpers import assert_close, assert_equal, randn
from tests.samples.blocks import POINTS, Holder, shared
from tests.samples.catalogue import Noisy

GLOBAL_LAYER = fl.Dense(1, 1)


class TiedAutoencoder(fl.Layer):
    def __init__(self):
        self.encoder = fl.Dense(2, 3, bias=False)
        self.decoder_weight = self.encoder.weight

    def __call__(self, x):
        return self.encoder(x) @ self.decoder_weight.T


@dataclasses.dataclass
class Pair:
    array: object
    label: str


def test_leaves_are_only_arrays_in_the_order_of_assignment():
    model = Holder(
        z=[fl.Dense(1, 2), fl.relu, 3], a={"y": np.ones(1), "b": ("text", Pair(np.ones(3), "p"))}
    )
    paths = ["z.0.weight", "z.0.bias", "a.y", "a.b.1.array"]
    assert list(fl.state(model)) == paths
    pairs = jax.tree.leaves_with_path(model)
    assert [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in pairs] == paths
    assert all(isinstance(leaf, jax.Array) and not leaf.committed for _, leaf in pairs)
    doubled = jax.jit(lambda m: jax.tree.map(lambda x: 2 * x, m))(model)
    assert (doubled.z[1:], doubled.a["b"][1].label, float(doubled.a["y"][0])) == (
        [fl.relu, 3],
        "p",
        2,
    )


def test_is_leaf_finds_sublayers_and_plain_optax_takes_a_model():
    model = shared()
    assert len(jax.tree.leaves(model, is_leaf=lambda x: isinstance(x, fl.Dense))) == 3
    optimizer = optax.sgd(1.0)
    updates, _ = optimizer.update(model, optimizer.init(model))
    assert not any(x.any() for x in jax.tree.leaves(optax.apply_updates(model, updates)))


def test_a_built_layer_cannot_change():
    model = Holder(items=[1], table={"a": fl.Dense(1, 1)})
    with pytest.raises(AttributeError, match="replace"):
        model.items = []
    with pytest.raises(AttributeError, match="immutable"):
        del model.items
    for change in (lambda: model.items.append(2), lambda: model.table.update(b=1)):
        with pytest.raises(TypeError, match="replace"):
            change()


def test_layers_in_partials_and_bound_methods_are_children():
    dense, other = fl.Dense(2, 2), fl.Dense(2, 2)
    model = fl.Chain(functools.partial(lambda f, x: f(x), dense), other.__call__)
    assert len(fl.params(model)) == 4
    assert_close(fl.fmap(jnp.zeros_like, model)(np.ones(2)), np.zeros(2))


def test_a_hidden_layer_or_array_is_an_error_at_build():
    dense = fl.Dense(1, 1)
    hiding = [
        lambda x: dense(x),
        lambda x, f=dense: f(x),
        lambda x: GLOBAL_LAYER(x),
        jax.jit(dense),
        jax.vmap(dense),
        types.SimpleNamespace(layer=dense),
    ]
    for value in hiding:
        with pytest.raises(TypeError, match=r"f\.0 is a .* captures a layer"):
            Holder(f=[value])
    with pytest.raises(TypeError, match="box is a SimpleNamespace"):
        Holder(box=types.SimpleNamespace(x=np.ones(1)))


def test_a_misspelt_buffer_and_a_reserved_name_are_errors():
    class Typo(Noisy):
        buffers = ("call",)

    with pytest.raises(ValueError, match="'call'"):
        Typo(2)
    with pytest.raises(AttributeError, match="update"):
        Holder(update=1)


def test_models_built_alike_mix_but_different_constants_do_not():
    def build(scale):
        return fl.Chain(fl.Dense(1, 1, init=fl.ones), lambda x: scale * x)

    assert jax.tree.structure(build(2)) == jax.tree.structure(build(2))
    apply, results = jax.jit(lambda m: m(jnp.ones(1))[0]), []
    for scale in (2, 3):
        results.append(float(apply(fl.Chain(lambda x: scale * x))))  # noqa: B023
    assert results == [2, 3]
    assert jax.tree.structure(Holder(a=1)) != jax.tree.structure(Holder(a=True))


def test_a_tie_is_one_leaf_under_plain_jax():
    model, x = TiedAutoencoder(), randn(4, 2)
    grads = jax.jit(jax.grad(lambda m: m(x).sum()))(model)
    assert len(jax.tree.leaves(grads)) == 1
    assert grads.decoder_weight is grads.encoder.weight
    assert_close(
        grads.decoder_weight, jax.grad(lambda w: (x @ w @ w.T).sum())(model.decoder_weight)
    )


def test_a_tied_weight_stays_one_through_a_move_a_step_and_a_file(move, tmp_path):
    x = randn(4, 2)
    model = fl.train(lambda m, x: fl.mse(m(x), x), move(TiedAutoencoder()), [x], optax.adam(0.1))
    fl.save(tmp_path / "tied", model)
    loaded = fl.load(tmp_path / "tied", like=TiedAutoencoder())
    assert len(fl.destructure(loaded)[0]) == 6
    assert loaded.decoder_weight is loaded.encoder.weight
    assert_equal(loaded, model)


def test_a_deep_copy_is_an_untied_twin_and_a_pickle_keeps_ties():
    model = fl.freeze(shared(), "layers.3")
    assert len(fl.params(Holder(online=model, target=copy.deepcopy(model)))) == 4
    assert jax.tree.structure(pickle.loads(pickle.dumps(model))) == jax.tree.structure(model)


def test_a_subclass_keeps_its_parents_buffers_and_a_number_becomes_an_array():
    class Counted(fl.BatchNorm, abc.ABC):
        buffers = ("calls",)

        def __init__(self):
            super().__init__(2)
            self.calls = 0

    _, after = fl.in_training(lambda m: m.update(calls=m.calls + 1))(Counted())
    assert (len(fl.params(after)), int(after.calls)) == (2, 1)
    with pytest.raises(ValueError, match="holds no array"):
        fl.in_training(lambda m: m.update(running_mean=1))(fl.BatchNorm(1, track_stats=False))


def test_a_layer_as_a_class_attribute_is_an_error():
    with pytest.raises(TypeError, match="assign it in __init__"):
        type("Shared", (fl.Layer,), {"inner": fl.Dense(1, 1)})


@pytest.mark.parametrize("twin", [copy.copy, lambda net: fl.replace(fl.Dense(3, 3), fl.state(net))])
def test_a_shallow_twin_warns_and_a_printout_shows_the_tie(twin):
    net = fl.Dense(3, 3)
    with pytest.warns(UserWarning, match="deepcopy"):
        assert "layers.1.weight is layers.0.weight" in repr(fl.Chain(net, twin(net)))
    with pytest.warns(UserWarning, match="deepcopy"):
        fl.setup(optax.sgd(0.1), (net, twin(net)))
    assert len(fl.params(fl.Chain(net, copy.deepcopy(net)))) == 4
    assert len(fl.params(fl.Chain(*fl.cpu(fl.Chain(net, net))))) == 2


def test_a_twin_from_an_identity_map_warns_and_a_models_reused_layers_do_not():
    net = fl.Dense(3, 3)
    with pytest.warns(UserWarning, match="deepcopy"):
        fl.Chain(net, jax.tree.map(lambda x: x, net))
    tied, plain = fl.Chain(fl.Chain(net), fl.Chain(fl.relu, net)), fl.Chain(net, fl.relu)
    for uses in ((tied[0][0], tied[1][1]), (*plain[:1], plain[0]), (net, fl.testmode(net))):
        assert len(fl.params(fl.Chain(*uses))) == 2


def test_a_list_of_frozen_arrays_costs_one_operation_each():
    class Table(fl.Layer):
        def __init__(self):
            self.rows = [np.zeros(1, np.float32) for _ in range(50)]

        def __call__(self):
            return sum(self.rows[index] for index in range(50))

    assert len(jax.make_jaxpr(lambda m: m())(fl.freeze(Table())).eqns) <= 100


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda: fl.Linear, "is Dense"),
        (lambda: fl.Conv((3,), 1, 1, padding=1), "^Conv: .*Did you mean pad="),
        (lambda: fl.MultiHeadAttention(8, 2), r"It takes \(dim, heads="),
        (lambda: fl.Dense(1, 1).parameters(), r"fluxlike\.params"),
        (lambda: fl.mse(POINTS, POINTS, mask=np.full(9, -10000)), "boolean.*got -10000"),
        (lambda: fl.load("file", like=fl.Dense), "built model"),
        (lambda: fl.replace(fl.Dense(1, 1), fl.Dense(1, 1)), r"state\(other\)"),
    ],
)
def test_habits_from_pytorch_get_a_pointer(attempt, words):
    with pytest.raises((AttributeError, TypeError, ValueError), match=words):
        attempt()


def test_help_shows_a_layers_own_signature():
    assert list(inspect.signature(fl.Dense).parameters)[:2] == ["in_features", "out_features"]
