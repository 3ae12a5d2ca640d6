"""Fine-tuning tone curves and weights against the float model, under simulated quantization.

Rounding is simulated as additive uniform noise, a common variant of quantization-aware training.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs
import torch
from torch import Tensor, nn

from isp2npu.graph import edit, op_traits
from isp2npu.pipeline.base import Context
from isp2npu_models.backends import TORCH_BACKEND
from isp2npu_models.training import losses
from isp2npu_models.training.distillation import run_distillation
from isp2npu_models.training.loop import PhaseResult
from isp2npu_models.training.trainable_graph import TrainableGraph, list_weighted_nodes
from isp2npu_passes.depth.input_encoder import InputEncoder
from isp2npu_passes.depth.last_layers import OutputEncoder
from isp2npu_passes.depth.statistics import compute_error_floor
from isp2npu_passes.tuning_data import TuningBatches

_WEIGHT_RATE = 4e-4
_CURVE_RATE = 1e-4
"""Peak learning rates. The graph starts equal to its teacher, so both are low."""
_HOLE_WEIGHT = 0.2
"""The weight of errors in filled holes, relative to those on measured samples."""


@dataclass
class Encodings:
    """The encoders around a widened graph, which takes the input's bytes as one more input."""

    input_encoder: InputEncoder | None
    input_bytes_name: str
    output_encoders: Sequence[OutputEncoder]
    centre: int
    """What is subtracted from every byte on the accelerator: 0 or 128."""
    depth_outputs: list[str]

    def prepare_feed(self, feed: dict[str, Tensor]) -> tuple[dict[str, Tensor], Tensor | None]:
        """Return the float model's feed and the cleaned frame, for a feed with a sensor frame."""
        if self.input_encoder is None:
            return feed, None
        input_encoder = self.input_encoder
        cleaned = input_encoder.clean_frame(
            TORCH_BACKEND, input_encoder.to_nchw(feed[input_encoder.name])
        )[0]
        exact = input_encoder.to_model(TORCH_BACKEND, cleaned).movedim(
            1, input_encoder.sensor.channel_axis
        )
        return feed | {input_encoder.name: exact}, cleaned


def fine_tune(
    graph: gs.Graph,
    teacher: TrainableGraph,
    encodings: Encodings,
    batches: TuningBatches,
    steps: int,
    context: Context,
) -> list[PhaseResult]:
    """Train the weights of `graph` and the curves of `encodings` in place, for `steps` steps."""
    student = TrainableGraph(graph, list_weighted_nodes(graph), context.recipe.device)
    curves = nn.ModuleList(encoder.tone_maps for encoder in encodings.output_encoders)
    curves.extend([encodings.input_encoder.encoding] if encodings.input_encoder else [])
    module = nn.ModuleList([student, curves.to(context.recipe.device)])
    quantized_names, qmax = (
        _list_quantized_tensors(graph, context),
        (1 << context.target.activations.bits) - 1,
    )
    output_encoders = {encoder.result.name: encoder for encoder in encodings.output_encoders}
    output_byte_names = {
        encoder.result.name: encoder.byte_tensor.name
        for encoder in encodings.output_encoders
        if encoder.byte_tensor
    }
    other_outputs = [
        name for name in losses.list_float_outputs(graph) if name not in encodings.depth_outputs
    ]

    def compute_loss(sample: dict[str, Tensor], random: np.random.Generator) -> Tensor:
        feed, cleaned = encodings.prepare_feed(sample)
        with torch.no_grad():
            expected = teacher(feed)
        if encodings.input_encoder is not None:
            feed = feed | {
                encodings.input_bytes_name: encodings.input_encoder.to_bytes(TORCH_BACKEND, cleaned)
                - encodings.centre
            }
        output_bytes: dict[str, Tensor] = {}

        def simulate_quantization(name: str, value: Tensor) -> Tensor:
            if name in output_byte_names.values():
                output_bytes[name] = value
            elif name in output_encoders:
                centred = output_bytes[output_byte_names[name]]
                return output_encoders[name].recombine(TORCH_BACKEND, centred, encodings.centre)
            elif name in quantized_names and value.ndim == 4:
                return _add_rounding_noise(value, qmax, random)
            return value

        actual = student(feed, hook=simulate_quantization)
        terms = [
            _compute_relative_error(actual[name], expected[name], cleaned, encodings)
            for name in encodings.depth_outputs
        ]
        return sum(
            terms, (losses.compute_normalized_error(actual, expected, other_outputs) + 1e-12).sqrt()
        )

    rates = [(list(student.parameters()), _WEIGHT_RATE), (list(curves.parameters()), _CURVE_RATE)]
    results = run_distillation(
        module,
        batches,
        compute_loss,
        name="tune",
        steps=steps,
        rates=rates,
        seed=context.recipe.seed,
    )
    student.write_back()
    curves.cpu()
    return results


def _list_quantized_tensors(graph: gs.Graph, context: Context) -> set[str]:
    """Return the tensors that the accelerator rounds. A Relu is fused with its producer."""
    return {
        node.outputs[0].name
        for node in graph.nodes
        if node.name not in context.host
        and edit.get_op_type(node)
        in op_traits.MAC_OPS | op_traits.ARITHMETIC_OPS | op_traits.UNARY_FUNCTION_OPS
        and edit.get_op_type(edit.get_only_consumer(graph, node.outputs[0]))
        not in op_traits.CLAMP_OPS
        and node.outputs[0].name not in context.codes
    }


def _add_rounding_noise(x: Tensor, qmax: int, random: np.random.Generator) -> Tensor:
    """Add uniform noise in proportion to each channel's range, so that scaling up gains nothing."""
    subsampled = x[:, :, ::2, ::2]
    scale = (
        subsampled.amax((0, 2, 3), True).relu() - subsampled.amin((0, 2, 3), True).clamp(max=0)
    ) / qmax
    noise = torch.from_numpy(random.random(x.movedim(1, -1).shape[1:], np.float32) - 0.5).movedim(
        -1, 0
    )
    return torch.addcmul(x, scale, noise.to(x) * (x != 0))


def _compute_relative_error(
    actual: Tensor, expected: Tensor, cleaned: Tensor | None, encodings: Encodings
) -> Tensor:
    """Return the mean relative error, with less weight where the sensor measured nothing."""
    errors = (actual - expected).abs() / (expected.abs() + compute_error_floor(expected.median()))
    if cleaned is None or encodings.input_encoder is None:
        return errors.mean()
    measured = cleaned[:, encodings.input_encoder.sensor.depth_channels[0]] > 0
    if measured.numel() != errors.numel():
        return errors.mean()
    # Filled holes have no measurement to be relative to, but must not drift.
    typical = expected.abs().median() + 1e-20
    in_holes = _HOLE_WEIGHT * (actual - expected).abs() / (expected.abs() + typical)
    return torch.where(measured.view(errors.shape), errors, in_holes).mean()
