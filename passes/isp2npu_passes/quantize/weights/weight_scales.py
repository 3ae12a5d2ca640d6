"""Weight range estimation: the candidate scales of a layer's weights.

The scales here are accumulator scales, the weight scale times the input scale, because the solvers
work on weights that map quantized inputs to float outputs. The range is the min-max range, or the
one with the lowest weighted mean squared error (MSE) where clipping can help.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from isp2npu.config.profile import Target
from isp2npu.metadata import Code
from isp2npu.support.typing import Array
from isp2npu_passes.quantize.calibration.noise_model import UNIFORM_VARIANCE_DIVISOR
from isp2npu_passes.quantize.weights.bias_correction import get_max_bias
from isp2npu_passes.quantize.weights.overflow_fix import MAX_PAIR_SUM, split_pairs
from isp2npu_targets.operators.lowering import get_max_magnitude
from isp2npu_targets.operators.rescale import round_up_to_fixed_point

LOW_BIT_QMAX = 64
"""Weights with a smaller qmax, that is with fewer than 8 bits, get a search for the clipping range
and coordinate descent. Both trade time for accuracy, which matters most with few bits."""

_ACCUMULATOR_FRACTION = 0.45
"""The fraction of the accumulator's range for the bias, and again for the worst-case sum. What is
left covers changes by rounding; a smaller fraction coarsens the weights of narrow accumulators."""
_BIAS_FRACTION = 0.8
"""The fraction of the bias range for the float bias. What is left is for bias correction; a smaller
fraction coarsens the weights of channels with a large bias."""
_MIN_RELATIVE_SCALE = 1e-9
_MIN_SCALE = 1e-20
"""Floors, relative to the layer's largest weight and absolute, that keep all-zero filters from
dividing by zero. Larger floors would round very small filters to zero."""

_CLIPPING_PENALTY = 2
"""The weight of a clipping error relative to a rounding error, as GPTQ compensates less of it. A
larger one clips fewer weights, and rounds the others more coarsely."""
_SHARED_SCALE_CLIP_RATIOS = np.geomspace(1, 1 / 16, 17)
"""Fractions of the min-max range to try for a scale that several outputs share, where one outlier
channel can dominate. Each ratio in these four lists costs one pass over the weights."""
_LOW_BIT_CLIP_RATIOS = np.linspace(1, 0.45, 12)
"""The same for per-channel scales of low-bit weights."""
_SHARED_POWER_OF_TWO_CLIP_RATIOS = 0.5 ** np.arange(5)
_POWER_OF_TWO_CLIP_RATIOS = 0.5 ** np.arange(2)
"""The same for power-of-two scales, shared and per-channel."""

_MAX_CANDIDATE_COUNT = 64
"""The largest number of scales that GPTQ tries per channel. Its time grows in proportion."""
_LOW_BIT_SEARCH_RADIUS = 0.5
_LOW_BIT_SEARCH_DECAY = 0.25
"""Low-bit candidates lie within a log ratio of radius / filter_length ** decay of the MSE scale.
Distant scales fit the weights of a short filter by chance, but rarely those of a long one."""
_COARSER_SCALE_RATIOS = np.geomspace(1, 1.05, 8, dtype=np.float32)
"""The 8-bit candidates, relative to the smallest scale that clips nothing. A coarser scale adds
rounding noise on average, but may fit the weights of a short filter better."""


@dataclass(frozen=True)
class ScaleConstraints:
    """What the scales of one layer depend on, apart from its weights and bias."""

    target: Target
    op: str
    qmax: int
    """The largest magnitude of a quantized weight."""
    input_params: Code
    output_params: Code
    input_importance: Tensor
    """The weight of a squared error by its input, as [group, weight, 1]."""
    output_importance: Tensor
    """The weight of a squared error by its output, as [group, 1, output]."""
    pairs: Array
    """The result of `find_pairs`."""

    @property
    def shared_axes(self) -> tuple[int, ...]:
        """The axes of [group, weight, output], besides "weight", that share one scale."""
        if not self.target.weights.per_channel:
            return (0, 2)
        # ONNX has one list of scales for all groups of a transposed convolution.
        return (0,) if self.op == "ConvTranspose" else ()


def compute_accumulator_scales(
    weights: Tensor, bias: Tensor, constraints: ScaleConstraints, search_budget: int
) -> Tensor:
    """Compute scales that resolve the weights well, and with which no bias or sum can overflow.

    Args:
        weights: The float weights, multiplied by the input scale.
        bias: The float bias, as [group, 1, output].
        constraints: The layer's bit width, quantization parameters and error weights.
        search_budget: The number of candidates times the filter length. 0 gives one candidate.

    Returns:
        The candidate scales, as [candidate, group, 1, output].
    """
    magnitudes, target = weights.abs(), constraints.target
    pair_sums = torch.add(*split_pairs(weights, constraints.pairs)).abs_()
    max_weights = magnitudes.amax(1, keepdim=True)
    min_scales = _compute_min_scales(magnitudes, bias, constraints)
    min_scales = min_scales.clamp(
        min=max(_MIN_RELATIVE_SCALE * max_weights.max().item(), _MIN_SCALE)
    )
    if len(constraints.pairs):
        pair_ranges = pair_sums.amax(1, keepdim=True) * constraints.qmax / MAX_PAIR_SUM
        max_weights = torch.maximum(max_weights, pair_ranges)
    if axes := constraints.shared_axes:
        max_weights = max_weights.amax(axes, keepdim=True)
        min_scales = min_scales.amax(axes, keepdim=True)

    clipped_scales = _list_clipped_scales(max_weights, min_scales, constraints)
    scales = _select_mse_scales(clipped_scales, magnitudes, pair_sums, constraints)[None]
    if not target.weights.power_of_two:
        if not constraints.shared_axes:
            ratios = _list_search_ratios(weights.shape[1], constraints.qmax, search_budget)
            scales = torch.maximum(scales * ratios.to(scales)[:, None, None, None], min_scales)
        scales = _round_to_fixed_point(scales, constraints)
    return scales.expand(-1, *bias.shape)


def _compute_min_scales(magnitudes: Tensor, bias: Tensor, constraints: ScaleConstraints) -> Tensor:
    """Return the smallest scales with which the bias and the worst-case sum fit their types."""
    target = constraints.target
    max_sum = _ACCUMULATOR_FRACTION * 2.0 ** (target.arithmetic.accumulator_bits - 1)
    return torch.maximum(
        bias.abs() / min(_BIAS_FRACTION * get_max_bias(target), max_sum),
        magnitudes.sum(1, keepdim=True) * get_max_magnitude(constraints.input_params) / max_sum,
    )


def _list_clipped_scales(
    max_weights: Tensor, min_scales: Tensor, constraints: ScaleConstraints
) -> Tensor:
    """Return the min-max scales and those of narrower ranges, stacked on a new first axis."""
    power_of_two = constraints.target.weights.power_of_two
    ratios: Array
    if constraints.shared_axes:
        ratios = _SHARED_POWER_OF_TWO_CLIP_RATIOS if power_of_two else _SHARED_SCALE_CLIP_RATIOS
    elif power_of_two:
        ratios = _POWER_OF_TWO_CLIP_RATIOS
    else:
        ratios = _LOW_BIT_CLIP_RATIOS if constraints.qmax < LOW_BIT_QMAX else np.ones(1)
    scales = torch.stack(
        [torch.maximum(max_weights / constraints.qmax * ratio, min_scales) for ratio in ratios]
    )
    if not power_of_two:
        return scales
    input_scale = constraints.input_params.scale
    return input_scale * torch.exp2(torch.log2(scales / input_scale).ceil())


def _select_mse_scales(
    candidates: Tensor, magnitudes: Tensor, pair_sums: Tensor, constraints: ScaleConstraints
) -> Tensor:
    """Return the `candidates` with the lowest expected rounding and clipping error."""
    if len(candidates) == 1:
        return candidates[0]
    input_importance = constraints.input_importance
    # The cost of a pair's squared excess, when it is divided optimally between the two weights.
    pair_importance = 1 / torch.add(*split_pairs(1 / input_importance, constraints.pairs))
    errors = torch.empty_like(candidates)
    for error, scale in zip(errors, candidates, strict=True):
        clipping = (magnitudes / scale - constraints.qmax).clamp_(min=0).square_()
        weight_errors = (clipping * _CLIPPING_PENALTY + 1 / UNIFORM_VARIANCE_DIVISOR) * scale**2
        pair_errors = (pair_sums - MAX_PAIR_SUM * scale).clamp_(min=0).square_() * _CLIPPING_PENALTY
        channel_errors = (weight_errors * input_importance).sum(1, True)
        channel_errors += (pair_errors * pair_importance).sum(1, True)
        weighted = channel_errors * constraints.output_importance
        error.copy_(weighted.sum((1, *constraints.shared_axes), keepdim=True))
    return candidates.gather(0, errors.argmin(0, keepdim=True))[0]


def _list_search_ratios(filter_length: int, qmax: int, search_budget: int) -> Tensor:
    """Return the multiples of the MSE scale that GPTQ tries.

    A shorter filter gets more of them, as its error depends more on how its weights fit the grid.
    """
    count = int(np.clip(search_budget // filter_length, 1, _MAX_CANDIDATE_COUNT))
    if qmax >= LOW_BIT_QMAX:
        return torch.from_numpy(_COARSER_SCALE_RATIOS[:count])
    radius = _LOW_BIT_SEARCH_RADIUS / filter_length**_LOW_BIT_SEARCH_DECAY
    return torch.linspace(-radius, radius, count + 2)[1:-1].exp()


def _round_to_fixed_point(scales: Tensor, constraints: ScaleConstraints) -> Tensor:
    """Round `scales` up so that the target's multiplier and shift express the rescale exactly."""
    output_scale = constraints.output_params.scale
    # In numpy, because some torch devices, such as MPS, have no float64.
    multipliers = scales.cpu().numpy().astype(np.float64) / output_scale
    rounded = round_up_to_fixed_point(multipliers, constraints.target.arithmetic) * output_scale
    return torch.from_numpy(rounded.astype(np.float32)).to(scales)
