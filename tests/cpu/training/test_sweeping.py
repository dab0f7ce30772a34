import io

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from fluxlike.runtime import tuning
from fluxlike.training import sweeping
from tests.helpers import KEY, assert_close, randn
from tests.samples.classifier import X, Y, loss

DATA = fl.DataLoader((X[:24], Y[:24]), 8, shuffle=True)


@pytest.fixture
def groups(monkeypatch):
    """The numbers of the members that ran together."""
    seen, group = [], sweeping.Group
    monkeypatch.setattr(sweeping, "Group", lambda x: seen.append([m.number for m in x]) or group(x))
    return seen


def assert_like_trainers(loss, models, data, optimizers, *, fit, **options):
    results = fl.sweep(loss, models, data, optimizers, key=KEY, **fit, **options)
    for start, optimizer, (model, history) in zip(models, optimizers, results, strict=True):
        trainer = fl.Trainer(loss, start, optimizer, key=KEY, **options)
        expected = trainer.fit(data, **fit)
        assert_close((model, dict(history)), (trainer.model, dict(expected)), 1e-4)
    if "ema" in options:
        assert_close(results.ema_models[-1], trainer.ema_model)


def test_members_alike_run_together_in_groups_that_fit(groups, monkeypatch):
    models = [fl.Dense(4, size) for size in (3, 5, 3, 3, 3)]
    optimizers = [optax.sgd(0.1), optax.sgd(0.1), optax.sgd(0.2), optax.adam(0.1), optax.sgd(0.3)]
    assert_like_trainers(loss, models, DATA, optimizers, fit={"steps": 4})
    assert groups == [[0, 2, 4], [1], [3]]
    monkeypatch.setattr(tuning, "_HOST_ROOM", 14_000)
    groups.clear()
    fl.sweep(loss, [models[0]] * 6, DATA, optax.sgd(0.1))
    assert 1 < len(groups) < 6 and sum(groups, []) == [*range(6)]  # noqa: RUF017


def test_the_trainers_options_and_collected_metrics_are_each_members_own():
    def with_median(model, x, y):
        return loss(model, x, y)[0], {"median": fl.Collect(np.median, model(x))}

    fit = {"steps": 5, "every": 2, "validation": (X, Y)}
    models, optimizers = [fl.Dense(4, 3), fl.Dense(4, 3)], [optax.sgd(0.5)] * 2
    options = {"accumulate": 2, "ema": 0.5, "grad_norm": True, "on_nonfinite": "skip"}
    assert_like_trainers(with_median, models, DATA, optimizers, fit=fit, **options)


def test_each_member_has_its_own_carry():
    def carrying(model, total, x):
        total = total + model(x).mean()
        return jnp.square(total), total

    data, models = [randn(3, 2), randn(3, 2, seed=1)], [fl.Dense(2, 1), fl.Dense(2, 1)]
    fit = {"epochs": 2, "validation": data}
    assert_like_trainers(carrying, models, data, [optax.sgd(0.1)] * 2, fit=fit, carry=0)


def test_bad_data_is_an_error_and_skipping_everything_a_warning():
    models = [fl.Dense(4, 3)] * 2
    with pytest.raises(fl.TrainingError, match="class 3 at position"):
        fl.sweep(loss, models, [(X, Y + 1)], optax.sgd(0.1))
    with pytest.raises(ValueError, match="class 3 at position"):
        fl.sweep(loss, models, [(X, Y)], optax.sgd(0.1), validation=(X, Y + 1))
    with pytest.warns(UserWarning, match="member 1, all 1 steps were skipped"):
        fl.sweep(loss, models, [(X, Y)], [optax.sgd(0.1), optax.sgd(np.inf)], on_nonfinite="skip")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizers": [optax.sgd(0.1)] * 3}, "2 models and 3 optimisers"),
        ({"optimizers": [optax.sgd(0.1), 0.1]}, "expected an optax optimiser"),
        ({"models": fl.Chain(fl.Dense(4, 3))}, "takes a list of models"),
        ({"models": []}, "takes a list of models"),
        ({"data": iter(DATA)}, "only once"),
        ({"data": (X, Y)}, "Wrap arrays in DataLoader"),
        ({"callbacks": []}, "does not take callbacks="),
        ({"devices": []}, "does not take devices="),
        ({"acumulate": 2}, "does not take acumulate=.*accumulate"),
        ({"epochs": -1}, "epochs"),
    ],
)
def test_bad_input_is_refused_before_any_training(changes, message, groups):
    given = {"models": [fl.Dense(4, 3)] * 2, "data": DATA, "optimizers": optax.sgd(0.1)}
    with pytest.raises((TypeError, ValueError), match=message):
        fl.sweep(loss, **given | changes)
    assert groups == []


def test_there_is_one_bar_and_one_plot(monkeypatch, tmp_path):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("sys.stderr", stream := Terminal())
    results = fl.sweep(loss, [fl.Dense(4, 3), fl.Dense(4, 5)], DATA, optax.sgd(0.1), 2)
    assert stream.getvalue().count(" 0/12") == 1 and "12/12" in stream.getvalue()
    figure = results.plot(tmp_path / "sweep.png", labels=["narrow", "wide"])
    assert [panel.get_title() for panel in figure.axes] == ["loss", "accuracy"]
    curves = {line.get_label(): list(line.get_ydata()) for line in figure.axes[0].lines}
    assert curves == {"narrow": results[0][1]["loss"], "wide": results[1][1]["loss"]}
