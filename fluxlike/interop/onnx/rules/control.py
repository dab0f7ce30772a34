"""Calls, branches and loops."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from fluxlike.interop.onnx.graph import BOOL, INT32, INT64, Graph, Value
from fluxlike.interop.onnx.translate import Step, inline, rule, translate

Build = Callable[[Graph], list[Value]]


@rule("checkpoint", "closed_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2")
def _call(graph: Graph, step: Step, *operands: Value) -> list[Value]:
    program = step.params["jaxpr" if "jaxpr" in step.params else "call_jaxpr"]
    return translate(graph, program, operands)


@rule("call_hi_primitive")
def _high_level(graph: Graph, step: Step, *operands: Value) -> list[Value]:
    """Newer JAX keeps some functions whole, each with its definition in simpler operations."""
    primitive = step.params["_prim"]
    arguments: Any = jax.tree.structure(primitive.in_avals)
    return inline(graph, lambda *xs: primitive.expand(*arguments.unflatten(xs)), *operands)


@rule("platform_index")
def _platform(graph: Graph, step: Step) -> Value:
    """A file runs anywhere, so it gets the default branch of `lax.platform_dependent`."""
    platforms = step.params["platforms"]
    if None not in platforms:
        raise NotImplementedError("(lax.platform_dependent) with no default branch")
    return graph.constant(platforms.index(None), step.dtype)


@rule("cond")
def _branch(graph: Graph, step: Step, index: Value, *operands: Value) -> list[Value]:
    branches = step.params["branches"]

    def choose(graph: Graph, first: int) -> list[Value]:
        if first == len(branches) - 1:
            return translate(graph, branches[first], operands)
        chosen = graph.op("Equal", index, graph.constant(first, index.dtype), dtype=BOOL)
        this = functools.partial(translate, program=branches[first], operands=operands)
        return _either(graph, step, chosen, this, functools.partial(choose, first=first + 1))

    if index.known is not None:
        return translate(graph, branches[index.known.item()], operands)
    return choose(graph, 0)


def _either(graph: Graph, step: Step, which: Value, then: Build, otherwise: Build) -> list[Value]:
    first, second = Graph(graph), Graph(graph)
    _finish(first, then(first))
    _finish(second, otherwise(second))
    return graph.several("If", [which], step.results, then_branch=first, else_branch=second)


def _finish(body: Graph, results: Sequence[Value]) -> None:
    for result in results:
        body.output(result)


@rule("scan")
def _scan(graph: Graph, step: Step, *operands: Value) -> list[Value]:
    program, length = step.params["jaxpr"], step.params["length"]
    # JAX versions describe the groups of operands differently, but ranks always tell them apart:
    # only what is scanned or stacked has one more axis outside the body than inside it.
    inner = getattr(program, "jaxpr", program)
    whole = sum(x.ndim == v.aval.ndim for x, v in zip(operands, inner.invars, strict=True))
    carried = sum(y.ndim == v.aval.ndim for y, v in zip(step.results, inner.outvars, strict=True))
    fixed, state, xs = (
        operands[: whole - carried],
        operands[whole - carried : whole],
        operands[whole:],
    )
    stacks = step.results[carried:]

    def no_steps(graph: Graph) -> list[Value]:
        return [*state, *(graph.expand(graph.constant(0, y.dtype), y.shape) for y in stacks)]

    def steps(graph: Graph) -> list[Value]:
        scanned = xs or [graph.arange(length, INT32)]  # Scan takes its length from an input
        body = Graph(graph)
        before = [body.input(x.shape, x.dtype) for x in state]
        now = [body.input(x.shape[1:], x.dtype) for x in scanned]
        _finish(body, translate(body, program, [*fixed, *before, *now[: len(xs)]]))
        attributes: dict = {"body": body, "num_scan_inputs": len(scanned)}
        if step.params["reverse"]:
            attributes["scan_input_directions"] = [1] * len(scanned)
            attributes["scan_output_directions"] = [1] * len(stacks)
        return graph.several("Scan", [*state, *scanned], step.results, **attributes)

    if length == 0:
        return no_steps(graph)
    if jax.core.min_dim(length, 1) == 1:
        return steps(graph)
    # A free length may be zero, which Scan does not take.
    is_empty = graph.op("Equal", graph.size(length, INT64), graph.constant(0, INT64), dtype=BOOL)
    return _either(graph, step, is_empty, no_steps, steps)


@rule("while")
def _while(graph: Graph, step: Step, *operands: Value) -> list[Value]:
    params = step.params
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    for_test, for_body, state = operands[:first], operands[first:second], operands[second:]

    def goes_on(graph: Graph, state: Sequence[Value]) -> Value:
        (answer,) = translate(graph, params["cond_jaxpr"], [*for_test, *state])
        if answer.ndim:
            raise NotImplementedError("under vmap, with a condition for each item")
        return answer

    body = Graph(graph)
    body.input((), INT64)  # Loop also passes the turn's number and the last condition
    body.input((), BOOL)
    before = [body.input(x.shape, x.dtype) for x in state]
    after = translate(body, params["body_jaxpr"], [*for_body, *before])
    _finish(body, [goes_on(body, after), *after])
    return graph.several("Loop", [None, goes_on(graph, state), *state], step.results, body=body)
