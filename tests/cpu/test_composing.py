"""Stacks, ensembles, transforms, recorded values, keywords and edits by layer."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.checks.catalogue import Noisy
from tests.helpers import KEY, assert_close, assert_equal, compilations, randn, trained

X = randn(6, 3)


class Aux(fl.Layer):
    def __call__(self, x, state=None):
        fl.record(self, aux=x.sum())
        return x + 1 if state is None else (x + 1, state)


def blocks(count=3):
    return [fl.Chain(fl.Dense(3, 3), fl.BatchNorm(3)) for _ in range(count)]


def both(f):
    return [f, jax.jit(f)]


def test_outside_a_pass_the_transforms_are_jaxs():
    def program(vmap, scan):
        inner = vmap(lambda a, b: a * b, (1, None), 1)
        return jax.make_jaxpr(lambda x: scan(lambda c, a: (c, inner(a, c)), 2.0, x, reverse=True))

    x = randn(2, 3, 4)
    assert str(program(fl.vmap, fl.scan)(x)) == str(program(jax.vmap, jax.lax.scan)(x))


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


def test_an_integer_buffer_that_varies_under_vmap_is_refused():
    def f(m):
        fl.vmap(lambda n: m.update(calls=n))(jnp.arange(2))

    with pytest.raises(fl.TrainingError, match="has no average"):
        fl.in_training(f)(Noisy(3))


def test_an_edit_in_mid_pass_survives_a_scan_and_a_gradient_takes_no_write():
    def f(m):
        edited = fl.replace(m, {"calls": 10})
        fl.scan(lambda _, x: (None, edited(x)), None, randn(3, 2, 3))
        (grads,) = fl.gradient(lambda m: m(X).sum(), m)
        doubled = jax.tree.map(lambda g: 2 * g, grads)
        m(X)
        return m.calls, grads.calls, doubled.calls, jax.tree.map(jnp.add, m, grads).calls

    assert [*map(int, fl.in_training(f)(Noisy(3), key=KEY)[0])] == [15, 0, 0, 15]


def test_a_copy_that_outlives_its_pass_is_a_plain_model_with_the_latest_buffers():
    noisy, leaked = Noisy(3), []
    model = fl.Chain(noisy, noisy)
    _, after = fl.in_training(lambda m: (leaked.append(m), m(X)))(model, key=KEY)
    assert jax.tree.structure(leaked[0]) == jax.tree.structure(model)
    assert_equal(leaked[0], after)
    assert (int(leaked[0][1].calls), leaked[0].training) == (2, False)
    _, other = fl.in_training(lambda m: leaked[0](m(X)))(Noisy(3), key=KEY)
    assert int(other.calls) == 1


def test_a_worker_threads_write_arrives_or_is_an_error():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        step = fl.in_training(lambda m: pool.submit(m, X).result())
        assert int(step(Noisy(3), key=KEY)[1].calls) == 1
        with pytest.raises((fl.TrainingError, jax.errors.UnexpectedTracerError)):
            jax.jit(step)(Noisy(3), key=KEY)


def test_recorded_gives_the_values_beneath_a_part_in_order():
    def f(m):
        m(jnp.zeros(1))
        return [fl.recorded(part, "aux") for part in (m, m[1:], m[0])]

    model = fl.Chain(Aux(), fl.Remat(Aux()), fl.Stack(Aux(), Aux()))
    for g in both(fl.in_training(f)):
        found = jax.tree.map(np.ndarray.tolist, fl.read(g(model)[0]))
        assert found == [[0, 1, [2, 3]], [1, [2, 3]], [0]]
    assert_close(model(np.zeros(1)), [4])


def test_a_recurrence_records_all_steps_as_one_entry_also_in_evaluate():
    def f(m, x):
        m(x, jnp.zeros(()))
        (steps,) = fl.recorded(m, "aux")
        return steps @ jnp.arange(3.0)

    assert fl.evaluate(f, fl.Recurrence(Aux()), (np.arange(3.0).reshape(1, 3, 1),)) == 5


def test_a_recorded_value_that_cannot_arrive_is_an_error():
    with pytest.raises(fl.TrainingError, match="needs the model's pass"):
        fl.recorded(Aux(), "aux")
    for f in (lambda m: jax.vmap(m)(X), jax.jit(lambda m: fl.recorded(m, "aux"))):
        with pytest.raises(fl.TrainingError, match=r"fluxlike\.vmap, fluxlike\.scan"):
            fl.in_training(f)(Aux())


class LookUp(fl.Layer):
    """An argmax, which would hide a NaN, of an embedding under a transform."""

    def __init__(self, how):
        self.table, self.how = fl.Embedding(3, 2), how

    def __call__(self, x):
        return WAYS[self.how](self.table, x).argmax(-1)


WAYS = {
    "Remat": lambda f, x: fl.Remat(f)(x),
    "fl.vmap": lambda f, x: fl.vmap(f)(x),
    "fl.scan": lambda f, x: fl.scan(lambda _, i: (None, f(i)), None, x)[1],
    "jit": lambda f, x: jax.jit(f)(x),
    "jax.vmap": lambda f, x: jax.vmap(f)(x),
    "jax.lax.map": lambda f, x: jax.lax.map(f, x),
    "while_loop": lambda f, x: jax.lax.while_loop(
        lambda y: (y == 0).all(), lambda _: jax.lax.stop_gradient(f)(x), jnp.zeros((2, 2))
    ),
}


@pytest.mark.parametrize("how", WAYS)
def test_a_check_on_values_arrives_through_any_transform(how):
    model, good, bad = LookUp(how), np.array([0, 2]), np.array([0, 7])
    assert_equal(fl.predict(model, good), model.table(good).argmax(-1))
    with pytest.raises(ValueError, match="out of range"):
        fl.predict(model, bad)
    with pytest.raises(fl.TrainingError, match="out of range"):
        fl.train(lambda m, x: m(x).sum() + m.table.weight.sum(), model, [bad], optax.sgd(0.1))
    assert (jax.jit(lambda x: fl.predict(model, x, key=KEY))(bad) < 0).all()
    assert jnp.isnan(jax.jit(fl.in_training(lambda m, x: 1.0 * m(x).sum()))(model, bad)[0])


def test_host_randomness_is_found_beside_a_check_under_a_transform():
    def loss(m, x):
        return jax.vmap(m)(x).sum() * np.random.default_rng().random()

    with pytest.warns(UserWarning, match="other values each time"):
        fl.train(loss, fl.Embedding(3, 2), [np.array([0, 2])], optax.sgd(0.1))


def shifted(x, *rest, shift=0):
    return x + shift


class HandsOn(fl.Layer):
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, x, **keywords):
        return self.inner(x, **keywords)


@pytest.mark.parametrize(
    "container",
    [
        lambda f: fl.Chain(jnp.abs, f, HandsOn(jnp.abs)),
        lambda f: fl.SkipConnection(f, lambda y, x: y),
        lambda f: fl.Parallel(jnp.maximum, f, jnp.abs),
        lambda f: fl.Maxout(jnp.abs, f),
        lambda f: fl.Chain(fl.PairwiseFusion(jnp.add, jnp.abs, f), lambda ys: ys[1]),
        lambda f: fl.Chain(HandsOn(fl.Remat(f))),
        lambda f: fl.Stack(fl.Chain(f)),
        lambda f: fl.Ensemble(fl.Chain(f)),
    ],
)
def test_every_container_hands_a_keyword_to_the_layers_that_name_it(container):
    model = container(shifted)
    assert (model(jnp.zeros((1, 1)), shift=3) == 3).all()
    with pytest.raises(TypeError, match="shfit="):
        model(jnp.zeros((1, 1)), shfit=3)


def test_keywords_reach_cells_and_masks_reach_attention_in_a_wrapper():
    rnn = fl.Recurrence(lambda x, state, shift=0: (x + shift, 0))
    assert (fl.Bidirectional(rnn, rnn)(jnp.zeros((1, 3, 1)), shift=2) == 2).all()
    attention, x = fl.MultiHeadAttention(4, heads=2), randn(1, 3, 4)
    options = {"mask": np.array([[False, True, True]]), "causal": True}
    assert_close(fl.Chain(HandsOn(attention))(x, **options), attention(x, **options))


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


def test_activations_at_paths_follow_the_pass():
    model = fl.Chain(fl.Dropout(0.5), fl.Stack(*blocks()), fl.relu)
    found = fl.activations(model, X, at=["layers.1.layers", "layers.2"])
    assert list(found) == ["layers.1.layers", "layers.2"]
    assert_close((found["layers.1.layers"][0], found["layers.2"]), (model[1][0](X), model(X)))
    tap = fl.in_training(lambda m: fl.activations(m[1:], X, at=["layers.0"]))
    found, after = jax.jit(tap)(model, key=KEY)
    assert_close((found["layers.0"], after[1]), trained(model[1], X), 1e-4)


class Hypernetwork(fl.Layer):
    def __init__(self):
        target = fl.Chain(fl.freeze(fl.Dense(3, 3)), fl.BatchNorm(3), fl.Dropout(0.5), Aux())
        flat, self.rebuild = fl.destructure(target)
        self.maker = fl.Dense(1, len(flat))

    def __call__(self, x):
        return self.rebuild(self.maker(jnp.ones(1)))(x)


def test_a_layer_can_hold_a_rebuild_whose_model_joins_the_pass(tmp_path):
    def loss(m, x):
        return m(x).sum() + fl.recorded(m, "aux")[0]

    model = Hypernetwork()
    assert len(fl.params(model)) == 2
    after = fl.train(loss, model, [X], optax.adamw(0.1))
    old, new = (m.rebuild(jnp.zeros(6)) for m in (model, after))
    assert_equal(new[0], old[0])
    assert_close(new[1].running_mean, 0.1 * old[0](X).mean(0))
    fl.save(tmp_path / "model", after)
    assert_equal(fl.load(tmp_path / "model", like=Hypernetwork())(X), after(X))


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


def test_a_rebuilt_model_gets_its_holders_mode_and_keywords_and_is_compared(tmp_path):
    class Holder(fl.Layer):
        def __init__(self, target):
            self.flat, self.rebuild = fl.destructure(target)

        def __call__(self, x, **keywords):
            return self.rebuild(self.flat)(x, **keywords)

    target = fl.Chain(fl.Dense(3, 3), fl.Dropout(0.5), shifted)
    assert_close(trained(fl.testmode(fl.Chain(Holder(target))), X, shift=1)[0], target(X) + 1)
    fl.save(tmp_path / "model", Holder(fl.Dense(3, 3, fl.relu)))
    with pytest.raises(fl.CheckpointError, match="builds another model"):
        fl.load(tmp_path / "model", like=Holder(fl.Dense(3, 3, fl.tanh)))
