"""Gradients of functions of models and other structures."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.core.arrays import is_half, is_inexact, is_key
from fluxlike.core.blueprint import rescoped
from fluxlike.core.errors import InputTypeError, ShapeError, public, warn
from fluxlike.core.layer import scope_of
from fluxlike.core.pass_state import Scope, open_passes, under_transform
from fluxlike.core.paths import flatten, substitute, without_new_ties
from fluxlike.core.tree import is_array, map_items, statics
from fluxlike.inputs.convert import as_array, from_foreign, is_foreign, with_data_as_arrays
from fluxlike.kernels.precision import with_wide_sums
from fluxlike.passes.crossing import Crossing
from fluxlike.passes.mode_warning import differentiating


def loss_and_extras(result: Any) -> tuple[jax.Array, tuple]:
    """Split what a loss function returned, and check that the loss is one real number."""
    loss, *extras = result if isinstance(result, tuple) and result else (result,)
    if not isinstance(loss, jax.Array | np.ndarray | np.number | int | float):
        raise InputTypeError(
            f"the function must return a loss, or (loss, extras); got {loss!r:.60}"
        )
    loss = loss if isinstance(loss, jax.Array) else jnp.asarray(loss)
    if loss.shape:
        raise ShapeError(
            f"the loss must be one number, got shape {loss.shape}; take its mean or sum"
        )
    if jnp.iscomplexobj(loss):
        raise InputTypeError(
            f"the loss must be real, got {loss.dtype}; take its real part or modulus"
        )
    return loss if is_inexact(loss) else loss.astype(jnp.float32), tuple(extras)


class _Argument:
    """One argument, as the arrays to differentiate and all the rest."""

    def __init__(self, value: Any) -> None:
        data = with_data_as_arrays(value, foreign=False, floats=True)
        # Outside layers each use of an array has its own gradient, as it would under `jit`.
        self.arrays, self.form = flatten(data, tie=False)
        for path, item in statics(self.form.outside.skeleton):
            if is_foreign(item) and is_inexact(from_foreign(item)):
                warn(
                    f"{path or 'an argument'} is a {type(item).__name__}, which reaches the "
                    "function as it is, with no gradient. For one, make it an array: fl.cpu(x)"
                )
        self.indices = self.form.trainable(self.arrays)
        self.inputs = [as_array(self.arrays[index], "an argument") for index in self.indices]
        has_layers = len(self.form.places) > len(self.form.uses)
        self.constant = None if self.indices or has_layers else (value,)

    def value(self, inputs: list[jax.Array]) -> Any:
        if self.constant:
            return self.constant[0]
        return self.form.build(substitute(self.arrays, self.indices, inputs))

    def gradient(self, cotangents: list[jax.Array]) -> Any:
        if self.constant:
            return None
        descents = [x.conj() if x.dtype.kind == "c" else x for x in cotangents]
        found = dict(zip(self.indices, descents, strict=True))
        arrays = (
            found[index] if index in found else None if use.owner is None else _zero(array)
            for index, (array, use) in enumerate(
                zip(self.arrays, self.form.first_uses, strict=True)
            )
        )
        grads = _without_constants(self.form.build(without_new_ties(arrays, self.form)))
        return rescoped(grads, _not_following) if open_passes() else grads


def _not_following(_: str, layer: Any) -> Scope | None:
    scope = scope_of(layer)
    return scope and dataclasses.replace(scope, follows=False)


def _without_constants(node: Any) -> Any:
    """A gradient with None for the numbers outside layers, which would pass for derivatives."""
    if isinstance(node, int | np.integer | np.bool_) or is_foreign(node):
        return None
    return node if callable(node) else map_items(lambda _, item: _without_constants(item), node)


@functools.partial(jax.jit, keep_unused=True)  # so that it is made where the array is
def _zero(array: Any) -> jax.Array:
    return array if is_key(array) else jnp.zeros_like(array)


_one = jax.jit(jnp.ones_like, keep_unused=True)


@public
def withgradient(f: Callable[..., Any], *args: Any) -> tuple[Any, tuple]:
    """`f(*args)` and its `gradient`, from one run of `f`.

    Args:
        f: Gives the loss, which is one real number, or `(loss, extras)`. Only the loss is
            differentiated.
        *args: The arguments of `f`: models, arrays, numbers, or any structures of those.

    Returns:
        `(result, grads)`. The result is all that `f` gave, extras too, and `grads` is the tuple
            that `gradient` gives.

    Examples:
        >>> value, (dx,) = fl.withgradient(lambda x: x**2, 3.0)
        >>> float(value), float(dx)
        (9.0, 6.0)
    """
    arguments = [_Argument(arg) for arg in args]
    crossing, outermost = Crossing(), not under_transform()
    forms = []

    def objective(inputs: list[list[jax.Array]]) -> tuple[jax.Array, Any]:
        values = [arg.value(part) for arg, part in zip(arguments, inputs, strict=True)]
        with differentiating(values, outermost=outermost), crossing.entered() as effects:
            result = f(*values)
            arrays, form = flatten(result, tie=False)  # extras may hold strings and functions
        forms.append(form)
        # Through `in_training`, a loss with extras comes as ((loss, extras), model).
        nested = isinstance(result, tuple) and result and isinstance(result[0], tuple)
        return loss_and_extras(result[0] if nested else result)[0], (arrays, effects)

    inputs = [argument.inputs for argument in arguments]
    loss, pullback, (arrays, effects) = jax.vjp(objective, inputs, has_aux=True)
    # Tracing costs time and hides values from a debugger, so only half precision pays for it.
    seen = jax.tree.leaves((inputs, pullback, [argument.arrays for argument in arguments]))
    half = any(is_array(x) and is_half(x) for x in seen)
    one = _one(loss)
    (cotangents,) = with_wide_sums(pullback, one) if half else pullback(one)
    crossing.commit(effects)
    grads = tuple(arg.gradient(part) for arg, part in zip(arguments, cotangents, strict=True))
    return forms[0].build(arrays), grads


@public
def gradient(f: Callable[..., Any], *args: Any) -> tuple:
    """The gradient of `f(*args)` with respect to each argument.

    A model stays in test mode; see `in_training`.

    Args:
        f: Gives the loss, which is one real number, or `(loss, extras)`. The extras are dropped;
            `withgradient` keeps them.
        *args: The arguments of `f`: models, arrays, numbers, or any structures of those.

    Returns:
        A tuple with one entry for each argument, in that argument's structure and shapes. So the
            gradient of a model is a model that holds derivatives. Integers give None, and buffers
            and frozen arrays give zeros. Complex gradients are conjugated, so that subtracting them
            descends.

    Examples:
        >>> (grads,) = fl.gradient(lambda m: m(jnp.ones(2)).sum(), fl.Dense(2, 1))
        >>> grads.weight.tolist(), grads.bias.tolist()
        ([[1.0], [1.0]], [1.0])
    """
    return withgradient(f, *args)[1]
