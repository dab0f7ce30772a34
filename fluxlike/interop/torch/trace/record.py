"""An exported graph in the form that `aten/program.py` describes."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.export.graph_signature import InputKind
from torch.fx import Node

from fluxlike.core.arrays import narrow
from fluxlike.interop.aten.program import ITEM, WRITE, constant
from fluxlike.interop.torch.trace.capture import Capture, path_of
from fluxlike.interop.torch.trace.export import is_detached
from fluxlike.interop.torch.trace.operators import all_arguments, name_of, type_name
from fluxlike.interop.torch.trace.subject import as_numpy

aten = torch.ops.aten
_BATCH_NORM = aten._native_batch_norm_legit_functional.default


class Recorder:
    """A writer of one graph as JSON.

    Args:
        aliases: For the path of each array of the model, all the paths that it has.
        constants: Those of the program so far. More are added.
    """

    def __init__(self, capture: Capture, aliases: Mapping[str, list[str]], constants: list) -> None:
        self.capture, self.aliases, self.constants = capture, aliases, constants
        self.parts = dict(capture.subject.module.named_modules(remove_duplicate=False))
        self.numbers = {node: index for index, node in enumerate(capture.inputs)}
        self.steps: list[list] = []
        # A batch norm reads and writes its statistics itself, and hands no value to its next call.
        # That lets one call, or all, run in test mode. These are the buffers' values so far.
        self.versions: dict[Node, str] = {}

    def graph(self) -> dict[str, Any]:
        capture = self.capture
        for path, node in capture.writes.items():
            if (chain := _chain(node, path)) and path_of(capture.specs[chain[-1]].target) == path:
                self.versions |= dict.fromkeys(chain, path)
        for node in capture.nodes:
            self._record(node)
        for path, node in capture.writes.items():
            if node.op == "placeholder":
                self._write(path, node, [])
        return {
            "shapes": capture.sizes.shapes,
            "types": [type_name(tensor.dtype) for tensor in capture.tensors],
            "conditions": capture.conditions,
            "may_be_one": capture.may_be_one,
            "steps": self.steps,
            "results": self._argument(capture.results, []),
            "output": capture.output,
        }

    def _record(self, node: Node) -> None:
        if node.target is operator.getitem:
            name, arguments, calls = ITEM, list(node.args), self._calls(node.args[0])
        else:
            name = "detach" if is_detached(node) else name_of(node.target)
            name = "alias" if name == "detach" and not is_detached(node) else name
            arguments, calls = all_arguments(node.target, node.args, node.kwargs), self._calls(node)
        self.steps.append([name, self._argument(arguments, calls), calls])
        self.numbers[node] = len(self.capture.inputs) + len(self.steps) - 1
        last = [path for path, new in self.capture.writes.items() if new is node]
        for path in [self.versions[node]] if node in self.versions else last:
            self._write(path, node, calls)

    def _write(self, path: str, node: Node, calls: list) -> None:
        value = {"value": self.numbers[node]} if node in self.numbers else self._argument(node, [])
        self.steps.append([WRITE, [self.aliases[path][0], value], calls])

    def _calls(self, node: Any) -> list[list]:
        calls = []
        for key, (target, _) in node.meta.get("nn_module_stack", {}).items():
            if (path := path_of(target)) and path in self.parts:
                calls.append([path, int(key.partition("@")[2] or 0)])
        return calls

    def _argument(self, value: Any, calls: list) -> Any:
        if isinstance(value, list | tuple):
            return [self._argument(item, calls) for item in value]
        if isinstance(value, torch.dtype):
            return {"type": type_name(value)}
        if isinstance(value, complex):
            return {"complex": [value.real, value.imag]}
        if not isinstance(value, Node):
            return value
        if value in self.capture.formulas:
            formula = self.capture.formulas[value]
            return formula if isinstance(formula, int | float) else {"size": formula}
        if value in self.versions:
            return {"latest": self.aliases[self.versions[value]][0]}
        return {"value": self.numbers[value]} if value in self.numbers else self._held(value, calls)

    def _held(self, node: Node, calls: list) -> dict[str, Any]:
        spec = self.capture.specs[node]
        path, here = path_of(spec.target), calls[-1][0] if calls else ""
        if spec.kind is not InputKind.CONSTANT_TENSOR and path in self.aliases:
            # Of a tied array's paths, the one in the running module, which may outlast the others.
            near = [alias for alias in self.aliases[path] if alias.startswith(f"{here}.")]
            return {"state": (near or self.aliases[path])[0]}
        array = as_numpy(self.capture.held(node))
        narrow(array, path)  # an error, if its integers do not fit
        if (entry := constant(array)) not in self.constants:
            self.constants.append(entry)
        return {"constant": self.constants.index(entry)}


def _chain(node: Any, path: str) -> list[Node]:
    """The values of a batch norm's buffer, from the last back to the first. Else nothing."""
    chain = [node]
    while node.op != "placeholder":
        if node.target is operator.getitem and node.args[0].target is _BATCH_NORM:
            node = node.args[0].args[node.args[1]]  # the statistics go in and out at one index
        elif node.target is aten.add.Tensor and path.endswith("num_batches_tracked"):
            node = node.args[0]
        else:
            return []
        chain.append(node)
    return chain
