import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.kernels.reverse_only import with_all_derivatives
from tests.derivatives import assert_agree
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
    forms = with_all_derivatives(reverse_only(), formula), formula
    args = randn(3), randn(3, seed=1)
    tuned, reference = (lambda a, b, f=f: f([a, b], MASK) for f in forms)
    assert_agree(tuned, reference, args)
    for transform in (jax.jacfwd, jax.jacrev, jax.hessian, lambda f: jax.jacrev(jax.jacrev(f))):
        assert_close(jax.jit(transform(tuned))(*args), jax.jit(transform(reference))(*args))


def test_ordinary_gradients_come_from_the_kernel_itself():
    x = randn(3)
    marked, reference = (
        jax.grad(lambda a, f=f: f([a, x], MASK).sum())(x)
        for f in (with_all_derivatives(reverse_only(2.0), formula), formula)
    )
    assert_close(marked, 2 * reference)


def test_a_kernel_in_a_loop_keeps_its_second_derivative():
    """JAX cannot look into a callback, as it cannot into cuDNN."""

    def opaque(f, x):
        return jax.pure_callback(f, jax.typeof(x), x, vmap_method="broadcast_all")

    sine = jax.custom_vjp(lambda x: opaque(np.sin, x))
    sine.defvjp(
        lambda x: (sine(x), opaque(np.cos, x)), lambda slope, dy: (opaque(np.copy, slope * dy),)
    )
    forms = (lambda xs, _: sine(xs[0])), (lambda xs, _: jnp.sin(xs[0]))

    def looped(f):
        return lambda x: jax.lax.scan(lambda x, _: (f([x], []), None), x, length=2)[0].sum()

    tuned, reference = looped(with_all_derivatives(*forms)), looped(forms[1])
    for transform in (jax.hessian, lambda f: jax.jacrev(jax.grad(f))):
        assert_close(jax.jit(transform(tuned))(randn(3)), transform(reference)(randn(3)))


def test_a_pullback_can_be_transposed():
    x, tuned = randn(3), with_all_derivatives(reverse_only(), formula)
    y, pullback = jax.vjp(lambda a: tuned([a, x], MASK), x)
    expected = jax.jvp(lambda a: formula([a, x], MASK), (x,), (x,))[1]
    assert_close(jax.linear_transpose(pullback, y)((x,))[0], expected)


def test_a_mapped_kernels_gradient_may_have_its_axes_in_any_order():
    """A product does not put the mapped axis first. With equal sizes, no shape shows that."""

    def product(inputs, _):
        return inputs[0] @ inputs[1]

    def gradient(f):
        mapped = jax.jit(jax.vmap(lambda w: f([randn(3, 3), w], [])))
        return jax.grad(lambda w: (mapped(w) * randn(3, 3, 3, seed=1)).sum())(randn(3, 3, 3))

    assert_close(gradient(with_all_derivatives(product, product)), gradient(product))
