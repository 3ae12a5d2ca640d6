"""The sliding-window attributes that TOSA's convolutions and pools have in common."""

from collections.abc import Sequence

from isp2npu.graph.window import WindowAxis
from isp2npu_targets.operators.tosa_graph.builder import Tensor, TosaBuilder


def crop_to_windows(
    builder: TosaBuilder, x: Tensor, axes: Sequence[WindowAxis]
) -> tuple[Tensor, list[int]]:
    """Slice off the trailing rows and columns of the NHWC tensor `x` that no window reads.

    TOSA requires the last window to end exactly on the padded input's last row and column.

    Returns:
        The cropped tensor, and the top, bottom, left and right padding.
    """
    for stored_axis, axis in enumerate(axes, 1):
        x = builder.slice(x, stored_axis, 0, axis.size + min(axis.pad_after, 0))
    return x, [pad for axis in axes for pad in (axis.pad_before, max(axis.pad_after, 0))]


def get_strides(axes: Sequence[WindowAxis]) -> list[int]:
    """Return the stride of each axis, or 1 where the stride has no effect."""
    return [axis.stride if axis.output_size > 1 else 1 for axis in axes]
