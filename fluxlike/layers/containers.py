"""Layers made of other layers and plain functions."""

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.compiling.plain_calls import compiled
from fluxlike.core.errors import InputError, InputTypeError, ShapeError
from fluxlike.core.layer import Layer
from fluxlike.editing.rewrite import sliced
from fluxlike.inputs import checks, masks
from fluxlike.inputs.convert import as_array, is_foreign
from fluxlike.inputs.origins import Origins
from fluxlike.layers.routing import Caller, Function, run
from fluxlike.passes.transforms import checkpointed

# Functions of two arguments, which as a connection are folded over any number of outputs.
_FOLDED = (jnp.add, jnp.multiply, jnp.maximum, jnp.minimum, operator.add, operator.mul)


def _members(layers: tuple, named: dict[str, Function]) -> Any:
    if layers and named:
        raise InputTypeError("name all of the layers, or none of them")
    if len(layers) == 1 and isinstance(layers[0], list | tuple):
        raise InputTypeError("pass the layers one by one; unpack a list with *layers")
    for key, layer in named.items() or enumerate(layers):
        checks.function(f"layers.{key}", layer)
        if "." in str(key):
            raise InputError(f"a layer's name cannot contain a dot, which separates paths: {key!r}")
    return named or layers


class _Series(Layer):
    """A container whose `layers` are a tuple, or a dict if they were named."""

    layers: Any
    _is_series = True  # a plain call of a long one compiles each layer apart

    def _items(self) -> list[tuple[str, Function]]:
        pairs = self.layers.items() if isinstance(self.layers, dict) else enumerate(self.layers)
        return [(f"layers.{key}", layer) for key, layer in pairs]

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Any]:
        return (layer for _, layer in self._items())

    def __getitem__(self, index: int | str | slice) -> Any:
        if isinstance(index, slice):
            return sliced(self, "layers", index)
        if not isinstance(index, str):
            if not -len(self) <= index < len(self):
                raise IndexError(
                    f"there is no layer {index}: this {type(self).__name__} has {len(self)}"
                )
            return list(self)[index]
        if not isinstance(self.layers, dict) or index not in self.layers:
            names = list(self.layers) if isinstance(self.layers, dict) else "none"
            raise KeyError(f"no layer is named {index!r}; the names are {names}")
        return self.layers[index]


class Chain(_Series):
    """Calls layers and functions in order. Index it, slice it, iterate over it, or name its layers.

    Args:
        *layers: Layers or plain functions. Each gets the output of the one before.
        **named: The same by name, instead of by position. They run in the order written.

    Examples:
        >>> model = fl.Chain(encoder=fl.Dense(4, 2, fl.relu), decoder=fl.Dense(2, 4))
        >>> model[:1](jnp.ones((5, 4))).shape
        (5, 2)
        >>> model["decoder"]
        Dense(2, 4)  # 12 parameters
    """

    def __init__(self, /, *layers: Function, **named: Function) -> None:
        self.layers = _members(layers, named)

    @compiled
    def __call__(self, x: Any, *more: Any, mask: Any = None, **keywords: Any) -> Any:
        """Run the layers in order.

        Args:
            x: The first layer's input.
            *more: Further inputs, for the first layer only.
            mask: Booleans over the input's leading axes, such as `(N, T)`, that are True where an
                item counts. It is handed to the layers that take `mask`.
            **keywords: Each is handed to the layers that name it. A layer with `**kwargs` gets
                those that a layer inside it names. A keyword that none takes is an error; `mask` is
                not.

        Returns:
            The last layer's output.
        """
        call, inputs = Caller(self, mask, keywords), (x, *more)
        for path, layer in self._items():
            x = call(path, layer, *inputs)
            inputs = (x,)
        return x


def _folding(connection: Function, outputs: tuple) -> Function:
    """A function that folds a connection over the outputs, and has its name in errors."""

    def fold() -> Any:
        try:
            return functools.reduce(connection, outputs)
        except (TypeError, ValueError) as error:
            if "incompatible shapes" not in str(error).lower():
                raise
        shapes = " and ".join(str(np.shape(y)) for y in outputs)
        raise ShapeError(
            f"cannot join the shapes {shapes}. Make the branches give one shape; check their "
            "sizes, strides and padding"
        )

    fold.__name__ = connection.__name__
    return fold


def _connect(call: Caller, connection: Function, *outputs: Any) -> Any:
    # What skipped the layers still holds its padding.
    outputs = masks.zero_unsafe_padding(outputs, call.mask)
    if any(connection is known for known in _FOLDED):
        return call("connection", _folding(connection, outputs))
    return call("connection", connection, *outputs)


class SkipConnection(Layer):
    """`connection(layer(x), x)`. With `jnp.add` it is a residual block.

    Args:
        layer: The layer or function that the input also goes around.
        connection: A function or layer of two arguments: the layer's output, and then the input.

    Examples:
        >>> fl.SkipConnection(lambda x: 2 * x, jnp.add)(jnp.ones(2)).tolist()
        [3.0, 3.0]
    """

    def __init__(self, layer: Function, connection: Function) -> None:
        self.layer = checks.function("layer", layer)
        self.connection = checks.function("connection", connection)

    @compiled
    def __call__(self, x: Any, *, mask: Any = None, **keywords: Any) -> Any:
        """Run the layer, and join its output with its input.

        Args:
            x: The input of both `layer` and `connection`.
            mask: Booleans over the input's leading axes, such as `(N, T)`, that are True where an
                item counts. It is handed to the layers that take `mask`.
            **keywords: Each is handed to the layers that take it, as in `Chain`.

        Returns:
            `connection(layer(x), x)`.
        """
        call = Caller(self, mask, keywords)
        y = call("layer", self.layer, x)
        return _connect(call, self.connection, y, _like(x, y, mask))


def _like(x: Any, y: Any, mask: Any) -> Any:
    """An input that skips a layer, as an array that will not widen the layer's output."""
    if (isinstance(x, list | np.ndarray) or is_foreign(x)) and isinstance(y, jax.Array):
        with contextlib.suppress(TypeError):  # a table with text, for a connection of the user's
            x = as_array(x, mask=mask)
    both_float = all(
        isinstance(a, jax.Array) and jnp.issubdtype(a.dtype, jnp.floating) for a in (x, y)
    )
    return x.astype(y.dtype) if both_float else x


def _unpacked(inputs: tuple) -> tuple:
    """A single tuple counts as several inputs."""
    return inputs[0] if len(inputs) == 1 and isinstance(inputs[0], tuple) else inputs


def _one_each(inputs: tuple, count: int) -> tuple:
    """One input for each of `count` layers."""
    inputs = _unpacked(inputs)
    if len(inputs) not in (1, count):
        raise ShapeError(f"expected 1 input, or {count}, one for each layer; got {len(inputs)}")
    return inputs * count if len(inputs) == 1 else inputs


class Parallel(_Series):
    """`connection(*outputs)` of layers that all get one input, or one input each.

    Args:
        connection: A function or layer that gets each output as one argument. `jnp.add`,
            `multiply`, `maximum` and `minimum` connect any number of outputs.
        *layers: The branches, which are layers or plain functions. A single one is applied to each
            of several inputs.
        **named: The same by name, instead of by position.

    Examples:
        >>> fl.Parallel(jnp.add, fl.Dense(3, 2), fl.Dense(4, 2))(jnp.ones(3), jnp.ones(4)).shape
        (2,)
    """

    def __init__(self, connection: Function, /, *layers: Function, **named: Function) -> None:
        self.connection = checks.function("connection", connection)
        self.layers = _some(_members(layers, named))

    @compiled
    def __call__(self, *inputs: Any, mask: Any = None, **keywords: Any) -> Any:
        """Run every branch, and connect their outputs.

        Args:
            *inputs: One input for all the layers, or one for each. A single tuple counts as several
                inputs.
            mask: Booleans over the input's leading axes, such as `(N, T)`, that are True where an
                item counts. It is handed to the layers that take `mask`.
            **keywords: Each is handed to the layers that take it, as in `Chain`.

        Returns:
            What `connection` returns.
        """
        call, items = Caller(self, mask, keywords), self._items()
        if len(items) == 1:
            items *= len(_unpacked(inputs))
        pairs = zip(items, _one_each(inputs, len(items)), strict=True)
        return _connect(call, self.connection, *(call(path, f, x) for (path, f), x in pairs))


def _some(layers: Any) -> Any:
    if not layers:
        raise InputError("expected at least one layer")
    return layers


class Maxout(_Series):
    """The elementwise maximum of several layers' outputs for one input.

    Args:
        *layers: Layers or plain functions whose outputs have one shape.
        **named: The same by name, instead of by position.

    Examples:
        >>> fl.Maxout(fl.Dense(3, 2), fl.Dense(3, 2))(jnp.ones((5, 3))).shape
        (5, 2)
    """

    def __init__(self, /, *layers: Function, **named: Function) -> None:
        self.layers = _some(_members(layers, named))

    @compiled
    def __call__(self, x: Any, *, mask: Any = None, **keywords: Any) -> jax.Array:
        """Run every layer, and keep the largest value at each place.

        Args:
            x: The input that every layer gets.
            mask: Booleans over the input's leading axes, such as `(N, T)`, that are True where an
                item counts. It is handed to the layers that take `mask`.
            **keywords: Each is handed to the layers that take it, as in `Chain`.

        Returns:
            An array with the shape of one layer's output.
        """
        call = Caller(self, mask, keywords)
        outputs = [call(path, layer, x) for path, layer in self._items()]
        if len(shapes := {y.shape for y in outputs}) > 1:
            raise ShapeError(f"the layers' outputs must have one shape, got {sorted(shapes)}")
        return functools.reduce(jnp.maximum, outputs)


class PairwiseFusion(_Series):
    """Each layer after the first gets `connection(previous output, its own input)`.

    Args:
        connection: A function or layer of those two arguments.
        *layers: Layers or plain functions, in the order in which they run.
        **named: The same by name, instead of by position.

    Examples:
        >>> [float(y) for y in fl.PairwiseFusion(jnp.add, jnp.square, jnp.square)(2.0, 1.0)]
        [4.0, 25.0]
    """

    def __init__(self, connection: Function, /, *layers: Function, **named: Function) -> None:
        self.connection = checks.function("connection", connection)
        self.layers = _some(_members(layers, named))

    @compiled
    def __call__(self, *inputs: Any, mask: Any = None, **keywords: Any) -> tuple:
        """Run the layers in order, joining an input in before each but the first.

        Args:
            *inputs: One input for all the layers, or one for each. A single tuple counts as several
                inputs.
            mask: Booleans over the input's leading axes, such as `(N, T)`, that are True where an
                item counts. It is handed to the layers that take `mask`.
            **keywords: Each is handed to the layers that take it, as in `Chain`.

        Returns:
            A tuple with every layer's output.
        """
        call = Caller(self, mask, keywords)
        outputs: list[Any] = []
        for (path, layer), x in zip(self._items(), _one_each(inputs, len(self)), strict=True):
            if outputs:
                x = _connect(call, self.connection, outputs[-1], _like(x, outputs[-1], mask))
            outputs.append(call(path, layer, x))
        return tuple(outputs)


class Remat(Layer):
    """Computes a layer again for its gradient, instead of storing what is inside it.

    This trades time for memory, and is what PyTorch calls activation checkpointing. Results, random
    masks, buffers and recorded values are those of the layer alone.

    Args:
        layer: The layer or function to compute again.

    Examples:
        >>> fl.Remat(fl.Dense(3, 2))(jnp.ones(3)).shape
        (2,)
    """

    def __init__(self, layer: Function) -> None:
        self.layer = checks.function("layer", layer)

    @compiled
    def __call__(self, *inputs: Any, mask: Any = None, **options: Any) -> Any:
        """Call the wrapped layer.

        Args:
            *inputs: The layer's inputs.
            mask: Handed to the layer if it takes `mask`.
            **options: All are handed to the layer.

        Returns:
            The layer's output.
        """
        call = functools.partial(run, self, "layer", self.layer, *inputs, mask=mask, **options)
        origins = Origins()
        return origins.outside(checkpointed(lambda: origins.inside(call())))
