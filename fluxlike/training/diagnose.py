"""Finding why a step was not finite, by running its batch again without compilation."""

import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.core.arrays import is_inexact, is_traced
from fluxlike.core.display import header
from fluxlike.core.errors import BadValue, TrainingError
from fluxlike.core.pass_state import Scope
from fluxlike.core.paths import arrays_by_path, substitute
from fluxlike.core.tree import join
from fluxlike.passes.run import watching
from fluxlike.training.objective import Objective, part_of

_HUGE = 1e18


class BadBatch(TrainingError, ValueError):
    """The error for a step that failed on a wrong value in its data."""


class Failure(NamedTuple):
    """The diagnosis of a failed step, with the class of error to raise for it."""

    kind: type[TrainingError]
    step: int
    cause: str


def _flaws(tree: Any) -> Iterator[tuple[str, float, tuple[int, ...]]]:
    """For each array with a value that is not finite: its path, the first such value, and where."""
    for path, array in arrays_by_path(tree).items():
        if (
            is_inexact(array)
            and not is_traced(array)
            and not jax.device_get(jnp.isfinite(array).all())
        ):
            values = np.asarray(jax.device_get(array))
            where = tuple(map(int, np.argwhere(~np.isfinite(values))[0]))
            yield path, values[where].item(), where


def _replay(objective: Objective, arrays: Sequence[Any], data: tuple, key: jax.Array) -> str | None:
    """The cause, if it lies in this carry and batch. A wrong value in them raises `BadValue`."""
    broken: list[str] = []
    inputs: tuple = (*data, key)

    def watch(scope: Scope, member: str, layer: Any, output: Any) -> None:
        path = join(scope.path, member)
        if not broken and (flaw := next(_flaws(output), None)):
            place = f"{path}: {header(layer)}" if path else header(layer)
            broken.append(f"{place} is the first layer whose output holds {flaw[1]}")

    def watched(model: Any, *batch: Any) -> Any:
        with watching(model, watch):
            return objective.loss(model, *batch)

    def at(params: list) -> Any:
        return objective.run(substitute(arrays, objective.view.indices, params), *inputs).loss

    result = dataclasses.replace(objective, loss=watched).run(arrays, *inputs)
    paths = objective.form.paths
    if np.isfinite(loss := jax.device_get(result.loss)):
        for index, value, _ in _flaws(result.buffers):
            return f"the buffer {paths[objective.form.buffers[int(index)]]} would become {value}"
        for _, value, _ in _flaws(result.carry):
            return f"the carry would hold {value}"
        grads = jax.grad(at)(objective.view.pick(arrays))
        bad = [paths[objective.view.indices[int(index)]] for index, _, _ in _flaws(grads)]
        if not bad:
            sizes = jax.device_get([jnp.abs(g).max(initial=0) for g in grads])
            if max(sizes) < _HUGE:
                return None
            path = paths[objective.view.indices[int(np.argmax(sizes))]]
            return (
                f"the gradient of {path} is {max(sizes):.0e}, too large to square. Scale the data"
            )
        summary = f"the loss is {loss:g}, but the gradient of {', '.join(bad[-3:])} is not finite"
        advice = (
            "Look for sqrt, log, a norm or a division at zero, also in the unused branch of a where"
        )
    else:
        summary = (
            broken[0]
            if broken
            else f"every layer's output is finite, but the loss itself is {loss}"
        )
        advice = "Lower the learning rate, or look for a bad log: logits need logitcrossentropy"
    if objective.compute_dtype == jnp.float16:
        advice += ". And float16 ends at 65,504: scale the data and its padding, or use bfloat16"
    for path, value, where in _flaws(data[1]):
        raise BadValue(
            f"input {path} of the batch holds {value} at position {where}. Clean or mask the data"
        ).at(where)
    for index, value, _ in _flaws(list(arrays)):
        return f"{summary}, and its own {paths[int(index)]} holds {value}. Check the optimiser"
    return f"{summary}. {advice}"


def diagnose(
    objective: Objective,
    arrays: Sequence[Any],
    carry: tuple,
    batch: tuple,
    key: jax.Array,
    step: int,
    rows: np.ndarray | None,
) -> Failure:
    """Replay a failed step. `rows` says which items of the data the batch holds."""
    kind, cause, start, data = TrainingError, None, 0, (carry, batch)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they were given when the step was compiled
            parts = objective.parts(*data)
            cause = None if parts else _replay(objective, arrays, data, key)
            for starts, size in parts:
                for start in starts.tolist():
                    cause = cause or _replay(objective, arrays, *part_of(data, key, start, size))
    except BadValue as error:
        kind, cause = BadBatch, str(error)
        if start:
            cause += f". Positions count from row {start} of the batch"
        if rows is not None and error.row is not None and start + error.row < len(rows):
            cause += f". That row is item {rows[start + error.row]} of the data"
    cause = cause or (
        "the loss and its gradient are finite when replayed, so the optimiser's update probably is "
        "not. Check its learning rate and schedule"
    )
    return Failure(kind, step, cause)
