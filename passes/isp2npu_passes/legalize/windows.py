"""Exact rewrites of convolutions and pools whose stride or window exceeds a limit of the target."""

from math import isqrt

import numpy as np
import onnx_graphsurgeon as gs

from isp2npu.config.profile import Target
from isp2npu.graph import edit
from isp2npu.graph.window import WindowAxis, to_filters
from isp2npu.support.typing import Array
from isp2npu_targets.constraints import limits

type _Window = tuple[WindowAxis, ...]

_INT32_MAX = np.iinfo(np.int32).max


def rewrite_window_operator(
    graph: gs.Graph,
    node: gs.Node,
    shapes: limits.Shapes,
    target: Target,
    exceeded: set[str],
    has_static_size: bool,
) -> bool:
    """Replace a convolution or a pool by operators with a smaller stride or window.

    Args:
        graph: The graph that contains `node`.
        node: A Conv, ConvTranspose, MaxPool or AveragePool.
        shapes: The concrete shapes of the graph's tensors.
        target: The profile.
        exceeded: The fields of the limits that `node` exceeds.
        has_static_size: Whether every input axis but the batch is static. Some rewrites need that.

    Returns:
        Whether an exact rewrite exists and was applied.
    """
    window, attrs = limits.compute_window(node, shapes), node.attrs
    has_size_dependent_padding = (
        attrs.get("ceil_mode")
        or attrs.get("auto_pad", "").startswith("SAME")
        or "output_shape" in attrs
    )
    if len(window) != 2 or (has_size_dependent_padding and not has_static_size):
        return False
    if node.op == "ConvTranspose":
        can_rewrite = "transposed_strides" in exceeded and has_static_size
        return can_rewrite and _rewrite_as_polyphase(graph, node, window)
    if "stride" in exceeded:
        if node.op == "Conv" and has_static_size and _rewrite_space_to_depth(graph, node, window):
            return True
        return _rewrite_as_unit_stride(graph, node, window)
    if node.op == "MaxPool":
        return _split_max_pool(graph, node, window, target)
    if node.op == "AveragePool" and "padded_average" not in exceeded and has_static_size:
        return _rewrite_average_pool(graph, node, window, shapes[node.inputs[0].name][1])
    return False


def replace_with_depthwise(
    graph: gs.Graph, node: gs.Node, weights: Array, strides: list[int], pads: list[int]
) -> None:
    """Replace `node` by a depthwise convolution of its first input, with a zero bias."""
    group = len(weights)
    inputs = [node.inputs[0], weights, np.zeros(group)]
    edit.add(graph, "Conv", inputs, node.outputs[0], group=group, strides=strides, pads=pads)


def _get_explicit_pads(window: _Window) -> list[int]:
    """Return the `pads` that give the same outputs without `ceil_mode` or `auto_pad`."""
    return [axis.pad_before for axis in window] + [
        max(axis.pad_after, axis.declared_pad_after) for axis in window
    ]


def _split_max_pool(graph: gs.Graph, node: gs.Node, window: _Window, target: Target) -> bool:
    """Split a MaxPool into the largest one that `target` supports, and one for the remainder."""
    max_size = min(
        target.limits.pool_height or _INT32_MAX, isqrt(target.limits.pool_area or _INT32_MAX)
    )
    if max_size < 2 or any(axis.dilation > 1 for axis in window):
        return False
    first_kernel = [min(axis.kernel, max_size) for axis in window]
    pads = np.array(_get_explicit_pads(window))
    first_pads = np.minimum(pads, np.tile(first_kernel, 2) - 1)
    output = node.outputs[0]
    partial_maxima = edit.add(
        graph,
        "MaxPool",
        node.inputs,
        f"{output.name}/part",
        kernel_shape=first_kernel,
        pads=first_pads.tolist(),
    )
    edit.add(
        graph,
        "MaxPool",
        [partial_maxima],
        output,
        kernel_shape=[a.kernel - size + 1 for a, size in zip(window, first_kernel, strict=True)],
        strides=[axis.stride for axis in window],
        pads=(pads - first_pads).tolist(),
    )
    return True


def _rewrite_average_pool(
    graph: gs.Graph, node: gs.Node, window: _Window, channel_count: int
) -> bool:
    """Rewrite an AveragePool with a constant divisor as a global or a depthwise mean."""
    count_include_pad = node.attrs.get("count_include_pad", 0)
    if any((axis.count_pool_elements(count_include_pad) < axis.kernel).any() for axis in window):
        return False
    if all(
        axis.kernel == axis.size and axis.output_size == 1 and not axis.pad_before
        for axis in window
    ):
        edit.add(graph, "GlobalAveragePool", node.inputs, node.outputs[0])
        return True
    height, width = (axis.kernel for axis in window)
    weights = np.full((channel_count, 1, height, width), 1 / (height * width))
    strides = [axis.stride for axis in window]
    replace_with_depthwise(graph, node, weights, strides, _get_explicit_pads(window))
    return True


def _rewrite_as_unit_stride(graph: gs.Graph, node: gs.Node, window: _Window) -> bool:
    """Compute the operator with a stride of 1, and subsample its output with a Slice."""
    count_include_pad = node.attrs.get("count_include_pad")
    if count_include_pad and any(axis.pad_after > axis.declared_pad_after for axis in window):
        return False
    attrs = {
        key: value for key, value in node.attrs.items() if key not in ("auto_pad", "ceil_mode")
    }
    attrs |= {"strides": [1, 1], "pads": _get_explicit_pads(window)}
    output, strides = node.outputs[0], [axis.stride for axis in window]
    dense = edit.add(graph, node.op, node.inputs, f"{output.name}/dense", **attrs)
    edit.add(graph, "Slice", [dense, [0, 0], [_INT32_MAX, _INT32_MAX], [2, 3], strides], output)
    return True


def _rewrite_space_to_depth(graph: gs.Graph, node: gs.Node, window: _Window) -> bool:
    """Rewrite a strided Conv as SpaceToDepth and a Conv with a stride of 1.

    The MAC count is unchanged if the kernel size is a multiple of the stride.
    """
    vertical, horizontal = window
    block_size, filters, output = vertical.stride, node.inputs[1].values, node.outputs[0]
    if (
        node.attrs.get("group", 1) > 1
        or horizontal.stride != block_size
        or max(vertical.dilation, horizontal.dilation) > 1
    ):
        return False
    extra_rows, extra_columns = (-axis.kernel % block_size for axis in window)
    pads = [0, 0, vertical.pad_before, horizontal.pad_before]
    pads += [0, 0, vertical.pad_after + extra_rows, horizontal.pad_after + extra_columns]
    source = node.inputs[0]
    if any(pads):
        source = edit.add(graph, "Pad", [source, pads], f"{output.name}/padded")
    blocks = edit.add(
        graph, "SpaceToDepth", [source], f"{output.name}/blocks", blocksize=block_size
    )
    filters = np.pad(filters, ((0, 0), (0, 0), (0, extra_rows), (0, extra_columns)))
    out_channels, in_channels = filters.shape[:2]
    height, width = (size // block_size for size in filters.shape[2:])
    filters = filters.reshape(out_channels, in_channels, height, block_size, width, block_size)
    filters = filters.transpose(0, 3, 5, 1, 2, 4).reshape(out_channels, -1, height, width)
    edit.add(graph, "Conv", [blocks, filters, node.inputs[2]], output)
    return True


def _rewrite_as_polyphase(graph: gs.Graph, node: gs.Node, window: _Window) -> bool:
    """Rewrite a ConvTranspose as one Conv that computes all output phases, then interleave them.

    This is the polyphase decomposition, also known as sub-pixel convolution.
    """
    groups, output = node.attrs.get("group", 1), node.outputs[0]
    filters = to_filters(node.op, node.inputs[1].values, groups)
    vertical, horizontal = window
    selectors, sizes, pads = zip(*map(_compute_phase_geometry, window), strict=True)
    weights = np.einsum("oiyx,pyu,qxv->opqiuv", filters, *selectors)
    weights = weights.reshape(-1, *weights.shape[3:])
    bias = node.inputs[2].values.repeat(vertical.spacing * horizontal.spacing)

    onnx_pads = np.array([(0, 0), (0, 0), *pads]).T.reshape(-1)
    x = edit.add(graph, "Pad", [node.inputs[0], onnx_pads], f"{output.name}/padded")
    x = edit.add(graph, "Conv", [x, weights, bias], f"{output.name}/phases", group=groups)

    phase_shape = [-1, len(filters), vertical.spacing, horizontal.spacing, *sizes]
    image_shape = [-1, len(filters), sizes[0] * vertical.spacing, sizes[1] * horizontal.spacing]
    x = edit.add(graph, "Reshape", [x, phase_shape], f"{output.name}/split")
    x = edit.add(graph, "Transpose", [x], f"{output.name}/mixed", perm=[0, 1, 4, 2, 5, 3])
    x = edit.add(graph, "Reshape", [x, image_shape], f"{output.name}/whole")
    ends = [vertical.output_size, horizontal.output_size]
    edit.add(graph, "Slice", [x, [0, 0], ends, [2, 3]], output)
    return True


def _compute_phase_geometry(axis: WindowAxis) -> tuple[Array, int, tuple[int, int]]:
    """Return the polyphase form of one axis of a ConvTranspose.

    Returns:
        A mask [phase, original tap, new tap] that selects each phase's taps, the output size of one
        phase, and the input's padding before and after.
    """
    # Output `spacing * q + phase` reads input `q + shifts[phase, tap]` where the remainder is 0.
    shifts, remainders = np.divmod(
        np.arange(axis.spacing)[:, None] + np.arange(axis.kernel) * axis.dilation - axis.pad_before,
        axis.spacing,
    )
    is_used = remainders == 0
    min_shift, max_shift = shifts[is_used].min(), shifts[is_used].max()
    selector = is_used[..., None] & (shifts[..., None] == np.arange(min_shift, max_shift + 1))
    phase_size = -(-axis.output_size // axis.spacing)
    return selector, phase_size, (-min_shift, phase_size + max_shift - axis.size)
