"""Each layer's input covariance, and the sensitivity of the model's outputs to its errors.

Together they are a Kronecker-factored approximation of the Gauss-Newton matrix of the layer's
weights, as in K-FAC (Martens and Grosse, 2015). The input side is factored once more, into the
vertical and the horizontal direction.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from isp2npu.graph.window import compute_window_axes
from isp2npu.support import progress
from isp2npu_models.training.trainable_graph import TrainableGraph
from isp2npu_passes.fir_iir.candidates import ConvolutionLayer

EPSILON = 1e-30
"""Added to divisors and diagonals that are 0 for a dead channel."""
INPUT_DAMPING = 1e-4
"""The relative ridge on input covariances. More guards against unseen inputs, but fits worse."""
SENSITIVITY_DAMPING = 0.03
"""The relative ridge on sensitivities, which is larger because their estimate is noisier."""

_GROUP_DAMPING_FLOOR = 1e-3
"""A group's ridge includes this fraction of the mean variance, so that a dead group has one."""
_PATCHES_PER_SAMPLE = 256
_GRADIENT_ROWS_PER_SAMPLE = 16 * _PATCHES_PER_SAMPLE
"""Sampling more positions gives less noisy covariances, and takes longer."""
_MAX_LAG_IN_KERNEL_HEIGHTS = 4
"""The length of the row autocorrelation. It must cover the tail of an IIR's impulse response."""
_AUTOCORRELATION_SAMPLES, _AUTOCORRELATION_COLUMNS = 2, 16
"""The samples of each batch, and roughly the columns of each, whose spectrum is computed."""


@dataclass
class LayerStatistics:
    """Second-order statistics of one layer. Those of the input are taken about its mean.

    Attributes:
        input_mean: The mean of each input channel, as [group, in].
        strip_covariances: For one column and for one row of the kernel's window, the covariance
            over channels and taps, as [group, in * taps, in * taps].
        tap_correlations: The correlation between the window's rows, and between its columns.
        row_autocorrelation: The correlation between the input's rows, by their distance.
        sensitivity: As [group, out, out]. Noise of covariance C on the layer's output causes a
            relative noise power of trace(sensitivity @ C) on the model's outputs.
    """

    input_mean: Tensor
    strip_covariances: list[Tensor]
    tap_correlations: list[Tensor]
    row_autocorrelation: Tensor
    sensitivity: Tensor


def compute_cholesky_factor(covariance: Tensor, damping: float) -> Tensor:
    """Return the invertible L with L @ L.mT = `covariance` plus the relative ridge `damping`."""
    variance = covariance.diagonal(dim1=-2, dim2=-1).mean(-1)
    ridge = damping * (variance + _GROUP_DAMPING_FLOOR * variance.mean()) + EPSILON
    identity = torch.eye(covariance.shape[-1], dtype=covariance.dtype)
    return torch.linalg.cholesky(covariance + ridge[..., None, None] * identity)


def make_white_statistics(layer: ConvolutionLayer) -> LayerStatistics:
    """Return the statistics of white noise, under which a fit is a plain SVD of the weights."""
    groups, out_channels, in_channels, rows, columns = layer.filters.shape

    def make_identity(size: int) -> Tensor:
        return torch.eye(size, dtype=torch.float64).repeat(groups, 1, 1)

    return LayerStatistics(
        input_mean=torch.zeros(groups, in_channels, dtype=torch.float64),
        strip_covariances=[make_identity(in_channels * rows), make_identity(in_channels * columns)],
        tap_correlations=[make_identity(rows)[0], make_identity(columns)[0]],
        row_autocorrelation=make_identity(_MAX_LAG_IN_KERNEL_HEIGHTS * layer.axes[0].span)[0, 0],
        sensitivity=make_identity(out_channels) / layer.filters.square().sum().clamp(min=EPSILON),
    )


def collect_layer_statistics(
    network: TrainableGraph,
    layers: Sequence[ConvolutionLayer],
    feeds: Sequence[dict[str, Tensor]],
    output_names: list[str],
) -> list[LayerStatistics]:
    """Run `network` on `feeds`, and return the statistics of each of `layers`.

    Sensitivity is a Hutchinson estimate: the covariance of the gradients of random sign
    projections of the tensors `output_names`, each normalized by its variance.
    """
    random = np.random.default_rng(0)
    accumulators = [_LayerAccumulator(layer) for layer in layers]
    by_input: dict[str, list[_LayerAccumulator]] = defaultdict(list)
    by_output: dict[str, _LayerAccumulator] = {}
    for layer, accumulator in zip(layers, accumulators, strict=True):
        by_input[layer.node.inputs[0].name].append(accumulator)
        by_output[layer.output] = accumulator

    def observe_tensor(name: str, value: Tensor) -> Tensor:
        for accumulator in by_input.get(name, ()):
            accumulator.add_input(value.detach().cpu(), random)
        if name in by_output:
            value = value if value.requires_grad else value.detach().requires_grad_()
            value.register_hook(partial(by_output[name].add_gradient, random))
        return value

    def project_randomly(output: Tensor) -> Tensor:
        signs = torch.from_numpy(random.choice((-1.0, 1.0), output.shape)).float().to(output)
        return (output * signs).sum() / (output.detach().var() * output[0].numel() + EPSILON).sqrt()

    for feed in progress.track(feeds, "collect layer statistics", len(feeds)):
        tensors = network(feed, output_names, original=True, hook=observe_tensor)
        outputs = (tensors[name] for name in output_names)
        projections = [project_randomly(y) for y in outputs if y.requires_grad and y.numel() > 1]
        if projections:
            torch.stack(projections).sum().backward()
    return [accumulator.compute_statistics() for accumulator in accumulators]


class _LayerAccumulator:
    """Sums one layer's statistics over batches."""

    def __init__(self, layer: ConvolutionLayer):
        self._layer, self._sums = layer, make_white_statistics(layer)
        self._batch_count = self._gradient_sample_count = 0
        sums = self._sums
        for total in (*sums.strip_covariances, *sums.tap_correlations):
            total.zero_()
        sums.row_autocorrelation.zero_()
        sums.sensitivity.zero_()

    def add_input(self, x: Tensor, random: np.random.Generator) -> None:
        """Add a batch of the layer's NCHW input."""
        sums, groups = self._sums, self._layer.groups
        mean = x.mean((0, 2, 3))
        patches = (self._sample_patches(x, random) - mean).unflatten(3, (groups, -1))
        # Both permutations give [group, position, perpendicular tap, channel, tap of the strip].
        for axis, permutation in enumerate([(3, 0, 2, 4, 1), (3, 0, 1, 4, 2)]):
            strips = patches.permute(permutation).flatten(3).flatten(1, 2)
            sums.strip_covariances[axis] += strips.mT @ strips / strips.shape[1]
            taps = patches.movedim(1 + axis, 0).flatten(1)
            sums.tap_correlations[axis] += taps @ taps.T / taps.shape[1]

        # The autocorrelation is the inverse transform of the power spectrum.
        lag_count = len(sums.row_autocorrelation)
        column_stride = max(x.shape[3] // _AUTOCORRELATION_COLUMNS, 1)
        centred = (x - mean[:, None, None])[:_AUTOCORRELATION_SAMPLES, :, :, ::column_stride]
        spectrum = torch.fft.rfft(centred, x.shape[2] + lag_count, dim=2).abs().square()
        sums.row_autocorrelation += torch.fft.irfft(spectrum.mean((0, 1, 3)))[:lag_count]
        sums.input_mean += mean.view(groups, -1)
        self._batch_count += 1

    def add_gradient(self, random: np.random.Generator, gradient: Tensor) -> None:
        """Add a batch of gradients with respect to the layer's output."""
        rows = gradient.cpu().movedim(1, -1).flatten(0, 2)
        row_count = min(len(rows), _GRADIENT_ROWS_PER_SAMPLE * len(gradient))
        sampled = rows[random.integers(len(rows), size=row_count)]
        sampled = sampled.unflatten(1, (self._layer.groups, -1)).transpose(0, 1)
        self._sums.sensitivity += sampled.mT @ sampled * (len(rows) / row_count)
        self._gradient_sample_count += len(gradient)

    def compute_statistics(self) -> LayerStatistics:
        """Return the normalized sums. A layer that got no gradient has a white sensitivity."""
        sums = self._sums
        if self._gradient_sample_count:
            sensitivity = sums.sensitivity / self._gradient_sample_count
        else:
            sensitivity = make_white_statistics(self._layer).sensitivity
        return LayerStatistics(
            sums.input_mean / self._batch_count,
            [covariance / self._batch_count for covariance in sums.strip_covariances],
            [taps / (taps.diagonal().mean() + EPSILON) for taps in sums.tap_correlations],
            sums.row_autocorrelation / (sums.row_autocorrelation[0] + EPSILON),
            sensitivity,
        )

    def _sample_patches(self, x: Tensor, random: np.random.Generator) -> Tensor:
        """Return the zero-padded windows at random outputs, as [position, row, column, channel]."""
        node, kernel_shape = self._layer.node, self._layer.filters.shape[3:]
        vertical, horizontal = compute_window_axes(node.op, node.attrs, x.shape[2:], kernel_shape)
        position_count = len(x) * vertical.output_size * horizontal.output_size
        patch_count = min(_PATCHES_PER_SAMPLE * len(x), position_count)
        positions = random.choice(position_count, patch_count, replace=False)
        samples, output_rows, output_columns = np.unravel_index(
            positions, (len(x), vertical.output_size, horizontal.output_size)
        )
        rows = vertical.get_tap_indices(output_rows)[:, :, None]
        columns = horizontal.get_tap_indices(output_columns)[:, None, :]
        is_inside = torch.from_numpy((rows >= 0) & (columns >= 0))[..., None]
        return x.permute(0, 2, 3, 1)[samples[:, None, None], rows, columns] * is_inside
