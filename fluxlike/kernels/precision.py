"""Keeping float32 products in float32, and making long half-precision sums in float32.

By default a GPU rounds the factors of a float32 product to TF32, which has three digits. `product`,
`matmul` and `einsum` ask for all of float32. Convolutions and recurrence use `fast_matmul`.

A bfloat16 total stops growing once it is 256 times its next term. Most such sums are hidden: the
gradient of an array that is broadcast, looked up or used at each turn of a loop is one.
`broadcast`, `look_up` and `matmul` keep the built-in layers right under any JAX transform.
`with_wide_sums` does the same for anyone's code, by rewriting its traced program.
"""

import collections
import contextlib
import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, jaxpr_as_fun

from fluxlike.core import jaxprs
from fluxlike.core.arrays import at_least_f32, is_fixed, is_half, is_inexact
from fluxlike.kernels.meshes import on_any_mesh, whole
from fluxlike.runtime import target

_SUMS = {"reduce_sum", "reduce_window_sum", "cumsum", "scatter-add", "scatter-sub"}
_CALLS = {*jaxprs.CALLS, *jaxprs.CUSTOM_CALLS}
_CONTROL = {"cond", "scan", "while"}
# JAX finds a compiled program by its identity, so each is rewritten only once for a platform.
_REWRITTEN: dict[str | None, weakref.WeakKeyDictionary[Any, Any]] = collections.defaultdict(
    weakref.WeakKeyDictionary
)
_OF_FLOAT32 = ("high", "highest", "tensorfloat32", "float32")  # precisions
_CPU_SUMS_NARROWLY = (0, 11) <= jax.__version_info__ < (0, 12, 1)


def copies(spread: Callable[..., jax.Array], x: jax.Array, *indices: Any) -> jax.Array:
    """`spread(x, *indices)`, for a linear `spread`, with its gradient added up in float32."""
    if not is_half(x):
        return spread(x, *indices)

    def jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
        y = spread(*primals)
        return y, spread(at_least_f32(tangents[0]), *primals[1:]).astype(y.dtype)

    function = jax.custom_jvp(spread)
    function.defjvp(jvp)
    return function(x, *indices)


def broadcast(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """A parameter, repeated for each item of a batch. On a mesh, it takes the batch's layout."""
    return copies(lambda x: jnp.broadcast_to(x, shape), whole(x))


@on_any_mesh(1)
def look_up(table: jax.Array, indices: Any) -> jax.Array:
    """Rows of a table. An index that is out of range gives the nearest row."""
    return copies(lambda table, at: jnp.take(table, at, axis=0, mode="clip"), table, indices)


def _may_be_summed_narrowly(x: Any) -> bool:
    """Whether XLA may add up a matrix product of `x`'s type in that type, as some CPU code does."""
    return (
        _CPU_SUMS_NARROWLY and x.dtype == jnp.bfloat16 and target.likely_platform() in ("cpu", None)
    )


def _widened(f: Callable[..., jax.Array], *factors: jax.Array) -> jax.Array:
    return f(*map(at_least_f32, factors)).astype(factors[0].dtype)


@functools.partial(jax.jit, static_argnums=0)  # or an eager call would ask the default device
def _widened_on_the_cpu(f: Callable[..., jax.Array], *factors: jax.Array) -> jax.Array:
    return jax.lax.platform_dependent(*factors, cpu=functools.partial(_widened, f), default=f)


@on_any_mesh(1)
def _summed_widely(f: Callable[..., jax.Array], *factors: Any) -> jax.Array:
    if not all(isinstance(x, jax.Array) and _may_be_summed_narrowly(x) for x in factors):
        return f(*factors)
    return (
        _widened(f, *factors)
        if target.likely_platform() == "cpu"
        else _widened_on_the_cpu(f, *factors)
    )


def chosen_precision() -> str | None:
    return jax.config.values["jax_default_matmul_precision"]


def full_precision(*factors: Any) -> contextlib.AbstractContextManager:
    """A context in which products of these factors keep all of float32, in their gradients too.

    It changes nothing for 16-bit factors, or if the user has chosen a precision. Nor does it on a
    CPU, which keeps them unasked. Asked, JAX 0.12 takes several times as long over a single row.
    """
    is_settled = chosen_precision() is not None or target.platform() == "cpu"
    if is_settled or not any(is_inexact(x) and not is_half(x) for x in factors):
        return contextlib.nullcontext()
    return jax.default_matmul_precision("highest")


def product(f: Callable[..., jax.Array], *factors: Any) -> jax.Array:
    """`f(*factors)`, for a matrix product `f`, with it and its gradients added up in float32."""
    # A float32 precision means nothing for 16 bits, yet it would rule out XLA's own matrix kernels.
    is_moot = all(map(is_half, factors)) and chosen_precision() in _OF_FLOAT32
    with jax.default_matmul_precision(None) if is_moot else full_precision(*factors):
        return _summed_widely(f, *factors)


@jax.jit  # or an eager call would ask the default device
def _row_times(row: Any, b: Any) -> jax.Array:
    """Unasked on the CPU, where the platform is not yet known; see `full_precision`."""
    asked = functools.partial(product, operator.matmul)
    return jax.lax.platform_dependent(row, b, cpu=fast_matmul, default=asked)


def is_one_row(x: Any) -> bool:
    return is_fixed(*x.shape) and x.size == x.shape[-1]


def matmul(a: Any, b: Any) -> jax.Array:
    if is_one_row(a) and a.dtype == jnp.float32 and target.platform() is None:
        return _row_times(a, b)
    return product(operator.matmul, a, b)


def fast_matmul(a: Any, b: Any) -> jax.Array:
    """`matmul` at JAX's default precision, which on a recent GPU is TF32."""
    return _summed_widely(operator.matmul, a, b)


@functools.cache  # `jit` knows a function by its identity
def _contraction(subscripts: str) -> Callable[..., jax.Array]:
    return functools.partial(jnp.einsum, subscripts)


def einsum(subscripts: str, *factors: jax.Array) -> jax.Array:
    return product(_contraction(subscripts), *factors)


def with_wide_sums(f: Callable[..., Any], *args: Any) -> Any:
    """`f(*args)`, traced, with each of its half-precision sums made in float32."""
    program, shapes = jax.make_jaxpr(f, return_shape=True)(*args)
    outputs = jaxpr_as_fun(_rewritten(program))(*jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def _rewritten(program: Any) -> Any:
    """A program with wide sums. If it has no narrow ones, it is the same object."""
    rewritten = _REWRITTEN[target.likely_platform()]
    if program not in rewritten:
        jaxpr = program if isinstance(program, Jaxpr) else program.jaxpr
        equations = [_equation(equation) for equation in jaxpr.eqns]
        new = None  # and not the program itself, which would keep its own entry alive
        if any(a is not b for a, b in zip(equations, jaxpr.eqns, strict=True)):
            new = jaxpr.replace(eqns=equations)
            new = new if jaxpr is program else program.replace(jaxpr=new)
        rewritten[program] = new
    return rewritten[program] or program


def _equation(equation: JaxprEqn) -> JaxprEqn:
    name = equation.primitive.name
    if name == "dot_general" and _may_be_summed_narrowly(equation.outvars[0].aval):
        return _replaced(equation, functools.partial(_wide_product, equation))
    if name in _SUMS and is_half(equation.outvars[0].aval):
        return _replaced(equation, functools.partial(_wide_sum, equation))
    if name not in _CALLS | _CONTROL:
        return equation
    changes = {}
    for key, value in equation.params.items():
        programs = value if key == "branches" else (value,)
        if all(isinstance(program, Jaxpr | ClosedJaxpr) for program in programs):
            new = tuple(map(_rewritten, programs))
            if any(a is not b for a, b in zip(new, programs, strict=True)):
                changes[key] = new if key == "branches" else new[0]
    if changes:
        equation = equation.replace(params=equation.params | changes)
    if name == "scan" and (totals := _running_totals(equation)):
        return _replaced(equation, functools.partial(_wide_scan, equation, totals))
    return equation


def _replaced(equation: JaxprEqn, f: Callable[..., list]) -> JaxprEqn:
    """An equation that calls `f` in the place of another."""
    types = [var.aval for var in equation.invars]
    (call,) = jax.make_jaxpr(jax.jit(f))(*types).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _wide_sum(equation: JaxprEqn, *operands: jax.Array) -> list[jax.Array]:
    wide = [at_least_f32(x) if is_half(x) else x for x in operands]
    params = equation.params
    if "update_jaxpr" in params:  # a scatter carries its own addition, in the narrow type
        add = jax.lax.add if equation.primitive.name == "scatter-add" else jax.lax.sub
        zero = jnp.zeros((), jnp.float32)
        params = params | {"update_jaxpr": jax.make_jaxpr(add)(zero, zero).jaxpr}
    if "preferred_element_type" in params:
        params = params | {"preferred_element_type": jnp.dtype(jnp.float32)}
    result: Any = equation.outvars[0].aval
    return [equation.primitive.bind(*wide, **params).astype(result.dtype)]


def _wide_product(equation: JaxprEqn, *operands: jax.Array) -> list[jax.Array]:
    if target.likely_platform() == "cpu":
        return _wide_sum(equation, *operands)
    return jax.lax.platform_dependent(
        *operands,
        cpu=functools.partial(_wide_sum, equation),
        default=lambda *xs: [equation.primitive.bind(*xs, **equation.params)],
    )


def _running_totals(scan: JaxprEqn) -> set[int]:
    """The half-precision items of a scan's carry that only collect a gradient, term by term."""
    body = scan.params["jaxpr"].jaxpr
    readers = collections.defaultdict(list)
    for equation in body.eqns:
        for var in equation.invars:
            readers[id(var)].append(equation)
    returned = collections.Counter(map(id, body.outvars))

    def collects(var: Var, result: Any) -> bool:
        while len(readers[id(var)]) == 1 and not returned[id(var)]:
            (equation,) = readers[id(var)]
            if equation.primitive.name != "add_any":
                return False
            (var,) = equation.outvars
        return var is result and returned[id(var)] == 1 and not readers[id(var)]

    pairs = enumerate(zip(body.invars[jaxprs.carry_of(scan)], body.outvars, strict=False))
    return {i for i, (var, result) in pairs if is_half(var.aval) and collects(var, result)}


def _wide_scan(scan: JaxprEqn, totals: set[int], *operands: jax.Array) -> list[jax.Array]:
    """The same loop, whose body adds to zeros. The totals are kept outside it, in float32."""
    body, place = jaxpr_as_fun(scan.params["jaxpr"]), jaxprs.carry_of(scan)
    constants, first, xs = operands[: place.start], operands[place], operands[place.stop :]

    def step(carry: list, x: tuple) -> tuple[list, list]:
        given = [jnp.zeros_like(first[i]) if i in totals else c for i, c in enumerate(carry)]
        results = body(*constants, *given, *x)
        new = [
            c + at_least_f32(results[i]) if i in totals else results[i] for i, c in enumerate(carry)
        ]
        return new, results[len(carry) :]

    start = [at_least_f32(c) if i in totals else c for i, c in enumerate(first)]
    options = {name: scan.params[name] for name in ("length", "reverse", "unroll")}
    last, stacked = jax.lax.scan(step, start, xs, **options)
    return [c.astype(first[i].dtype) if i in totals else c for i, c in enumerate(last)] + stacked
