"""From a model and an example to a checked ONNX file."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fluxlike.core.arrays import narrow
from fluxlike.core.errors import InputError, InputTypeError, public
from fluxlike.core.layer import Layer
from fluxlike.core.paths import Form, flatten
from fluxlike.inputs import checks
from fluxlike.inputs.convert import with_data_as_arrays
from fluxlike.interop.onnx import rules  # noqa: F401  (registers them)
from fluxlike.interop.onnx.axes import Example
from fluxlike.interop.onnx.graph import CARRIERS, FLOAT32, HALVES, Graph
from fluxlike.interop.onnx.guard import guarded_inputs
from fluxlike.interop.onnx.ranges import FreeSizes, find_free_sizes
from fluxlike.interop.onnx.serialise import publish, write
from fluxlike.interop.onnx.translate import stored, translate
from fluxlike.interop.onnx.verify import Mismatch, first_mismatch
from fluxlike.layers.outputs import activations
from fluxlike.runtime import files
from fluxlike.runtime.environment import optional


@public
def export_onnx(
    path: str | os.PathLike[str], model: Callable[..., Any], example: Any, /, **keywords: Any
) -> None:
    """Write `model(example, **keywords)`, in test mode, as an ONNX file for any batch size.

    The first array's first axis is the batch, as is every other first axis of its size. `dynamic`
    frees more axes, and the file then raises an error at sizes that the model does not take.
    Weights are named by their paths. Past 2 GiB they go to a `.data` file beside `path`.

    The file is run in onnxruntime, at the example's sizes and at others, and is kept only if it
    agrees with JAX. After any failure, an earlier file at `path` and its data are as they were.

    Args:
        path: The file to write, in a folder that exists.
        model: A layer or a function. Each array that it returns becomes an output of the file.
        example: A batch of the model's input. A tuple is several arguments. Each array in it
            becomes an input of the file, and all else is fixed. A lone array is named `input`.
        **keywords: The model's keywords, which are read in the same way. An array's input has
            the keyword's name.

    Raises:
        ValueError: The model uses an operation with no translation, or needs a size to be fixed.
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
    target, model = _target(path), checks.function("model", model)
    given = example[0] if isinstance(example, tuple) and len(example) == 1 else example
    spread = isinstance(example, tuple) and len(example) != 1
    arrays, call_form = flatten(with_data_as_arrays(({"input": given}, keywords)), tie=False)
    labels = [_label(path.partition(".")[2]) for path in call_form.paths]
    inputs = Example(labels, arrays, [*map(_input, labels, arrays)])

    program = _FlatModel(model, call_form, spread)
    # With real sizes first, so that an example that does not fit gets the model's own error.
    jax.eval_shape(program.run, inputs.arrays)
    if not program.outputs:
        raise InputError("the model returns no arrays, so there is nothing to export")
    free = find_free_sizes(program.run, inputs)
    with files.drafts(target.parent) as folder:
        draft = folder / target.name
        if mismatch := program.attempt(draft, inputs, free):
            culprit = _first_differing_layer(model, call_form, spread, draft, inputs, free)
            raise _disagreement(mismatch, culprit, free)
        publish(draft, target)


class _FlatModel:
    """A model as a function from a list of inputs to a list of outputs."""

    def __init__(self, model: Callable[..., Any], call_form: Form, spread: bool) -> None:
        self.weights, self.form = flatten(model)
        self.outputs: list[str] = []  # their names, once it has been traced

        @jax.jit
        def forward(weights: list, inputs: list) -> list:
            call, keywords = call_form.build(inputs)
            arguments = call["input"] if spread else (call["input"],)
            result = self.form.build(map(_widened, weights))(*arguments, **keywords)
            outputs, form = flatten({"output": result}, tie=False)
            self.outputs = [*map(_label, form.paths)]
            return [*map(_widened, outputs)]

        self.forward, self.run = forward, functools.partial(forward, self.weights)

    def attempt(self, path: Path, example: Example, free: FreeSizes) -> Mismatch | None:
        """Write the file, and say where it differs from JAX, if it does."""
        graph = self._graph(example, free)
        write(graph, path)
        trials = [example.arrays, *map(example.resized, free.trials)]
        return first_mismatch(path, graph, self.run, trials)

    def _graph(self, example: Example, free: FreeSizes) -> Graph:
        with warnings.catch_warnings(action="ignore"):  # the example has had them
            program = jax.make_jaxpr(self.forward)(self.weights, example.specs(free.symbols))
        names = [*example.labels, *self.outputs]
        if len(set(names)) < len(names):
            raise InputError(f"the names {names} repeat; rename a key or a keyword")
        graph, operands = Graph(), []
        for name, weight in zip(self.form.paths, self.weights, strict=True):
            while name in names or name in graph.tensors:
                name = f"model.{name}"
            operands.append(stored(graph, weight, weight.dtype, name))
        inputs = guarded_inputs(graph, example, free)
        operands += [graph.cast(x, CARRIERS[x.dtype]) for x in inputs]
        results = translate(graph, program, operands)
        for name, result, aval in zip(self.outputs, results, program.out_avals, strict=True):
            graph.output(graph.cast(result, aval.dtype), name)
        graph.prune()
        if problems := graph.problems():
            raise InputError(
                f"export_onnx has no translation for {'; nor for '.join(problems[:3])}. Write that "
                "step with other jax.numpy operations, or leave it out of the exported model"
            )
        return graph


class _Watched(Layer):
    """A model, as one function of all its arguments."""

    def __init__(self, model: Callable[..., Any]) -> None:
        self.model = model

    def __call__(self, call: tuple) -> Any:
        return self.model(*call[0], **call[1])


def _first_differing_layer(
    model: Any, call_form: Form, spread: bool, draft: Path, example: Example, free: FreeSizes
) -> str | None:
    """The path of the first layer that differs, from a file that gives every layer's output."""
    paths: dict[str, str] = {}

    def every_output(watched: Layer, *arguments: Any, **keywords: Any) -> list:
        found = activations(watched, (arguments, keywords), at=["model.**"])
        paths.update((str(index), path) for index, path in enumerate(found))
        return list(found.values())

    # This only adds to an error, which must not be lost if an inner output cannot be exported.
    with contextlib.suppress(Exception):
        program = _FlatModel(
            jax.tree_util.Partial(every_output, _Watched(model)), call_form, spread
        )
        if mismatch := program.attempt(draft, example, free):
            return paths[mismatch.output.split("_")[1]].partition(".")[2]
    return None


def _disagreement(mismatch: Mismatch, culprit: str | None, free: FreeSizes) -> RuntimeError:
    where = "the example"
    if mismatch.trial:
        sizes = free.trials[mismatch.trial - 1]
        where = ", ".join(f"a {name} of {size}" for name, size in sizes.items())
    layer = f" The first layer that differs is {culprit}." if culprit else ""
    return RuntimeError(
        f"on {where}, onnxruntime's {mismatch.output!r} differs from JAX's: {mismatch.difference}. "
        f"No file was written.{layer} A branch on a free size can cause this: choose with "
        "jnp.where(jnp.asarray(n) == 8, a, b), and give squeeze its axis. So can a layer that "
        "magnifies rounding errors"
    )


def _target(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputTypeError(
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
        raise InputTypeError(f"{name} is {array.dtype}; inputs must be real numbers or booleans")
    return _widened(narrow(np.asarray(jax.device_get(array)), name))
