"""Normalization of any exporter's model proto: one opset, float32, and no local functions."""

import onnx
import onnx.inliner

from isp2npu.graph import legacy
from isp2npu.graph.float_types import convert_to_float32
from isp2npu.graph.opset_conversion import TARGET_OPSET, convert_opset, relabel_unknown_opset

_MIN_IR_VERSION = 10
"""The first IR version with 4-bit tensors."""


def get_opset(model: onnx.ModelProto) -> int:
    """Return the opset of ONNX's default domain, or `TARGET_OPSET` if `model` imports none."""
    return next((entry.version for entry in model.opset_import if entry.domain == ""), TARGET_OPSET)


def upgrade_model(original: onnx.ModelProto) -> onnx.ModelProto:
    """Return a normalized copy of `original` with the same inputs and outputs.

    Local functions are inlined, all float arithmetic is float32, removed operators are replaced,
    and the opset is the one that `convert_opset` selects.

    Raises:
        InputError: If the model cannot be converted to a usable opset.
    """
    model = onnx.ModelProto()
    model.CopyFrom(original)
    for entry in model.opset_import:
        entry.domain = "" if entry.domain == "ai.onnx" else entry.domain
    if model.functions:
        model = onnx.inliner.inline_local_functions(model, convert_version=True)
    relabel_unknown_opset(model, get_opset(model))
    source_opset = get_opset(model)
    model.ir_version = max(model.ir_version, _MIN_IR_VERSION)
    _normalize_declarations(model.graph)
    convert_to_float32(model.graph)
    legacy.rewrite_before_conversion(model.graph, source_opset)
    if source_opset == TARGET_OPSET:
        return model
    converted = convert_opset(model, source_opset)
    legacy.rewrite_after_conversion(converted.graph, source_opset)
    for output, declared_output in zip(converted.graph.output, model.graph.output, strict=True):
        output.type.CopyFrom(declared_output.type)
    return converted


def _normalize_declarations(graph: onnx.GraphProto) -> None:
    """Remove exporter artifacts from the declared inputs and shapes.

    Old exporters list initializers as inputs, Paddle writes -1 for a dynamic size, and many leave
    stale shapes of intermediate tensors.
    """
    initializer_names = {tensor.name for tensor in graph.initializer}
    data_inputs = [value for value in graph.input if value.name not in initializer_names]
    del graph.input[:], graph.value_info[:]
    graph.input.extend(data_inputs)
    for value in (*graph.input, *graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_value < 0 or dim.dim_param == "?":
                dim.Clear()
