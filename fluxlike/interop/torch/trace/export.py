"""One run of `torch.export`, with what it would lose marked or rewritten first."""

import contextlib
import functools
import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, cast

import sympy
import torch
from torch.overrides import TorchFunctionMode

from fluxlike.interop.aten.patterns import Pattern
from fluxlike.interop.aten.rules import RULES
from fluxlike.interop.torch.trace import recurrent
from fluxlike.interop.torch.trace.operators import name_of
from fluxlike.interop.torch.trace.rewrites import REWRITES
from fluxlike.interop.torch.trace.subject import Refusal, Subject

aten = torch.ops.aten
ROOT = "module"  # the first part of every path in an exported graph
_DETACHED = "fluxlike_detached"
# Sizes whose formulas have more terms make PyTorch's algebra take minutes, as Swin's padding does.
_MOST_TERMS = 60


class _Rewriting(TorchFunctionMode):
    """A mode of PyTorch's that changes some calls as the module makes them."""

    def __init__(self) -> None:
        super().__init__()
        self._draws: list[torch.Tensor] = []

    def __torch_function__(
        self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if function == torch.Tensor.data.__get__:
            return args[0].detach()
        if function == torch.Tensor.data.__set__:
            return args[0].detach().copy_(args[1].detach())
        if function in recurrent.KINDS and not torch.is_tensor(args[2]):
            return recurrent.stacked(recurrent.KINDS[function], *args)
        if function is torch._pack_padded_sequence:
            raise Refusal("it packs sequences, whose shapes depend on values. Pad and mask them")
        if function is torch.Tensor.lt and self._never_below(*args, **kwargs or {}):
            return False  # so that `if torch.rand([]) < layerdrop` traces when that rate is 0
        result = REWRITES.get(function, function)(*args, **kwargs or {})
        if function is torch.rand and not result.ndim:
            self._draws.append(result)
        if torch.is_tensor(result) and any(_terms(n) > _MOST_TERMS for n in result.shape):
            raise OverflowError("a size has too long a formula")
        return result

    def _never_below(self, x: Any, other: Any) -> bool:
        return (
            any(x is draw for draw in self._draws) and isinstance(other, int | float) and other <= 0
        )


def _terms(size: Any) -> int:
    return 1 if isinstance(size, int) else _terms_in(size.node.expr)


@functools.lru_cache(maxsize=1024)
def _terms_in(expression: Any) -> int:
    return sum(1 for _ in sympy.preorder_traversal(expression))


class _Flat(torch.nn.Module):
    """A module from tensors to tensors."""

    def __init__(self, subject: Subject, patterns: list[Pattern]) -> None:
        super().__init__()
        self.module, self.call, self.report = subject.module, subject.call, patterns.append
        self.parts = tuple(subject.module.modules())

    def forward(self, *tensors: torch.Tensor) -> tuple:
        held = [(part._buffers, dict(part._buffers)) for part in self.parts]
        for part, buffers in zip(self.parts, held, strict=True):
            part.register_forward_hook(functools.partial(_after_a_call, *buffers))
        with _Rewriting():
            found, pattern = self.call(self.module, tensors)
        for buffers in held:
            _write_in_place(*buffers)
        self.report(pattern)
        return tuple(found.values())


def _write_in_place(buffers: dict[str, Any], originals: dict[str, Any]) -> None:
    """Turn `self.buffer = new`, which an export loses, into a write that it keeps."""
    for name, old in originals.items():
        new = buffers.get(name)
        if new is not old and old is not None and new is not None and new.shape == old.shape:
            old.detach().copy_(new.detach())
            buffers[name] = old


def _after_a_call(buffers: dict, originals: dict, module: Any, args: tuple, output: Any) -> Any:
    _write_in_place(buffers, originals)
    # A module that gives back its input needs a step too, or nothing could replace it.
    is_idle = torch.is_tensor(output) and any(output is x for x in args)
    return aten.alias(output) if is_idle else output


def is_detached(node: torch.fx.Node) -> bool:
    """Whether a node of a decomposed graph stops the gradient."""
    is_alias = node.target in (aten.alias.default, aten.detach.default)
    return is_alias and _DETACHED in node.meta.get("custom", ())


def _dissolve(region: torch.fx.Node) -> None:
    """Put the steps of a `no_grad` region in its place, and `detach` on what leaves it."""
    graph: Any = region.graph
    enabled, holder, *operands = cast(Any, region.args)
    inner = graph.owning_module.get_submodule(holder.target).graph
    copies = dict(zip(inner.find_nodes(op="placeholder"), operands, strict=True))
    with graph.inserting_before(region):
        results = graph.graph_copy(inner, copies)
    for node in inner.find_nodes(op="get_attr"):
        copies[node].target = f"{holder.target}.{node.target}"
    for item in list(region.users):
        result = results[item.args[1]]
        if torch.is_tensor(item.meta.get("val")):  # the node stays, as it may be a named output
            item.target, item.args = (
                aten.alias.default if enabled else aten.detach.default,
                (result,),
            )
            item.meta["nn_module_stack"] = region.meta["nn_module_stack"]
        else:
            item.replace_all_uses_with(result)
            graph.erase_node(item)
    graph.erase_node(region)
    graph.erase_node(holder)


def _mark_detached(graph: torch.fx.Graph) -> None:
    """Decomposition makes `detach` an alias, and ignores `no_grad`. It keeps custom metadata."""
    for node in list(graph.nodes):
        if node.target is torch.ops.higher_order.wrap_with_set_grad_enabled:
            _dissolve(node)
    for node in graph.nodes:
        if node.target in (aten.detach.default, aten.detach_.default):
            node.target, node.meta["custom"] = aten.detach.default, {_DETACHED: True}


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """PyTorch logs and prints its graphs when an attempt fails, and warns of its own code."""
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
        before = logging.root.manager.disable
        logging.disable(logging.ERROR)
        try:
            yield
        finally:
            logging.disable(before)


def export(
    subject: Subject, training: bool, tensors: Sequence[torch.Tensor], free: Sequence[Sequence[int]]
) -> tuple[torch.export.ExportedProgram, Pattern]:
    """The graph, in operators that have rules if it can be, and the pattern of its outputs.

    `free` has the axes of each tensor that are to stay free if the module allows it.
    """
    patterns: list[Pattern] = []
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in free)
    with subject.borrowed(training), _quiet():
        flat = _Flat(subject, patterns)
        program = torch.export.export(flat, tuple(tensors), dynamic_shapes=(shapes,), strict=False)
        _mark_detached(program.graph)
        program.graph_module.recompile()
        table = torch.export.default_decompositions().materialize()
        kept = RULES.keys() - {"detach"}
        table = {op: how for op, how in table.items() if name_of(op) not in kept}
        return program.run_decompositions(table), patterns[0]
