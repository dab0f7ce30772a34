"""Padding changes nothing, whatever it holds, and a mask is never dropped."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.helpers import KEY, assert_close, assert_equal, host, randn, trained
from tests.samples.catalogue import LAYERS, NAMES, build

pytestmark = pytest.mark.usefixtures("without_tf32")
LENGTHS = (7, 4)
MASK = np.arange(7) < np.array(LENGTHS)[:, None]
JUNK = np.array([np.nan, np.inf, -1e30], np.float32)
MORE = [
    "Chain(Dense(3, 4, gelu), LayerNorm(4), MultiHeadAttention(4, heads=2), RMSNorm(4))",
    "Chain(SkipConnection(Dense(3, 3), jnp.multiply), gelu, Parallel(jnp.add, identity, PReLU()))",
    "Chain(Conv((3,), 3, 2, relu, pad='same'), MaxPool((3,), stride=1, pad=1), GlobalMaxPool())",
    "Chain(Dense(3, 2), AdaptiveMaxPool((3,)))",
    "Upsample(scale=2)",
]


def padded_input(x):
    """Two rows of 7 positions in the layer's kind of input, the second with junk from 4 on."""
    if x.dtype.kind == "i":
        return np.where(MASK, np.arange(14).reshape(2, 7) % 5, -7)
    x = randn(2, 7, *(x.shape[2:] if x.ndim > 2 else x.shape[1:]))
    x[1, 4:] = JUNK.reshape(3, *[1] * (x.ndim - 2))
    return x


def first(output):
    return jax.tree.leaves(output)[0]


def score(y):
    return jnp.sin(y + 0.3).sum()


# Linear upsampling refuses padding, and an Ensemble puts its members where the positions were.
KEEP_POSITIONS = [code for code in LAYERS if not code.startswith(("Upsample", "Ensemble"))]


@pytest.mark.parametrize("code", [*KEEP_POSITIONS, *MORE])
def test_a_masked_batch_equals_its_rows_in_value_and_gradient(code, move):
    layer, x = build(code) if code in LAYERS else (eval(code, NAMES), np.ones((1, 1, 3)))
    model, x = fl.testmode(fl.Chain(layer)), padded_input(x)
    rows = [x[i : i + 1, :length] for i, length in enumerate(LENGTHS)]
    sizes = [first(jax.eval_shape(model, row)).shape[1] for row in rows]

    def masked(model, x):
        y = first(model(x, mask=MASK))
        ys = [y[i : i + 1, :size] for i, size in enumerate(sizes)]
        return sum(map(score, ys)), ys

    def alone(model, x):
        ys = [first(model(x[i : i + 1, :length])) for i, length in enumerate(LENGTHS)]
        return sum(map(score, ys)), ys

    both = jax.jit(lambda m, x: [fl.withgradient(f, m, x) for f in (masked, alone)])
    assert_close(*both(*move((model, x))), 1e-4)


@pytest.mark.parametrize("code", ["BatchNorm(3, tanh)", "Remat(Chain(Dense(3, 3), BatchNorm(3)))"])
def test_batchnorm_trains_as_on_the_real_positions_together(code, move):
    layer, x = move((eval(code, NAMES), padded_input(randn(1, 3))))

    @jax.jit
    def both(layer, x):
        losses = (lambda m: score(m(x, mask=MASK)[MASK]), lambda m: score(m(x[MASK])))
        return [fl.withgradient(fl.in_training(loss), layer) for loss in losses]

    assert_close(*both(layer, x), 1e-4)


@pytest.mark.parametrize("shape", [(4,), (4, 1), (4, 5)])
def test_batchnorm_leaves_out_masked_rows(shape, move):
    mask = np.broadcast_to(np.array([1, 1, 0, 0], bool).reshape(4, *[1] * (len(shape) - 1)), shape)
    y, after = trained(move(fl.BatchNorm(1)), [[1.0], [3.0], [100.0], [100.0]], mask=mask)
    assert_close((y, after.running_mean), (np.array([[-1], [1], [0], [0]]), np.array([0.2])), 1e-4)


@pytest.mark.parametrize("code", [code for code in LAYERS if "Upsample" not in code])
def test_a_mask_for_another_batch_is_an_error_in_a_layer_that_takes_one(code):
    layer, x = build(code)
    if not isinstance(layer, fl.Recurrence | fl.Bidirectional | fl.MultiHeadAttention) and not any(
        word in code for word in ("Conv", "Cor", "Pool", "Embed", "BatchNorm", "nceNorm", "pNorm")
    ):
        assert_close(fl.Chain(layer)(x, mask=np.ones(9, bool)), layer(x))  # it mixes no positions
        return
    for shape in ((9,), (9, x.shape[1])):
        with pytest.raises(fl.ShapeError, match="mask"):
            fl.Chain(layer)(x, mask=np.ones(shape, bool))


@pytest.mark.parametrize(
    ("code", "shape", "words"),
    [
        ("Chain(Conv((3,), 3, 3), MaxPool((2,)))", (2, 7, 3), "split the model there"),
        ("Upsample('linear', scale=2)", (2, 7, 3), "stretches a row's padding"),
        ("Recurrence(RNNCell(3, 2, BatchNorm(2, track_stats=False)))", (2, 7, 3), "padded steps"),
    ],
)
def test_a_mask_that_cannot_be_obeyed_is_an_error(code, shape, words, move):
    with pytest.raises(ValueError, match=words):
        move(eval(code, NAMES))(randn(*shape), mask=MASK)


def test_a_norm_warns_of_a_mask_of_its_inputs_own_shape(move):
    with pytest.warns(UserWarning, match="its input's own shape"):
        move(fl.BatchNorm(7))(randn(2, 7), mask=MASK)


def test_norms_take_masks_that_reach_into_their_own_axes(move):
    x = padded_input(randn(1, 4))
    for norm in (fl.LayerNorm, fl.RMSNorm):
        assert_close(move(norm((7, 4)))(x, mask=MASK)[1, :4], norm((4, 4))(x[1, :4]))
    group, values = move(fl.GroupNorm(4, 2)), np.broadcast_to(MASK[..., None], x.shape)
    assert_close(group(x, mask=values), group(x, mask=MASK))


def test_an_adaptive_pool_fits_its_windows_to_each_image(move):
    x, mask = randn(2, 7, 6, 2), np.zeros((2, 7, 6), bool)
    mask[0], mask[1, 2:, :5] = True, True
    for pool in (fl.AdaptiveMaxPool((2, 3)), fl.AdaptiveMeanPool((2, 3))):
        alone = np.concatenate(host([pool(x[:1]), pool(x[1:, 2:, :5])]))
        assert_close(pool(move(np.where(mask[..., None], x, np.nan)), mask=mask), alone)


def test_a_masked_maximum_gives_a_ties_gradient_to_its_first_element(move):
    x, mask = move(np.ones((1, 4, 1), np.float32)), [[False, True, True, True]]
    grad = jax.grad(lambda x: fl.GlobalMaxPool()(x, mask=mask).sum())(x)
    assert_close(grad.ravel(), [0, 1, 0, 0])


def test_a_masked_key_is_still_a_query(move):
    layer, x = move((fl.MultiHeadAttention(4, heads=2), randn(2, 7, 4)))
    assert_close(fl.Chain(fl.identity, layer)(x, mask=MASK)[1], layer(x[1], x[1, :4]))


def test_padding_does_not_stay_in_a_cache(move):
    layer, x = move(fl.MultiHeadAttention(4, heads=2)), padded_input(randn(1, 4))[:, ::-1]
    y, _ = jax.jit(lambda m: m.decode(x, m.cache(2, 7), mask=MASK[:, ::-1]))(layer)
    assert_close(y[1, 3:], layer(x[1, 3:], causal=True))


class Layered(fl.Layer):
    """A user's cell whose state is `(2, N, H)`, as PyTorch's are."""

    def __init__(self, size):
        self.cell = fl.LSTMCell(3, size)

    def __call__(self, x, state=None):
        y, state = self.cell(x, None if state is None else tuple(state))
        return y, jnp.stack(state)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("given", [False, True])
def test_a_mask_finds_the_batch_axis_of_a_users_state(size, given, move):
    layer, x = move(fl.Recurrence(Layered(size), return_state=True)), padded_input(randn(1, 3))
    start = randn(2, 2, size) if given else None
    _, state = layer(x, start, mask=MASK)
    assert_close(state[:, 1:], layer(x[1:, :4], start[:, 1:] if given else None)[1])


def test_a_cell_that_takes_a_mask_gets_each_steps(move):
    class Normed(fl.Layer):
        def __init__(self):
            self.norm = fl.BatchNorm(1, momentum=1)

        def __call__(self, x, state=None, *, mask=None):
            return self.norm(x, mask=mask), x

    x, mask = np.array([1, 3, 9], np.float32).reshape(3, 1, 1), [[True], [True], [False]]
    assert_close(
        trained(move(fl.Recurrence(Normed())), x, mask=mask)[1].cell.norm.running_mean, [2]
    )


@pytest.mark.parametrize(
    "agg",
    [
        partial(jnp.sum, axis=1),
        partial(jnp.mean, axis=0),
        partial(jnp.max, axis=1, keepdims=True),
        partial(jnp.std, axis=-1),
        lambda x, axis=1, where=None: jnp.sum(x, axis, where=where),
        np.max,
    ],
)
def test_an_aggregation_keeps_its_own_axis_under_a_mask(agg, move):
    x, zeros = move((np.array([[1.0, 2, 3], [4, 5, 6]]), np.zeros((2, 3))))
    expected = agg(np.array([[1.0, 4, 9], [16, 25, 36]]))
    assert_close(fl.mse(x, zeros, agg=agg, mask=np.ones((2, 3), bool)), expected)
    assert not host(fl.mse(x, zeros, agg=agg, mask=np.zeros(2, bool)))[0].any()


def test_lengths_given_as_a_mask_are_a_warning_wherever_the_loss_runs(move):
    def loss(model, x, lengths):
        return fl.mse(model(x), x, mask=lengths)

    model, batch = move(fl.Dense(1, 1)), (randn(2, 3, 1), np.array([3, 2]))
    for attempt in (
        lambda: loss(model, *batch),
        lambda: loss(model, *move(batch)),
        lambda: fl.evaluate(loss, model, batch),
        lambda: fl.predict(lambda x, mask: fl.GlobalMeanPool()(x, mask=mask), batch),
        lambda: fl.train(loss, model, [batch] * 3, optax.sgd(0.1), accumulate=2, key=KEY),
    ):
        with pytest.raises(ValueError, match="For lengths"):
            attempt()
    with pytest.raises(TypeError, match="For lengths"):
        jax.jit(loss)(model, *batch)
    trainer = fl.Trainer(loss, model, optax.sgd(0.1))
    assert list(trainer.fit([(batch[0], np.array([1, 0]))])) == ["loss"]
    assert_equal(loss(model, batch[0], [1, 0]), loss(model, batch[0], [True, False]))
