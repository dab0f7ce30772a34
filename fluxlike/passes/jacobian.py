"""Derivatives of functions that give more than one number, and second derivatives."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fluxlike.core.errors import InputTypeError, ShapeError, public
from fluxlike.passes.gradient import Derivative, gradient


def _output(result: Any) -> jax.Array:
    if isinstance(result, tuple | list | dict | None) or jnp.iscomplexobj(result):
        raise InputTypeError(
            f"jacobian needs a function that gives one real array, got {result!r:.60}. Join the "
            "parts with jnp.stack or jnp.concatenate"
        )
    output = jnp.asarray(result)
    return output if jnp.issubdtype(output.dtype, jnp.floating) else output.astype(jnp.float32)


@public
def jacobian(f: Callable[..., Any], *args: Any) -> tuple:
    """The derivative of each output of `f(*args)` by each value of each argument.

    `f` runs once, so inside a loss it sees one draw of dropout and updates buffers once. The result
    can be differentiated in turn. It costs a backward pass for each output; for a batch of
    independent rows, map it over them with `vmap`.

    Args:
        f: Gives one real array.
        *args: Its arguments, as `gradient` takes them.

    Returns:
        A tuple with one Jacobian for each argument, of shape `(*output.shape, *argument.shape)`. A
            model gives its own structure, with the output's axes before each array's.

    Examples:
        >>> (slopes,) = fl.jacobian(lambda x: x**2, [1.0, 3.0])
        >>> slopes.tolist()
        [[2.0, 0.0], [0.0, 6.0]]
    """
    derivative = Derivative(f, args, _output)
    output = derivative.output
    rows = jax.vmap(derivative.pull)(
        jnp.eye(output.size, dtype=output.dtype).reshape(output.size, *output.shape)
    )
    return derivative.of_arguments(
        jax.tree.map(lambda x: x.reshape((*output.shape, *x.shape[1:])), rows)
    )


@public
def hessian(f: Callable[[Any], Any], x: Any) -> jax.Array:
    """The second derivatives of `f(x)`. Like `jacobian`, it works inside a loss.

    Args:
        f: Gives one real number.
        x: One real array or number. For a model, pass the vector that `destructure` gives.

    Returns:
        An array of shape `(*x.shape, *x.shape)`.

    Examples:
        >>> fl.hessian(lambda x: x[0] ** 2 * x[1], [1.0, 3.0]).tolist()
        [[6.0, 2.0], [2.0, 0.0]]
    """

    def slopes(x: Any) -> jax.Array:
        if not isinstance(x, jax.Array) or jnp.iscomplexobj(x):
            raise InputTypeError(
                f"hessian takes one real array, got a {getattr(x, 'dtype', type(x).__name__)}. For "
                "a model, write `flat, rebuild = destructure(model)`, and use rebuild(flat) in f"
            )
        return gradient(number, x)[0]

    def number(x: jax.Array) -> Any:
        if shape := jnp.shape(result := f(x)):
            raise ShapeError(
                f"hessian needs a function that gives one number, got shape {shape}. Pick one, as "
                "in `lambda x: f(x)[0]`"
            )
        return result

    return jacobian(slopes, x)[0]
