"""The one way from what users call data to arrays, which changes no value in silence."""

import contextlib
import numbers
from decimal import Decimal
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.core.arrays import is_inexact, narrow
from fluxlike.core.errors import InputError, InputTypeError, IntegerOverflow, ShapeError, warn
from fluxlike.core.tree import is_array, map_items, split
from fluxlike.inputs import origins

_NUMBERS = (int, float, complex, np.number, np.bool_)


def is_foreign(value: Any) -> bool:
    """Whether a value is another library's array or table: PyTorch's, pandas's or polars's."""
    kind = type(value)
    return hasattr(kind, "to_numpy") or (hasattr(kind, "detach") and hasattr(kind, "numpy"))


def from_foreign(value: Any) -> Any:
    """Another library's array or table as NumPy's, strings too. Anything else stays as it is."""
    if not is_foreign(value):
        return value
    if hasattr(type(value), "iter_rows") and any(kind.is_temporal() for kind in value.dtypes):
        return np.array(value.rows(), object)  # polars would count its dates from 1970
    if hasattr(type(value), "to_numpy"):
        return _unboxed(np.asarray(value) if hasattr(value, "__array__") else value.to_numpy())
    kind = str(value.dtype).removeprefix("torch.")
    if kind.startswith(("bfloat", "float8")):  # types that NumPy has only through JAX
        return value.float().numpy(force=True).astype(kind)
    return value.numpy(force=True)


def _unboxed(array: np.ndarray) -> np.ndarray:
    """An array of Python objects as one of numbers, if they all are numbers or equal rows."""
    if array.dtype == object:
        with contextlib.suppress(ValueError):
            if is_array(typed := np.array(array.tolist())):
                return typed
        if any(isinstance(x, Decimal) for x in array.flat) and all(
            isinstance(x, numbers.Number) for x in array.flat
        ):
            return array.astype(float)
    return array


def _uncovered(array: np.ma.MaskedArray, mask: Any) -> np.ndarray:
    """The entries that a masked array hides, and that a `mask=` does not leave out."""
    hidden = np.ma.getmaskarray(array)
    if mask is None or isinstance(mask, jax.core.Tracer):
        return hidden
    kept = np.asarray(jax.device_get(from_foreign(mask)), bool)
    fits = kept.shape == hidden.shape[: kept.ndim]
    return (hidden.T & kept.T).T if fits else hidden


def unhidden(value: Any, name: str) -> Any:
    """A masked array as a plain one, if it hides nothing. Anything else stays as it is."""
    if not isinstance(value, np.ma.MaskedArray):
        return value
    if np.ma.is_masked(value):
        raise InputError(
            f"{name} is a NumPy masked array that hides some of its values, and a batch cannot. "
            "Pass x.filled(0), with ~x.mask beside it for the loss's mask="
        )
    return np.asarray(value)


def _not_numbers(value: Any, array: np.ndarray, name: str) -> Exception:
    items = array.ravel().tolist()
    odd = next((i for i, x in enumerate(items) if not isinstance(x, numbers.Number)), None)
    if array.dtype == object and odd is None:
        return IntegerOverflow(
            f"{name} holds numbers that overflow every 64-bit type: {value!r:.60}"
        )
    is_table = hasattr(value, "columns") or array.dtype == object  # a loader keeps no names
    if is_table and array.ndim == 2 and odd is not None:
        columns = list(getattr(value, "columns", range(array.shape[1])))
        return InputTypeError(
            f"{name} must hold only numbers, but its column "
            f"{columns[odd % array.shape[1]]!r} holds {items[odd]!r:.40}. "
            "Encode that column, fill its gaps, or drop it"
        )
    if hasattr(value, "toarray"):
        return InputTypeError(f"{name} is a sparse matrix; make it dense with toarray()")
    found = f", which holds {items[odd]!r:.40}" if array.ndim and odd is not None else ""
    kind = f"a {type(value).__name__}" if found else f"{value!r:.60}"
    return InputTypeError(f"{name} must be an array of numbers, got {kind}{found}")


def _stacked(items: list | tuple, name: str) -> Any:
    """A list as an array. NumPy alone would drop the masks of rows, and refuse some tensors."""
    if not all(issubclass(kind, _NUMBERS) for kind in set(map(type, items))):
        items = [_stacked(x, name) if isinstance(x, list | tuple) else _row(x, name) for x in items]
        if len(shapes := {np.shape(x) for x in items}) > 1:
            raise ShapeError(
                f"{name} must be one array, but its rows have the shapes {sorted(shapes)[:4]}. "
                "Pad them to one shape, and pass a mask"
            )
    return jnp.asarray(items) if any(isinstance(x, jax.Array) for x in items) else np.asarray(items)


def _row(item: Any, name: str) -> Any:
    return exact(item, name) if hasattr(item, "shape") else item


def exact(value: Any, name: str = "the input", mask: Any = None) -> Any:
    """Data as a JAX array if it is one, and otherwise as a NumPy array in the data's own type.

    A masked array may hide only what `mask`, which covers the leading axes, leaves out.
    """
    if isinstance(value, jax.Array):
        origins.check_mask(value, mask)
        return value
    if hasattr(type(value), "__jax_array__"):
        return value.__jax_array__()
    if isinstance(value, np.ma.MaskedArray) and (hidden := _uncovered(value, mask)).any():
        raise InputError(
            f"{name} is a NumPy masked array that hides {hidden.sum()} of its values, which would "
            "count all the same. Pass x.filled(0), and leave those items out with mask=~x.mask"
        )
    if isinstance(value, tuple) and any(
        isinstance(x, tuple) or getattr(x, "ndim", 0) for x in value
    ):
        raise InputTypeError(
            f"{name} must be one array, got a tuple of {len(value)}. Pick one item, with "
            "`lambda out: out[0]` in a Chain, or stack them"
        )
    array = _stacked(value, name) if isinstance(value, list | tuple) else from_foreign(value)
    if not isinstance(array, jax.Array) and not is_array(array := _unboxed(np.asarray(array))):
        raise _not_numbers(value, array, name)
    return array


def host_or_jax(value: Any, name: str = "the input", mask: Any = None) -> Any:
    """`exact`, in a type that JAX keeps."""
    array = exact(value, name, mask)
    return array if isinstance(array, jax.Array) else narrow(array, name)


def _in_jax(array: Any) -> jax.Array:
    """JAX may share NumPy's memory, or read it later, and the caller may fill that again."""
    return array if isinstance(array, jax.Array) else jnp.asarray(np.array(array))


def as_array(value: Any, name: str = "the input", mask: Any = None) -> jax.Array:
    return _in_jax(host_or_jax(value, name, mask))


def as_float(value: Any, dtype: Any = None, mask: Any = None) -> jax.Array:
    """A layer's input in `dtype`, or with no `dtype` in its own floating-point type."""
    array = host_or_jax(value, mask=mask)
    if array.dtype == np.uint8 and dtype is not None:
        warn(
            "a uint8 array reached a floating-point layer, which reads it as 0 to 255. "
            "Images usually need scaling first: x / 255"
        )
    is_wide = getattr(value, "dtype", None) == array.dtype == np.float64 and array.ndim
    if is_wide and dtype == np.float32 and not getattr(array, "weak_type", False):
        warn(
            "a float64 array reached a float32 layer, which rounds it. For 64 bits throughout, "
            "cast the model with fluxlike.f64; or cast the data with fluxlike.f32"
        )
    if dtype is None:
        dtype = array.dtype if is_inexact(array) else jnp.float32
    elif array.dtype.kind == "c":
        dtype = jnp.promote_types(dtype, jnp.complex64)
    return _in_jax(array).astype(dtype)


def is_numbers(value: Any) -> bool:
    """Whether a value is a list of plain numbers, or of such lists."""
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(item, _NUMBERS) or is_numbers(item) for item in value)
    )


def with_data_as_arrays(
    tree: Any, *, lists: bool = True, foreign: bool = True, floats: bool = False
) -> Any:
    """A structure with arrays for the data outside its layers.

    That is `lists` of plain numbers, `foreign` arrays and tables that hold any numbers, and lone
    Python `floats`. What appears twice becomes one array.
    """
    made: dict[int, Any] = {}

    def converted(node: Any) -> Any:
        if floats and isinstance(node, float | complex | np.inexact):
            return np.asarray(node)
        if id(node) not in made and (
            (lists and is_numbers(node))
            or (foreign and (isinstance(node, np.ma.MaskedArray) or holds_numbers(node)))
        ):
            with contextlib.suppress(ShapeError):  # a ragged list is a list of arrays
                made[id(node)] = node, exact(node, "the data")
        if id(node) in made:
            return made[id(node)][1]
        return node if callable(node) else map_items(lambda _, item: converted(item), node)

    with contextlib.suppress(RecursionError):
        return converted(tree)
    split(tree)  # names the cycle
    raise InputError("the structure is nested too deeply")


def holds_numbers(value: Any) -> bool:
    """Whether a value is foreign data, and not just names or dates."""
    if not is_foreign(value):
        return False
    array = from_foreign(value)
    return is_array(array) or (
        array.dtype == object and any(isinstance(item, _NUMBERS) for item in array.flat)
    )
