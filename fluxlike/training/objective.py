"""A user's loss as a pure function of a model's arrays, with its metrics and its gradient."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.core.arrays import at_least_f32
from fluxlike.core.errors import InputTypeError, ShapeError, warn
from fluxlike.core.paths import Form, flatten, substitute
from fluxlike.core.tree import is_layer
from fluxlike.editing.casts import cast_arrays
from fluxlike.kernels.precision import with_wide_sums
from fluxlike.metrics.report import UNEVEN, Collect, Fixed, Report, batch_size, data_of, measure
from fluxlike.training.optimise import View


class Outcome(NamedTuple):
    """What one batch gives."""

    loss: jax.Array
    report: Report
    buffers: list[jax.Array]
    carry: tuple
    grads: list[jax.Array]


@dataclasses.dataclass(frozen=True)
class Objective:
    """A user's loss in a training pass, as a function of the arrays of a model of one form.

    If it `carries` state, that is the first part of each batch here.
    """

    loss: Callable[..., Any]
    form: Form
    view: View
    compute_dtype: Any
    accumulate: int
    carries: bool = False

    @property
    def buffers(self) -> list[int]:
        """The indices of the arrays that a pass may change."""
        return [i for i, use in enumerate(self.form.first_uses) if use.buffer and not use.frozen]

    def run(self, arrays: Sequence[Any], batch: tuple, key: jax.Array) -> Outcome:
        """All but the gradient."""
        kept, used = self.buffers, arrays
        if self.compute_dtype is not None:
            # Buffers are sums over many steps, which half precision would round away.
            cast = cast_arrays(arrays, self.form, self.compute_dtype)
            used = substitute(cast, kept, [arrays[index] for index in kept])
        carry, data = batch[: self.carries], batch[self.carries :]
        found = measure(self.loss, self.form.build(used), carry, data, key, training=True)
        if found.loss is None:
            raise InputTypeError("the function must return a loss, or (loss, {name: metric})")
        if self.accumulate == 1:
            found.report.warnings.pop(UNEVEN, None)
        new = flatten(found.model)[0]
        buffers = [new[index] for index in kept]
        return Outcome(found.loss, found.report, buffers, _like(carry, found.carry), [])

    def whole(self, arrays: Sequence[Any], batch: tuple, key: jax.Array, scale: Any = 1) -> Outcome:
        def scaled(params: list) -> tuple[jax.Array, Outcome]:
            outcome = self.run(substitute(arrays, self.view.indices, params), batch, key)
            if type(outcome.loss) is not type(params[0]):  # it missed the gradient's trace
                warn(
                    "the loss does not depend on the parameters of the model that it is given, so "
                    "nothing is trained. Use its first argument, and not a model from outside"
                )
            return outcome.loss * scale, outcome

        grads, outcome = with_wide_sums(jax.grad(scaled, has_aux=True), self.view.pick(arrays))
        return outcome._replace(grads=[(g.conj() / scale).astype(g.dtype) for g in grads])

    def parts(self, batch: tuple) -> list[tuple[np.ndarray, int]]:
        """How `accumulate` splits a batch: for each size of part, where those parts start."""
        size = batch_size(batch[self.carries :])
        if lengths := {len(x) for x in data_of(batch)} - {size}:
            raise ShapeError(
                f"accumulate splits every array of a batch, and not all have {size} rows: {lengths}"
            )
        small, larger = divmod(size, self.accumulate)
        edge = larger * (small + 1)
        runs = [(0, edge, small + 1), (edge, size, small)]
        return [
            (np.arange(start, stop, step, dtype=np.int32), step)
            for start, stop, step in runs
            if stop > start
        ]

    def __call__(
        self, arrays: Sequence[Any], batch: tuple, key: jax.Array, scale: Any = 1
    ) -> Outcome:
        if self.accumulate == 1:
            return self.whole(arrays, batch, key, scale)
        params, buffers = self.view.pick(arrays), [arrays[index] for index in self.buffers]
        grads, stacks = [at_least_f32(jnp.zeros_like(x)) for x in params], []
        for starts, size in self.parts(batch):

            def add(sums: tuple, start: jax.Array, size: int = size) -> tuple:
                current = substitute(arrays, self.buffers, sums[0])
                part = self.whole(current, *part_of(batch, key, start, size), scale)
                weight = jnp.float32(1 if _is_sum(part) else abs(part.report.weight()))
                added = [
                    a + at_least_f32(b) * weight for a, b in zip(sums[1], part.grads, strict=True)
                ]
                count = jnp.float32(part.report.weight())
                return (part.buffers, added), (part._replace(buffers=[], grads=[]), weight, count)

            (buffers, grads), stack = _repeat(add, (buffers, grads), starts)
            stacks.append(stack)
        parts, each, counts = zip(*stacks, strict=True)
        weights = jnp.concatenate(each)
        total = 1 if _is_sum(parts[0]) else jnp.maximum(weights.sum(), 1)
        loss = (jnp.concatenate([part.loss for part in parts]) * weights).sum() / total
        report = _merged([part.report for part in parts], jnp.concatenate(counts).sum())
        if _is_sum(parts[0]):
            report.warnings.pop(UNEVEN)
        carry = jax.tree.map(_rows, *(part.carry for part in parts))
        grads = [(g / total).astype(x.dtype) for g, x in zip(grads, params, strict=True)]
        return Outcome(loss, report, buffers, carry, grads)


def _like(old: tuple, new: tuple) -> tuple:
    """A new carry in the old one's types."""
    before, after = (jax.tree.map(jnp.shape, carry) for carry in (old, new))
    if before != after:
        raise ShapeError(
            f"the carry must keep its shapes, but {before[0]} became {after[0]}. Start it with the "
            "batch's size, as initialstates(layer, batch) does, and give the loader partial=False"
        )
    return jax.tree.map(lambda a, b: jnp.asarray(b).astype(a.dtype), old, new)


def _is_sum(outcome: Outcome) -> bool:
    return isinstance(outcome.report.count, Fixed) and outcome.report.count.summed


def _rows(*stacks: jax.Array) -> jax.Array:
    return jnp.concatenate([stack.reshape(-1, *stack.shape[2:]) for stack in stacks])


def _merged(reports: list[Report], count: jax.Array) -> Report:
    """One report from those of the parts, which are stacked by their size."""
    metrics = jax.tree.map(lambda *xs: jnp.concatenate(xs).sum(0), *(r.metrics for r in reports))
    warnings = jax.tree.map(lambda *xs: jnp.concatenate(xs).any(), *(r.warnings for r in reports))
    collected = {
        name: Collect(first.f, *map(_rows, *(r.collected[name].arrays for r in reports)))
        for name, first in reports[0].collected.items()
    }
    return Report(count, metrics, collected, warnings)


def part_of(batch: tuple, key: jax.Array, start: Any, size: int) -> tuple[tuple, jax.Array]:
    """Some rows of a batch, and their key."""

    def rows(x: Any) -> Any:
        return x if is_layer(x) or not np.ndim(x) else jax.lax.dynamic_slice_in_dim(x, start, size)

    return jax.tree.map(rows, batch, is_leaf=is_layer), jax.random.fold_in(key, start)


def _repeat(step: Callable[..., tuple], carry: Any, xs: np.ndarray) -> tuple:
    """`scan`, unrolled on the CPU, where XLA's convolutions are many times slower inside a loop."""
    looped, unrolled = (functools.partial(jax.lax.scan, step, unroll=flag) for flag in (1, True))
    return jax.lax.platform_dependent(carry, xs, cpu=unrolled, default=looped)
