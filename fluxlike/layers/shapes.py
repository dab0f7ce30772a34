"""Functions that only rearrange an array."""

import math
from typing import Any

import jax

from fluxlike.core.errors import InputError, ShapeError, public
from fluxlike.core.names import named
from fluxlike.inputs.convert import as_array, host_or_jax

_ORDER = "NTLDHWCF"


@named
@public
def flatten(x: Any) -> jax.Array:
    """Merge all axes but the first.

    Args:
        x: `(N, ...)`.

    Returns:
        An array of shape `(N, features)`, in which the last axis of `x` varies fastest.

    Examples:
        >>> fl.flatten(jnp.ones((2, 3, 4))).shape
        (2, 12)
    """
    x = as_array(x)
    if not x.ndim:
        raise ShapeError("flatten needs a batch axis, got a scalar")
    return x.reshape(x.shape[0], math.prod(x.shape[1:]))


@public
def from_layout(x: Any, layout: str) -> Any:
    """Reorder data from another library's layout to ours: batch first, features last.

    Args:
        x: An array with one axis for each letter of `layout`.
        layout: A letter for each axis: `N` for the batch, `C` or `F` for channels or features, `T`
            or `L` for time, and `D`, `H`, `W` for space. PyTorch's images are `"NCHW"`.

    Returns:
        The array with its axes in the order batch, time, `D`, `H`, `W`, channels. A missing batch
            or channel axis is added, with size 1. A NumPy array stays one.

    Examples:
        >>> fl.from_layout(np.ones((8, 3, 32, 24)), "NCHW").shape
        (8, 32, 24, 3)
        >>> fl.from_layout(np.ones((24, 32)), "WH").shape
        (1, 32, 24, 1)
    """
    x = host_or_jax(x)
    letters = layout.replace("F", "C") if isinstance(layout, str) else "?"
    if len(set(letters)) < len(letters) or not set(letters) <= set(_ORDER):
        raise InputError(
            f"a layout names each axis once, with letters from {_ORDER}; got {layout!r}"
        )
    if len(letters) != x.ndim:
        raise ShapeError(
            f"the layout {layout!r} has {len(letters)} axes, but the shape is {x.shape}"
        )
    letters += "".join(letter for letter in "NC" if letter not in letters)
    x = x.reshape(x.shape + (1,) * (len(letters) - x.ndim))
    return x.transpose([letters.index(letter) for letter in _ORDER if letter in letters])
