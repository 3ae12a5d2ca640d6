"""Simulated artifacts of a depth sensor: shadows, dropouts, speckle and noise."""

import numpy as np
from scipy import ndimage

from isp2npu.support.typing import Array

_SPARSE_PROBABILITY = 0.08
"""The probability that a frame keeps only scattered samples, as from a lidar."""


def simulate_artifacts(
    ground_truth: Array, random: np.random.Generator, far_depth: float | None = None
) -> Array:
    """Return `ground_truth` as a real sensor might measure it.

    Args:
        ground_truth: uint16 depth as [height, width], with 0 for missing samples.
        random: The source of the artifacts.
        far_depth: A typical far depth, by default the frame's 98th percentile.
    """
    depth = ground_truth.astype(np.float32)
    far_depth = far_depth or max(float(np.percentile(depth, 98)), 1)

    def generate_smooth_noise(feature_size: float) -> Array:
        """Return noise of a standard deviation near 1, smooth over `feature_size` pixels."""
        noise = random.standard_normal(
            [int(n / feature_size) + 2 for n in ground_truth.shape], np.float32
        )
        for axis, size in enumerate(ground_truth.shape):
            low, fraction = np.divmod(np.arange(size, dtype=np.float32) / feature_size, 1)
            fraction = fraction[:, None] if axis == 0 else fraction
            ends = (noise.take(low.astype(int) + n, axis) for n in (0, 1))
            noise = next(ends) * (1 - fraction) + next(ends) * fraction
        return noise * 1.5

    # Stereo and structured light measure disparity, so their noise grows with depth squared.
    noise_std = random.uniform(0.002, 0.02) * depth * np.minimum(depth / far_depth, 2)
    noisy = depth + noise_std * (
        0.7 * generate_smooth_noise(3) + 0.7 * random.standard_normal(ground_truth.shape)
    )
    # A near edge casts a projector shadow on a strip of the background.
    shadow_width = int(random.integers(3, 14))
    nearest_neighbour = ndimage.minimum_filter1d(
        np.where(ground_truth > 0, depth, np.inf), shadow_width, 1, origin=-(shadow_width // 2)
    )
    is_missing = nearest_neighbour < 0.93 * depth
    is_missing |= generate_smooth_noise(random.uniform(8, 40)) + 0.25 * generate_smooth_noise(
        3
    ) > random.uniform(0.9, 2.2)
    is_missing |= generate_smooth_noise(2) > random.uniform(1.8, 3)
    if random.random() < _SPARSE_PROBABILITY:
        is_missing |= random.random(ground_truth.shape) > random.uniform(0.03, 0.2)
    return np.where(is_missing | (ground_truth == 0), 0, np.rint(noisy).clip(1, 65534)).astype(
        np.uint16
    )
