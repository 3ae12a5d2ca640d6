"""Conversion of a model to the opset that the compiler works in."""

from contextlib import suppress
from math import prod

import numpy as np
import onnx
import onnx.version_converter
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from isp2npu.graph.session import Fragment
from isp2npu.graph.source import iterate_graphs
from isp2npu.support.errors import InputError, get_first_line

TARGET_OPSET = 21
"""The first opset with 4-bit and 16-bit QuantizeLinear. Newer models are converted down to it where
possible, because onnxruntime implements new quantized operators later than float ones."""

_MAX_OPERAND_SIZE = 1024
"""Element count up to which the version converter sees the values of an initializer. It needs those
of operands such as axes and pads, but would copy the weights several times."""


def convert_opset(model: onnx.ModelProto, source_opset: int) -> onnx.ModelProto:
    """Return `model` at the lowest usable opset from `TARGET_OPSET` up.

    An opset is usable if it has all operators of the model, and onnxruntime has quantization
    kernels for it. The result may be `model` itself.

    Raises:
        InputError: If onnx cannot convert the model to such an opset.
    """
    if source_opset < TARGET_OPSET:
        return _raise_opset(model, source_opset)
    return _lower_opset(model, source_opset)


def relabel_unknown_opset(model: onnx.ModelProto, source_opset: int) -> None:
    """Declare `model` at onnx's latest opset, if that is necessary and preserves its semantics.

    It is necessary if onnxruntime has no quantization kernels for `source_opset`, and the installed
    onnx is too old to convert from that opset. It preserves the semantics if every operator of the
    model has the same schema version in both opsets. onnxruntime's schema registry decides that,
    because onnxruntime bundles a separate, possibly newer, release of onnx.

    Args:
        model: A model without local functions. It is modified in place, or left unchanged.
        source_opset: The opset that `model` declares for ONNX's default domain.
    """
    known_opset = onnx.defs.onnx_opset_version()
    if source_opset <= known_opset or _has_quantization_kernels(source_opset):
        return
    if _has_equal_schemas(model.graph, known_opset, source_opset):
        model.ir_version = min(model.ir_version, onnx.IR_VERSION)
        for entry in model.opset_import:
            if not entry.domain:
                entry.version = known_opset


def _has_equal_schemas(graph: onnx.GraphProto, old_opset: int, new_opset: int) -> bool:
    """Return whether onnxruntime's registry proves that no operator of `graph` was revised."""
    schemas = [schema for schema in get_all_operator_schema() if not schema.domain]
    if new_opset > max(schema.since_version for schema in schemas):
        return False  # The registry has no information on revisions in `new_opset`.
    defined_ops = {schema.name for schema in schemas if schema.since_version <= old_opset}
    revised_ops = {
        schema.name for schema in schemas if old_opset < schema.since_version <= new_opset
    }
    used_ops = {
        node.op_type
        for subgraph in iterate_graphs(graph)
        for node in subgraph.node
        if node.domain in ("", "ai.onnx")
    }
    return used_ops <= defined_ops - revised_ops


def _raise_opset(model: onnx.ModelProto, source_opset: int) -> onnx.ModelProto:
    try:
        return _run_version_converter(model, TARGET_OPSET)
    except Exception as error:
        raise InputError(
            f"The model cannot be converted from opset {source_opset} to {TARGET_OPSET}: "
            f"{get_first_line(error)}"
        ) from error


def _lower_opset(model: onnx.ModelProto, source_opset: int) -> onnx.ModelProto:
    for opset in range(TARGET_OPSET, source_opset + 1):
        if _has_quantization_kernels(opset):
            if opset == source_opset:
                return model
            with suppress(Exception):
                return _run_version_converter(model, opset)
    raise InputError(
        f"onnxruntime has no QuantizeLinear for opset {source_opset}, and onnx "
        f"{onnx.__version__} cannot convert the model to an earlier opset. "
        f"Export the model at opset {TARGET_OPSET}."
    )


def _has_quantization_kernels(opset: int) -> bool:
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "x"], ["quantized"]),
        helper.make_node("DequantizeLinear", ["quantized", "x"], ["y"]),
    ]
    try:
        Fragment(nodes, [], ["y"], [helper.make_opsetid("", opset)])({"x": np.ones((), np.float32)})
    except InputError:
        return False
    return True


def _run_version_converter(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """Return a converted copy of `model`. The converter sees large initializers as inputs."""
    graph = model.graph
    operands = [tensor for tensor in graph.initializer if prod(tensor.dims) <= _MAX_OPERAND_SIZE]
    weights = [tensor for tensor in graph.initializer if prod(tensor.dims) > _MAX_OPERAND_SIZE]
    weight_inputs = [
        helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in weights
    ]
    weightless_graph = helper.make_graph(
        graph.node,
        graph.name,
        [*graph.input, *weight_inputs],
        graph.output,
        operands,
        sparse_initializer=graph.sparse_initializer,
    )
    weightless_model = helper.make_model(
        weightless_graph, opset_imports=model.opset_import, ir_version=model.ir_version
    )
    converted = onnx.version_converter.convert_version(weightless_model, opset)
    del converted.graph.input[len(graph.input) :]
    converted.graph.initializer.extend(weights)
    return converted
