"""The loss whose curvature defines the sensitivity of each channel.

Noise e that is added to a tensor changes the outputs by about J e, where J is the Jacobian. With a
quadratic loss of weight matrix W, independent noise of variance v on each element costs
v * trace(J^T W J). The sensitivity of a channel is therefore its part of the diagonal of the
Gauss-Newton matrix J^T W J.

Hutchinson's estimator gives that diagonal without forming J. For a vector r of random signs, the
gradient of the scalar r^T W^(1/2) y, where y is the outputs, is J^T W^(1/2) r. The expected square
of that gradient is the diagonal, so each sample needs one backward pass. HAWQ-V2 (Dong et al.,
2020) applies the estimator to the Hessian of the training loss with respect to weights. Here it is
applied to activations, and the loss compares with the float model, so it needs no labels and no
second derivatives.

W has two parts:

- The mean squared error of each accelerator output, divided by that output's variance.
- For sparse scores, such as a detector's, the squared error of the logits weighted by their Fisher
  information, which is the curvature of the KL divergence between probabilities. Without it, the
  few positions that hold an object would count no more than the background.

Each term is normalized over all calibration samples, so that an empty image does not outweigh the
others. An event is a position at which a sparse score leaves its background state.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from isp2npu.executor import to_array
from isp2npu.support.typing import Array
from isp2npu_passes.quantize.calibration.logits import Logits

_SPARSE_LOGIT = 2.0
"""A Sigmoid channel is sparse if the magnitude of its mean logit exceeds this.

Lower protects more scores, but also widens the range of dense outputs such as masks.
"""
_SPARSE_BACKGROUND = 0.88
"""A Softmax is sparse if one class has a higher mean probability. It is sigmoid(_SPARSE_LOGIT)."""
_SCORE_WEIGHT = 1.0
"""The loss for a squared logit error of 1. Higher favours scores over boxes and other outputs."""
_MIN_INFORMATION = 1e-12
"""Keeps the normalization finite when every probability is saturated."""


class ScoreSummary(NamedTuple):
    """Statistics of one tensor of logits in one batch, each as [sample, channel or class].

    Attributes:
        means: The mean over the positions of a Sigmoid's logits, or a Softmax's probabilities.
        minima: The minimum of the same values.
        maxima: Their maximum.
        information: The Fisher information p (1 - p), summed over the positions.
    """

    means: Array
    minima: Array
    maxima: Array
    information: Array


class SparseScores(NamedTuple):
    """The channels of one tensor of logits that are nearly always in the background state.

    Attributes:
        directions: For each channel, 1 if an event raises it, -1 if an event lowers it, and 0 if
            it is dense.
        information: For each sample, the Fisher information summed over the sparse channels.
        peak_probability: The highest probability of an event in any sample.
    """

    directions: Array
    information: Array
    peak_probability: float


@dataclass
class Objective:
    """Random projections of the outputs, whose squared gradients estimate the sensitivities.

    Attributes:
        logits: The logits of the model's final probabilities.
        channel_axes: The channel axis of each tensor.
        variances: The variance of each accelerator output over all samples.
        scores: The tensors of logits that have sparse channels.
    """

    logits: Logits
    channel_axes: dict[str, int]
    variances: dict[str, float]
    scores: dict[str, SparseScores]

    def group_scores(self) -> list[list[str]]:
        """Return the names in `scores`, grouped into the feature pyramid levels of one score.

        Tensors with the same number of Sigmoid channels form a group. Each Softmax is alone.
        """
        groups = defaultdict(list)
        for name in self.scores:
            mask = self.logits.sigmoid_channels.get(name)
            groups[name if mask is None else int(mask.sum())].append(name)
        return list(groups.values())

    def compute_sample_weights(self, sample_count: int) -> Array:
        """Return each sample's information relative to the mean, or ones without sparse scores."""
        totals = [self._sum_information(group) for group in self.group_scores()]
        if not totals:
            return np.ones(sample_count)
        return np.mean([total / total.mean() for total in totals], 0)

    def project_outputs(
        self,
        values: dict[str, Tensor],
        batch_size: int,
        selected: Array,
        generator: np.random.Generator,
    ) -> Tensor:
        """Return the scalar r^T W^(1/2) y for one batch, with new random signs r.

        Args:
            values: The batch's accelerator outputs and logits y, by name.
            batch_size: The number of samples in the batch.
            selected: The indices of the gradient samples of all batches.
            generator: The source of the signs.
        """

        def draw_signs(template: Tensor) -> Tensor:
            bits = generator.integers(2, size=template.shape, dtype=np.int8)
            return torch.from_numpy(bits).to(template) * 2 - 1

        terms = [
            (value * draw_signs(value)).sum()
            / (self.variances[name] * value.numel() / batch_size) ** 0.5
            for name, value in values.items()
            if name in self.variances
        ]
        for group in self.group_scores():
            scale = (_SCORE_WEIGHT / self._sum_information(group)[selected].mean()) ** 0.5
            for name in filter(values.__contains__, group):
                value = values[name]
                weights = self._apply_fisher_root(name, value.detach(), draw_signs(value))
                terms.append((value * weights).sum() * scale)
        return torch.stack(terms).sum()

    def _sum_information(self, group: list[str]) -> Array:
        """Return the Fisher information of each sample, summed over the tensors of `group`."""
        return np.sum([self.scores[name].information for name in group], 0) + _MIN_INFORMATION

    def _apply_fisher_root(self, name: str, logits: Tensor, signs: Tensor) -> Tensor:
        """Multiply `signs` by a square root A of the Fisher information matrix A A^T of `logits`.

        For a Softmax, A A^T = diag(p) - p p^T and A = diag(sqrt(p)) - p sqrt(p)^T. For a Sigmoid,
        A = diag(sqrt(p (1 - p))), restricted to the sparse channels.
        """
        if (axis := self.logits.softmax_axes.get(name)) is not None:
            probabilities = logits.softmax(axis)
            weighted = signs * probabilities.sqrt()
            return weighted - probabilities * weighted.sum(axis, keepdim=True)
        weighted = torch.atleast_1d(signs * _compute_sigmoid_information(logits).sqrt())
        weighted = weighted.movedim(self.channel_axes[name], -1)
        mask = torch.from_numpy(self.scores[name].directions != 0).to(weighted)
        return (weighted * (1 if mask.all() else mask)).movedim(-1, self.channel_axes[name])


def summarize_scores(values: Tensor, axis: int, batch_size: int, is_softmax: bool) -> ScoreSummary:
    """Summarize the logits of `batch_size` samples, whose channels or classes are on `axis`."""
    values = values.softmax(axis) if is_softmax else values
    values = values.movedim(axis, -1).reshape(batch_size, -1, values.shape[axis])
    information = values * (1 - values) if is_softmax else _compute_sigmoid_information(values)
    reductions = values.mean(1), values.amin(1), values.amax(1), information.sum(1)
    return ScoreSummary(*map(to_array, reductions))


def find_sparse_scores(
    logits: Logits, summaries: dict[str, list[ScoreSummary]]
) -> dict[str, SparseScores]:
    """Return the tensors and channels in which events are rare, from each batch's summary."""
    scores = {}
    for name, batches in summaries.items():
        means, minima, maxima, information = map(np.concatenate, zip(*batches, strict=True))
        mean = means.mean(0)
        if name in logits.softmax_axes:
            has_background = mean.max() > _SPARSE_BACKGROUND
            directions = np.where(mean > _SPARSE_BACKGROUND, -1, 1) * has_background
            peak_probability = 1 - minima[:, mean.argmax()].min()
        else:
            is_sparse = logits.sigmoid_channels[name] & (np.abs(mean) > _SPARSE_LOGIT)
            directions = -np.sign(mean) * is_sparse
            extremes = np.where(directions > 0, maxima, -minima)[:, is_sparse]
            # The sigmoid, in a form that does not overflow.
            peak_probability = (1 + np.tanh(extremes.max(initial=-np.inf) / 2)) / 2
        if directions.any():
            sample_information = information[:, directions != 0].sum(1, np.float64)
            scores[name] = SparseScores(directions, sample_information, float(peak_probability))
    return scores


def _compute_sigmoid_information(logits: Tensor) -> Tensor:
    """Return p (1 - p), computed from the smaller of p and 1 - p to avoid cancellation."""
    probabilities = (-logits.abs()).sigmoid()
    return probabilities * (1 - probabilities)
