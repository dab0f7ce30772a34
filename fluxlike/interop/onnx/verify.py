"""Running a file in onnxruntime, and comparing it with the function that it was made from."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from fluxlike.core.errors import InputError
from fluxlike.interop.onnx.graph import Graph
from fluxlike.runtime.environment import optional

# The error allowed, as a share of the size of the value plus that of the output's typical value.
TOLERANCE, HALF_TOLERANCE = 1e-3, 5e-2
_FLOOR = 1e-5  # an output that cancels to zero still has rounding errors


class Mismatch(NamedTuple):
    """The first output on which a file and JAX disagree."""

    trial: int
    output: str
    difference: str


def first_mismatch(
    path: Path, graph: Graph, reference: Callable[..., Any], trials: Sequence[list]
) -> Mismatch | None:
    """Compare a file with `reference` on some lists of inputs, of which the example is first."""
    runtime = optional("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # failures come as exceptions
    session = _in_runtime(runtime.InferenceSession, str(path), options, ["CPUExecutionProvider"])
    tolerance = HALF_TOLERANCE if graph.rounds_to_half else TOLERANCE
    for trial, inputs in enumerate(trials):
        # A GPU would round to TF32. The example has had its warnings, and other sizes are ours.
        with jax.default_matmul_precision("highest"), warnings.catch_warnings(action="ignore"):
            expected = jax.device_get(reference(inputs))
        if trial == 0 and all(y.size and (y != y).all() for y in expected):
            raise InputError(
                "the model gives only NaN for the example, so the export cannot be checked. "
                "Pass valid data, with every index in range, and check the weights"
            )
        feed = {value.name: array for value, array in zip(graph.inputs, inputs, strict=True)}
        results = zip(graph.outputs, _in_runtime(session.run, None, feed), expected, strict=True)
        for output, ours, theirs in results:
            if difference := _difference(ours, theirs, tolerance):
                return Mismatch(trial, output.name, difference)
    return None


def _in_runtime(function: Callable[..., Any], *args: Any) -> Any:
    """Call onnxruntime, and explain any failure."""
    try:
        return function(*args)
    except Exception as error:  # onnxruntime's errors share no other base class
        raise RuntimeError(
            f"onnxruntime cannot run the exported model, so no file was written: {error}\n"
            "It lacks some operators for float64 and for integers; if the model uses them there, "
            "convert to float32"
        ) from error


def _difference(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> str | None:
    """The worst disagreement in words, if there is one. Where JAX gives NaN, anything goes."""
    if actual.shape != expected.shape:
        return f"its shape is {actual.shape}, not {expected.shape}"
    if actual.dtype.kind != "f":
        excess = (actual != expected).astype(float)
    else:
        actual, expected = actual.astype(float), expected.astype(float)
        sizes = np.abs(np.where(np.isfinite(expected), expected, 0))
        # The median, since one huge value, such as a masked score, must not excuse the rest.
        typical = np.quantile(sizes[sizes > 0], 0.5, method="lower") if sizes.any() else 0
        with np.errstate(invalid="ignore"):
            excess = np.abs(actual - expected) - tolerance * (sizes + typical) - _FLOOR
        agreed = (actual == expected) | np.isnan(expected)
        excess = np.where(agreed, 0, np.where(np.isnan(excess), np.inf, excess))
    if not (excess > 0).any():
        return None
    worst = tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
    return f"at {worst} it is {actual[worst]:.6g}, not {expected[worst]:.6g}"
