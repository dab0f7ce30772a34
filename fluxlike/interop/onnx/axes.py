"""Which axes of an example are free, by name, and the example at other sizes."""

import keyword
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from fluxlike.core.errors import InputError, InputTypeError, ShapeError, public
from fluxlike.core.paths import flatten
from fluxlike.inputs import checks
from fluxlike.inputs.convert import with_data_as_arrays
from fluxlike.onehot import OneHotArray

BATCH = "batch"
_RESERVED = ("floordiv", "max", "min", "mod")  # the functions in JAX's expressions for sizes


class Marked(np.ndarray):
    """An array that carries the names of its free axes. What is made from it has lost them."""

    names: dict[int, str] | None = None


@public
def dynamic(example: Any, /, **axes: int | Sequence[int]) -> Any:
    """Mark more axes of an `export_onnx` example as free, by name. Equal names are equal sizes.

    Args:
        example: An array or a one-hot array. In a tuple or a dict, every array is marked.
        **axes: For each name, an axis or several. The file's inputs use these names. The batch is
            free without a mark; `batch=1` says that it is not this array's first axis.

    Returns:
        The example with its marks, to be passed as an argument or a keyword of the model.

    Examples:
        >>> import onnxruntime
        >>> images = fl.dynamic(np.ones((1, 8, 8, 3)), height=1, width=2)
        >>> fl.export_onnx("conv.onnx", fl.Conv((3, 3), 3, 4, pad="same"), images)
        >>> onnxruntime.InferenceSession("conv.onnx").get_outputs()[0].shape
        ['batch', 'height', 'width', 4]
    """
    if not axes:
        raise InputTypeError("dynamic needs a name for each free axis: dynamic(example, length=1)")
    for name in axes:
        if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or _is_reserved(name):
            raise InputError(f"{name!r} cannot name a size; use a plain word, such as length")
    example = with_data_as_arrays(example)
    arrays, form = flatten(example, tie=False)
    if not arrays:
        raise InputTypeError(
            f"dynamic marks an array, got {example!r:.60}. For a shape, pass np.zeros"
        )
    leaves = jax.tree.leaves(example, is_leaf=lambda x: isinstance(x, OneHotArray))
    shapes = {id(x.indices): x.shape for x in leaves if isinstance(x, OneHotArray)}
    return form.build(_marked(x, shapes.get(id(x), x.shape), axes) for x in arrays)


def _is_reserved(name: str) -> bool:
    return name in _RESERVED or keyword.iskeyword(name)


def _marked(array: Any, shape: tuple[int, ...], axes: Mapping[str, Any]) -> Marked:
    """`shape` is as the user sees it: a one-hot array has one axis more than its indices."""
    names = dict(getattr(array, "names", None) or {})
    for name, given in axes.items():
        for axis in given if isinstance(given, tuple | list) else [given]:
            if checks.integer(f"the axis {name}", axis, least=-len(shape)) >= len(shape):
                raise ShapeError(
                    f"{name}={axis} is no axis of the shape {shape}. Give the axis, not its size"
                )
            axis %= len(shape)
            if axis == array.ndim:
                raise ShapeError(f"{name} is a one-hot array's classes, whose number is fixed")
            if names.setdefault(axis, name) != name:
                raise InputError(f"axis {axis} is named both {names[axis]} and {name}; keep one")
    marked = np.asarray(jax.device_get(array)).view(Marked)
    marked.names = names
    return marked


class Example:
    """The file's inputs, with a name for each of their free axes."""

    def __init__(self, labels: Sequence[str], given: Sequence[Any], arrays: list[np.ndarray]):
        self.labels, self.arrays = labels, arrays
        self.names = [_names(label, x) for label, x in zip(labels, given, strict=True)]
        self._name_the_batch()
        self.sizes: dict[str, int] = {}
        for label, array, names in zip(labels, arrays, self.names, strict=True):
            for axis, name in sorted(names.items()):
                size = array.shape[axis]
                if size == 0:
                    raise ShapeError(f"the example has an empty {name}; pass at least one item")
                if self.sizes.setdefault(name, size) != size:
                    raise ShapeError(
                        f"{name} is {self.sizes[name]}, but {size} on axis {axis} of {label}. "
                        "Equal names are equal sizes, so give one of them another name"
                    )

    def _name_the_batch(self) -> None:
        inputs = [(x, names) for x, names in zip(self.arrays, self.names, strict=True) if x.ndim]
        if not inputs:
            raise InputTypeError(
                "the example must be a batch of inputs: an array, or a tuple with one for each "
                "argument. For a shape, pass np.zeros(shape)"
            )
        stated = [x.shape[a] for x, names in inputs for a, name in names.items() if name == BATCH]
        first, names = inputs[0]
        if not stated and 0 in names:
            return  # the first axis is something else, and there is no batch
        batch = stated[0] if stated else len(first)
        for x, names in inputs:
            if len(x) == batch and BATCH not in names.values():
                names.setdefault(0, BATCH)

    def specs(self, sizes: Mapping[str, Any]) -> list[jax.ShapeDtypeStruct]:
        """The inputs' shapes and types, with numbers or symbols for some of the names."""
        sizes = {**self.sizes, **sizes}
        return [
            jax.ShapeDtypeStruct(
                [sizes[names[axis]] if axis in names else n for axis, n in enumerate(x.shape)],
                x.dtype,
            )
            for x, names in zip(self.arrays, self.names, strict=True)
        ]

    def resized(self, sizes: Mapping[str, int]) -> list[np.ndarray]:
        """The inputs cut or repeated to other sizes, and varied so that a mix-up would show."""
        rng, inputs = np.random.default_rng(0), []
        for array, names in zip(self.arrays, self.names, strict=True):
            for axis, name in names.items():
                array = array.take(np.arange(sizes[name]), axis, mode="wrap")
            if names and array.dtype.kind == "f":
                # Shrinking keeps values in the domain of log, arcsin and the like.
                shares = rng.uniform(0.5, 1, array.shape).astype(array.dtype)
                array = array * shares if array.any() else shares
            inputs.append(array)
        return inputs


def _names(label: str, array: Any) -> dict[int, str]:
    if not isinstance(array, Marked):
        return {}
    if array.names is None:
        raise InputError(
            f"{label} was made from an array that dynamic had marked, so its free axes are not "
            "known. Call dynamic last, on the array that is passed"
        )
    return dict(array.names)
