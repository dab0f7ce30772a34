"""Checks on arguments, shapes and index values that layers and losses share."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

from fluxlike.core.arrays import is_traced
from fluxlike.core.errors import BadValue, ShapeError, warn
from fluxlike.core.passes import Log, Pass, Topic, open_passes

# In a pass's log: a check ran under a JAX transform that no `Crossing` carries values out of.
UNSEEN = Topic("unseen check")
# In a pass's log: such checks are to be shown to `checkify`.
EXPOSE = Topic("expose checks")


def is_fixed(*sizes: Any) -> bool:
    """Whether all the sizes are numbers. While a model is exported, its free sizes are symbols."""
    return not any(map(jax.export.is_symbolic_dim, sizes))


def integer(name: str, value: Any, *, least: int = 1) -> int:
    if not is_fixed(value) and value >= least:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r:.60}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def integers(**values: Any) -> tuple[int, ...]:
    """Positive integers, each checked under its keyword."""
    return tuple(integer(name, value) for name, value in values.items())


def real(name: str, value: Any, low: float = 0.0, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r:.60}")
    if not low <= float(value) <= high:
        bounds = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
        raise ValueError(f"{name} must be {bounds}, got {value}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r:.60}")
    return bool(value)


def function(name: str, value: Any) -> Callable[..., Any]:
    if isinstance(value, type):
        raise TypeError(f"{name} is the class {value.__name__}; build it: {value.__name__}(...)")
    if not callable(value):
        raise TypeError(f"{name} must be a function or a layer, such as relu; got {value!r:.60}")
    return value


def sizes(name: str, value: Any) -> tuple[int, ...]:
    """A tuple with one positive size for each spatial axis."""
    if not isinstance(value, tuple | list) or not value:
        raise TypeError(
            f"{name} must be a tuple with one size for each spatial axis, "
            f"such as (3, 3) for images or (3,) for sequences; got {value!r:.60}"
        )
    return tuple(integer(name, size) for size in value)


def per_axis(name: str, value: Any, rank: int, *, least: int = 1) -> tuple[int, ...]:
    """One integer for each of `rank` axes, from one for all or one each."""
    values = value if isinstance(value, tuple | list) else [value] * rank
    if len(values) != rank:
        raise ValueError(f"{name} must be one integer or {rank} of them, got {value!r}")
    return tuple(integer(name, item, least=least) for item in values)


def features(x: Any, expected: Sequence[int], name: str = "input") -> None:
    """Check the last axes of an array."""
    shape, expected = tuple(x.shape), tuple(expected)
    if shape[-len(expected) :] == expected:
        return
    if len(expected) > 1 or not shape:
        raise ShapeError(f"expected the {name}'s shape to end in {expected}, got {shape}")
    fix = f"Change this layer's size to {shape[-1]}, or what comes before it"
    if len(shape) > 2 and math.prod(shape[1:]) == expected[0]:
        fix = "Put flatten before this layer"
    elif len(shape) > 1 and expected[0] in shape[:-1]:
        fix += ". If the features are on another axis, move them last with from_layout"
    raise ShapeError(
        f"expected {expected[0]} features on the last axis of the {name}, got {shape[-1]} "
        f"(shape {shape}). {fix}"
    )


def within(indices: Any, count: int) -> Any:
    """Which indices lie in `range(count)`."""
    return (indices >= 0) & (indices <= min(count - 1, jnp.iinfo(indices.dtype).max))


@dataclasses.dataclass
class Answers:
    """What the checks in traced code found, as traced booleans."""

    good: list[jax.Array] = dataclasses.field(default_factory=list)
    doubts: dict[str, jax.Array] = dataclasses.field(default_factory=dict)  # by their warning

    def all_good(self) -> jax.Array | None:
        return functools.reduce(jnp.logical_and, self.good) if self.good else None

    def all_quiet(self) -> jax.Array | None:
        """Whether there is nothing to raise, and nothing to warn of."""
        return Answers([*self.good, *(~found for found in self.doubts.values())]).all_good()


def answers(log: Log) -> Answers:
    """What a pass's checks found. Those that are concrete by now raise or warn."""
    found = Answers()
    for topic, value in log:
        if topic.kind == "check" and is_traced(value[0]):
            found.good.append(~value[0].any())
        elif topic.kind == "check":
            _complain(value[0], value[1], topic.detail, has_rows=False)
        elif topic.kind == "doubt" and is_traced(value):
            found.doubts[topic.detail] = found.doubts.get(topic.detail, False) | value.any()
        elif topic.kind == "doubt" and jax.device_get(value.any()):
            warn(topic.detail)
    return found


def require(
    good: Callable[[Any], Any], values: Any, complaint: Callable[[Any, Any], str], mask: Any = None
) -> jax.Array | None:
    """Check that `good(values)` is true wherever a mask keeps an item.

    Concrete values raise at once, with `complaint(value, position)`. For traced ones the answer is
    a traced boolean, for `poison`. It goes into the log too, since an `argmax` would hide a NaN.
    """
    if is_traced(values):
        values = jax.lax.stop_gradient(values)  # concrete again, if only a gradient traced it
    if not is_traced(values, mask):
        values, kept = jax.device_get((values, True if mask is None else mask))
        _complain(~good(values) & kept, values, complaint)
        return None
    bad = ~good(values) if mask is None else ~good(values) & mask
    for pass_ in open_passes():
        if pass_.in_reach():
            pass_.log.append((Topic("check", detail=complaint), (bad, jnp.asarray(values))))
        elif any(topic == EXPOSE for topic, _ in pass_.log[:1]):
            checkify.debug_check(~bad.any(), "a check on values failed")
        else:
            pass_.log.append((UNSEEN, None))
    return ~bad.any()


def _complain(bad: Any, values: Any, complaint: Callable[..., str], has_rows: bool = True) -> None:
    if (bad := jax.device_get(bad)).any():
        values = jax.device_get(jax.lax.stop_gradient(values) if is_traced(values) else values)
        where = tuple(int(i) for i in np.argwhere(bad)[0])
        error = BadValue(complaint(values[where], where[0] if len(where) == 1 else where))
        raise error.at(where if has_rows else ())


def doubt(suspect: Any, message: str) -> None:
    """Warn if any of `suspect` is true. `Trainer`, `evaluate` and `predict` do it when traced."""
    found = suspect.any()
    if is_traced(found):
        for pass_ in filter(Pass.in_reach, open_passes()):
            pass_.log.append((Topic("doubt", message, detail=message), found))
    elif jax.device_get(found):
        warn(message)


def row(position: int | tuple[int, ...]) -> str:
    """A row, for a complaint."""
    return "the only row" if position == () else f"the row at position {position}"


def out_of_range(what: str, count: int) -> Callable[[Any, Any], str]:
    """The complaint about an index."""
    return lambda value, position: (
        f"{what} {value} at position {position} is out of range: there are {count}, numbered 0 "
        f"to {count - 1}. Renumber it, or if it is padding, pass mask="
    )


def in_range(indices: Any, count: int, what: str, mask: Any = None) -> jax.Array | None:
    """`require` that indices are integers in `range(count)`."""
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        fix = "convert with astype(int)"
        if indices.shape[-1:] == (count,):
            fix = "for one-hot rows use onecold(x), and for whole numbers astype(int)"
        raise TypeError(f"each {what} must be an integer, got {indices.dtype}; {fix}")
    return require(lambda x: within(x, count), indices, out_of_range(what, count), mask)


def poison(result: jax.Array, good: jax.Array | None) -> jax.Array:
    """Turn a result and its gradient to NaN if a traced check failed."""
    return result if good is None else result * jnp.where(good, 1, jnp.nan).astype(result.dtype)
