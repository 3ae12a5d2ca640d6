"""Conversion of one float layer into a quantized layer: constants, tables and IIR coefficients."""

from dataclasses import astuple

import numpy as np

from isp2npu.backend import TableFunction
from isp2npu.graph import op_traits
from isp2npu.metadata import Code
from isp2npu.support.typing import Array
from isp2npu_passes.quantize.float_graph import FloatLayer
from isp2npu_targets.ir import QuantizedLayer, QuantizedWeights, QuantParamsMap
from isp2npu_targets.operators.recurrence import Recurrence

_MAX_INTERPOLATED_VALUE = 1e30
"""Replaces infinity in an interpolation, which would give NaN."""
_MAX_TABLE_VALUE = 1e20
"""Large enough to saturate any output, and small enough to divide by a scale in float32."""


def convert_layer(
    layer: FloatLayer, quant_params: QuantParamsMap, weights: QuantizedWeights | None
) -> QuantizedLayer:
    """Return the quantized form of `layer`, which is not modified.

    Args:
        layer: The float layer.
        quant_params: The quantization parameters of its inputs and its output, by tensor name.
        weights: The quantized weights of a weighted layer, and None for any other.

    Raises:
        ConstraintError: The coefficients of a recurrence have no fixed-point form.
    """
    input_params, output_params = quant_params[layer.inputs[0]], quant_params[layer.output]
    operands, table, table_function = list(layer.operands), None, None
    if layer.elementwise_function is not None:
        table = _compute_table(layer, input_params, output_params)
        table_function = TableFunction(
            layer.elementwise_function, float(layer.gain), input_params, output_params
        )
    if layer.op == op_traits.RECURRENCE:
        a, b0, b1 = map(np.asarray, layer.operands)
        recurrence = Recurrence.from_coefficients(a, b0, b1, input_params, output_params)
        operands = list(astuple(recurrence))
    return QuantizedLayer(
        name=layer.name,
        op=layer.op,
        attrs=dict(layer.attrs),
        inputs=list(layer.inputs),
        output=layer.output,
        operands=operands,
        clamp=layer.clamp,
        constants={
            name: quant_params[name].quantize(values) for name, values in layer.constants.items()
        },
        weights=weights,
        table=table,
        table_function=table_function,
    )


def _compute_table(layer: FloatLayer, input_params: Code, output_params: Code) -> Array:
    """Return the quantized output for each input, indexed by the input as an unsigned integer."""
    inputs = np.arange(1 << input_params.bits).astype(input_params.dtype)
    values = layer.evaluate_table(input_params.dequantize(inputs))
    undefined = np.isnan(values)
    if undefined.any() and not undefined.all():
        # Inputs outside the domain, such as negative ones for Sqrt, take the nearest defined value.
        order = np.argsort(inputs[~undefined])
        defined = values[~undefined][order].clip(-_MAX_INTERPOLATED_VALUE, _MAX_INTERPOLATED_VALUE)
        values[undefined] = np.interp(inputs[undefined], inputs[~undefined][order], defined)
    return output_params.quantize(np.nan_to_num(values).clip(-_MAX_TABLE_VALUE, _MAX_TABLE_VALUE))
