"""Gradients of functions of models and other structures."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.core.arrays import is_half, is_inexact, is_key, is_traced
from fluxlike.core.blueprint import rescoped
from fluxlike.core.display import note_derivatives
from fluxlike.core.errors import InputTypeError, ShapeError, TrainingError, public
from fluxlike.core.layer import scope_of
from fluxlike.core.pass_state import Scope, open_passes, under_transform
from fluxlike.core.paths import arrays_by_path, flatten, substitute, without_new_ties
from fluxlike.core.tree import is_array, is_onehot, map_items
from fluxlike.inputs.convert import as_array, is_foreign, with_data_as_arrays
from fluxlike.kernels.precision import with_wide_sums
from fluxlike.passes.crossing import Crossing
from fluxlike.passes.mode_warning import TRAINING_STEP, differentiating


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
        data = with_data_as_arrays(value, floats=True)
        # Outside layers each use of an array has its own gradient, as it would under `jit`.
        self.arrays, self.form = flatten(data, tie=False)
        self.indices = self.form.trainable(self.arrays)
        self.inputs = [as_array(self.arrays[index], "an argument") for index in self.indices]
        has_layers = len(self.form.places) > len(self.form.uses)
        self.constant = None if self.indices or has_layers else (value,)

    def value(self, inputs: list[jax.Array]) -> Any:
        if self.constant:
            return self.constant[0]
        return self.form.build(substitute(self.arrays, self.indices, inputs))

    def gradient(self, cotangents: list[jax.Array], leading: tuple[int, ...]) -> Any:
        """`leading` is the shape of the output, which a Jacobian has before each array's."""
        if self.constant:
            return None
        descents = [x.conj() if x.dtype.kind == "c" else x for x in cotangents]
        found = dict(zip(self.indices, descents, strict=True))
        arrays = (
            found[index] if index in found else None if use.owner is None else _zero(array, leading)
            for index, (array, use) in enumerate(
                zip(self.arrays, self.form.first_uses, strict=True)
            )
        )
        grads = _without_constants(self.form.build(without_new_ties(arrays, self.form)))
        grads = rescoped(grads, _not_following) if open_passes() else grads
        return note_derivatives(grads)


def _not_following(_: str, layer: Any) -> Scope | None:
    scope = scope_of(layer)
    return scope and dataclasses.replace(scope, follows=False)


def _without_constants(node: Any) -> Any:
    """A gradient with None for the numbers outside layers, which would pass for derivatives."""
    if isinstance(node, int | np.integer | np.bool_) or is_foreign(node) or is_onehot(node):
        return None
    return node if callable(node) else map_items(lambda _, item: _without_constants(item), node)


@functools.partial(jax.jit, static_argnums=1, keep_unused=True)  # made where the array is
def _zero(array: Any, leading: tuple[int, ...]) -> jax.Array:
    return jax.lax.broadcast(array if is_key(array) else jnp.zeros_like(array), leading)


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
    derivative = Derivative(f, args, _loss)
    return derivative.result, derivative.gradients()


def _loss(result: Any) -> jax.Array:
    # Through `in_training`, a loss with extras comes as ((loss, extras), model).
    nested = isinstance(result, tuple) and result and isinstance(result[0], tuple)
    return loss_and_extras(result[0] if nested else result)[0]


class Derivative:
    """One run of `f(*args)`, and the way back from the part of its result that `output_of` picks.

    Attributes:
        result: All that `f` gave.
        new_buffers: The paths in the result of buffers that a pass wrote.
    """

    def __init__(
        self, f: Callable[..., Any], args: tuple, output_of: Callable[[Any], jax.Array]
    ) -> None:
        self._arguments = arguments = [_Argument(arg) for arg in args]
        if arguments and all(argument.constant for argument in arguments):
            raise InputTypeError(
                f"no argument holds a model or floating-point numbers, so there is no gradient at "
                f"{args[0]!r:.60}. Write 5.0 for 5, x.astype(float) for integers, or x.dense() for "
                "a one-hot array"
            )
        crossing, outermost = Crossing(), not under_transform()
        forms, self.new_buffers = [], list[str]()

        def objective(inputs: list[list[jax.Array]]) -> tuple[jax.Array, Any]:
            values = [arg.value(part) for arg, part in zip(arguments, inputs, strict=True)]
            with (
                differentiating(values, outermost=outermost) as written,
                crossing.entered() as effects,
            ):
                result = f(*values)
                arrays, form = flatten(result, tie=False)  # extras may hold strings and functions
            forms.append(form)
            if ids := set(map(id, written)):
                self.new_buffers += (x.path for x in form.uses if id(arrays[x.value.index]) in ids)
            return output_of(result), (arrays, effects)

        inputs = [argument.inputs for argument in arguments]
        self.output, self._pullback, (arrays, effects) = jax.vjp(objective, inputs, has_aux=True)
        # Tracing costs time and hides values from a debugger, so only half precision pays for it.
        seen = jax.tree.leaves((inputs, self._pullback, [x.arrays for x in arguments]))
        self._has_half = any(is_array(x) and is_half(x) for x in seen)
        crossing.commit(effects)
        self.result = forms[0].build(arrays)

    def pull(self, cotangent: jax.Array) -> list[list[jax.Array]]:
        """For each argument, the cotangents of its inputs."""
        back = self._pullback
        return (with_wide_sums(back, cotangent) if self._has_half else back(cotangent))[0]

    def of_arguments(self, cotangents: list[list[jax.Array]]) -> tuple:
        """Those, each in its argument's structure."""
        pairs = zip(self._arguments, cotangents, strict=True)
        return tuple(argument.gradient(own, self.output.shape) for argument, own in pairs)

    def gradients(self) -> tuple:
        return self.of_arguments(self.pull(_one(self.output)))


def _changed_buffers(result: Any, model: Any) -> list[str]:
    """The buffers whose values differ in a `(loss, model)`. Only that shows a pass under `jit`."""
    if not (isinstance(result, tuple) and len(result) == 2 and type(result[1]) is type(model)):
        return []
    (arrays, form), after = flatten(model), arrays_by_path(result[1])
    changed = []
    for use in form.first_uses:
        old, new = arrays[use.value.index], after.get(use.path)
        if use.buffer and not (new is None or new is old or is_traced(old, new) or is_key(old)):
            old, new = jax.device_get((old, new))
            changed += [f"1.{use.path}"] * (old.tobytes() != new.tobytes())
    return changed


@public
def gradient(f: Callable[..., Any], *args: Any) -> tuple:
    """The gradient of `f(*args)` with respect to each argument.

    A model stays in test mode; see `in_training`.

    Args:
        f: Gives the loss, which is one real number, or `(loss, extras)`. The extras are dropped;
            `withgradient` keeps them.
        *args: The arguments of `f`: models, arrays, numbers, or any structures of those. Outside
            a layer, lists of floats and other libraries' tensors and tables reach `f` as arrays.

    Returns:
        A tuple with one entry for each argument, in that argument's structure and shapes. So the
            gradient of a model is a model that holds derivatives. Integers give None, and buffers
            and frozen arrays give zeros. Complex gradients are conjugated, so that subtracting them
            descends.

    Raises:
        TrainingError: `f` gave back a model whose buffers `in_training` had changed, as a
            `BatchNorm`'s are. `withgradient` keeps that model.

    Examples:
        >>> (grads,) = fl.gradient(lambda m: m(jnp.ones(2)).sum(), fl.Dense(2, 1))
        >>> grads.weight.tolist(), grads.bias.tolist()
        ([[1.0], [1.0]], [1.0])
    """
    derivative = Derivative(f, args, _loss)
    result, written = derivative.result, derivative.new_buffers
    if lost := written or [path for arg in args for path in _changed_buffers(result, arg)]:
        raise TrainingError(
            f"the training pass changed {lost[0].removeprefix('1.')}, and gradient would drop the "
            f"model that holds it. Use trainstep, or write `{TRAINING_STEP}`. To drop it on "
            "purpose, let the function return only the loss"
        )
    return derivative.gradients()
