"""The order of the transforms that make a graph easier to quantize with per-tensor scales.

They keep the float results within the calibrated ranges. Each is in its own module in `transforms`.
"""

import onnx_graphsurgeon as gs

from isp2npu.config.effort import QuantizerEffort
from isp2npu.config.profile import Target
from isp2npu.pipeline.context import Context
from isp2npu_passes.quantize.calibration.channel_ranges import estimate_channel_ranges
from isp2npu_passes.quantize.config import QuantizerConfig
from isp2npu_passes.quantize.float_graph import FloatGraph
from isp2npu_passes.quantize.transforms.boundary_scaling import insert_boundary_scaling
from isp2npu_passes.quantize.transforms.channel_duplication import duplicate_channels
from isp2npu_passes.quantize.transforms.channel_groups import split_channel_groups
from isp2npu_passes.quantize.transforms.equalization import (
    apply_equalization,
    compute_equalization_scales,
)

_MAX_BOUNDARY_NOISE_RATIO = 0.5
"""The host applies equalization scales only if that leaves less than this fraction of the predicted
noise. A higher ratio adds Mul nodes to the host for smaller gains in accuracy."""


def apply_range_transforms(
    graph: gs.Graph,
    float_graph: FloatGraph,
    context: Context,
    config: QuantizerConfig,
    effort: QuantizerEffort,
) -> None:
    """Apply channel groups, channel duplication and cross-layer equalization to `float_graph`.

    The first two target the noise that equalization would leave, and change the layers. So the
    equalization scales are solved for again after each, and applied only at the end.

    Args:
        graph: Receives the host nodes that apply equalization scales at a round trip.
        float_graph: The calibrated layers, which are rewritten together with their statistics.
        context: Supplies the target, and receives notes and the reasons for new host nodes.
        config: Selects the transforms.
        effort: Supplies the gain that a split into channel groups must reach.
    """
    target, max_group_count = context.target, config.max_group_count
    _scale_sensitivities_by_bit_width(float_graph, target, exponent=1)
    estimate_channel_ranges(float_graph, target.activations.bits)
    equalization = compute_equalization_scales(float_graph, target)

    if max_group_count > 1 and {"Concat", "Slice"} <= set(target.operators):
        split_count = split_channel_groups(
            float_graph, equalization, target, max_group_count, effort.min_group_gain
        )
        if split_count:
            context.notes.append(f"Layers split into groups by channel range: {split_count}.")
            equalization = compute_equalization_scales(float_graph, target)

    if config.channel_duplication and not context.budgeted:
        added_count = duplicate_channels(float_graph, equalization, target)
        if added_count:
            context.notes.append(f"Channels added by duplication: {added_count}.")
            equalization = compute_equalization_scales(float_graph, target)

    if float_graph.boundary_tensors:
        without_host = compute_equalization_scales(float_graph, target, with_host=False)
        host_helps = equalization.noise < _MAX_BOUNDARY_NOISE_RATIO * without_host.noise
        equalization = equalization if host_helps else without_host

    _scale_sensitivities_by_bit_width(float_graph, target, exponent=-1)
    apply_equalization(float_graph, equalization)
    insert_boundary_scaling(graph, float_graph, equalization, context.host)


def _scale_sensitivities_by_bit_width(
    float_graph: FloatGraph, target: Target, exponent: int
) -> None:
    """Make wider tensors count as less sensitive (`exponent` 1), or undo that (-1).

    The transforms assume the profile's bit width everywhere. Each further bit divides the rounding
    noise power by 4.
    """
    default_bits = target.activations.bits
    for statistics in float_graph.statistics.values():
        extra_bits = (
            float_graph.bit_widths.get(statistics.original_name, default_bits) - default_bits
        )
        multiplier = 4.0 ** (-exponent * extra_bits)
        statistics.rounding_sensitivity = statistics.rounding_sensitivity * multiplier
