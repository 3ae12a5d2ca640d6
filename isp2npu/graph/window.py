"""The sliding-window geometry of convolutions and pools, which all back ends share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from isp2npu.support.typing import Array


@dataclass(frozen=True)
class WindowAxis:
    """The geometry of a sliding window along one spatial axis.

    A transposed convolution is described as an ordinary convolution with stride 1 over a dilated
    input, in which zeros separate the elements.

    Attributes:
        size: The input size.
        kernel: The number of kernel taps.
        stride: The distance between two consecutive windows.
        dilation: The distance between two consecutive taps.
        spacing: The input dilation: the stride of a transposed convolution, and otherwise 1.
        pad_before: The padding before the first input element.
        declared_pad_after: The padding after the last input element that the node declares. An
            average pool with `count_include_pad` counts it.
        output_size: The output size.
    """

    size: int
    kernel: int
    stride: int
    dilation: int
    spacing: int
    pad_before: int
    declared_pad_after: int
    output_size: int

    @property
    def span(self) -> int:
        """The effective kernel size, including the dilation."""
        return (self.kernel - 1) * self.dilation + 1

    @property
    def extent(self) -> int:
        """The length of the padded input that the windows cover."""
        return (self.output_size - 1) * self.stride + self.span

    @property
    def pad_after(self) -> int:
        """The trailing padding that the windows cover. It is negative if inputs are unused."""
        return self.extent - self.pad_before - (self.size - 1) * self.spacing - 1

    def get_tap_indices(self, output_indices: Array) -> Array:
        """Return the input index of each tap as [outputs, taps], with -1 for padding."""
        positions = (
            output_indices[:, None] * self.stride
            + np.arange(self.kernel) * self.dilation
            - self.pad_before
        )
        index, remainder = np.divmod(positions, self.spacing)
        return np.where((remainder == 0) & (index >= 0) & (index < self.size), index, -1)

    def count_pool_elements(self, include_padding: bool) -> Array:
        """Return the divisor of an average pool for each output."""
        starts = np.arange(self.output_size) * self.stride - self.pad_before
        positions = starts[:, None] + np.arange(self.kernel) * self.dilation
        if include_padding:
            return (positions < self.size + self.declared_pad_after).sum(1)
        return ((positions >= 0) & (positions < self.size)).sum(1)


def compute_window_axes(
    op: str, attrs: Mapping[str, Any], size: Sequence[int], kernel: Sequence[int] | None = None
) -> tuple[WindowAxis, ...]:
    """Return the geometry of each spatial axis of a convolution or pool.

    Args:
        op: "Conv", "ConvTranspose", "AveragePool" or "MaxPool".
        attrs: The node's attributes.
        size: The spatial sizes of the input.
        kernel: The kernel shape. The default is the attribute `kernel_shape`.
    """
    kernel = kernel or attrs["kernel_shape"]
    compute_axis = _compute_transposed_axis if op == "ConvTranspose" else _compute_forward_axis
    return tuple(
        compute_axis(attrs, axis, len(size), input_size, kernel_size)
        for axis, (input_size, kernel_size) in enumerate(zip(size, kernel, strict=True))
    )


def _get_axis_attributes(
    attrs: Mapping[str, Any], axis: int, rank: int
) -> tuple[int, int, int, int]:
    """Return the stride, the dilation, and the explicit leading and trailing padding of `axis`."""
    pads = [0] * 2 * rank
    if attrs.get("auto_pad", "NOTSET") == "NOTSET":
        pads = attrs.get("pads", pads)
    stride = attrs.get("strides", [1] * rank)[axis]
    dilation = attrs.get("dilations", [1] * rank)[axis]
    return stride, dilation, pads[axis], pads[rank + axis]


def _compute_forward_axis(
    attrs: Mapping[str, Any], axis: int, rank: int, size: int, kernel: int
) -> WindowAxis:
    stride, dilation, pad_before, pad_after = _get_axis_attributes(attrs, axis, rank)
    span, auto_pad = (kernel - 1) * dilation + 1, attrs.get("auto_pad", "NOTSET")
    if auto_pad.startswith("SAME"):
        total_padding = max((-(-size // stride) - 1) * stride + span - size, 0)
        pad_before = _compute_leading_padding(total_padding, auto_pad)
        pad_after = total_padding - pad_before
    last_index, remainder = divmod(size + pad_before + pad_after - span, stride)
    output_size = last_index + 1
    # `ceil_mode` adds a partial window, unless that would start in the trailing padding.
    if attrs.get("ceil_mode") and remainder and output_size * stride < size + pad_before:
        output_size += 1
    return WindowAxis(size, kernel, stride, dilation, 1, pad_before, pad_after, output_size)


def _compute_transposed_axis(
    attrs: Mapping[str, Any], axis: int, rank: int, size: int, kernel: int
) -> WindowAxis:
    # The `pads` of a ConvTranspose crop its output.
    stride, dilation, crop_before, crop_after = _get_axis_attributes(attrs, axis, rank)
    span, auto_pad = (kernel - 1) * dilation + 1, attrs.get("auto_pad", "NOTSET")
    full_size = (size - 1) * stride + span + attrs.get("output_padding", [0] * rank)[axis]
    output_size = full_size - crop_before - crop_after
    if auto_pad.startswith("SAME") or "output_shape" in attrs:
        output_size = (
            attrs["output_shape"][axis - rank]
            if "output_shape" in attrs
            else min(size * stride, full_size)
        )
        crop_before = _compute_leading_padding(max(full_size - output_size, 0), auto_pad)
    return WindowAxis(size, kernel, 1, dilation, stride, span - 1 - crop_before, 0, output_size)


def is_dense_2d_pool(node: gs.Node) -> bool:
    """Return whether a pool is two-dimensional, has no dilation, and does not output indices."""
    is_dense_2d = (
        len(node.attrs["kernel_shape"]) == 2 and max(node.attrs.get("dilations", [1])) == 1
    )
    return is_dense_2d and len(node.outputs) == 1


def _compute_leading_padding(padding: int, auto_pad: str) -> int:
    return padding // 2 if auto_pad == "SAME_UPPER" else padding - padding // 2


def to_filters(op: str, weights: Array, groups: int) -> Array:
    """Convert the weights of a Conv, ConvTranspose or Gemm to the layout of a Conv's weights.

    The result has the shape [out_channels, in_channels / groups, height, width]. The weights of a
    Gemm must have the shape [out_channels, in_channels].
    """
    if op == "Gemm":
        return weights[:, :, None, None]
    return _swap_and_flip(weights, groups) if op == "ConvTranspose" else weights


def from_filters(op: str, filters: Array, groups: int) -> Array:
    """Convert `filters` to the weight layout of `op`. This is the inverse of `to_filters`."""
    return filters[:, :, 0, 0] if op == "Gemm" else to_filters(op, filters, groups)


def _swap_and_flip(weights: Array, groups: int) -> Array:
    """Swap the input and output channels in each group, and flip both spatial axes."""
    grouped = weights.reshape(groups, -1, *weights.shape[1:]).swapaxes(1, 2)
    return grouped.reshape(-1, *grouped.shape[2:])[:, :, ::-1, ::-1]
