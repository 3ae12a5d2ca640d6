"""Folding of per-channel affine maps, including BatchNormalization, into adjacent weights."""

import numpy as np
import onnx_graphsurgeon as gs

from isp2npu.graph import edit, op_traits
from isp2npu.graph.window import from_filters, to_filters
from isp2npu.support.typing import Array


def match_affine(node: gs.Node) -> tuple[gs.Variable, Array, Array] | None:
    """Match a node that computes `source * gain + offset`, with channels on axis 1.

    Returns:
        `source`, `gain` and `offset`, or None for any other node. Each array is a float64 vector
        with one element, or one for each channel.
    """
    op, sources = edit.get_op_type(node), edit.get_variable_inputs(node)
    if len(sources) != 1 or not edit.is_float(sources[0]) or not sources[0].shape:
        return None
    source = sources[0]
    if op == "BatchNormalization":
        if source is not node.inputs[0] or node.attrs.get("training_mode"):
            return None
        scale, bias, mean, variance = (
            tensor.values.astype(np.float64) for tensor in node.inputs[1:]
        )
        gain = scale / np.sqrt(variance + node.attrs.get("epsilon", 1e-5))
        return source, gain, bias - mean * gain
    if op not in op_traits.ARITHMETIC_OPS | {"Div"}:
        return None
    return _match_arithmetic(node, source)


def _match_arithmetic(
    node: gs.Node, source: gs.Variable
) -> tuple[gs.Variable, Array, Array] | None:
    """Match an Add, Sub, Mul or Div of `source` and a finite scalar or per-channel constant."""
    op, rank = node.op, len(source.shape)
    is_source_first = source is node.inputs[0]
    values = node.inputs[1 if is_source_first else 0].values
    shape = (1,) * (rank - values.ndim) + values.shape
    is_per_channel = rank > 1 and values.size == shape[1] == source.shape[1]
    if (
        len(shape) > rank
        or not (values.size == 1 or is_per_channel)
        or not np.isfinite(values).all()
    ):
        return None
    values = values.reshape(-1).astype(np.float64)
    one, zero = np.ones(1), np.zeros(1)
    if op == "Div":
        return (source, 1 / values, zero) if is_source_first and values.all() else None
    if op == "Sub":
        return (source, one, -values) if is_source_first else (source, -one, values)
    return (source, values, zero) if op == "Mul" else (source, one, values)


def _get_parameters(node: gs.Node | None) -> tuple[Array, Array] | None:
    """Return the filters and the bias of a canonical convolution or Gemm, or else None."""
    if node is None or edit.get_op_type(node) not in op_traits.WEIGHTED_OPS:
        return None
    weights, bias = edit.get_constant_input(node, 1), edit.get_constant_input(node, 2)
    if weights is None or bias is None or weights.ndim not in (2, 4) or bias.ndim != 1:
        return None
    if node.op == "Gemm" and dict(node.attrs) != {"transB": 1}:
        return None
    return to_filters(node.op, weights, node.attrs.get("group", 1)), bias


def _set_parameters(node: gs.Node, filters: Array, bias: Array) -> None:
    weights = from_filters(node.op, filters, node.attrs.get("group", 1))
    edit.set_input(node, 1, np.ascontiguousarray(weights))
    edit.set_input(node, 2, bias)


def fold_into_producer(graph: gs.Graph, node: gs.Node) -> bool:
    """Fold an affine node into the output channels of the preceding convolution or Gemm."""
    affine = match_affine(node)
    if affine is None or edit.get_only_consumer(graph, affine[0]) is None:
        return False
    source, gain, offset = affine
    parameters = _get_parameters(edit.get_producer(source))
    if parameters is None:
        return False
    producer, (filters, bias) = source.inputs[0], parameters
    _set_parameters(
        producer, filters * gain.astype(np.float32)[:, None, None, None], bias * gain + offset
    )
    edit.replace_producer(producer, node.outputs[0])
    return True


def fold_into_consumer(graph: gs.Graph, node: gs.Node) -> bool:
    """Fold an affine node into the input channels of the following convolution or Gemm."""
    affine, consumer = match_affine(node), edit.get_only_consumer(graph, node.outputs[0])
    parameters = _get_parameters(consumer)
    if affine is None or parameters is None or consumer is None:
        return False
    (source, gain, offset), (filters, bias) = affine, parameters
    producer = edit.get_producer(source)
    if (
        gain.size == offset.size == 1
        and producer is not None
        and edit.get_op_type(producer) in op_traits.ELEMENTWISE_OPS - {"Cast"}
        and match_affine(producer) is None
    ):
        return False  # `fold-luts` will fuse it into the table of the preceding function.
    # Padding is zero after the affine map, so an offset cannot move across it.
    has_padding = any(consumer.attrs.get("pads", ())) or consumer.attrs.get(
        "auto_pad", ""
    ).startswith("SAME")
    if offset.any() and (has_padding or consumer.op == "ConvTranspose"):
        return False
    groups = consumer.attrs.get("group", 1)
    grouped_filters = filters.reshape(groups, -1, *filters.shape[1:])

    def broadcast_to_inputs(values: Array) -> Array:
        return np.broadcast_to(values, groups * filters.shape[1]).reshape(groups, 1, -1, 1, 1)

    bias = bias + (grouped_filters * broadcast_to_inputs(offset)).sum((2, 3, 4)).reshape(-1)
    _set_parameters(
        consumer, (grouped_filters * broadcast_to_inputs(gain)).reshape(filters.shape), bias
    )
    edit.bypass(graph, node.outputs[0], source)
    return True
