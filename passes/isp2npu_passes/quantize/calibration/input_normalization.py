"""A check that the calibration samples are normalized as the model's training data was.

A folded BatchNorm retains statistics of that data: its biases cancel the channels' mean responses,
and its outputs have a standard deviation of about 1. Data-free methods such as ZeroQ (Cai et al.,
2020) synthesize inputs from BatchNorm statistics. Here the folded weights only distinguish 0..255
from the normalizations of about unit range. A model without folded BatchNorm gives no evidence, so
its user has to specify the normalization.
"""

from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs
import torch
from torch import Tensor

from isp2npu.data.reader import make_missing_normalization_error
from isp2npu.executor import Executor
from isp2npu.graph import edit
from isp2npu.pipeline.base import Context
from isp2npu.support.typing import Array, Feed
from isp2npu_passes.quantize.float_graph import FloatGraph

_MAX_LAYERS = 10
_MAX_SAMPLES = 6
"""The first convolutions and samples that are measured. More of either is slower, and steadier."""
_MIN_CHANNELS = 8
"""Narrower layers are skipped. Lower covers more models, with noisier variances over channels."""
_MIN_LAYERS = 4
"""With fewer layers there is no evidence. Lower accepts more models, some of them by chance."""
_BYTE_RANGE_GAIN = 100.0
"""Roughly how much larger 0..255 is than 0..1, -1..1 and ImageNet's normalization."""
_MAX_RESPONSE = 12.0
"""A first layer's response above this means too large an input. Lower gives more false alarms."""
_MIN_RESPONSE = 0.1
"""A response under this means too small an input. Higher gives more false alarms."""
_MIN_MEAN_CANCELLATION = 0.3
"""Above this, the biases match the input. Higher makes more users specify the normalization."""


@dataclass(frozen=True)
class _LayerResponse:
    """The response of the first convolutions to the samples.

    Attributes:
        std: The standard deviation of the first layer's outputs.
        std_to_bias: `std` divided by the root mean square of that layer's biases.
        mean_cancellation: The median, over the later layers, of the fraction of the channels' mean
            responses that the biases cancel. It is near 0 if the two are unrelated.
    """

    std: float
    std_to_bias: float
    mean_cancellation: float

    @property
    def matches_training(self) -> bool:
        return self.mean_cancellation > _MIN_MEAN_CANCELLATION and self.std_to_bias > _MIN_RESPONSE

    @property
    def is_too_large(self) -> bool:
        return min(self.std, self.std_to_bias) > _MAX_RESPONSE

    @property
    def is_too_small(self) -> bool:
        return self.std_to_bias < _MIN_RESPONSE


def check_input_normalization(graph: gs.Graph, float_graph: FloatGraph, context: Context) -> None:
    """Compare the normalization of `context.samples` with the one that the weights imply.

    A default normalization that the weights support, and a specified one that they contradict,
    each add to `context.warnings`.

    Raises:
        InputError: The user specified no normalization, and the weights do not support the default.
    """

    def measure_response(gain: float) -> _LayerResponse:
        return _measure_layer_response(graph, float_graph, context.samples[:_MAX_SAMPLES], gain)

    response = measure_response(1)
    if context.scaling_is_assumed:
        if not (response.matches_training and measure_response(_BYTE_RANGE_GAIN).is_too_large):
            hint = " It seems to take 0..255." if response.is_too_small else ""
            raise make_missing_normalization_error(
                f"The input normalization cannot be inferred from the model's weights.{hint}"
            )
        context.warnings.append(
            "The input normalization was not stated. The weights rule out 0..255, so the model is "
            "calibrated to accept 0..1, -1..1 and ImageNet's normalization. Specify --mean and "
            "--std for better accuracy."
        )
    elif response.is_too_large and measure_response(1 / _BYTE_RANGE_GAIN).matches_training:
        context.warnings.append(_format_mismatch_warning("larger"))
    elif response.is_too_small and measure_response(_BYTE_RANGE_GAIN).matches_training:
        context.warnings.append(_format_mismatch_warning("smaller"))


def _format_mismatch_warning(direction: str) -> str:
    return (
        f"The calibration samples seem scaled far {direction} than the model's training data. "
        "Check --mean and --std, or the values in the .npy file."
    )


def _measure_layer_response(
    graph: gs.Graph, float_graph: FloatGraph, samples: list[Feed], gain: float
) -> _LayerResponse:
    """Return the response of the first convolutions to `samples` multiplied by `gain`."""
    convolutions = [layer for layer in float_graph.layers if layer.op == "Conv"][:_MAX_LAYERS]
    biases = {
        layer.pre_activation: layer.bias
        for layer in convolutions
        if len(layer.bias) >= _MIN_CHANNELS
    }
    if not biases:
        return _LayerResponse(std=1, std_to_bias=1, mean_cancellation=0)
    moments = _measure_channel_moments(graph, set(biases), samples, gain)
    stds, cancellations = [], []
    for name, bias in biases.items():
        mean, mean_square = moments[name]
        stds.append(np.sqrt(max((mean_square - mean**2).mean(), 0)))
        # If the biases were unrelated to the responses, their variances over channels would add.
        unrelated_variance = (mean - bias).var() + bias.var()
        cancellations.append(1 - (mean.var() + 1e-30) / (unrelated_variance + 1e-30))
    bias_rms = np.sqrt(np.square(next(iter(biases.values()))).mean())
    return _LayerResponse(
        std=stds[0],
        std_to_bias=stds[0] / (bias_rms + 1e-30),
        mean_cancellation=float(np.median(cancellations[1:])) if len(biases) >= _MIN_LAYERS else 0,
    )


def _measure_channel_moments(
    graph: gs.Graph, names: set[str], samples: list[Feed], gain: float
) -> dict[str, Array]:
    """Return the mean and mean square, as [2, channel], of each NCHW tensor in `names`."""
    moments: dict[str, list[Tensor]] = {name: [] for name in names}

    def record_moments(name: str, value: Tensor) -> Tensor:
        if name in moments:
            axes = (0, 2, 3)
            moments[name].append(torch.stack([value.mean(axes), value.square().mean(axes)]))
        return value

    tensors = [tensor for node in graph.nodes for tensor in node.outputs if tensor.name in names]
    executor = Executor(graph, (), nodes=edit.find_ancestors(graph.nodes, tensors))
    with torch.no_grad():
        for feed in samples:
            scaled = {name: x * gain if x.dtype.kind == "f" else x for name, x in feed.items()}
            executor(scaled, record_moments)
    return {name: torch.stack(parts).double().mean(0).numpy() for name, parts in moments.items()}
