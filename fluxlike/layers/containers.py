"""Layers made of other layers and plain functions."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.core import checks, masks
from fluxlike.core.convert import as_array, is_foreign
from fluxlike.core.display import header
from fluxlike.core.edit import with_arrays
from fluxlike.core.errors import ShapeError, public
from fluxlike.core.layer import Layer, remake
from fluxlike.core.names import name_of
from fluxlike.core.passes import Bridge, under_transform
from fluxlike.core.paths import flatten
from fluxlike.core.place import WATCHER, place_of, set_place
from fluxlike.core.provenance import note_output
from fluxlike.core.tree import join
from fluxlike.core.walk import fields

Function = Callable[..., Any]
_FOLDED = (jnp.add, jnp.multiply, jnp.maximum, jnp.minimum, operator.add, operator.mul)


def takes_mask(f: Function) -> bool:
    try:
        return "mask" in inspect.signature(f.__call__ if isinstance(f, Layer) else f).parameters
    except (TypeError, ValueError):  # some built-in functions have no signature
        return False


def run(
    owner: Layer, path: str, f: Function, /, *inputs: Any, mask: Any = None, **options: Any
) -> Any:
    """Call a container's member, with the mask if it takes one, and errors that name it."""
    try:
        if mask is not None and takes_mask(f):
            options["mask"] = mask
        elif mask is not None and (isinstance(f, Layer) or name_of(f)):
            inputs = masks.tamed(inputs, mask)  # a function of the user's may want to see the NaN
        output = f(*inputs, **options)
    except Exception as error:
        place = place_of(error)
        if place is not None and place.within is f:
            set_place(error, owner, join(path, place.path), place.culprit)
        elif place is None or place.within is None:
            set_place(error, owner, path, header(f))
        raise
    if (
        not isinstance(f, Layer)
        and (watcher := WATCHER.get())
        and (scope := owner._blueprint.scope)
    ):
        watcher(join(scope.path, path), f, output)
    return note_output(f, output)


def _members(layers: tuple, named: dict[str, Function]) -> Any:
    if layers and named:
        raise TypeError("name all of the layers, or none of them")
    if len(layers) == 1 and isinstance(layers[0], list | tuple):
        raise TypeError("pass the layers one by one; unpack a list with *layers")
    for key, layer in named.items() or enumerate(layers):
        checks.function(f"layers.{key}", layer)
        if "." in str(key):
            raise ValueError(f"a layer's name cannot contain a dot, which separates paths: {key!r}")
    return named or layers


class _Series(Layer):
    """A container whose `layers` are a tuple, or a dict if they were named."""

    layers: Any

    def _items(self) -> list[tuple[str, Function]]:
        pairs = self.layers.items() if isinstance(self.layers, dict) else enumerate(self.layers)
        return [(f"layers.{key}", layer) for key, layer in pairs]

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Any]:
        return (layer for _, layer in self._items())

    def __getitem__(self, index: int | str | slice) -> Any:
        if isinstance(index, slice):
            return self._slice(index)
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

    def _slice(self, index: slice) -> Self:
        arrays, form = flatten(self)
        whole = form.slots()
        frozen = whole._blueprint.frozen
        if isinstance(whole.layers, dict):
            layers: Any = dict(list(whole.layers.items())[index])
        else:
            layers = whole.layers[index]
            # Arrays inside a partial are the container's own, and their paths are renumbered.
            frozen = {path for path in frozen if not path.startswith("layers.")} | {
                f"layers.{new}.{path.removeprefix(f'layers.{old}.')}"
                for new, old in enumerate(range(len(self))[index])
                for path in frozen
                if path.startswith(f"layers.{old}.")
            }
        part = remake(whole, fields(whole) | {"layers": layers}, frozen=frozenset(frozen))
        return with_arrays(part, arrays)


class Chain(_Series):
    """Calls layers and functions in order. Index it, slice it, iterate over it, or name its layers.

    `chain(x, mask=mask)` hands the mask to the layers that take one.

    Examples:
        >>> model = fl.Chain(encoder=fl.Dense(4, 2, fl.relu), decoder=fl.Dense(2, 4))
        >>> model[:1](jnp.ones((5, 4))).shape
        (5, 2)
        >>> model["decoder"]
        Dense(2, 4)  # 12 parameters
    """

    def __init__(self, /, *layers: Function, **named: Function) -> None:
        self.layers = _members(layers, named)

    def __call__(self, x: Any, *more: Any, mask: Any = None) -> Any:
        for path, layer in self._items():
            x, more = run(self, path, layer, x, *more, mask=mask), ()
        return x


@public
def activations(chain: Chain, x: Any, *, mask: Any = None) -> tuple:
    """The output of every layer of a chain.

    Examples:
        >>> [y.shape for y in fl.activations(fl.Chain(fl.Dense(4, 3), fl.Dense(3, 2)), jnp.ones(4))]
        [(3,), (2,)]
    """
    if not isinstance(chain, Chain):
        raise TypeError(f"activations takes a Chain, got {header(chain)}")
    return tuple(x := run(chain, path, layer, x, mask=mask) for path, layer in chain._items())


def _connect(owner: Any, *outputs: Any, mask: Any) -> Any:
    outputs = masks.tamed(outputs, mask)  # what skipped the layers still holds its padding
    if not any(owner.connection is known for known in _FOLDED):
        return run(owner, "connection", owner.connection, *outputs, mask=mask)
    return run(owner, "connection", lambda: functools.reduce(owner.connection, outputs))


class SkipConnection(Layer):
    """`connection(layer(x), x)`. With `jnp.add` it is a residual block.

    Examples:
        >>> fl.SkipConnection(lambda x: 2 * x, jnp.add)(jnp.ones(2)).tolist()
        [3.0, 3.0]
    """

    def __init__(self, layer: Function, connection: Function) -> None:
        self.layer = checks.function("layer", layer)
        self.connection = checks.function("connection", connection)

    def __call__(self, x: Any, *, mask: Any = None) -> Any:
        y = run(self, "layer", self.layer, x, mask=mask)
        return _connect(self, y, _like(x, y, mask), mask=mask)


def _like(x: Any, y: Any, mask: Any) -> Any:
    """An input that skips a layer, as an array that will not widen the layer's output."""
    if (isinstance(x, list | np.ndarray) or is_foreign(x)) and isinstance(y, jax.Array):
        with contextlib.suppress(TypeError):  # a table with text, for a connection of the user's
            x = as_array(x, mask=mask)
    both_float = all(
        isinstance(a, jax.Array) and jnp.issubdtype(a.dtype, jnp.floating) for a in (x, y)
    )
    return x.astype(y.dtype) if both_float else x


def _one_each(inputs: tuple, count: int) -> tuple:
    """One input for each of `count` layers. A single tuple counts as several inputs."""
    if len(inputs) == 1 and isinstance(inputs[0], tuple):
        inputs = inputs[0]
    if len(inputs) not in (1, count):
        raise ShapeError(f"expected 1 input, or {count}, one for each layer; got {len(inputs)}")
    return inputs * count if len(inputs) == 1 else inputs


class Parallel(_Series):
    """`connection(*outputs)` of layers that all get one input, or one input each.

    A single layer is applied to each of several inputs. `jnp.add`, `multiply`, `maximum` and
    `minimum` connect any number of outputs.

    Examples:
        >>> fl.Parallel(jnp.add, fl.Dense(3, 2), fl.Dense(4, 2))(jnp.ones(3), jnp.ones(4)).shape
        (2,)
    """

    def __init__(self, connection: Function, /, *layers: Function, **named: Function) -> None:
        self.connection = checks.function("connection", connection)
        self.layers = _some(_members(layers, named))

    def __call__(self, *inputs: Any, mask: Any = None) -> Any:
        items = self._items()
        if len(items) == 1:
            items *= len(inputs[0] if len(inputs) == 1 and isinstance(inputs[0], tuple) else inputs)
        pairs = zip(items, _one_each(inputs, len(items)), strict=True)
        return _connect(
            self, *(run(self, path, f, x, mask=mask) for (path, f), x in pairs), mask=mask
        )


def _some(layers: Any) -> Any:
    if not layers:
        raise ValueError("expected at least one layer")
    return layers


class Maxout(_Series):
    """The elementwise maximum of several layers' outputs for one input.

    Examples:
        >>> fl.Maxout(fl.Dense(3, 2), fl.Dense(3, 2))(jnp.ones((5, 3))).shape
        (5, 2)
    """

    def __init__(self, /, *layers: Function, **named: Function) -> None:
        self.layers = _some(_members(layers, named))

    def __call__(self, x: Any, *, mask: Any = None) -> jax.Array:
        outputs = [run(self, path, layer, x, mask=mask) for path, layer in self._items()]
        if len(shapes := {y.shape for y in outputs}) > 1:
            raise ShapeError(f"the layers' outputs must have one shape, got {sorted(shapes)}")
        return functools.reduce(jnp.maximum, outputs)


class PairwiseFusion(_Series):
    """Each layer after the first gets `connection(previous output, its own input)`.

    It takes one input for all, or one for each layer, and returns every layer's output.

    Examples:
        >>> [float(y) for y in fl.PairwiseFusion(jnp.add, jnp.square, jnp.square)(2.0, 1.0)]
        [4.0, 25.0]
    """

    def __init__(self, connection: Function, /, *layers: Function, **named: Function) -> None:
        self.connection = checks.function("connection", connection)
        self.layers = _some(_members(layers, named))

    def __call__(self, *inputs: Any, mask: Any = None) -> tuple:
        outputs: list[Any] = []
        for (path, layer), x in zip(self._items(), _one_each(inputs, len(self)), strict=True):
            fused = (
                _connect(self, outputs[-1], _like(x, outputs[-1], mask), mask=mask)
                if outputs
                else x
            )
            outputs.append(run(self, path, layer, fused, mask=mask))
        return tuple(outputs)


class Remat(Layer):
    """Computes a layer again for its gradient, instead of storing what is inside it.

    Results, random masks and buffers are those of the layer alone.

    Examples:
        >>> fl.Remat(fl.Dense(3, 2))(jnp.ones(3)).shape
        (2,)
    """

    def __init__(self, layer: Function) -> None:
        self.layer = checks.function("layer", layer)

    def __call__(self, *inputs: Any, mask: Any = None, **options: Any) -> Any:
        call = functools.partial(run, self, "layer", self.layer, *inputs, mask=mask, **options)
        if not under_transform():
            return call()
        bridge = Bridge()
        output, buffers = jax.checkpoint(lambda: bridge.call(call))()
        bridge.commit(buffers)
        return output
