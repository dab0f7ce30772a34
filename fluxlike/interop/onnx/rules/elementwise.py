"""Arithmetic, comparisons, logic and casts."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fluxlike.interop.onnx.graph import BOOL, INT32, Graph, Value
from fluxlike.interop.onnx.translate import Rule, Step, inline, rule

_SAME_NAME = """abs acos acosh add asin asinh atan atanh ceil cos cosh erf exp floor log max min
mul neg pow sign sin sinh sqrt sub tan tanh""".split()
_OPERATORS = {name: name.title() for name in _SAME_NAME} | {"add_any": "Add"}
_ON_BOOLEANS = {"add": "Or", "max": "Or", "min": "And", "mul": "And"}
_COMPARISONS = {
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "lt": "Less",
}


def _elementwise(*primitives: str) -> Callable[[Rule], Rule]:
    """Register a rule that works on operands as they were before any broadcast."""

    def register(function: Rule) -> Rule:
        @rule(*primitives)
        def apply(graph: Graph, step: Step, *operands: Value) -> Value:
            compact = [value.compact or value for value in operands]
            shape = jnp.broadcast_shapes(*(value.shape for value in compact))
            small = step._replace(results=[Value("", shape, step.dtype)])
            result = function(graph, small, *compact)
            assert isinstance(result, Value)
            result = Value(result.name, shape, result.dtype, result.known)
            return graph.expand(graph.convert(result, step.exact_dtype), step.shape)

        return function

    return register


def _is_zero(x: Value) -> bool:
    return x.known is not None and x.known.size == 1 and x.known.item() == 0


@_elementwise(*_OPERATORS)
def _operator(graph: Graph, step: Step, *xs: Value) -> Value:
    if step.dtype == BOOL:
        return graph.op(_ON_BOOLEANS[step.name], *xs)
    # Runtimes fuse Relu into the node before it, which they do not do for Max.
    if step.name == "max" and step.dtype.kind == "f" and xs[0].ndim and _is_zero(xs[1]):
        return graph.op("Relu", xs[0])
    return graph.op(_OPERATORS[step.name], *(graph.cast(x, step.dtype) for x in xs))


@_elementwise(*_COMPARISONS, "ne")
def _compare(graph: Graph, step: Step, *xs: Value) -> Value:
    numbers = [graph.cast(x, INT32) if x.dtype == BOOL else x for x in xs]
    result = graph.op(_COMPARISONS.get(step.name, "Equal"), *numbers, dtype=BOOL)
    return graph.op("Not", result) if step.name == "ne" else result


@_elementwise("and", "not", "or", "xor")
def _logic(graph: Graph, step: Step, *xs: Value) -> Value:
    return graph.op(("" if step.dtype == BOOL else "Bitwise") + step.name.title(), *xs)


@_elementwise("div", "rem")
def _divide(graph: Graph, step: Step, x: Value, y: Value) -> Value:
    def plain(y: Value) -> Value:
        if step.name == "div":
            return graph.op("Div", x, y, shape=step.shape)
        return graph.op("Mod", x, y, shape=step.shape, fmod=1)

    if step.dtype.kind == "f" or (y.known is not None and (y.known > 0).all()):
        return plain(y)

    # Runtimes stop at an integer divisor of 0, and may at one of -1. JAX has an answer for both.
    def mended(result: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        if step.name == "rem":
            return jnp.where(y == 0, x, result)
        return jnp.where(y == 0, -1, jnp.where(y == -1, -x, result))

    (safe,) = inline(graph, lambda y: jnp.where((y == 0) | (y == -1), 1, y), y)
    return inline(graph, mended, plain(safe), x, y)[0]


@_elementwise("rsqrt")
def _rsqrt(graph: Graph, step: Step, x: Value) -> Value:
    return graph.op("Reciprocal", graph.op("Sqrt", x))


@_elementwise("round")
def _round(graph: Graph, step: Step, x: Value) -> Value:
    if step.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return graph.op("Round", x)
    return inline(graph, _round_away_from_zero, x)[0]


@_elementwise("integer_pow", "square")
def _power(graph: Graph, step: Step, x: Value) -> Value:
    exponent = step.params.get("y", 2)
    if exponent == 0:
        return graph.expand(graph.constant(1, x.dtype), x.shape)
    result = x
    for bit in f"{abs(exponent):b}"[1:]:
        result = graph.op("Mul", result, result)
        result = graph.op("Mul", result, x) if bit == "1" else result
    return graph.op("Reciprocal", result) if exponent < 0 else result


@_elementwise("convert_element_type")
def _convert(graph: Graph, step: Step, x: Value) -> Value:
    if x.dtype.kind != "f" or step.exact_dtype.kind not in "iu":
        return x  # every elementwise result is converted to its own type
    # JAX saturates, and reads NaN as zero. ONNX leaves both undefined.
    limits = jnp.iinfo(step.exact_dtype)
    low, high = float(limits.min), float(limits.max + 1)
    inside, above = inline(
        graph, lambda x: (jnp.where(x < high, jnp.maximum(x, low), 0), x >= high), x
    )
    whole = graph.convert(inside, step.exact_dtype)
    return inline(
        graph, lambda x, above: jnp.where(above, x.dtype.type(limits.max), x), whole, above
    )[0]


@_elementwise("select_n")
def _select(graph: Graph, step: Step, which: Value, *cases: Value) -> Value:
    # onnxruntime has no Where for booleans.
    result, *others = (graph.cast(x, INT32) if x.dtype == BOOL else x for x in cases)
    for index, case in enumerate(others, 1):
        chosen = which
        if which.dtype != BOOL:
            chosen = graph.op("Equal", which, graph.constant(index, which.dtype), dtype=BOOL)
        result = graph.op("Where", chosen, case, result, dtype=case.dtype)
    return result


def _round_away_from_zero(x: jax.Array) -> jax.Array:
    whole = jnp.floor(jnp.abs(x))
    return jnp.sign(x) * (whole + (jnp.abs(x) - whole >= 0.5))


def _log1p(x: jax.Array) -> jax.Array:
    """Kahan's form: the quotient undoes the rounding of `1 + x`."""
    rounded = (1 + x) - 1
    return jnp.where((rounded == 0) | (x == jnp.inf), x, jnp.log(1 + x) * (x / rounded))


def _expm1(x: jax.Array) -> jax.Array:
    half = jnp.tanh(x / 2)
    return jnp.where(jnp.abs(x) < 1, 2 * half / (1 - half), jnp.exp(x) - 1)


def _atan2(y: jax.Array, x: jax.Array) -> jax.Array:
    below, behind = ((a < 0) | (1 / a < 0) for a in (y, x))  # true for minus zero too
    slope = jnp.where(
        (y == 0) & (x == x), 0, jnp.where(jnp.abs(y) == jnp.abs(x), 1, jnp.abs(y / x))
    )
    angle = jnp.where(behind, math.pi - jnp.arctan(slope), jnp.arctan(slope))
    return jnp.where(below, -angle, angle)


def _erfc(x: jax.Array) -> jax.Array:
    """In the tail `1 - erf` has no digits left, so there it is Laplace's continued fraction."""
    far = jnp.clip(x, 1.5, 30)
    twice_square, fraction = 2 * far * far, jnp.zeros_like(x)
    for n in range(10 if x.dtype == jnp.float32 else 44, 0, -1):
        fraction = (2 * n - 1) * 2 * n / (twice_square + (4 * n + 1) - fraction)
    tail = jnp.exp(-far * far) * (far * (2 / math.sqrt(math.pi))) / (twice_square + 1 - fraction)
    tail = jnp.where(tail < jnp.finfo(x.dtype).tiny, 0, tail)  # JAX has no subnormal numbers
    return jnp.where(x > 1.5, tail, 1 - lax.erf(x))


def _logistic(x: jax.Array) -> jax.Array:
    """onnxruntime's own Sigmoid is 0 from -18 down, and its logarithm then infinite."""
    return 1 / (1 + jnp.exp(-x))


def _polynomial(x: jax.Array, *coefficients: jax.Array) -> jax.Array:
    return functools.reduce(lambda total, c: total * x + c, coefficients[::-1], jnp.zeros_like(x))


# Primitives that ONNX lacks, in terms of those that it has.
_FORMULAS: dict[str, Callable[..., Any]] = {
    "atan2": _atan2,
    "cbrt": lambda x: jnp.sign(x) * jnp.abs(x) ** (1 / 3),
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "erfc": _erfc,
    "logistic": _logistic,
    "exp2": lambda x: 2.0**x,
    "expm1": _expm1,
    "is_finite": lambda x: jnp.abs(x) < jnp.inf,
    "le_to": lambda x, y: (x <= y) | (y != y),  # the total order, in which NaN comes last
    "log1p": _log1p,
    "log2": lambda x: jnp.log(x) / math.log(2),
    "lt_to": lambda x, y: (x < y) | ((y != y) & (x == x)),
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "polynomial": _polynomial,
}


@_elementwise(*_FORMULAS)
def _formula(graph: Graph, step: Step, *xs: Value) -> Value:
    return inline(graph, _FORMULAS[step.name], *xs)[0]
