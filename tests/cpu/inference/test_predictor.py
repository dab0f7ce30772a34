import copy
import functools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlike as fl
from fluxlike.inference.fold_norms import folded
from tests.helpers import KEY, assert_close, assert_equal, randn
from tests.samples.blocks import ROWS
from tests.samples.tiny import ONE, one


@pytest.mark.parametrize("run", [fl.predict, lambda f, x: fl.Predictor(f)(x)])
def test_serving_a_function_that_hides_its_model_names_the_ways_that_work(run):
    model, x = fl.Dense(2, 3), randn(4, 2)
    with pytest.raises(TypeError, match=r"functools.partial\(f, model\)"):
        run(lambda x: model(x).argmax(-1), x)
    classes = run(functools.partial(lambda m, x: m(x).argmax(-1), model), x)
    assert classes.tolist() == model(x).argmax(-1).tolist()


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
    assert (predictor(ROWS) != predictor(ROWS)).all()
    assert_equal(predictor(ROWS, key=KEY), predictor(ROWS, key=KEY))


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
    assert_close(fl.Predictor(model)(ROWS), model(ROWS))
    assert len(jax.tree.leaves(model)) - len(jax.tree.leaves(folded(model))) == 4
    with pytest.raises(fl.ShapeError, match=r"layers.b: BatchNorm.*at least 2 axes"):
        fl.Predictor(pair())(ROWS[0])


def test_a_predictor_takes_large_and_sharded_models(monkeypatch):
    monkeypatch.setattr("fluxlike.inference.predictor._CONSTANT_BYTES", 0)
    model, mesh = fl.Dense(3, 4), jax.make_mesh((4,), ("model",))
    for placed in (model, fl.shard(model, mesh, {"weight": jax.P(None, "model")})):
        y = fl.Predictor(placed)(ROWS)
        assert type(y) is np.ndarray
        assert_close(y, model(ROWS))


def test_a_predictor_refuses_a_keyword_that_could_change_unseen():
    predictor = fl.Predictor(lambda x, options: x * options["scale"])
    assert_close([predictor(ROWS, options={"scale": n}) for n in (1, 5)], [ROWS, 5 * ROWS])
    with pytest.raises(TypeError, match="when a SimpleNamespace changes"):
        predictor(ROWS, options=types.SimpleNamespace(scale=1))


def shifted_norm(mean, variance=1.0):
    statistics = {"running_mean": [mean], "running_var": [variance]}
    return fl.Chain(one(), fl.replace(fl.BatchNorm(1), statistics))


def decoding(filled):
    model = fl.models.gpt2(vocab=5, context=8, dim=4, depth=1, heads=1)
    caches = model.decode(np.zeros((1, filled), int), model.cache(1, 2))[1]
    return model.decode, (np.ones((1, 1), int), caches)


CALLS = {
    "part of a chain": lambda: (functools.partial(lambda m, x: m[0](x), shifted_norm(10.0)), ONE),
    "a folded norm": lambda: (shifted_norm(10.0), ONE),
    "a large mean": lambda: (shifted_norm(1.7e9, 1e6), ONE * 1.700001e9),
    "a cache with room": lambda: decoding(1),
    "a full cache": lambda: decoding(2),
    "a bad index": lambda: (fl.Chain(fl.Embedding(3, 2), fl.Dense(2, 1)), np.array([1, 3])),
    "a hidden bad index": lambda: (fl.Chain(fl.Embedding(3, 2), jnp.argmax), np.array([-1])),
    "a wrong width": lambda: (fl.Chain(one(), fl.Dense(2, 1)), ONE),
}


@pytest.mark.parametrize("name", CALLS)
def test_every_way_to_call_a_model_agrees_with_plain_python_in_results_and_errors(name):
    model, x = CALLS[name]()
    inputs = x if isinstance(x, tuple) else (x,)
    ways = lambda: model(*inputs), lambda: fl.predict(model, x), lambda: fl.Predictor(model)(x)
    try:
        with jax.disable_jit():
            expected = model(*inputs)
    except ValueError as error:
        for way in ways:
            with pytest.raises(type(error), match=re.escape(str(error).rpartition(": ")[2])):
                way()
    else:
        for way in ways:
            assert_close(way(), expected)


def test_several_inputs_are_given_as_they_are_to_the_model():
    model, x, y = fl.Bilinear(2, 3, 1), randn(1, 2), randn(1, 3)
    predictor = fl.Predictor(model)
    assert_equal(predictor(x, y), predictor((x, y)))
