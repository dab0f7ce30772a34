"""Comparing a recorded graph with the module that it came from."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from fluxlike.core.arrays import is_inexact, narrow
from fluxlike.core.errors import warn
from fluxlike.interop.aten.program import Graph, TracedProgram
from fluxlike.interop.aten.run import Run
from fluxlike.interop.torch.trace.capture import Capture
from fluxlike.interop.torch.trace.reference import (
    Outcome,
    agree,
    as_real,
    distance,
    fixed_uniform,
    reference,
    size_of,
    weights_for,
)
from fluxlike.interop.torch.trace.subject import Refusal, as_numpy

_KINDS = {"outputs": "{}", "buffers": "the buffer {}", "gradients": "the gradient of {}"}


def _outcome(
    program: TracedProgram,
    graph: Graph,
    capture: Capture,
    arrays: Mapping[str, Any],
    expected: Outcome,
) -> Outcome:
    """What `reference` gives, from the graph. `arrays` has a tied array at each of its paths."""
    first = {id(array): path for path, array in reversed(list(arrays.items()))}
    names = [f"the input {name}" for name in capture.subject.names]
    values = {path: arrays[path] for path in first.values()}
    values |= {n: narrow(as_numpy(x), n) for n, x in zip(names, capture.tensors, strict=True)}

    def total(sources: dict, others: dict, weights: list) -> tuple:
        known = sources | others
        run = Run(program, lambda path: known[first[id(arrays[path])]], fixed_uniform)
        results = run.results(graph, {name: known[name] for name in names})
        pairs = zip(results, weights, strict=True)
        terms = [(as_real(y) * w).sum() for y, w in pairs if is_inexact(y)]
        return sum(terms, jnp.zeros(())), (results, run.written)

    sources = {name: values.pop(name) for name in expected.gradients}
    weights = [weights_for(y.shape, i) for i, y in enumerate(expected.outputs.values())]
    with jax.default_matmul_precision("highest"):
        computed = jax.jit(jax.grad(total, has_aux=True))(
            *jax.device_put((sources, values, weights))
        )
    gradients, (results, written) = jax.device_get(computed)
    buffers = {path: written.get(path, values[path]) for path in expected.buffers if path in values}
    return Outcome(dict(zip(expected.outputs, results, strict=True)), buffers, gradients)


def verify(
    program: TracedProgram, graph: Graph, capture: Capture, arrays: Mapping[str, Any]
) -> None:
    """Refuse a graph whose values, buffers or gradients are not the module's."""
    subject, floats = capture.subject, capture.subject.floats
    run = functools.partial(reference, subject, capture.training, capture.tensors)
    expected, custom = run()
    ours = _outcome(program, graph, capture, arrays, expected)
    # Rounding errors can grow without bound, as in a deep network with new batch norms. A run
    # with its inputs slightly changed shows how far.
    perturbed = functools.cache(lambda: run(max(2e-5, 2 * torch.finfo(floats).eps))[0])
    for kind, label in _KINDS.items():
        theirs = getattr(expected, kind)
        # A gradient that should be zero, as of a bias before a norm, is all rounding errors.
        floor = 1e-5 * max(map(size_of, theirs.values()), default=0) if kind == "gradients" else 0
        for name, array in getattr(ours, kind).items():
            if agree(array, theirs[name], floats, floor):
                continue
            spread = distance(getattr(perturbed(), kind)[name], theirs[name])
            if not agree(array, theirs[name], floats, floor + 4 * spread):
                if kind == "outputs" and not all(map(torch.is_floating_point, capture.tensors)):
                    with jax.disable_jit():  # so that a check on integers raises its own error
                        _outcome(program, graph, capture, arrays, expected)
                cause = _cause(kind, sorted(custom))
                raise Refusal(f"{label.format(name)} {_difference(array, theirs[name])}. {cause}")
    if custom:
        warn(
            f"a trace has no custom backward pass, so {', '.join(sorted(custom))} gets the "
            "gradient of its forward pass. The two are equal on the example"
        )


def _difference(ours: np.ndarray, theirs: np.ndarray) -> str:
    if ours.shape != theirs.shape:
        return f"has the shape {ours.shape} in the trace, but {theirs.shape} in PyTorch"
    return (
        f"differs from PyTorch's on the example: by {distance(ours, theirs):.2g}, where its values "
        f"are about {size_of(theirs):.2g}"
    )


def _cause(kind: str, custom: Sequence[str]) -> str:
    if kind != "gradients":
        return "A trace does not see what goes through NumPy, or state that is not in a buffer"
    if custom:
        return (
            f"A trace has no custom backward pass, which {', '.join(custom)} has. Write it with "
            "detach, as in x + (x.round() - x).detach()"
        )
    return "A trace does not keep hooks on gradients, or changes in place under no_grad"
