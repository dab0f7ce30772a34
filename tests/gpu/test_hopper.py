"""Our own fused attention: that it is used, and that it is right under every transform."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from fluxlike.kernels import attention, dropping
from fluxlike.kernels.attention import hopper, plain
from tests.derivatives import assert_near, derivatives, errors
from tests.helpers import randn

pytestmark = pytest.mark.usefixtures("an_h100")
PADDED = np.arange(256) < np.array([[256], [70], [0], [1]] * 4)


def is_used(f, *args):
    return "mosaic_gpu" in jax.jit(f).lower(*args).as_text()


@pytest.mark.parametrize(
    ("queries", "keys", "kv_heads", "widths", "masked", "causal", "rate", "convert"),
    [
        (256, 256, 4, (64, 64), False, True, 0, fl.bf16),
        (256, 256, 4, (64, 64), True, False, 0.1, fl.bf16),
        (197, 197, 2, (32, 32), False, False, 0.5, fl.f16),
        (70, 300, 1, (128, 128), True, True, 0.1, fl.bf16),
        (300, 70, 4, (80, 48), False, True, 0.1, fl.bf16),
    ],
)
def test_it_agrees_with_the_plain_form(
    queries, keys, kv_heads, widths, masked, causal, rate, convert, move
):
    shapes = (3, queries, 4, widths[0]), *((3, keys, kv_heads, width) for width in widths)
    args = move(convert([randn(*shape, seed=i) for i, shape in enumerate(shapes)]))
    # With gaps, with its first tile hidden, and with no key.
    mask = np.stack([randn(keys) > 0, np.arange(keys) > 65, np.zeros(keys, bool)])[:, None, None]

    def call(form, *qkv):
        words = dropping.words(jax.random.key(0), (3, 4, queries, 1), (3, 4, 1, keys))
        extras = plain.Extras(mask if masked else None, None, *(words if rate else ()))
        return form(*qkv, extras, causal, rate)

    own, formula = (functools.partial(call, form) for form in (hopper.attend, plain.attend))
    assert_near(derivatives(own, *args), derivatives(formula, *fl.f32(args)))


@pytest.mark.parametrize(
    ("precision", "width", "rate", "most"), [(None, 64, 0.1, 3e-6), ("tensorfloat32", 96, 0, 2e-4)]
)
def test_float32_keeps_the_digits_that_are_asked_for(precision, width, rate, most, move):
    args = [randn(4, 520, 4, width, seed=i) + i // 2 for i in range(4)]
    mask = (np.arange(520) < np.array([[520], [300], [70], [0]]))[:, None, None]

    def both(q, k, v, dy):
        key = jax.random.key(0) if rate else None
        attend = functools.partial(attention.attend, mask=mask, causal=True, rate=rate, key=key)
        y, pullback = jax.vjp(attend, q, k, v)
        return y, pullback(dy)

    with jax.default_matmul_precision(precision):
        assert is_used(both, *move(args))
        found = jax.jit(both)(*move(args))
    assert max(errors(found, jax.jit(both)(*fl.cpu(args)))) < most


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_inf_and_nan_go_where_they_do_in_the_plain_form(dtype, move):
    def both(form, q, k, v, dy):
        y, pullback = jax.vjp(lambda *xs: form(*xs, plain.Extras(), False, 0), q, k, v)
        return y, *pullback(dy)

    forms = [jax.jit(functools.partial(both, form)) for form in (hopper.attend, plain.attend)]
    for which, bad in itertools.product(range(4), (np.inf, -np.inf, np.nan)):
        args = [randn(2, 128, 2, 64, seed=i).astype(dtype) for i in range(4)]
        args[which][1, 70, 0, 5] = bad
        (y, *grads), (wanted, *theirs) = (fl.read(fl.f32(f(*move(args)))) for f in forms)
        np.testing.assert_allclose(y, wanted, 0.05, 0.05, err_msg=f"{bad} in array {which}")
        for a, b in zip(grads, theirs, strict=True):
            assert (np.isfinite(a) == np.isfinite(b)).all(), f"{bad} in array {which}"


def test_the_choices_of_dropout_are_those_of_the_cpu(move):
    x = fl.bf16(randn(16, 256, 4, 64))

    def attend(x):
        return attention.attend(x, x / 8, x, None, False, rate=0.3, key=jax.random.key(1))

    assert is_used(attend, move(x))
    assert_near([attend(move(x))], fl.read([attend(fl.f32(fl.cpu(x)))]))


def _layer():
    return fl.MultiHeadAttention(256, heads=4, dropout=0.1)


def _gradient(model, x):
    def loss(model):
        return jnp.sin(model(x, mask=PADDED).astype(np.float32)).sum()

    (_, _), (grads,) = fl.withgradient(
        lambda m: fl.in_training(loss)(m, key=jax.random.key(0)), model
    )
    return jax.tree.leaves(grads)


def _on_the_cpu(*args):
    return jax.jit(_gradient)(*fl.f32(fl.cpu(args)))


@pytest.mark.parametrize(
    "build",
    [
        _layer,
        lambda: fl.Remat(_layer()),
        lambda: fl.Stack(_layer(), _layer()),
        lambda: fl.Ensemble(_layer(), _layer()),
    ],
)
def test_a_layer_uses_it_in_any_container(build, move):
    x = np.where(PADDED[..., None], randn(16, 256, 256), np.nan)
    model, x = move(fl.bf16((build(), x)))
    assert is_used(_gradient, model, x)
    assert_near(jax.jit(_gradient)(model, x), _on_the_cpu(model, x))


def test_plain_calls_and_64_bit_mode_work(move):
    model, x = move(fl.bf16((_layer(), randn(16, 256, 256))))
    expected = _on_the_cpu(model, x)
    assert_near(_gradient(model, x), expected)
    with jax.enable_x64(True):
        assert_near(jax.jit(_gradient)(model, x), expected)


def test_a_trainer_names_the_layer_where_nan_starts(move):
    x = randn(16, 256, 256)
    model = move(fl.Chain(_layer(), jnp.log))
    trainer = fl.Trainer(
        lambda m, x: m(x).mean(), model, optax.sgd(0.1), compute_dtype=jnp.bfloat16
    )
    with pytest.raises(fl.TrainingError, match="log"):
        trainer.step(x), trainer.sync()
