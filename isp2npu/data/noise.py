"""The sensor noise model of VisionISP: additive, Gaussian and clipped.

Variances refer to values scaled to the range 0 to 1.
"""

import numpy as np

from isp2npu.support.typing import Array

_MEDIAN_ABSOLUTE_NORMAL = 0.6745
"""The median of the absolute value of a standard normal variable."""


def add_noise(frames: Array, variance: float, max_value: int, random: np.random.Generator) -> Array:
    """Return integer `frames` plus Gaussian noise, rounded and clipped to `[0, max_value]`."""
    std = np.float32(max_value * variance**0.5)
    noise = random.standard_normal(frames.shape, np.float32) * std
    return np.rint(frames + noise).clip(0, max_value).astype(frames.dtype)


def estimate_noise_variance(frames: Array, max_value: int, channel_axis: int) -> float:
    """Estimate the noise variance of a batch of frames whose full scale is `max_value`.

    This is Donoho and Johnstone's median estimator on the finest diagonal wavelet band, where
    natural images have little energy. The band here is the Haar wavelet's, without decimation.
    """
    values = np.moveaxis(frames, channel_axis, 1).astype(np.float32) / max_value
    detail = np.diff(np.diff(values, axis=2), axis=3) / 2
    return float(np.median(np.abs(detail)) / _MEDIAN_ABSOLUTE_NORMAL) ** 2 if detail.size else 0.0
