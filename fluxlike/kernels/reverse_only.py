"""Making a kernel that has only a first reverse derivative work under every transform.

`jax.jvp` and second derivatives fail on a `custom_vjp`, such as cuDNN's attention. Here it gives
values and ordinary gradients, and its plain form gives everything else. Two primitives link them.
One is the tangent, which evaluates as the plain form's and transposes to the kernel's gradient.
The other gives a kernel's result the plain form's derivative. A `custom_jvp` cannot do that, since
JAX before 0.12 drops the rules inside a loop when it differentiates the loop.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_tangent = Primitive("fluxlike_tangent")


def _evaluate(*operands: Any, forward: Callable[..., Any], **_: Any) -> jax.Array:
    return forward(*operands)


def _differentiate(primals: Any, tangents: Any, *, forward: Callable[..., Any], **_: Any) -> tuple:
    return jax.jvp(forward, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _transpose(
    cotangent: Any, *operands: Any, backward: Callable[..., Any], count: int, **_: Any
) -> list:
    known = operands[:-count]
    gradients = [*(None for _ in known), *backward(known, ad.instantiate_zeros(cotangent))]
    return [
        g if ad.is_undefined_primal(x) else None for g, x in zip(gradients, operands, strict=True)
    ]


def _batch(operands: Any, axes: Any, *, forward: Callable[..., Any], **_: Any) -> tuple:
    return jax.vmap(forward, tuple(axes))(*operands), 0


_tangent.def_impl(_evaluate)
_tangent.def_abstract_eval(lambda *operands, result, **_: result)
mlir.register_lowering(_tangent, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_jvps[_tangent] = _differentiate
ad.primitive_transposes[_tangent] = _transpose
batching.primitive_batchers[_tangent] = _batch


_result = Primitive("fluxlike_result")


@dataclasses.dataclass(frozen=True)
class _Plain:
    """A result's plain form. It follows from the kernel, so it is no part of a program's text."""

    f: Callable[..., Any] = dataclasses.field(repr=False)


def _as_result_of(f: Callable[..., Any], value: jax.Array, *args: Any) -> jax.Array:
    """`value`, with the derivatives of `f(*args)`."""
    layout: Any
    leaves, layout = jax.tree.flatten(args)
    return _result.bind(value, *leaves, plain=_Plain(lambda *xs: f(*layout.unflatten(xs))))


def _fixed(value: jax.Array) -> jax.Array:
    """`stop_gradient`, in a form that `jax.linear_transpose` can pass."""
    return _as_result_of(lambda: None, value)


def _differentiate_result(primals: Any, tangents: Any, *, plain: _Plain) -> tuple:
    value = _result.bind(*primals, plain=plain)
    if len(primals) == 1:
        return value, ad.Zero(jax.typeof(value).to_tangent_aval())
    return value, _differentiate(primals[1:], tangents[1:], forward=plain.f)[1]


def _batch_result(operands: Any, axes: Any, *, plain: _Plain) -> tuple:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    value = jax.vmap(lambda x: x, axes[0], axis_size=size)(operands[0])
    return _as_result_of(
        jax.vmap(plain.f, tuple(axes[1:]), axis_size=size), value, *operands[1:]
    ), 0


_result.def_impl(lambda value, *_, plain: value)
_result.def_abstract_eval(lambda value, *_, plain: value)
mlir.register_lowering(_result, lambda context, value, *_, plain: [value])
ad.primitive_jvps[_result] = _differentiate_result
ad.primitive_transposes[_result] = lambda cotangent, _, *rest, plain: [
    cotangent,
    *[None] * len(rest),
]
batching.primitive_batchers[_result] = _batch_result


def with_all_derivatives(
    kernel: Callable[..., jax.Array], plain: Callable[..., jax.Array]
) -> Callable[..., jax.Array]:
    """`kernel(inputs, constants)`, as differentiable in the list `inputs` as `plain` is."""

    def plain_jvp(inputs: list, constants: list, tangents: list) -> jax.Array:
        return jax.jvp(lambda xs: plain(xs, constants), (list(inputs),), (list(tangents),))[1]

    def plain_gradient(index: int, inputs: list, constants: list, cotangent: Any) -> jax.Array:
        return jax.vjp(lambda xs: plain(xs, constants), inputs)[1](cotangent)[0][index]

    def gradients(known: tuple, cotangent: jax.Array) -> list:
        inputs, constants, pullback = known
        (found,) = jax.lax.stop_gradient(pullback)(_fixed(cotangent))
        return [
            _as_result_of(functools.partial(plain_gradient, index), x, inputs, constants, cotangent)
            for index, x in enumerate(found)
        ]

    @jax.custom_jvp
    def function(inputs: list, constants: list) -> jax.Array:
        # Under `vmap`, JAX trusts a function and its rule to put the mapped axis in one place.
        return _as_result_of(plain, kernel(inputs, constants), inputs, constants)

    @function.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple:
        inputs, constants = jax.lax.stop_gradient(primals)
        output, pullback = jax.vjp(lambda xs: kernel(xs, constants), inputs)
        layout: Any
        known, layout = jax.tree.flatten((*primals, pullback))
        size = len(known)
        return _as_result_of(plain, output, *primals), _tangent.bind(
            *known,
            *tangents[0],
            forward=lambda *xs: plain_jvp(*(*layout.unflatten(xs[:size])[:2], xs[size:])),
            backward=lambda xs, cotangent: gradients(layout.unflatten(xs), cotangent),
            count=len(inputs),
            result=jax.typeof(output),
        )

    return function
