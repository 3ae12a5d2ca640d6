"""Mixed precision: the bit widths that the recipe sets, and the search for the 16-bit tensors.

As in HAWQ-V2 (Dong et al., 2020), tensors are ranked by second-order sensitivity times quantization
noise. The number of 16-bit tensors is then measured on the emulator instead of being predicted.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import onnx_graphsurgeon as gs

from isp2npu.config.profile import Target
from isp2npu.data.splitting import split_dataset
from isp2npu.evaluation.metrics import ErrorAccumulator
from isp2npu.graph import shapes
from isp2npu.graph.convert import to_model
from isp2npu.graph.session import Session
from isp2npu.metadata import Code, Metadata
from isp2npu.pipeline.context import Context
from isp2npu.support.errors import InputError
from isp2npu.support.typing import Feed
from isp2npu_passes.overrides import find_overrides
from isp2npu_targets.emulator.integer_emulator import IntegerEmulator
from isp2npu_targets.ir.layers import find_fused_activation

type BitWidths = dict[str, int]
"""Bit widths by tensor name in the float graph."""
type PredictedNoise = dict[str, float]
"""The relative noise power that rounding each tensor of the float graph adds to the outputs."""
type Quantizer = Callable[[gs.Graph, Context, BitWidths], PredictedNoise]
"""Quantizes a graph in place with the given bit widths."""

_VALIDATION_DIVISOR = 8
_MAX_VALIDATION_COUNT = 16
"""One sample in 8, up to 16, measures each trial. More make the SNR more reliable, but each trial
slower, and leave fewer samples for calibration."""


def apply_quantization_overrides(graph: gs.Graph, context: Context) -> BitWidths:
    """Return the bit widths that the recipe sets, and add its scales to `context.codes`.

    Raises:
        InputError: The target lacks a bit width, or a zero point is out of range.
    """
    bit_widths: BitWidths = {}
    target = context.target
    for node, override in find_overrides(graph, context.recipe):
        name = (find_fused_activation(graph, node, context.host) or node).outputs[0].name
        bits = override.bits or target.activations.bits
        _check_bit_width(bits, target, f"Node '{node.name}'")
        if override.bits:
            bit_widths[name] = bits
        if override.scale is not None:
            params = Code(scale=override.scale, zero_point=override.zero_point, bits=bits)
            qmin, qmax = params.bounds
            if not qmin <= params.zero_point <= qmax:
                raise InputError(
                    f"Node '{node.name}': the zero point {params.zero_point} is outside the "
                    f"{bits}-bit range {qmin}..{qmax}."
                )
            context.codes[name] = params
    return bit_widths


def search_mixed_precision(
    graph: gs.Graph, context: Context, overrides: BitWidths, target_snr: float, quantize: Quantizer
) -> BitWidths:
    """Find how many of the noisiest tensors need 16 bits for every output to reach `target_snr`.

    Tensors are ranked by the noise that they are predicted to add at 8 bits. Bisection then finds
    the shortest sufficient prefix of that ranking, assuming that the SNR rises with its length.
    Each trial quantizes a copy of `graph`, and runs it in the emulator on validation samples.

    Args:
        graph: The partitioned float graph. It is not modified.
        context: Supplies the samples, and receives a note, and a warning if the search fails.
        overrides: Bit widths that the search must keep.
        target_snr: The signal-to-noise ratio to reach, in dB.
        quantize: Runs the quantizer for one trial.

    Returns:
        The bit width of every tensor.
    """
    for bits in (8, 16):
        _check_bit_width(bits, context.target, "quantize:snr")
    trials = _TrialRunner.from_samples(graph, context, quantize)
    all_8_bit = {tensor.name: 8 for tensor in graph.tensors().values()}
    snr, noise = trials.run_trial(all_8_bit | overrides)
    ranked = sorted(noise.keys() - overrides.keys(), key=lambda name: (-noise[name], name))
    snr_by_count = {0: snr}

    def assign_bit_widths(count: int) -> BitWidths:
        return all_8_bit | dict.fromkeys(ranked[:count], 16) | overrides

    def measure_snr(count: int) -> float:
        if count not in snr_by_count:
            snr_by_count[count], _ = trials.run_trial(assign_bit_widths(count))
        return snr_by_count[count]

    low, high = 0, 0 if snr >= target_snr else len(ranked)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if measure_snr(middle) >= target_snr else (middle, high)
    snr = measure_snr(high)
    context.notes.append(f"{high} of {len(ranked)} tensors have 16 bits, which gave {snr:.1f} dB.")
    if snr < target_snr:
        context.warnings.append(
            f"The output SNR is below quantize:snr={target_snr:g} dB even with 16-bit activations."
        )
    return assign_bit_widths(high)


def _check_bit_width(bits: int, target: Target, requester: str) -> None:
    if bits not in (target.activations.bits, target.activations.other_bits):
        raise InputError(
            f"{requester} needs {bits}-bit activations, which {target.name} does not support. "
            "The profiles int16x8-npu and mixed-npu support both 8 and 16 bits."
        )


@dataclass(frozen=True)
class _TrialRunner:
    """Quantizes copies of one graph, and measures them against the float model."""

    graph: gs.Graph
    context: Context
    quantize: Quantizer
    calibration_set: Sequence[Feed]
    validation_set: Sequence[Feed]
    expected_outputs: Sequence[Feed]

    @classmethod
    def from_samples(cls, graph: gs.Graph, context: Context, quantize: Quantizer) -> _TrialRunner:
        split = split_dataset(
            context.samples,
            validation_divisor=_VALIDATION_DIVISOR,
            max_validation_count=_MAX_VALIDATION_COUNT,
        )
        expected = list(map(Session(to_model(graph)), split.validation))
        return cls(graph, context, quantize, split.training, split.validation, expected)

    def run_trial(self, bit_widths: BitWidths) -> tuple[float, PredictedNoise]:
        """Return the lowest SNR of any output, in dB, and the quantizer's noise prediction."""
        graph = self.graph.copy()
        context = replace(
            self.context,
            recipe=self.context.recipe.model_copy(update={"integer_io": False}),
            samples=list(self.calibration_set),
            host=dict(self.context.host),
            notes=[],
            warnings=[],
        )
        noise = self.quantize(graph, context, bit_widths)
        shapes.infer_shapes(graph)
        metadata = Metadata(
            profile=context.target,
            recipe=context.recipe,
            input_shapes=context.input_shapes,
            host=context.host,
            origins={},
            integer_io={},
        )
        return self._measure_snr(IntegerEmulator(graph, metadata)), noise

    def _measure_snr(self, emulator: IntegerEmulator) -> float:
        errors = {name: ErrorAccumulator() for name in self.expected_outputs[0]}
        for feed, expected in zip(self.validation_set, self.expected_outputs, strict=True):
            actual = emulator.run(feed)
            for name, error in errors.items():
                error.add(expected[name], actual[name])
        return min(error.snr for error in errors.values())
