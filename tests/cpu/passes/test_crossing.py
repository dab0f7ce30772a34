"""Any nesting of containers and transforms equals the same model written with Python loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import fluxlike as fl
from tests.helpers import KEY, assert_close, randn

# Not every nesting holds a layer that records, or one to replace.
pytestmark = pytest.mark.filterwarnings("ignore:nothing has been recorded|the model has no")

X = randn(4, 2)


class Probe(fl.Layer):
    """Counts its calls, keeps an order-dependent average, and records a value and a draw."""

    buffers = ("calls", "average")

    def __init__(self):
        self.dense = fl.Dense(2, 2, fl.tanh)
        self.calls, self.average = 0, np.zeros(2, np.float32)

    def __call__(self, x):
        y = self.dense(x) + self.average[None] + 0.1 * self.calls
        if self.training:
            self.update(calls=self.calls + 1, average=(self.average + x.mean(0)) / 2)
        fl.record(self, size=jnp.square(y).mean(), draw=jax.random.bits(self.rng()))
        return y


class Wrapper(fl.Layer):
    """Runs its layer through a transform, or with `plain` through the Python that it stands for."""

    def __init__(self, layer, kind, plain):
        self.layer, self.kind, self.plain = layer, kind, plain

    def __call__(self, x):
        return getattr(self, f"_{self.kind}")(x)

    def _remat(self, x):
        return self.layer(x) if self.plain else fl.Remat(self.layer)(x)

    def _scan(self, x):
        if self.plain:
            return self.layer(self.layer(x))
        return fl.scan(lambda x, _: (self.layer(x), None), x, length=2)[0]

    def _recurrence(self, x):
        if self.plain:
            return self.layer(x) + self.layer(-x) + self.layer(2 * x)
        steps = jnp.stack([x, -x, 2 * x], 1)
        return fl.Recurrence(jax.tree_util.Partial(lambda f, x, _: (f(x), 0), self.layer))(
            steps
        ).sum(1)

    def _gradient(self, x):
        if self.plain:
            return self.layer(x)
        return fl.withgradient(lambda m, x: ((y := m(x)).sum(), y), self.layer, x)[0][1]

    def _vmap(self, x):
        if not self.plain:
            return fl.vmap(self.layer)(jnp.stack([x, 2 * x])).sum(0)
        runs = [fl.in_training(run)(self.layer, k * x, key=self.rng()) for k in (1, 2)]
        if self.training and any("average" in p or "running" in p for p in fl.state(self.layer)):
            self.update(
                layer=fl.fmap(lambda a, b: ((a + b) / 2).astype(a.dtype), *(m for _, m in runs))
            )
        for (_, sizes, _), _ in runs:
            fl.record(self, size=sizes)
        return sum(y for (y, _, _), _ in runs)


class Each(fl.Layer):
    """The mean of some models, which are an `Ensemble` or a tuple."""

    def __init__(self, models):
        self.models = models

    def __call__(self, x):
        if isinstance(self.models, fl.Ensemble):
            return self.models(x).mean(1)
        return sum(model(x) for model in self.models) / 2


class Unrolled(fl.Chain):
    pass


def run(model, x):
    def flat(name):
        return jnp.concatenate([jnp.zeros(0, int), *map(jnp.ravel, fl.recorded(model, name))])

    return model(x), flat("size"), flat("draw")


def build(spec):
    """The model with Python loops."""
    kind, *parts = (spec,) if isinstance(spec, str) else spec
    match kind:
        case "probe":
            return Probe()
        case "norm":
            return fl.Chain(fl.BatchNorm(2, eps=1), Probe())
        case "chain":
            return fl.Chain(*map(build, parts))
        case "tie":
            return fl.Chain(*[build(parts[0])] * 2)
        case "freeze":
            return fl.Chain(Probe(), fl.freeze(build(parts[0]), "**.dense", "**.average"))
        case "stack":
            return Unrolled(build(parts[0]), build(parts[0]))
        case "ensemble":
            return Each((build(parts[0]), build(parts[0])))
    return Wrapper(build(parts[0]), kind, True)


def transformed(model):
    def one(layer):
        if isinstance(layer, Unrolled):
            return fl.Stack(*layer)
        if isinstance(layer, Each):
            return Each(fl.Ensemble(*layer.models))
        return Wrapper(layer.layer, layer.kind, False)

    return fl.map_layers(one, model, Unrolled, Each, Wrapper)


def outcome(model):
    def loss(model):
        (y, sizes, draws), after = fl.in_training(run)(model, X, key=KEY)
        return jnp.sin(y).sum() + sizes.mean(), (y, jnp.sort(sizes), draws, after)

    (_, results), (grads,) = fl.withgradient(loss, model)
    return *results, grads


KINDS = "tie freeze stack ensemble remat scan recurrence gradient vmap".split()


def nestings(depth):
    if not depth:
        return st.sampled_from(["probe", "norm"])
    inner = nestings(depth - 1)
    return st.tuples(st.sampled_from(KINDS), inner) | st.tuples(
        st.just("chain"), inner, nestings(0)
    )


def assert_equal_to_loops(spec, prepare):
    fl.seed(0)
    model = build(spec)
    y, sizes, draws, after, grads = prepare(outcome)(transformed(model))
    expected = prepare(outcome)(model)
    assert_close((y, sizes), expected[:2], 1e-4)
    assert_close((after, grads), [*map(transformed, expected[3:])], 1e-4)
    assert len(set(draws.tolist())) == len(sizes)


@settings(max_examples=8)
@given(nestings(3))
@example(("stack", ("ensemble", ("tie", "probe"))))
@example(("scan", ("stack", ("freeze", "probe"))))
@example(("ensemble", ("vmap", ("scan", "probe"))))
def test_a_nesting_equals_its_loops_and_draws_no_key_twice(spec):
    assert_equal_to_loops(spec, jax.jit)


@pytest.mark.parametrize("kind", KINDS)
def test_so_does_each_kind_without_jit(kind):
    assert_equal_to_loops((kind, "probe"), lambda f: f)
