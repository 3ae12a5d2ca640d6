"""Checks of a quantized layer's bit widths, scales and zero points against the target profile."""

from collections.abc import Iterator, Sequence

import numpy as np

from isp2npu.config.profile import Target
from isp2npu.graph import op_traits
from isp2npu.support.typing import Array
from isp2npu_targets.ir import UNCLAMPED, Layer, QuantizedLayer, QuantizedWeights, QuantParamsMap


def get_weight_bit_widths(layers: Sequence[Layer], target: Target) -> dict[str, int]:
    """Return the weight bit width that `target` allows each weighted layer, by layer name.

    The first and last layers, which have no weighted layer upstream or none downstream, get
    `weights.edge_bits` if the profile sets it.
    """
    downstream_of_weights: set[str] = set()
    upstream_of_weights: set[str] = set()
    for layer in layers:
        if layer.op in op_traits.WEIGHTED_OPS or downstream_of_weights.intersection(layer.inputs):
            downstream_of_weights.add(layer.output)
    for layer in reversed(layers):
        if layer.op in op_traits.WEIGHTED_OPS or layer.output in upstream_of_weights:
            upstream_of_weights.update(layer.inputs)

    def get_bit_width(layer: Layer) -> int:
        if layer.inputs[0] in downstream_of_weights and layer.output in upstream_of_weights:
            return target.weights.bits
        return target.weights.edge_bits or target.weights.bits

    weighted_layers = (layer for layer in layers if layer.op in op_traits.WEIGHTED_OPS)
    return {layer.name: get_bit_width(layer) for layer in weighted_layers}


def find_violations(
    layer: QuantizedLayer, quant_params: QuantParamsMap, target: Target, weight_bits: int
) -> Iterator[str]:
    """Yield a message for each rule of `target` that `layer` violates.

    Args:
        layer: The layer to check.
        quant_params: The quantization parameters of the graph's tensors.
        target: The profile.
        weight_bits: The layer's entry in the result of `get_weight_bit_widths`.
    """
    if layer.op not in target.operators and not (layer.op == "Clip" and "Relu" in target.operators):
        yield f"{layer.op} is not among the profile's operators"
    elif layer.clamp != UNCLAMPED and not op_traits.CLAMP_OPS.intersection(target.operators):
        yield "the profile has no Relu or Clip"
    yield from _find_activation_violations(layer, quant_params, target)
    if layer.weights is not None:
        yield from _find_weight_violations(layer.weights, target, weight_bits)


def _find_activation_violations(
    layer: QuantizedLayer, quant_params: QuantParamsMap, target: Target
) -> Iterator[str]:
    rules = target.activations
    params = [quant_params[name] for name in (*layer.inputs, layer.output) if name in quant_params]
    if any(entry.bits not in (rules.bits, rules.other_bits) for entry in params):
        allowed = " or ".join(map(str, filter(None, (rules.bits, rules.other_bits))))
        yield f"activations must have {allowed} bits, not {[entry.bits for entry in params]}"
    if any(entry.zero_point and rules.with_bits(entry.bits).symmetric for entry in params):
        yield "activations must be symmetric"
    if rules.power_of_two and not _are_powers_of_two(np.array([entry.scale for entry in params])):
        yield "activation scales must be powers of two"
    if layer.op in op_traits.SHARED_SCALE_OPS and len(set(params)) > 1:
        yield "its inputs and output must share one scale and zero point"


def _find_weight_violations(
    weights: QuantizedWeights, target: Target, weight_bits: int
) -> Iterator[str]:
    if weights.bits > weight_bits:
        yield f"weights must fit {weight_bits} bits, but need {weights.bits}"
    if not target.weights.per_channel and weights.scales.size > 1:
        yield "weights must have one scale for the whole tensor"
    if target.weights.power_of_two and not _are_powers_of_two(weights.scales):
        yield "weight scales must be powers of two"
    if np.abs(weights.bias.astype(np.int64)).max() >> (target.arithmetic.bias_bits - 1):
        yield f"the bias must fit {target.arithmetic.bias_bits} bits"


def _are_powers_of_two(scales: Array) -> bool:
    mantissas, _ = np.frexp(scales)
    return bool((mantissas == 0.5).all())
