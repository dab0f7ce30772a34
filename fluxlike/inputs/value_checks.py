"""Checks on the values in arrays, which raise at once or, when traced, report to the pass."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

from fluxlike.core.arrays import is_traced
from fluxlike.core.errors import BadValue, InputTypeError, warn
from fluxlike.core.names import VALUE_CHECK
from fluxlike.core.pass_state import Log, Pass, Topic, open_passes

# In a pass's log: a check ran under a JAX transform that no `Crossing` carries values out of.
UNSEEN = Topic("unseen check")
# In a pass's log: such checks are to be shown to `checkify`.
EXPOSE = Topic("expose checks")


def within(indices: Any, count: int) -> Any:
    """Which indices lie in `range(count)`."""
    return (indices >= 0) & (indices <= min(count - 1, jnp.iinfo(indices.dtype).max))


@dataclasses.dataclass
class CheckResults:
    """The answers of the checks in traced code, as traced booleans."""

    good: list[jax.Array] = dataclasses.field(default_factory=list)
    warnings: dict[str, jax.Array] = dataclasses.field(default_factory=dict)  # by their warning

    def all_good(self) -> jax.Array | None:
        return functools.reduce(jnp.logical_and, self.good) if self.good else None

    def all_quiet(self) -> jax.Array | None:
        """Whether there is nothing to raise, and nothing to warn of."""
        return CheckResults([*self.good, *(~found for found in self.warnings.values())]).all_good()


def results(log: Log) -> CheckResults:
    """What a pass's checks found. Those that are concrete by now raise or warn."""
    found = CheckResults()
    for topic, value in log:
        if topic.kind == "check" and is_traced(value[0]):
            found.good.append(~value[0].any())
        elif topic.kind == "check":
            _complain(value[0], value[1], topic.detail, has_rows=False)
        elif topic.kind == "warning" and is_traced(value):
            found.warnings[topic.detail] = found.warnings.get(topic.detail, False) | value.any()
        elif topic.kind == "warning" and jax.device_get(value.any()):
            warn(topic.detail)
    return found


def require(
    good: Callable[[Any], Any], values: Any, complaint: Callable[[Any, Any], str], mask: Any = None
) -> jax.Array | None:
    """Check that `good(values)` is true wherever a mask keeps an item.

    Concrete values raise at once, with `complaint(value, position)`. For traced ones the answer is
    a traced boolean, for `nan_unless`. It is logged too, since an `argmax` would hide a NaN.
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


def warn_if(suspect: Any, message: str) -> None:
    """Warn if any of `suspect` is true. `Trainer`, `evaluate` and `predict` do it when traced."""
    found = suspect.any()
    if is_traced(found):
        for pass_ in filter(Pass.in_reach, open_passes()):
            pass_.log.append((Topic("warning", message, detail=message), found))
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
        raise InputTypeError(f"each {what} must be an integer, got {indices.dtype}; {fix}")
    return require(lambda x: within(x, count), indices, out_of_range(what, count), mask)


def nan_unless(result: jax.Array, good: jax.Array | None) -> jax.Array:
    """Turn a result and its gradient to NaN if a traced check failed."""
    if good is None:
        return result
    with jax.named_scope(VALUE_CHECK):
        factor = jnp.where(good, 1, jnp.nan).astype(result.dtype)
    return result * factor
