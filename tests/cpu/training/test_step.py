import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.helpers import assert_close, assert_equal, host, python, randn
from tests.samples.tiny import ONE, X, dense, total


@pytest.mark.parametrize("size", [1, 1 << 17])
def test_a_step_that_would_spoil_a_weight_or_its_state_changes_nothing(size):
    model = {"small": jnp.ones(()), "w": jnp.ones(size)}
    broken = optax.partition({0: optax.sgd(0.1), 1: optax.sgd(np.inf)}, {"small": 0, "w": 1})
    for optimizer, x in ((optax.adam(0.1), 1e22), (broken, 1.0)):
        trainer = fl.Trainer(lambda m, x: m["small"] + m["w"][-1] * x, model, optimizer)
        before = trainer.opt_state
        trainer.step(np.float32(x))
        with pytest.raises(fl.TrainingError, match=r"too large to square|learning rate"):
            trainer.sync()
        assert_equal((trainer.model, trainer.opt_state), (model, before))


def _optimisers():
    """Every optimiser that optax exports and that needs only a rate, and some wrappers."""
    for module in (optax, optax.contrib):
        for name in sorted(
            set(dir(module)) - {"lbfgs", "dpsgd", "optimistic_adam", "schedule_free", "sophia"}
        ):
            code = getattr(getattr(module, name), "__code__", None)
            if (
                code
                and "learning_rate" in code.co_varnames[:1]
                and not name.startswith(("scale_by", "_"))
            ):
                keyed = {"key": 0} if "key" in code.co_varnames[: code.co_argcount] else {}
                yield pytest.param(functools.partial(getattr(module, name), 0.01, **keyed), id=name)
    plateau = optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau(patience=1))
    yield pytest.param(lambda: optax.MultiSteps(plateau, 2), id="MultiSteps")
    yield pytest.param(lambda: optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01)), id="sam")


@pytest.mark.parametrize("build", list(_optimisers()))
def test_every_optimiser_equals_a_plain_loop(build):
    optimizer, params = build(), {"w": jnp.asarray(randn(2, 2))}

    def f(p, x):
        return jnp.square(x @ p["w"] - 1).mean()

    @jax.jit
    def plain(params, state):
        value, grads = jax.value_and_grad(f)(params, X)
        try:
            updates, state = optimizer.update(grads, state, params, value=value)
        except TypeError:
            updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    trainer, state = fl.Trainer(f, params, optimizer), optimizer.init(params)
    for _ in range(3):
        trainer.step(X)
        params, state = plain(params, state)
    assert_close(trainer.model, params, 1e-4)


def test_zero_nans_works_and_lookahead_says_why_not():
    optimizer = optax.chain(optax.zero_nans(), optax.sgd(0.1))
    trained = fl.train(lambda w, x: jnp.sqrt(w**2).sum(), jnp.arange(2.0), [ONE], optimizer)
    assert_close(trained, [0, 0.9])
    with pytest.raises(TypeError, match="LookaheadParams"):
        fl.Trainer(total, dense(), optax.lookahead(optax.sgd(0.1), 2, 0.5))


def test_labels_and_masks_may_have_the_models_shape():
    model = fl.Chain(dense())
    labels = jax.tree.map(lambda x: "moves" if x.ndim == 2 else "stays", model)
    optimizer = optax.partition({"moves": optax.sgd(1.0), "stays": optax.set_to_zero()}, labels)
    assert_close(fl.train(total, model, [ONE], optimizer), (0 * ONE, np.zeros(1)))
    shared = jnp.ones(1)
    tied = {"a": shared, "b": shared, "c": jnp.ones(1)}
    decay = optax.add_decayed_weights(-0.5, {"a": True, "b": True, "c": False})
    trained = fl.train(lambda m, x: 0 * (m["a"] + m["c"]).sum(), tied, [ONE], decay)
    assert {name: x.item() for name, x in trained.items()} == {"a": 0.5, "b": 0.5, "c": 1}


def test_a_step_with_a_large_array_prints_nothing():
    code = """
import os, numpy as np, optax, fluxlike as fl
os.dup2(1, 2)
model = fl.Chain(fl.Dense(2, 2048, fl.tanh), fl.Dense(2048, 2))
fl.train(lambda m, x: fl.mse(m(x), x), model, [np.ones((4096, 2))], optax.sgd(0.1))
"""
    assert python("-c", code) == ""


@pytest.mark.parametrize("rows", [100, 9000])
@pytest.mark.parametrize("mode", ["raise", "skip"])
def test_a_step_that_spoils_part_of_an_array_of_any_size_is_bad(rows, mode):
    model = fl.Embedding(rows, 8)
    trainer = fl.Trainer(lambda m, x: m(x).sum(), model, optax.adam(0.1, eps=0), on_nonfinite=mode)
    assert jnp.isnan(trainer.step(np.arange(rows - 1)))
    if mode == "raise":
        with pytest.raises(fl.TrainingError, match="step 1"):
            trainer.sync()
    assert_equal(trainer.model, model)
    assert all(np.isfinite(x).all() for x in host(trainer.opt_state))


def test_a_large_moment_that_overflows_in_one_place_is_a_bad_step():
    trainer = fl.Trainer(lambda w, x: (w * x).sum(), jnp.zeros(70_000), optax.adam(0.1))
    trainer.step(np.where(np.arange(70_000) == 12_345, 1e30, 1))
    with pytest.raises(fl.TrainingError, match="too large to square"):
        trainer.sync()


def test_sophia_gets_the_loss_and_strict_promotion_is_kept_to():
    def squared(m, x):
        return fl.mse(m(x), 3 * x), {"size": (x.sum(), x.size)}

    data = fl.DataLoader(np.ones((5, 1), np.float32), 4)
    for optimizer, options in [
        (optax.contrib.sophia(0.1), {}),
        (optax.sgd(0.1), {"accumulate": 2}),
    ]:
        trainer = fl.Trainer(squared, dense(), optimizer, ema=0.5, grad_norm=True, **options)
        with jax.numpy_dtype_promotion("strict" if options else "standard"):
            history = trainer.fit(data, 3, validation=data)
        assert history["val_loss"][-1] < history["val_loss"][0]
