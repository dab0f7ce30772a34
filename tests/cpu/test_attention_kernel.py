"""The forms of attention, with stand-ins for cuDNN's, and the choices of dropout."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fluxlike.kernels import attention, dropping
from fluxlike.kernels.attention import blocks, cudnn, plain
from fluxlike.kernels.reverse_only import completed
from tests.checks.kernels import assert_agree
from tests.helpers import assert_close, randn


def formula(inputs, constants):
    return jnp.sin(inputs[0] * inputs[1]) * constants[0]


def reverse_only(marker=1.0):
    """`formula` behind a `custom_vjp`, whose gradient is scaled by `marker`."""
    kernel = jax.custom_vjp(formula)
    kernel.defvjp(
        lambda *args: (formula(*args), args),
        lambda args, ct: (
            jax.vjp(lambda xs: formula(xs, args[1]), args[0])[1](ct * marker)[0],
            None,
        ),
    )
    return kernel


MASK = [np.array([True, False, True])]


def test_a_reverse_only_kernel_gains_every_derivative():
    forms = completed(reverse_only(), formula), formula
    args = randn(3), randn(3, seed=1)
    tuned, reference = (lambda a, b, f=f: f([a, b], MASK) for f in forms)
    assert_agree(tuned, reference, args)
    for transform in (jax.jacfwd, jax.jacrev, jax.hessian, lambda f: jax.jacrev(jax.jacrev(f))):
        assert_close(jax.jit(transform(tuned))(*args), jax.jit(transform(reference))(*args))


def test_ordinary_gradients_come_from_the_kernel_itself():
    x = randn(3)
    marked, reference = (
        jax.grad(lambda a, f=f: f([a, x], MASK).sum())(x)
        for f in (completed(reverse_only(2.0), formula), formula)
    )
    assert_close(marked, 2 * reference)


WITH_GAPS = np.array([[True, False, True], [False, False, False]])[:, None, None]


@pytest.mark.parametrize(
    ("queries", "keys", "mask", "causal"),
    [
        (3, 3, None, True),
        (3, 5, None, False),
        (3, 4, None, True),
        (4, 3, WITH_GAPS, False),
        (3, 3, WITH_GAPS, True),
    ],
)
def test_fitting_to_cudnn_changes_nothing(queries, keys, mask, causal):
    args = randn(2, queries, 2, 4), randn(2, keys, 1, 4), randn(2, keys, 1, 4, seed=1)
    fused = functools.partial(cudnn.attend, mask=mask, causal=causal, implementation="xla")
    reference = functools.partial(plain.attend, extras=plain.Extras(mask), causal=causal)
    with jax.numpy_rank_promotion("allow"):
        assert_agree(fused, reference, args)


@pytest.mark.parametrize(("queries", "keys", "causal"), [(9, 7, True), (7, 9, False)])
def test_blocks_agree_with_the_whole(queries, keys, causal, monkeypatch):
    monkeypatch.setattr(blocks, "_FEWEST_QUERIES", 2)
    monkeypatch.setattr(blocks, "_SECTIONS", 2)
    words = dropping.words(jax.random.key(0), (2, 2, queries, 1), (2, 2, 1, keys))
    mask = randn(2, 1, 1, keys) > -1

    def call(form, **options):
        return lambda q, k, v, bias: form(
            q, k, v, plain.Extras(mask, bias, *words), causal, 0.25, **options
        )

    shapes = (2, queries, 2, 4), (2, keys, 1, 4), (2, keys, 1, 3), (1, 2, queries, keys)
    args = [randn(*shape, seed=i) for i, shape in enumerate(shapes)]
    assert_agree(call(blocks.attend, most_scores=1), call(plain.attend), args)


def test_long_attention_never_holds_all_its_scores():
    x = jax.ShapeDtypeStruct((2, 8192, 12, 64), np.float32)
    gradient = jax.grad(lambda x: attention.attend(x, x, x, None, False).sum())
    scratch = jax.jit(gradient).lower(x).compile().memory_analysis().temp_size_in_bytes
    assert scratch < 3 << 30


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropouts_choices_look_independent(rate):
    size = 1024
    first, second = (
        (np.asarray(dropping.kept(jax.random.key(seed), rate, (size, size))) - (1 - rate))
        / np.sqrt(rate * (1 - rate))
        for seed in (0, 1)
    )
    # Each of these is standard normal if the choices are independent.
    square = first[::2, ::2] * first[1::2, ::2] * first[::2, 1::2] * first[1::2, 1::2]
    pairs = first * second, first * np.roll(first, 1, 0), first * np.roll(first, 1, 1)
    assert max(abs(x.sum()) / np.sqrt(x.size) for x in (first, square, *pairs)) < 4
    for x in (first, first.T):
        between_rows = (x @ x.T / np.sqrt(size))[np.triu_indices(size, 1)]
        for scores in (x.sum(1) / np.sqrt(size), between_rows):
            assert abs(scores.std() - 1) < 4 / np.sqrt(2 * scores.size) + 0.002
            assert abs(scores).max() < 6.5
