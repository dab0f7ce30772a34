"""Initialisers, and `param`, which makes a layer's array with one."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.core.errors import InputError, InputTypeError, ShapeError, public
from fluxlike.inputs import checks
from fluxlike.inputs.convert import as_array, exact
from fluxlike.runtime.seeding import checked_key, next_generator, next_key

Shape = tuple[int, ...]
Init = Callable[..., Any] | jax.Array | np.ndarray


class _HostDraws:
    """Random numbers from the global stream, drawn by NumPy: nothing is compiled."""

    xp: Any = np
    # In deviations: where the normal's CDF is too near 1 to invert, and too near 0 to hold.
    coarse, farthest = 6, 37

    def uniform(self, shape: Shape) -> Any:
        return next_generator().random(shape)

    def normal(self, shape: Shape) -> Any:
        return next_generator().standard_normal(shape)

    def truncated(self, shape: Shape, low: float, high: float) -> Any:
        from scipy.special import ndtr, ndtri  # JAX requires SciPy; the import is slow

        if low > self.coarse:
            return -self.truncated(shape, -high, -low)
        return ndtri(ndtr(low) + self.uniform(shape) * (ndtr(high) - ndtr(low)))


@dataclasses.dataclass
class _KeyDraws(_HostDraws):
    """Random numbers from a key, drawn by JAX: the same under any transform."""

    key: Any
    draws: int = 0
    xp = jnp
    coarse, farthest = 4, 12

    def _next(self) -> jax.Array:
        self.draws += 1
        return jax.random.fold_in(checked_key(self.key), self.draws)

    def uniform(self, shape: Shape) -> Any:
        return jax.random.uniform(self._next(), shape, jnp.float32)

    def normal(self, shape: Shape) -> Any:
        return jax.random.normal(self._next(), shape, jnp.float32)

    def truncated(self, shape: Shape, low: float, high: float) -> Any:
        if low > self.coarse:
            return -self.truncated(shape, -high, -low)
        if high < -self.coarse:
            start, end = (math.erfc(-bound / math.sqrt(2)) / 2 for bound in (low, high))
            return jax.scipy.special.ndtri(end - self.uniform(shape) * (end - start))
        return jax.random.truncated_normal(self._next(), low, high, shape, jnp.float32)


class Initialiser:
    """A `(key, shape, dtype)` function. Called with options alone, it gives a variant of itself."""

    def __init__(self, formula: Callable[..., Any], **options: Any) -> None:
        inspect.signature(formula).bind_partial(**options)
        self._formula, self._options = formula, options
        self.__name__, self.__doc__ = formula.__name__, formula.__doc__

    def __call__(
        self,
        key: Any = None,
        shape: Sequence[int] | None = None,
        dtype: Any = jnp.float32,
        **options: Any,
    ) -> Any:
        options = self._options | options
        if shape is None and key is None:
            return Initialiser(self._formula, **options)
        if shape is None:
            raise InputTypeError(
                f"call {self.__name__}(key, shape), or param(shape, {self.__name__})"
            )
        draws = _HostDraws() if key is None else _KeyDraws(key)
        values = self._formula(draws, tuple(shape), **options)
        return jax.device_put(values.astype(jax.dtypes.canonicalize_dtype(dtype)))

    def __reduce__(self) -> tuple:
        return _variant, (self.__name__, self._options)

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self._options.items())
        return f"{self.__name__}({options})" if options else self.__name__


def _variant(name: str, options: dict[str, Any]) -> Initialiser:
    return globals()[name](**options)


def _fans(shape: Shape) -> tuple[int, int]:
    """Inputs and outputs of one unit, for weights shaped `(*kernel, in, out)`."""
    if len(shape) < 2:
        return 1, math.prod(shape)
    field = math.prod(shape[:-2])
    return field * shape[-2], field * shape[-1]


@Initialiser
def glorot_uniform(draws: _HostDraws, shape: Shape, *, gain: float = 1.0) -> Any:
    """Uniform within `±gain * sqrt(6 / (fan_in + fan_out))`. The default for weights.

    For a weight of shape `(*kernel, in, out)`, `fan_in` is `prod(kernel) * in` and `fan_out` is
    `prod(kernel) * out`. PyTorch calls this `xavier_uniform_`.

    Args:
        gain: Multiplies every value.

    Returns:
        An array of the shape asked for.

    Examples:
        >>> fl.Dense(2, 3, init=fl.glorot_uniform(gain=2)).weight.shape
        (2, 3)
    """
    return (2 * draws.uniform(shape) - 1) * (gain * math.sqrt(6 / sum(_fans(shape))))


@Initialiser
def glorot_normal(draws: _HostDraws, shape: Shape, *, gain: float = 1.0) -> Any:
    """Normal with deviation `gain * sqrt(2 / (fan_in + fan_out))`, with `glorot_uniform`'s fans.

    Args:
        gain: Multiplies every value.

    Returns:
        An array of the shape asked for.

    Examples:
        >>> fl.glorot_normal(jax.random.key(0), (2, 3)).shape
        (2, 3)
    """
    return draws.normal(shape) * (gain * math.sqrt(2 / sum(_fans(shape))))


@Initialiser
def kaiming_uniform(draws: _HostDraws, shape: Shape, *, gain: float = math.sqrt(2)) -> Any:
    """Uniform within `±gain * sqrt(3 / fan_in)`, where `fan_in` counts one output's inputs.

    Args:
        gain: Multiplies every value. The default, `sqrt(2)`, suits `relu`.

    Returns:
        An array of the shape asked for.

    Examples:
        >>> bool(abs(fl.param((6, 3), fl.kaiming_uniform)).max() <= 1)
        True
    """
    return (2 * draws.uniform(shape) - 1) * (gain * math.sqrt(3 / _fans(shape)[0]))


@Initialiser
def kaiming_normal(draws: _HostDraws, shape: Shape, *, gain: float = math.sqrt(2)) -> Any:
    """Normal with deviation `gain / sqrt(fan_in)`, where `fan_in` counts one output's inputs.

    Args:
        gain: Multiplies every value. The default, `sqrt(2)`, suits `relu`.

    Returns:
        An array of the shape asked for.

    Examples:
        >>> round(float(fl.param((200, 500), fl.kaiming_normal).std()), 2)
        0.1
    """
    return draws.normal(shape) * (gain / math.sqrt(_fans(shape)[0]))


@Initialiser
def lecun_normal(draws: _HostDraws, shape: Shape, *, gain: float = 1.0) -> Any:
    """Normal with deviation `gain / sqrt(fan_in)`, kept between -2 and 2.

    Args:
        gain: Multiplies the deviation. The bounds stay where they are.

    Returns:
        An array of the shape asked for.

    Examples:
        >>> round(float(fl.param((100, 500), fl.lecun_normal).std()), 2)
        0.1
    """
    std = gain / math.sqrt(_fans(shape)[0])
    return std * draws.truncated(shape, -2 / std, 2 / std)


@Initialiser
def truncated_normal(
    draws: _HostDraws,
    shape: Shape,
    *,
    mean: float = 0,
    std: float = 1,
    lo: float = -2,
    hi: float = 2,
) -> Any:
    """Normal, kept between two values.

    Args:
        mean: The mean of the normal distribution before it is cut.
        std: Its standard deviation before it is cut.
        lo: The least value. It is a value, not a number of deviations.
        hi: The greatest value.

    Returns:
        An array of the shape asked for.

    Examples:
        >>> bool(fl.param((50,), fl.truncated_normal(lo=0)).min() >= 0)
        True
    """
    if not (std > 0 and lo < hi):
        raise InputError(f"truncated_normal needs std > 0 and lo < hi, got {std=}, {lo=}, {hi=}")
    low, high = (lo - mean) / std, (hi - mean) / std
    if max(low, -high) > draws.farthest:
        raise InputError(
            f"truncated_normal's range, {lo} to {hi}, lies {max(low, -high):.0f} deviations from "
            f"its mean of {mean}, too far to draw from. Move the mean, or raise std"
        )
    values = mean + std * draws.truncated(shape, low, high)
    return draws.xp.clip(values, lo, hi)


@Initialiser
def normal(draws: _HostDraws, shape: Shape, *, std: float = 1.0) -> Any:
    """Normal with mean zero. The default for embeddings.

    Args:
        std: The standard deviation.

    Returns:
        An array of the shape asked for.
    """
    return draws.normal(shape) * std


@Initialiser
def orthogonal(draws: _HostDraws, shape: Shape, *, gain: float = 1.0) -> Any:
    """Orthonormal rows or columns times `gain`, with all axes but the last as rows.

    Args:
        gain: Multiplies every value.

    Returns:
        An array of the shape asked for, which must have at least two axes.

    Examples:
        >>> w = fl.param((3, 3), fl.orthogonal)
        >>> bool(jnp.allclose(w.T @ w, jnp.eye(3), atol=1e-3))
        True
    """
    if len(shape) < 2:
        raise ShapeError(f"orthogonal needs at least two axes, got shape {shape}")
    rows, columns = math.prod(shape[:-1]), shape[-1]
    q, r = draws.xp.linalg.qr(draws.normal((max(rows, columns), min(rows, columns))))
    q = q * draws.xp.sign(draws.xp.diagonal(r))[None]  # makes the choice uniform, and unique
    return gain * (q if rows >= columns else q.T).reshape(shape)


@Initialiser
def sparse_init(draws: _HostDraws, shape: Shape, *, sparsity: float, std: float = 0.01) -> Any:
    """Normal, with some of each input's weights set to zero.

    Args:
        sparsity: The fraction of each row that is zero, rounded up to a whole number of weights.
        std: The standard deviation of the others.

    Returns:
        A matrix of the shape asked for, `(in, out)`.

    Examples:
        >>> (fl.param((2, 4), fl.sparse_init(sparsity=0.5)) == 0).sum(axis=1).tolist()
        [2, 2]
    """
    if len(shape) != 2:
        raise ShapeError(f"sparse_init needs a matrix, got shape {shape}")
    zeroed = math.ceil(checks.real("sparsity", sparsity, 0, 1) * shape[1])
    return std * draws.normal(shape) * (draws.xp.argsort(draws.uniform(shape), axis=1) >= zeroed)


@Initialiser
def identity_init(
    draws: _HostDraws, shape: Shape, *, gain: float = 1.0, shift: int | Sequence[int] = 0
) -> Any:
    """Weights that pass the input on, times `gain`: a diagonal, at a kernel's centre.

    Args:
        gain: The value on the diagonal.
        shift: Rolls the result: along the outputs, or with a tuple along each axis of
            `(*kernel, in, out)`. (In Flux one number rolls a kernel's first spatial axis, and a
            matrix's pair is outputs first.)

    Returns:
        An array of the shape asked for. A vector is all zeros.

    Examples:
        >>> fl.param((2, 3), fl.identity_init).tolist()
        [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]
    """
    values = np.zeros(shape)
    if len(shape) < 2:
        return values
    values[tuple((size - 1) // 2 for size in shape[:-2])] = gain * np.eye(shape[-2], shape[-1])
    return np.roll(values, shift, -1 if isinstance(shift, int) else tuple(range(len(shift))))


@Initialiser
def ones(draws: _HostDraws, shape: Shape) -> Any:
    """All ones.

    Returns:
        An array of the shape asked for.

    Examples:
        >>> fl.param((2,), fl.ones).tolist()
        [1.0, 1.0]
    """
    return np.ones(shape, np.float32)


@Initialiser
def zeros(draws: _HostDraws, shape: Shape) -> Any:
    """All zeros. The default for biases.

    Returns:
        An array of the shape asked for.

    Examples:
        >>> fl.param((2,), fl.zeros).tolist()
        [0.0, 0.0]
    """
    return np.zeros(shape, np.float32)


def _from_data(data: Any, dtype: Any) -> jax.Array:
    array = exact(data, "init")
    is_wide = array.dtype.kind in "fc" and array.real.dtype.itemsize > 4
    if is_wide and dtype == jnp.float32 and not isinstance(data, list | tuple | float | complex):
        dtype = jax.dtypes.canonicalize_dtype(np.float64)
    if array.dtype.kind == "c":
        dtype = np.complex128 if np.dtype(dtype) in (np.float64, np.complex128) else np.complex64
    return jnp.array(array, dtype)


@public
def param(
    shape: int | Sequence[int],
    init: Init = glorot_uniform,
    *,
    key: jax.Array | None = None,
    dtype: Any = jnp.float32,
) -> jax.Array:
    """A new array for a layer.

    Args:
        shape: The array's shape.
        init: A `(key, shape, dtype)` function, or the array itself. A JAX array is used as it is,
            so another layer's weight makes a tie.
        key: A JAX random key for the values. None draws from the stream that `seed` sets.
        dtype: The type that an initialiser is asked for, and that other data is cast to. Complex
            data stays complex, and in 64-bit mode float32 does not narrow an array of float64.

    Returns:
        A plain JAX array. It becomes a parameter when a layer's `__init__` assigns it to an
            attribute.

    Examples:
        >>> fl.param((2, 3), jax.nn.initializers.he_normal()).shape
        (2, 3)
    """
    axes = shape if isinstance(shape, Sequence) else [shape]
    shape = tuple(checks.integer("a size", size, least=0) for size in axes)
    if isinstance(init, Initialiser):
        array = init(key, shape, dtype)
    elif callable(init):
        array = as_array(init(next_key() if key is None else key, shape, dtype), "init's result")
    else:
        array = init if isinstance(init, jax.Array) else _from_data(init, dtype)
    if array.shape != shape:
        raise ShapeError(f"init must give shape {shape}, got {array.shape}")
    return array
