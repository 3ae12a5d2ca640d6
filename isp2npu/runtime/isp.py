"""Export of the ISP partition of a compiled model, as an ONNX file and as ISP parameters."""

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from isp2npu.graph import edit
from isp2npu.graph.convert import to_model
from isp2npu.graph.partition import ISP
from isp2npu.runtime.compiled_model import CompiledModel
from isp2npu.support.errors import InputError

type _Parameters = dict[str, dict[str, Any]]
"""The values of named constants, in the sections "tables", "filters" and "coefficients"."""


def split_at_links(compiled: CompiledModel) -> dict[str, bytes]:
    """Split a model at the tensors that leave the ISP.

    Returns:
        Two serialized standard ONNX models, by file suffix. The outputs of `.isp.onnx` are inputs
        of `.npu.onnx`.

    Raises:
        InputError: The model has no ISP partition.
    """
    graph, metadata = compiled.graph, compiled.metadata
    if not metadata.links:
        raise InputError("--split needs a pass that adds ISP nodes, such as visionisp.")
    isp_nodes = [node for node in graph.nodes if metadata.host.get(node.name) == ISP]
    other_nodes = [node for node in graph.nodes if metadata.host.get(node.name) != ISP]
    link_tensors = [tensor for tensor in _find_external_inputs(other_nodes) if tensor.inputs]
    return {
        ".isp.onnx": _serialize_subgraph(graph, isp_nodes, link_tensors),
        ".npu.onnx": _serialize_subgraph(graph, other_nodes, graph.outputs),
    }


def _find_external_inputs(nodes: list[gs.Node]) -> list[gs.Variable]:
    """Return the variables that `nodes` consume but do not produce, in order of first use."""
    produced_names = {tensor.name for node in nodes for tensor in node.outputs}
    inputs = {
        tensor.name: tensor
        for node in nodes
        for tensor in edit.get_variable_inputs(node)
        if tensor.name not in produced_names
    }
    return list(inputs.values())


def _serialize_subgraph(graph: gs.Graph, nodes: list[gs.Node], outputs: list[gs.Variable]) -> bytes:
    subgraph = gs.Graph(nodes, _find_external_inputs(nodes), outputs, graph.name, opset=graph.opset)
    subgraph.import_domains, subgraph.ir_version = graph.import_domains, graph.ir_version
    return to_model(subgraph).SerializeToString()


def describe_isp(compiled: CompiledModel) -> dict[str, Any] | None:
    """Return the manifest's `isp` section, or None if the model has no ISP partition.

    Its `steps` are the ISP's integer operators in execution order. They refer by name to its
    `tables`, `filters` and `coefficients`.
    """
    metadata = compiled.metadata
    if not metadata.links:
        return None
    parameters: _Parameters = {"tables": {}, "filters": {}, "coefficients": {}}
    steps = [
        {
            "op": node.op,
            "inputs": [
                _describe_operand(node, index, parameters) for index in range(len(node.inputs))
            ],
            "output": node.outputs[0].name,
            **node.attrs,
        }
        for node in compiled.graph.nodes
        if metadata.host.get(node.name) == ISP
    ]
    sensors = {
        name: {"bits": sensor.bits, "shape": sensor.frame_shape}
        for name, sensor in metadata.sensors.items()
    }
    return {"sensors": sensors, "links": metadata.links, **parameters, "steps": steps}


def _describe_operand(node: gs.Node, index: int, parameters: _Parameters) -> Any:
    """Return an operand's name or its inline value. A named constant is added to `parameters`."""
    tensor = node.inputs[index]
    if not isinstance(tensor, gs.Constant):
        return tensor.name or None
    match node.op, index:
        case "Gather", 0:
            section, values = "tables", tensor.values
        case "ConvInteger", 1:
            section, values = "filters", tensor.values.astype(np.int16) - node.inputs[3].values
        case "ConvInteger", 3:
            return 0  # The weights' zero point is already subtracted from the filter.
        case "Add" | "Sub" | "Mul", _:
            section, values = "coefficients", tensor.values
        case _:
            return tensor.values.tolist()
    parameters[section][tensor.name] = values.tolist()
    return tensor.name
