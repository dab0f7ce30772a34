"""Making a kernel that has only a first reverse derivative work under every transform.

`jax.jvp` and second derivatives fail on a `custom_vjp`, such as cuDNN's attention. Here it gives
values and ordinary gradients, and its plain form gives everything else. The link is a primitive
for the tangent, which evaluates as the plain form's and transposes to the kernel's gradient.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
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


def _no_tangent(array: jax.Array) -> Any:
    inexact = jax.numpy.issubdtype(array.dtype, np.inexact)
    return jax.numpy.zeros_like(array) if inexact else np.zeros(array.shape, jax.dtypes.float0)


def with_all_derivatives(
    kernel: Callable[..., jax.Array], plain: Callable[..., jax.Array]
) -> Callable[..., jax.Array]:
    """`kernel(inputs, constants)`, as differentiable in the list `inputs` as `plain` is."""
    pullback_structure: list[Any] = []

    def plain_jvp(inputs: list, constants: list, tangents: list) -> jax.Array:
        return jax.jvp(lambda xs: plain(xs, constants), (list(inputs),), (list(tangents),))[1]

    @jax.custom_jvp
    def with_residuals(inputs: list, constants: list) -> tuple:
        output, pullback = jax.vjp(lambda xs: kernel(xs, constants), inputs)
        residuals, structure = jax.tree.flatten(pullback)
        pullback_structure[:] = [structure]
        return output, residuals

    @with_residuals.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple:
        output, residuals = with_residuals(*primals)
        # Whatever uses the residuals is differentiated through its inputs instead.
        return (output, residuals), (
            plain_jvp(primals[0], primals[1], tangents[0]),
            [*map(_no_tangent, residuals)],
        )

    @jax.custom_jvp
    def gradient(inputs: list, constants: list, residuals: list, cotangent: jax.Array) -> list:
        return pullback_structure[0].unflatten(residuals)(cotangent)[0]

    @gradient.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple:
        inputs, constants, _, cotangent = primals

        def plain_gradient(inputs: list, cotangent: jax.Array) -> list:
            return jax.vjp(lambda xs: plain(xs, constants), inputs)[1](cotangent)[0]

        return jax.jvp(plain_gradient, (inputs, cotangent), (tangents[0], tangents[3]))

    function = jax.custom_jvp(kernel)

    @function.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple:
        inputs, constants = primals
        output, residuals = with_residuals(inputs, constants)
        layout: Any
        known, layout = jax.tree.flatten((inputs, constants, residuals))
        size = len(known)
        return output, _tangent.bind(
            *known,
            *tangents[0],
            forward=lambda *xs: plain_jvp(*(*layout.unflatten(xs[:size])[:2], xs[size:])),
            backward=lambda xs, cotangent: gradient(*layout.unflatten(xs), cotangent),
            count=len(inputs),
            result=jax.typeof(output),
        )

    return function
