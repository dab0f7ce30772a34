"""Building the layers whose sizes were given as `...`."""

from typing import Any, TypeVar

import jax

from fluxlike.core.display import header
from fluxlike.core.errors import InputError, public
from fluxlike.core.layer import Layer, Unsized, remake
from fluxlike.core.paths import flatten, matches
from fluxlike.core.walk import fields, walk
from fluxlike.editing.rewrite import append_slots, rewrite, with_arrays
from fluxlike.layers.embedding import Embedding, EmbeddingBag
from fluxlike.layers.summaries import Shape, abstract_output

T = TypeVar("T")


@public
def autosize(shape: Shape, model: T, *, dtype: Any = None) -> T:
    """Build the layers whose sizes were given as `...`, as PyTorch's lazy modules are built.

    Each `...` becomes the size of the last axis of what reaches that layer.

    Args:
        shape: The input's shape, with its batch axis, or an example array. For a model with several
            inputs, a list of shapes.
        model: A model in which some layers have `...` for a size. Each of those must be called.
        dtype: The type of inputs given as shapes. None means float32, or int32 for a model with an
            embedding.

    Returns:
        A copy of the model with those layers built.

    Examples:
        >>> fl.autosize((1, 8, 8, 1), fl.Chain(fl.flatten, fl.Dense(..., 10)))[1]
        Dense(64, 10)  # 650 parameters
    """
    pending = {use.path: use.value for use in walk(model) if isinstance(use.value, Unsized)}
    built: dict[object, Layer] = {}

    def build(layer: Unsized, inputs: tuple, options: dict[str, Any]) -> Any:
        if issubclass(layer.kind, Embedding | EmbeddingBag):
            raise InputError("an embedding's sizes cannot be told from its input; give them")
        if layer.token not in built:
            with jax.core.eval_context():
                built[layer.token] = layer.build(*inputs)
        return built[layer.token](*inputs, **options)

    def with_builder(_: str, part: Any) -> Any:
        return (
            remake(part, fields(part) | {"builder": build}) if isinstance(part, Unsized) else part
        )

    several = isinstance(shape, list) and all(isinstance(item, tuple) for item in shape)
    arrays, form = flatten(model)
    builders = rewrite(form.slots(), with_builder)
    abstract_output(with_arrays(builders, arrays), tuple(shape) if several else (shape,), dtype)
    for path, layer in pending.items():
        if layer.token not in built:
            raise InputError(f"{path}: {header(layer)} is never called, so its size is unknown")
    outer = [path for path in pending if not any(matches(p, path) for p in pending if p != path)]
    slotted = {name: append_slots(layer, arrays) for name, layer in built.items()}
    swaps = {path: slotted[pending[path].token] for path in outer}
    sized = rewrite(form.slots(), swaps.get, whole=lambda path, _: path in swaps)
    return with_arrays(sized, arrays)
