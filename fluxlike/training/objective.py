"""A user's loss as a pure function of a model's arrays, with its metrics and its gradient."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike import checks
from fluxlike.autodiff import loss_and_extras
from fluxlike.core.arrays import at_least_f32
from fluxlike.core.errors import ShapeError, warn
from fluxlike.core.paths import Form, flatten, substitute
from fluxlike.kernels.precision import with_wide_sums
from fluxlike.training import doubts
from fluxlike.training.optimise import View
from fluxlike.training_pass import checked_pass
from fluxlike.values import cast_arrays

Metrics = dict[str, jax.Array]  # for each name, a total and a count


def batch_size(batch: Any) -> int:
    """The length that most of a batch's arrays have, or else the one with the most axes."""
    shapes = [shape for leaf in jax.tree.leaves(batch) if (shape := getattr(leaf, "shape", ()))]
    lengths = [shape[0] for shape in shapes]
    return max(shapes, key=lambda s: (lengths.count(s[0]), len(s)), default=(1,))[0]


def tallied(metrics: Any, size: int) -> Metrics:
    """Metrics as totals and counts, which add up across batches."""
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise TypeError(
            f"return the loss, or (loss, {{name: metric}}); got {metrics!r:.60} beside it"
        )

    def pair(value: Any) -> jax.Array:
        parts = (
            value
            if isinstance(value, tuple)
            else (jnp.mean(at_least_f32(jnp.asarray(value))) * size, size)
        )
        if len(parts) != 2:
            raise TypeError(f"a metric is a number or (total, count), got a tuple of {len(parts)}")
        return jnp.stack([at_least_f32(jnp.asarray(part)).sum() for part in parts])

    return {name: jax.lax.stop_gradient(pair(value)) for name, value in metrics.items()}


def loss_and_metrics(result: Any, size: int) -> tuple[jax.Array, Metrics]:
    loss, extras = loss_and_extras(result)
    metrics = tallied(extras[0] if len(extras) == 1 else extras, size) if extras else {}
    if "loss" in metrics:
        raise ValueError('a metric cannot be called "loss"; choose another name')
    return at_least_f32(loss), metrics


class Outcome(NamedTuple):
    """What one batch gives."""

    loss: jax.Array
    metrics: Metrics
    buffers: list[jax.Array]
    grads: list[jax.Array]


@dataclasses.dataclass(frozen=True)
class Objective:
    """`loss(model, *batch)` in a training pass, on the arrays of a model of one form."""

    loss: Callable[..., Any]
    form: Form
    view: View
    compute_dtype: Any
    accumulate: int

    @property
    def buffers(self) -> list[int]:
        """The indices of the arrays that a pass may change."""
        return [i for i, use in enumerate(self.form.first_uses) if use.buffer and not use.frozen]

    def run(self, arrays: Sequence[Any], batch: tuple, key: jax.Array) -> tuple[jax.Array, tuple]:
        """The loss, with the metrics and the new buffers."""
        kept, used = self.buffers, arrays
        if self.compute_dtype is not None:
            # Buffers are sums over many steps, which half precision would round away.
            used = substitute(
                cast_arrays(arrays, self.form, self.compute_dtype), kept, [arrays[i] for i in kept]
            )
        result, after, answers = checked_pass(
            lambda m: self.loss(m, *batch), self.form.build(used), key, training=True
        )
        loss, metrics = loss_and_metrics(result, batch_size(batch))
        new = flatten(after)[0]
        return checks.poison(loss, answers.all_good()), (
            metrics | doubts.as_metrics(answers.doubts),
            [new[index] for index in kept],
        )

    def whole(self, arrays: Sequence[Any], batch: tuple, key: jax.Array, scale: Any = 1) -> Outcome:
        def scaled(params: list) -> tuple[jax.Array, tuple]:
            loss, rest = self.run(substitute(arrays, self.view.indices, params), batch, key)
            if type(loss) is not type(params[0]):  # it did not pass through the gradient's trace
                warn(
                    "the loss does not depend on the parameters of the model that it is given, so "
                    "nothing is trained. Use its first argument, and not a model from outside"
                )
            return loss * scale, (loss, *rest)

        gradient = jax.grad(scaled, has_aux=True)
        grads, (loss, metrics, buffers) = with_wide_sums(gradient, self.view.pick(arrays))
        return Outcome(loss, metrics, buffers, [(g.conj() / scale).astype(g.dtype) for g in grads])

    def parts(self, batch: tuple) -> list[tuple[np.ndarray, int]]:
        """How `accumulate` splits a batch: for each size of part, where those parts start."""
        size = batch_size(batch)
        if lengths := {len(x) for x in jax.tree.leaves(batch) if np.ndim(x)} - {size}:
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
        total, buffers = batch_size(batch), [arrays[index] for index in self.buffers]
        grads = [at_least_f32(jnp.zeros_like(x)) for x in self.view.pick(arrays)]
        sums = []
        for starts, size in self.parts(batch):

            def add(carry: tuple, start: jax.Array, size: int = size) -> tuple:
                current = substitute(arrays, self.buffers, carry[0])
                part = self.whole(current, *part_of(batch, key, start, size), scale)
                summed = [a + b * (size / total) for a, b in zip(carry[1], part.grads, strict=True)]
                return (part.buffers, summed), (part.loss * (size / total), part.metrics)

            (buffers, grads), each = repeat(add, (buffers, grads), starts)
            sums.append(each)
        loss, metrics = jax.tree.map(lambda *xs: jnp.concatenate(xs).sum(0), *sums)
        typed = [g.astype(x.dtype) for g, x in zip(grads, self.view.pick(arrays), strict=True)]
        return Outcome(loss, metrics, buffers, typed)


def part_of(batch: tuple, key: jax.Array, start: Any, size: int) -> tuple[tuple, jax.Array]:
    """Some rows of a batch, and their key."""

    def rows(x: Any) -> Any:
        return jax.lax.dynamic_slice_in_dim(x, start, size) if np.ndim(x) else x

    return jax.tree.map(rows, batch), jax.random.fold_in(key, start)


def repeat(step: Callable[..., tuple], carry: Any, xs: np.ndarray) -> tuple:
    """`scan`, unrolled on the CPU, where XLA's convolutions are many times slower inside a loop."""
    looped, unrolled = (functools.partial(jax.lax.scan, step, unroll=flag) for flag in (1, True))
    return jax.lax.platform_dependent(carry, xs, cpu=unrolled, default=looped)
