"""Layers as pytrees: paths, ties, edits and printing."""

import abc
import copy
import dataclasses
import functools
import pickle
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.checks.catalogue import NAMES, Noisy
from tests.helpers import assert_close, assert_equal, python, randn

GLOBAL_LAYER = fl.Dense(1, 1)


class Holder(fl.Layer):
    def __init__(self, **attributes):
        for name, value in attributes.items():
            setattr(self, name, value)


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


def shared():
    dense = fl.Dense(2, 2)
    return fl.Chain(dense, fl.relu, dense, fl.Dense(2, 2))


def test_importing_starts_nothing_prints_nothing_and_changes_no_setting():
    code = """
import os, sys, threading, jax
before = dict(jax.config.values), dict(os.environ)
import fluxlike
assert before == ({name: jax.config.values[name] for name in before[0]}, dict(os.environ))
assert not {"torch", "onnx", "matplotlib", "huggingface_hub"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # refused once a back end has started
assert len(jax.devices()) == 3
"""
    assert python("-c", code) == ""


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


def test_edits_make_no_new_ties():
    zero = jnp.zeros((2, 2))
    model = jax.tree.map(lambda _: zero, fl.Chain(*(fl.Dense(2, 2, bias=False) for _ in range(3))))
    both = {"layers.0.weight": zero, "layers.1.weight": zero}
    edits = [
        fl.fmap(lambda _: zero, model),
        fl.replace(model, both),
        fl.freeze(model),
        model[:],
        fl.Chain(model),
    ]
    assert [len(jax.tree.leaves(edited)) for edited in edits] == [3] * 5


def test_edits_reach_every_use_of_a_tie():
    model = shared()
    assert list(fl.state(model)) == [
        "layers.0.weight",
        "layers.0.bias",
        "layers.3.weight",
        "layers.3.bias",
    ]
    assert fl.replace(model, {"layers.2.bias": [1, 2]})[0].bias.tolist() == [1, 2]
    assert len(fl.params(fl.freeze(model, "layers.2"))) == 2
    swapped = fl.replace(model, {"layers.0": fl.Scale(2)})
    assert swapped[0].weight is swapped[2].weight
    assert [len(fl.params(part)) for part in (model[:3], model[2:], model[::-1])] == [2, 4, 4]


def test_a_deep_copy_is_an_untied_twin_and_a_pickle_keeps_ties():
    model = fl.freeze(shared(), "layers.3")
    assert len(fl.params(Holder(online=model, target=copy.deepcopy(model)))) == 4
    assert jax.tree.structure(pickle.loads(pickle.dumps(model))) == jax.tree.structure(model)


def test_a_tie_frozen_on_one_side_is_an_error():
    dense = fl.Dense(2, 2)
    with pytest.raises(ValueError, match=r"layers\.0\.weight and layers\.1\.weight .* one side"):
        fl.Chain(dense, fl.freeze(dense))


def test_globs_match_whole_segments_and_all_beneath():
    model = fl.Chain(*(fl.Dense(1, 1) for _ in range(11)))
    assert len(fl.params(fl.freeze(model, "layers.1"))) == 20
    assert (
        len(fl.params(fl.freeze(model, "layers.*.bias")))
        == len(fl.params(fl.freeze(model, "**.bias")))
        == 11
    )
    assert len(fl.params(fl.thaw(fl.freeze(model), "layers.1*"))) == 4
    for edit in (fl.freeze, fl.thaw, fl.testmode):
        with pytest.raises(ValueError, match="'layer' matches nothing"):
            edit(model, "layer")


def test_plain_grad_gives_frozen_arrays_and_buffers_zero():
    model = fl.freeze(fl.Chain(fl.Dense(2, 2), fl.BatchNorm(2)), "layers.0.weight")
    grads = fl.state(jax.grad(lambda m: jnp.square(m(randn(3, 2))).sum())(model))
    assert [path for path, g in grads.items() if g.any()] == [
        "layers.0.bias",
        "layers.1.weight",
        "layers.1.bias",
    ]


def test_replace_checks_paths_and_shapes_and_keeps_type_and_device(move):
    model = move(fl.bf16(fl.Chain(fl.Dense(2, 2), fl.Dropout(0.5))))
    new = fl.replace(
        model, {"layers.0.bias": np.ones(2), "layers.1.p": 0.25, "layers.0.activation": fl.relu}
    )
    assert (new[0].bias.dtype, fl.get_device(new)) == (jnp.bfloat16, move.device)
    assert "Dense(2, 2, relu)" in repr(new)
    assert "Dropout(0.25)" in repr(new)
    with pytest.raises(fl.ShapeError, match=r"layers\.0\.bias has shape \(2,\)"):
        fl.replace(model, {"layers.0.bias": np.ones(3)})
    with pytest.raises(ValueError, match=r"matches nothing.*layers\.0\.bias"):
        fl.replace(model, {"layers.0.bais": np.ones(2)})


def test_casts_keep_norms_and_integers():
    model = fl.Chain(Noisy(2), fl.BatchNorm(2), fl.GroupNorm(2, 1), fl.LayerNorm(2))
    kinds = [x.dtype.name for x in jax.tree.leaves(fl.f16(model))]
    assert kinds == ["float16"] * 3 + ["int32"] + ["float32"] * 6 + ["float16"] * 2
    with pytest.raises(ValueError, match="jax_enable_x64"):
        fl.f64(model)


def test_a_model_prints_as_its_code_with_counts():
    model = fl.Chain(
        fl.Conv((3, 3), 1, 4, fl.relu, pad="same"), fl.freeze(fl.BatchNorm(4)), fl.flatten, Noisy(2)
    )
    assert repr(model).splitlines() == [
        "Chain(",
        "    Conv((3, 3), 1, 4, relu, pad='same'),  # 40 parameters",
        "    BatchNorm(4),                          # 8 frozen, 8 in buffers",
        "    flatten,",
        "    Noisy(2),                              # 7 parameters, 1 in buffers",
        "    #   inner: Dense(2, 2)                 # 6 parameters",
        ")                                          # 47 parameters, 8 frozen, 9 in buffers",
    ]
    assert len(eval(repr(model), NAMES)) == 4


def test_an_error_names_the_path_inside_a_users_layer():
    class Mapped(fl.Layer):
        def __init__(self):
            self.parts = {"first": fl.Chain(fl.relu, Noisy(3))}

        def __call__(self, x):
            return jax.vmap(lambda layer, x: layer(x), (None, 0))(self.parts["first"], x)

    with pytest.raises(
        fl.ShapeError, match=r"^layers\.a\.parts\.first\.layers\.1\.inner: Dense\(3, 3\)"
    ):
        fl.Chain(a=Mapped())(np.ones((2, 4)))


def test_another_librarys_error_gets_a_note_with_the_path():
    with pytest.raises(TypeError) as caught:
        fl.Chain(fl.Chain(fl.relu, lambda x: x.reshape(5)))(np.ones(2))
    assert "Raised in layers.0.layers.1: <lambda>" in caught.value.__notes__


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


def test_edits_make_no_new_ties_outside_layers_either():
    pair, zero = {"online": fl.Dense(1, 1), "target": fl.Dense(1, 1)}, jnp.zeros(1)
    assert len(fl.params(fl.replace(pair, {"target": pair["online"]}))) == 4
    assert len(fl.params(fl.fmap(lambda _: zero, pair))) == 4
    assert "bias" in fl.state(fl.replace(fl.Dense(1, 1, bias=False), {"bias": [1.0]}))
