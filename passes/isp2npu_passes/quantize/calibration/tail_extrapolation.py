"""Extrapolation of each channel's distribution beyond the maximum of the calibration samples.

With n samples, about one new input in n exceeds a channel's observed maximum. The excess is
modelled as exponential, as in the peaks-over-threshold method of extreme value theory: its scale is
the mean excess of the largest per-sample peaks over the smallest of them. The exponential is then
replaced by a few weighted values, which range estimation adds to its histogram. A heavier tail
would waste the range of channels that are rarely active.

Each channel needs a separate estimate. Equalization aligns the channels' observed maxima, after
which the tensor's histogram appears to have no tail.
"""

from typing import NamedTuple

import numpy as np

from isp2npu.support.typing import Array
from isp2npu_passes.quantize.tensor_statistics import TensorStatistics

_MAX_TAIL_PEAKS = 12
"""The number of largest peaks that the fit uses. More lowers its variance, and raises its bias."""
_SAMPLES_PER_TAIL_PEAK = 4
_MIN_TAIL_PEAKS = 2
"""With few samples, the fit uses `_MIN_TAIL_PEAKS` plus one for each `_SAMPLES_PER_TAIL_PEAK`."""

_BIN_SURVIVAL = 0.4 ** np.arange(8)
"""The probability that the excess reaches each bin. More bins extend further, and take longer."""
_BIN_PROBABILITIES = _BIN_SURVIVAL - np.append(_BIN_SURVIVAL[1:], 0)
_BIN_CENTER = 0.65
"""Each bin is represented at this fraction of its survival probability. Lower widens the ranges."""
_UNIT_EXCESSES = -np.log(_BIN_CENTER * _BIN_SURVIVAL)
"""The value that represents each bin, for an exponential distribution of scale 1."""

_MIN_TAIL_SCALE = 0.1
"""In standard deviations. Higher leaves more headroom in channels that were barely active."""
_STD_ROWS = 128
"""The sampled positions that give that standard deviation. More is slower, and less noisy."""

# Extreme values come in clusters. For each of these constants, higher assumes that an input which
# exceeds the maximum does so at more positions, which gives less clipping and a coarser scale.
_CHANNEL_CLUSTER_COEFFICIENT = 0.1
_CHANNEL_CLUSTER_EXPONENT = 0.2
"""A channel's cluster has coefficient * position_count^exponent values: more in a larger map."""
_TENSOR_CLUSTER_SIZE = 8
"""The number of values in a cluster that exceeds the maximum of the entire tensor."""


class TailEstimate(NamedTuple):
    """A discrete distribution of the values beyond the observed maximum.

    Attributes:
        observed_max: The maximum of each channel in the samples.
        excesses: The distance of each bin beyond `observed_max`, as [bin, channel].
        fractions: The fraction of all of a channel's values that falls in each bin.
    """

    observed_max: Array
    excesses: Array
    fractions: Array

    @property
    def values(self) -> Array:
        """The value that represents each bin, as [bin, channel]."""
        return self.observed_max + self.excesses


def extrapolate_channel_tails(statistics: TensorStatistics, sign: int) -> TailEstimate:
    """Return each channel's upper tail of `sign` (1 or -1) times the value."""
    min_scale = _MIN_TAIL_SCALE * statistics.sampled_values[:_STD_ROWS].std(0, dtype=np.float64)
    position_count = statistics.position_count
    cluster_size = _CHANNEL_CLUSTER_COEFFICIENT * position_count**_CHANNEL_CLUSTER_EXPONENT
    peaks = get_sample_peaks(statistics, sign)
    return _fit_exponential_tail(peaks, min_scale, cluster_size / position_count)


def extrapolate_tensor_tail(statistics: TensorStatistics, sign: int) -> TailEstimate:
    """Return the upper tail of `sign` (1 or -1) times the value, with all channels as one.

    This protects the few very large activations on which some networks rely. Their gradients are
    small, because a small change to them is harmless, but clipping is a large change.
    """
    peaks = get_sample_peaks(statistics, sign).max(1, keepdims=True)
    return _fit_exponential_tail(peaks, 0, _TENSOR_CLUSTER_SIZE / statistics.position_count)


def get_sample_peaks(statistics: TensorStatistics, sign: int) -> Array:
    """Return the maximum of `sign` (1 or -1) times the value, as [sample, channel]."""
    return statistics.sample_max if sign > 0 else -statistics.sample_min


def _fit_exponential_tail(
    peaks: Array, min_scale: Array | float, cluster_fraction: float
) -> TailEstimate:
    """Fit the tail of each channel.

    Args:
        peaks: The maxima as [sample, channel].
        min_scale: A lower bound on the scale of the exponential distribution.
        cluster_fraction: The fraction of a sample's positions that exceed the maximum together.
    """
    sample_count = len(peaks)
    peak_count = min(
        sample_count // _SAMPLES_PER_TAIL_PEAK + _MIN_TAIL_PEAKS, _MAX_TAIL_PEAKS, sample_count
    )
    largest = np.partition(peaks, -peak_count, 0)[-peak_count:].astype(np.float64)
    threshold = largest[0]
    scale = np.maximum((largest - threshold).mean(0), min_scale)
    return TailEstimate(
        observed_max=largest.max(0),
        excesses=scale * _UNIT_EXCESSES[:, None],
        fractions=_BIN_PROBABILITIES * cluster_fraction / sample_count,
    )
