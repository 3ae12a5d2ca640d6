"""Rules that give fully connected layers their canonical form.

That is a Gemm with `transB=1`, constant weights of shape [out_channels, in_channels], and a
constant bias of shape [out_channels]. Every other matrix product is a MatMul.
"""

import numpy as np
import onnx_graphsurgeon as gs

from isp2npu.graph import edit
from isp2npu.support.typing import Array


def convert_matmul_to_gemm(graph: gs.Graph, node: gs.Node) -> bool:
    """Replace a MatMul with constant weights, and a following bias Add, by a Gemm.

    An accelerator adds the bias of a Gemm in the accumulator, before its single requantization. An
    input whose rank is not 2 is reshaped to a matrix, and the output is reshaped back.
    """
    weights = edit.get_constant_input(node, 1) if edit.get_op_type(node) == "MatMul" else None
    if weights is None or weights.ndim != 2 or weights.dtype != np.float32:
        return False
    source, (in_channels, out_channels) = node.inputs[0], weights.shape
    shape = edit.get_static_shape(source)
    if not shape:
        return False
    bias, output = _match_bias(graph, node.outputs[0], out_channels, len(shape))
    parameters = [np.ascontiguousarray(weights.T), bias]
    if len(shape) == 2:
        edit.add(graph, "Gemm", [source, *parameters], output, transB=1)
        return True
    name = output.name
    rows = edit.add(graph, "Reshape", [source, [-1, in_channels]], f"{name}/rows")
    product = edit.add(graph, "Gemm", [rows, *parameters], f"{name}/product", transB=1)
    output_shape: object = [*(-1 if size is None else size for size in shape[:-1]), out_channels]
    if shape[:-1].count(None) > 1:
        leading = edit.add(graph, "Shape", [source], f"{name}/leading", end=-1)
        output_shape = edit.add(graph, "Concat", [leading, [out_channels]], f"{name}/shape", axis=0)
    edit.add(graph, "Reshape", [product, output_shape], output)
    return True


def _match_bias(
    graph: gs.Graph, product: gs.Variable, out_channels: int, rank: int
) -> tuple[Array, gs.Variable]:
    """Return the bias that is added to `product` and the sum, or else zeros and `product`."""
    consumer = edit.get_only_consumer(graph, product)
    if (
        consumer is not None
        and edit.get_op_type(consumer) == "Add"
        and len(edit.get_variable_inputs(consumer)) == 1
    ):
        bias = next(tensor.values for tensor in consumer.inputs if tensor is not product)
        if bias.shape[-1:] == (out_channels,) and bias.size == out_channels and bias.ndim <= rank:
            return bias.reshape(-1), consumer.outputs[0]
    return np.zeros(out_channels, np.float32), product


def normalize_gemm(graph: gs.Graph, node: gs.Node) -> bool:
    """Give a float Gemm the canonical form, or else expand it to MatMul, Mul and Add."""
    if edit.get_op_type(node) != "Gemm" or not edit.is_float(node.outputs[0]):
        return False
    attrs, (left, right), output = node.attrs, node.inputs[:2], node.outputs[0]
    weights, bias = edit.get_constant_input(node, 1), edit.get_constant_input(node, 2)
    if max(len(left.shape or ()), len(right.shape or ())) > 2:
        weights = None  # In the newest opsets, Gemm accepts batches of matrices, as MatMul does.
    if (
        dict(attrs) == {"transB": 1}
        and weights is not None
        and bias is not None
        and bias.shape == (len(weights),)
    ):
        return False
    if attrs.get("transA"):
        left = _add_matrix_transpose(graph, left, f"{output.name}/a")
    if not edit.has_input(node, 2):
        bias = np.zeros(1, np.float32)
    if weights is None or bias is None or (bias.ndim >= 2 and len(bias) != 1):
        _expand_gemm(graph, node, left)
        return True
    weights = np.ascontiguousarray(weights if attrs.get("transB") else weights.T)
    bias = np.broadcast_to(bias.reshape(-1), len(weights))
    parameters = [attrs.get("alpha", 1.0) * weights, attrs.get("beta", 1.0) * bias]
    edit.add(graph, "Gemm", [left, *parameters], output, transB=1)
    return True


def _expand_gemm(graph: gs.Graph, node: gs.Node, left: gs.Tensor) -> None:
    """Replace `node` by `alpha * left @ B + beta * C`. `transA` is already applied to `left`."""
    right, output = node.inputs[1], node.outputs[0]
    alpha, beta = node.attrs.get("alpha", 1.0), node.attrs.get("beta", 1.0)
    if node.attrs.get("transB"):
        right = _add_matrix_transpose(graph, right, f"{output.name}/b")
    value = edit.add(graph, "MatMul", [left, right], f"{output.name}/product")
    if alpha != 1:
        value = edit.add(graph, "Mul", [value, alpha], f"{output.name}/scaled")
    if edit.has_input(node, 2):
        addend = node.inputs[2]
        if beta != 1:
            addend = edit.add(graph, "Mul", [addend, beta], f"{output.name}/term")
        value = edit.add(graph, "Add", [value, addend], f"{output.name}/sum")
    edit.add(graph, "Identity", [value], output)


def _add_matrix_transpose(graph: gs.Graph, matrices: gs.Tensor, name: str) -> gs.Variable:
    rank = len(matrices.shape or (0, 0))
    permutation = [*range(rank - 2), rank - 1, rank - 2]
    return edit.add(graph, "Transpose", [matrices], name, perm=permutation)
