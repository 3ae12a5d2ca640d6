"""Widening the last convolutions to tone-mapped bytes, which the host recombines in float."""

from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs
import torch

from isp2npu.graph import edit, op_traits
from isp2npu.graph.window import from_filters, to_filters
from isp2npu.support.typing import Array
from isp2npu_models.backends import Backend, Signal
from isp2npu_models.curves import CurveKind
from isp2npu_models.depth.encodings import Knee, ToneMaps
from isp2npu_passes.depth.windows import compute_windows

_HEADROOM = 0.25
"""The margin around the observed range, as a fraction of it. More clips less, but is coarser."""


def find_last_layers(
    graph: gs.Graph, outputs: list[gs.Variable]
) -> tuple[list[gs.Node], list[gs.Node]]:
    """Return the last convolutions before `outputs`, and the nodes that feed no further layer."""
    layers = [node for node in graph.nodes if edit.get_op_type(node) in op_traits.MAC_OPS]
    network_nodes = {
        id(n) for n in edit.find_ancestors(graph.nodes, [t for n in layers for t in n.outputs])
    }
    post_processing = [
        node for node in edit.find_ancestors(graph.nodes, outputs) if id(node) not in network_nodes
    ]
    consumed_names = {
        tensor.name for tensor in (*outputs, *(t for node in post_processing for t in node.inputs))
    }
    last = [
        node
        for node in layers
        if node.outputs[0].name in consumed_names
        and node.op in ("Conv", "ConvTranspose")
        and node.attrs.get("group", 1) == 1
        and len(edit.get_variable_inputs(node)) == 1
        and not any(id(consumer) in network_nodes for consumer in node.outputs[0].outputs)
    ]
    return last, post_processing


def has_input_skip_path(graph: gs.Graph, post_processing: list[gs.Node]) -> bool:
    """Return whether `post_processing` merges in a tensor that has passed through no layer."""
    merged_inputs = (
        edit.get_variable_inputs(node)
        for node in post_processing
        if len(edit.get_variable_inputs(node)) > 1
    )
    paths = (
        edit.find_ancestors(graph.nodes, [tensor])
        for tensors in merged_inputs
        for tensor in tensors
    )
    return any(not any(node.op in op_traits.MAC_OPS for node in path) for path in paths)


@dataclass
class OutputEncoder:
    """A last layer whose result z leaves the accelerator as tone maps of `z * gain + offset`."""

    result: gs.Variable
    channel_count: int
    tone_maps: ToneMaps
    gain: float = 1.0
    offset: float = 0.0
    byte_tensor: gs.Variable | None = None

    @classmethod
    def fit_to_layer(
        cls, node: gs.Node, values: Array, weights: Array, count: int, curve_type: CurveKind,
        depth: tuple[float, float, Knee, int] | None,
    ) -> OutputEncoder:  # fmt: skip
        """Choose `count` windows for the layer `node`.

        Args:
            node: The last convolution.
            values: A sample of its results.
            weights: The relative output error for an error of 1 in each of `values`.
            count: The number of tone maps.
            curve_type: The type of their curves.
            depth: If the result is depth or a residual of it: the gain and offset to raw sensor
                values, the input's knee, and the highest raw value.
        """
        gain, offset, knee, max_value = depth or (1.0, 0.0, Knee(None), 0)
        compressed = knee.compress(torch.from_numpy(values * gain + offset)).numpy()
        margin = _HEADROOM * max(float(np.ptp(compressed)), 1e-6)
        # A small residual needs only its observed range. One that fills holes needs the full range.
        is_depth = depth is not None and compressed.max() > 0.2 * (knee.threshold or max_value)
        value_range = (
            float(compressed.min()) - margin,
            knee.compress_scalar(max_value) if is_depth else float(compressed.max()) + margin,
        )
        tone_maps = ToneMaps(
            compute_windows(compressed, weights, value_range, count), knee, curve_type
        )
        return cls(node.outputs[0], node.inputs[2].values.size, tone_maps, gain, offset)

    def widen(self, graph: gs.Graph, centre: int) -> None:
        """Repeat the layer once for each window, scaled so that it saturates outside the window.

        A Slice of the right shape stands in for the recombined result until that is inserted.
        """
        node, name = self.result.inputs[0], self.result.name
        filters = to_filters(node.op, node.inputs[1].values, 1) * self.gain
        bias, scales = (
            node.inputs[2].values * self.gain + self.offset,
            self.tone_maps.get_channel_scales().tolist(),
        )
        lows = [low for low, _ in self.tone_maps.windows]
        weights = from_filters(node.op, np.concatenate([filters / scale for scale in scales]), 1)
        biases = np.concatenate(
            [(bias - low) / s - centre for low, s in zip(lows, scales, strict=True)]
        )
        inputs = [node.inputs[0], weights.copy(), biases]
        widened = edit.add(graph, node.op, inputs, f"{name}/tones", **node.attrs)
        self.byte_tensor = edit.add(
            graph, "Clip", [widened, 0.0 - centre, 255.0 - centre], f"{name}/codes"
        )
        edit.add(graph, "Slice", [self.byte_tensor, [0], [self.channel_count], [1]], self.result)

    def recombine(self, ops: Backend, centred: Signal, centre: int) -> Signal:
        """Return the layer's original result from `centred`, which holds bytes less `centre`."""
        quantized, channel_count = ops.to_integer(centred) + centre, self.channel_count
        parts = [
            quantized[:, n * channel_count : (n + 1) * channel_count]
            for n in range(len(self.tone_maps))
        ]
        return (self.tone_maps.decode(ops, parts) - self.offset) / self.gain
