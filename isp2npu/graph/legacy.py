"""Rewrites for operators that onnx's version converter rejects or mistranslates."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from isp2npu.graph.protos import set_nodes
from isp2npu.graph.source import index_constants, iterate_graphs
from isp2npu.support.errors import InputError
from isp2npu.support.typing import Array

_INT32_MAX = np.iinfo(np.int32).max
_COORDINATE_MODE = "coordinate_transformation_mode"
_TF_HALF_PIXEL = b"tf_half_pixel_for_nn"
_HALF_PIXEL_ROUNDING = {b"floor": "round_prefer_ceil", b"round_prefer_floor": "ceil"}
"""tf_half_pixel_for_nn coordinates are half_pixel coordinates plus 0.5. For each `nearest_mode` of
the former, this is the mode of the latter that selects the same pixels."""

type _Replacement = list[onnx.NodeProto] | None


def rewrite_before_conversion(graph: onnx.GraphProto, opset: int) -> None:
    """Replace operators that the converter cannot upgrade by equivalents in the same `opset`."""
    for subgraph in reversed(list(iterate_graphs(graph))):
        _replace_nodes(subgraph, partial(_rewrite_node, opset))


def rewrite_after_conversion(graph: onnx.GraphProto, source_opset: int) -> None:
    """Restore the sampling that Upsample and Resize had before opset 11."""
    if source_opset < 11:
        for subgraph in reversed(list(iterate_graphs(graph))):
            _replace_nodes(
                subgraph, partial(_restore_resize, index_constants(subgraph), source_opset)
            )


def _replace_nodes(
    graph: onnx.GraphProto, rewrite: Callable[[onnx.NodeProto], _Replacement]
) -> None:
    replacements = [rewrite(node) for node in graph.node]
    if any(replacements):
        pairs = zip(graph.node, replacements, strict=True)
        set_nodes(graph, [new for old, nodes in pairs for new in nodes or [old]])


def _get_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _make_constant(name: str, value: Array) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))


def _rewrite_node(opset: int, node: onnx.NodeProto) -> _Replacement:
    if node.domain:
        return None
    match node.op_type:
        case "SpaceToDepth" if _get_attributes(node).get("mode") == b"CRD":
            return _expand_crd_space_to_depth(node)
        case "ImageScaler" | "Affine" if opset < 10:
            return _expand_affine(node)
        case "Crop" if opset < 10:
            return _expand_crop(node)
        case "BatchNormalization" if _get_attributes(node).get("spatial") == 0:
            return _expand_elementwise_batch_norm(node)
        case "GroupNormalization" if opset < 21:
            return _expand_group_norm(node)
        case "Resize" if _get_attributes(node).get(_COORDINATE_MODE) == _TF_HALF_PIXEL:
            return _convert_tf_half_pixel(node)
    return None


def _expand_crd_space_to_depth(node: onnx.NodeProto) -> _Replacement:
    """Write opset 28's CRD mode, which earlier opsets lack, as DCR and a channel shuffle."""
    block_size, (source,), (result,) = _get_attributes(node)["blocksize"], node.input, node.output
    dcr, dcr_shape, spatial_shape, leading_shape, split_shape, split, transposed = (
        f"{result}/{suffix}"
        for suffix in ("dcr", "shape", "spatial", "leading", "split_shape", "split", "transposed")
    )
    return [
        helper.make_node("SpaceToDepth", [source], [dcr], node.name, blocksize=block_size),
        helper.make_node("Shape", [dcr], [dcr_shape]),
        helper.make_node("Shape", [dcr], [spatial_shape], start=2),
        _make_constant(leading_shape, np.array([0, block_size**2, -1], np.int64)),
        helper.make_node("Concat", [leading_shape, spatial_shape], [split_shape], axis=0),
        helper.make_node("Reshape", [dcr, split_shape], [split]),
        helper.make_node("Transpose", [split], [transposed], perm=[0, 2, 1, 3, 4]),
        helper.make_node("Reshape", [transposed, dcr_shape], [result]),
    ]


def _expand_affine(node: onnx.NodeProto) -> _Replacement:
    """Expand the experimental operators ImageScaler and Affine to Mul and Add."""
    attrs, output = _get_attributes(node), node.output[0]
    gain = np.array(attrs.get("scale", attrs.get("alpha", 1)), np.float32)
    offset = np.array(attrs.get("bias", attrs.get("beta", 0)), np.float32)
    return [
        _make_constant(f"{output}/gain", gain),
        _make_constant(f"{output}/offset", offset.reshape(-1, 1, 1) if offset.ndim else offset),
        helper.make_node("Mul", [node.input[0], f"{output}/gain"], [f"{output}/scaled"]),
        helper.make_node("Add", [f"{output}/scaled", f"{output}/offset"], [output], node.name),
    ]


def _expand_crop(node: onnx.NodeProto) -> _Replacement:
    attrs = _get_attributes(node)
    start_x, start_y, right_border, bottom_border = attrs["border"]
    ends = [-bottom_border or _INT32_MAX, -right_border or _INT32_MAX]
    if "scale" in attrs:
        ends = [start_y + attrs["scale"][0], start_x + attrs["scale"][1]]
    bounds: dict[str, Any] = {"starts": [start_y, start_x], "ends": ends, "axes": [2, 3]}
    return [helper.make_node("Slice", node.input, node.output, node.name, **bounds)]


def _expand_elementwise_batch_norm(node: onnx.NodeProto) -> _Replacement:
    """With `spatial=0`, the parameters have the shape of one sample."""
    (source, scale, bias, mean, variance), output = node.input, node.output[0]
    epsilon, padded, deviation, gain, centred, scaled = (
        f"{output}/{name}" for name in ("epsilon", "padded", "std", "gain", "centred", "scaled")
    )
    return [
        _make_constant(epsilon, np.array(_get_attributes(node).get("epsilon", 1e-5), np.float32)),
        helper.make_node("Add", [variance, epsilon], [padded]),
        helper.make_node("Sqrt", [padded], [deviation]),
        helper.make_node("Div", [scale, deviation], [gain]),
        helper.make_node("Sub", [source, mean], [centred]),
        helper.make_node("Mul", [centred, gain], [scaled]),
        helper.make_node("Add", [scaled, bias], [output], node.name),
    ]


def _expand_group_norm(node: onnx.NodeProto) -> _Replacement:
    """Before opset 21, GroupNormalization has one scale and one bias for each group."""
    attrs, (source, *parameters), output = _get_attributes(node), node.input, node.output[0]
    group_shape, groups, normalized, shape = (
        f"{output}/{name}" for name in ("group_shape", "groups", "normalized", "shape")
    )
    epsilon = attrs.get("epsilon", 1e-5)
    return [
        _make_constant(group_shape, np.array([0, attrs["num_groups"], -1], np.int64)),
        helper.make_node("Reshape", [source, group_shape], [groups]),
        helper.make_node(
            "InstanceNormalization", [groups, *parameters], [normalized], node.name, epsilon=epsilon
        ),
        helper.make_node("Shape", [source], [shape]),
        helper.make_node("Reshape", [normalized, shape], [output]),
    ]


def _convert_tf_half_pixel(node: onnx.NodeProto) -> _Replacement:
    """Replace the coordinate mode tf_half_pixel_for_nn, which opset 13 removed."""
    attrs = _get_attributes(node)
    rounding = _HALF_PIXEL_ROUNDING.get(attrs.get("nearest_mode", b"round_prefer_floor"))
    if attrs.get("mode", b"nearest") != b"nearest" or rounding is None:
        raise InputError(
            f"Resize '{node.name}' uses tf_half_pixel_for_nn with an interpolation or rounding "
            "mode that has no equivalent since opset 13. Export the model at opset 13 or later."
        )
    attrs |= {_COORDINATE_MODE: "half_pixel", "nearest_mode": rounding}
    return [helper.make_node("Resize", node.input, node.output, node.name, **attrs)]


def _restore_resize(
    constants: dict[str, onnx.TensorProto], source_opset: int, node: onnx.NodeProto
) -> _Replacement:
    """Round as onnxruntime does: up on each axis that shrinks, down on each axis that grows."""
    if node.op_type != "Resize":
        return None
    mode = _get_attributes(node).get("mode", b"nearest")
    (source, roi, scales), output = node.input[:3], node.output[0]

    def make_resize(inputs: list[str], result: str, name: str, rounding: str) -> onnx.NodeProto:
        attrs = {"mode": mode, _COORDINATE_MODE: "asymmetric", "nearest_mode": rounding}
        return helper.make_node("Resize", inputs, [result], name, **attrs)

    values = numpy_helper.to_array(constants[scales]) if scales in constants else None
    if mode != b"nearest" or source_opset < 10 or (values is not None and values.min() >= 1):
        return [make_resize([source, roi, scales], output, node.name, "floor")]
    if values is not None and values.max() <= 1:
        return [make_resize([source, roi, scales], output, node.name, "ceil")]
    one, down_scales, up_scales, downsampled = (
        f"{output}/{name}" for name in ("one", "down_scales", "up_scales", "downsampled")
    )
    return [
        _make_constant(one, np.ones((), np.float32)),
        helper.make_node("Min", [scales, one], [down_scales]),
        helper.make_node("Max", [scales, one], [up_scales]),
        make_resize([source, roi, down_scales], downsampled, downsampled, "ceil"),
        make_resize([downsampled, roi, up_scales], output, node.name, "floor"),
    ]
