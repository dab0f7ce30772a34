"""Where a model holds its features in another order than its twin in PyTorch or Flux.

PyTorch flattens and unflattens an image channel by channel, and we pixel by pixel; and the two
`PixelShuffle`s read their channels in opposite orders. The weights beside such a step must be
permuted, so this module follows the data from layer to layer to find them.

Flux's column-major `(W, H, C, N)` is PyTorch's row-major `(N, C, H, W)`, value for value. So what
this module says of PyTorch holds for Flux too.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from fluxlike import layers
from fluxlike.core.display import header
from fluxlike.core.errors import CheckpointError, InputError
from fluxlike.core.layer import Layer
from fluxlike.core.names import name_of
from fluxlike.core.paths import unknown_path
from fluxlike.core.tree import join, split
from fluxlike.core.walk import fields
from fluxlike.inputs import checks
from fluxlike.interop.torch.functions import channels_first
from fluxlike.layers.cells import Cell

Orders = dict[str, dict[int, np.ndarray]]  # for an array's path, the indices to take on an axis

CONVOLUTIONS = (layers.Conv, layers.CrossCor, layers.ConvTranspose)
CHANNEL_NORMS = (layers.BatchNorm, layers.InstanceNorm, layers.GroupNorm)
_NORMS = (*CHANNEL_NORMS, layers.LayerNorm, layers.RMSNorm)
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
    probe: np.ndarray | None = None  # where the functions since those have put each feature

    def after_unknown_code(self) -> "_Flow":
        return self._replace(sure=self.sure and not self.channels, makers=(), probe=None)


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


def _pixel_order(size: int, channels: int) -> np.ndarray:
    """For each value of an image in our order, its place in PyTorch's."""
    return np.arange(size).reshape(channels, -1).T.ravel()


def _probed(f: Any, flow: _Flow) -> _Flow:
    """Follow a `Dense` layer's outputs through a function, if that only rearranges them."""
    features = np.arange(flow.makers[0][1].weight.shape[1])
    try:
        moved = np.asarray(f(jnp.asarray(features[None] if flow.probe is None else flow.probe)))
    except Exception:  # it expects other shapes, so it is not a plain reshape of these features
        return _PLAIN
    return flow._replace(probe=moved) if np.array_equal(np.sort(moved, None), features) else _PLAIN


class _Walk:
    """A walk along the data's way through a model, which notes the weights to permute."""

    def __init__(self, flattened: Mapping[str, int], library: str) -> None:
        self.flattened, self.library = flattened, library
        self.orders: Orders = {}
        self.images: set[str] = set()
        self.ambiguous: dict[str, None] = {}  # the layers that may read a flattened image
        self.readers: set[str] = set()
        self.counts: list[int] = []  # the channels of each convolution so far
        self.width = 0  # the number of outputs of the latest layer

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
            raise _unreachable(path, node, self.library)
        return _PLAIN

    def _function(self, f: Any, path: str, flow: _Flow) -> _Flow:
        if getattr(f, "func", f) is channels_first:
            return _PLAIN
        if f is layers.flatten and flow.kind == "input":
            return _Flow("flat", sure=False)
        if f is layers.flatten and flow.kind == "image":
            return _Flow("flat", flow.channels, flow.sure)
        if _is_pointwise(f) or (f is layers.flatten and flow.kind == "flat"):
            return flow
        if flow.kind == "plain" and flow.makers and not split(f)[1]:
            return _probed(f, flow)
        return self._opaque(f, path, flow)

    def _opaque(self, node: Any, path: str, flow: _Flow) -> _Flow:
        """Code that cannot be looked into may call its layers in any order, on anything."""
        parts = split(fields(node) if isinstance(node, Layer) else node)[1]
        children = [(join(path, name), part) for name, part in parts if isinstance(part, Layer)]
        flow, start = flow.after_unknown_code(), len(self.counts) - bool(flow.channels)
        for place, child in children:
            flow = self.visit(child, place, flow).after_unknown_code()
            if flow.kind == "plain" and len(self.counts) > start:  # the image may go around it
                flow = _Flow("image", (self.width,), False)
        if flow.channels:  # the layer that reads the last image may have been assigned first
            counts, again = self.counts, flow
            for place, child in children:
                self.counts = []
                again = self.visit(child, place, again).after_unknown_code()
            self.counts = counts
        return flow

    def _branches(self, node: Any, path: str, flow: _Flow) -> _Flow:
        skips, flow = isinstance(node, layers.SkipConnection), flow._replace(makers=(), probe=None)
        items = [("layer", node.layer)] if skips else node._items()
        ends = [self.visit(item, join(path, name), flow) for name, item in items]
        if skips:
            ends.append(flow)
        connection = getattr(node, "connection", jnp.maximum)
        known = any(connection is f for f in _JOINS)
        flat = any(end.kind == "flat" and end.sure for end in ends)
        alike = len({(end.kind, end.channels, end.sure) for end in ends}) == 1
        if flat and not (known and alike):
            raise _unreachable(path, node, self.library)
        joined = max(ends, key=lambda end: end.channels)._replace(makers=(), probe=None)
        if known:
            return joined if all(end.sure for end in ends) else joined.after_unknown_code()
        if counts := [count for end in ends for count in end.channels]:
            joined = _Flow("image", (sum(counts), *counts), False)
        return self.visit(connection, join(path, "connection"), joined)

    def _weighted(self, node: Any, path: str, flow: _Flow) -> _Flow:
        if isinstance(node, CONVOLUTIONS):
            *kernel, narrow, wide = node.weight.shape
            if flow.probe is not None and flow.probe.ndim == len(kernel) + 2:
                order = _pixel_order(flow.probe.size, flow.probe.shape[-1])
                self._reorder_outputs(flow, order[flow.probe.argsort(None)])
            self.width = narrow * node.groups if isinstance(node, layers.ConvTranspose) else wide
            self.counts.append(self.width)
            return _Flow("image", (self.width,), True, len(kernel), ((path, node),))
        if isinstance(node, Cell):
            self._read(path, ["weight_input"], len(node.weight_input), flow)
            self.width = len(node.weight_hidden)
            return _PLAIN
        if isinstance(node, layers.Dense):
            flow = self._read(path, ["weight"], len(node.weight), flow)
            self.width = node.weight.shape[1]
            if flow.kind != "image":
                return _Flow("plain", makers=((path, node),))
            makers = ((path, node),) if flow.sure else ()
            return flow._replace(channels=(self.width,), makers=makers)
        shape = node.shape if isinstance(node, _NORMS) else node.weight.shape
        if len(shape) > 1:
            if flow.kind == "image" and len(shape) == flow.rank + 1:
                self.images.add(path)
            return flow._replace(makers=())
        if shape == (1,) or (flow.probe is not None and flow.probe.ndim > 2):
            return flow
        if flow.kind == "input" and path not in self.flattened:
            return _Flow("image", shape, False) if isinstance(node, CHANNEL_NORMS) else flow
        if not _own_arrays(node) and not isinstance(node, layers.GroupNorm):
            return flow
        flow = self._read(path, list(_own_arrays(node)), shape[0], flow)
        if flow.kind == "flat" and flow.sure and isinstance(node, layers.GroupNorm):
            raise _unreachable(path, node, self.library)
        return flow._replace(makers=(*flow.makers, (path, node)) if flow.makers else ())

    def _read(self, path: str, names: list[str], size: int, flow: _Flow) -> _Flow:
        """Order the first axis of a layer's arrays as the `size` features that reach it."""
        self.readers.add(path)
        if path in self.flattened:
            count = checks.integer(f"flattened[{path!r}]", self.flattened[path])
            if size % count:
                raise InputError(
                    f"{path} reads {size} features, which {count} channels cannot make"
                )
            flow = _Flow("flat", (count,))
        if flow.kind == "flat" and flow.sure:
            if size % flow.channels[0] == 0:  # or else the model cannot run, and will say why
                order = _pixel_order(size, flow.channels[0])
                for name in names:
                    self.orders.setdefault(join(path, name), {})[0] = order
            return flow
        if flow.sure or size in flow.channels:
            return flow
        if not flow.channels:  # the flattened input, whose order matters if it is in colour
            if size > 3 and size == 3 * math.isqrt(size // 3) ** 2:
                self.ambiguous[path] = None
        elif flow.kind == "flat" or any(
            n > 1 and size % n == 0 for n in (*flow.channels, *self.counts)
        ):
            self.ambiguous[path] = None
        return flow._replace(kind="flat") if path in self.ambiguous else _PLAIN

    def _shuffle(self, node: Any, path: str, flow: _Flow) -> _Flow:
        block = node.factor**flow.rank
        if node.factor == 1 or flow.rank == 1:  # the two orders are the same
            return flow._replace(channels=tuple(n // block for n in flow.channels), makers=())
        count = flow.channels[0] if flow.makers and flow.channels else 0
        if not count or any(count // getattr(x, "groups", 1) % block for _, x in flow.makers):
            otherwise = ", or use from_torch" if self.library == "PyTorch" else ""
            raise CheckpointError(
                f"{path}: {header(node)} reads its channels in another order than "
                f"{self.library}'s, and the weights that make them cannot be reordered from here. "
                "Put it in one Chain with its convolution, whose groups must hold whole "
                f"pixels{otherwise}"
            )
        cube = np.arange(count).reshape(-1, *[node.factor] * flow.rank)
        self._reorder_outputs(flow, cube.transpose(0, *range(flow.rank, 0, -1)).ravel())
        return _Flow("image", (count // block,), True, flow.rank)

    def _reorder_outputs(self, flow: _Flow, order: np.ndarray) -> None:
        for place, maker in flow.makers:
            for name, array in _own_arrays(maker).items():
                # Outputs are on the last axis, but a transposed kernel has them before its inputs.
                is_transposed = array.ndim > 1 and isinstance(maker, layers.ConvTranspose)
                axis = array.ndim - (2 if is_transposed else 1)
                self.orders.setdefault(join(place, name), {})[axis] = order[: array.shape[axis]]


def _unreachable(path: str, node: Any, library: str) -> CheckpointError:
    return CheckpointError(
        f"{path}: {header(node)} gets a flattened image, which {library} orders by channel and "
        "flatten by pixel, and no reordering of weights makes up for that here. Put "
        "`lambda x: jnp.moveaxis(x, -1, 1)` before flatten, and give the layers that read its "
        "features 1 in flattened="
    )


def reorderings(model: Any, flattened: Mapping[str, int], library: str) -> tuple[Orders, set[str]]:
    """The permutations of a model's arrays, and the layers whose arrays are shaped as images.

    `library` is where the weights come from, for messages.
    """
    walk = _Walk(flattened, library)
    walk.visit(model, "", _Flow("input"))
    if unread := flattened.keys() - walk.readers:
        raise unknown_path(min(unread, key=str), sorted(walk.readers))
    if walk.ambiguous:
        asked = ", ".join(
            f"{path!r}: {flattened.get(path, '...')}" for path in (*flattened, *walk.ambiguous)
        )
        raise CheckpointError(
            f"{', '.join(walk.ambiguous)} may read a flattened image, which {library} orders by "
            "channel and we by pixel, but the model does not show how many channels it has. Say "
            f"so with flattened={{{asked}}}: the channels of the image that is flattened, or 1 "
            f"for a layer whose features already come in {library}'s order"
        )
    return walk.orders, walk.images


def reordered(array: np.ndarray, path: str, orders: Orders) -> np.ndarray:
    """The array for a path, with its features in our order."""
    place, _, name = path.rpartition(".")
    like = join(place, "layer.weight") if name == "gain" else path
    for axis, order in orders.get(like, {}).items():
        array = array.take(order, axis) if array.shape[axis] == len(order) else array
    return array
