import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.helpers import KEY, assert_close, randn
from tests.samples.catalogue import Noisy
from tests.samples.tiny import ONE, dense, total


def test_buffers_and_frozen_arrays_are_untouched_by_weight_decay_and_have_no_state():
    model = fl.freeze(fl.Chain(fl.Dense(2, 2), fl.BatchNorm(2), Noisy(2)), "layers.0")
    opt = fl.setup(optax.adamw(0.1, weight_decay=0.5), model)
    _, stepped = fl.update(opt, model, jax.tree.map(jnp.ones_like, model))
    still = [path for path, x in fl.state(stepped).items() if (x == fl.state(model)[path]).all()]
    assert still == [
        "layers.0.weight",
        "layers.0.bias",
        "layers.1.running_mean",
        "layers.1.running_var",
        "layers.2.calls",
    ]
    assert len(jax.tree.leaves(opt)) == 1 + 2 * len(fl.params(model))


def test_a_step_by_hand_works_under_jit():
    model, x = fl.Chain(fl.Dense(2, 2), fl.BatchNorm(2), fl.Dropout(0.1)), randn(8, 2)

    @jax.jit
    def step(opt, model):
        loss = fl.in_training(lambda m: fl.mse(m(x), x))
        (value, model), (grads,) = fl.withgradient(lambda m: loss(m, key=KEY), model)
        return value, *fl.update(opt, model, grads)

    opt, values = fl.setup(optax.adam(0.05), model), []
    for _ in range(20):
        value, opt, model = step(opt, model)
        values.append(float(value))
    assert values[-1] < values[0] / 2
    assert step._cache_size() == 1


def test_a_tie_outside_layers_gets_the_sum_of_its_gradients_even_under_jit():
    w = jnp.ones(1)
    model = {"a": w, "b": w}

    def step(opt, model):
        return fl.update(
            opt, model, *fl.gradient(lambda m: (2 * m["a"] + 5 * m["b"]).sum(), model)
        )[1]

    for f in (step, jax.jit(step)):
        assert_close(f(fl.setup(optax.sgd(1.0), model), model), [np.array([-6.0])] * 2)


def test_extras_reach_a_line_search():
    model, x = fl.freeze(fl.Dense(1, 1, init=fl.ones), "bias"), np.array([[1.0], [2.0]])

    def loss(m):
        return fl.mse(m(x), 3 * x)

    @jax.jit
    def step(opt, model):
        value, (grads,) = fl.withgradient(loss, model)
        return fl.update(opt, model, grads, value=value, grad=grads, value_fn=loss)

    state = fl.setup(optax.lbfgs(), model), model
    assert_close(step(*step(*state))[1].weight, [[3.0]], 1e-3)


def test_update_refuses_a_tuple_of_gradients_and_a_changed_model():
    model = fl.Dense(1, 1)
    opt = fl.setup(optax.sgd(0.1), model)
    with pytest.raises(fl.ShapeError, match=r"\(grads,\) = gradient"):
        fl.update(opt, model, (model,))
    with pytest.raises(ValueError, match="setup again"):
        fl.update(opt, fl.freeze(model, "bias"), model)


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
