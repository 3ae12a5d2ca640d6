"""The float model's output ranges, and the relation of its outputs to its depth input."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from isp2npu.executor import to_array
from isp2npu.support.typing import Array
from isp2npu_models.training.trainable_graph import TrainableGraph

_SAMPLES_PER_BATCH = 20_000
_ERROR_FLOOR = 0.05
"""The smallest denominator of a relative error, as a fraction of the mean output magnitude."""
_MAX_UNIT_RATIO = 1.3
"""An output is in given units if its median ratio to the input is within this factor of 1."""
_MIN_CORRELATION = 0.8
"""An output counts as depth if it has at least this correlation with the input."""


@dataclass
class LayerSamples:
    """Values of one last layer and of related tensors, at the same positions."""

    values: Array
    slopes: Array
    """The derivative of the output by the layer's result."""
    weights: Array
    """The output's relative error for an error of 1 in the layer's result."""
    outputs: Array | None
    depths: Array | None
    """The input's raw values. Like `outputs`, None if its size differs from the layer's."""


def compute_error_floor(output: Tensor) -> Tensor:
    """Return the term that keeps the relative error of `output` finite near 0."""
    return _ERROR_FLOOR * output.detach().abs().mean() + 1e-20


def sample_layer(
    network: TrainableGraph, feeds: Sequence[dict[str, Tensor]], depths: Sequence[Tensor | None],
    result: str, outputs: list[str],
) -> LayerSamples:  # fmt: skip
    """Sample the tensor `result` and its effect on `outputs`. `depths` holds raw values."""
    columns: list[list[Tensor | None]] = []
    leaves: list[Tensor] = []

    def detach_result(name: str, value: Tensor) -> Tensor:
        if name == result:
            value = value.detach().requires_grad_()
            leaves.append(value)
        return value

    for feed, depth in zip(feeds, depths, strict=True):
        leaves.clear()
        results = network(feed, hook=detach_result)
        z, dependent_outputs = (
            torch.cat(leaves),
            [results[name] for name in outputs if results[name].requires_grad],
        )
        slopes = weights = torch.ones_like(z)
        if dependent_outputs:
            output_sums = torch.stack([y.sum() for y in dependent_outputs])
            relative_sums = torch.stack(
                [(y / (y.detach().abs() + compute_error_floor(y))).sum() for y in dependent_outputs]
            )
            slopes, weights = (
                torch.cat(torch.autograd.grad(total.sum(), leaves, retain_graph=True))
                for total in (output_sums, relative_sums)
            )
        output = dependent_outputs[0] if dependent_outputs else None
        aligned = [t if t is not None and t.numel() == z.numel() else None for t in (output, depth)]
        stride = z.numel() // _SAMPLES_PER_BATCH | 1
        columns.append(
            [
                t if t is None else t.reshape(-1)[::stride]
                for t in (z, slopes, weights.abs(), *aligned)
            ]
        )
    joined = [
        None if any(t is None for t in part) else to_array(torch.cat(part))
        for part in zip(*columns, strict=True)
    ]
    return LayerSamples(*joined)  # type: ignore[arg-type]


def infer_output_units(
    samples: LayerSamples, mean: float, std: float
) -> tuple[float, float] | None:
    """Return the gain and offset from the output to raw values, or None if it is not depth."""
    if samples.outputs is None or samples.depths is None or (samples.depths > 0).sum() < 16:
        return None
    outputs, depths = samples.outputs[samples.depths > 0], samples.depths[samples.depths > 0]
    if (
        not (outputs.std() and depths.std())
        or np.corrcoef(outputs, depths)[0, 1] < _MIN_CORRELATION
    ):
        return None
    for gain, offset in ((std, mean), (1.0, 0.0), (1000.0, 0.0)):
        if 1 / _MAX_UNIT_RATIO < np.median((outputs * gain + offset) / depths) < _MAX_UNIT_RATIO:
            return gain, offset
    return None


def infer_layer_units(
    samples: LayerSamples, units: tuple[float, float]
) -> tuple[float, float] | None:
    """Return the same for the layer's result, or None if the output is not linear in it."""
    assert samples.outputs is not None
    active = samples.slopes != 0
    if not active.any() or np.ptp(samples.slopes[active]) > 1e-3 * np.abs(samples.slopes).max():
        return None
    gain = float(samples.slopes[active][0]) * units[0]
    residual = (samples.outputs * units[0] + units[1] - samples.values * gain)[active]
    if np.ptp(residual) >= 1:
        return gain, 0.0  # The layer gives a residual that is added to the input.
    # The knee amplifies an error in the gain, so the gain is fitted to the samples.
    assert samples.depths is not None
    near = (samples.depths > 0) & (
        np.abs(samples.values * gain + residual[0] - samples.depths) < 0.3 * samples.depths
    )
    slope, start = np.polyfit(samples.depths[near], samples.values[near], 1)
    return float(1 / slope), float(-start / slope)
