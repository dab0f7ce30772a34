"""In half precision, long sums are made in float32: gradients, statistics and users' own code."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.derivatives import errors
from tests.helpers import KEY, assert_close, host, randn
from tests.samples.catalogue import LAYERS, NAMES, build

pytestmark = pytest.mark.usefixtures("without_tf32")
TOKENS = (np.minimum(np.random.default_rng(0).zipf(1.2, (64, 257)), 200) - 1).astype(np.int32)
# For each rank of input, leading axes that make 16,000 rows or tokens, or 32,000 pixels.
REAL_SIZES = {2: (16_000,), 3: (64, 256), 4: (32, 32, 32), 5: (4, 20, 20, 20)}
HALVES = [jnp.bfloat16, jnp.float16]
RATE = 2.0**16  # one step this long shows the gradient, with no rounding from the weights


def trainers_gradient(loss, model, batch, dtype):
    trainer = fl.Trainer(loss, model, optax.sgd(RATE), compute_dtype=dtype, key=KEY)
    while trainer.steps == trainer.skipped:  # float16 skips steps until it has a loss scale
        trainer.step(*batch)
    pairs = zip(host(fl.params(model)), host(fl.params(trainer.model)), strict=True)
    return [(before - after) / RATE for before, after in pairs]


def at_a_real_size(x):
    if x.dtype.kind == "i":
        return TOKENS[:, 1:] % 5
    return randn(*REAL_SIZES[x.ndim], x.shape[-1]) + 0.5


def regression(model, x):
    """A loss whose gradient does not cancel: a norm's output alone has a fixed mean and size."""
    outputs = jax.tree.leaves(model(x))
    return sum(fl.mse(y, 2 + randn(y.shape[-1]) * np.ones(y.shape, np.float32)) for y in outputs)


def has_parameters(code):
    return not any(word in code for word in ("Pool", "Upsample", "Shuffle")) and not (
        code.startswith(("Dropout", "AlphaDropout"))
    )


# A norm cancels the bias before it, whose gradient is then zero and has no relative error.
TRAINED = [code for code in LAYERS if has_parameters(code) and "Remat(Chain" not in code]
USERS = [code for code in TRAINED if "Noisy" in code or "DropCell" in code]


@pytest.mark.parametrize("code", [code for code in TRAINED if code not in USERS])
def test_a_layers_gradient_in_half_precision_is_float32s_under_plain_jax(code, move):
    layer, x = build(code)
    layer = fl.f32(fl.bf16(layer))  # every type holds these weights, so it is the same function

    @jax.jit
    def gradients(layer, x):
        def loss(layer, cast):
            return 2.0**10 * fl.in_training(regression)(cast(layer), cast(x), key=KEY)[0]

        return [fl.params(jax.grad(loss)(layer, cast)) for cast in (fl.f32, fl.bf16, fl.f16)]

    full, *halves = gradients(*move((layer, at_a_real_size(x))))
    if code.startswith("Parallel(jnp.multiply"):
        # Its biases' gradients cancel to a twentieth of the weights', and no sum is at fault: a
        # product is rounded before its bias is added. So they are judged as one vector.
        full, *halves = (np.concatenate(host(g), axis=None) for g in (full, *halves))
    assert [max(errors(half, full)) for half in halves] == pytest.approx([0, 0], abs=0.01)


@pytest.mark.parametrize("code", [code for code in LAYERS if not has_parameters(code)])
def test_a_layer_with_no_parameters_passes_a_good_gradient_back(code, move):
    layer, x = build(code)
    model = fl.Chain(fl.Dense(x.shape[-1], x.shape[-1], init=fl.identity_init), layer)

    @jax.jit
    def gradients(model, x):
        def loss(model, cast):
            return fl.in_training(regression)(cast(model), x, key=KEY)[0]

        return [fl.params(jax.grad(loss)(model, cast)) for cast in (fl.f32, fl.bf16)]

    full, half = gradients(*move((model, at_a_real_size(x))))
    assert max(errors(half, full)) < 0.01


class Handmade(fl.Layer):
    """A user's look-up, broadcast, loop and sum by segments, none of which knows of precision."""

    def __init__(self):
        self.table, self.shift = randn(200, 8), randn(1, 1, 8, seed=1)
        self.decay = np.full((1, 8), 0.5, np.float32)

    def __call__(self, tokens):
        x = self.table[tokens] + self.shift
        _, ys = jax.lax.scan(lambda h, x: (self.decay * h + x,) * 2, x[:, 0], x.swapaxes(0, 1))
        rows = jax.checkpoint(jnp.tanh)(ys / 4).reshape(-1, 8)
        return jax.ops.segment_sum(rows, jnp.arange(len(rows)) % 2, 2) / len(rows)


@pytest.mark.parametrize("code", [*USERS, "Handmade()"])
def test_a_trainer_makes_a_users_sums_in_float32_too(code, move):
    layer, x = (Handmade(), TOKENS) if code not in LAYERS else build(code)
    layer, x = move((layer, x if x is TOKENS else at_a_real_size(x)))

    def loss(model, x):  # too small to overflow float16, whose next step would draw other noise
        return regression(model, x) / 64

    full, *halves = (trainers_gradient(loss, layer, (x,), dtype) for dtype in (None, *HALVES))
    assert [max(errors(half, full)) for half in halves] == pytest.approx([0, 0], abs=0.01)


def test_gradient_makes_a_users_backward_sums_in_float32(move):
    def loss(table, shift):
        return jnp.tanh(table[TOKENS] + shift).astype(jnp.float32).mean()

    arrays = move((randn(200, 8), randn(1, 1, 8)))
    assert max(errors(fl.gradient(loss, *fl.bf16(arrays)), fl.gradient(loss, *arrays))) < 0.01


def test_a_language_models_gradients_in_bfloat16(move):
    model = move(fl.models.gpt2(vocab=200, context=256, dim=16, depth=1, heads=2))

    def loss(model, tokens):
        return fl.logitcrossentropy(model(tokens[:, :-1]), tokens[:, 1:])

    # A bias on the keys moves all of a query's scores alike, so its gradient is zero.
    model = fl.freeze(model, "**.k_proj.bias")
    full, half = (trainers_gradient(loss, model, (TOKENS,), t) for t in (None, jnp.bfloat16))
    assert max(errors(half, full)) < 0.01


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("code", "x"),
    [
        ("Embedding(1, 1)", np.zeros(4096, np.int32)),
        ("Dense(1, 1, bias=False)", fl.OneHotArray._unchecked(np.zeros(4096, np.int32), 1)),
        ("freeze(Conv((1, 1), 1, 1), 'weight')", np.ones((32, 32, 32, 1), np.float32)),
    ],
    ids=["embedding", "one-hot", "bias"],
)
def test_the_mean_of_many_copies_has_a_gradient_of_one(code, x, dtype, move):
    model = move(eval(code, NAMES))
    (grad,) = trainers_gradient(lambda m, x: m(x).astype(jnp.float32).mean(), model, (x,), dtype)
    assert grad.item() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("f", [fl.softmax, fl.logsoftmax, fl.logsumexp])
def test_a_softmax_over_a_vocabulary_has_a_good_gradient(f, move):
    x = move(fl.bf16(randn(2, 16_000)))
    weights = 1 + randn(2, 16_000, seed=1) ** 2 if f is not fl.logsumexp else np.ones(2, np.float32)
    gradient = jax.jit(jax.grad(lambda x: (f(x).astype(jnp.float32) * weights).sum()))
    assert max(errors(gradient(x), gradient(fl.f32(x)))) < 0.01


@pytest.mark.parametrize(
    ("code", "axes"),
    [
        ("BatchNorm(3, track_stats=False)", (0, 1, 2)),
        ("InstanceNorm(3)", (1, 2)),
        ("GroupNorm(3, 1)", (1, 2, 3)),
        ("LayerNorm((64, 64, 3))", (1, 2, 3)),
    ],
)
def test_statistics_are_float64s_wherever_an_outlier_sits(code, axes, move):
    layer = functools.partial(jax.jit(lambda m, x: m(x)), move(eval(code, NAMES)))
    for where in (np.s_[0, 0, 0], np.s_[16, 32, 32], np.s_[-1, -1, -1], np.s_[0], np.s_[:, :2]):
        for offset in (0, 1000):
            x = randn(32, 64, 64, 3) + offset
            x[where] = 1e4
            wide = x.astype(np.float64)
            mean, variance = wide.mean(axes, keepdims=True), wide.var(axes, keepdims=True)
            assert_close(layer(move(x)), (wide - mean) / np.sqrt(variance + 1e-5), 2e-4)
