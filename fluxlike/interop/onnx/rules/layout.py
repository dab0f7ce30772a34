"""Making arrays, and moving their items about in ways that do not depend on data."""

from collections.abc import Sequence

from fluxlike.interop.onnx.graph import Graph, Value
from fluxlike.interop.onnx.translate import Step, rule


@rule("copy", "device_put", "name", "optimization_barrier", "sharding_constraint", "stop_gradient")
def _unchanged(graph: Graph, step: Step, *xs: Value) -> Sequence[Value]:
    return xs


@rule("fluxlike_result")
def _first(graph: Graph, step: Step, x: Value, *_: Value) -> Value:
    return x


@rule("dim_as_value")
def _size(graph: Graph, step: Step) -> Value:
    return graph.size(step.params["dim"], step.dtype)


@rule("empty")
def _empty(graph: Graph, step: Step) -> Value:
    return graph.expand(graph.constant(0, step.dtype), step.shape)


def _placed(graph: Graph, x: Value, axes: Sequence[int], shape: Sequence) -> Value:
    """Broadcast `x` to `shape`, where its own axes become `axes`."""
    x = graph.transpose(x.compact or x, sorted(range(x.ndim), key=axes.__getitem__))
    sizes = dict(zip(sorted(axes), x.shape, strict=True))
    return graph.expand(graph.reshape(x, [sizes.get(a, 1) for a in range(len(shape))]), shape)


@rule("iota")
def _iota(graph: Graph, step: Step) -> Value:
    axis = step.params["dimension"]
    return _placed(graph, graph.arange(step.shape[axis], step.dtype), [axis], step.shape)


@rule("broadcast_in_dim")
def _broadcast(graph: Graph, step: Step, x: Value) -> Value:
    return _placed(graph, x, step.params["broadcast_dimensions"], step.shape)


@rule("reshape", "squeeze")
def _reshape(graph: Graph, step: Step, x: Value) -> Value:
    if step.name == "reshape" and step.params["dimensions"] is not None:
        x = graph.transpose(x, step.params["dimensions"])
    return graph.reshape(x, step.shape)


@rule("transpose")
def _transpose(graph: Graph, step: Step, x: Value) -> Value:
    return graph.transpose(x, step.params["permutation"])


@rule("rev")
def _reverse(graph: Graph, step: Step, x: Value) -> Value:
    return graph.flip(x, step.params["dimensions"])


@rule("slice")
def _slice(graph: Graph, step: Step, x: Value) -> Value:
    params = step.params
    return graph.slice(x, params["start_indices"], params["limit_indices"], params["strides"])


@rule("pad")
def _pad(graph: Graph, step: Step, x: Value, fill: Value) -> Value:
    amounts = step.params["padding_config"]
    x = graph.spread(x, [gap for _, _, gap in amounts], fill)
    return graph.pad(x, [(low, high) for low, high, _ in amounts], fill)


@rule("tile")
def _tile(graph: Graph, step: Step, x: Value) -> Value:
    return graph.op("Tile", x, graph.sizes(step.params["reps"]))


@rule("concatenate")
def _concatenate(graph: Graph, step: Step, *xs: Value) -> Value:
    axis = step.params["dimension"]
    return graph.concat([x for x in xs if x.shape[axis] != 0] or xs[:1], axis)


@rule("stack")
def _stack(graph: Graph, step: Step, *xs: Value) -> Value:
    axis = step.params["axis"]
    shape = (*step.shape[:axis], 1, *step.shape[axis + 1 :])
    return graph.concat([graph.reshape(x, shape) for x in xs], axis)


@rule("split")
def _split(graph: Graph, step: Step, x: Value) -> list[Value]:
    sizes = graph.sizes(step.params["sizes"])
    return graph.several("Split", [x, sizes], step.results, axis=step.params["axis"])


@rule("unstack")
def _unstack(graph: Graph, step: Step, x: Value) -> list[Value]:
    axis, indices = step.params["axis"], range(len(step.results))
    return [graph.op("Gather", x, graph.constant(i, "int64"), axis=axis) for i in indices]
