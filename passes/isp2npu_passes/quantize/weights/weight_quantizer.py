"""The weights of one layer: reconstruction, range estimation, GPTQ and bias correction."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from isp2npu.config.profile import Target
from isp2npu.support import threads
from isp2npu.support.typing import Array
from isp2npu_passes.quantize.float_graph import FloatLayer
from isp2npu_passes.quantize.tensor_statistics import TensorStatistics
from isp2npu_passes.quantize.weights.bias_correction import correct_bias, round_bias
from isp2npu_passes.quantize.weights.filter_layout import FilterLayout
from isp2npu_passes.quantize.weights.gptq import round_with_best_scales
from isp2npu_passes.quantize.weights.overflow_fix import clip_pairs, find_pairs, find_partners
from isp2npu_passes.quantize.weights.patches import Patches
from isp2npu_passes.quantize.weights.reconstruction import reconstruct_weights
from isp2npu_passes.quantize.weights.weight_block import WeightBlock
from isp2npu_passes.quantize.weights.weight_scales import (
    ScaleConstraints,
    compute_accumulator_scales,
)
from isp2npu_targets.ir.layers import QuantizedWeights, QuantParamsMap


@dataclass(frozen=True)
class _Problem:
    """One layer in the solvers' layout."""

    layout: FilterLayout
    weights: list[Tensor]
    """For each block, the float weights times the input scale, which apply to quantized inputs."""
    bias: Tensor
    constraints: ScaleConstraints


class _Solution(NamedTuple):
    quantized: Tensor
    accumulator_scales: Tensor
    float_bias: Tensor


@dataclass(frozen=True)
class WeightQuantizer:
    """Quantizes the weights and the bias of one layer at a time. It is thread-safe."""

    target: Target
    block_size: int
    """The number of weights of a filter that share one block of the Hessian."""
    scale_search_budget: int
    """GPTQ tries about this number divided by the filter length of candidate scales."""
    device: str

    def quantize_weights(
        self,
        layer: FloatLayer,
        bits: int,
        quant_params: QuantParamsMap,
        patches: Patches | None,
        statistics: TensorStatistics,
    ) -> QuantizedWeights:
        """Return the quantized weights, their scales and the int32 bias of `layer`.

        Args:
            layer: A weighted layer.
            bits: The bit width of its weights.
            quant_params: The quantization parameters of the activations, by tensor name.
            patches: Its quantized input at the sampled rows. With None, the weights are rounded
                to nearest, and there is no reconstruction or bias correction.
            statistics: The calibration statistics of its output.
        """
        problem = self._build_problem(layer, bits, quant_params, statistics)
        if patches is None:
            solution = _round_to_nearest(problem)
        else:
            solution = self._reconstruct_and_round(problem, patches, statistics)
        input_scale = problem.constraints.input_params.scale
        scales = (_flatten_to_float64(solution.accumulator_scales) / input_scale).astype(np.float32)
        bias = _flatten_to_float64(solution.float_bias) / (scales * np.float32(input_scale))
        return QuantizedWeights(
            problem.layout.merge_filters(solution.quantized).reshape(layer.filters.shape),
            scales if self.target.weights.per_channel else scales[:1],
            bits,
            round_bias(bias, self.target),
        )

    def _reconstruct_and_round(
        self, problem: _Problem, patches: Patches, statistics: TensorStatistics
    ) -> _Solution:
        layout, constraints = problem.layout, problem.constraints
        input_means = layout.split_inputs(patches.mean[None])
        output_mean = layout.group_outputs(statistics.mean)

        blocks = reconstruct_weights(
            _build_blocks(problem, patches, input_means),
            layout.group_outputs(statistics.sampled_values).sub_(output_mean),
            constraints.output_importance,
        )
        candidate_scales = compute_accumulator_scales(
            torch.cat([block.weights for block in blocks], 1),
            problem.bias,
            constraints,
            self.scale_search_budget,
        )
        scales, quantized = round_with_best_scales(
            blocks, candidate_scales, constraints.qmax, constraints.pairs
        )
        bias = correct_bias(output_mean, torch.cat(input_means, 2), quantized, scales)
        return _Solution(quantized, scales, bias)

    def _build_problem(
        self,
        layer: FloatLayer,
        bits: int,
        quant_params: QuantParamsMap,
        statistics: TensorStatistics,
    ) -> _Problem:
        input_params = quant_params[layer.inputs[0]]
        layout = FilterLayout.from_layer(layer, self.block_size, self.device)
        variances = np.square(layer.input_std / layer.input_std.max())
        variance_blocks = layout.split_inputs(np.tile(variances, (1, layout.tap_count, 1)))
        sensitivity = statistics.rounding_sensitivity
        constraints = ScaleConstraints(
            target=self.target,
            op=layer.op,
            qmax=(1 << bits - 1) - 1,
            input_params=input_params,
            output_params=quant_params[layer.output],
            input_importance=torch.cat([block.mT for block in variance_blocks], 1),
            output_importance=layout.group_outputs(sensitivity / sensitivity.mean()),
            pairs=find_pairs(layer, bits, input_params, layout.channel_blocks),
        )
        weights = [block * input_params.scale for block in layout.split_filters(layer.filters)]
        return _Problem(layout, weights, layout.group_outputs(layer.bias), constraints)


def _round_to_nearest(problem: _Problem) -> _Solution:
    weights, constraints = torch.cat(problem.weights, 1), problem.constraints
    (scales,) = compute_accumulator_scales(weights, problem.bias, constraints, search_budget=0)
    quantized = (weights / scales).round().clamp(-constraints.qmax, constraints.qmax)
    return _Solution(clip_pairs(quantized, constraints.pairs), scales, problem.bias)


def _build_blocks(
    problem: _Problem, patches: Patches, input_means: list[Tensor]
) -> list[WeightBlock]:
    layout, constraints = problem.layout, problem.constraints

    def build_block(index: int) -> WeightBlock:
        channels = layout.channel_blocks[index]
        inputs = layout.extract_block(patches.sampled, channels)
        inputs.sub_(input_means[index] + constraints.input_params.zero_point)
        start, stop = channels.start * layout.tap_count, channels.stop * layout.tap_count
        partners = find_partners(constraints.pairs, start, stop)
        return WeightBlock.from_inputs(inputs, problem.weights[index], partners)

    return list(threads.map_parallel(build_block, range(len(layout.channel_blocks))))


def _flatten_to_float64(values: Tensor) -> Array:
    """Convert in numpy, because some torch devices, such as MPS, have no float64."""
    return values.cpu().numpy().astype(np.float64).ravel()
