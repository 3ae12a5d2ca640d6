"""Rules that cancel redundant layout changes.

Channels-last exporters put Transposes around each convolution, and `convert_matmul_to_gemm` puts
Reshapes around each Gemm. Sinking moves such a node downstream past the operators that commute with
it, until it is adjacent to its inverse and the two merge.
"""

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from isp2npu.graph import data_movement, edit, op_traits

_RANK = 4
"""Only the Transposes of feature maps are sunk."""
_SINKABLE_ELEMENTWISE_OPS = op_traits.ELEMENTWISE_OPS - {"Cast"}
_AXIS_OPERAND_OPS = frozenset({"Pad", "ReduceMean", "ReduceMax"})
"""The operators that a Transpose can sink through if their second input is permuted."""


def merge_transposes(graph: gs.Graph, node: gs.Node) -> bool:
    """Merge consecutive Transposes, and remove one that has the identity permutation."""
    second = _get_permutation(node.outputs[0])
    if second is None:
        return False
    if second == sorted(second):
        return edit.bypass(graph, node.outputs[0], node.inputs[0])
    first = _get_permutation(node.inputs[0])
    if first is None:
        return False
    node.attrs["perm"] = [first[axis] for axis in second]
    node.inputs[0] = _skip_producer(node.inputs[0])
    merge_transposes(graph, node)
    return True


def sink_transpose(graph: gs.Graph, node: gs.Node) -> bool:
    """Rewrite `op(Transpose(x), ...)` to `Transpose(op(x, ...))`, if all permutations are equal."""
    op = edit.get_op_type(node)
    if op not in _SINKABLE_ELEMENTWISE_OPS | _AXIS_OPERAND_OPS | {"Concat"}:
        return False
    permutation = _match_input_transposes(node)
    if permutation is None:
        return False
    attrs, output = dict(node.attrs), node.outputs[0]
    inputs: list[Any] = [_skip_producer(tensor) for tensor in node.inputs]
    if op in _AXIS_OPERAND_OPS:
        operand = edit.get_constant_input(node, 1)
        if operand is None or edit.get_variable_inputs(node)[0] is not node.inputs[0]:
            return False
        if op == "Pad":
            pad_axes = edit.get_constant_input(node, 3)
            widths = np.array(data_movement.get_pad_widths(operand.tolist(), pad_axes, _RANK))
            inputs = [inputs[0], widths[np.argsort(permutation)].T.reshape(-1), *inputs[2:3]]
        else:
            axes, keep_dims = data_movement.get_reduced_axes(op, attrs, operand, _RANK)
            inputs[1] = np.array([permutation[axis] for axis in axes], np.int64)
            if not keep_dims:
                remaining = [axis for index, axis in enumerate(permutation) if index not in axes]
                permutation = np.argsort(np.argsort(remaining)).tolist()
    else:
        if any(isinstance(tensor, gs.Constant) and tensor.values.ndim > _RANK for tensor in inputs):
            return False
        inputs = [_untranspose_constant(tensor, permutation, op) for tensor in inputs]
        if op == "Concat":
            attrs["axis"] = permutation[attrs["axis"]]
    untransposed = gs.Variable(f"{output.name}/untransposed", output.dtype)
    edit.add(graph, op, inputs, untransposed, **attrs)
    if len(permutation) > 1:
        edit.add(graph, "Transpose", [untransposed], output, perm=permutation)
    else:
        edit.add(graph, "Identity", [untransposed], output)
    return True


def merge_reshapes(graph: gs.Graph, node: gs.Node) -> bool:
    """Merge consecutive Reshapes, and remove one that preserves the shape."""
    output_shape = edit.get_constant_input(node, 1) if edit.get_op_type(node) == "Reshape" else None
    if output_shape is None or not output_shape.all():
        return False
    source, input_shape = node.inputs[0], edit.get_static_shape(node.inputs[0])
    if input_shape and output_shape[0] == -1 and output_shape[1:].tolist() == input_shape[1:]:
        return edit.bypass(graph, node.outputs[0], source)
    if edit.get_op_type(edit.get_producer(source)) != "Reshape":
        return False
    node.inputs[0] = _skip_producer(source)
    return True


def sink_reshape(graph: gs.Graph, node: gs.Node) -> bool:
    """Rewrite an elementwise `op(Reshape(x), ...)` to `Reshape(op(x, ...))`, for a matrix `x`.

    That makes the operator adjacent to the Gemm that produces `x`, into which it can be folded.
    """
    sources = edit.get_variable_inputs(node)
    if edit.get_op_type(node) not in _SINKABLE_ELEMENTWISE_OPS or not sources:
        return False
    if any(edit.get_op_type(edit.get_producer(source)) != "Reshape" for source in sources):
        return False
    reshape, *other_reshapes = (source.inputs[0] for source in sources)
    matrix_shape = edit.get_static_shape(reshape.inputs[0]) or []
    channels = matrix_shape[-1] if len(matrix_shape) == 2 else None
    if (
        channels is None
        or _get_last_output_size(reshape) != channels
        or any(other.inputs[1] is not reshape.inputs[1] for other in other_reshapes)
    ):
        return False
    inputs: list[Any] = [_skip_producer(tensor) for tensor in node.inputs]
    for index, tensor in enumerate(inputs):
        if isinstance(tensor, gs.Constant) and tensor.values.ndim:
            if tensor.values.size not in (1, channels) or tensor.shape[-1] != tensor.values.size:
                return False
            if tensor.values.ndim > len(reshape.outputs[0].shape or ()):
                return False
            inputs[index] = tensor.values.reshape(-1)
    output = node.outputs[0]
    matrix = gs.Variable(f"{output.name}/rows", output.dtype, matrix_shape)
    edit.add(graph, node.op, inputs, matrix, **node.attrs)
    edit.add(graph, "Reshape", [matrix, reshape.inputs[1]], output)
    return True


def _get_permutation(tensor: gs.Tensor) -> list[int] | None:
    """Return the `perm` attribute of the Transpose that produces `tensor`, if there is one."""
    producer = edit.get_producer(tensor)
    if producer is None or edit.get_op_type(producer) != "Transpose":
        return None
    return producer.attrs.get("perm")


def _skip_producer(tensor: gs.Tensor) -> gs.Tensor:
    """Return the first input of the producer of `tensor`, or `tensor` if it has no producer."""
    producer = edit.get_producer(tensor)
    return tensor if producer is None else producer.inputs[0]


def _match_input_transposes(node: gs.Node) -> list[int] | None:
    """Return the permutation that all variable inputs of `node` have, if it can be sunk."""
    sources = edit.get_variable_inputs(node)
    permutation = _get_permutation(sources[0]) if sources else None
    if permutation is None or len(permutation) != _RANK:
        return None
    if any(_get_permutation(source) != permutation for source in sources):
        return None
    # The Transpose of a graph input has no inverse downstream, so sinking it cancels nothing.
    if any(edit.get_producer(_skip_producer(source)) is None for source in sources):
        return None
    return permutation


def _untranspose_constant(tensor: gs.Tensor, permutation: list[int], op: str) -> Any:
    """Apply the inverse of `permutation` to a constant input of `op`, unless it is a scalar."""
    if not isinstance(tensor, gs.Constant) or (tensor.values.size <= 1 and op != "Concat"):
        return tensor
    values = tensor.values.reshape((1,) * (_RANK - tensor.values.ndim) + tensor.values.shape)
    return np.ascontiguousarray(values.transpose(np.argsort(permutation)))


def _get_last_output_size(reshape: gs.Node) -> int | None:
    """Read the size from the shape operand, since inference cannot evaluate a computed shape."""
    operand = reshape.inputs[1]
    producer = edit.get_producer(operand)
    if producer is not None and producer.op == "Concat":
        operand = producer.inputs[-1]
    if isinstance(operand, gs.Constant) and operand.values.size:
        return int(operand.values[-1])
    return None
