"""Operator counts, MACs and data volume of each stage: ISP, link, accelerator and host."""

from collections.abc import Iterable
from math import prod
from typing import Any

from isp2npu.evaluation.cost import count_macs
from isp2npu.graph.partition import ISP
from isp2npu.graph.shapes import infer_concrete_shapes
from isp2npu.runtime.compiled_model import CompiledModel


def summarize_stages(compiled: CompiledModel) -> list[dict[str, Any]]:
    """Return one table row per stage. The ISP and the link appear only if the ISP has nodes."""
    graph, metadata, segments = compiled.graph, compiled.metadata, compiled.emulator.segments
    shapes = infer_concrete_shapes(graph, metadata.input_shapes)
    node_outputs = (tensor for node in graph.nodes for tensor in node.outputs)
    tensors = {tensor.name: tensor for tensor in (*graph.inputs, *node_outputs)}

    def count_bytes(tensor_names: Iterable[str]) -> int:
        return sum(
            prod(shapes[name]) * tensors[name].dtype.itemsize
            for name in tensor_names
            if name in shapes and name in tensors
        )

    def build_row(
        stage: str, node_names: set[str], input_bytes: int, output_bytes: int
    ) -> dict[str, Any]:
        mac_count = sum(count_macs(node, shapes) for node in graph.nodes if node.name in node_names)
        return {
            "stage": stage,
            "operators": len(node_names),
            "MACs": mac_count,
            "bytes in": input_bytes,
            "bytes out": output_bytes,
        }

    rows = []
    isp_nodes = {name for name, reason in metadata.host.items() if reason == ISP}
    if isp_nodes:
        link_bytes = sum(
            -(-prod(shapes.get(name, ())) * bits // 8) for name, bits in metadata.links.items()
        )
        rows.append(build_row("ISP", isp_nodes, count_bytes(metadata.sensors), link_bytes))
        rows.append(build_row("link", set(), link_bytes, link_bytes))
    accelerator_nodes = {name for segment in segments for name in segment.layers}
    input_bytes = count_bytes(port.tensor for segment in segments for port in segment.inputs)
    output_bytes = count_bytes(port.tensor for segment in segments for port in segment.outputs)
    model_output_bytes = count_bytes(tensor.name for tensor in graph.outputs)
    return [
        *rows,
        build_row("accelerator", accelerator_nodes, input_bytes, output_bytes),
        build_row("host", metadata.host.keys() - isp_nodes, output_bytes, model_output_bytes),
    ]
