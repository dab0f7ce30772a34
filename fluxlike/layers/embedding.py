"""Tables of vectors, looked up by index."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.core import checks
from fluxlike.core.arrays import host_or_jax
from fluxlike.core.errors import ShapeError
from fluxlike.core.init import Init, normal, param
from fluxlike.core.layer import Layer
from fluxlike.kernels.reduce import masked
from fluxlike.onehot import OneHotArray


def _indices(x: Any, vocab: int, mask: Any) -> tuple[Any, Any]:
    """The indices in an input, and a mask with as many axes."""
    if isinstance(x, OneHotArray):
        checks.features(x, (vocab,))
        x = x.indices
    x = host_or_jax(x)
    return x, None if mask is None else checks.leading_mask(mask, x.shape)


def _rows(table: jax.Array, indices: Any, mask: Any) -> jax.Array:
    good = checks.in_range(indices, len(table), "index", mask)
    rows = jnp.take(table, indices, axis=0, mode="clip")
    return checks.poison(rows if mask is None else jnp.where(mask[..., None], rows, 0), good)


class Embedding(Layer):
    """Looks up rows of `weight`, `(vocab, dim)`, for integer or one-hot input of any shape.

    The row `padding_idx` starts at zero and gets no gradient. A masked position gives zeros,
    whatever its index.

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
                raise ValueError(f"padding_idx must be below vocab, {vocab}; got {padding_idx}")
            if callable(init):
                self.weight = self.weight.at[padding_idx].set(0)

    def __call__(self, x: Any, *, mask: Any = None) -> jax.Array:
        indices, mask = _indices(x, len(self.weight), mask)
        rows = _rows(self.weight, indices, mask)
        if self.padding_idx is None:
            return rows
        return jnp.where(
            (indices == self.padding_idx)[..., None], jax.lax.stop_gradient(rows), rows
        )


class EmbeddingBag(Layer):
    """Looks up each bag of indices and reduces it: `(..., bag)` gives `(..., dim)`.

    For bags of unequal size, pass a list of lists, or pad them and pass a mask. An empty bag
    gives zeros.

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

    def __call__(self, x: Any, *, mask: Any = None) -> jax.Array:
        if mask is None and isinstance(x, list) and x and all(np.ndim(bag) == 1 for bag in x):
            lengths = np.array([len(bag) for bag in x])
            width = max(lengths.max(), 1)
            mask = np.arange(width) < lengths[:, None]
            x = [[*bag, *[0] * (width - len(bag))] for bag in x]
        indices, mask = _indices(x, len(self.weight), mask)
        if not indices.ndim:
            raise ShapeError("expected a bag of indices on the last axis, got one index")
        rows = _rows(self.weight, indices, mask)
        if mask is None:
            return self.reduction(rows, axis=-2)
        return masked(self.reduction, rows, -2, mask[..., None])
