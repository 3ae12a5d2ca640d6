"""Calibration statistics of one activation tensor."""

from dataclasses import dataclass, field, replace

import numpy as np

from isp2npu.support.typing import Array

_PER_CHANNEL_FIELDS = (
    "channels",
    "equalization_scales",
    "sample_min",
    "sample_max",
    "mean",
    "sampled_values",
    "rounding_sensitivity",
    "clipping_sensitivity",
    "required_range",
    "negative_range",
    "positive_range",
)


@dataclass
class TensorStatistics:
    """The ranges, sampled values and sensitivities of one tensor on the calibration samples.

    Channels are on the last axis of every array. The range transforms keep the statistics in step
    with the layers, so that the float model is run only once.
    """

    original_name: str
    """The name of the tensor in the original float graph."""
    axis: int
    """The channel axis of that tensor."""
    channels: Array
    """For each channel, its index in that tensor. Transforms permute, split and repeat these."""
    equalization_scales: Array
    """The scale by which each channel has been divided."""
    sample_min: Array
    """[sample, channel] minima, after the fused activation."""
    sample_max: Array
    """[sample, channel] maxima, after the fused activation."""
    mean: Array
    """The mean over all positions, before the fused activation."""
    sampled_values: Array
    """[row, channel] values at randomly sampled positions, before the fused activation."""
    sampled_rows: list[Array]
    """For each batch, the sampled positions as flat indices over all axes but the channel axis."""
    position_count: float
    """The mean number of positions in one sample."""
    rounding_sensitivity: Array
    """The relative noise power at the outputs for unit noise power on every unclamped value."""
    clipping_sensitivity: Array
    """The same for noise on every value, weighted towards the values of large magnitude."""
    required_range: Array = field(default_factory=lambda: np.zeros((2, 1)))
    """The minimum and maximum of each channel that must be representable, whatever was observed."""
    saturation_threshold: float = np.inf
    """The magnitude beyond which no consumer distinguishes the tensor's values."""
    negative_range: Array = field(default_factory=lambda: np.zeros(0, np.float32))
    """The range that each channel needs below zero, before equalization."""
    positive_range: Array = field(default_factory=lambda: np.zeros(0, np.float32))
    """The range that each channel needs above zero. `estimate_channel_ranges` sets both."""

    @property
    def ranges_and_sensitivity(self) -> Array:
        """`negative_range`, `positive_range` and `rounding_sensitivity` as [3, channel]."""
        return np.array([self.negative_range, self.positive_range, self.rounding_sensitivity])

    def select_channels(self, channels: Array) -> TensorStatistics:
        """Return the statistics of the channels at the indices `channels`, which may repeat."""
        selected = {name: getattr(self, name)[..., channels] for name in _PER_CHANNEL_FIELDS}
        return replace(self, **selected)

    def apply_scales(self, scales: Array) -> None:
        """Update the statistics in place for a tensor whose channels are divided by `scales`."""
        self.equalization_scales = self.equalization_scales * scales
        for values in (self.sample_min, self.sample_max, self.mean, self.sampled_values):
            values /= scales.astype(np.float32)
        self.required_range = self.required_range / scales
        self.saturation_threshold /= float(scales.min())
        self.rounding_sensitivity = self.rounding_sensitivity * scales**2
        self.clipping_sensitivity = self.clipping_sensitivity * scales**2
