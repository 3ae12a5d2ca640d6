"""The input patches of a weighted layer (im2col), at sampled positions and averaged over all."""

from collections import Counter
from dataclasses import dataclass
from threading import get_ident

import numpy as np

from isp2npu.graph.window import WindowAxis, compute_window_axes
from isp2npu.support.typing import Array, Shape
from isp2npu_passes.quantize.float_graph import FloatLayer
from isp2npu_targets.operators.kernels import add_rows


@dataclass(frozen=True)
class Patches:
    """The quantized input values under a layer's kernel."""

    sampled: Array
    """The patches at the sampled output positions, as [row, tap, channel]."""
    mean: Array
    """The mean patch minus the zero point, as [tap, channel]. It covers all positions, because an
    error in the corrected bias is the same at every position, and so never averages out."""


class PatchSampler:
    """Extracts the patches of one layer from batches of its input, and accumulates their mean."""

    def __init__(self, layer: FloatLayer, zero_point: int):
        """Prepare for the input of `layer`, whose padding has the value `zero_point`."""
        self._layer, self._zero_point = layer, zero_point
        # Both by thread and image shape, so that threads never add to the same array.
        self._image_sums: dict[tuple[int, Shape], Array] = {}
        self._sample_counts: Counter[tuple[int, Shape]] = Counter()

    def sample_batch(self, quantized: Array, rows: Array) -> Array:
        """Add the batch `quantized` to the mean, and return its patches at the positions `rows`.

        Several threads may call this at the same time.
        """
        is_gemm = self._layer.op == "Gemm"
        images = quantized[None, :, None] if is_gemm else quantized.transpose(0, 2, 3, 1)
        images = np.require(images, requirements=["C", "W"])
        self._accumulate_images(images)
        return self._extract_patches(images, rows)

    def compute_mean(self) -> Array:
        """Return the mean patch of all batches minus the zero point, as [tap, channel]."""
        patch_sum: Array = np.zeros((), np.int64)
        position_count = 0
        for key, image_sum in self._image_sums.items():
            vertical, horizontal = self._compute_axes(image_sum.shape)
            sample_count, tap_sums = self._sample_counts[key], []
            for vertical_tap in range(vertical.kernel):
                y = _list_input_indices(vertical, vertical_tap)
                column_sums = image_sum[y].sum(0, np.int64)
                column_sums -= sample_count * self._zero_point * y.size
                tap_sums += [
                    column_sums[_list_input_indices(horizontal, tap)].sum(0)
                    for tap in range(horizontal.kernel)
                ]
            patch_sum = patch_sum + np.array(tap_sums)
            position_count += sample_count * vertical.output_size * horizontal.output_size
        return np.divide(patch_sum, position_count)

    def _accumulate_images(self, images: Array) -> None:
        key = (get_ident(), images.shape[1:])
        if key not in self._image_sums:
            self._image_sums[key] = np.zeros(images.shape[1:], np.int32)
        add_rows(images.reshape(1, len(images), -1), self._image_sums[key].reshape(1, -1))
        self._sample_counts[key] += len(images)

    def _extract_patches(self, images: Array, rows: Array) -> Array:
        vertical, horizontal = self._compute_axes(images.shape[1:])
        output_shape = len(images), vertical.output_size, horizontal.output_size
        sample, output_y, output_x = np.unravel_index(rows, output_shape)
        y = vertical.get_tap_indices(output_y)[:, :, None]
        x = horizontal.get_tap_indices(output_x)[:, None, :]
        pixel_indices = (sample[:, None, None] * vertical.size + y) * horizontal.size + x
        patches = images.reshape(-1, images.shape[3]).take(pixel_indices, 0, mode="clip")
        patches[(y < 0) | (x < 0)] = self._zero_point
        return patches.reshape(len(rows), -1, images.shape[3])

    def _compute_axes(self, image_shape: Shape) -> tuple[WindowAxis, ...]:
        layer = self._layer
        return compute_window_axes(layer.op, layer.attrs, image_shape[:2], layer.filters.shape[2:])


def _list_input_indices(axis: WindowAxis, tap: int) -> Array:
    """Return the input index that `tap` reads at each output position, except for padding."""
    indices = axis.get_tap_indices(np.arange(axis.output_size))[:, tap]
    return indices[indices >= 0]
