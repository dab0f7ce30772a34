"""A module's graph in one mode, with as many free sizes as it allows."""

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from fluxlike.interop.aten.rules import RULES
from fluxlike.interop.aten.sizes import value_of
from fluxlike.interop.torch.trace.export import ROOT, export
from fluxlike.interop.torch.trace.formulas import Sizes
from fluxlike.interop.torch.trace.operators import name_of
from fluxlike.interop.torch.trace.reference import FixedDraws, agree
from fluxlike.interop.torch.trace.subject import Refusal, Subject, as_numpy

aten = torch.ops.aten
Tensors = Sequence[torch.Tensor]
_SIZES = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)
_DOUBLES = (torch.float64, torch.complex128)
_BY_VALUE = (
    "a shape or a branch depends on a tensor's values, as with x[mask], nonzero, item() or "
    "`if x.any()`, and compiled code cannot do that. Use torch.where, and keep the shapes fixed"
)


def is_size(node: torch.fx.Node) -> bool:
    return isinstance(node.meta.get("val"), _SIZES)


def path_of(target: str) -> str:
    """A path in an exported graph, as one in the user's module."""
    return target.removeprefix(ROOT).removeprefix(".")


class Capture:
    """An exported graph, and what must be known to run it."""

    def __init__(self, subject: Subject, training: bool, tensors: Tensors, free: Any) -> None:
        self.subject, self.training, self.tensors = subject, training, tensors
        self.program, self.output = export(subject, training, tensors, free)
        graph, signature = self.program.graph, self.program.graph_signature
        self.specs = dict(
            zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True)
        )
        self.inputs = [n for n, spec in self.specs.items() if spec.kind is InputKind.USER_INPUT]
        self.returned = list(zip(signature.output_specs, graph.output_node().args[0], strict=True))
        self.results = [n for spec, n in self.returned if spec.kind is OutputKind.USER_OUTPUT]
        self.writes = {path_of(s.target): n for s, n in self.returned if s.target is not None}
        self.nodes = self._needed()
        self._check()
        values = [node.meta["val"] for node in self.inputs]
        self.sizes = Sizes(dict(zip(subject.names, values, strict=True)))
        self.conditions = self.sizes.conditions()
        self.formulas = {
            size: self.sizes.formula(size.meta["val"])
            for node in self.nodes
            for size in filter(is_size, node.all_input_nodes)
        }
        self.may_be_one = self._may_be_one()

    def _needed(self) -> list[torch.fx.Node]:
        """The operators that the results, the buffers and the module's own checks depend on."""
        needed, nodes = {node for _, node in self.returned}, []
        for node in reversed(self.program.graph.nodes):
            if node in needed or node.target is aten._assert_async.msg:
                needed.update(() if is_size(node) else node.all_input_nodes)
                nodes += [node] if node.op == "call_function" and not is_size(node) else []
        return nodes[::-1]

    def _check(self) -> None:
        buffers = dict(self.subject.module.named_buffers(remove_duplicate=False))
        for path in self.writes:
            if path not in buffers:
                raise Refusal(
                    f"it writes to {path}, which is not a buffer. Use register_buffer, or "
                    "constrain a parameter with torch.nn.utils.parametrize"
                )
            if not self.training:
                raise Refusal(
                    f"it writes to {path} in eval() mode, where a model never changes. Pass that "
                    "state in and out, or write it under `if self.training:`"
                )
        if any(node.meta.get("unbacked_bindings") for node in self.program.graph.nodes):
            raise Refusal(_BY_VALUE)
        for node in self.nodes:
            if node.target is aten.as_strided.default:
                x = node.args[0].meta["val"]
                if not x.is_contiguous() or x.storage_offset() != 0:
                    raise Refusal("it calls as_strided on a view; pass that a contiguous copy")

    def missing(self) -> set[str]:
        """The operators that have no rule."""
        targets = {node.target for node in self.nodes} - {operator.getitem}
        return set(map(name_of, targets)) - RULES.keys()

    def has_doubles(self) -> bool:
        """Whether it computes in float64. Python's numbers come as that, but with no axes."""
        values = (node.meta.get("val") for node in self.nodes)
        return any(torch.is_tensor(x) and x.ndim and x.dtype in _DOUBLES for x in values)

    def _example_sizes(self) -> dict[str, int]:
        return {
            formula: size
            for formulas, tensor in zip(self.sizes.shapes, self.tensors, strict=True)
            for formula, size in zip(formulas, tensor.shape, strict=True)
            if isinstance(formula, str)
        }

    def _may_be_one(self) -> list[str]:
        """The sizes at which the graph is right for 1, which PyTorch assumes that none is."""
        holds = functools.cache(self._holds_at_one)
        # A mask's batch may have a name of its own, and yet be 1 only when the input's is.
        firsts = [shape[0] for shape in self.sizes.shapes if shape]
        batches = tuple(name for name in self.sizes.names if name in firsts)
        return [n for n in self.sizes.names if holds((n,)) or (n in batches and holds(batches))]

    def _holds_at_one(self, names: tuple[str, ...]) -> bool:
        sizes = self._example_sizes()
        if not all(value_of(test, sizes | dict.fromkeys(names, 2)) for test in self.conditions):
            return False
        sizes |= dict.fromkeys(names, 1)
        tensors = [
            tensor[tuple(slice(value_of(formula, sizes)) for formula in formulas)].contiguous()
            for formulas, tensor in zip(self.sizes.shapes, self.tensors, strict=True)
        ]
        # An index may now be out of range, as a graph's edges are when one node is left.
        zeroed = [x * 0 if x.dtype in (torch.int32, torch.int64) else x for x in tensors]
        answers = (self._agrees(inputs) for inputs in (tensors, zeroed))
        return next((answer for answer in answers if answer is not None), False)

    def _agrees(self, tensors: Tensors) -> bool | None:
        """Whether the graph gives what the module does, or None if either fails."""
        with contextlib.suppress(Exception), self.subject.borrowed(self.training), torch.no_grad():
            with FixedDraws():
                returned = self.program.graph_module(*self._arguments(tensors))
                found, pattern = self.subject.call(self.subject.module, tensors)
            buffers = {path: self.subject.module.get_buffer(path) for path in self.writes}
            expected = [*buffers.values(), *found.values()]  # the order of an exported graph
            pairs = zip(map(as_numpy, returned), map(as_numpy, expected), strict=True)
            return pattern == self.output and all(
                agree(*pair, self.subject.floats) for pair in pairs
            )
        return None

    def _arguments(self, tensors: Tensors) -> Iterator[torch.Tensor]:
        given = dict(zip(self.inputs, tensors, strict=True))
        for node in self.specs:
            yield given[node] if node in given else self.held(node)

    def held(self, placeholder: torch.fx.Node) -> torch.Tensor:
        """A parameter, a buffer or a constant, as it was when it was exported."""
        target = self.specs[placeholder].target
        held = (
            self.program.state_dict if target in self.program.state_dict else self.program.constants
        )
        return held[target].detach().cpu()


def _free_axes_to_try(tensors: Tensors) -> list[tuple[tuple[int, ...], ...]]:
    """Choices of free axes, from the most to none."""
    choices = (
        [x.ndim for x in tensors],
        [1 if x.ndim > 3 else x.ndim for x in tensors],  # with images of one size
        [1 for _ in tensors],
        [0 for _ in tensors],
    )
    axes = (
        tuple(
            tuple(axis for axis, size in enumerate(x.shape[:count]) if size > 1)
            for x, count in zip(tensors, counts, strict=True)
        )
        for counts in choices
    )
    return list(dict.fromkeys(axes))


def _with_most_free_axes(subject: Subject, training: bool, tensors: Tensors) -> Capture:
    *choices, fixed = _free_axes_to_try(tensors)
    for free in choices:
        try:
            return Capture(subject, training, tensors, free)
        except Refusal:
            raise
        except Exception:  # if the free sizes are not the cause, the last attempt shows what is
            continue
    try:
        return Capture(subject, training, tensors, fixed)
    except Refusal:
        raise
    except GuardOnDataDependentSymNode as error:
        raise Refusal(_BY_VALUE) from error
    except Exception as error:
        raise Refusal(f"torch.export fails on it: {str(error).strip().splitlines()[0]}") from error


def doubled(tensors: Tensors) -> Tensors | None:
    """A batch of one as a batch of two, since PyTorch fixes any size that is 1."""
    if tensors[0].shape[:1] != (1,):
        return None
    # The rows differ, so that a batch has a variance.
    return [
        torch.cat([x, x / 2 if x.is_floating_point() else x]) if x.shape[:1] == (1,) else x
        for x in tensors
    ]


def capture(subject: Subject, training: bool) -> Capture:
    for path, part in subject.module.named_modules() if training else ():
        if getattr(part, "track_running_stats", False) and getattr(part, "momentum", 0) is None:
            raise Refusal(f"{path or 'it'} has momentum=None; give it a number, such as 0.1")
    if tensors := doubled(subject.example):
        with contextlib.suppress(Refusal):
            result = _with_most_free_axes(subject, training, tensors)
            batch = result.sizes.shapes[0][0]
            if isinstance(batch, str) and (training or batch in result.may_be_one):
                return result
    return _with_most_free_axes(subject, training, subject.example)
