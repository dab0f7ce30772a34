"""`load_torch`: PyTorch's weights in a model of ours."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fluxlike import layers
from fluxlike.core.arrays import is_inexact
from fluxlike.core.display import header
from fluxlike.core.errors import CheckpointError, InputTypeError, public
from fluxlike.core.paths import flatten
from fluxlike.core.tree import is_array, join
from fluxlike.core.walk import walk
from fluxlike.editing.replace import replace
from fluxlike.interop.feature_order import CONVOLUTIONS, reordered, reorderings
from fluxlike.interop.torch.keys import Entry, Rename, Weights, matched, read, renamed
from fluxlike.layers.cells import Cell

T = TypeVar("T")

_CELL_WEIGHTS = {"weight_input": "weight_ih", "weight_hidden": "weight_hh"}


class _Recipe(NamedTuple):
    """How one of our arrays is made from PyTorch's."""

    names: tuple[str, ...]
    shape: tuple[int, ...]  # of each of PyTorch's arrays
    make: Callable[..., np.ndarray]


def _permuted(name: str, shape: tuple[int, ...], axes: Any, flipped: Any = ()) -> _Recipe:
    theirs = tuple(shape[axis] for axis in np.argsort(axes))
    return _Recipe((name,), theirs, lambda x: np.flip(x.transpose(axes), tuple(flipped)))


def _gate_bias(cell: Cell, name: str) -> _Recipe:
    """PyTorch has two biases. They add up, except in the candidate of a GRU."""
    size, total = cell.weight_hidden.shape
    if name == "bias_hidden":
        return _Recipe(("bias_hh",), (total,), lambda hidden: hidden[-size:])

    def make(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        second = second.astype(np.promote_types(second.dtype, np.float32))
        if isinstance(cell, layers.GRUCell):
            if cell.bias_hidden is None and second[-size:].any():
                raise CheckpointError(
                    "PyTorch's GRU has a second bias inside the reset gate's product; "
                    "build the layer with hidden_bias=True"
                )
            second[-size:] = 0
        return first + second

    return _Recipe(("bias_ih", "bias_hh"), (total,), make)


def _recipe(layer: Any, name: str, shape: tuple[int, ...], is_image: bool = False) -> _Recipe:
    """The recipe for a layer's array, with names that are relative to the layer."""
    if isinstance(layer, layers.WeightNorm) and name == "gain":
        return _recipe(layer.layer, layer.which, shape)._replace(names=(name,))
    if isinstance(layer, layers.Dense) and name == "weight":
        return _permuted(name, shape, (1, 0))
    if isinstance(layer, CONVOLUTIONS) and name == "weight":
        spatial = () if isinstance(layer, layers.CrossCor) else range(len(shape) - 2)
        return _permuted(name, shape, (*range(2, len(shape)), 1, 0), spatial)
    if isinstance(layer, Cell) and name in _CELL_WEIGHTS:
        return _permuted(_CELL_WEIGHTS[name], shape, (1, 0))
    if isinstance(layer, Cell) and name in ("bias", "bias_hidden"):
        return _gate_bias(layer, name)
    axes = tuple(range(len(shape)))
    channels_last = axes[1:] + axes[:1]
    return _permuted(name, shape, channels_last if is_image else axes)


def _recipes(model: Any, images: set[str]) -> dict[str, _Recipe]:
    """The recipe for each path, with full names."""
    recipes, values = {}, {use.path: use.value for use in walk(model)}
    for path, array in values.items():
        if not is_array(array):
            continue
        place, _, name = path.rpartition(".")
        layer = values.get(place)
        if isinstance(layer, layers.GRUv3Cell | layers.SpectralNorm):
            fix = (
                "use GRU with hidden_bias=True"
                if isinstance(layer, Cell)
                else "remove the spectral norm in PyTorch, load the plain layer, then wrap it"
            )
            raise CheckpointError(
                f"{place or 'the model'}: {header(layer)} computes something else than "
                f"PyTorch's layer does; {fix}"
            )
        recipe = _recipe(layer, name, array.shape, place in images)
        recipes[path] = recipe._replace(names=tuple(join(place, x) for x in recipe.names))
    return recipes


def _converted(recipe: _Recipe, entries: list[Entry], old: Any) -> np.ndarray:
    for key, array in entries:
        if array.shape != recipe.shape:
            raise CheckpointError(f"needs {key} to have shape {recipe.shape}, not {array.shape}")
        if is_inexact(array) != is_inexact(old):
            raise CheckpointError(f"holds {old.dtype}, but {key} holds {array.dtype}")
    # A copy, since JAX may otherwise share memory with a tensor that goes on training.
    return np.array(recipe.make(*(entry.array for entry in entries)), order="C")


@public
def load_torch(
    model: T,
    weights: Weights,
    *,
    rename: Rename = None,
    flattened: Mapping[str, int] | None = None,
) -> T:
    """A copy of a model with the weights of its PyTorch twin, so that both give the same outputs.

    Each array is converted as its layer needs. The arrays of your own layers are copied as they
    are. Keys are matched to paths by name, without the `layers`, `layer` and `cell` that
    containers add. Numbered modules are matched in order, so activations need not take a number.
    Every key and every array must find its partner. Code of your own between the layers must do
    what PyTorch's does.

    Args:
        model: The fluxlike model to fill, with the same layers as the PyTorch module.
        weights: A state dict, or the path of a safetensors file, which needs no PyTorch.
        rename: Changes the keys before they are matched. It is a dict from old prefixes to new
            ones, of which the longest applies, or a function from a key to a new one. A key that
            is renamed to None is dropped.
        flattened: For the path of a layer that reads a flattened image, the image's number of
            channels. It is needed only where a `Chain` does not show that; an error asks for it.

    Returns:
        A new model with PyTorch's weights. Each array keeps the type and the device that it has
        in `model`, which is unchanged.

    Raises:
        CheckpointError: Lists every array that is missing, unused or does not fit.

    Examples:
        >>> weights = {"fc.weight": np.array([[1.0, 2.0]]), "fc.bias": np.array([0.5])}
        >>> model = fl.load_torch(fl.Chain(fl.Dense(2, 1)), weights, rename={"fc": "layers.0"})
        >>> model(jnp.ones(2)).tolist()
        [3.5]
    """
    if hasattr(model, "state_dict") or isinstance(model, str):
        raise InputTypeError(
            "load_torch takes a fluxlike model, then the weights. To convert a PyTorch module "
            "as a whole, use from_torch"
        )
    arrays, form = flatten(model)
    orders, images = reorderings(model, flattened or {}, "PyTorch")
    recipes = _recipes(model, images)
    wanted = [name for recipe in recipes.values() for name in recipe.names]
    found, unused = matched(wanted, renamed(read(weights), rename))

    problems: list[str] = []
    loaded: dict[int, tuple[str, np.ndarray]] = {}
    present = {use.value.index for use in form.uses if found.keys() >= {*recipes[use.path].names}}
    for use in form.uses:
        recipe, index = recipes[use.path], use.value.index
        if absent := [name for name in recipe.names if name not in found]:
            if index not in present or len(absent) < len(recipe.names):  # a file holds a tie once
                known_as = "" if absent == [use.path] else f" (from {' and '.join(absent)})"
                problems.append(f"missing: {use.path}{known_as}")
            continue
        try:
            array = _converted(recipe, [found[name] for name in recipe.names], arrays[index])
        except CheckpointError as error:
            problems.append(f"{use.path}: {error}")
            continue
        array = reordered(array, use.path, orders)
        first, other = loaded.setdefault(index, (use.path, array))
        if other is not array and not np.array_equal(other, array):
            problems.append(f"{use.path}: is tied to {first}, but their weights differ")
    if problems or unused:
        lines = "".join(f"\n  {line}" for line in (*problems, *(f"unused: {k}" for k in unused)))
        raise CheckpointError(
            f"PyTorch's weights do not fit the model:{lines}\nChange the model, or map keys to "
            "paths with rename={'their.prefix': 'our.path', 'to.drop': None}"
        )
    return replace(model, dict(loaded.values()))


def source_keys(model: Any, weights: Weights) -> dict[str, list[str]]:
    """For each path of a model that `load_torch` has filled, the keys that its array came from."""
    recipes = _recipes(model, set())
    wanted = [name for recipe in recipes.values() for name in recipe.names]
    found, _ = matched(wanted, renamed(read(weights), None))
    return {
        path: [found[n].key for n in recipe.names if n in found] for path, recipe in recipes.items()
    }
