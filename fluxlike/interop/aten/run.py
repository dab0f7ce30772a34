"""Running a graph, one module's block at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fluxlike.interop.aten.overflow import check_overflow
from fluxlike.interop.aten.program import ITEM, WRITE, Block, Graph, Step, TracedProgram, values_in
from fluxlike.interop.aten.rules.table import Uniform, apply, as_tensor
from fluxlike.interop.aten.sizes import value_of


class Run:
    """One run of a graph as it was traced. A subclass may do some blocks in another way."""

    def __init__(
        self, program: TracedProgram, state: Callable[[str], jax.Array], uniform: Uniform
    ) -> None:
        self.program, self.state, self.uniform = program, state, uniform
        self.sizes: dict[str, Any] = {}
        self.types: dict[str, Any] = {}  # those to use in the place of others
        self.written: dict[str, jax.Array] = {}

    def results(self, graph: Graph, inputs: dict[str, jax.Array]) -> list[jax.Array]:
        self.sizes = graph.sizes({name: x.shape for name, x in inputs.items()})
        values = dict(enumerate(inputs.values()))
        with jax.numpy_rank_promotion("allow"):
            self.body(graph, graph.root, values)
            return as_tensor(self.argument(graph.results, values))

    def body(self, graph: Graph, block: Block, values: dict[int, Any]) -> None:
        for item in block.body:
            if isinstance(item, Block):
                self.block(graph, item, values)
                continue
            values[item.number] = self.step(item, values)
            for number in values_in(item.arguments):  # a plain call holds only what it needs
                if graph.last_use[number] == item.number:
                    values.pop(number, None)

    def block(self, graph: Graph, block: Block, values: dict[int, Any]) -> None:
        self.body(graph, block, values)

    def step(self, step: Step, values: dict[int, Any]) -> Any:
        arguments = self.argument(step.arguments, values)
        if step.operator == ITEM:
            return arguments[0][arguments[1]]
        if step.operator == WRITE:
            self.written[arguments[0]] = jax.lax.stop_gradient(as_tensor(arguments[1]))
            return None
        result = apply(step.operator, arguments, self.uniform)
        check_overflow(step.operator, arguments, result, self.uniform)
        return result

    def argument(self, argument: Any, values: dict[int, Any]) -> Any:
        match argument:
            case list():
                return [self.argument(item, values) for item in argument]
            case {"value": number}:
                return values[number]
            case {"size": formula}:
                return value_of(formula, self.sizes)
            case {"state": path}:
                return self.state(path)
            case {"latest": path}:  # a buffer, after any writes so far
                return self.written[path] if path in self.written else self.state(path)
            case {"constant": index}:
                return jnp.asarray(self.program.constants[index])
            case {"type": name}:
                return jax.dtypes.canonicalize_dtype(self.types.get(name, jnp.dtype(name)))
            case {"complex": parts}:
                return complex(*parts)
        return argument
