"""A model as one flat vector, and the way back."""

import dataclasses
import math
from itertools import accumulate
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp

from fluxlike.core.arrays import as_array
from fluxlike.core.errors import ShapeError, public
from fluxlike.core.paths import Form, flatten, substitute

T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Restructure(Generic[T]):
    """Builds a model from a flat vector. It is a pytree of the model's other arrays."""

    _kept: list[Any]
    _form: Form = dataclasses.field(metadata={"static": True})
    _pieces: tuple[tuple[int, tuple[int, ...], Any], ...] = dataclasses.field(
        metadata={"static": True}
    )

    def __len__(self) -> int:
        return sum(math.prod(shape) for _, shape, _ in self._pieces)

    @public
    def __call__(self, flat: Any) -> T:
        flat = as_array(flat, "the flat vector")
        if flat.shape != (len(self),):
            raise ShapeError(f"expected a vector of {len(self)} parameters, got shape {flat.shape}")
        pieces = jnp.split(flat, list(accumulate(math.prod(s) for _, s, _ in self._pieces)))
        arrays = [
            (piece if dtype.kind == "c" else piece.real).reshape(shape).astype(dtype)
            for piece, (_, shape, dtype) in zip(pieces[:-1], self._pieces, strict=True)
        ]
        return self._form.build(substitute(self._kept, [i for i, _, _ in self._pieces], arrays))

    def __repr__(self) -> str:
        return f"Restructure({len(self):,} parameters)"


@public
def destructure(model: T) -> tuple[jax.Array, Restructure[T]]:
    """The trainable arrays of a model as one vector, and a function that rebuilds the model.

    Ties appear once. Buffers and frozen arrays stay in the function. Both directions are
    differentiable to any order.

    Examples:
        >>> flat, rebuild = fl.destructure(fl.Dense(2, 1, init=fl.ones))
        >>> flat.tolist()
        [1.0, 1.0, 0.0]
        >>> rebuild(2 * flat).weight.tolist()
        [[2.0], [2.0]]
    """
    arrays, form = flatten(model)
    trained = {index: as_array(arrays[index]) for index in form.trainable(arrays)}
    flat = jnp.concatenate([x.ravel() for x in trained.values()]) if trained else jnp.zeros(0)
    pieces = tuple((index, x.shape, x.dtype) for index, x in trained.items())
    return flat, Restructure(substitute(arrays, trained, [None] * len(trained)), form, pieces)


@public
def restructure(model: T, flat: Any) -> T:
    """A copy of a model with its trainable arrays taken from a vector; see `destructure`.

    Examples:
        >>> fl.restructure(fl.Dense(2, 1), [1, 2, 3]).bias.tolist()
        [3.0]
    """
    return destructure(model)[1](flat)
