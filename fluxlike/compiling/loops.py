"""JAX's `scan`, with keys, buffers and the log carried through it."""

import collections
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fluxlike.compiling import conditions
from fluxlike.compiling.functions import run_traced
from fluxlike.core.arrays import is_traced
from fluxlike.core.errors import InputTypeError, public
from fluxlike.core.pass_state import Address, under_transform
from fluxlike.passes.crossing import Crossing, Effects
from fluxlike.passes.stacked_rows import MappedLayers, renewed
from fluxlike.passes.transforms import dense_where_needed

Step = Callable[[Any, Any], tuple[Any, Any]]


@public
def scan(
    f: Step,
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    **options: Any,
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` for each `x` along the first axis of `xs`, in a compiled loop.

    It is `jax.lax.scan`, for a function that runs layers in a pass too. Outside `jit`, `f` is
    traced at each call, and compiled only when it computes something new.

    Each step draws its own keys, and recorded values come back stacked. The buffers of a layer in
    `xs` stay stacked, and those of any other are carried from step to step.

    Args:
        f: One step. The carry that it gives must have the structure, shapes and types of the one
            that it got.
        init: The first carry: an array, any structure of arrays, or None.
        xs: An array `(T, ...)`, or any structure of such arrays. With None, each `x` is None.
        length: The number of steps `T`. None takes it from `xs`.
        reverse: Whether to run from the last `x` to the first. The outputs keep the order of `xs`.
        unroll: How many steps to compile as one turn of the loop; True is all of them. More may run
            faster, and take longer to compile.
        **options: Other keywords for `jax.lax.scan`.

    Returns:
        `(carry, ys)`, the last carry and each step's `y`, stacked as `(T, ...)`.

    Examples:
        >>> def thrice(norm):
        ...     return fl.scan(lambda _, x: (None, norm(x)), None, jnp.ones((3, 2, 1)))
        >>> _, norm = fl.in_training(thrice)(fl.BatchNorm(1, momentum=0.5))
        >>> norm.running_mean.tolist()
        [0.875]
    """
    options |= {"length": length, "reverse": reverse, "unroll": unroll}
    xs = dense_where_needed(xs, 0)
    if not Crossing().passes:
        return _scan(f, init, xs, **options)
    loop = Loop(xs)
    return loop.scan(f, init, **options), loop.finish()


class Loop:
    """A loop along `xs`, whose first steps may run in Python, to give the carry its type.

    Keys, buffers and the log are the same whichever way a step runs.
    """

    def __init__(self, xs: Any) -> None:
        self._crossing = Crossing(indexed=True)
        self._members = MappedLayers(self._crossing, xs)
        self._treedef: Any
        self._leaves, self._treedef = jax.tree.flatten(xs)
        self._done = 0
        self._parts: list[tuple] = []  # outputs, members' buffers and the log, each stacked

    def _body(self, f: Step, index: Any, carry: Any, leaves: list, carried: Any = None) -> tuple:
        with self._crossing.entered(index, carried) as effects:
            x = self._members.enter(self._treedef.unflatten(leaves), 0)
            result = self._members.leave(f(renewed(carry), x))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise InputTypeError(f"scan's function must return (carry, output), got {result!r:.60}")
        return result[0], (result[1], self._members.take(effects), effects.log), effects.writes

    def step(self, f: Step, carry: Any) -> Any:
        """Run the next step in Python, and give the new carry."""
        carry, outputs, writes = self._body(
            f, self._done, carry, [x[self._done] for x in self._leaves]
        )
        self._done += 1
        return self._keep(carry, jax.tree.map(lambda y: jnp.asarray(y)[None], outputs), writes)

    def scan(self, f: Step, carry: Any, **options: Any) -> Any:
        """Run the remaining steps as one compiled loop, and give the last carry."""
        written: dict[Any, None] = {}

        def body(state: tuple, leaves: list) -> tuple:
            carry, index, buffers = state
            carry, outputs, writes = self._body(f, index, carry, leaves, buffers)
            written.update(dict.fromkeys(writes))
            new = buffers | {key: (value, True) for key, value in writes.items()}
            return (carry, index + 1, new), outputs

        buffers = collections.OrderedDict(
            ((pass_, cell), (pass_.cells.read(Address(cell)), False))
            for pass_ in self._crossing.passes
            for cell in pass_.cells.writes
            if cell in pass_.cells.writable
        )
        xs = [x[self._done :] for x in self._leaves] if self._done else self._leaves
        outputs: Any
        (carry, _, buffers), outputs = _scan(body, (carry, self._done, buffers), xs, **options)
        return self._keep(carry, outputs, {key: buffers[key][0] for key in written})

    def _keep(self, carry: Any, outputs: tuple, writes: Any) -> Any:
        self._parts.append(outputs)
        self._crossing.commit(Effects(writes, {}))
        return renewed(carry)

    def finish(self) -> Any:
        """Commit what the steps stacked, and give their outputs."""
        ys, rows, logs = zip(*self._parts, strict=True)
        # Checks need no joining, and a step in Python may have settled some of its own.
        checked = [
            {key: log.pop(key) for key in list(log) if key[1].kind == "check"} for log in logs
        ]
        for log in (*checked, _joined_by_key(logs)):
            self._crossing.commit(Effects({}, log))
        self._members.commit(_joined_by_key(rows))
        return renewed(_joined(ys))


def _joined(parts: Any) -> Any:
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *xs: jnp.concatenate(xs), *parts)


def _joined_by_key(parts: tuple) -> Any:
    keys = dict.fromkeys(key for part in parts for key in part)
    return {key: _joined([part[key] for part in parts if key in part]) for key in keys}


def is_compiling() -> bool:
    """Whether operations are being traced into a program, and not run one by one."""
    return under_transform() and is_traced(jax.lax.iota(jnp.int32, 1))


def _scan(f: Step, carry: Any, xs: Any, **options: Any) -> tuple[Any, Any]:
    """`jax.lax.scan`, traced at each call and compiled only if it computes something new.

    Outside `jit`, JAX's own reuses a stale trace of a function that it has seen, and compiles anew
    for every new lambda.
    """

    def loop(carry: Any, xs: Any) -> tuple[Any, Any]:
        return jax.lax.scan(lambda *now: f(*now), carry, xs, **options)

    if is_compiling() or conditions.is_debugging():
        return loop(carry, xs)
    return run_traced(loop, carry, xs)
