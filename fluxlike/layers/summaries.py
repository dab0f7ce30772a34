"""What a model does to shapes, found without computing anything."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fluxlike.core.display import header
from fluxlike.core.errors import InputTypeError, public
from fluxlike.core.layer import Layer
from fluxlike.core.pass_state import Scope
from fluxlike.core.paths import flatten
from fluxlike.core.tree import join
from fluxlike.inputs import checks
from fluxlike.inputs.convert import with_data_as_arrays
from fluxlike.layers.embedding import Embedding, EmbeddingBag
from fluxlike.passes.run import run_pass, watching

Shape = Any


def _inputs(shapes: tuple[Shape, ...], dtype: Any) -> list[jax.ShapeDtypeStruct]:
    """Stand-ins for inputs, each given as a shape or as an example array."""
    if not shapes:
        raise InputTypeError("give the shape of the input, with its batch axis")
    return [
        jax.eval_shape(lambda x: x, shape)
        if hasattr(shape, "dtype")
        else jax.ShapeDtypeStruct(_checked(shape), dtype)
        for shape in with_data_as_arrays(shapes, lists=False)
    ]


def _checked(shape: Any) -> tuple[int, ...]:
    if not isinstance(shape, tuple | list):
        raise InputTypeError(
            f"expected an input's shape, such as (1, 28, 28, 1); got {shape!r:.60}"
        )
    return tuple(checks.integer("a size", size, least=0) for size in shape)


def abstract_output(model: Any, shapes: tuple[Shape, ...], dtype: Any, watcher: Any = None) -> Any:
    """The shapes and types of the model's output in test mode, with no values computed."""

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
    """The shape of a model's output, found in test mode without computing any values.

    Args:
        model: A layer, or a function of arrays.
        *shapes: The shape of each input, with its batch axis. An example array may stand in for
            one.
        dtype: The type of inputs given as shapes. None means float32, or int32 for a model with an
            embedding.

    Returns:
        A shape. If the model returns several arrays, a shape in the place of each.

    Examples:
        >>> fl.outputsize(fl.Chain(fl.Conv((3, 3), 1, 4), fl.flatten), (1, 8, 8, 1))
        (1, 144)
    """
    return _shapes(abstract_output(model, shapes, dtype))


class _Table(str):
    """Text that shows as it is at a prompt."""

    def __repr__(self) -> str:
        return str(self)


def _aligned(rows: list[list[str]]) -> list[str]:
    """The table's lines, with three columns of text to the left and two of numbers to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<<>>", widths, strict=True)
        ).rstrip()
        for row in rows
    ]


def _memory(count: int) -> str:
    """A number of bytes, in the largest unit up to GiB that it fills."""
    power = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:.1f} {'KMG'[power - 1]}iB" if power else f"{count} B"


@public
def summary(model: Layer, *shapes: Shape, dtype: Any = None) -> str:
    """A table of the layers that run, with output shapes, parameters and their memory.

    Args:
        model: The layer to describe. It is run in test mode, without computing any values.
        *shapes: The shape of each input, with its batch axis. An example array may stand in for
            one.
        dtype: The type of inputs given as shapes. None means float32, or int32 for a model with an
            embedding.

    Returns:
        The table as a string, which shows as a table at a prompt too.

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

    result = str(_shapes(abstract_output(model, shapes, dtype, watch)))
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
    lines = _aligned(rows)
    buffers = sum(x.size for use, x in held if use.buffer)
    trainable = sum(arrays[index].size for index in form.trainable(arrays))
    frozen = sum(x.size for x in arrays) - trainable - buffers
    lines.append(f"{trainable:,} trainable, {frozen:,} frozen, {buffers:,} in buffers")
    return _Table("\n".join(lines))
