"""Compiling a model from `train depth`, whose graph already contains its encoding."""

import onnx_graphsurgeon as gs

from isp2npu.graph import edit
from isp2npu.pipeline.base import Context
from isp2npu.support.errors import InputError
from isp2npu_models.backends import OnnxBackend
from isp2npu_models.depth import names
from isp2npu_passes.partition.host_reasons import HostReason
from isp2npu_passes.sensing import get_byte_quant_params, take_over_input


def place_trained_encoding(graph: gs.Graph, context: Context, name: str, host_reason: str) -> None:
    """Assign the encoding to the ISP and the decoding to the host, and fix the bytes' scales.

    `name` is the depth input, and `host_reason` is recorded for the nodes that decode.
    """
    tensors = graph.tensors()
    if not {names.SAMPLES, names.LINK, names.CENTRED, names.LEVEL} <= tensors.keys():
        raise InputError("The model has been changed since train depth wrote it.")
    frame, _ = take_over_input(OnnxBackend(graph), context, name)
    edit.move_readers(tensors[names.SAMPLES], frame.tensor)
    edit.cleanup_graph(graph)
    context.links |= {names.LINK: 8, names.LEVEL: 16}
    isp_nodes = {node.name for node in edit.find_ancestors(graph.nodes, [tensors[names.LINK]])}
    for node in edit.find_ancestors(graph.nodes, [tensors[names.CENTRED]]):
        if node.name not in isp_nodes:
            context.host[node.name] = HostReason.LINK_CENTRING
    for node in graph.nodes:
        result = node.outputs[0]
        if result.name == names.CENTRED or (
            result.name.startswith(f"{names.INTEGER_SCOPE}/") and edit.is_float(result)
        ):
            context.codes[result.name] = get_byte_quant_params(context)
        if node.name.startswith("recombine/"):
            context.host[node.name] = host_reason
    context.depth_outputs[graph.outputs[0].name] = (1.0, 0.0)
