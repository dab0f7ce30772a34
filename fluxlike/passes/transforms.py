"""JAX's `vmap` and `checkpoint`, with keys, buffers and the log carried through them."""

import collections
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax

from fluxlike.core.arrays import at_least_f32, is_inexact
from fluxlike.core.errors import TrainingError, public
from fluxlike.core.pass_state import under_transform
from fluxlike.core.tree import is_onehot
from fluxlike.passes.crossing import Crossing, Effects
from fluxlike.passes.stacked_rows import MappedLayers, renewed


def dense_where_needed(tree: Any, axes: Any, *, added: bool = False) -> Any:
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
        return dense_where_needed(f(*args, **kwargs), out_axes, added=True)

    plain = jax.vmap(each, in_axes, out_axes, axis_name, axis_size, spmd_axis_name, **options)
    name = object() if axis_name is None else axis_name
    axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes, 0  # keywords go along axis 0

    @public
    @functools.wraps(f, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = dense_where_needed((args, kwargs), axes)
        crossing = Crossing(indexed=True)
        if not crossing.passes:
            return plain(*args, **kwargs)
        members, integers = (
            MappedLayers(crossing, (args, kwargs)),
            collections.OrderedDict[Any, Any](),
        )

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
