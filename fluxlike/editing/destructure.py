"""A model as one flat vector, and the way back."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.core.errors import InputTypeError, ShapeError, public, warn
from fluxlike.core.layer import Layer, assemble, scope_of
from fluxlike.core.pass_state import Scope
from fluxlike.core.paths import Form, flatten, substitute
from fluxlike.core.tree import Slot, is_layer, join
from fluxlike.core.walk import layers_in
from fluxlike.editing.freeze import testmode
from fluxlike.inputs.convert import as_array, with_data_as_arrays
from fluxlike.kernels.meshes import whole
from fluxlike.passes.run import join_pass

T = TypeVar("T")
_AT_ONCE = 16


class Untrained(Layer):
    """The arrays that a flat vector leaves out, by path. A layer that holds them trains none."""

    buffers = ("arrays",)
    arrays: dict[str, Any]


def untrained(form: Form, arrays: Sequence[Any]) -> Untrained:
    """`arrays` has None in the place of each that is in the vector."""
    uses = [(use.path, arrays[use.value.index]) for use in form.uses]
    kept = {path: x for path, x in uses if x is not None}
    return assemble(Untrained, {"arrays": kept}, scope=_place_in_pass(form))


def _place_in_pass(form: Form) -> Scope | None:
    """For a model that is in a pass, a scope in which its buffers take that pass's later writes."""
    layers = [use for use in form.places if is_layer(use.value)]
    scopes = [(use.path, scope) for use in layers if (scope := scope_of(use.value))]
    if not scopes:
        return None
    first = scopes[0][1]
    addresses = [
        (join("arrays", path, name), address)
        for path, scope in scopes
        for name, address in scope.addresses
        if scope.pass_ is first.pass_ and scope.follows
    ]
    return dataclasses.replace(first, addresses=tuple(addresses), follows=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Restructure(Generic[T]):
    """A function from a flat vector to a model. It is a pytree of the model's other arrays.

    A layer may hold it. In that layer's pass, the model that it builds is in the pass too.
    """

    _kept: Untrained
    _form: Form = dataclasses.field(metadata={"static": True})
    _pieces: tuple[tuple[int, tuple[int, ...], Any], ...] = dataclasses.field(
        metadata={"static": True}
    )

    def _target(self) -> Any:
        """The model that it builds, without arrays."""
        return self._form.slots()

    def __len__(self) -> int:
        return sum(math.prod(shape) for _, shape, _ in self._pieces)

    @public
    def __call__(self, flat: Any) -> T:
        flat = as_array(flat, "the flat vector")
        if flat.shape != (len(self),):
            raise ShapeError(f"expected a vector of {len(self)} parameters, got shape {flat.shape}")
        if jnp.iscomplexobj(flat) and not any(dtype.kind == "c" for _, _, dtype in self._pieces):
            raise InputTypeError(
                "the vector is complex and the model is real. Pass its real part, or make the "
                "model complex before destructure"
            )
        arrays = [self._kept.arrays.get(path) for path in self._form.paths]
        indices = [index for index, _, _ in self._pieces]
        model = self._form.build(substitute(arrays, indices, _split(whole(flat), self._pieces)))
        if (scope := scope_of(self._kept)) is None:
            return model
        scopes = filter(None, map(scope_of, layers_in(model).values()))
        if any(own.pass_ is scope.pass_ for own in scopes):
            return model  # it was taken apart in this pass
        model = testmode(model) if self._kept._blueprint.testmode else model
        prefix = join(scope.path, "arrays")
        addresses = {join(scope.path, path): address for path, address in scope.addresses}
        return join_pass(model, scope.pass_, addresses, prefix)

    def __repr__(self) -> str:
        return f"Restructure({len(self):,} parameters)"


def _split(flat: jax.Array, pieces: tuple) -> list[jax.Array]:
    """The arrays in a vector. A split into thousands would take XLA minutes to compile."""
    if len(pieces) <= _AT_ONCE:
        return _split_few(flat, tuple(piece[1:] for piece in pieces))
    half = len(pieces) // 2
    edge = sum(math.prod(shape) for _, shape, _ in pieces[:half])
    return _split(flat[:edge], pieces[:half]) + _split(flat[edge:], pieces[half:])


@functools.partial(jax.jit, static_argnums=1)  # an eager gradient could not make zeros on a mesh
def _split_few(flat: jax.Array, types: tuple) -> list[jax.Array]:
    parts = jnp.split(flat, list(accumulate(math.prod(shape) for shape, _ in types)))
    return [
        (part if dtype.kind == "c" else part.real).reshape(shape).astype(dtype)
        for part, (shape, dtype) in zip(parts[:-1], types, strict=True)
    ]


def _holding(dtypes: set[Any]) -> Any:
    """A type that holds values of all these. JAX's promotion lets a weakly typed array narrow."""
    if len(dtypes) == 1:
        return dtypes.pop()
    return np.result_type(np.float32, *(dtype for dtype in dtypes if dtype.itemsize >= 4))


def _check_in_line(model: Any, form: Form, trained: set[int]) -> None:
    """Check that the vector of a gradient of this model would line up with the model's own."""
    if isinstance(model, Layer):
        return
    arrays, with_data = flatten(with_data_as_arrays(model))
    if left_out := {with_data.paths[i] for i in with_data.trainable(arrays)} - {*form.paths}:
        raise InputTypeError(
            f"{min(left_out) or 'the model'} holds numbers but is not an array, so the vector "
            "would leave it out. Make it one, with fluxlike.cpu; or for a setting, use a tuple"
        )
    with contextlib.suppress(TypeError, ValueError):  # JAX refuses keys that it cannot sort
        slots = [x.index for x in jax.tree.leaves(form.slots()) if isinstance(x, Slot)]
        order = [index for index in dict.fromkeys(slots) if index in trained]
        if order != sorted(order):
            warn(
                "the vector follows the order of a dict's keys, which are not sorted. JAX sorts "
                "them, so a result of jax.grad, jit or tree.map would flatten in another order. "
                "Sort the keys, use an OrderedDict, or hold the arrays in a Layer"
            )


@public
def destructure(model: T) -> tuple[jax.Array, Restructure[T]]:
    """The trainable arrays of a model as one vector, and a function that rebuilds the model.

    Both directions are differentiable to any order.

    Args:
        model: A layer, or any structure of layers and arrays.

    Returns:
        `(flat, rebuild)`. The vector `flat` is `(P,)` for `P` trainable numbers, with tied arrays
            once. It follows the order of `state`, and has a type that holds every array exactly.
            `rebuild(vector)` gives the model with another vector's values, and with the buffers and
            frozen arrays that it has now.

    Examples:
        >>> flat, rebuild = fl.destructure(fl.Dense(2, 1, init=fl.ones))
        >>> flat.tolist()
        [1.0, 1.0, 0.0]
        >>> rebuild(2 * flat).weight.tolist()
        [[2.0], [2.0]]
    """
    arrays, form = flatten(model)
    trained = {i: as_array(arrays[i], form.paths[i] or "the array") for i in form.trainable(arrays)}
    _check_in_line(model, form, set(trained))
    dtype = _holding({x.dtype for x in trained.values()})
    flat = jnp.concatenate(
        [whole(x).ravel().astype(dtype) for x in trained.values()] or [jnp.zeros(0)]
    )
    pieces = tuple((index, x.shape, x.dtype) for index, x in trained.items())
    kept = untrained(form, substitute(arrays, trained, [None] * len(trained)))
    return flat, Restructure(kept, form, pieces)


@public
def restructure(model: T, flat: Any) -> T:
    """A copy of a model with its trainable arrays taken from a vector.

    Args:
        model: A layer, or any structure of layers and arrays.
        flat: The new values, `(P,)` for `P` trainable numbers, in the order of `destructure`.

    Returns:
        The new model. Its arrays keep their shapes and types.

    Examples:
        >>> fl.restructure(fl.Dense(2, 1), [1, 2, 3]).bias.tolist()
        [3.0]
    """
    return destructure(model)[1](flat)
