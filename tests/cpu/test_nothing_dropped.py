"""Nothing that the user gave is dropped or tied by accident, and the advice in errors works."""

import copy
import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from fluxlike.checkpoint import file
from tests.checks.catalogue import Noisy
from tests.helpers import KEY, assert_close, assert_equal, randn

X = randn(4, 3)


@pytest.mark.parametrize("twin", [copy.copy, lambda net: fl.replace(fl.Dense(3, 3), fl.state(net))])
def test_a_shallow_twin_warns_and_a_printout_shows_the_tie(twin):
    net = fl.Dense(3, 3)
    with pytest.warns(UserWarning, match="deepcopy"):
        assert "layers.1.weight is layers.0.weight" in repr(fl.Chain(net, twin(net)))
    with pytest.warns(UserWarning, match="deepcopy"):
        fl.setup(optax.sgd(0.1), (net, twin(net)))
    assert len(fl.params(fl.Chain(net, copy.deepcopy(net)))) == 4
    assert len(fl.params(fl.Chain(*fl.cpu(fl.Chain(net, net))))) == 2


def test_two_values_for_one_buffer_are_refused():
    class Cell(fl.Layer):
        buffers = ("state",)

        def __init__(self):
            self.state = (jnp.zeros(3),) * 2

    with pytest.raises(ValueError, match=r"two values for state.0 and state.1"):
        fl.in_training(lambda m: m.update(state=(X[0], X[1])))(Cell())


def test_a_chain_in_another_order_does_not_load(tmp_path):
    a, b = fl.Dense(3, 3), fl.Dense(3, 3, fl.relu)
    fl.save(tmp_path / "chain", fl.Chain(a=a, b=b))
    with pytest.raises(fl.CheckpointError, match="order"):
        fl.load(tmp_path / "chain", like=fl.Chain(b=b, a=a))


def test_decoding_works_through_an_adapter():
    class Adapter(fl.Layer):
        def __init__(self, base):
            self.up, self.down, self.base = jnp.zeros((2, 8)), jnp.ones((8, 2)), base

        def __call__(self, x):
            return self.base(x) + x @ self.down @ self.up

    plain, x = fl.MultiHeadAttention(8, heads=2), randn(1, 3, 8)
    adapted = fl.map_layers(Adapter, plain, "q_proj")
    assert_close(adapted.decode(x, adapted.cache(1, 3))[0], plain(x, causal=True))


def test_a_configs_other_names_are_obeyed_or_refused(tmp_path):
    def load(**changes):
        fl.models.save_pretrained(tmp_path, fl.models.gpt2(vocab=5, dim=8, depth=1, heads=2))
        config = json.loads((tmp_path / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        return fl.models.gpt2(pretrained=tmp_path)

    assert load(num_attention_heads=4).blocks[0].attention.heads == 4
    with pytest.raises(fl.CheckpointError, match="is_causal"):
        load(is_causal=False)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"in_chans": 3, "num_classes": 9, "global_pool": "avg"}, "lacks model"),
        ({"act_layer": "gelu"}, "act_layer"),
    ],
)
def test_timms_arguments_are_refused_only_if_they_change_the_model(arguments, words, tmp_path):
    config = {"architecture": "resnet18", "model_args": arguments}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(fl.CheckpointError, match=words):
        fl.models.resnet(18, pretrained=tmp_path)


def test_float64_input_to_a_float32_model_warns_once():
    model = fl.Chain(fl.Dense(3, 3), fl.Dense(3, 3))
    with jax.enable_x64(), pytest.warns(UserWarning, match="f64") as caught:
        fl.mse(model(X.astype(np.float64)), X.astype(np.float64))
    assert len(caught) == 1


def test_an_argument_that_a_layer_never_stores_is_not_saved(tmp_path):
    class Remote(fl.Layer):
        def __init__(self, token):
            self.weight = jnp.ones(1)

    fl.save(tmp_path / "model", fl.Chain(Remote("a secret")))
    assert b"secret" not in (tmp_path / "model").read_bytes()


def test_every_kind_of_key_is_saved_and_float8_weights_are_refused(tmp_path):
    for kind in ("philox2x32", "philox4x32", "threefry4x32"):
        try:
            key = jax.random.key(1, impl=kind)
        except ValueError:  # an older JAX
            continue
        fl.save(tmp_path / "key", key)
        assert fl.load(tmp_path / "key") == key
    header = json.dumps({"weight": {"dtype": "F8_E4M3", "shape": [1, 1], "data_offsets": [0, 1]}})
    (tmp_path / "f8").write_bytes(len(header).to_bytes(8, "little") + header.encode() + b"\0")
    with pytest.raises(fl.CheckpointError, match="F8_E4M3"):
        fl.load_torch(fl.Dense(1, 1, bias=False), tmp_path / "f8")


def test_files_past_a_limit_are_refused_before_the_work(tmp_path):
    path = tmp_path / "file"
    fl.save(path, jnp.ones(1))
    with path.open("r+b") as opened:
        opened.truncate(1 << 30)
    with pytest.raises(fl.CheckpointError, match="1,073,741,824 bytes"):
        fl.load(path)
    values = {"type": "list", "values": ["a" * 30_000] + [""] * 7000}
    root = {"type": "numpy", "dtype": "U", "shape": [7001], "value": values}
    file.write(path, {}, {"kind": "value", "root": root, "arrays": []})
    with pytest.raises(fl.CheckpointError, match="array of strings"):
        fl.load(path)
    nested = []
    for _ in range(5000):
        nested = [nested]
    with pytest.raises(fl.CheckpointError, match="nested more than"):
        fl.save(path, nested)


def test_a_list_of_frozen_arrays_costs_one_operation_each():
    class Table(fl.Layer):
        def __init__(self):
            self.rows = [np.zeros(1, np.float32) for _ in range(50)]

        def __call__(self):
            return sum(self.rows[index] for index in range(50))

    assert len(jax.make_jaxpr(lambda m: m())(fl.freeze(Table())).eqns) <= 100


def test_an_error_pickles_without_its_model():
    with pytest.raises(fl.ShapeError) as caught:
        fl.Chain(lambda x: x, fl.Dense(300, 300))(X)
    data = pickle.dumps(caught.value)
    assert len(data) < 1000
    assert str(pickle.loads(data)) == str(caught.value)


class Sampler(fl.Layer):
    def __call__(self, x):
        return x + jax.random.normal(self.rng(), x.shape)


def test_the_advice_for_a_random_layer_in_the_batch_works():
    def step(f):
        trainer = fl.Trainer(lambda m, t, x: fl.mse(m(x), f(m, t, x)), fl.Dense(3, 3), optax.sgd(0))
        return [float(trainer.step(Sampler(), X)) for _ in range(2)]

    with pytest.raises(fl.TrainingError, match=r"predict\(layer, x, key=model.rng\(\)\)"):
        step(lambda m, layer, x: layer(x))
    assert len(set(step(lambda m, layer, x: fl.predict(layer, x, key=m.rng())))) == 2


def test_withgradient_takes_a_pass_whose_loss_has_extras():
    step = fl.in_training(lambda m: (m(X).sum(), {"rows": 4}))
    ((_, extras), after), (grads,) = fl.withgradient(lambda m: step(m, key=KEY), Noisy(3))
    assert (extras, int(after.calls)) == ({"rows": 4}, 1)
    assert_equal(grads.inner.bias, np.full(3, 4, np.float32))


def test_the_advice_for_mapping_over_sibling_blocks_works():
    class Mean(fl.Layer):
        def __init__(self, combine):
            self.a, self.b, self.combine = fl.Dense(3, 3), fl.Dense(3, 3), combine

        def __call__(self, x):
            return self.combine(jnp.add, self.a, self.b)(x)

    with pytest.raises(ValueError, match=r"(?s)fmap.*Stack"):
        fl.predict(Mean(jax.tree.map), X)
    model = Mean(fl.fmap)
    assert_close(fl.predict(model, X), model(X))
