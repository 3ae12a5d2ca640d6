"""Accumulation of one tensor's per-batch summaries into its `TensorStatistics`."""

import numpy as np

from isp2npu.support.errors import InputError
from isp2npu.support.typing import Array
from isp2npu_passes.quantize.calibration.observer import ForwardStatistics, GradientStatistics
from isp2npu_passes.quantize.float_graph import FloatLayer
from isp2npu_passes.quantize.tensor_statistics import TensorStatistics

_SENSITIVITY_FLOOR = 1e-3
"""Added to each channel's sensitivity, as a fraction of the median of the nonzero ones.

Higher protects channels that the samples did not activate, at some cost to the active ones.
"""


class StatisticsAccumulator:
    """Accumulates the values and gradients of one tensor over all batches.

    The arrays are allocated once: many small arrays among large temporaries fragment the heap.
    """

    def __init__(
        self,
        pre_activation: str,
        layer: FloatLayer | None,
        channel_count: int,
        sample_count: int,
        max_rows: int,
    ):
        """Allocate the arrays.

        Args:
            pre_activation: The name of the observed tensor, before any fused activation.
            layer: Its producer, or None for an input of the accelerator.
            channel_count: The size of its channel axis.
            sample_count: The number of samples in all batches.
            max_rows: An upper bound on the number of sampled positions in all batches.
        """
        self._pre_activation, self._layer = pre_activation, layer
        self._output = layer.output if layer else pre_activation
        self._extremes = np.empty((2, sample_count, channel_count), np.float32)
        self._sampled_values = np.empty((max_rows, channel_count), np.float32)
        self._sampled_rows: list[Array] = []
        self._sums = np.zeros(channel_count)
        # Before and after the fused activation.
        self._gradient_sums = np.zeros((2, 3, channel_count))
        self._sample_count = self._row_count = self._position_count = 0

    def add_values(self, batch: ForwardStatistics) -> None:
        """Add the result of one batch's forward pass."""
        summary = batch.values[self._pre_activation]
        sample_end = self._sample_count + len(summary.minima)
        row_end = self._row_count + len(summary.sampled_rows)
        self._extremes[:, self._sample_count : sample_end] = summary.minima, summary.maxima
        self._sampled_values[self._row_count : row_end] = summary.sampled_values
        self._sampled_rows.append(summary.sampled_rows)
        self._sums += summary.sums.sum(0, np.float64)
        self._sample_count, self._row_count = sample_end, row_end
        self._position_count += summary.position_count

    def add_gradients(self, batch: GradientStatistics) -> None:
        """Add the result of one batch's backward pass."""
        names = self._pre_activation, self._output
        for sums, name in zip(self._gradient_sums, names, strict=True):
            sums += batch.gradient_sums.get(name, 0)

    def compute_statistics(
        self, axis: int, gradient_sample_count: int, selection_bias: float
    ) -> TensorStatistics:
        """Return the statistics of all batches.

        The rounding sensitivity is the sum of squared gradients in one sample, taken before the
        fused activation, so that clamped values do not count. The clipping sensitivity is the same
        sum after the activation, as if every position had the squared gradient of the outliers.

        Args:
            axis: The tensor's channel axis.
            gradient_sample_count: The number of samples in the backward pass.
            selection_bias: The rate of events in those samples, relative to all samples. The
                clipping error is averaged over all samples, so this scales its sensitivity.

        Raises:
            InputError: The tensor held NaN or infinity.
        """
        if not np.isfinite(self._sums).all():
            raise InputError(
                f"The float model computes NaN or infinity in '{self._pre_activation}' on the "
                "calibration samples. Check the input normalization (--mean and --std)."
            )
        extremes, channel_count = self._extremes[:, : self._sample_count], self._sums.size
        if self._layer:
            extremes.clip(*self._layer.clamp, out=extremes)

        positions_per_sample = self._position_count / self._sample_count
        pre_activation_sums, (nonzero_sums, outlier_sums, outlier_weights) = (
            np.nan_to_num(self._gradient_sums, posinf=0) / gradient_sample_count
        )
        outlier_sensitivity = np.where(
            outlier_weights > 0,
            positions_per_sample * outlier_sums / np.maximum(outlier_weights, 1e-300),
            nonzero_sums,
        )
        return TensorStatistics(
            original_name=self._output,
            axis=axis,
            channels=np.arange(channel_count),
            equalization_scales=np.ones(channel_count),
            sample_min=extremes[0],
            sample_max=extremes[1],
            mean=self._sums / self._position_count,
            sampled_values=self._sampled_values[: self._row_count],
            sampled_rows=self._sampled_rows,
            position_count=positions_per_sample,
            rounding_sensitivity=_apply_floor(pre_activation_sums[0], extremes),
            clipping_sensitivity=_apply_floor(outlier_sensitivity, extremes) * selection_bias,
            required_range=np.zeros((2, channel_count)),
        )


def _apply_floor(sensitivity: Array, extremes: Array) -> Array:
    """Make each channel's sensitivity positive: other inputs may activate what the samples did not.

    For a tensor with no gradient at all, the loss is its noise relative to its squared range.
    """
    if not sensitivity.any():
        channel_count = len(sensitivity)
        return np.full(channel_count, 1 / (float(np.ptp(extremes)) or 1) ** 2 / channel_count)
    return sensitivity + _SENSITIVITY_FLOOR * np.median(sensitivity[sensitivity > 0])
