"""Operator support: which operators, attributes and sizes the accelerator can run."""

import numpy as np
import onnx_graphsurgeon as gs

from isp2npu.config.profile import Target
from isp2npu.graph import edit, op_traits, resize
from isp2npu.graph.window import is_dense_2d_pool
from isp2npu_passes.partition.host_reasons import HostAssignments, HostReason
from isp2npu_targets.constraints import limits
from isp2npu_targets.ir.layers import get_data_inputs
from isp2npu_targets.operators.registry import get_operator_class

_MAX_PRELU_SLOPE = 127


def assign_unsupported_nodes(
    graph: gs.Graph, host: HostAssignments, shapes: limits.Shapes, target: Target
) -> list[str]:
    """Assign to the host each node that `target` does not support, or that exceeds its limits.

    Returns:
        A violation for each limit that a convolution or a matrix product exceeds. Those operators
        are too expensive to fall back to the host silently.
    """
    violations = []
    for node in graph.nodes:
        if reason := get_unsupported_reason(node, target):
            host.setdefault(node.name, reason)
        elif messages := list(limits.find_exceeded_limits(node, shapes, target).values()):
            if node.op in op_traits.MAC_OPS and node.name not in host:
                violations += [f"{node.op} '{node.name}': {message}" for message in messages]
            else:
                host.setdefault(node.name, f"on {target.name}, {'; '.join(messages)}")
    return violations


def get_unsupported_reason(node: gs.Node, target: Target) -> str | None:
    """Return why `target` cannot run `node` at any tensor size, or None if it is supported."""
    op = edit.get_op_type(node)
    data_inputs = get_data_inputs(node) if op in op_traits.ACCELERATOR_OPS else node.inputs[:1]
    if op in op_traits.INDEX_OUTPUT_OPS:
        quantized_tensors = data_inputs if op in target.operators else []
    else:
        quantized_tensors = [*data_inputs, *node.outputs[:1]]
    if op in op_traits.ACCELERATOR_OPS | {"Cast", "Shape"} and not all(
        map(edit.is_float, quantized_tensors)
    ):
        return HostReason.NON_FLOAT_DATA
    if op not in target.operators:
        return f"{target.name} has no {op}"
    return _check_inputs(node, data_inputs) or _check_attributes(node)


def _check_inputs(node: gs.Node, data_inputs: list[gs.Tensor]) -> str | None:
    """Return the reason if an input is variable where it must be constant, or the reverse."""
    op, variable_inputs = edit.get_op_type(node), edit.get_variable_inputs(node)
    variable_operands = [t for t in variable_inputs if not any(t is data for data in data_inputs)]
    accepts_shapes = op in op_traits.DATA_MOVEMENT_OPS | {"Resize"}
    if not all(accepts_shapes and _depends_only_on_shapes(t) for t in variable_operands):
        return f"{op} has weights, bounds or indices that depend on the input"
    if not any(isinstance(tensor, gs.Variable) for tensor in data_inputs):
        return HostReason.CONSTANT_DATA
    if op == "PRelu" and (
        len(variable_inputs) > 1 or np.abs(node.inputs[1].values).max() > _MAX_PRELU_SLOPE
    ):
        return HostReason.PRELU_SLOPES
    if any(isinstance(t, gs.Constant) and not np.isfinite(t.values).all() for t in data_inputs):
        return HostReason.INFINITE_CONSTANT
    return None


def _check_attributes(node: gs.Node) -> str | None:
    """Return the reason if `node` is an unsupported variant of a supported operator."""
    op, attrs = edit.get_op_type(node), node.attrs
    if op in ("Conv", "ConvTranspose") and len(node.inputs[1].shape) != 4:
        return HostReason.CONVOLUTION_RANK
    if op in op_traits.POOL_OPS and not is_dense_2d_pool(node):
        return f"{op} is dilated, is 3-D or returns indices"
    if op == "Resize" and not resize.has_axis_sampling(attrs):
        return HostReason.RESIZE_MODE
    if op == "Resize" and resize.is_linear(attrs) and len(node.inputs[0].shape or ()) != 4:
        return HostReason.RESIZE_RANK
    return get_operator_class(op).get_unsupported_reason(node)


def _depends_only_on_shapes(tensor: gs.Variable) -> bool:
    """Return whether every path from a graph input to `tensor` passes through a Shape node."""
    pending, visited = [tensor], set()
    while pending:
        producer = edit.get_producer(pending.pop())
        if producer is None:
            return False
        if producer.op != "Shape" and producer.name not in visited:
            visited.add(producer.name)
            pending += edit.get_variable_inputs(producer)
    return True
