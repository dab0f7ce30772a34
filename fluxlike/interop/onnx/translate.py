"""Walking a traced program, and handing each of its steps to the rule for its primitive."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal, jaxprs_in_params

from fluxlike.interop.onnx.graph import CARRIERS, Graph, Shape, Value


class Step(NamedTuple):
    """One equation of a program, as a rule sees it."""

    name: str
    params: dict[str, Any]
    results: list[Value]  # unnamed, with the shape and the carrier type of each result
    exact_dtype: Any  # the first result's type in JAX

    @property
    def shape(self) -> Shape:
        return self.results[0].shape

    @property
    def dtype(self) -> Any:
        return self.results[0].dtype


# A rule is `rule(graph, step, *operands)`. For a case that it does not cover, it raises
# NotImplementedError with the words that follow the primitive's name in the user's error.
Rule = Callable[..., Value | Sequence[Value]]
RULES: dict[str, Rule] = {}


def rule(*primitives: str) -> Callable[[Rule], Rule]:
    """Register a function as the rule for some primitives."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(primitives, function))
        return function

    return register


def stored(graph: Graph, array: Any, dtype: Any, name: str | None = None) -> Value:
    """A constant of the program, or with a `name` a weight, in its carrier type."""
    if dtype not in CARRIERS:
        problem = f"{name or 'a constant'}, of type {dtype}"
        return graph.missing(problem, [], [Value("", np.shape(array), dtype)])[0]
    contents = np.asarray(jax.device_get(array)).astype(dtype, copy=False)
    if name is None:
        return graph.constant(contents, CARRIERS[dtype])
    return graph.cast(graph.weight(name, contents), CARRIERS[dtype])


def translate(graph: Graph, program: Any, operands: Sequence[Value]) -> list[Value]:
    """Add a jaxpr, open or closed, to a graph, and give its results."""
    jaxpr = getattr(program, "jaxpr", program)
    constants = zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True)
    values = {var: stored(graph, array, var.aval.dtype) for var, array in constants}
    values.update(zip(jaxpr.invars, operands, strict=True))

    def read(var: Any) -> Value:
        dtype = var.aval.dtype
        return stored(graph, var.val, dtype) if isinstance(var, Literal) else values[var]

    for equation in jaxpr.eqns:
        if equation.outvars:  # the others are effects, such as jax.debug.print
            results = _apply(graph, equation, [*map(read, equation.invars)])
            values.update(zip(equation.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def inline(graph: Graph, function: Callable[..., Any], *operands: Value) -> list[Value]:
    """Translate a JAX function, so that a rule can be written in simpler operations."""
    with (
        jax.enable_x64(any(value.dtype.itemsize == 8 for value in operands)),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        specs = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in operands]
        return translate(graph, jax.make_jaxpr(function)(*specs), operands)


def _apply(graph: Graph, equation: Any, operands: list[Value]) -> list[Value]:
    name, types = equation.primitive.name, [var.aval for var in equation.outvars]
    results = [Value("", tuple(t.shape), CARRIERS.get(t.dtype, t.dtype)) for t in types]
    step = Step(name, equation.params, results, types[0].dtype)
    graph.root.sources.append(equation.source_info)
    try:
        if name not in RULES:
            raise NotImplementedError
        foreign = [value.dtype for value in (*operands, *results) if value.dtype not in CARRIERS]
        if foreign and not any(jaxprs_in_params(equation.params)):
            raise NotImplementedError(f"on {foreign[0]} values")
        made = RULES[name](graph, step, *operands)
    except (NotImplementedError, jax.errors.InconclusiveDimensionOperation) as error:
        detail = str(error) if isinstance(error, NotImplementedError) else "at these free sizes"
        # A step inside one of JAX's own jitted functions has no line of the user's.
        place = next(filter(None, map(source_info_util.summarize, graph.root.sources[::-1])), "")
        problem = " ".join(filter(None, [f"`{name}`", detail, place and f"at {place}"]))
        return graph.missing(problem, operands, results)
    finally:
        graph.root.sources.pop()
    return [
        dataclasses.replace(value, shape=result.shape)
        for value, result in zip([made] if isinstance(made, Value) else made, results, strict=True)
    ]
