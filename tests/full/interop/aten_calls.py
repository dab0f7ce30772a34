"""Calls of ATen operators, collected by running PyTorch's own test samples as a trace would."""

import collections
import contextlib
import itertools
import random
import warnings

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from fluxlike.interop.aten.rules import RULES

aten = torch.ops.aten
DECOMPOSITIONS = dict(torch.export.default_decompositions().materialize())
# The arguments on devices and memory, which no rule takes.
DROPPED = {"layout", "device", "pin_memory", "memory_format", "non_blocking", "generator"}
_MOST_VALUES = 4000


def operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def name_of(op):
    return str(op).removeprefix("aten.").removesuffix(".default")


def tensors_in(value):
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def mapped(function, value, kind=torch.Tensor):
    """A value with `function` applied to each tensor in it, in the order of `tensors_in`."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {key: mapped(function, item, kind) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [mapped(function, item, kind) for item in value]
    return value


def by_name(op, args, kwargs):
    """A call's arguments as a rule takes them: in the schema's order, with the defaults."""
    schema = op._schema.arguments
    given = dict(zip((a.name for a in schema), args, strict=False)) | kwargs
    return {a.name: given.get(a.name, _default(a)) for a in schema if a.name not in DROPPED}


def _default(argument):
    """A schema gives a default type as its number, which is 4 for int64."""
    return (
        torch.int64
        if (argument.name, argument.default_value) == ("dtype", 4)
        else argument.default_value
    )


@contextlib.contextmanager
def quietly():
    """PyTorch warns of much that its samples do on purpose."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def in_pytorch(name, arguments):
    """An operator's results, as a list."""
    op = operator(name)
    positional = [arguments[a.name] for a in op._schema.arguments if _is_positional(a, arguments)]
    keywords = dict(list(arguments.items())[len(positional) :])
    with quietly():
        return tensors_in(op(*positional, **keywords))


def _is_positional(argument, arguments):
    return not argument.kwarg_only and argument.name in arguments


class Recorder(TorchDispatchMode):
    """Notes each different call, and looks inside the operators that have no rule."""

    def __init__(self):
        super().__init__()
        self.calls = collections.defaultdict(dict)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, kwargs = name_of(op), kwargs or {}
        arguments = by_name(op, args, kwargs)
        if all(map(_is_plain, tensors_in(arguments))):
            key = repr(mapped(lambda x: (x.shape, x.dtype), arguments))
            if key not in self.calls[name]:
                self.calls[name][key] = mapped(_copy, arguments)
        if name not in RULES:
            with self:
                result = DECOMPOSITIONS.get(op, op.decompose)(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return op(*args, **kwargs)

    def run(self, function, *args, **kwargs):
        # In this mode, composite operators such as `linear` arrive whole.
        with torch.inference_mode(), self:
            function(*args, **kwargs)


def _is_plain(x):
    is_known = x.dtype not in (torch.complex32, torch.uint64) and x.layout == torch.strided
    return is_known and x.numel() <= _MOST_VALUES and x.device.type == "cpu"


def _copy(x):
    return x.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)


def from_samples(most):
    """The calls that PyTorch's samples make, by operator, with `most` samples of each function."""
    recorder = Recorder()
    with quietly():
        from torch.testing._internal.common_methods_invocations import op_db

        for info, dtype in itertools.product(op_db, (torch.float32, torch.int64)):
            if dtype not in info.supported_dtypes("cpu"):
                continue
            torch.manual_seed(0)
            samples = list(info.sample_inputs("cpu", dtype))
            count = min(most if dtype.is_floating_point else most // 4 + 1, len(samples))
            for sample in random.Random(info.name).sample(samples, count):
                # Some decompositions take only the stand-ins for tensors that a trace gives them.
                with contextlib.suppress(Exception):
                    recorder.run(info.op, sample.input, *sample.args, **sample.kwargs)
    return {name: list(calls.values()) for name, calls in recorder.calls.items()}


def from_code(lines):
    """The calls that some expressions make, by operator."""
    recorder = Recorder()
    torch.manual_seed(0)
    names = {"torch": torch, "F": F, "aten": aten, "r": torch.randn, "t": torch.tensor}
    names["i"] = lambda *shape, below=5: torch.randint(below, shape)
    with quietly():
        for line in lines:
            recorder.run(eval, line, names)
    return {name: list(calls.values()) for name, calls in recorder.calls.items()}
