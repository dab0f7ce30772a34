"""Reading and running JAX's traced programs, in the same way for every version of JAX."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

# Operations that only call another program, and the parameter that holds it.
CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "checkpoint": "jaxpr", "remat2": "jaxpr"}
# Those that do so with a rule of their own for the derivative.
CUSTOM_CALLS = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}

Bind = Callable[[JaxprEqn, list], Sequence[Any]]


def opened(program: Any) -> tuple[Any, Sequence[Any]]:
    """A program's jaxpr, and the values of its constants."""
    return getattr(program, "jaxpr", program), getattr(program, "consts", ())


def carry_of(scan: JaxprEqn) -> slice:
    """Where the carry is among a scan's operands, after the constants and before what is scanned.

    JAX versions describe these groups differently, but ranks always tell them apart.
    """
    body = scan.params["jaxpr"].jaxpr

    def unstacked(outer: Any, inner: Any) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    end = unstacked(scan.invars, body.invars)
    return slice(end - unstacked(scan.outvars, body.outvars), end)


def branches(equation: JaxprEqn) -> Sequence[Any]:
    """The programs that a `cond` chooses from by a value. Any other operation has none."""
    is_choice = equation.primitive.name == "cond" and "branches_platforms" not in equation.params
    return equation.params["branches"] if is_choice else ()


def with_branches(jaxpr: Any) -> Iterator[Any]:
    """A jaxpr, and those of its `branches` at any depth."""
    yield jaxpr
    for equation in jaxpr.eqns:
        for branch in branches(equation):
            yield from with_branches(opened(branch)[0])


def bind(equation: JaxprEqn, operands: list) -> Sequence[Any]:
    """The results of one operation."""
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def evaluate(
    jaxpr: Any,
    constants: Sequence[Any],
    inputs: Sequence[Any],
    *,
    literals: Mapping[int, Any] | None = None,
    bind: Bind = bind,
) -> list[Any]:
    """A jaxpr's outputs, with `bind` for each operation, and new values for literals by id."""
    values = dict(literals or {})
    variables = map(id, (*jaxpr.constvars, *jaxpr.invars))
    values.update(zip(variables, (*constants, *inputs), strict=True))

    def read(var: Any) -> Any:
        return values.get(id(var), var.val) if isinstance(var, Literal) else values[id(var)]

    def run(branch: Any, *operands: Any) -> list[Any]:
        return evaluate(*opened(branch), operands, literals=literals)

    for equation in jaxpr.eqns:
        operands = [read(var) for var in equation.invars]
        if literals and (choices := [functools.partial(run, x) for x in branches(equation)]):
            results = jax.lax.switch(operands[0], choices, *operands[1:])
        else:
            results = bind(equation, operands)
        values.update(zip(map(id, equation.outvars), results, strict=True))
    return [read(var) for var in jaxpr.outvars]


def depends(jaxpr: Any, inputs: Sequence[int], output: int) -> bool:
    """Whether any operations lead from one of these inputs to that output."""
    reached = {id(jaxpr.invars[index]) for index in inputs}
    for equation in jaxpr.eqns:
        if not reached.isdisjoint(map(id, equation.invars)):
            reached.update(map(id, equation.outvars))
    return id(jaxpr.outvars[output]) in reached


def makes(jaxpr: Any, test: Callable[[Any], bool]) -> bool:
    """Whether the type of any array in a program passes a test."""
    for equation in jaxpr.eqns:
        types = [var.aval for var in (*equation.invars, *equation.outvars)]
        if any(hasattr(x, "dtype") and test(x) for x in types):
            return True
        if any(makes(inner, test) for inner in jaxprs_in_params(equation.params)):
            return True
    return False
