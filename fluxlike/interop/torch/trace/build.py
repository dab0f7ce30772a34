"""The steps from a module to a layer: capture, record, verify and assemble."""

import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import torch

from fluxlike.core.arrays import narrow
from fluxlike.core.errors import InputError, warn
from fluxlike.core.layer import Layer, assemble
from fluxlike.core.tree import join
from fluxlike.interop.aten.layer import TorchModule, TorchPart
from fluxlike.interop.aten.program import VERSION, TracedProgram
from fluxlike.interop.torch.trace.capture import Capture, capture, doubled
from fluxlike.interop.torch.trace.operators import type_name
from fluxlike.interop.torch.trace.record import Recorder
from fluxlike.interop.torch.trace.subject import Refusal, Subject, as_numpy
from fluxlike.interop.torch.trace.verify import verify

_LARGEST_CONSTANT = 1 << 22  # bytes
_RESERVED = {"_description", "_program", "full_precision", *Layer.__slots__}
_NORMS = ("BatchNorm", "InstanceNorm", "GroupNorm")  # which stay in float32, as ours do


def traced(module: torch.nn.Module, args: tuple, keywords: dict[str, Any]) -> TorchModule:
    subject, failure = Subject(module, args, keywords), None
    name = type(module).__name__
    with jax.default_device(jax.devices("cpu")[0]):
        try:
            _check_python_state(subject, False)
            captures = [capture(subject, False)]
            try:
                _check_python_state(subject, True)
                captures.append(capture(subject, True))
            except Refusal as error:
                failure = error
            _check_rules(captures if captures[0].missing() else [])
            draft = _Draft(subject, captures)
            draft.add(captures[0])
        except Refusal as error:
            raise InputError(f"{name} cannot be traced: {error}") from error.__cause__
        try:
            if failure:
                raise failure
            _check_rules(captures)
            draft.add(captures[1])
        except Refusal as error:
            message = draft.data["train"] = f"{name} cannot be traced in train() mode: {error}"
            if module.training:
                fix = "If it is for inference alone, trace module.eval()"
                raise InputError(f"{message}. {fix}") from error.__cause__
            warn(f"{message}. It runs in test mode only")
    if isinstance(draft.data["train"], dict):
        _check_one_mode(subject)
    return draft.layer()


def _check_python_state(subject: Subject, training: bool) -> None:
    """Run the module, to show its own errors, and what changes where a trace does not look."""
    with subject.borrowed(training), torch.no_grad():
        generators, numbers = subject.python_state()
        try:
            subject.call(subject.module, subject.example)
        except Exception as error:
            if not training:
                error.add_note("Raised by the module itself, on the example")
                raise
            if not doubled(subject.example):  # one row may be too few for a norm
                raise Refusal(f"it fails on the example: {error}") from error
        new_generators, new_numbers = subject.python_state()
    for name in generators:
        if generators[name] != new_generators[name]:
            raise Refusal(f"it draws from {name}, which a trace would freeze. Use torch.rand")
    for name in numbers:
        if numbers[name] != new_numbers.get(name):
            raise Refusal(
                f"it changes the number {name}, which a trace would hold fixed. If only its first "
                "call does, call it once before tracing. Else pass the number in as a tensor, or "
                "keep it in a buffer that is written under `if self.training:`"
            )


def _check_rules(captures: list[Capture]) -> None:
    if missing := sorted({name for graph in captures for name in graph.missing()}):
        raise Refusal(
            f"there is no rule for {', '.join(missing)}. Write those with other operators"
        )


def _check_one_mode(subject: Subject) -> None:
    """Refuse a module that trains while a part of it has been put in `eval()` mode."""
    in_eval = {path for path, part in subject.module.named_modules() if not part.training}
    with subject.borrowed(True):
        parts = subject.module.named_modules()
        switched = [path for path, part in parts if part.training and path in in_eval]
    if switched and "" not in in_eval:
        raise InputError(
            f"{switched[0]} is in eval() mode while the module trains, which a trace does not "
            "keep. Call module.train() or module.eval() first. Then, if that part is to rest in "
            f"training, use testmode(model, {switched[0]!r})"
        )


def _description(module: torch.nn.Module) -> str:
    return f"{type(module).__name__}({' '.join(module.extra_repr().split())})"


def _own_tensors(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from module.named_parameters(recurse=False, remove_duplicate=False)
    yield from module.named_buffers(recurse=False, remove_duplicate=False)


class _Draft:
    """A model's arrays, and its program so far."""

    def __init__(self, subject: Subject, captures: list[Capture]) -> None:
        self.module = module = subject.module
        parts = dict(module.named_modules(remove_duplicate=False))
        tensors = {join(path, k): x for path, part in parts.items() for k, x in _own_tensors(part)}
        # A buffer that is not in the state dict becomes a constant, so `state` loads back.
        kept = {*module.state_dict(), *(path for graph in captures for path in graph.writes)}
        paths: dict[int, list[str]] = {}
        for path, tensor in tensors.items():
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            if path in kept or is_parameter or tensor.nbytes > _LARGEST_CONSTANT:
                paths.setdefault(id(tensor), []).append(path)
        self.aliases = {path: group for group in paths.values() for path in group}
        self.arrays: dict[str, np.ndarray] = {}
        for first, *others in paths.values():
            self.arrays |= dict.fromkeys([first, *others], narrow(as_numpy(tensors[first]), first))
        has_doubles = subject.floats is torch.float64 or any(map(Capture.has_doubles, captures))
        if has_doubles and jax.dtypes.canonicalize_dtype(float) != np.float64:
            warn("the module's float64 becomes float32. To keep it, set jax_enable_x64")
        self.data: dict[str, Any] = {
            "version": VERSION,
            "positional": subject.positional,
            "inputs": subject.inputs,
            "parts": {path: _description(part) for path, part in parts.items() if path},
            "floats": type_name(subject.floats),
            "constants": [],
            "test": None,
            "train": None,
        }

    def add(self, graph: Capture) -> None:
        """Record a graph and verify it, unless it is the test graph again."""
        mode = "train" if graph.training else "test"
        recorded = Recorder(graph, self.aliases, self.data["constants"]).graph()
        if json.dumps(recorded) != json.dumps(self.data["test"]):
            self.data[mode] = recorded
            program = TracedProgram(json.dumps(self.data))
            verify(program, getattr(program, mode), graph, self.arrays)

    def layer(self) -> TorchModule:
        moved = {id(array): array for array in self.arrays.values()}
        moved = {key: jax.device_put(array) for key, array in moved.items()}
        arrays = {path: moved[id(array)] for path, array in self.arrays.items()}
        return _part(self.module, "", arrays, json.dumps(self.data, separators=(",", ":")))


def _part(module: torch.nn.Module, path: str, arrays: dict[str, Any], program: str = "") -> Any:
    own = {name: tensor for name, tensor in _own_tensors(module) if join(path, name) in arrays}
    attributes: dict[str, Any] = {name: arrays[join(path, name)] for name in own}
    for name, child in module._modules.items():  # `named_children` leaves out repeats
        if child is not None:
            attributes[name] = _part(child, join(path, name), arrays)
    if taken := attributes.keys() & _RESERVED:
        raise InputError(f"a layer uses the name {join(path, min(taken))} itself; rename it")
    is_parameter = {name: isinstance(x, torch.nn.Parameter) for name, x in own.items()}
    attributes["buffers"] = tuple(name for name in own if not is_parameter[name])
    attributes["full_precision"] = any(
        norm in kind.__name__ for kind in type(module).__mro__ for norm in _NORMS
    )
    attributes["_description"] = description = _description(module)
    frozen = frozenset(
        name for name, x in own.items() if is_parameter[name] and not x.requires_grad
    )
    if program:
        attributes["_program"] = program
    kind = TorchModule if program else TorchPart
    return assemble(kind, attributes, frozen=frozen, arguments={"module": description})
