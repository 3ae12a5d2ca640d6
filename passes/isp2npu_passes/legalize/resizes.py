"""Exact rewrites of a Resize that exceeds a limit of the target."""

import numpy as np
import onnx_graphsurgeon as gs

from isp2npu.graph import edit, resize
from isp2npu_passes.legalize.windows import replace_with_depthwise
from isp2npu_targets.constraints import limits

type _Samplings = dict[int, resize.AxisSampling]


def rewrite_resize(
    graph: gs.Graph, node: gs.Node, shapes: limits.Shapes, exceeded: set[str]
) -> bool:
    """Replace the Resize `node`, whose input size is static, by supported operators.

    Args:
        graph: The graph that contains `node`.
        node: The Resize.
        shapes: The concrete shapes of the graph's tensors.
        exceeded: The fields of the limits that `node` exceeds.

    Returns:
        Whether an exact rewrite exists and was applied.
    """
    if not resize.has_axis_sampling(node.attrs):
        return False
    shape, samplings = shapes[node.inputs[0].name], limits.get_resize_samplings(node, shapes)
    if 0 in samplings:
        return False
    if not resize.is_linear(node.attrs):
        _rewrite_nearest_as_gathers(graph, node, samplings)
        return True
    if not edit.is_float(node.inputs[0]):
        return False
    if any(limit.field in exceeded for limit in limits.RESIZE_RANGE_LIMITS):
        _rewrite_linear_as_gathers(graph, node, len(shape), samplings)
        return True
    if len(shape) != 4 or 1 in samplings:
        return False
    return _rewrite_integer_upscale(graph, node, shape[1], samplings) or (
        _rewrite_integer_downscale(graph, node, shape[1], samplings)
    )


def _rewrite_nearest_as_gathers(graph: gs.Graph, node: gs.Node, samplings: _Samplings) -> None:
    x, output = node.inputs[0], node.outputs[0]
    for axis, sampling in samplings.items():
        indices = sampling.get_nearest_indices()
        x = edit.add(graph, "Gather", [x, indices], f"{output.name}/{axis}", axis=axis)
    edit.bypass(graph, output, x)


def _rewrite_linear_as_gathers(
    graph: gs.Graph, node: gs.Node, rank: int, samplings: _Samplings
) -> None:
    """Rewrite a linear Resize, one axis at a time, as the weighted sum of two Gathers."""
    x, output = node.inputs[0], node.outputs[0]
    # Downscaled axes go first, which keeps the intermediate tensors small.
    for axis, sampling in sorted(
        samplings.items(), key=lambda item: item[1].output_size / item[1].size
    ):
        prefix = f"{output.name}/{axis}"
        low, high, numerators = sampling.get_neighbours()
        fractions = np.where(low == high, 0, numerators / sampling.unit)
        if not fractions.any():
            x = edit.add(graph, "Gather", [x, low], prefix, axis=axis)
            continue
        terms = []
        for name, indices, weights in (("low", low, 1 - fractions), ("high", high, fractions)):
            gathered = edit.add(graph, "Gather", [x, indices], f"{prefix}/{name}", axis=axis)
            column = weights.reshape(-1, *[1] * (rank - 1 - axis))
            terms.append(edit.add(graph, "Mul", [gathered, column], f"{prefix}/{name}_weighted"))
        x = edit.add(graph, "Add", terms, prefix)
    edit.bypass(graph, output, x)


def _rewrite_integer_upscale(
    graph: gs.Graph, node: gs.Node, channel_count: int, samplings: _Samplings
) -> bool:
    """Rewrite linear upsampling as nearest upsampling and a box filter as wide as the ratio."""
    if samplings.keys() != {2, 3} or not all(
        sampling.output_size % sampling.size == 0 and sampling.is_centred
        for sampling in samplings.values()
    ):
        return False
    ratios = [samplings[axis].output_size // samplings[axis].size for axis in (2, 3)]
    name, margins = node.outputs[0].name, [0, 0, *(ratio // 2 for ratio in ratios)]
    scales = np.array([1, 1, *ratios], np.float32)
    repeated = edit.add(graph, "Resize", [node.inputs[0], None, scales], f"{name}/nearest")
    node.inputs[0] = edit.add(graph, "Pad", [repeated, 2 * margins], f"{name}/padded", mode="edge")
    box_filters = [
        np.convolve(np.ones(ratio) / ratio, [1.0] if ratio % 2 else [0.5, 0.5]) for ratio in ratios
    ]
    weights = np.tile(np.outer(*box_filters), (channel_count, 1, 1, 1))
    replace_with_depthwise(graph, node, weights, [1, 1], [0] * 4)
    return True


def _rewrite_integer_downscale(
    graph: gs.Graph, node: gs.Node, channel_count: int, samplings: _Samplings
) -> bool:
    """Rewrite linear downsampling as a strided convolution: all outputs use the same two taps."""
    if any(sampling.step % sampling.unit or sampling.offset < 0 for sampling in samplings.values()):
        return False
    kernels, strides = [np.ones(1), np.ones(1)], [1, 1]
    for axis, sampling in samplings.items():
        low, high, numerators = sampling.get_neighbours()
        stride, fraction = sampling.step // sampling.unit, numerators[0] / sampling.unit
        kernel = np.zeros(sampling.size - (sampling.output_size - 1) * stride)
        kernel[low[0]] += 1 - fraction
        kernel[high[0] if fraction else low[0]] += fraction
        kernels[axis - 2], strides[axis - 2] = kernel, stride
    weights = np.tile(np.outer(*kernels), (channel_count, 1, 1, 1))
    replace_with_depthwise(graph, node, weights, strides, [0] * 4)
    return True
