"""Running a file in onnxruntime, and comparing it with the function that it was made from."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from fluxlike.environment import optional
from fluxlike.interop.onnx.graph import Graph, is_fixed

# The error allowed, as a share of the size of the value plus that of the output's typical value.
TOLERANCE, HALF_TOLERANCE = 1e-3, 5e-2
_FLOOR = 1e-5  # an output that cancels to zero still has rounding errors


def verify(
    contents: bytes, graph: Graph, reference: Callable[..., Any], example: list, other: list
) -> None:
    """Raise unless the file gives `reference`'s outputs for both lists of inputs."""
    runtime = optional("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # failures come as exceptions
    session = _guarded(runtime.InferenceSession, contents, options, ["CPUExecutionProvider"])
    tolerance = HALF_TOLERANCE if graph.rounds_to_half else TOLERANCE
    for label, inputs in (("the example", example), ("a batch of another size", other)):
        with jax.default_matmul_precision("highest"):  # a GPU would round to TF32
            expected = jax.device_get(reference(inputs))
        if inputs is example and all(y.size and (y != y).all() for y in expected):
            raise ValueError(
                "the model gives only NaN for the example, so the export cannot be checked. "
                "Pass valid data, with every index in range, and check the weights"
            )
        feed = {value.name: array for value, array in zip(graph.inputs, inputs, strict=True)}
        results = zip(graph.outputs, _guarded(session.run, None, feed), expected, strict=True)
        for output, ours, theirs in results:
            if difference := _difference(ours, theirs, tolerance):
                raise RuntimeError(
                    f"on {label}, onnxruntime's {output.name!r} differs from JAX's: {difference}. "
                    "No file was written. Export parts of the model, such as model[:3], to find "
                    "the layer; one that magnifies rounding errors can cause this"
                )


def _guarded(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except Exception as error:  # onnxruntime's errors share no other base class
        raise RuntimeError(
            f"onnxruntime cannot run the exported model, so no file was written: {error}\n"
            "It lacks some operators for float64 and for integers; if the model uses them there, "
            "convert to float32"
        ) from error


def another_batch(
    specs: Sequence[jax.ShapeDtypeStruct], example: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """The example's rows at another batch size, varied so that mixing them up would show."""
    rng, batch = np.random.default_rng(0), []
    for spec, array in zip(specs, example, strict=True):
        if not is_fixed(*spec.shape):
            array = array[np.arange(5 if len(array) == 3 else 3) % len(array)]
            if array.dtype.kind == "f":
                # Shrinking keeps values in the domain of log, arcsin and the like.
                shares = rng.uniform(0.5, 1, array.shape).astype(array.dtype)
                array = array * shares if array.any() else shares
        batch.append(array)
    return batch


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
