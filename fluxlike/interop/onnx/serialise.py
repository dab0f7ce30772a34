"""A finished graph as the bytes of an ONNX file."""

from types import ModuleType
from typing import Any

import numpy as np

from fluxlike.environment import optional
from fluxlike.interop.onnx.graph import Graph, Node, Value, is_fixed

# The oldest versions that have every operator in use, so that older runtimes read the file.
OPSET, IR_VERSION = 18, 8
MOST_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the nodes


def serialise(graph: Graph) -> bytes:
    onnx = optional("onnx", "onnx")
    size = sum(array.nbytes for array in graph.tensors.values())
    if size > MOST_BYTES:
        raise ValueError(
            f"the weights take {size / 2**30:.1f} GiB, and an ONNX file holds under 2 GiB. "
            "Export f16(model), or the model in parts"
        )
    model = onnx.helper.make_model(
        _graph(onnx, graph, "model"),
        producer_name="fluxlike",
        ir_version=IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
    )
    for name, array in graph.tensors.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return bytes(model.SerializeToString())


def _graph(onnx: ModuleType, graph: Graph, name: str) -> Any:
    inputs, outputs = ([_info(onnx, x) for x in xs] for xs in (graph.inputs, graph.outputs))
    return onnx.helper.make_graph([_node(onnx, n) for n in graph.nodes], name, inputs, outputs)


def _info(onnx: ModuleType, value: Value) -> Any:
    shape = [int(size) if is_fixed(size) else str(size) for size in value.shape]
    code = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
    return onnx.helper.make_tensor_value_info(value.name, code, shape)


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
