"""The observer: runs one batch through the float graph, and summarizes each tensor by channel."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from isp2npu.executor import Executor
from isp2npu.support.jit import jit_kernel
from isp2npu.support.typing import Array, Feed
from isp2npu_passes.quantize.calibration.logits import Logits
from isp2npu_passes.quantize.calibration.objective import ScoreSummary, summarize_scores

_INPUT_MOMENT_ROWS = 256
"""About this many positions of a batch give a layer input's moments. More is slower, less noisy."""
_MIN_VECTOR_LENGTH = 64
"""The reduction's inner loop has at least this length, so that few channels still use SIMD.

Longer vectorizes better, but leaves more partial results to merge.
"""


class ValueSummary(NamedTuple):
    """The values of one tensor in one batch.

    Attributes:
        minima: The minimum over all positions, as [sample, channel].
        maxima: The maximum, likewise.
        sums: The sum, likewise.
        sampled_values: The values at randomly sampled positions, as [position, channel].
        sampled_rows: The flat index of each of those positions.
        position_count: The number of positions in the batch.
    """

    minima: Array
    maxima: Array
    sums: Array
    sampled_values: Array
    sampled_rows: Array
    position_count: int


class OutputMoments(NamedTuple):
    """The element count, mean and variance of one accelerator output in one batch."""

    element_count: int
    mean: float
    variance: float


@dataclass
class ForwardStatistics:
    """The result of the forward pass over one batch, by tensor name.

    Attributes:
        values: The summary of each tensor that needs a scale.
        output_moments: The moments of each accelerator output.
        scores: The summary of each tensor of logits.
    """

    values: dict[str, ValueSummary] = field(default_factory=dict)
    output_moments: dict[str, OutputMoments] = field(default_factory=dict)
    scores: dict[str, ScoreSummary] = field(default_factory=dict)


@dataclass
class GradientStatistics:
    """The result of the backward pass over one batch, by tensor name.

    Attributes:
        gradient_sums: Three sums over the positions, as [3, channel], of the value x and its
            gradient g. Row 0 is g^2 where x != 0: zero is exactly representable, so it has no
            rounding error. Row 1 is g^2 (x - mean)^4, which emphasizes the outliers that clipping
            affects. Row 2 is (x - mean)^4, which normalizes row 1.
        input_moments: The mean and mean square of a weighted layer's input, as [2, channel].
    """

    gradient_sums: dict[str, Array] = field(default_factory=dict)
    input_moments: dict[str, Array] = field(default_factory=dict)


@dataclass(frozen=True)
class BatchObserver:
    """Records the statistics of one batch. It holds no state, so batches can run in parallel.

    Attributes:
        executor: The float graph, up to the accelerator's last layers.
        channel_axes: The channel axis of each tensor.
        channel_counts: The size of that axis.
        rows_per_sample: For each tensor to summarize, the positions to keep from each sample.
        gradient_tensors: The tensors whose gradients are recorded.
        weighted_inputs: The inputs of weighted layers, whose moments are recorded.
        accelerator_outputs: The tensors whose noise the objective measures.
        logits: The logits of the model's final probabilities.
    """

    executor: Executor
    channel_axes: dict[str, int]
    channel_counts: dict[str, int]
    rows_per_sample: dict[str, float]
    gradient_tensors: set[str]
    weighted_inputs: set[str]
    accelerator_outputs: set[str]
    logits: Logits

    def record_values(
        self, batch: Feed, batch_size: int, generator: np.random.Generator
    ) -> ForwardStatistics:
        """Run a `batch` of `batch_size` samples, with `generator` choosing the kept positions."""
        statistics = ForwardStatistics()

        def observe_tensor(name: str, value: Tensor) -> Tensor:
            if name in self.rows_per_sample:
                statistics.values[name] = self._summarize_values(name, value, batch_size, generator)
            if name in self.accelerator_outputs and value.numel():
                variance, mean = torch.var_mean(value, correction=0)
                statistics.output_moments[name] = OutputMoments(
                    value.numel(), mean.item(), variance.item()
                )
            if (summary := self._summarize_logits(name, value, batch_size)) is not None:
                statistics.scores[name] = summary
            return value

        with torch.no_grad():
            self.executor(batch, observe_tensor)
        return statistics

    def record_gradients(
        self, batch: Feed, project_outputs: Callable[[dict[str, Tensor]], Tensor]
    ) -> GradientStatistics:
        """Run `batch`, and differentiate a scalar function of its outputs.

        Args:
            batch: The model's inputs.
            project_outputs: Maps the accelerator outputs and the logits, by name, to the scalar.
        """
        statistics = GradientStatistics()
        leaves: list[Tensor] = []
        outputs: dict[str, Tensor] = {}
        output_names = {
            *self.accelerator_outputs,
            *self.logits.sigmoid_channels,
            *self.logits.softmax_axes,
        }

        def observe_gradient(name: str, value: Tensor, gradient: Tensor | None) -> None:
            if gradient is not None:
                statistics.gradient_sums[name] = _sum_squared_gradients(
                    self._flatten_positions(name, value), self._flatten_positions(name, gradient)
                )

        def observe_tensor(name: str, value: Tensor) -> Tensor:
            if name in self.weighted_inputs:
                rows = self._flatten_positions(name, value)
                # An odd stride does not alias with the usually even width of a feature map.
                rows = rows[:: len(rows) // _INPUT_MOMENT_ROWS | 1].astype(np.float64)
                statistics.input_moments[name] = np.array([rows.mean(0), np.square(rows).mean(0)])
            if name in self.gradient_tensors:
                if not value.requires_grad:
                    value = value.detach().requires_grad_()
                    leaves.append(value)
                value.register_hook(partial(observe_gradient, name, value.detach()))
            if name in output_names and value.numel():
                outputs[name] = value
            return value

        with torch.enable_grad():
            self.executor(batch, observe_tensor)
            if self.accelerator_outputs.intersection(outputs):
                torch.autograd.grad(project_outputs(outputs), leaves, allow_unused=True)
        return statistics

    def _flatten_positions(self, name: str, value: Tensor) -> Array:
        """Return `value` as [position, channel]."""
        value = torch.atleast_1d(value.detach()).movedim(self.channel_axes[name], -1)
        flat, channel_count = value.contiguous().view(-1).cpu().numpy(), self.channel_counts[name]
        if not flat.size or flat.size % channel_count:
            # The tensor is empty, or its last axis is dynamic and so holds no real channels.
            flat = np.resize(flat, (flat.size // channel_count + 1) * channel_count)
        return flat.reshape(-1, channel_count)

    def _summarize_values(
        self, name: str, value: Tensor, batch_size: int, generator: np.random.Generator
    ) -> ValueSummary:
        rows = self._flatten_positions(name, value)
        position_count, channel_count = rows.shape
        row_count = ceil(self.rows_per_sample[name] * batch_size)
        if row_count >= position_count:
            indices = np.arange(position_count)
        else:
            indices = generator.integers(position_count, size=row_count)
        # A tensor that does not divide into samples counts as one sample.
        samples = rows.reshape(batch_size if position_count % batch_size == 0 else 1, -1)
        minima, maxima, sums = _reduce_channels(samples, channel_count)
        return ValueSummary(minima, maxima, sums, rows[indices], indices, position_count)

    def _summarize_logits(self, name: str, value: Tensor, batch_size: int) -> ScoreSummary | None:
        """Return the summary of `value`, or None if it cannot hold sparse scores."""
        if name in self.logits.softmax_axes:
            axis = self.logits.softmax_axes[name]
            # A classifier's Softmax has one distribution for each sample, and no background.
            if value.numel() > batch_size * value.shape[axis] and value.numel() % batch_size == 0:
                return summarize_scores(value, axis, batch_size, is_softmax=True)
        elif name in self.logits.sigmoid_channels and value.numel():
            rows = torch.from_numpy(self._flatten_positions(name, value))
            if len(rows) % batch_size == 0:
                return summarize_scores(rows, 1, batch_size, is_softmax=False)
        return None


@jit_kernel()
def _reduce_channels(samples: Array, channel_count: int) -> Array:
    """Return the minimum, maximum and sum as [3, sample, channel]. A NaN propagates to the sum.

    Each row of `samples` is one sample, flattened with the channels last.
    """
    result = np.empty((3, len(samples), channel_count), np.float32)
    # Reduce blocks of several positions elementwise, then merge the positions of one block.
    block_size = min(channel_count * -(-_MIN_VECTOR_LENGTH // channel_count), samples.shape[1])
    for n in range(len(samples)):
        minima, maxima = samples[n, :block_size].copy(), samples[n, :block_size].copy()
        sums = np.zeros(block_size)
        for start in range(0, samples.shape[1], block_size):
            block = samples[n, start : start + block_size]
            for i in range(block.size):
                minima[i] = block[i] if block[i] < minima[i] else minima[i]
                maxima[i] = block[i] if block[i] > maxima[i] else maxima[i]
                sums[i] += block[i]
        for i in range(block_size - 1, channel_count - 1, -1):
            minima[i - channel_count] = min(minima[i - channel_count], minima[i])
            maxima[i - channel_count] = max(maxima[i - channel_count], maxima[i])
            sums[i - channel_count] += sums[i]
        for i in range(channel_count):
            result[0, n, i], result[1, n, i], result[2, n, i] = minima[i], maxima[i], sums[i]
    return result


@jit_kernel()
def _sum_squared_gradients(values: Array, gradients: Array) -> Array:
    """Return `GradientStatistics.gradient_sums` for two [position, channel] arrays."""
    mean, nonzero_sums, outlier_sums, outlier_weights = np.zeros((4, values.shape[1]))
    for row in values:
        for i in range(row.size):
            mean[i] += row[i]
    mean /= len(values)
    for n in range(len(values)):
        row, gradient = values[n], gradients[n]
        for i in range(row.size):
            squared_gradient = np.float64(gradient[i]) ** 2
            squared_deviation = (row[i] - mean[i]) ** 2
            nonzero_sums[i] += squared_gradient if row[i] != 0 else 0
            outlier_sums[i] += squared_gradient * squared_deviation * squared_deviation
            outlier_weights[i] += squared_deviation * squared_deviation
    return np.stack((nonzero_sums, outlier_sums, outlier_weights))
