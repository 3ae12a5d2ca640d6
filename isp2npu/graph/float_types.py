"""Conversion of float16, bfloat16 and float64 models to float32."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from isp2npu.graph.protos import rename_tensors, set_nodes
from isp2npu.graph.source import iterate_graphs

_OTHER_FLOAT_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)


def convert_to_float32(graph: onnx.GraphProto) -> None:
    """Make `graph` compute in float32. Its inputs and outputs keep their types, through Casts."""
    for subgraph in iterate_graphs(graph):
        _convert_constants_and_attributes(subgraph)
        if subgraph is not graph:
            for value in (*subgraph.input, *subgraph.output, *subgraph.value_info):
                if value.type.tensor_type.elem_type in _OTHER_FLOAT_TYPES:
                    value.type.tensor_type.elem_type = TensorProto.FLOAT
    _insert_interface_casts(graph)


def _convert_constants_and_attributes(graph: onnx.GraphProto) -> None:
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type in _OTHER_FLOAT_TYPES:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for attribute in attributes:
        if attribute.name in ("to", "dtype") and attribute.i in _OTHER_FLOAT_TYPES:
            attribute.i = TensorProto.FLOAT


def _insert_interface_casts(graph: onnx.GraphProto) -> None:
    element_types = {
        value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)
    }
    float32_names = {
        name: f"{name}/float32"
        for name, element_type in element_types.items()
        if element_type in _OTHER_FLOAT_TYPES
    }
    if not float32_names:
        return
    rename_tensors(graph, float32_names)
    input_names = {value.name for value in graph.input}
    input_casts = [
        helper.make_node("Cast", [name], [float32_name], to=TensorProto.FLOAT)
        for name, float32_name in float32_names.items()
        if name in input_names
    ]
    output_casts = [
        helper.make_node("Cast", [float32_name], [name], to=element_types[name])
        for name, float32_name in float32_names.items()
        if name not in input_names
    ]
    set_nodes(graph, [*input_casts, *graph.node, *output_casts])
