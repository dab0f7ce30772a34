"""Tables of vectors, looked up by index."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.compiling.plain_calls import compiled
from fluxlike.core.errors import InputError, ShapeError
from fluxlike.core.layer import Layer
from fluxlike.inputs import checks, masks, value_checks
from fluxlike.inputs.convert import from_foreign, host_or_jax
from fluxlike.kernels.precision import look_up
from fluxlike.kernels.reduce import masked
from fluxlike.layers.initialisers import Init, normal, param
from fluxlike.onehot import OneHotArray


def _indices(x: Any, vocab: int, mask: Any) -> tuple[Any, Any]:
    """The indices in an input, and a mask with as many axes."""
    if isinstance(x, OneHotArray):
        checks.features(x, (vocab,))
        x = x.indices
    x = host_or_jax(x, mask=mask)
    if jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize < 4:
        x = x.astype(jnp.int32)  # a row's number may not fit the tokens' own type
    return x, masks.leading(mask, x.shape)


def _rows(table: jax.Array, indices: Any, mask: Any) -> jax.Array:
    good = value_checks.in_range(indices, len(table), "index", mask)
    rows = look_up(table, indices)
    return value_checks.nan_unless(
        rows if mask is None else jnp.where(mask[..., None], rows, 0), good
    )


def _is_ragged(x: Any) -> bool:
    """Whether an input is a series of bags that need not have one size."""
    boxed = isinstance(x, list) or (isinstance(x, np.ndarray) and x.dtype == object)
    return boxed and len(x) > 0 and all(np.ndim(bag) == 1 for bag in x)


class Embedding(Layer):
    """A table of learnt vectors, `weight`, whose rows are looked up by index.

    Args:
        vocab: The number of rows in the table. Indices run from 0 to `vocab - 1`.
        dim: The size of each row.
        padding_idx: A row that gets no gradient. It starts at zero, unless `init` is an array.
        init: An initialiser, such as `kaiming_normal`, or an array to start from, of shape
            `(vocab, dim)`.
        key: A JAX random key for the initial weights. None draws from the stream that `seed` sets.

    Examples:
        >>> fl.Embedding(10, 4)([[1, 2, 3]]).shape
        (1, 3, 4)
    """

    def __init__(
        self,
        vocab: int,
        dim: int,
        *,
        padding_idx: int | None = None,
        init: Init = normal,
        key: jax.Array | None = None,
    ) -> None:
        self.weight = param(checks.integers(vocab=vocab, dim=dim), init, key=key)
        self.padding_idx = padding_idx
        if padding_idx is not None:
            if checks.integer("padding_idx", padding_idx, least=0) >= vocab:
                raise InputError(f"padding_idx must be below vocab, {vocab}; got {padding_idx}")
            if callable(init):
                self.weight = self.weight.at[padding_idx].set(0)

    @compiled
    def __call__(self, x: Any, *, mask: Any = None) -> jax.Array:
        """Look up a row for each index.

        Args:
            x: Integer indices of any shape `(...)`, or a one-hot array, `(..., vocab)`.
            mask: Booleans over the leading axes of the indices. Where it is False the result is
                zeros, whatever the index.

        Returns:
            An array of shape `(..., dim)`.
        """
        indices, mask = _indices(x, len(self.weight), mask)
        rows = _rows(self.weight, indices, mask)
        if self.padding_idx is None:
            return rows
        return jnp.where(
            (indices == self.padding_idx)[..., None], jax.lax.stop_gradient(rows), rows
        )


class EmbeddingBag(Layer):
    """Looks up each bag of indices and reduces it: `(..., bag)` gives `(..., dim)`.

    Args:
        vocab: The number of rows in the table. Indices run from 0 to `vocab - 1`.
        dim: The size of each row.
        reduction: Joins a bag's rows, as `jnp.mean`, `jnp.sum` or `jnp.max` do. It is called with
            `axis=`, and for bags of unequal size it must take `where=` too.
        init: An initialiser, such as `kaiming_normal`, or an array to start from, of shape
            `(vocab, dim)`.
        key: A JAX random key for the initial weights. None draws from the stream that `seed` sets.

    Examples:
        >>> fl.EmbeddingBag(10, 4)([[1, 2, 3], [4]]).shape
        (2, 4)
    """

    def __init__(
        self,
        vocab: int,
        dim: int,
        *,
        reduction: Callable[..., Any] = jnp.mean,
        init: Init = normal,
        key: jax.Array | None = None,
    ) -> None:
        self.weight = param(checks.integers(vocab=vocab, dim=dim), init, key=key)
        self.reduction = checks.function("reduction", reduction)

    @compiled
    def __call__(self, x: Any, *, mask: Any = None) -> jax.Array:
        """Give one vector for each bag.

        Args:
            x: Integer indices, `(..., bag)`, or a one-hot array of them. Bags of unequal size are a
                list of lists, or are padded and come with a mask.
            mask: Booleans, `(..., bag)`, that are True where an index counts.

        Returns:
            An array of shape `(..., dim)`. An empty bag gives zeros.
        """
        if mask is None and _is_ragged(x := from_foreign(x)):
            lengths = np.array([len(bag) for bag in x])
            width = max(lengths.max(), 1)
            mask = np.arange(width) < lengths[:, None]
            x = [[*bag, *[0] * (width - len(bag))] for bag in x]
        indices, mask = _indices(x, len(self.weight), mask)
        if not indices.ndim:
            raise ShapeError("expected a bag of indices on the last axis, got one index")
        rows = _rows(self.weight, indices, mask)
        if not indices.shape[-1]:
            return rows.sum(-2)
        if mask is None:
            return self.reduction(rows, axis=-2)
        return masked(self.reduction, rows, mask[..., None], axis=-2)
