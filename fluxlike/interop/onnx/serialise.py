"""A finished graph as an ONNX file, with its weights in a second file if they do not fit."""

import contextlib
import hashlib
import os
import re
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from fluxlike.core.arrays import is_fixed
from fluxlike.interop.onnx.graph import Graph, Node, Value
from fluxlike.runtime import files
from fluxlike.runtime.environment import optional

# The oldest versions that have every operator in use, so that older runtimes read the file.
OPSET, IR_VERSION = 18, 8
MOST_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the nodes
_SMALL = 1024  # tensors below this stay inside, where shape inference can read them
_ALIGNMENT = 4096  # ONNX asks for whole pages, so that a runtime can map the data
_DIGITS = 16


def write(graph: Graph, path: Path) -> None:
    onnx = optional("onnx", "onnx")
    model = onnx.helper.make_model(
        _graph(onnx, graph, "model"),
        producer_name="fluxlike",
        ir_version=IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
    )
    outside = {}
    if sum(array.nbytes for array in graph.tensors.values()) > MOST_BYTES:
        outside = _write_data({k: x for k, x in graph.tensors.items() if x.nbytes >= _SMALL}, path)
    for name, array in graph.tensors.items():
        if name in outside:
            model.graph.initializer.add(
                name=name,
                dims=array.shape,
                data_type=onnx.helper.np_dtype_to_tensor_dtype(array.dtype),
                data_location=onnx.TensorProto.EXTERNAL,
                external_data=[{"key": k, "value": str(v)} for k, v in outside[name].items()],
            )
        else:
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    path.write_bytes(model.SerializeToString())


def _write_data(tensors: dict[str, np.ndarray], model: Path) -> dict[str, dict[str, Any]]:
    """Write tensors beside a model, one at a time, and say where each is.

    The file is named for its contents, so that no model can ever be read with another's weights.
    """
    unnamed, digest, places = model.with_name(f"{model.name}.data"), hashlib.sha256(), {}
    with unnamed.open("wb") as file:
        for name, array in tensors.items():
            gap = bytes(-file.tell() % _ALIGNMENT)
            places[name] = {"offset": file.tell() + len(gap), "length": array.nbytes}
            for part in (gap, array.ravel().view(np.uint8).data):
                file.write(part)
                digest.update(part)
    location = f"{model.name}.{digest.hexdigest()[:_DIGITS]}.data"
    unnamed.rename(model.with_name(location))
    return {name: {"location": location} | place for name, place in places.items()}


def _data_beside(model: Path) -> set[str]:
    """The names of the data files that exports to this path have written."""
    pattern = rf"{re.escape(model.name)}\.[0-9a-f]{{{_DIGITS}}}\.data"
    return {name for name in os.listdir(model.parent) if re.fullmatch(pattern, name)}


def publish(draft: Path, target: Path) -> None:
    """Put a draft in place. Until its one last rename, the earlier file and its data are whole."""
    present, new = _data_beside(target), _data_beside(draft)
    # Data that the earlier file does not name belongs to a model that has since been renamed.
    earlier = target.read_bytes() if present and target.exists() else b""
    replaced = {name for name in present - new if os.fsencode(name) in earlier}
    try:
        for name in new:
            files.publish(draft.with_name(name), target.with_name(name))
        files.publish(draft, target)
    finally:
        for name in new - present if draft.exists() else replaced:
            with contextlib.suppress(OSError):  # a reader may hold it; it only takes up room
                target.with_name(name).unlink()


def _graph(onnx: ModuleType, graph: Graph, name: str) -> Any:
    def info(value: Value) -> Any:
        shape = [
            int(n) if is_fixed(n) else _named(str(n), graph.root.size_names) for n in value.shape
        ]
        code = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        return onnx.helper.make_tensor_value_info(value.name, code, shape)

    nodes = [_node(onnx, node) for node in graph.nodes]
    inputs, outputs, inner = (
        [*map(info, x)] for x in (graph.inputs, graph.outputs, graph.described)
    )
    return onnx.helper.make_graph(nodes, name, inputs, outputs, value_info=inner)


def _named(size: str, names: dict[str, str]) -> str:
    """One of JAX's expressions, in the names that the user gave."""
    return names.get(size) or re.sub(r"\w+", lambda word: names.get(word[0], word[0]), size)


def _node(onnx: ModuleType, node: Node) -> Any:
    name = node.outputs[0]

    def plain(key: str, value: Any) -> Any:
        if isinstance(value, Graph):
            return _graph(onnx, value, f"{name}/{key}")
        if isinstance(value, np.dtype):
            return onnx.helper.np_dtype_to_tensor_dtype(value)
        return value if isinstance(value, str) else np.asarray(value, np.int64).tolist()

    attributes = {key: plain(key, value) for key, value in node.attributes.items()}
    return onnx.helper.make_node(node.kind, node.inputs, node.outputs, name, **attributes)
