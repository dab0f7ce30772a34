"""From a model and an example to a checked ONNX file."""

import functools
import os
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fluxlike import checks
from fluxlike.convert import with_data_as_arrays
from fluxlike.core.arrays import narrow
from fluxlike.core.errors import ShapeError, public
from fluxlike.core.paths import flatten
from fluxlike.environment import optional
from fluxlike.interop.onnx import rules  # noqa: F401  (registers them)
from fluxlike.interop.onnx.graph import BATCH, CARRIERS, FLOAT32, HALVES, Graph
from fluxlike.interop.onnx.serialise import serialise
from fluxlike.interop.onnx.translate import stored, translate
from fluxlike.interop.onnx.verify import another_batch, verify


@public
def export_onnx(
    path: str | os.PathLike[str], model: Callable[..., Any], example: Any, /, **keywords: Any
) -> None:
    """Write `model(example, **keywords)`, in test mode, as an ONNX file for any batch size.

    A tuple is several arguments. Each array among the arguments and `keywords` becomes an input
    of the file, and all else is fixed. The first array's first axis is the batch, as is every
    other first axis of its size. Weights are named by their paths.

    The file is run in onnxruntime, at the example's batch size and at another, and is kept only
    if it agrees with JAX. After any failure, an earlier file at `path` is as it was.

    Raises:
        ValueError: The model uses an operation with no translation, or needs a fixed batch size.
        RuntimeError: onnxruntime cannot run the result, or gets other outputs.

    Examples:
        >>> import onnxruntime
        >>> fl.export_onnx("dense.onnx", fl.Dense(3, 2, fl.relu), np.ones((1, 3)))
        >>> session = onnxruntime.InferenceSession("dense.onnx")
        >>> session.run(["output"], {"input": np.ones((5, 3), np.float32)})[0].shape
        (5, 2)
    """
    for module in ("onnx", "onnxruntime"):
        optional(module, "onnx")
    target = _target(path)
    weights, model_form = flatten(checks.function("model", model))
    arguments = example if isinstance(example, tuple) else (example,)
    call = {"input": arguments if len(arguments) != 1 else arguments[0]}
    arrays, call_form = flatten(with_data_as_arrays((call, keywords)), tie=False)
    names = [_label(path.partition(".")[2]) for path in call_form.paths]
    inputs = [_input(name, array) for name, array in zip(names, arrays, strict=True)]
    output_names: list[str] = []

    @jax.jit
    def forward(weights: list, inputs: list) -> list:
        call, options = call_form.build(inputs)
        given = call["input"] if len(arguments) != 1 else (call["input"],)
        result = model_form.build(map(_widened, weights))(*given, **options)
        outputs, form = flatten({"output": result}, tie=False)
        output_names[:] = map(_label, form.paths)
        return [*map(_widened, outputs)]

    specs = _free_batch(inputs)
    other = another_batch(specs, inputs)
    program = _trace(forward, weights, inputs, other, specs)
    if not output_names:
        raise ValueError("the model returns no arrays, so there is nothing to export")
    if len({*names, *output_names}) < len(names) + len(output_names):
        raise ValueError(f"the names {names + output_names} repeat; rename a key or a keyword")

    graph, operands = Graph(), []
    for name, weight in zip(model_form.paths, weights, strict=True):
        while name in (*names, *output_names) or name in graph.tensors:
            name = f"model.{name}"
        operands.append(stored(graph, weight, weight.dtype, name))
    for name, spec in zip(names, specs, strict=True):
        operands.append(graph.cast(graph.input(spec.shape, spec.dtype, name), CARRIERS[spec.dtype]))
    results = translate(graph, program, operands)
    for name, result, aval in zip(output_names, results, program.out_avals, strict=True):
        graph.output(graph.cast(result, aval.dtype), name)
    graph.prune()
    if problems := graph.problems():
        raise ValueError(
            f"export_onnx has no translation for {'; nor for '.join(problems[:3])}. Write that "
            "step with other jax.numpy operations, or leave it out of the exported model"
        )
    contents = serialise(graph)
    verify(contents, graph, functools.partial(forward, weights), inputs, other)
    _replace(target, contents)


def _target(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"the path comes first: export_onnx(path, model, example); got {type(path).__name__}"
        )
    target = Path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file, such as model.onnx")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {target.parent}; create it first")
    return target


def _label(path: str) -> str:
    return path.replace(".", "_")


def _widened(array: Any) -> Any:
    """Half precision as float32, the only float type that every runtime computes in."""
    return array.astype(FLOAT32) if array.dtype in HALVES else array


def _input(name: str, array: Any) -> np.ndarray:
    if jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True) not in CARRIERS:
        raise TypeError(f"{name} is {array.dtype}; inputs must be real numbers or booleans")
    return _widened(narrow(np.asarray(jax.device_get(array)), name))


def _free_batch(inputs: Sequence[np.ndarray]) -> list[jax.ShapeDtypeStruct]:
    """The inputs' shapes and types, with a symbol in place of the batch size."""
    batch = next((x.shape[:1] for x in inputs if x.ndim), None)
    if batch is None:
        raise TypeError(
            "the example must be a batch of inputs: an array, or a tuple with one for each "
            "argument. For a shape, pass np.zeros(shape)"
        )
    if batch == (0,):
        raise ShapeError("the example is an empty batch; pass at least one item")
    free = tuple(jax.export.symbolic_shape(BATCH))
    shapes = [free + x.shape[1:] if x.shape[:1] == batch else x.shape for x in inputs]
    return [jax.ShapeDtypeStruct(shape, x.dtype) for shape, x in zip(shapes, inputs, strict=True)]


def _trace(
    forward: Callable[..., Any], weights: list, inputs: list, other: list, specs: list
) -> Any:
    # With real sizes first, so that an example that does not fit gets the model's own error.
    jax.eval_shape(forward, weights, inputs)
    try:
        jax.eval_shape(forward, weights, other)  # JAX lets a symbolic reshape to fixed sizes pass
        return jax.make_jaxpr(forward)(weights, specs)
    except Exception as error:  # it worked a moment ago, so the batch size is the cause
        shapes = ", ".join(str(spec.shape) for spec in specs)
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"the model needs a fixed batch size, but the file must take {shapes}: {reason}\n"
            "Give the example a batch axis, first. In the model, write x.shape[0] for len(x), "
            "and neither loop over the batch size nor compare it"
        ) from error


def _replace(target: Path, contents: bytes) -> None:
    """Write beside the target and rename, so that no reader ever finds half a file."""
    draft = target.with_name(f".{uuid.uuid4().hex}.onnx")
    try:
        with draft.open("xb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
