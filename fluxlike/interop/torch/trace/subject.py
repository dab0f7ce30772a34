"""A module and its example, as a function of tensors that can be run without leaving a mark."""

import contextlib
import copy
import inspect
import itertools
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from fluxlike.core.errors import InputError, InputTypeError
from fluxlike.core.tree import is_array, join
from fluxlike.inputs.convert import from_foreign
from fluxlike.interop.aten.patterns import Pattern, filled, pattern_of

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)


class Refusal(InputError):
    """The module does something that a trace cannot keep, whichever sizes are free."""


def as_torch(array: Any) -> torch.Tensor:
    """A tensor of its own on the CPU."""
    if torch.is_tensor(array):
        return array.detach().to("cpu", copy=True).contiguous()
    array = np.array(array)
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(array)


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    return np.array(from_foreign(tensor.resolve_conj().resolve_neg()))


def has_gradient(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _example_tensor(value: Any, floats: torch.dtype) -> torch.Tensor:
    """NumPy's and JAX's default types become those that PyTorch's modules expect."""
    tensor = as_torch(value)
    if torch.is_tensor(value):
        return tensor
    expected = {torch.float64: floats, torch.int32: torch.int64}
    if floats is not torch.float64:
        expected[torch.complex128] = torch.complex64
    return tensor.to(expected.get(tensor.dtype, tensor.dtype))


class Subject:
    """What is being traced."""

    def __init__(self, module: torch.nn.Module, args: tuple, keywords: dict[str, Any]) -> None:
        self.module = module
        parameters = inspect.signature(module.forward).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._by_position = [*names, *(f"input_{i}" for i in range(len(names), len(args)))]
        del self._by_position[len(args) :]
        given = dict(zip(self._by_position, args, strict=True))
        if twice := given.keys() & keywords:
            raise InputTypeError(f"the example has {min(twice)} both by position and by name")
        # What the example gave by name may later come by position, if the module allows that.
        more = itertools.takewhile(keywords.__contains__, names[len(args) :])
        self.positional = [*self._by_position, *more]
        found: dict[str, Any] = {}
        self.inputs = {
            name: pattern_of(value, name, lambda x: torch.is_tensor(x) or is_array(x), found)
            for name, value in (given | keywords).items()
        }
        if not found:
            raise InputTypeError(
                "trace_torch needs an example with a tensor: trace_torch(module, x)"
            )
        types = [p.dtype.to_real() for p in module.parameters() if has_gradient(p)]
        self.floats = max(types or [torch.float32], key=types.count)
        self.names = list(found)
        self.example = [_example_tensor(value, self.floats) for value in found.values()]

    def call(self, module: Callable[..., Any], tensors: Sequence[Any]) -> tuple[dict, Pattern]:
        """The output's tensors by name, and its pattern. The module gets copies to write to."""
        copies = [tensor.clone() for tensor in tensors]
        given = {name: filled(pattern, copies) for name, pattern in self.inputs.items()}
        args = [given.pop(name) for name in self._by_position]
        output = module(*args, **given)
        found: dict[str, torch.Tensor] = {}
        return found, pattern_of(output, "output", torch.is_tensor, found)

    @contextlib.contextmanager
    def borrowed(self, training: bool) -> Iterator[None]:
        """The module in a mode, on the CPU, with nothing frozen. Afterwards it is as it was."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.autocast("cpu", enabled=False))
            stack.enter_context(torch.random.fork_rng(devices=[]))
            # That path is taken only without gradients, and gives other values at padded places.
            mha = torch.backends.mha
            stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
            mha.set_fastpath_enabled(False)
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            tensors: dict[int, torch.Tensor] = {}
            for part in self.module.modules():
                for holder in (vars(part), *vars(part).values()):
                    if isinstance(holder, dict | list):
                        stack.callback(_refill, holder, copy.copy(holder))
                held = (*part.parameters(False), *part.buffers(False), *vars(part).values())
                tensors |= {id(x): x for x in held if torch.is_tensor(x)}
            for tensor in tensors.values():
                stack.callback(setattr, tensor, "data", tensor.data)
                tensor.data = tensor.detach().to("cpu", copy=True)
            for parameter in filter(has_gradient, self.module.parameters()):
                stack.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_()
            self.module.train(training)
            yield

    def python_state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """What a graph cannot hold: the states of random generators, and numbers, by name."""
        attributes = {
            join(path, name): value
            for path, part in self.module.named_modules()
            for name, value in vars(part).items()
            if name != "training"  # a trace has each mode
        }
        generators: dict = {k: x for k, x in attributes.items() if isinstance(x, _GENERATORS)}
        generators |= {"Python's random": random.getstate(), "np.random": np.random.get_state()}
        numbers = {k: x for k, x in attributes.items() if isinstance(x, int | float | np.number)}
        return _pickled(generators), _pickled(numbers)


def _pickled(values: dict[str, Any]) -> dict[str, bytes]:
    return {name: pickle.dumps(value) for name, value in values.items()}


def _refill(holder: Any, content: Any) -> None:
    """In place, since others may refer to the holder, as the handle of a hook does."""
    if isinstance(holder, list):
        holder[:] = content
    else:
        holder.clear()
        holder.update(content)
