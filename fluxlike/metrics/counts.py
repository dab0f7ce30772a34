"""Marks on the built-in means and sums in a traced program, with the items that each counted.

A mark is an operation that gives its first operand. It passes through every transform, so the
program itself says what its numbers are made of. Marks are numbered in the order of the program.
"""

import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from fluxlike.core import jaxprs
from fluxlike.core.arrays import is_traced
from fluxlike.runtime import target

MARK = Primitive("fluxlike_reduction")


def _differentiate(primals: Any, tangents: Any, **params: Any) -> tuple:
    return MARK.bind(*primals, **params), tangents[0]


def _batch(operands: Any, axes: Any, **params: Any) -> tuple:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    value, count = (
        jnp.broadcast_to(x, (size, *jnp.shape(x))) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands[:2], axes, strict=False)
    )
    return MARK.bind(value, count, operands[2], **params), 0


MARK.def_impl(lambda value, *_, **__: value)
MARK.def_abstract_eval(lambda value, *_, **__: value)
mlir.register_lowering(MARK, lambda _, value, *__, **___: [value])
ad.primitive_jvps[MARK] = _differentiate
batching.primitive_batchers[MARK] = _batch


def marked(value: jax.Array, items: jax.Array, mask: Any, *, is_sum: bool) -> jax.Array:
    """`value`, which is the mean or the sum of the `items` that a mask keeps."""
    if target.platform() is None or not is_traced(value):
        return value
    count = 0 if mask is None else jnp.broadcast_to(mask, items.shape).sum(dtype=jnp.int32)
    size, items = (items.size, items) if mask is None else (None, jnp.where(mask, items, 0))
    return MARK.bind(value, count, jax.lax.stop_gradient(items), is_sum=is_sum, size=size)


class Mark(NamedTuple):
    """One mark in a program. Under `vmap` or `scan` it stands for an array of values."""

    is_sum: bool
    size: int | None  # the number of items, unless a mask decides it
    shape: tuple[int, ...]
    dtype: Any


_MARKS: weakref.WeakKeyDictionary[Any, tuple[Mark, ...]] = weakref.WeakKeyDictionary()


def body_of(equation: JaxprEqn) -> Any:
    """The program inside a call or a scan. Marks anywhere else, as in a `cond`, do not count."""
    name = equation.primitive.name
    return equation.params.get("jaxpr" if name == "scan" else jaxprs.CALLS.get(name, ""))


def marks_of(equation: JaxprEqn) -> tuple[Mark, ...]:
    if equation.primitive is MARK:
        value: Any = equation.outvars[0].aval
        return (Mark(equation.params["is_sum"], equation.params["size"], value.shape, value.dtype),)
    if (body := body_of(equation)) is None:
        return ()
    steps = [equation.params["length"]] if equation.primitive.name == "scan" else []
    return tuple(mark._replace(shape=(*steps, *mark.shape)) for mark in marks_in(body))


def marks_in(program: Any) -> tuple[Mark, ...]:
    jaxpr = jaxprs.opened(program)[0]
    if jaxpr not in _MARKS:
        _MARKS[jaxpr] = tuple(mark for equation in jaxpr.eqns for mark in marks_of(equation))
    return _MARKS[jaxpr]


class Scaling:
    """A `bind` for `jaxprs.evaluate` that multiplies some marks by scales, and keeps their counts.

    The derivative of a number by a mark's scale is that mark's part of the number.
    """

    def __init__(self, scales: Mapping[int, jax.Array], first: int = 0) -> None:
        self._scales, self._next = scales, first
        self.counts: dict[int, jax.Array] = {}

    def __call__(self, equation: JaxprEqn, operands: list) -> Sequence[Any]:
        first, self._next = self._next, self._next + len(marks_of(equation))
        scales = {n: x for n, x in self._scales.items() if first <= n < self._next}
        if not scales:
            return jaxprs.bind(equation, operands)
        if equation.primitive is MARK:
            self.counts[first] = jnp.asarray(operands[1])
            return [operands[0] * scales[first]]
        body, name = functools.partial(_scaled, body_of(equation), first), equation.primitive.name
        if name == "scan":
            results, counts = _scan(equation, body, operands, scales)
        elif name in ("checkpoint", "remat2"):
            options = {option: equation.params[option] for option in ("policy", "prevent_cse")}
            results, counts = jax.checkpoint(body, **options)(operands, scales)
        else:
            results, counts = body(operands, scales)
        self.counts |= counts
        return results


def _scaled(program: Any, first: int, operands: list, scales: dict) -> tuple[list, dict]:
    scaling = Scaling(scales, first)
    return jaxprs.evaluate(*jaxprs.opened(program), operands, bind=scaling), scaling.counts


def _scan(scan: JaxprEqn, body: Any, operands: list, scales: dict) -> tuple[list, dict]:
    place = jaxprs.carry_of(scan)

    def step(carry: list, now: tuple) -> tuple:
        results, counts = body([*operands[: place.start], *carry, *now[0]], now[1])
        return results[: len(carry)], (results[len(carry) :], counts)

    options = {name: scan.params[name] for name in ("length", "reverse", "unroll")}
    stacked: Any
    counts: Any
    last, (stacked, counts) = jax.lax.scan(
        step, operands[place], (operands[place.stop :], scales), **options
    )
    return [*last, *stacked], counts
