"""Replacement of a convolution by the nodes of its low-rank factors."""

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from torch import Tensor

from isp2npu.graph import edit, op_traits
from isp2npu.graph.window import from_filters
from isp2npu_passes.fir_iir.candidates import ConvolutionLayer, LowRankFactors

_INT32_MAX = np.iinfo(np.int32).max
_DEFAULT_GEOMETRY = {"strides": 1, "dilations": 1, "output_padding": 0, "pads": 0}


def replace_convolution(
    graph: gs.Graph,
    node: gs.Node,
    layer: ConvolutionLayer,
    factors: LowRankFactors,
    input_mean: Tensor,
) -> list[gs.Node]:
    """Replace `node` by `factors`, and return the new nodes.

    The first factor has no bias, so that zero padding of its output stays correct. The last one
    gets a bias correction for the change that the factors make in the response to `input_mean`.

    Args:
        graph: The graph to modify: the one that `layer` was read from, or a copy.
        node: The node of `layer` in `graph`.
        layer: The original convolution.
        factors: Its decomposition.
        input_mean: The mean of each input channel, as [group, in].
    """
    op, attrs, source, output = node.op, dict(node.attrs), node.inputs[0], node.outputs[0]
    first_index = len(graph.nodes)
    dc_error = layer.filters.sum((3, 4)) - factors.dc_gain
    bias_correction = dc_error @ input_mean[..., None] * (op == "Conv")
    last_bias = node.inputs[2].values + bias_correction.numpy().reshape(-1)

    def add_convolution(
        x: gs.Tensor, filters: Tensor, destination: gs.Variable | str, geometry: dict[str, Any]
    ) -> gs.Variable:
        weights = from_filters(op, filters.flatten(0, 1).numpy(), layer.groups).copy()
        bias = last_bias if destination is output else np.zeros(len(filters) * filters.shape[1])
        return edit.add(graph, op, [x, weights, bias], destination, group=layer.groups, **geometry)

    if factors.sections is None:
        first_axis = int(factors.first.shape[3] == 1)
        name = f"{output.name}/{('vertical', 'horizontal')[first_axis]}"
        x = add_convolution(source, factors.first, name, _get_axis_geometry(attrs, first_axis))
        add_convolution(x, factors.last, output, _get_axis_geometry(attrs, 1 - first_axis))
        return graph.nodes[first_index:]

    # A positive count of rows is cropped after the cascade; a negative one is padded before it.
    # Zero rows above the frame change no state, and those below it flush out the delay.
    vertical, horizontal = layer.axes
    top_crop = factors.newest_row - vertical.pad_before
    bottom_crop = vertical.span - 1 - factors.newest_row - vertical.declared_pad_after
    top_pad, bottom_pad = max(-top_crop, 0), max(-bottom_crop, 0)
    geometry = {
        "strides": [1, horizontal.stride],
        "dilations": [1, horizontal.dilation],
        "pads": [top_pad, horizontal.pad_before, bottom_pad, horizontal.declared_pad_after],
    }
    x = add_convolution(source, factors.first, f"{output.name}/horizontal", geometry)
    for index, section in enumerate(factors.sections[..., None].numpy()):
        x = edit.add(graph, op_traits.RECURRENCE, [x, *section], f"{output.name}/section{index}")
    if top_crop > 0 or bottom_crop > 0 or vertical.stride > 1:
        start, end = max(top_crop, 0), -bottom_crop if bottom_crop > 0 else _INT32_MAX
        slice_inputs = [x, [start], [end], [2], [vertical.stride]]
        x = edit.add(graph, "Slice", slice_inputs, f"{output.name}/delayed")
    add_convolution(x, factors.last, output, {})
    return graph.nodes[first_index:]


def _get_axis_geometry(attrs: dict[str, Any], axis: int) -> dict[str, Any]:
    """Return the geometry attributes of `attrs` for `axis`, with defaults on the other axis."""
    geometry = {
        key: [value if index % 2 == axis else default for index, value in enumerate(attrs[key])]
        for key, default in _DEFAULT_GEOMETRY.items()
        if key in attrs
    }
    if "auto_pad" in attrs:
        geometry["auto_pad"] = attrs["auto_pad"]
    return geometry
