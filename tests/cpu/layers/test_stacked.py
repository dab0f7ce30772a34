import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.helpers import KEY, assert_close, compilations, randn, trained
from tests.samples.blocks import Aux, X, blocks, both
from tests.samples.catalogue import Noisy


def test_a_stack_draws_the_same_masks_with_and_without_jit_and_remat():
    members = [fl.Chain(fl.Dense(3, 3), fl.Dropout(0.5)) for _ in range(3)]
    ys = [f(fl.Stack(*members, remat=r), X)[0] for f in both(trained) for r in (False, True)]
    assert_close(ys[1:], ys[:1] * 3)


def test_a_stacks_program_does_not_grow_and_a_plain_call_compiles_once():
    sizes = [len(jax.make_jaxpr(trained)(fl.Stack(*blocks(n)), X).eqns) for n in (2, 12)]
    assert sizes[0] == sizes[1]
    stack = fl.Stack(*blocks())
    for call in (lambda: stack(X), lambda: fl.gradient(lambda x: stack(x).sum(), X)):
        call()
        with compilations() as seen:
            call()
        assert not seen


@pytest.mark.parametrize("x", [X.tolist(), X.astype(jnp.bfloat16), fl.onehotbatch([0, 2], 3)])
def test_a_stack_takes_what_its_first_member_takes(x):
    members = blocks()
    x = x if isinstance(x, list) else fl.cpu(x)
    assert_close(jax.jit(lambda m: m(x))(fl.Stack(*members)), fl.Chain(*members)(x))


def test_members_that_do_not_fit_together_are_refused():
    dense = fl.Dense(3, 3)
    with pytest.raises(ValueError, match="share weight"):
        fl.Ensemble(dense, dense)
    with pytest.raises(fl.ShapeError, match=r"differ in weight: float32 \(3, 3\) and .*\(3, 2\)"):
        fl.Stack(dense, fl.Dense(3, 2))
    with pytest.raises(fl.ShapeError, match="a setting"):
        fl.Stack(dense, fl.Dense(3, 3, fl.relu))
    for f in both(lambda m, x: m(x)):
        with pytest.raises(fl.ShapeError, match="give what it takes"):
            f(fl.Stack(fl.MaxPool((2,)), fl.MaxPool((2,))), randn(1, 8, 1))


@pytest.mark.parametrize("kind", [fl.Stack, fl.Ensemble])
def test_a_member_updates_its_own_row(kind):
    def f(m):
        early = m[-1]
        m[1](X), m(X), early(X)
        return [member.calls for member in m]

    seen, after = fl.in_training(f)(kind(Noisy(3), Noisy(3), Noisy(3)), key=KEY)
    assert [*map(int, seen)] == after.layers.calls.tolist() == [1, 2, 2]


@pytest.mark.parametrize("pick", [lambda a: a[::-1], lambda a: a[:2]])
def test_reordered_members_never_write_the_wrong_rows(pick):
    def loss(m, x):
        return fl.vmap(lambda member: member(x))(jax.tree.map(pick, m.layers)).sum()

    ensemble = fl.Ensemble(*blocks())
    with pytest.raises((ValueError, fl.TrainingError), match="wrong rows"):
        fl.in_training(loss)(ensemble, X)
    with pytest.raises(fl.TrainingError, match="wrong rows"):
        fl.train(loss, ensemble, [X], optax.sgd(0.1))


def test_a_stack_that_was_adapted_in_the_pass_keeps_its_statistics():
    def adapt(m):
        (grads,) = fl.gradient(lambda m: jnp.sin(m(X)).sum(), m)
        return fl.fmap(lambda p, g: p - 0.1 * g, m, grads)(X)

    members = blocks()
    y, chain = fl.in_training(adapt)(fl.Chain(*members))
    assert_close(jax.jit(fl.in_training(adapt))(fl.Stack(*members)), (y, fl.Stack(*chain)), 1e-3)


def test_an_edit_inside_a_stack_treats_each_member_alone():
    stack = fl.Stack(*blocks())
    normed = fl.map_layers(fl.WeightNorm, stack, fl.Dense)
    assert_close(jax.jit(lambda m: m(X))(normed), stack(X))
    with pytest.raises(ValueError, match="map_layers"):
        fl.replace(stack, {"layers.layers.1": fl.RMSNorm(3)})


def test_a_member_has_its_own_records_and_a_traced_index_is_checked():
    def each(m):
        return [(member(X * i), len(fl.recorded(member, "aux")))[1] for i, member in enumerate(m)]

    assert fl.in_training(each)(fl.Ensemble(Aux(), Aux()))[0] == [1, 1]
    with pytest.raises(fl.TrainingError, match="ran together"):
        fl.in_training(lambda m: (m(X), fl.recorded(m[0], "aux")))(fl.Ensemble(Aux(), Aux()))
    with pytest.raises(IndexError, match="member 7"):
        fl.evaluate(lambda m, i: m[i](X).sum(), fl.Ensemble(*blocks()), [np.array(7)])


def test_layers_that_are_stacked_in_a_pass_cannot_update():
    def by_hand(m):
        return fl.vmap(lambda norm: norm(X))(fl.fmap(lambda *xs: jnp.stack(xs), *m))

    for f in (by_hand, lambda m: fl.Stack(*m)):
        with pytest.raises(fl.TrainingError, match=r"inside (a|the) pass"):
            fl.in_training(f)(fl.Chain(fl.BatchNorm(3), fl.BatchNorm(3)))


def test_fmap_may_change_the_number_of_members_and_jax_may_not():
    stack = fl.Stack(*[fl.Scale(1, init=np.full(1, n), bias=False) for n in (2, 3, 5)])
    two = fl.fmap(lambda a: a[:2], fl.Chain(stack))[0]
    assert (len(two), two(np.ones(1)).tolist()) == (2, [6])
    inner = fl.fmap(lambda a: a[:, :1], fl.Ensemble(stack))
    assert (len(inner), len(inner[0])) == (1, 1)
    with pytest.raises(fl.ShapeError, match="there are 3 members"):
        jax.tree.map(lambda a: a[:2], stack)(np.ones(1))


def test_a_tie_that_stacking_cuts_is_a_warning():
    a, b, c = (fl.Dense(1, 1) for _ in range(3))
    for other in (a, fl.Stack(a, c)):
        with pytest.warns(UserWarning, match="will train apart"):
            fl.Chain(other, fl.Stack(a, b))
    stack = fl.Stack(a, b)
    assert len(fl.params(fl.Chain(c, stack, stack))) == 4


def test_a_mask_of_positions_never_falls_on_an_ensembles_members():
    ensemble, pool = fl.Ensemble(fl.Dense(1, 1), fl.Dense(1, 1)), fl.GlobalMeanPool()
    x, mask = np.ones((1, 2, 1), np.float32), np.array([[True, False]])
    for attempt in (
        lambda: fl.Chain(ensemble, fl.relu, pool)(x, mask=mask),
        lambda: jax.jit(fl.Chain(fl.Remat(ensemble), pool).__call__)(x, mask=mask),
        lambda: fl.mse(ensemble(x, mask=mask), np.ones((1, 2, 2, 1)), mask=mask),
    ):
        with pytest.raises(fl.ShapeError, match="fall on the members"):
            attempt()
    assert fl.Chain(ensemble, lambda y: y.mean(1), pool)(x, mask=mask).shape == (1, 1, 1)


def test_an_ensemble_refuses_an_input_that_is_no_batch():
    with pytest.raises(fl.ShapeError, match=r"x\[None\]"):
        fl.Ensemble(fl.Dense(3, 3), fl.Dense(3, 3))(np.ones(3))
    assert fl.Ensemble(fl.Embedding(3, 4), fl.Embedding(3, 4))([0]).shape == (1, 2, 4)
