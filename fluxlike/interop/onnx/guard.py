"""The file's inputs, behind checks that stop a run at sizes which the model does not take.

Runtimes do not even check that equal names are equal sizes, and would broadcast a short mask.
"""

import functools
from collections.abc import Iterator

from fluxlike.core.arrays import is_fixed
from fluxlike.interop.onnx.axes import BATCH, Example
from fluxlike.interop.onnx.graph import BOOL, INT64, Graph, Node, Value
from fluxlike.interop.onnx.ranges import FreeSizes, Range


def guarded_inputs(graph: Graph, example: Example, free: FreeSizes) -> list[Value]:
    """Add the inputs to a graph, and tell it how to read each free size from them."""
    specs = zip(example.labels, example.specs(free.symbols), strict=True)
    inputs = [graph.input(spec.shape, spec.dtype, label) for label, spec in specs]
    uses: dict[str, list[Value]] = {name: [] for name in free.ranges}
    for x, names in zip(inputs, example.names, strict=True):
        for axis, name in names.items():
            uses[name].append(
                graph.op("Shape", x, shape=[1], dtype=INT64, start=axis, end=axis + 1)
            )
    for name, span in free.ranges.items():
        steps, formula = uses[name][0], name
        if span.offset:
            steps = graph.op("Sub", steps, graph.sizes([span.offset]))
            formula = f"({name} {'-' if span.offset > 0 else '+'} {abs(span.offset)})"
        if span.step > 1:
            steps = graph.op("Div", steps, graph.sizes([span.step]))
            formula = f"({formula}/{span.step})"
        graph.symbols[span.variable(name)] = steps
        graph.size_names |= {span.variable(name): formula, str(free.symbols[name]): name}
    if free.ranges == {BATCH: Range()}:
        return inputs
    zeros = [_required(graph, good, rule) for rule, good in _rules(graph, uses, free)]
    zero = functools.reduce(functools.partial(graph.op, "Add"), zeros)
    return [x if is_fixed(*x.shape) else _after(graph, x, zero) for x in inputs]


def _rules(
    graph: Graph, uses: dict[str, list[Value]], free: FreeSizes
) -> Iterator[tuple[str, Value]]:
    """What the sizes must be, in words, and whether they are."""
    test = functools.partial(graph.op, dtype=BOOL)
    both = functools.partial(graph.op, "And")
    above_least = []
    for name, span in free.ranges.items():
        size, *others = uses[name]
        if others:
            equal = functools.reduce(both, (test("Equal", size, other) for other in others))
            yield f"every axis named {name} must have the same size", equal
        if name == BATCH and span == Range():
            continue
        least = graph.sizes([span.least])
        good = test("GreaterOrEqual", size, least)
        if span.most is not None:
            good = both(good, test("LessOrEqual", size, graph.sizes([span.most])))
        if span.step > 1:
            rest = graph.op("Mod", size, graph.sizes([span.step]))
            good = both(good, test("Equal", rest, graph.sizes([span.least % span.step])))
        yield f"{name} must be {span}", good
        if name != BATCH:
            above_least.append(test("Greater", size, least))
    if not free.takes_smallest:
        any_above = functools.reduce(functools.partial(graph.op, "Or"), above_least)
        yield "the free sizes must not all be at their least", any_above


def _required(graph: Graph, good: Value, rule: str) -> Value:
    """A zero, from a node that fails unless `good`.

    ONNX has no assertion. But no runtime reshapes one item into two, and the error names the node.
    """
    count = graph.op("Where", good, graph.sizes([1]), graph.sizes([2]), dtype=INT64)
    zero = Value(f"/{rule}", (1,), INT64)
    graph.nodes.append(Node("Reshape", [graph.sizes([0]).name, count.name], [zero.name], {}))
    return zero


def _after(graph: Graph, x: Value, zero: Value) -> Value:
    """`x`, once the checks have passed. To Reshape, a size of zero means the same as before."""
    same = graph.op("Reshape", x, graph.op("Add", graph.sizes([0] * x.ndim), zero))
    graph.described.append(same)
    return same
