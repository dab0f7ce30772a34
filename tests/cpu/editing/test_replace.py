import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlike as fl
from tests.helpers import assert_close
from tests.samples.blocks import X, shared


def test_map_layers_keeps_shared_layers_and_tied_arrays():
    shared, calls = fl.Dense(3, 3), []
    model = fl.Chain(shared, fl.Chain(shared, fl.Dropout(0.5)), fl.Dense(3, 3, init=shared.weight))
    normed = fl.map_layers(
        lambda m: calls.append(m) or fl.WeightNorm(m), model, "layers.1.layers.0"
    )
    assert (len(calls), len(fl.params(normed))) == (1, len(fl.params(model)) + 1)
    assert [type(normed[i]) for i in (0, 2)] == [fl.WeightNorm, fl.Dense]
    assert_close(normed(X), model(X))
    with pytest.raises(ValueError, match="matches nothing"):
        fl.map_layers(lambda m: m, model, "layers.7")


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


def test_edits_make_no_new_ties_outside_layers_either():
    pair, zero = {"online": fl.Dense(1, 1), "target": fl.Dense(1, 1)}, jnp.zeros(1)
    assert len(fl.params(fl.replace(pair, {"target": pair["online"]}))) == 4
    assert len(fl.params(fl.fmap(lambda _: zero, pair))) == 4
    assert "bias" in fl.state(fl.replace(fl.Dense(1, 1, bias=False), {"bias": [1.0]}))


def test_giving_a_frozen_target_the_trained_network_warns():
    model = fl.Chain(net=fl.Dense(2, 2), target=fl.freeze(fl.Dense(2, 2)))
    with pytest.warns(UserWarning, match="layers.target was frozen"):
        fl.replace(model, {"layers.target": model["net"]})
    synced = fl.replace(model, {"layers.target": fl.freeze(copy.deepcopy(model["net"]))})
    assert list(fl.state(synced, trainable=True)) == ["layers.net.weight", "layers.net.bias"]
    assert len(fl.params(fl.replace(model, {"layers.target": fl.Dense(2, 2)}))) == 4


def test_map_layers_warns_of_a_class_that_matches_nothing():
    def defined():
        return type("Block", (fl.Layer,), {})

    model = fl.Chain(defined()(), fl.Dense(1, 1))
    with pytest.warns(UserWarning, match="has no Dropout"):
        fl.map_layers(fl.Remat, model, fl.Dropout)
    with pytest.warns(UserWarning, match="defined again"):
        fl.map_layers(fl.Remat, model, defined(), fl.Dense)
    assert isinstance(fl.map_layers(fl.Remat, model, fl.Dropout, fl.Dense)[1], fl.Remat)


def test_the_trainable_state_restores_all_that_training_changed():
    x = jnp.array([[0.0], [20.0]])
    start = fl.freeze(fl.Chain(fl.BatchNorm(1), fl.BatchNorm(1)), "layers.1")
    _, tuned = fl.in_training(lambda m: m(x))(start)
    changes = fl.state(tuned, trainable=True)
    assert {path[:8] for path in changes} == {"layers.0"}
    assert fl.replace(start, changes)(x).tolist() == tuned(x).tolist() != start(x).tolist()
