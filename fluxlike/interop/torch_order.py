"""Where a model holds its features in another order than its PyTorch twin.

PyTorch flattens an image channel by channel and we flatten it pixel by pixel, and the two
`PixelShuffle`s read their channels in opposite orders. The weights beside such a step must be
permuted, so this module follows the data from layer to layer to find them.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from fluxlike import layers
from fluxlike.core import checks
from fluxlike.core.display import header
from fluxlike.core.errors import CheckpointError
from fluxlike.core.layer import Layer
from fluxlike.core.names import name_of
from fluxlike.core.paths import unknown_path
from fluxlike.core.tree import join, split
from fluxlike.core.walk import fields
from fluxlike.interop.torch_functions import channels_first
from fluxlike.layers.cells import Cell

Orders = dict[str, dict[int, np.ndarray]]  # for an array's path, the indices to take on an axis

CONVOLUTIONS = (layers.Conv, layers.CrossCor, layers.ConvTranspose)
_NORMS = (layers.BatchNorm, layers.InstanceNorm, layers.GroupNorm, layers.LayerNorm, layers.RMSNorm)
_PER_FEATURE = (*_NORMS, layers.Scale, layers.PReLU)
_ADAPTIVE = (layers.AdaptiveMaxPool, layers.AdaptiveMeanPool)
_RESIZERS = (*_ADAPTIVE, layers.MaxPool, layers.MeanPool, layers.Upsample)
_KEEP_ORDER = (*_RESIZERS, layers.Dropout, layers.AlphaDropout)
_JOINS = (jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, jnp.minimum)


class _Flow(NamedTuple):
    """What is known of the data between two layers.

    It is the model's `input`, `plain` features in PyTorch's order, an `image`, or a `flat` image.
    After code that cannot be looked into it is not `sure`, and `channels` are guesses.
    """

    kind: Literal["input", "plain", "image", "flat"]
    channels: tuple[int, ...] = ()
    sure: bool = True
    rank: int = 0
    makers: tuple[tuple[str, Any], ...] = ()  # the layers whose weights order the channels

    def blurred(self) -> "_Flow":
        return self._replace(sure=False, makers=()) if self.channels else self


_PLAIN = _Flow("plain")


def _is_pointwise(f: Any) -> bool:
    """Whether a function is a known one that treats all features of the last axis alike."""
    if isinstance(f, functools.partial):
        return "axis" not in f.keywords and _is_pointwise(f.func)
    name = name_of(f) or ""
    ours = getattr(f, "__module__", "") == layers.relu.__module__
    known = ours or name.startswith("jax.nn.") or f in (jnp.tanh, jnp.abs, jnp.exp, jnp.square)
    return known and name.rpartition(".")[2] not in ("glu", "logsumexp")


def _own_arrays(layer: Layer) -> dict[str, Any]:
    return {name: x for name, x in split(fields(layer))[1] if not isinstance(x, Layer)}


class _Tracer:
    def __init__(self, flattened: Mapping[str, int]) -> None:
        self.flattened = flattened
        self.orders: Orders = {}
        self.images: set[str] = set()
        self.doubts: dict[str, int] = {}
        self.readers: set[str] = set()

    def visit(self, node: Any, path: str, flow: _Flow) -> _Flow:
        """What comes out of a layer or function when `flow` goes in."""
        if not isinstance(node, Layer):
            return self._function(node, path, flow)
        if not type(node).__call__.__module__.startswith(f"{layers.__name__}."):
            return self._opaque(node, path, flow)
        if isinstance(node, layers.Chain):
            for name, item in node._items():
                flow = self.visit(item, join(path, name), flow)
            return flow
        if isinstance(node, layers.Remat | layers.WeightNorm | layers.SpectralNorm):
            return self.visit(node.layer, join(path, "layer"), flow)
        if isinstance(node, layers.SkipConnection | layers.Parallel | layers.Maxout):
            return self._branches(node, path, flow)
        if isinstance(node, layers.GlobalMaxPool | layers.GlobalMeanPool):
            return _PLAIN
        if isinstance(node, _KEEP_ORDER):
            return _PLAIN if isinstance(node, _ADAPTIVE) and max(node.size) == 1 else flow
        if isinstance(node, layers.PixelShuffle):
            return self._shuffle(node, path, flow)
        if isinstance(node, (*CONVOLUTIONS, layers.Dense, Cell, *_PER_FEATURE)):
            flow = self._weighted(node, path, flow)
            activation = getattr(node, "activation", layers.identity)
            return self.visit(activation, join(path, "activation"), flow)
        if isinstance(node, layers.Recurrence):
            self.visit(node.cell, join(path, "cell"), flow)
        elif isinstance(node, layers.Bidirectional | layers.PairwiseFusion):
            return self._opaque(node, path, flow)
        elif flow.kind == "flat" and flow.sure:
            raise _unreachable(path, node)
        return _PLAIN

    def _function(self, f: Any, path: str, flow: _Flow) -> _Flow:
        if getattr(f, "func", f) is channels_first:
            return _PLAIN
        if f is not layers.flatten:
            return flow if _is_pointwise(f) else self._opaque(f, path, flow)
        if flow.kind == "input":
            return _Flow("flat", sure=False)
        return _Flow("flat", flow.channels, flow.sure) if flow.kind == "image" else flow

    def _opaque(self, node: Any, path: str, flow: _Flow) -> _Flow:
        parts = split(fields(node) if isinstance(node, Layer) else node)[1]
        # Twice, because the order of assignment need not be the order of the calls.
        for _ in range(2):
            for name, part in parts:
                if isinstance(part, Layer):
                    flow = self.visit(part, join(path, name), flow.blurred())
            if flow.kind not in ("image", "flat"):
                break
        return flow.blurred()

    def _branches(self, node: Any, path: str, flow: _Flow) -> _Flow:
        skips, flow = isinstance(node, layers.SkipConnection), flow._replace(makers=())
        items = [("layer", node.layer)] if skips else node._items()
        ends = [self.visit(item, join(path, name), flow) for name, item in items] + [flow] * skips
        connection = getattr(node, "connection", jnp.maximum)
        flat = [end.kind == "flat" and end.sure for end in ends]
        known = any(connection is known for known in _JOINS)
        if any(flat) and not (known and len({end[:3] for end in ends}) == 1):
            raise _unreachable(path, node)
        widest = max(ends, key=lambda end: (end.sure, end.channels))._replace(makers=())
        if known:
            return widest if widest.channels else max(ends, key=lambda end: end.channels).blurred()
        counts = [count for end in ends for count in end.channels]
        joined = _Flow("image", (sum(counts), *counts), False) if counts else widest
        return self.visit(connection, join(path, "connection"), joined)

    def _weighted(self, node: Any, path: str, flow: _Flow) -> _Flow:
        if isinstance(node, CONVOLUTIONS):
            *kernel, narrow, wide = node.weight.shape
            outputs = narrow * node.groups if isinstance(node, layers.ConvTranspose) else wide
            return _Flow("image", (outputs,), True, len(kernel), ((path, node),))
        if not isinstance(node, _PER_FEATURE):
            name = "weight_input" if isinstance(node, Cell) else "weight"
            size, outputs = getattr(node, name).shape
            flow = self._read(path, [name], size, flow)
            if flow.kind != "image" or isinstance(node, Cell):
                return _PLAIN
            return flow._replace(channels=(outputs,), makers=((path, node),) * flow.sure)
        shape = node.shape if isinstance(node, _NORMS) else node.weight.shape
        if len(shape) > 1:
            if flow.kind == "image" and len(shape) == flow.rank + 1:
                self.images.add(path)
            return flow._replace(makers=())
        if shape == (1,):
            return flow
        if flow.kind == "input" and path not in self.flattened:
            return _Flow("image", shape, False) if isinstance(node, _NORMS[:3]) else flow
        if not _own_arrays(node) and not isinstance(node, layers.GroupNorm):
            return flow
        flow = self._read(path, list(_own_arrays(node)), shape[0], flow)
        if flow.kind == "flat" and flow.sure and isinstance(node, layers.GroupNorm):
            raise _unreachable(path, node)
        return flow._replace(makers=(*flow.makers, (path, node)) if flow.makers else ())

    def _read(self, path: str, names: list[str], size: int, flow: _Flow) -> _Flow:
        """Order the first axis of a layer's arrays as the `size` features that reach it."""
        self.readers.add(path)
        if path in self.flattened:
            count = checks.integer(f"flattened[{path!r}]", self.flattened[path])
            if size % count:
                raise ValueError(
                    f"{path} reads {size} features, which {count} channels cannot make"
                )
            flow = _Flow("flat", (count,))
        if flow.kind == "flat" and flow.sure:
            if size % flow.channels[0] == 0:  # or else the model cannot run, and will say why
                order = np.arange(size).reshape(flow.channels[0], -1).T.ravel()
                for name in names:
                    self.orders.setdefault(join(path, name), {})[0] = order
            return flow
        if flow.sure or size in flow.channels:
            return flow
        if not flow.channels:  # the flattened input, whose order matters if it is in colour
            if size > 3 and size == 3 * math.isqrt(size // 3) ** 2:
                self.doubts[path] = 3
        elif guesses := [count for count in flow.channels if count > 1 and size % count == 0]:
            self.doubts[path] = guesses[0]
        elif flow.kind == "flat":
            self.doubts[path] = 1
        return flow._replace(kind="flat") if path in self.doubts else _PLAIN

    def _shuffle(self, node: Any, path: str, flow: _Flow) -> _Flow:
        block = node.factor**flow.rank
        if node.factor == 1 or flow.rank == 1:  # the two orders are the same
            return flow._replace(channels=tuple(n // block for n in flow.channels), makers=())
        count = flow.channels[0] if flow.makers else 0
        if not count or any(count // getattr(x, "groups", 1) % block for _, x in flow.makers):
            raise CheckpointError(
                f"{path}: {header(node)} reads its channels in another order than PyTorch's, and "
                "the weights that make them cannot be reordered from here. Put it in one Chain "
                "with its convolution, whose groups must hold whole pixels, or use from_torch"
            )
        cube = np.arange(count).reshape(-1, *[node.factor] * flow.rank)
        order = cube.transpose(0, *range(flow.rank, 0, -1)).ravel()
        for place, maker in flow.makers:
            for name, array in _own_arrays(maker).items():
                axis = array.ndim - 1 - (array.ndim > 1 and isinstance(maker, layers.ConvTranspose))
                self.orders.setdefault(join(place, name), {})[axis] = order[: array.shape[axis]]
        return _Flow("image", (count // block,), True, flow.rank)


def _unreachable(path: str, node: Any) -> CheckpointError:
    return CheckpointError(
        f"{path}: {header(node)} gets a flattened image, which PyTorch orders by channel and "
        "flatten by pixel, and no reordering of weights makes up for that here. Put "
        "`lambda x: jnp.moveaxis(x, -1, 1)` before flatten, and give the layers that read its "
        "features 1 in flattened="
    )


def reorderings(model: Any, flattened: Mapping[str, int]) -> tuple[Orders, set[str]]:
    """The permutations of a model's arrays, and the layers whose arrays are shaped as images."""
    tracer = _Tracer(flattened)
    tracer.visit(model, "", _Flow("input"))
    for path in flattened.keys() - tracer.readers:
        raise unknown_path(path, sorted(tracer.readers))
    if tracer.doubts:
        raise CheckpointError(
            f"{', '.join(tracer.doubts)} may read a flattened image, which PyTorch orders by "
            "channel and we by pixel, but the model does not show how many channels it has. Say "
            f"so with flattened={dict(flattened) | tracer.doubts} (a guess), or give 1 for a "
            "layer whose features already come in PyTorch's order"
        )
    return tracer.orders, tracer.images
