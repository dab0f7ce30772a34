"""What a model does to shapes, found without computing anything."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from fluxlike import checks
from fluxlike.convert import with_data_as_arrays
from fluxlike.core.display import header
from fluxlike.core.edit import append_slots, rewrite, with_arrays
from fluxlike.core.errors import public
from fluxlike.core.layer import Layer, Unsized, remake
from fluxlike.core.mode import run_pass, watching
from fluxlike.core.passes import Scope
from fluxlike.core.paths import flatten, matches
from fluxlike.core.tree import join, map_items
from fluxlike.core.walk import fields, walk
from fluxlike.layers.embedding import Embedding, EmbeddingBag

T = TypeVar("T")
Shape = Any


def _inputs(shapes: tuple[Shape, ...], dtype: Any) -> list[jax.ShapeDtypeStruct]:
    """Stand-ins for inputs, each given as a shape or as an example array."""
    if not shapes:
        raise TypeError("give the shape of the input, with its batch axis")
    return [
        jax.eval_shape(lambda x: x, shape)
        if hasattr(shape, "dtype")
        else jax.ShapeDtypeStruct(_checked(shape), dtype)
        for shape in with_data_as_arrays(shapes, lists=False)
    ]


def _checked(shape: Any) -> tuple[int, ...]:
    if not isinstance(shape, tuple | list):
        raise TypeError(f"expected an input's shape, such as (1, 28, 28, 1); got {shape!r:.60}")
    return tuple(checks.integer("a size", size, least=0) for size in shape)


def _trace(model: Any, shapes: tuple[Shape, ...], dtype: Any, watcher: Any = None) -> Any:
    """The model's output for abstract inputs, in test mode."""

    def watched(copy: Any, inputs: tuple) -> Any:
        with watching(copy, watcher):
            return copy(*inputs)

    def forward(*inputs: Any) -> Any:
        return run_pass(lambda m: watched(m, inputs), model, jax.random.key(0), training=False)[0]

    checks.function("the model", model)
    if dtype is None:
        # Integers suit an embedding, and every other layer converts them.
        indexed = any(
            isinstance(use.value, Embedding | EmbeddingBag) for use in flatten(model)[1].places
        )
        dtype = jnp.int32 if indexed else jnp.float32
    return jax.eval_shape(forward, *_inputs(shapes, dtype))


def _shapes(output: Any) -> Any:
    return jax.tree.map(jnp.shape, output, is_leaf=lambda x: hasattr(x, "shape"))


@public
def outputsize(model: Callable[..., Any], *shapes: Shape, dtype: Any = None) -> Any:
    """The shape of a model's output for inputs of `shapes`, which include the batch axis.

    Inputs are float32, or int32 for a model with an embedding, unless `dtype` says otherwise. An
    example array may stand in for a shape.

    Examples:
        >>> fl.outputsize(fl.Chain(fl.Conv((3, 3), 1, 4), fl.flatten), (1, 8, 8, 1))
        (1, 144)
    """
    return _shapes(_trace(model, shapes, dtype))


@public
def autosize(shape: Shape, model: T, *, dtype: Any = None) -> T:
    """Build the layers whose sizes were given as `...`, from an input's `shape`.

    Each `...` becomes the size of the last axis of what reaches that layer. For a model with
    several inputs, `shape` is a list of shapes.

    Examples:
        >>> fl.autosize((1, 8, 8, 1), fl.Chain(fl.flatten, fl.Dense(..., 10)))[1]
        Dense(64, 10)  # 650 parameters
    """
    pending = {use.path: use.value for use in walk(model) if isinstance(use.value, Unsized)}
    built: dict[object, Layer] = {}

    def build(layer: Unsized, inputs: tuple, options: dict[str, Any]) -> Any:
        if issubclass(layer.kind, Embedding | EmbeddingBag):
            raise ValueError("an embedding's sizes cannot be told from its input; give them")
        if layer.token not in built:
            with jax.core.eval_context():
                built[layer.token] = layer.build(*inputs)
        return built[layer.token](*inputs, **options)

    several = isinstance(shape, list) and all(isinstance(item, tuple) for item in shape)
    arrays, form = flatten(model)
    builders = _with_builder(form.slots(), build)
    _trace(with_arrays(builders, arrays), tuple(shape) if several else (shape,), dtype)
    for path, layer in pending.items():
        if layer.token not in built:
            raise ValueError(f"{path}: {header(layer)} is never called, so its size is unknown")
    outer = [path for path in pending if not any(matches(p, path) for p in pending if p != path)]
    slotted = {name: append_slots(layer, arrays) for name, layer in built.items()}
    swaps = {path: slotted[pending[path].token] for path in outer}
    return with_arrays(rewrite(form.slots(), lambda *_: {}, swaps), arrays)


def _with_builder(node: Any, builder: Callable[..., Any]) -> Any:
    """A structure in which every unsized layer calls `builder` to run."""
    if not isinstance(node, Layer):
        return map_items(lambda _, item: _with_builder(item, builder), node)
    attributes = _with_builder(fields(node), builder)
    return remake(node, attributes | ({"builder": builder} if isinstance(node, Unsized) else {}))


class _Table(str):
    """Text that shows as it is at a prompt."""

    def __repr__(self) -> str:
        return str(self)


def _memory(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:.1f} {'KMG'[power - 1]}iB" if power else f"{count} B"


@public
def summary(model: Layer, *shapes: Shape, dtype: Any = None) -> str:
    """A table of the layers that run, with output shapes, parameters and their memory.

    Inputs are as in `outputsize`.

    Examples:
        >>> print(fl.summary(fl.Chain(fl.Dense(4, 3), fl.relu), (8, 4)))
        Path      Layer        Output  Parameters  Memory
        layers.0  Dense(4, 3)  (8, 3)          15    60 B
        layers.1  relu         (8, 3)
        Total                  (8, 3)          15    60 B
        15 trainable, 0 frozen, 0 in buffers
    """
    started: dict[str, None] = {}
    seen: dict[str, tuple[str, str]] = {}

    def watch(scope: Scope, member: str, layer: Any, output: Any) -> None:
        path = join(scope.path, member)
        segments = path.split(".")
        # A layer finishes after its children, but is listed before them.
        for end in range(len(segments) + 1):
            started.setdefault(".".join(segments[:end]))
        seen[path] = header(layer), str(_shapes(output))

    result = str(_shapes(_trace(model, shapes, dtype, watch)))
    arrays, form = flatten(model)
    held = list(zip(form.first_uses, arrays, strict=True))

    def sizes(owned: list[tuple[Any, Any]]) -> list[str]:
        count = sum(x.size for use, x in owned if not use.buffer)
        return [f"{count:,}", _memory(sum(x.nbytes for _, x in owned))] if owned else ["", ""]

    # Each array counts in the row of the innermost layer that ran around it.
    owners = [
        max((p for p in seen if use.path.startswith(f"{p}.")), key=len, default="")
        for use, _ in held
    ]
    rows = [["Path", "Layer", "Output", "Parameters", "Memory"]]
    for path in filter(seen.__contains__, started):
        owned = [pair for pair, owner in zip(held, owners, strict=True) if owner == path]
        if path or owned:
            rows.append([path, *seen[path], *sizes(owned)])
    rows.append(["Total", "", result, *sizes(held)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<<>>", widths, strict=True)
        ).rstrip()
        for row in rows
    ]
    buffers = sum(x.size for use, x in held if use.buffer)
    trainable = sum(arrays[index].size for index in form.trainable(arrays))
    frozen = sum(x.size for x in arrays) - trainable - buffers
    lines.append(f"{trainable:,} trainable, {frozen:,} frozen, {buffers:,} in buffers")
    return _Table("\n".join(lines))
