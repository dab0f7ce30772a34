import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.helpers import KEY, assert_close, assert_equal
from tests.samples.classifier import X, Y, loss, network


def total(model, x):
    return model(x).sum()


def ones():
    return fl.Dense(1, 1, init=fl.ones, bias=False)


def test_the_result_is_all_that_the_loss_gave_and_keys_follow_the_seed():
    def talkative(model, x):
        y = model(x)
        return y.sum(), {"name": "first", "output": y}, 3

    def results():
        fl.seed(5)
        return [fl.trainstep(talkative, model, X, opt)[0] for _ in range(2)]

    model = network()
    opt = fl.setup(optax.sgd(0.1), model)
    first, second = results()
    assert (first[1]["name"], first[2], first[1]["output"].shape) == ("first", 3, (46, 3))
    assert_close(first[0], first[1]["output"].sum(), 1e-4)
    assert first[0] != second[0] and [x[0] for x in results()] == [first[0], second[0]]


def test_a_new_lambda_and_a_changed_outside_value_are_followed():
    model, x, scale = ones(), np.ones(1), 1.0
    opt = fl.setup(optax.sgd(1.0), model)
    for n in range(1, 4):
        other = fl.Dense(1, 1, init=np.full((1, 1), n), bias=False)
        _, model, opt = fl.trainstep(lambda m: m(other(x)).sum(), model, (), opt)  # noqa: B023
    assert model.weight.item() == 1 - 6

    def scaled(model):
        return scale * model(x).sum()

    for value in (1.0, 10.0, 100.0):
        scale = value
        _, model, opt = fl.trainstep(scaled, model, (), opt)
    assert model.weight.item() == 1 - 6 - 111


def test_only_a_part_is_updated_while_all_of_it_is_in_training_mode():
    model = {"body": network(), "head": fl.Dense(3, 3)}

    def both(model, x, y):
        return fl.logitcrossentropy(model["head"](model["body"](x)), y)

    opt = fl.setup(optax.sgd(0.5), model, only="head")
    value, new, _ = fl.trainstep(both, model, (X, Y), opt, key=KEY)
    (wanted, after), (grads,) = fl.withgradient(
        lambda m: fl.in_training(both)(m, X, Y, key=KEY), model
    )
    assert_equal(fl.params(new["body"]), fl.params(model["body"]))
    assert_close((value, new), (wanted, fl.update(opt, after, grads)[1]))
    assert_close(new["head"].bias, -0.5 * grads["head"].bias)
    assert_equal(fl.params(fl.train(both, model, [(X, Y)], opt)["body"]), fl.params(model["body"]))


def test_a_bad_step_raises_with_its_cause_and_loses_nothing():
    model = network()
    opt = fl.setup(optax.adam(0.1), model)
    with pytest.raises(fl.TrainingError, match=r"class 7 at position 2 .* still good"):
        fl.trainstep(loss, model, (X, np.where(np.arange(46) == 2, 7, Y)), opt)
    with pytest.raises(fl.TrainingError, match=r"input 0 of the batch holds nan"):
        fl.trainstep(loss, model, (X * np.nan, Y), opt)
    assert np.isfinite(fl.trainstep(loss, model, (X, Y), opt)[0][0])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: fl.Dense(4, 5), r"weight has shape \(4, 5\), but had \(4, 3\)"),
        (lambda: fl.Chain(fl.Dense(4, 3)), "differ from those at setup"),
        (lambda: fl.freeze(fl.Dense(4, 3), "bias"), r"differ from those at setup, in \['bias'\]"),
    ],
)
def test_the_state_of_another_model_is_refused(other, message):
    opt, model = fl.setup(optax.sgd(0.1), fl.Dense(4, 3)), other()
    for use in (
        lambda: fl.trainstep(total, model, X, opt),
        lambda: fl.update(opt, model, model),
        lambda: fl.train(total, model, [X], opt),
        lambda: fl.sweep(total, [model], [X], opt),
    ):
        with pytest.raises(ValueError, match=message):
            use()


def test_other_mistakes_are_named():
    model = ones()
    opt, x = fl.setup(optax.sgd(0.1), model), np.ones(1)
    with pytest.raises(TypeError, match=r"what setup\(optimizer, model\) gives.*no state yet"):
        fl.trainstep(total, model, x, optax.sgd(0.1))
    with pytest.raises(TypeError, match=r"the model Dense.*order of the arguments"):
        fl.setup(model, optax.sgd(0.1))
    with pytest.raises(TypeError, match=r"the function adam\. Call it"):
        fl.setup(optax.adam, model)
    with pytest.raises(fl.TrainingError, match="plain Python"):
        jax.jit(lambda m: fl.trainstep(total, m, x, opt))(model)
    with pytest.raises(ValueError, match="'critic' matches nothing"):
        fl.setup(optax.sgd(0.1), model, only="critic")
    there = fl.cpu_device(1)
    with pytest.raises(fl.DeviceError, match="the model is on"):
        fl.trainstep(total, model | fl.cpu, there(x), opt)
    pair = fl.setup(optax.sgd(0.1), (model, model))
    with pytest.raises(ValueError, match="ties differ"):
        fl.trainstep(lambda m: total(m[0], x), (model, ones()), (), pair)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (optax.adam(0.1), optax.adam(0.01)),
        (optax.sgd(0.1), optax.adam(optax.linear_schedule(0.1, 0.0, 6))),
        (
            optax.adam(0.1),
            optax.chain(optax.clip(0.1), optax.adamw(optax.linear_schedule(1, 0, 6))),
        ),
    ],
)
def test_adjust_does_what_assigning_a_trainers_optimizer_does(old, new):
    model = fl.Dense(4, 3)
    trainer, opt = fl.Trainer(loss, model, old), fl.setup(old, model)
    for step in range(4):
        if step == 2:
            trainer.optimizer, opt = new, fl.adjust(copy.deepcopy(opt), new)
        trainer.step(X, Y)
        _, model, opt = fl.trainstep(loss, model, (X, Y), opt)
    assert_close((model, opt.state), (trainer.model, trainer.opt_state))
    going_on = fl.train(loss, model, [(X, Y)], opt)
    assert_close(going_on, fl.trainstep(loss, model, (X, Y), opt)[1])


def test_a_new_schedule_goes_on_at_the_count_of_the_optimiser_that_it_is_in():
    model, late = ones(), optax.sgd(optax.linear_schedule(1, 0, 6))
    opts = [fl.setup(x, model) for x in (optax.MultiSteps(optax.sgd(0.1), 2), optax.sgd(0.1))]
    for _ in range(4):
        opts = [fl.trainstep(total, model, np.ones(1), opt)[2] for opt in opts]
    assert fl.adjust(opts[0], optax.MultiSteps(late, 2)).state.inner_opt_state[1].count == 2
    trainer = fl.Trainer(total, model, opts[1])
    trainer.optimizer = late
    assert trainer.opt_state[1].count == fl.adjust(opts[1], late).state[1].count == 4


def test_a_saved_state_goes_on_for_a_model_with_untrained_arrays(tmp_path):
    model, adam = network(), optax.adam(0.1)
    _, model, opt = fl.trainstep(loss, model, (X, Y), fl.setup(adam, model))
    fl.save(tmp_path / "run", {"opt": opt, "step": 1})
    loaded = fl.load(tmp_path / "run", like={"opt": fl.setup(adam, model), "step": 0})["opt"]
    assert_equal(*(fl.trainstep(loss, model, (X, Y), x, key=KEY) for x in (loaded, opt)))
    assert_equal(*(fl.update(x, model, model) for x in (loaded, opt)))


def test_a_part_that_shares_an_array_with_the_rest_must_name_it_there_too():
    agent = {"q": ones(), "target": ones()}
    opt, tied = fl.setup(optax.sgd(0.1), agent, only="q"), dict.fromkeys(agent, agent["q"])
    with pytest.raises(ValueError, match=r"trains q\.weight, and so target\.weight too"):
        fl.trainstep(lambda m: total(m["q"], np.ones(1)), tied, (), opt)
    with pytest.raises(ValueError, match="deepcopy"):
        fl.setup(optax.sgd(0.1), tied, only="q")
    assert len(fl.setup(optax.adam(0.1), tied, only=["q", "target"]).state[0].mu) == 2


def test_adjust_refuses_what_it_cannot_know():
    opt = fl.setup(optax.sgd(0.1), ones())
    with pytest.raises(ValueError, match="starts from the weights"):
        fl.adjust(opt, optax.contrib.schedule_free_sgd(0.1))
    with pytest.raises(ValueError, match="no count of its steps"):
        fl.adjust(jax.tree.map(jnp.copy, opt), optax.sgd(optax.linear_schedule(1, 0, 6)))


def test_a_line_search_and_a_sharded_model_step_as_a_trainer_does():
    mesh = jax.make_mesh((2,), ("model",), devices=jax.devices("cpu")[:2])
    split = fl.shard(fl.Dense(4, 4), mesh, {"weight": jax.P(None, "model")})
    for start, optimizer in [(fl.Dense(4, 4), optax.lbfgs()), (split, optax.adam(0.1))]:
        model, opt = start, fl.setup(optimizer, start)
        for _ in range(2):
            _, model, opt = fl.trainstep(loss, model, (X, Y), opt)
        assert_close(model, fl.train(loss, start, [(X, Y)], optimizer, 2))
    assert model.weight.sharding == split.weight.sharding


def test_a_trainer_prints_where_it_stands():
    trainer = fl.Trainer(total, ones(), optax.sgd(1.0))
    trainer.fit([np.ones(1)] * 2, 2)
    assert repr(trainer) == "Trainer(total: 1 parameters on cpu; 2 epochs, 4 steps; loss -1.5)"
