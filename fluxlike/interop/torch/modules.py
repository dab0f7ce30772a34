"""`from_torch`: a tree of PyTorch's standard modules as a model that takes our layout."""

import contextlib
import copy
import functools
import sys
from collections.abc import Iterator
from typing import Any, Literal

import jax
import numpy as np

from fluxlike import layers
from fluxlike.core.errors import InputError, InputTypeError, ShapeError, public, warn
from fluxlike.core.layer import Layer, remake
from fluxlike.core.tree import join
from fluxlike.core.walk import fields
from fluxlike.editing.casts import f32
from fluxlike.editing.freeze import freeze
from fluxlike.interop.torch.functions import TiedOutput, channels_first, channels_last, reshape_axes
from fluxlike.interop.torch.keys import to_numpy
from fluxlike.interop.torch.layers import Step, chained, counterpart, with_keyword
from fluxlike.interop.torch.standard import Inexact, check_standard, is_module, kind_of

# How our array differs from PyTorch's tensor: its axis 1 is last, its first two axes are swapped,
# or not at all. An "unknown" input is an image if it turns out to have four axes or more.
Layout = Literal["channels", "time", "same", "unknown"]

_TOLERANCE = 1e-4  # relative to a layer's largest output
_RECURRENT = ("RNN", "LSTM", "GRU")
_SEQUENCES = (*_RECURRENT, "MultiheadAttention", "TransformerEncoderLayer", "TransformerEncoder")
_CELLS = ("RNNCell", "LSTMCell", "GRUCell")
_PER_POSITION = ("Linear", "Bilinear", "LayerNorm", "RMSNorm", "Embedding")
_SHUFFLES = ("PixelShuffle", "PixelUnshuffle")
_SPATIAL = ("Upsample", *_SHUFFLES)
_ALONG_AN_AXIS = {"Softmax": layers.softmax, "LogSoftmax": layers.logsoftmax, "GLU": layers.glu}


def _leaves(module: Any) -> Iterator[Any]:
    if kind_of(module)[0] != "Sequential":
        yield module
        return
    for child in module:
        yield from _leaves(child)


def _needs(module: Any) -> tuple[Layout | None, int | None]:
    """The layout in which a module's counterpart works, and the number of axes, where fixed."""
    kind, rank = kind_of(module)
    if kind in _SEQUENCES:
        first = next((m.batch_first for m in module.modules() if hasattr(m, "batch_first")), True)
        return "same" if first else "time", 3
    if kind in (*_PER_POSITION, *_CELLS, "EmbeddingBag"):
        return "same", None
    if (kind, rank) in (("BatchNorm", 1), ("Dropout", 2)):  # these also take (N, features)
        return "channels", None
    if rank or kind in _SHUFFLES:
        return "channels", (rank or 2) + 2
    per_channel = kind in ("BatchNorm", "GroupNorm", "FeatureAlphaDropout", "Upsample")
    return "channels" if per_channel or getattr(module, "num_parameters", 1) != 1 else None, None


def _input_layout(module: Any) -> Layout:
    needs = [(leaf, _needs(leaf)[0]) for leaf in _leaves(module)]
    if any(layout == "time" for _, layout in needs):
        return "time"
    for leaf, layout in needs:
        if kind_of(leaf)[0] in ("Flatten", "Unflatten"):
            break
        if layout and len(getattr(leaf, "normalized_shape", ())) < 2:
            return layout
    return "unknown"


def _depends_on_rounding(step: Step) -> bool:
    if not isinstance(step, layers.Upsample) or step.mode != "nearest":
        return False
    # 41 is the first whole number n for which n * (1 / n) < 1 in float32.
    return step.scale is None or not np.isin(step.scale, range(41)).all()


def _in_ours(x: np.ndarray, layout: Layout) -> np.ndarray:
    if layout == "channels" and x.ndim > 2:
        return np.moveaxis(x, 1, -1)
    return x.swapaxes(0, 1) if layout == "time" and x.ndim > 1 else x


def _in_theirs(x: np.ndarray, layout: Layout) -> np.ndarray:
    return np.moveaxis(x, -1, 1) if layout == "channels" and x.ndim > 2 else _in_ours(x, layout)


@contextlib.contextmanager
def _naming(path: str, module: Any) -> Iterator[None]:
    try:
        yield
    except Inexact as error:
        name = f"{type(module).__name__}({module.extra_repr()})"
        place = f"module {path}, " if path else ""
        raise InputError(
            f"cannot convert {place}{name}: {error}. trace_torch takes any module, as it is"
        ) from None


class _Converter:
    """A walk over modules in the order in which they run, with the data between them."""

    def __init__(self, module: Any, example: Any) -> None:
        self.torch = sys.modules["torch"]
        self.layout = _input_layout(module)
        self.ndim: int | None = None
        self.is_image = self.layout == "channels"  # whether the output should be channels last
        self.is_pooled = False  # whether all spatial axes have size 1
        self.remaining = len(list(_leaves(module)))  # the modules still to convert
        self.counterparts: dict[int, list[Step]] = {}
        self.owners: dict[int, tuple[str, Any]] = {}
        self.inputs: list[np.ndarray] = []  # the example so far, in PyTorch's layout
        if example is not None:
            parts = example if isinstance(example, tuple) else (example,)
            self._settle(np.ndim(parts[0]) if isinstance(parts[0], list) else parts[0].ndim)
            self.inputs = [
                to_numpy(x) if self.torch.is_tensor(x) else _in_theirs(np.asarray(x), self.layout)
                for x in parts
            ]

    def _settle(self, ndim: int) -> None:
        self.ndim = ndim
        if self.layout == "unknown":
            self.is_image = ndim > 3
            self.layout = "channels" if self.is_image else "same"

    def convert(self, module: Any, path: str) -> Step:
        with _naming(path, module):
            check_standard(module)
            if kind_of(module)[0] != "Sequential":
                return self._leaf(module, path)
        # named_children would skip the second use of a module.
        parts = {name: self.convert(x, join(path, name)) for name, x in module._modules.items()}
        numbered = all(map(str.isdecimal, parts))
        return layers.Chain(*parts.values()) if numbered else layers.Chain(**parts)

    def _leaf(self, module: Any, path: str) -> Step:
        self.remaining -= 1
        kind, before = kind_of(module)[0], self.layout
        if self.remaining and kind in (*_RECURRENT, "MultiheadAttention", "LSTMCell"):
            raise Inexact("it returns a tuple, which the next module cannot take. Make it the last")
        if kind in _ALONG_AN_AXIS:
            steps = self._along_an_axis(module, kind)
        elif kind in ("Flatten", "Unflatten"):
            steps = self._reshape(module, kind)
        else:
            steps = self._prepare(module) + self._counterpart(module, path)
            self._advance(module, kind, steps[-1])
            if not self.inputs and _depends_on_rounding(steps[-1]):
                raise Inexact(
                    "PyTorch finds the nearest pixel in float32, which for some sizes gives its "
                    "neighbour. Pass an example of the size that you will use, to have it checked"
                )
        if not self.remaining and self.is_image and self.layout == "same":
            steps += self._arrange("channels")
        step = chained(steps)
        if self.inputs:
            self._compare(module, step, before)
        return step

    def _counterpart(self, module: Any, path: str) -> list[Step]:
        """A module that is used twice gives one layer, used twice."""
        if id(module) not in self.counterparts:
            self.counterparts[id(module)] = counterpart(module, self.ndim)
            for name, tensor in module.named_parameters(path):
                first, owner = self.owners.setdefault(id(tensor), (name, module))
                if first != name and not self._tie(owner, module, name.rpartition(".")[2]):
                    raise Inexact(
                        f"{first} and {name} are one tensor, but would become two arrays. If they "
                        "may move apart, give one an nn.Parameter of its own first"
                    )
        return self.counterparts[id(module)]

    def _tie(self, first: Any, second: Any, name: str) -> bool:
        """Make a later module's counterpart use an earlier one's array, if there is a way."""
        one, other = (self.counterparts[id(module)][-1] for module in (first, second))
        if first is second or getattr(first, name, None) is not getattr(second, name, 0):
            return False
        kinds = type(one), type(other)
        if kinds[0] is kinds[1] and hasattr(one, name):
            self.counterparts[id(second)][-1] = remake(
                other, fields(other) | {name: getattr(one, name)}
            )  # type: ignore[type-var]
        elif kinds == (layers.Embedding, layers.Dense) and name == "weight":
            bias = other.bias  # type: ignore[attr-defined]
            tied = TiedOutput(one.weight, bias)  # type: ignore[attr-defined]
            frozen = [n for n, tensor in second.named_parameters() if not tensor.requires_grad]
            self.counterparts[id(second)][-1] = freeze(tied, *frozen) if frozen else tied
        else:
            return False
        return True

    def _arrange(self, layout: Layout) -> list[Step]:
        """The step, if one is needed, that brings the data into a layout."""
        old = self.layout
        if (old == "time") != (layout == "time"):
            raise Inexact(
                "it would mix time with the batch, beside a module with batch_first=False. "
                "Convert the two parts apart"
            )
        self.layout = layout
        if old == "unknown":
            return [] if layout == "channels" else [functools.partial(channels_first, min_ndim=4)]
        if old == layout or (self.ndim or 3) < 3:
            return []
        return [channels_last if layout == "channels" else channels_first]

    def _prepare(self, module: Any) -> list[Step]:
        """The steps that give a module's counterpart the layout that it needs."""
        (layout, ndim), kind = _needs(module), kind_of(module)[0]
        if layout is None:
            return []
        if ndim and self.ndim not in (None, ndim):
            raise Inexact(
                f"it gets {self.ndim} axes, not a batch with {ndim}. Give the input a batch axis, "
                "and pass it as the example"
            )
        width = len(getattr(module, "normalized_shape", [0]))  # how many last axes it works on
        if self.layout == "time" and kind in _PER_POSITION and width == 1:
            return []
        self.ndim = ndim or self.ndim
        if ndim or kind in _SPATIAL:
            self.is_image = layout == "channels"
        self.is_image |= width > 2 and self.layout == "unknown"
        return self._arrange(layout)

    def _advance(self, module: Any, kind: str, step: Step) -> None:
        """Note what a module does to the number of axes and to their sizes."""
        if kind == "Embedding":
            self.ndim = self.ndim and self.ndim + 1
        if isinstance(step, layers.GlobalMeanPool | layers.GlobalMaxPool):
            self.is_pooled = True
        elif _needs(module)[0] and kind not in ("BatchNorm", "Dropout", "PReLU"):
            self.is_pooled = False

    def _along_an_axis(self, module: Any, kind: str) -> list[Step]:
        steps, axis = self._prepare(module), getattr(module, "dim", 1)  # Softmax2d has no dim
        if self.ndim:
            implicit = 0 if self.ndim in (1, 3) else 1  # PyTorch's choice for dim=None
            axis = implicit if axis is None else axis % self.ndim
            # The one axis of size 2 shows where our layout puts that axis.
            marked = np.empty([1 + (i == axis) for i in range(self.ndim)])
            axis = _in_ours(marked, self.layout).shape.index(2)
            axis = -1 if axis == self.ndim - 1 else axis
        elif (self.layout, axis) == ("channels", 1):
            axis = -1
        elif axis is None or (self.layout != "same" and axis != -1):
            raise Inexact("its axis depends on the input's number of axes. Pass an example")
        elif self.layout == "channels" or (self.layout == "unknown" and self.remaining):
            steps += self._arrange("same")
        return [*steps, with_keyword(_ALONG_AN_AXIS[kind], -1, axis=axis)]

    def _reshape(self, module: Any, kind: str) -> list[Step]:
        if kind == "Flatten":
            first, last, shape = module.start_dim, module.end_dim, (-1,)
        else:
            first, last, shape = module.dim, module.dim, tuple(module.unflattened_size)
        ndim, pooled, self.is_pooled = self.ndim, self.is_pooled, False
        if ndim:
            first, last = first % ndim, -1 if last % ndim == ndim - 1 else last % ndim
        if (kind, first, last) == ("Flatten", 1, -1):
            steps = self._arrange("same")
            self.ndim, self.is_image = 2, False
            return [*([] if pooled else steps), layers.flatten]
        steps = self._arrange("same")
        self.is_image = len(shape) > 2 if first == 1 else self.is_image and first > 1
        if ndim:
            self.ndim = ndim + len(shape) - (last % ndim - first + 1)
            last = first if kind == "Unflatten" else last
        return [*steps, functools.partial(reshape_axes, first=first, last=last, shape=shape)]

    def _run(self, module: Any) -> np.ndarray:
        """PyTorch's output for the example so far, from a copy in test mode and float32."""
        twin = copy.deepcopy(module).cpu().float().eval()
        kinds = {"f": np.float32, "V": np.float32, "i": np.int64, "u": np.int64}
        inputs = [x.astype(kinds.get(x.dtype.kind, x.dtype)) for x in self.inputs]
        if kind_of(module)[0] == "MultiheadAttention":
            inputs = (inputs + inputs[-1:] * 2)[:3]
        try:
            with self.torch.no_grad():
                output = twin(*map(self.torch.from_numpy, inputs))
        except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
            raise Inexact(
                f"PyTorch cannot run it on the example, which arrives with shape "
                f"{self.inputs[0].shape}: {error}. A tensor is read in PyTorch's layout, and any "
                "other array in ours"
            ) from None
        return to_numpy(output[0] if isinstance(output, tuple) else output)

    def _compare(self, module: Any, step: Step, before: Layout) -> None:
        theirs = self._run(module)
        expected = _in_ours(theirs, self.layout)
        try:
            with jax.default_matmul_precision("highest"):
                output = f32(step)(*(_in_ours(x, before) for x in self.inputs))
        except ShapeError as error:
            raise Inexact(f"its counterpart refuses the example: {error}") from None
        actual = np.asarray(jax.device_get(output[0] if isinstance(output, tuple) else output))
        if actual.shape != expected.shape:
            raise Inexact(
                f"it is the first to differ, with shape {actual.shape} for {expected.shape}"
            )
        limit = _TOLERANCE * np.abs(expected[np.isfinite(expected)]).max(initial=0.01)
        if (wrong := ~np.isclose(actual, expected, 0, limit, equal_nan=True)).any():
            raise Inexact(
                "it is the first to differ from PyTorch on the example, by up to "
                f"{np.abs(actual[wrong] - expected[wrong]).max():.2g}. Write it as a fluxlike.Layer"
            )
        self.inputs, self.ndim = [theirs], theirs.ndim


@public
def from_torch(module: Any, example: Any = None) -> Any:
    """Convert a standard PyTorch layer, or a tree of `nn.Sequential`s of them, with its weights.

    The model takes and gives our layout: the batch comes first and the channels last, as in
    `(N, H, W, C)`. For a module with its own `forward`, see `trace_torch`.

    Args:
        module: A standard layer of `torch.nn`, or an `nn.Sequential` of them, which may be nested.
        example: A batch on which each layer is compared with PyTorch's: a tensor in PyTorch's
            layout, or another array in ours. A tuple is several arguments. It also shows the
            number of axes, which saves steps that would move the channels just in case. With
            None, nothing is compared.

    Returns:
        A fluxlike layer, for which `model(x)` equals the module's output in `eval()` mode. A
        `Sequential` becomes a `Chain` with the same indices or names. Recurrent layers and
        attention give their output alone, without a state or attention weights.

    Raises:
        ValueError: Names the first module that cannot be converted exactly, or that differs.

    Examples:
        >>> from torch import nn
        >>> fl.from_torch(nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.GELU()))
        Chain(
            CrossCor((3, 3), 3, 8, pad=1),  # 224 parameters
            gelu_erf,
        )                                   # 224 parameters
    """
    if not is_module(module):
        raise InputTypeError(
            f"from_torch takes a torch.nn.Module, got {type(module).__name__}. "
            "For a state dict or a file, build the model and use load_torch"
        )
    converter = _Converter(module, example)
    time_first = converter.layout == "time"
    model = converter.convert(module, "")
    if time_first:
        warn(
            "the module has batch_first=False, but the model takes and gives the batch first, "
            "(N, T, features). Swap your data's first two axes, or set batch_first=True"
        )
    return model if isinstance(model, Layer) else layers.Chain(model)
