"""An ONNX graph under construction, whose shapes may depend on free sizes."""

import ast
import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.core.arrays import is_fixed

Shape = tuple[Any, ...]  # each size is an int, or one of JAX's expressions in the free sizes

BOOL, INT32, INT64, FLOAT32 = map(np.dtype, (bool, np.int32, np.int64, np.float32))
HALVES = (np.dtype(np.float16), np.dtype(jnp.bfloat16))
# Runtimes have few kernels for the narrow types, so their values travel in wider ones.
CARRIERS: dict[np.dtype, np.dtype] = {
    **{dtype: dtype for dtype in (BOOL, INT32, INT64, FLOAT32, np.dtype(np.float64))},
    **dict.fromkeys(map(np.dtype, ("int8", "int16", "uint8", "uint16")), INT32),
    **dict.fromkeys(HALVES, FLOAT32),
    np.dtype(np.uint32): INT64,
}
_SIZE_OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Pow: "Pow"}


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """A tensor in the graph."""

    name: str
    shape: Shape
    dtype: Any
    known: np.ndarray | None = None  # the contents of a constant, but never of a weight
    compact: "Value | None" = None  # what a broadcast tensor was before it grew, at the same rank

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclasses.dataclass
class Node:
    """One operator. With a `problem`, it stands in for a step that could not be translated."""

    kind: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    problem: str | None = None


class Graph:
    """An ONNX graph under construction. One with a `parent` is the body of a loop or a branch."""

    def __init__(self, parent: "Graph | None" = None) -> None:
        self.root: Graph = parent.root if parent else self
        self.nodes: list[Node] = []
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []
        self.described: list[Value] = []  # those whose shapes a runtime could not infer
        self._made: dict[Any, str] = {}
        # Only the root's are used: bodies see its tensors.
        self.tensors: dict[str, np.ndarray] = {}
        self.symbols: dict[str, Value] = {}  # the value of each variable in JAX's expressions
        self.size_names: dict[str, str] = {}  # variables and whole sizes, in the user's names
        self.rounds_to_half = False
        self.sources: list[Any] = []  # where the steps being translated were made, outermost first
        self._count = itertools.count()

    def _fresh(self, kind: str) -> str:
        return f"/{kind}_{next(self.root._count)}"

    def input(self, shape: Shape, dtype: Any, name: str | None = None) -> Value:
        value = Value(name or self._fresh("input"), tuple(shape), dtype)
        self.inputs.append(value)
        return value

    def output(self, value: Value, name: str | None = None) -> None:
        """Add an output. ONNX wants each to come from a node of its own in this graph."""
        result = Value(name or self._fresh("output"), value.shape, value.dtype)
        self.nodes.append(Node("Identity", [value.name], [result.name], {}))
        self.outputs.append(result)

    def weight(self, name: str, array: np.ndarray) -> Value:
        """An array that the file stores as it is, under its name."""
        self.root.tensors[name] = array
        return Value(name, array.shape, array.dtype)

    def constant(self, contents: Any, dtype: Any) -> Value:
        array = np.asarray(contents).astype(dtype)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self.root._made:
            self.root._made[key] = name = self._fresh("constant")
            self.root.tensors[name] = array
        return Value(self.root._made[key], array.shape, array.dtype, known=array)

    def several(
        self, kind: str, inputs: Iterable[Value | None], like: Iterable[Any], **attributes: Any
    ) -> list[Value]:
        """A node with one result for each item of `like`, which gives its shape and type."""
        results = [Value(self._fresh(kind), tuple(item.shape), item.dtype) for item in like]
        names = [value.name if value else "" for value in inputs]
        self.nodes.append(Node(kind, names, [value.name for value in results], attributes))
        return results

    def op(
        self, kind: str, *inputs: Value, shape: Any = None, dtype: Any = None, **attributes: Any
    ) -> Value:
        """A node with one result, whose shape and type are the first input's unless given."""
        shape = inputs[0].shape if shape is None else tuple(shape)
        result = Value("", shape, inputs[0].dtype if dtype is None else dtype)
        key = (kind, *(value.name for value in inputs), repr(attributes))
        if key not in self._made:
            self._made[key] = self.several(kind, inputs, [result], **attributes)[0].name
        return dataclasses.replace(result, name=self._made[key])

    def missing(self, problem: str, inputs: Iterable[Value], like: Iterable[Any]) -> list[Value]:
        """Results that cannot be made, which is an error only if an output needs them."""
        results = self.several("missing", inputs, like)
        self.nodes[-1].problem = problem
        return results

    def sizes(self, sizes: Iterable[Any]) -> Value:
        """A vector of int64 sizes, positions or axes."""
        sizes = list(sizes)
        if is_fixed(*sizes):
            return self.constant(sizes, INT64)
        # An expression's text is the only public view of its parts.
        texts = (str(size).replace("^", "**") for size in sizes)
        parts = [self.root._evaluate(ast.parse(text, mode="eval").body) for text in texts]
        return self.root.concat(parts, 0)

    def size(self, size: Any, dtype: Any) -> Value:
        """One size as a scalar."""
        return self.cast(self.reshape(self.sizes([size]), ()), dtype)

    def _evaluate(self, term: ast.expr) -> Value:
        match term:
            case ast.Constant(value=number):
                return self.constant([number], INT64)
            case ast.Name(id=name) if name in self.symbols:
                return self.symbols[name]
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return self.op("Neg", self._evaluate(operand))
            case ast.BinOp(left=left, op=operator, right=right):
                return self.op(_SIZE_OPERATORS[type(operator)], *map(self._evaluate, (left, right)))
            case ast.Call(func=ast.Name(id="max" | "min" | "mod" as name), args=pair):
                return self.op(name.title(), *map(self._evaluate, pair))
            case ast.Call(func=ast.Name(id="floordiv"), args=pair):
                a, b = map(self._evaluate, pair)
                return self.op("Div", self.op("Sub", a, self.op("Mod", a, b)), b)
        raise NotImplementedError(f"with the size {ast.unparse(term)}")

    def cast(self, x: Value, dtype: Any) -> Value:
        if x.dtype == dtype:
            return x
        if x.known is not None and np.can_cast(x.dtype, dtype):
            return self.constant(x.known, dtype)
        return self.op("Cast", x, dtype=dtype, to=dtype)

    def convert(self, x: Value, dtype: Any) -> Value:
        """Round or wrap as `dtype` does, and give the result in that type's carrier."""
        if dtype in HALVES:
            self.root.rounds_to_half = True
        return self.cast(self.cast(x, dtype), CARRIERS[dtype])

    def wrap(self, x: Value, dtype: Any) -> Value:
        """`convert` for integers and booleans. A sum of floats keeps its carrier's digits."""
        return x if x.dtype.kind == "f" else self.convert(x, dtype)

    def reshape(self, x: Value, shape: Iterable[Any]) -> Value:
        shape = tuple(shape)
        if shape == x.shape:
            return x
        if x.known is not None and is_fixed(*shape):
            return self.constant(x.known.reshape(shape), x.dtype)
        target = [size if is_fixed(size) else -1 for size in shape]
        if 0 in shape or target.count(-1) > 1:
            return self.op("Reshape", x, self.sizes(shape), shape=shape, allowzero=1)
        return self.op("Reshape", x, self.sizes(target), shape=shape)

    def expand(self, x: Value, shape: Iterable[Any]) -> Value:
        """Broadcast. Elementwise rules read the compact form, so the node is seldom kept."""
        shape = tuple(shape)
        if shape == x.shape:
            return x
        x = x.compact or x
        x = self.reshape(x, (1,) * (len(shape) - x.ndim) + x.shape)
        if shape == x.shape:
            return x
        growth = [1 if old == new else new for old, new in zip(x.shape, shape, strict=True)]
        grown = self.op("Expand", x, self.sizes(growth), shape=shape)
        return dataclasses.replace(grown, compact=x)

    def transpose(self, x: Value, order: Iterable[int]) -> Value:
        order = [int(axis) for axis in order]
        if order == sorted(order):
            return x
        return self.op("Transpose", x, shape=[x.shape[axis] for axis in order], perm=order)

    def concat(self, xs: Sequence[Value], axis: int) -> Value:
        if len(xs) == 1:
            return xs[0]
        shape = list(xs[0].shape)
        shape[axis] = sum(x.shape[axis] for x in xs)
        return self.op("Concat", *xs, shape=shape, axis=axis)

    def slice(
        self, x: Value, starts: Sequence[Any], ends: Sequence[Any], steps: Any = None
    ) -> Value:
        """`x[start:end:step]` on every axis, with bounds that lie inside it."""
        ranges = list(zip(starts, ends, steps or [1] * x.ndim, strict=True))
        cuts = [(a, b, axis, s) for axis, (a, b, s) in enumerate(ranges)]
        cuts = [cut for cut, n in zip(cuts, x.shape, strict=True) if cut != (0, n, cut[2], 1)]
        if not cuts:
            return x
        shape = [(end - start + step - 1) // step for start, end, step in ranges]
        return self.op("Slice", x, *map(self.sizes, zip(*cuts, strict=True)), shape=shape)

    def flip(self, x: Value, axes: Iterable[int]) -> Value:
        cuts = [(-1, np.iinfo(np.int32).min, axis, -1) for axis in axes if x.shape[axis] != 1]
        return self.op("Slice", x, *map(self.sizes, zip(*cuts, strict=True))) if cuts else x

    def pad(self, x: Value, pairs: Sequence[Sequence[Any]], fill: Value | None = None) -> Value:
        """Add `(low, high)` items to each axis, or remove them where the count is negative."""
        amounts = [pair[side] for side in (0, 1) for pair in pairs]
        if all(amount == 0 for amount in amounts):
            return x
        shape = [n + low + high for n, (low, high) in zip(x.shape, pairs, strict=True)]
        added = [jax.core.max_dim(amount, 0) for amount in amounts]
        lows, highs = added[: x.ndim], added[x.ndim :]
        if any(amount != 0 for amount in added):
            padded = [sum(parts) for parts in zip(x.shape, lows, highs, strict=True)]
            fill = fill or self.constant(0, x.dtype)
            x = self.op("Pad", x, self.sizes(added), fill, shape=padded)
        starts = [low - pair[0] for low, pair in zip(lows, pairs, strict=True)]
        return self.slice(x, starts, [a + n for a, n in zip(starts, shape, strict=True)])

    def spread(self, x: Value, gaps: Sequence[int], fill: Value | None = None) -> Value:
        """Put `gaps[axis]` items between each two along every axis."""
        for axis, gap in enumerate(gaps):
            if gap and x.shape[axis] not in (0, 1):
                before, n, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
                rows = self.reshape(x, (math.prod(before) * n, 1, math.prod(after)))
                rows = self.pad(rows, [(0, 0), (0, gap), (0, 0)], fill)
                x = self.reshape(rows, (*before, n * (gap + 1), *after))
                x = self.slice(x, [0] * x.ndim, (*before, x.shape[axis] - gap, *after))
        return x

    def arange(self, count: Any, dtype: Any) -> Value:
        if is_fixed(count) and count <= 1024:
            return self.constant(np.arange(count), dtype)
        bounds = [self.size(bound, INT32) for bound in (0, count, 1)]
        return self.cast(self.op("Range", *bounds, shape=(count,)), dtype)

    def prune(self) -> set[str]:
        """Drop whatever no output needs, and give the names that are still read."""
        needed, kept = {value.name for value in self.outputs}, []
        for node in reversed(self.nodes):
            if needed.isdisjoint(node.outputs):
                continue
            if node.kind == "Scan":
                _drop_unread_stacks(node, needed)
            for body in bodies(node):
                needed |= body.prune()
            needed.update(node.inputs)
            kept.append(node)
        self.nodes = kept[::-1]
        self.tensors = {name: array for name, array in self.tensors.items() if name in needed}
        self.described = [value for value in self.described if value.name in needed]
        return needed

    def problems(self) -> list[str]:
        """Why the graph cannot be written, in the program's order."""
        found = []
        for node in self.nodes:
            found += [node.problem] if node.problem else []
            found += [problem for body in bodies(node) for problem in body.problems()]
        return list(dict.fromkeys(found))


def bodies(node: Node) -> list[Graph]:
    return [value for value in node.attributes.values() if isinstance(value, Graph)]


def _drop_unread_stacks(scan: Node, needed: set[str]) -> None:
    """Recurrent kernels stack values that only their gradients read."""
    attributes, body = scan.attributes, scan.attributes["body"]
    carried = len(scan.inputs) - attributes["num_scan_inputs"]
    keep = [i for i, name in enumerate(scan.outputs) if i < carried or name in needed]
    scan.outputs, body.outputs = [scan.outputs[i] for i in keep], [body.outputs[i] for i in keep]
    if directions := attributes.pop("scan_output_directions", [])[: len(keep) - carried]:
        attributes["scan_output_directions"] = directions
