"""What one batch says about a model, in a form that adds up over batches."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from fluxlike.core.errors import ShapeError, warn
from fluxlike.inputs import checks
from fluxlike.inputs.convert import as_array


@jax.tree_util.register_pytree_node_class
class Collect:
    """A metric over all the data: the rows of each batch are gathered, and `f` is called once.

    Args:
        f: Takes one NumPy array for each of `arrays`, with the rows of all batches, and gives a
            number.
        *arrays: This batch's rows, each `(N, ...)`. They are kept on the host.

    Examples:
        >>> data = fl.DataLoader(np.array([1.0, 2.0, 9.0]), 2)
        >>> fl.evaluate(lambda m, x: {"median": fl.Collect(np.median, x)}, fl.Chain(), data)
        {'median': 2.0}
    """

    def __init__(self, f: Callable[..., Any], *arrays: Any) -> None:
        self.f = checks.function("f", f)
        self.arrays = tuple(jax.lax.stop_gradient(as_array(x, "a collected array")) for x in arrays)
        if not arrays or not all(x.ndim for x in self.arrays):
            raise ShapeError(
                "Collect takes arrays with a row for each item; for one number, x[None]"
            )

    def tree_flatten(self) -> tuple[tuple, Any]:
        return self.arrays, self.f

    @classmethod
    def tree_unflatten(cls, f: Any, arrays: Any) -> "Collect":
        made = object.__new__(cls)
        made.f, made.arrays = f, tuple(arrays)
        return made


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Term:
    """A part of a number, with the way in which batches' parts give the whole data's.

    Attributes:
        kind: A `"mean"` is weighed by its count of items, and `"rows"` by the batch's rows. A
            `"sum"` adds up. A `"ratio"` has a total as its value, and is divided by its count.
        value: An array, whose items are each such a part. None stands for the loss itself.
        count: One for each of those, unless `size` gives it.
        size: A count that is known when tracing, and so need not leave the device.
    """

    kind: Literal["mean", "rows", "sum", "ratio"] = dataclasses.field(metadata={"static": True})
    value: Any
    count: Any = None
    size: int | None = dataclasses.field(default=None, metadata={"static": True})

    def items(self, rows: int) -> Any:
        """What it is weighed by, in a batch of that many rows."""
        if self.kind == "rows":
            return rows
        return self.size if self.count is None else self.count


class Report(NamedTuple):
    """One batch's loss and metrics, each as the terms that it is the sum of, and collected rows."""

    terms: dict[str, list[Term]]  # the loss's are under "loss"
    collected: dict[str, tuple]
    warnings: dict[str, jax.Array]  # whether to give each


def merged(stacks: Sequence[Report], rows: Sequence[int]) -> Report:
    """One batch's report from those of its parts, which come in stacks of so many rows a part."""

    def term(*parts: Term) -> Term:
        kind, values = parts[0].kind, jnp.concatenate([part.value for part in parts])
        if kind == "sum":
            return Term(kind, values.sum(0))
        pairs = zip(parts, rows, strict=True)
        counts = jnp.concatenate([jnp.broadcast_to(x.items(n), x.value.shape) for x, n in pairs])
        total = counts.sum(0)
        if kind == "ratio":
            return Term(kind, values.sum(0), total)
        shares = counts.astype(values.dtype) / jnp.maximum(total[None], 1).astype(values.dtype)
        return Term(kind, (values * shares).sum(0), None if kind == "rows" else total)

    terms = {name: [*map(term, *(x.terms[name] for x in stacks))] for name in stacks[0].terms}
    collected = jax.tree.map(joined_rows, *(x.collected for x in stacks))
    warnings = jax.tree.map(lambda *xs: jnp.concatenate(xs).any(), *(x.warnings for x in stacks))
    return Report(terms, collected, warnings)


def joined_rows(*stacks: jax.Array) -> jax.Array:
    return jnp.concatenate([jax.lax.collapse(stack, 0, 2) for stack in stacks])


def value_of(terms: Sequence[Term]) -> jax.Array:
    """The number that one batch's terms make."""
    parts = [x.value / x.count if x.kind == "ratio" else x.value.sum() for x in terms]
    return functools.reduce(operator.add, parts)


def give_warnings(warnings: Mapping[str, Any], given: set[str]) -> None:
    """Give the warnings, on the host, that are due and were not `given` before."""
    for message, found in warnings.items():
        if message not in given and found.any():
            given.add(message)
            warn(message)
