"""JAX's `vmap`, `scan` and `checkpoint`, with keys, buffers and the log carried through them."""

import collections
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from fluxlike.core.arrays import at_least_f32, is_inexact, is_traced
from fluxlike.core.errors import InputTypeError, TrainingError, public
from fluxlike.core.pass_state import Address, under_transform
from fluxlike.core.tree import is_onehot
from fluxlike.passes.crossing import Crossing, Effects
from fluxlike.passes.stacked_rows import Members, renewed

Step = Callable[[Any, Any], tuple[Any, Any]]


def _dense_where_needed(tree: Any, axes: Any, *, added: bool = False) -> Any:
    """A tree with dense arrays for the one-hot ones whose indices lack the mapped axis."""
    if not any(map(is_onehot, jax.tree.leaves(tree, is_onehot))):
        return tree

    def part(axis: Any, node: Any) -> Any:
        def one(x: Any) -> Any:
            lacks = is_onehot(x) and axis is not None and not 0 <= axis < x.ndim - 1 + added
            return x.dense() if lacks else x

        return jax.tree.map(one, node, is_leaf=is_onehot)

    return jax.tree.map(part, axes, tree, is_leaf=lambda x: x is None)


def vmap(
    f: Callable[..., Any],
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: Hashable | None = None,
    axis_size: int | None = None,
    spmd_axis_name: Any = None,
    **options: Any,
) -> Callable[..., Any]:
    """Turn a function of one item into a function of a batch of them, with no Python loop.

    It is `jax.vmap`, for a function that runs layers in a pass. Outside a pass it is JAX's own.

    Each index draws its own keys, and recorded values come back stacked. A mapped layer's buffers
    stay stacked. An unmapped layer's are averaged over the indices, so its integers must not vary.

    Args:
        f: The function of one item. It does not see the mapped axis.
        in_axes: The axis to map over: one for all positional arguments, or a tuple with one for
            each. None gives an argument whole to every index. Keyword arguments are mapped over
            their first axis.
        out_axes: Where the mapped axis goes in the results: one for all, or one for each.
        axis_name: A name by which `f` can combine values across the indices, as
            `jax.lax.pmean(x, axis_name)` does.
        axis_size: The number of indices. None takes it from the mapped arguments.
        spmd_axis_name: The axis of a mesh of devices that the mapped axis is split over, if any.
        **options: Other keywords for `jax.vmap`.

    Returns:
        A function that takes `f`'s arguments and gives its results, each with the mapped axis
            added.

    Examples:
        >>> def masks(dropout):
        ...     return fl.vmap(dropout)(jnp.ones((2, 64)))
        >>> (a, b), _ = fl.in_training(masks)(fl.Dropout(0.5), key=jax.random.key(0))
        >>> bool((a != b).any())
        True
    """

    @functools.wraps(f, updated=())
    def each(*args: Any, **kwargs: Any) -> Any:
        return _dense_where_needed(f(*args, **kwargs), out_axes, added=True)

    plain = jax.vmap(each, in_axes, out_axes, axis_name, axis_size, spmd_axis_name, **options)
    name = object() if axis_name is None else axis_name
    axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes, 0  # keywords go along axis 0

    @public
    @functools.wraps(f, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _dense_where_needed((args, kwargs), axes)
        crossing = Crossing(indexed=True)
        if not crossing.passes:
            return plain(*args, **kwargs)
        members, integers = Members(crossing, (args, kwargs)), collections.OrderedDict[Any, Any]()

        def body(*args: Any, **kwargs: Any) -> tuple:
            with crossing.entered(jax.lax.axis_index(name)) as effects:
                args, kwargs = members.enter((args, kwargs), axes)
                result = members.leave(each(*args, **kwargs))
            jax.tree.broadcast(out_axes, result, is_leaf=lambda x: x is None)  # or it raises
            rows = members.take(effects)
            exact = [key for key, value in effects.writes.items() if not is_inexact(value)]
            integers.update((key, effects.writes.pop(key)) for key in exact)
            return result, rows, effects, integers

        outputs = out_axes, 0, 0, None
        try:
            result, rows, effects, exact = jax.vmap(
                body, in_axes, outputs, name, axis_size, spmd_axis_name, **options
            )(*args, **kwargs)
        except ValueError as error:
            if not integers:
                raise
            raise TrainingError(
                "an integer buffer of an unmapped layer differs between the indices of vmap, and "
                "has no average. Make it a float, map the layer too, or use fluxlike.scan"
            ) from error
        means = {
            k: at_least_f32(x).mean(0).astype(x.dtype) for k, x in effects.writes.items() if len(x)
        }
        crossing.commit(Effects(means | exact, effects.log))
        members.commit(rows)
        return renewed(result)

    return mapped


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

    It is `jax.lax.scan`, for a function that runs layers in a pass. Outside a pass it is JAX's own.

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
    xs = _dense_where_needed(xs, 0)
    if not Crossing().passes:
        return jax.lax.scan(f, init, xs, **options)
    loop = Loop(xs)
    return loop.scan(f, init, **options), loop.finish()


class Loop:
    """A loop along `xs`, whose first steps may run in Python, to give the carry its type.

    Keys, buffers and the log are the same whichever way a step runs.
    """

    def __init__(self, xs: Any) -> None:
        self._crossing = Crossing(indexed=True)
        self._members = Members(self._crossing, xs)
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
        (carry, _, buffers), outputs = jax.lax.scan(
            body, (carry, self._done, buffers), xs, **options
        )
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
    return is_traced(jax.lax.iota(jnp.int32, 1))


def checkpointed(f: Callable[[], Any], **options: Any) -> Any:
    """`f()`, computed again for its gradient."""
    if not under_transform():
        return f()
    crossing = Crossing()

    def body() -> tuple:
        with crossing.entered() as effects:
            result = jax.tree.map(lambda x: x, f())  # layers in it take their latest buffers
        return result, effects

    result, effects = jax.checkpoint(body, **options)()
    crossing.commit(effects)
    return renewed(result)
